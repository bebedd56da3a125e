"""Build the contents of experiment.json: each arm's statistics over its seeds, and its task's baselines."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Final, cast

from qrl_fed.common.records import (
    ArmSummary,
    ExperimentSummary,
    Result,
    Row,
    RunSummary,
    Score,
    ScoreStatistics,
    ScoreValues,
    list_trained_rounds,
)
from qrl_fed.common.serialisation import FORMAT, make_paths_absolute
from qrl_fed.common.text import format_setting
from qrl_fed.config import Config, find_violated_constraints
from qrl_fed.config.fields import make_reference
from qrl_fed.config.registries import TASKS
from qrl_fed.experiments.contrasts import add_unpaired_tests, run_paired_tests
from qrl_fed.experiments.plan import Arm, Design, FinishedRun, Plan
from qrl_fed.experiments.statistics import compute_mean_std
from qrl_fed.experiments.tuning import get_searched_keys
from qrl_fed.storage.result import describe_environment

REPORTED_ROUNDS: Final = ("untrained", "last", "best", "before_personalisation")
EFFORT_KEYS: Final = ("best_round", "episodes_to_best", "actions_to_best", "updates", "seconds")
EDGE_KEYS: Final = ("clock_seconds", "bytes", "joules", "late")  # totals over a run that has a simulated clock

_SEARCH_BASELINE = "search"  # the baseline of `random_search`, which belongs to one arm rather than to its task
_MODEL_SIZE_KEYS = ("parameters", "live_parameters", "value_network_parameters", "payload_bytes")
_CURVE_KEYS = ("cost", "return", "gap_closed")
_NUMERIC_SCORE_KEYS = Score.__annotations__.keys() - {"rule"}
_BASELINE_COST_DECIMALS = 6  # baseline costs that agree to this many decimals count as equal

type ResultsBySeed = dict[int, Result]


def summarise_experiment(plan: Plan, finished_runs: list[FinishedRun], elapsed_seconds: float) -> ExperimentSummary:
    """Compute each arm's statistics, and run the tests that the scenario asks for.

    Args:
        plan: The experiment's plan.
        finished_runs: The result of `run_experiment`.
        elapsed_seconds: The wall time of `run_experiment`.

    Returns:
        The contents of experiment.json. Each entry of its `tasks` is a group of arms whose scores are comparable.
    """
    design = plan.design
    varying_keys = get_varying_keys(plan)
    runs_by_arm: list[list[FinishedRun]] = [[] for _ in plan.arms]
    for finished_run in finished_runs:
        runs_by_arm[finished_run.run.arm_index].append(finished_run)
    comparison_groups: list[ResultsBySeed] = []
    arms = [
        _summarise_arm(arm, arm_runs, varying_keys, comparison_groups, design.target_return)
        for arm, arm_runs in zip(plan.arms, runs_by_arm, strict=True)
    ]
    if design.mann_whitney:
        add_unpaired_tests(arms)
    headline_axes = _get_headline_axes(design)
    return {
        "format": FORMAT,
        "name": plan.name,
        "description": design.description,
        "scenario": _convert_to_json(make_paths_absolute({"scenario": plan.scenario})["scenario"]),
        "overrides": _convert_to_json(make_paths_absolute(plan.overrides)),
        "seeds": [config.seed for config in plan.arms[0].configs],
        "vary_split": design.vary_split,
        "compare": headline_axes,
        "mann_whitney": design.mann_whitney,
        "target_return": design.target_return,
        "trials": design.tune,
        "tuned": _get_tuned_keys(plan),
        "env": describe_environment(),
        "seconds": elapsed_seconds,
        "failed": sum(finished_run.result is None for finished_run in finished_runs),
        "tests": run_paired_tests(arms, headline_axes, design.metrics),
        "tasks": [{"baselines": _summarise_baselines(list(group.values()))} for group in comparison_groups],
        "arms": arms,
    }


def _get_headline_axes(design: Design) -> list[str]:
    """Return `compare` if it is set, or else the grid's keys, or else the axis of the named arms."""
    if design.compare:
        return [design.compare]
    return list(design.grid) or design.axes


def _get_tuned_keys(plan: Plan) -> list[str]:
    if not plan.design.tune:
        return []
    return merge_keys(get_searched_keys(arm.configs[0], plan.design.grid) for arm in plan.arms)


def get_varying_keys(plan: Plan) -> list[str]:
    """Return the settings that an arm, the grid or a search changes."""
    return merge_keys([*(arm.settings for arm in plan.arms), _get_tuned_keys(plan)])


def merge_keys(key_groups: Iterable[Iterable[str]]) -> list[str]:
    """Return the union of the keys, in the order of their first occurrence."""
    return list(dict.fromkeys(key for keys in key_groups for key in keys))


def build_setting_columns(config: Config, keys: Sequence[str]) -> Row:
    """Return the settings `keys` as table cells. One with no effect, such as `attack` without `hostile`, is None."""
    values = config.model_dump(mode="json", include=set(keys))
    if config.circuit:
        values["circuit"] = config.circuit.name
    ineffective_keys = {key for key, _ in find_violated_constraints(config)}
    columns: Row = {}
    for key in keys:
        value = None if key in ineffective_keys else values[key]
        columns[key] = format_setting(value) if isinstance(value, list | dict) else value
    return columns


def get_comparison_key(result: Result) -> tuple[str, dict[str, float]]:
    """Return the identity of a run's scoring data and its baselines' costs. Costs compare only under equal keys."""
    baseline_costs = {
        name: round(score["cost"], _BASELINE_COST_DECIMALS)
        for name, score in result["baselines"].items()
        if name != _SEARCH_BASELINE
    }
    return TASKS[result["config"]["task"]].identify_scoring_data(result), baseline_costs


def get_rival_costs(result: Result) -> tuple[float | None, float | None]:
    """Return the costs of a run's best blind baseline and of its tuned baseline. Each is None if the task has none."""
    task = TASKS[result["config"]["task"]]
    baselines = result["baselines"]
    blind_cost = min((baselines[name]["cost"] for name in task.blind_baselines), default=None)
    tuned_cost = baselines[task.tuned_baseline]["cost"] if task.tuned_baseline else None
    return blind_cost, tuned_cost


def summarise_scores(scores: Sequence[Score]) -> ScoreStatistics:
    """Return the mean and standard deviation of each numeric field. All `scores` must have the first one's fields."""
    values_by_score = [_get_numeric_values(score) for score in scores]
    return {key: compute_mean_std(values[key] for values in values_by_score) for key in values_by_score[0]}


def _get_numeric_values(score: Score) -> ScoreValues:
    return {key: cast(float | None, value) for key, value in score.items() if key in _NUMERIC_SCORE_KEYS}


def _convert_to_json(value: object) -> Any:
    """Return `value` in JSON's types. A scenario from Python may also hold paths, ranges, arrays and objects."""

    def convert_unsupported(item: object) -> object:
        if isinstance(item, range):
            return list(item)
        if isinstance(item, Path):
            return str(item)
        if to_list := getattr(item, "tolist", None):  # NumPy's and pandas' arrays and scalars
            return to_list()
        return str(make_reference(item))

    return json.loads(json.dumps(value, default=convert_unsupported))


def _summarise_run(finished_run: FinishedRun, varying_keys: list[str], target_return: float | None) -> RunSummary:
    config = finished_run.run.config
    summary: RunSummary = {
        "seed": config.seed,
        "error": finished_run.error,
        "columns": build_setting_columns(config, varying_keys),
    }
    result = finished_run.result
    if not result:
        return summary
    rounds = result["rounds"]
    best_round = result["best_round"]
    rounds_to_best = rounds[: best_round + 1]
    summary |= {
        "folder": finished_run.run.directory.as_posix(),
        "untrained": _get_numeric_values(rounds[0]),
        "last": _get_numeric_values(rounds[-1]),
        "best": _get_numeric_values(rounds[best_round]),
        "best_round": best_round,
        "episodes_to_best": sum(record.get("episodes", 0) for record in rounds_to_best),
        "actions_to_best": sum(record.get("steps", 0) for record in rounds_to_best),
        "updates": result["timing"]["updates"],
        "seconds": result["timing"]["total_seconds"],
    }
    if personalisation := result.get("personalisation"):
        summary["before_personalisation"] = _get_numeric_values(personalisation["before"])
        summary["last"] = _get_numeric_values(personalisation["after"])
    trained_rounds = list_trained_rounds(result)
    if trained_rounds and "joules" in trained_rounds[-1]:  # only a simulated clock records these
        if target_return is not None:
            successes = (record["round"] for record in rounds[1:] if -record["cost"] >= target_return)
            summary["target_round"] = next(successes, None)
            trained_rounds = trained_rounds[: summary["target_round"]]
        summary["clock_seconds"] = trained_rounds[-1]["clock_seconds"]
        summary["bytes"] = sum(record["bytes"] for record in trained_rounds)
        summary["joules"] = sum(record["joules"] for record in trained_rounds)
        summary["late"] = sum(len(record.get("late", ())) for record in trained_rounds)
    blind_cost, tuned_cost = get_rival_costs(result)
    if blind_cost is not None:
        summary["blind_cost"] = blind_cost
    if tuned_cost is not None:
        summary["threshold_cost"] = tuned_cost
    return summary


def _summarise_arm(
    arm: Arm,
    arm_runs: list[FinishedRun],
    varying_keys: list[str],
    comparison_groups: list[ResultsBySeed],
    target_return: float | None,
) -> ArmSummary:
    """Summarise an arm over its seeds, and add its results to `comparison_groups`."""
    results_by_seed = {finished.run.config.seed: finished.result for finished in arm_runs if finished.result}
    summary: ArmSummary = {
        "name": arm.name,
        "place": arm.axis_labels,
        "settings": _convert_to_json(arm.settings),
        "config": arm_runs[0].run.config.model_dump(mode="json"),
        "runs": [_summarise_run(finished_run, varying_keys, target_return) for finished_run in arm_runs],
        "task": None,
    }
    if not results_by_seed:
        return summary
    results = list(results_by_seed.values())
    records_by_round = zip(*(result["rounds"] for result in results), strict=True)
    curve = [summarise_scores(records) for records in records_by_round]
    search_scores = [score for result in results if (score := result["baselines"].get(_SEARCH_BASELINE))]
    summary |= {
        "task": _assign_comparison_group(results_by_seed, comparison_groups),
        "data": results[0]["data"],
        "model": {key: cast(int, value) for key, value in results[0]["model"].items() if key in _MODEL_SIZE_KEYS},
        "curve": [{key: point[key] for key in _CURVE_KEYS if key in point} for point in curve],
        "search": summarise_scores(search_scores) if search_scores else None,
        "untrained": curve[0],
        "last": curve[-1],
        "best": summarise_scores([result["rounds"][result["best_round"]] for result in results]),
    }
    if "personalisation" in results[0]:
        summary["before_personalisation"] = summarise_scores(
            [result["personalisation"]["before"] for result in results]
        )
        summary["last"] = summarise_scores([result["personalisation"]["after"] for result in results])
    for key in (*EFFORT_KEYS, *EDGE_KEYS):
        summary[key] = compute_mean_std(run[key] for run in summary["runs"] if key in run)
    return summary


def _assign_comparison_group(results: ResultsBySeed, comparison_groups: list[ResultsBySeed]) -> int:
    """Merge an arm's results into the first group that they match on every shared seed, or start a new group.

    Returns:
        The index of that group.
    """
    for index, group in enumerate(comparison_groups):
        shared_seeds = results.keys() & group.keys()
        if shared_seeds and all(
            get_comparison_key(results[seed]) == get_comparison_key(group[seed]) for seed in shared_seeds
        ):
            group.update(results)
            return index
    comparison_groups.append(dict(results))
    return len(comparison_groups) - 1


def _summarise_baselines(results: list[Result]) -> dict[str, ScoreStatistics]:
    names = [name for name in results[0]["baselines"] if name != _SEARCH_BASELINE]
    return {name: summarise_scores([result["baselines"][name] for result in results]) for name in names}
