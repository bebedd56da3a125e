"""An experiment's results as flat tables, for pandas and CSV. Each table has a column for every varying setting."""

from collections.abc import Iterator, Sequence
from typing import cast

from qrl_fed.common.records import (
    ArmSummary,
    Cell,
    ExperimentSummary,
    Result,
    RoundRecord,
    Row,
    RunSummary,
    ScoreStatistics,
)
from qrl_fed.experiments.contrasts import get_costs_by_seed
from qrl_fed.experiments.plan import FinishedRun
from qrl_fed.experiments.summary import EDGE_KEYS, EFFORT_KEYS, REPORTED_ROUNDS

# Column names for the keys of a round record that would collide with a setting's column.
_ROUND_COLUMN_NAMES = {"clients": "answered", "episodes": "episodes_run", "shots": "shots_taken"}


def build_run_rows(summary: ExperimentSummary) -> list[Row]:
    """Build one row for each run, including failed runs."""
    rows = []
    for arm in summary["arms"]:
        for run in arm["runs"]:
            row: Row = {"arm": arm["name"], "seed": run["seed"], "error": run["error"], **run["columns"]}
            row |= {"blind_cost": run.get("blind_cost"), "threshold_cost": run.get("threshold_cost")}
            row |= {key: run[key] for key in EFFORT_KEYS if key in run}
            for round_name in REPORTED_ROUNDS:
                if round_name in run:
                    row |= {f"{round_name}_{key}": value for key, value in run[round_name].items()}
            for key in EDGE_KEYS:
                row[key] = cast(Cell, run.get(key))
            if "target_round" in run:
                row["target_round"] = run["target_round"]
            rows.append(row)
    return _fill_missing_columns(rows)


def build_round_rows(summary: ExperimentSummary, finished_runs: Sequence[FinishedRun]) -> list[Row]:
    """Build one row for each round of each run. `finished_runs` must be in the order of the summary's runs."""
    rows = []
    for arm_name, run, result in _iter_results(summary, finished_runs):
        rows += [build_round_row(arm_name, run["seed"], run["columns"], record) for record in result["rounds"]]
    return _fill_missing_columns(rows)


def build_client_rows(summary: ExperimentSummary, finished_runs: Sequence[FinishedRun]) -> list[Row]:
    """Build one row for each client in each round that scored the clients. Personalisation is in the last round's."""
    rows = []
    for arm_name, run, result in _iter_results(summary, finished_runs):
        scores_by_round = {record["round"]: record.get("client_scores", []) for record in result["rounds"]}
        personalised_scores = {}
        if personalisation := result.get("personalisation"):
            last_round = max(scores_by_round)
            scores_by_round[last_round] = [client["before"] for client in personalisation["clients"]]
            for index, client in enumerate(personalisation["clients"]):
                personalised_scores[last_round, index] = client["after"]
        for server_round, scores in scores_by_round.items():
            for index, score in enumerate(scores):
                row: Row = {"arm": arm_name, "seed": run["seed"], **run["columns"]}
                row |= {"round": server_round, "client": index, "score": score}
                row["personalised_score"] = personalised_scores.get((server_round, index))
                rows.append(row)
    return rows


def _iter_results(
    summary: ExperimentSummary, finished_runs: Sequence[FinishedRun]
) -> Iterator[tuple[str, RunSummary, Result]]:
    """Yield the arm's name, the summary and the result of each run that did not fail."""
    named_runs = [(arm["name"], run) for arm in summary["arms"] for run in arm["runs"]]
    for (arm_name, run), finished_run in zip(named_runs, finished_runs, strict=True):
        if finished_run.result:
            yield arm_name, run, finished_run.result


def build_round_row(arm_name: str, seed: int, setting_columns: Row, record: RoundRecord) -> Row:
    """Build the row for one round of one run."""
    values = {key: value for key, value in record.items() if key != "client_scores"}  # `build_client_rows` has those
    cells = {_ROUND_COLUMN_NAMES.get(key, key): _convert_to_cell(value) for key, value in values.items()}
    return {"arm": arm_name, "seed": seed, **setting_columns} | cells


def _convert_to_cell(value: object) -> Cell:
    """Reduce a list of clients, or a dict of counts by reason, to one count. Other values are returned unchanged."""
    if isinstance(value, dict):
        return sum(value.values())
    return len(value) if isinstance(value, list) else cast(Cell, value)


def build_test_rows(summary: ExperimentSummary) -> list[Row]:
    """Build one row for each paired test. Its setting columns describe the arm, not the rival."""
    columns_by_arm = {arm["name"]: _get_shared_columns(arm) for arm in summary["arms"]}
    return [cast(Row, test) | columns_by_arm[test["arm"]] for test in summary["tests"]]


def build_arm_rows(summary: ExperimentSummary) -> list[Row]:
    """Build one row for each arm's last round, followed by one row for each baseline of each task."""
    rows: list[Row] = []
    for arm in summary["arms"]:
        edge_statistics: ScoreStatistics = {
            key: arm[key] for key in EDGE_KEYS if key in arm and arm[key]["mean"] is not None
        }
        row: Row = {"arm": arm["name"], "task": arm["task"], "seeds": len(get_costs_by_seed(arm)), "baseline": False}
        row |= _get_shared_columns(arm)
        row |= _flatten_statistics(arm.get("last", {}) | edge_statistics)
        before = _flatten_statistics(arm.get("before_personalisation", {}))
        row |= {f"before_personalisation_{key}": value for key, value in before.items()}
        row |= arm.get("model", {})
        rows.append(row)
    for task_index, task in enumerate(summary["tasks"]):
        for name, statistics in task["baselines"].items():
            rows.append({"arm": name, "task": task_index, "baseline": True, **_flatten_statistics(statistics)})
    return _fill_missing_columns(rows)


def _flatten_statistics(statistics: ScoreStatistics) -> Row:
    row: Row = {}
    for key, mean_std in statistics.items():
        row[f"{key}_mean"] = mean_std["mean"]
        row[f"{key}_std"] = mean_std["std"]
    return row


def _get_shared_columns(arm: ArmSummary) -> Row:
    """Return the arm's setting columns, with None where its runs differ, as tuned settings may between splits."""
    first_row, *other_rows = (run["columns"] for run in arm["runs"])
    return {key: value if all(row[key] == value for row in other_rows) else None for key, value in first_row.items()}


def _fill_missing_columns(rows: Sequence[Row]) -> list[Row]:
    """Give every row the same keys in the same order, with None for a missing value."""
    column_names = dict.fromkeys(name for row in rows for name in row)
    return [{name: row.get(name) for name in column_names} for row in rows]
