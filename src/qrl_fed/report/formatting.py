"""Formats numbers and names, and builds the sentences that the console and the pages share."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from qrl_fed.common.records import MeanStd, Result, RoutingSummary, Score, list_trained_rounds
from qrl_fed.common.text import format_count
from qrl_fed.config.registries import TASKS
from qrl_fed.presets import MODELS
from qrl_fed.protocol.presenter import StoredConfig, TrainingEffect
from qrl_fed.storage.migrations import load_stored_config

if TYPE_CHECKING:
    from qrl_fed.protocol.task import Task

MISSING_VALUE = "–"
METRIC_DIGITS = {"cost": 3, "return": 2}  # after the decimal point, by `Task.metric`
# For each base unit, the size of its multiples, largest first.
_UNIT_MULTIPLES: dict[str, dict[str, float]] = {
    "s": {"h": 3600, "min": 60, "s": 1},
    "B": {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1},
    "J": {"MJ": 1e6, "kJ": 1e3, "J": 1},
}
_EFFECT_PHRASES: dict[TrainingEffect, str] = {
    "better": "helped",
    "worse": "made the policy worse",
    "negligible": "made little difference",
    "not significant": "made no significant difference",
}


def get_task(config: StoredConfig) -> Task[object]:
    """Return the task of stored settings, or raise InputError if it is not registered in this process."""
    # Experiments of formats 1 and 2 store their arms' settings without `task`.
    name = config.get("task") or load_stored_config(dict(config), "the experiment's summary").task
    TASKS.check_name(name)
    return TASKS[name]


def format_number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return MISSING_VALUE
    return f"{value:z,.{digits}f}"


def format_metric(score: Score, task: Task[object]) -> str:
    """Format the value of the task's metric in `score`."""
    return format_number(score[task.metric], METRIC_DIGITS[task.metric])


def format_mean_std(statistics: MeanStd, digits: int = 3) -> str:
    """Format a mean over seeds, followed by the standard deviation if there is one."""
    mean = format_number(statistics["mean"], digits)
    if statistics["std"] is None:
        return mean
    return f"{mean} ± {format_number(statistics['std'], digits)}"


def format_quantity(value: float, base_unit: str) -> str:
    """Format `value` in the largest multiple of `base_unit` that it reaches, such as "1.2 MB"."""
    multiples = _UNIT_MULTIPLES[base_unit]
    unit = next((unit for unit, size in multiples.items() if value >= size), base_unit)
    rounded = float(f"{value / multiples[unit]:.3g}")
    return f"{rounded:,g} {unit}"


def format_model_name(config: StoredConfig) -> str:
    if circuit := config.get("circuit"):
        return circuit["name"]
    if MODELS[config["model"]].ansatz != "layered":
        return config["model"]
    return get_task(config).presenter.format_circuit_name(config)


def describe_outcome(result: Result) -> tuple[str, str]:
    """Return a headline that says whether training helped, and a comparison of the policy with the baselines."""
    task = get_task(result["config"])
    round_count = result["rounds"][-1]["round"]
    before = format_metric(result["rounds"][0], task)
    after = format_metric(result["rounds"][-1], task)
    effect: TrainingEffect = "negligible" if before == after else task.presenter.assess_training(result)
    if round_count:
        headline = (
            f"Training {_EFFECT_PHRASES[effect]}: "
            f"in {format_count(round_count, 'round')} the {task.metric} went from {before} to {after}."
        )
    else:
        headline = f"Nothing was trained, as there were no rounds. The untrained policy's {task.metric} is {after}."
    return headline, task.presenter.compare_with_baselines(result, has_improved=effect == "better")


class EdgeTotals(NamedTuple):
    """A run's totals on simulated devices and links, each with its unit."""

    time: str
    traffic: str
    energy: str


def format_edge_totals(result: Result) -> EdgeTotals | None:
    """Return the run's totals, or None if it had no simulated clock."""
    rounds = list_trained_rounds(result)
    if not rounds or "joules" not in rounds[-1]:
        return None
    return EdgeTotals(
        time=format_quantity(rounds[-1]["clock_seconds"], "s"),
        traffic=format_quantity(sum(record["bytes"] for record in rounds), "B"),
        energy=format_quantity(sum(record["joules"] for record in rounds), "J"),
    )


def describe_value_network(parameter_count: int | None) -> str:
    """Return a sentence about the clients' value network, or "" if the learner has none."""
    if not parameter_count:
        return ""
    return (
        f"Each client also trains a classical value network of {format_count(parameter_count, 'parameter')}, "
        "which it never sends and the policy does not use."
    )


def describe_routing(routing: RoutingSummary) -> str:
    qubits = ", ".join(map(str, routing["layout"]))
    gates = ", ".join(f"{gate_count:,} {name}" for name, gate_count in routing["gates"].items())
    return (
        f"On {routing['device']} the circuit takes the qubits {qubits}, and {gates}. "
        f"Routing added {format_count(max(routing['added'], 0), 'two-qubit gate')}."
    )


def describe_run_details(result: Result) -> Iterator[str]:
    """Yield sentences about the run's routing, task, hostile clients and privacy."""
    if routing := result["model"].get("routing"):
        yield describe_routing(routing)
    yield from get_task(result["config"]).presenter.iter_run_details(result)
    if init_from := result["config"].get("init_from"):
        yield f"Round 0 is the stored policy “{PurePath(init_from).name}”, so “untrained” means before this run."
    if hostile_fraction := result["config"]["hostile"]:
        yield f"Hostile clients, {hostile_fraction:.0%} of all, sent false updates."
    if privacy := result.get("privacy"):
        budget = f"(ε = {privacy['epsilon']:.2f}, δ = {privacy['delta']:g}) differential privacy"
        if result["deployed"]:
            yield f"Each client has {budget}."
        else:
            yield f"The noise is that of {budget}. Here it comes from the recorded seed, so it protects nobody."
