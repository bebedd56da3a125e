"""The routes objective, and refitting centres: python benchmarks/routes.py --data DIR --porto FILE [PART ...]

The method was tuned on T-Drive taxis after the first 6,000, and on Porto's client taxis of the default split.
"""

import argparse
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from measure import measure_command, print_measurement

import qrl_fed
from qrl_fed.config import build_config, build_read_settings
from qrl_fed.data.frame import project_logs
from qrl_fed.data.load import load_logs
from qrl_fed.data.read import read_logs
from qrl_fed.data.split import split_logs
from qrl_fed.runtime.simulation import run_simulation
from qrl_fed.tasks.trajectory.data_cache import get_data_key
from qrl_fed.tasks.trajectory.objectives.route_search import fit_routes
from qrl_fed.tasks.trajectory.objectives.routes import compute_edges
from qrl_fed.tasks.trajectory.preparation import prepare_data

EDGE_LENGTH_COLUMN = 4  # in the result of `compute_edges`

_prepared_data = {}  # by `get_data_key`


class CoverageTarget(NamedTuple):
    set_count: int
    min_coverage: float


CITIES = {
    "T-Drive": CoverageTarget(set_count=10, min_coverage=0.57),
    "Porto": CoverageTarget(set_count=5, min_coverage=0.70),
}


def build_routes_config(city, set_index):
    """Build the settings for one data set. T-Drive's sets are disjoint; Porto's are different splits of one file."""
    if city == "Porto":
        data_settings = {"data": options.porto, "reach": 0.15, "split_seed": set_index}
    else:
        data_settings = {"data": options.data, "reach": 0.5, "taxis": 600, "skip_taxis": 600 * set_index}
    return build_config(objective="routes", seed=set_index, **data_settings)


@cache
def load_source_logs(data, taxis, skip_taxis):
    return load_logs(build_config(data=data, taxis=taxis, skip_taxis=skip_taxis))


def load_config_logs(config):
    """Return the logs that `config` names. Each data set is read only once."""
    return load_source_logs(config.data, config.taxis, config.skip_taxis)


def prepare_config_data(config):
    """Fit the centres and tune the baselines. Runs with the same data and objective share them."""
    key = get_data_key(config)
    if key not in _prepared_data:
        _prepared_data[key] = prepare_data(config, logs=load_config_logs(config))
    return _prepared_data[key]


def load_data_set(city, set_index):
    return prepare_config_data(build_routes_config(city, set_index))


def count_routes(routes):
    return routes.xy.shape[2]


def compute_length_km(routes):
    return compute_edges(routes.xy.transpose(2, 0, 1))[..., EDGE_LENGTH_COLUMN].sum()


def measure_coverage():
    for city, (set_count, min_coverage) in CITIES.items():
        results = []
        for index in range(set_count):
            result = run_simulation(build_routes_config(city, index), prepared_data=load_data_set(city, index)).result
            results.append(result)
            gap_closed = result["rounds"][-1]["gap_closed"]
            threshold = result["baselines"]["threshold"]
            threshold_summary = f"{threshold['rule']} closes {threshold['gap_closed']:.3f}"
            print(f"{city}, set {index}: Version A closes {gap_closed:.3f}, and {threshold_summary}", flush=True)
        optimum_coverage = np.array([result["baselines"]["optimum"]["coverage"] for result in results])
        print(f"{city}: the optimum covers", *optimum_coverage.round(3))
        print_measurement("  on average", optimum_coverage.mean(), min_value=min_coverage)
        print_measurement("  at worst", optimum_coverage.min(), min_value=min_coverage)

        route_sets = [load_data_set(city, index).evaluator.problem.centres for index in range(set_count)]
        mean_route_count = np.mean([count_routes(routes) for routes in route_sets])
        mean_length_km = np.mean([compute_length_km(routes) for routes in route_sets])
        print_measurement(f"  total length of {mean_route_count:.0f} routes", mean_length_km, "km")

        for metric in ("gap_closed", "coverage"):
            policy_scores = np.array([result["rounds"][-1][metric] for result in results])
            threshold_scores = np.array([result["baselines"]["threshold"][metric] for result in results])
            print(f"  {metric}: Version A {policy_scores.mean():.3f}, the best threshold {threshold_scores.mean():.3f}")
            shortfalls = threshold_scores - policy_scores
            print_measurement("    A below the threshold, on average", shortfalls.mean(), max_value=0.01)
            print_measurement("    ... at worst", shortfalls.max(), max_value=0.03)


def compare_with_traclus():
    """Fit 64 routes with TRACLUS and with `fit_routes`, on the trajectories that TRACLUS used."""
    import peer_traclus

    for city in CITIES:
        config = build_routes_config(city, 0)
        evaluator = load_data_set(city, 0).evaluator
        metric = evaluator.problem.centres.metric
        traclus_routes, trajectories, traclus_seconds = peer_traclus.fit_traclus_routes(evaluator.reference, metric, 64)
        trajectory_count = len(trajectories.offsets) - 1
        _, _, taxi_indices = project_logs(split_logs(load_config_logs(config), config).reference, evaluator.frame)

        start_time = time.process_time()
        fitted_routes = fit_routes(trajectories, taxi_indices[:trajectory_count], config)
        fit_seconds = time.process_time() - start_time
        fitted_routes = fitted_routes._replace(metric=traclus_routes.metric)

        print(f"{city}: {trajectory_count} of {len(taxi_indices)} reference trajectories")
        for name, routes, seconds in (
            ("TRACLUS", traclus_routes, traclus_seconds),
            ("qrl-fed", fitted_routes, fit_seconds),
        ):
            details = f"{count_routes(routes)} routes, {compute_length_km(routes):.0f} km, {seconds:.1f} s"
            print_measurement(
                f"  {name}: {details}; coverage", peer_traclus.compute_coverage(routes, evaluator.validation)
            )


def time_simulation(output_directory, *flags):
    """Return the shorter wall time of two runs, in seconds."""
    arguments = ("simulate", "--data", options.data, "--taxis=600", "--overwrite", "--out", output_directory, *flags)
    return min(measure_command(*arguments).seconds for _ in range(2))


def time_segmentation(run_directory, logs):
    """Return the wall time of segmenting `logs`, in seconds."""
    policy = qrl_fed.load_policy(run_directory)
    policy.segment_logs(logs.select_taxis(range(5)))  # so that loading the compiled code is not timed
    start_time = time.perf_counter()
    policy.segment_logs(logs)
    return time.perf_counter() - start_time


def measure_speed():
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        tracking_seconds = time_simulation(directory / "tracking")
        seconds_64 = time_simulation(directory / "64", "--objective=routes", "--set=centres=64")
        seconds_512 = time_simulation(directory / "512", "--objective=routes", "--set=centres=512")
        print_measurement(
            f"a routes run ({seconds_64:.1f} s) against the default", seconds_64 / tracking_seconds, "×", max_value=3
        )
        print_measurement(f"  with 512 routes ({seconds_512:.1f} s) against 64", seconds_512 / seconds_64, "×")

        logs = read_logs(options.data, build_read_settings())
        point_count = logs.offsets[-1]
        seconds_64 = time_segmentation(directory / "64", logs)
        seconds_512 = time_segmentation(directory / "512", logs)
        print_measurement(
            f"segment {point_count:,} points on 64 routes", point_count / seconds_64 / 1e6, "M/s", min_value=1
        )
        print_measurement("  the time on 512 routes against 64", seconds_512 / seconds_64, "×", max_value=3)


def compute_od_reduction(config):
    """Return the percentage by which refitting the centres to the clients' data reduces the optimum's OD."""
    refit_config = config.model_copy(update={"fit_centres": "fleet", "rounds": 1})
    refit = run_simulation(refit_config, prepared_data=prepare_config_data(config)).result["refit"]
    return 100 * (1 - refit["fleet"]["optimum"]["od"] / refit["server"]["optimum"]["od"])


def build_tdrive_configs(taxi_count, set_count, **settings):
    return [
        build_config(data=options.data, taxis=taxi_count, skip_taxis=taxi_count * index, **settings)
        for index in range(set_count)
    ]


def measure_refit():
    cases = [
        ("600 taxis", build_tdrive_configs(600, 10), 7),
        ("3,000 taxis, k = 128", build_tdrive_configs(3000, 2, centres=128), 12),
        ("Porto", [build_config(data=options.porto, split_seed=index) for index in range(5)], None),
    ]
    for city in CITIES:
        cases.append((f"routes, {city}", [build_routes_config(city, index) for index in range(3)], None))
    for label, configs, min_reduction_percent in cases:
        reductions = np.array([compute_od_reduction(config) for config in configs])
        formatted_reductions = " ".join(f"{reduction:.0f}" for reduction in reductions)
        print_measurement(
            f"{label}: mean reduction of the optimum's OD", reductions.mean(), "%", min_value=min_reduction_percent
        )
        print_measurement(
            f"  at worst ({formatted_reductions})", reductions.min(), "%", min_value=min_reduction_percent
        )


PARTS = {
    "coverage": measure_coverage,
    "traclus": compare_with_traclus,
    "speed": measure_speed,
    "fleet": measure_refit,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the T-Drive directory")
    parser.add_argument("--porto", type=Path, required=True, help="a file of Porto trips")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    options = parser.parse_args()
    for part in options.parts or PARTS:
        PARTS[part]()
