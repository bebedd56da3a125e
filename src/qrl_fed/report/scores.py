"""The score tables of a single run."""

from collections.abc import Mapping

from qrl_fed.common.records import Result, Score, ScoreStatistics
from qrl_fed.experiments.summary import summarise_scores
from qrl_fed.protocol.task import Task
from qrl_fed.report.components.table import (
    ReportTable,
    TableRow,
    build_baseline_rows,
    format_cells,
    get_headings,
    select_columns,
)
from qrl_fed.report.formatting import get_task


def to_statistics(scores: Mapping[str, Score]) -> dict[str, ScoreStatistics]:
    """Convert each score to the statistics of a single seed, which tables and charts take."""
    return {name: summarise_scores([score]) for name, score in scores.items()}


def build_score_table(policies: Mapping[str, Score], baselines: Mapping[str, Score], task: Task[object]) -> ReportTable:
    """Build a table of `policies` by label, with the first one emphasised, above `baselines` by name."""
    policy_scores = to_statistics(policies)
    columns = select_columns(list(policy_scores.values()), task)
    policy_rows = [
        TableRow(label, format_cells(score, columns), "main" if index == 0 else "")
        for index, (label, score) in enumerate(policy_scores.items())
    ]
    baseline_rows = build_baseline_rows(to_statistics(baselines), columns, task.presenter)
    return ReportTable("", [task.presenter.score_table_heading, *get_headings(columns)], [policy_rows, baseline_rows])


def build_run_table(result: Result) -> ReportTable:
    """Build the table of a run's last round, its best round if that is another one, and its untrained policy."""
    task = get_task(result["config"])
    rounds = result["rounds"]
    last_round = rounds[-1]["round"]
    best_round = result["best_round"]
    policies: dict[str, Score] = {f"policy, round {last_round}": rounds[-1]}
    if personalisation := result.get("personalisation"):
        policies = {f"policy, round {last_round}": personalisation["before"], "personalised": personalisation["after"]}
    if task.has_validation_split and best_round not in (0, last_round):
        policies[f"best, round {best_round}"] = rounds[best_round]
    policies["untrained"] = rounds[0]
    table = build_score_table(policies, result["baselines"], task)
    return table._replace(note=task.presenter.describe_evaluation(result))
