"""A table of formatted cells, which the console, the pages and the LaTeX export each lay out."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from qrl_fed.common.records import MeanStd, ScoreStatistics
from qrl_fed.protocol.presenter import ScoreColumn, TaskPresenter
from qrl_fed.protocol.task import Task
from qrl_fed.report.components.charts import Strip, StripPlot
from qrl_fed.report.formatting import METRIC_DIGITS, format_mean_std

ScoreColumns = Mapping[str, ScoreColumn]  # by key of `Score`


class TableRow(NamedTuple):
    label: str
    cells: list[str]
    style: Literal["", "main", "minor"] = ""  # a CSS class
    strip: Strip | None = None


class ReportTable(NamedTuple):
    title: str
    headings: list[str]  # the first is that of the labels' column
    sections: list[list[TableRow]]
    note: str = ""
    strip_plot: StripPlot | None = None


def filter_columns(columns: ScoreColumns, scores: Sequence[ScoreStatistics]) -> dict[str, ScoreColumn]:
    """Return the columns whose key is in at least one of `scores`."""
    return {key: column for key, column in columns.items() if any(key in score for score in scores)}


def select_columns(scores: Sequence[ScoreStatistics], task: Task[object]) -> dict[str, ScoreColumn]:
    """Return the column of the task's metric, those that its presenter selects, and those of the clients' scores."""
    metric_column = ScoreColumn(task.metric, METRIC_DIGITS[task.metric])
    client_columns = {
        f"client_{task.metric}": metric_column._replace(heading="mean client"),
        f"worst_client_{task.metric}": metric_column._replace(heading="worst client"),
    }
    columns = {task.metric: metric_column, **task.presenter.select_score_columns(scores), **client_columns}
    return filter_columns(columns, scores)


def get_headings(columns: ScoreColumns) -> list[str]:
    return [column.heading for column in columns.values()]


def format_cells(score: ScoreStatistics, columns: ScoreColumns) -> list[str]:
    return [_format_cell(score[key], column) if key in score else "" for key, column in columns.items()]


def _format_cell(statistics: MeanStd, column: ScoreColumn) -> str:
    def scale_value(value: float | None) -> float | None:
        return None if value is None else value * column.factor

    scaled: MeanStd = {"mean": scale_value(statistics["mean"]), "std": scale_value(statistics["std"])}
    return format_mean_std(scaled, column.digits)


def build_baseline_rows(
    baselines: Mapping[str, ScoreStatistics], columns: ScoreColumns, presenter: TaskPresenter, empty_cell_count: int = 0
) -> list[TableRow]:
    """Build a row for each baseline, in the presenter's order, that ends with `empty_cell_count` empty cells."""
    names = dict.fromkeys(name for name in (*presenter.baseline_labels, *baselines) if name in baselines)
    empty_cells = [""] * empty_cell_count
    return [
        TableRow(presenter.get_baseline_label(name), format_cells(baselines[name], columns) + empty_cells)
        for name in names
    ]
