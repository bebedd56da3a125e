"""Learning quality of the defaults: python benchmarks/learning.py --data TDRIVE_DIRECTORY [--porto FILE] [PART ...]

The defaults were tuned on T-Drive taxis after the first 6,000 (`skip_taxis`). The ten data sets here precede those.
"""

import argparse
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from measure import print_measurement

from qrl_fed.config import build_config
from qrl_fed.data.load import load_logs
from qrl_fed.presets import MODELS
from qrl_fed.runtime.simulation import run_simulation
from qrl_fed.tasks.trajectory.preparation import prepare_data

TDRIVE_SET_COUNT = 10
TAXIS_PER_SET = 600
SETS_PER_VARIANT = 4
MIN_VARIANT_GAP = 0.85
MODEL_VARIANTS = [
    *({"layers": layers, "entanglement": kind} for layers, kind in product((1, 2, 3, 4), ("linear", "ring", "none"))),
    *({"encoding": name} for name in ("linear", "sigmoid", "reciprocal")),
    {"head": True},
    {"version": "D", "skip": True},
    *({"model": name} for name in MODELS if name != "circuit"),
]
FEDERATION_VARIANTS = [{"clients": 1}, {"clients": 2}, {"mode": "centralised"}, {"noise": "eagle"}]
ONE_TAXI_PER_CLIENT = {"partition": "taxi", "per_round": 100, "episodes": 100, "rounds": 100}
LONG_LOOKAHEAD = 8


@cache
def load_data_logs(data_set):
    """Read `data_set`: the index of a T-Drive set, "porto" or "synthetic"."""
    if data_set == "synthetic":
        return load_logs(build_config())
    if data_set == "porto":
        return load_logs(build_config(data=options.porto))
    return load_logs(build_config(data=options.data, taxis=TAXIS_PER_SET, skip_taxis=TAXIS_PER_SET * data_set))


@cache
def prepare_data_set(data_set, lookahead):
    """Fit the centres and tune the baselines, which all runs on `data_set` with this `lookahead` share."""
    return prepare_data(build_config(lookahead=lookahead), logs=load_data_logs(data_set))


@cache
def simulate_on(data_set, **settings):
    """Return the result of a run. Each T-Drive set has a different seed."""
    seed = data_set if isinstance(data_set, int) else 0
    config = build_config(seed=seed, **settings)
    return run_simulation(config, prepared_data=prepare_data_set(data_set, config.lookahead)).result


def get_gap_closed(data_set, server_round=-1, **settings):
    return simulate_on(data_set, **settings)["rounds"][server_round]["gap_closed"]


def collect_gaps_closed(data_sets, **settings):
    """Return the final gap closed on each of `data_sets`, and print each as soon as it is measured."""
    print(f"{format_settings(settings)}:", end="", flush=True)
    scores = []
    for data_set in data_sets:
        scores.append(get_gap_closed(data_set, **settings))
        print(f" {scores[-1]:.3f}", end="", flush=True)
    print()
    return np.array(scores)


def list_data_sets():
    data_sets = list(options.sets)
    return [*data_sets, "porto"] if options.porto else data_sets


def format_settings(settings):
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def compare_with_threshold(max_shortfall=None, min_gap_closed=None, **settings):
    """Print the gap that the policy closes on each data set, and its shortfall from the best threshold rule."""
    data_sets = list_data_sets()
    trained = collect_gaps_closed(data_sets, **settings)
    results = [simulate_on(name, **settings) for name in data_sets]
    threshold = np.array([result["baselines"]["threshold"]["gap_closed"] for result in results])
    untrained = np.mean([result["rounds"][0]["gap_closed"] for result in results])
    print(f"  the best threshold (mean {threshold.mean():.3f}):", *threshold.round(3))
    label = f"  mean gap closed (worst {trained.min():.3f}, untrained {untrained:.2f})"
    print_measurement(label, trained.mean(), min_value=min_gap_closed)
    shortfalls = threshold - trained
    label = f"  below the threshold, mean (worst {shortfalls.max():.3f}, above on {(shortfalls < 0).sum()})"
    print_measurement(label, shortfalls.mean(), max_value=max_shortfall)


def measure_lookahead():
    compare_with_threshold(max_shortfall=0.01, min_gap_closed=0.92, version="A")
    compare_with_threshold(max_shortfall=0.01, min_gap_closed=0.97, version="A", lookahead=LONG_LOOKAHEAD)


def measure_policy_search():
    compare_with_threshold(min_gap_closed=0.88, learner="policy-search")


def measure_versions():
    """Compare the other circuit presets, and the source's features, with the best threshold rule."""
    data_sets = list_data_sets()
    compare_with_threshold(max_shortfall=0.02, version="B")
    compare_with_threshold(max_shortfall=0.02, version="C")
    compare_with_threshold(min_gap_closed=0.83, version="D")
    compare_with_threshold(features="A")

    for metric in ("precision", "recall"):
        scores = np.array([simulate_on(name, version="C")["spiked"][metric] or 0 for name in data_sets])
        formatted_scores = " ".join(f"{score:.2f}" for score in scores)
        print_measurement(f"C's DROP: mean {metric} ({formatted_scores})", scores.mean(), min_value=0.8)

    regressions = []
    for name in data_sets:
        min_trained = min(get_gap_closed(name, server_round, version="A") for server_round in range(2, 21))
        regressions.append(get_gap_closed(name, 0, version="A") - min_trained)
    print_measurement("A from round 2 on: the largest drop below untrained", max(regressions), max_value=0)


def measure_model_variants():
    """Run each of `MODEL_VARIANTS` on `SETS_PER_VARIANT` data sets, which are assigned round-robin."""
    data_sets = list_data_sets()
    all_scores = []
    for variant_index, settings in enumerate(MODEL_VARIANTS):
        indices = range(SETS_PER_VARIANT * variant_index, SETS_PER_VARIANT * (variant_index + 1))
        all_scores += list(collect_gaps_closed([data_sets[index % len(data_sets)] for index in indices], **settings))
    label = f"the worst of {len(all_scores)} runs ({np.sum(np.array(all_scores) < MIN_VARIANT_GAP)} miss)"
    print_measurement(label, min(all_scores), min_value=MIN_VARIANT_GAP)


def measure_federation_variants():
    data_sets = list_data_sets()
    default_scores = collect_gaps_closed(data_sets, version="A")
    for settings in FEDERATION_VARIANTS:
        losses = default_scores - collect_gaps_closed(data_sets, **settings)
        print_measurement(f"  below the default, at worst (mean {losses.mean():.3f})", losses.max(), max_value=0.03)


def measure_single_participation():
    """Compare the default 10 clients with so many clients that each trains about once."""
    for name, data_settings in (("T-Drive", {"data": options.data}), ("synthetic", {"clients": 10_000})):
        prepared_data = prepare_data(build_config(**data_settings))
        default_result = run_simulation(build_config(), prepared_data=prepared_data).result
        result = run_simulation(build_config(**ONE_TAXI_PER_CLIENT), prepared_data=prepared_data).result
        gap_closed = result["rounds"][-1]["gap_closed"]
        label = f"{name}, {result['data']['clients']:,} clients ({gap_closed:.3f}): below 10 clients"
        print_measurement(label, default_result["rounds"][-1]["gap_closed"] - gap_closed, max_value=0.02)


def measure_long_runs():
    """Check that training for 300 rounds does not degrade the policy of round 20."""
    for name in (*options.sets[::5], *list_data_sets()[len(options.sets) :], "synthetic"):
        early = max(get_gap_closed(name, version="A"), get_gap_closed(name, 20, rounds=300))
        final = get_gap_closed(name, rounds=300)
        print_measurement(f"set {name}: round 300 ({final:.3f}) below round 20", early - final, max_value=0.01)


def measure_speed():
    for shots, min_update_rate in ((512, 50_000), (0, 100_000)):
        timing = simulate_on(options.sets[0], workers=1, shots=shots)["timing"]
        update_rate = timing["updates"] / timing["train_seconds"]
        print_measurement(f"A: updates per second on one core, {shots} shots", update_rate, min_value=min_update_rate)


PARTS = {
    "lookahead": measure_lookahead,
    "policy_search": measure_policy_search,
    "versions": measure_versions,
    "variants": measure_model_variants,
    "fleets": measure_federation_variants,
    "seen_once": measure_single_participation,
    "long_runs": measure_long_runs,
    "speed": measure_speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the T-Drive directory; without it, the synthetic fleet")
    parser.add_argument("--porto", type=Path, help="a file of Porto trips, as an eleventh data set")
    parser.add_argument(
        "--sets",
        type=lambda text: [int(index) for index in text.split(",")],
        default=range(TDRIVE_SET_COUNT),
        help="indices of T-Drive sets, such as 0,5; those from 10 are for tuning",
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    options = parser.parse_args()
    if unknown_parts := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown_parts))}")
    print("sets:", *list_data_sets(), flush=True)
    for part in options.parts or PARTS:
        PARTS[part]()
