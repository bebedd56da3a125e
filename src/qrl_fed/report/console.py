"""A run's console output: progress on stderr while it trains, then a summary on stdout."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from qrl_fed.common.records import LoadSummary, Result, RoundRecord
from qrl_fed.common.text import format_count
from qrl_fed.config import Config
from qrl_fed.config.registries import TASKS
from qrl_fed.data.load_summary import format_load_summary
from qrl_fed.jit import notify_on_compile
from qrl_fed.report.components.table import ReportTable
from qrl_fed.report.formatting import (
    METRIC_DIGITS,
    describe_outcome,
    describe_run_details,
    describe_value_network,
    format_edge_totals,
    format_metric,
    format_model_name,
    format_number,
    get_task,
)
from qrl_fed.report.run.clients import build_client_table
from qrl_fed.report.run.participation import describe_missing_replies, has_missing_replies
from qrl_fed.report.scores import build_run_table

_LOGGED_ROUND_COUNT = 20  # about this many rounds get a line when stderr is not a terminal
_COLUMN_PADDING = 2  # characters between a table's columns


def make_plain_console(*, stderr: bool = False) -> Console:
    """Make a console that prints text verbatim, with no markup, emoji codes, highlighting or wrapping."""
    return Console(stderr=stderr, force_jupyter=False, markup=False, emoji=False, highlight=False, soft_wrap=True)


def format_round(record: RoundRecord, config: Config) -> str:
    """Format a round's score, and any problem with its replies, on one line."""
    task = TASKS[config.task]
    phrases = [f"{task.metric} {format_metric(record, task)}", *task.presenter.list_round_details(record)]
    if (worst_score := cast(float | None, record.get(f"worst_client_{task.metric}"))) is not None:
        phrases.append(f"worst client {format_number(worst_score, METRIC_DIGITS[task.metric])}")
    phrases += [f"{count} refused ({reason})" for reason, count in record.get("refused", {}).items()]
    if record.get("kept_model"):
        reason = "too few replies to combine" if record.get("clients") else "nobody answered"
        phrases.append(f"{reason}, so the model is kept")
    return "  ".join(phrases)


class ProgressDisplay:
    """Shows a run's rounds in a progress bar or, if the bar is disabled, as lines."""

    def __init__(self, progress: Progress, config: Config) -> None:
        self._progress = progress
        self._config = config
        self._bar_id = progress.add_task("preparing the task", total=config.rounds)

    def print_message(self, text: str) -> None:
        self._progress.console.print(text)

    def print_load_summary(self, load_summary: LoadSummary) -> None:
        self.print_message(format_load_summary(load_summary))

    def on_round_end(self, record: RoundRecord) -> None:
        description = format_round(record, self._config)
        self._progress.update(self._bar_id, completed=record["round"], description=description)
        log_interval = max(self._config.rounds // _LOGGED_ROUND_COUNT, 1)
        is_logged = self._progress.disable and record["round"] % log_interval == 0
        if is_logged or record.get("kept_model"):
            self.print_message(f"round {record['round']}/{self._config.rounds}  {description}")


def make_progress_bar() -> Progress:
    """Make a progress bar on stderr. In a notebook or a log it is disabled, and only its console prints."""
    return Progress(
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=make_plain_console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),  # if stdout is a file, the caller's output must still reach it
    )


@contextmanager
def show_progress(config: Config) -> Iterator[ProgressDisplay]:
    with make_progress_bar() as progress:
        display = ProgressDisplay(progress, config)
        with notify_on_compile(display.print_message):
            yield display


def to_rich_tables(table: ReportTable, max_width: int) -> Iterator[Table]:
    """Split `table` by columns into tables that fit `max_width`, so that no number wraps. Each repeats the labels."""
    rows = [table.headings, *([row.label, *row.cells] for section in table.sections for row in section)]
    label_width, *cell_widths = (max(map(cell_len, column)) + _COLUMN_PADDING for column in zip(*rows, strict=True))
    available_width = max_width - min(label_width, max_width // 2)
    cell_indices = [0]
    for next_index in range(1, len(cell_widths)):
        if sum(cell_widths[index] for index in (*cell_indices, next_index)) > available_width:
            yield _build_rich_table(table, cell_indices)
            cell_indices = []
        cell_indices.append(next_index)
    yield _build_rich_table(table, cell_indices)


def _build_rich_table(table: ReportTable, cell_indices: list[int]) -> Table:
    rich_table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    rich_table.add_column(table.headings[0], overflow="fold")
    for index in cell_indices:
        rich_table.add_column(table.headings[index + 1], justify="right", overflow="fold")
    for section in table.sections:
        for row in section:
            label = f"  {row.label}" if row.style == "minor" else row.label
            cells = [row.cells[index] for index in cell_indices]
            rich_table.add_row(label, *cells, style="bold" if row.style == "main" else "")
        rich_table.add_section()
    return rich_table


def print_scores(heading: str, table: ReportTable) -> None:
    console = make_plain_console()
    note = f"\n{table.note}" if table.note else ""
    console.print(f"{heading}\n", *to_rich_tables(table, console.width), note)


def print_result(result: Result, run_directory: Path | None) -> None:
    """Print the summary of a finished run."""
    config = result["config"]
    data = result["data"]
    details = [format_count(data["clients"], "client"), *get_task(config).presenter.list_heading_details(result)]
    print_scores(f"{format_model_name(config)} on {data['source']}: {', '.join(details)}", build_run_table(result))
    if client_table := build_client_table(result):
        print_scores(f"\n{client_table.title}", client_table)
    console = make_plain_console()
    for line in filter(None, _iter_summary_lines(result, run_directory)):
        console.print(line)


def _iter_summary_lines(result: Result, run_directory: Path | None) -> Iterator[str]:
    """Yield the lines below the score table. Some may be empty."""
    model = result["model"]
    yield from describe_run_details(result)
    yield from get_task(result["config"]).presenter.iter_console_details(result)
    if has_missing_replies(result):
        yield describe_missing_replies(result)
    if totals := format_edge_totals(result):
        yield f"Simulated: {totals.time}, {totals.traffic} on the air and {totals.energy}."
    overhead = ", before masks and keys" if result["config"]["secure"] else ""
    verb = "sends"
    if reply_bits := model.get("reply_bits_per_episode"):
        verb = f"sends {format_count(reply_bits, 'bit')} for each episode, and receives"
    yield (
        f"A client {verb} {model['payload_bytes']:,} bytes a round{overhead}: "
        f"{model['parameters']:,} parameters, {model['live_parameters']:,} of them live."
    )
    yield describe_value_network(model.get("value_network_parameters"))
    yield from describe_outcome(result)

    timing = result["timing"]
    # Private replies omit their counts, and under policy search only the server updates the model.
    updates = f"{timing['updates']:,} updates; " if timing["updates"] else ""
    location = f" Results are in {run_directory}" if run_directory else ""
    yield f"{updates}{timing['total_seconds']:.1f} s after start-up.{location}"
