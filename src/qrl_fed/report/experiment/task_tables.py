"""The tables of each group of arms whose scores are comparable. `task_index` indexes `summary["tasks"]`."""

from collections.abc import Iterator

from qrl_fed.common.records import ArmSummary, ExperimentSummary, MeanStd, UnpairedTest
from qrl_fed.common.text import format_count, format_setting
from qrl_fed.experiments.contrasts import get_costs_by_seed
from qrl_fed.experiments.headline import RIVAL_NAMES
from qrl_fed.experiments.statistics import RESAMPLE_COUNT
from qrl_fed.experiments.summary import EDGE_KEYS
from qrl_fed.protocol.task import Task
from qrl_fed.report.components.charts import Strip, make_strip_plot
from qrl_fed.report.components.curves import build_baseline_marks
from qrl_fed.report.components.table import (
    ReportTable,
    TableRow,
    build_baseline_rows,
    filter_columns,
    format_cells,
    get_headings,
    select_columns,
)
from qrl_fed.report.formatting import MISSING_VALUE, format_mean_std, format_number, get_task

# By key of `ArmSummary["model"]`.
_MODEL_SIZE_HEADINGS = {
    "parameters": "parameters",
    "value_network_parameters": "value network",
    "payload_bytes": "bytes",
}


def get_task_arms(summary: ExperimentSummary, task_index: int) -> list[ArmSummary]:
    return [arm for arm in summary["arms"] if arm["task"] == task_index]


def format_task_title(summary: ExperimentSummary, task_index: int) -> str:
    first_arm = get_task_arms(summary, task_index)[0]
    name = get_task(first_arm["config"]).presenter.format_task_name(first_arm["data"], first_arm["config"])
    return f"Task {task_index + 1}: {name}" if len(summary["tasks"]) > 1 else name


def build_task_tables(summary: ExperimentSummary, task_index: int) -> list[ReportTable]:
    """Build the table of the last round, followed by whichever other tables apply."""
    arms = get_task_arms(summary, task_index)
    task = get_task(arms[0]["config"])
    tables = [build_last_round_table(summary, task_index)]
    if edge_arms := [arm for arm in arms if arm["joules"]["mean"] is not None]:
        tables.append(_build_edge_table(edge_arms, summary.get("target_return")))
    if arms[0]["runs"][0]["columns"]:
        tables.append(_build_settings_table(summary, arms))
    if task.has_validation_split:
        tables.append(_build_best_round_table(arms, task))
    if summary["mann_whitney"]:
        tables += _iter_mann_whitney_tables(arms, task)
    return tables


def _format_arm_label(arm: ArmSummary) -> str:
    finished_count = len(get_costs_by_seed(arm))
    run_count = len(arm["runs"])
    if finished_count < run_count:
        return f"{arm['name']} ({finished_count} of {run_count} seeds)"
    return arm["name"]


def build_last_round_table(summary: ExperimentSummary, task_index: int) -> ReportTable:
    arms = get_task_arms(summary, task_index)
    task = get_task(arms[0]["config"])
    baselines = summary["tasks"][task_index]["baselines"]
    scores = [arm["last"] for arm in arms]
    columns = select_columns(scores, task)
    if summary["mann_whitney"]:
        columns |= filter_columns(task.presenter.mann_whitney_columns, scores)

    sign = 1 if task.metric == "cost" else -1  # a return is minus the cost
    rows = []
    strips = []
    for arm in arms:
        strip = Strip(arm["name"], [sign * cost for cost in get_costs_by_seed(arm).values()])
        strips.append(strip)
        rows.append(TableRow(_format_arm_label(arm), format_cells(arm["last"], columns), strip=strip))
        if before := arm.get("before_personalisation"):
            rows.append(TableRow("before personalisation", format_cells(before, columns), "minor"))
        if arm["search"]:
            rows.append(TableRow("its random search", format_cells(arm["search"], columns), "minor"))

    direction = "lower" if task.metric == "cost" else "higher"
    seed_count = format_count(len(summary["seeds"]), "seed")
    levels = build_baseline_marks(baselines, task)
    return ReportTable(
        "The last round",
        ["arm", *get_headings(columns)],
        [rows, build_baseline_rows(baselines, columns, task.presenter)],
        note=f"Mean ± standard deviation over {seed_count}. A {direction} {task.metric} is better.",
        strip_plot=make_strip_plot(f"{task.metric}, with a dot for each seed", levels, strips),
    )


def _build_edge_table(arms: list[ArmSummary], target_return: float | None) -> ReportTable:
    headings = ["arm", "seconds", "bytes on the air", "joules", "missing or late"]
    rows = [TableRow(_format_arm_label(arm), [_format_total(arm[key]) for key in EDGE_KEYS]) for arm in arms]
    if target_return is None:
        return ReportTable("The simulated fleet, over a whole run", headings, [rows])
    for arm, row in zip(arms, rows, strict=True):
        success_count = sum(run.get("target_round") is not None for run in arm["runs"])
        row.cells.append(f"{success_count} of {len(arm['runs'])}")
    title = f"The simulated fleet, until the return first reaches {target_return:g}"
    note = "A run that never reaches it counts in full, so its totals are lower bounds."
    return ReportTable(title, [*headings, "reached on"], [rows], note)


def _format_total(total: MeanStd) -> str:
    return format_mean_std(total, digits=1 if (total["mean"] or 0) < 100 else 0)


def _build_settings_table(summary: ExperimentSummary, arms: list[ArmSummary]) -> ReportTable:
    keys = list(arms[0]["runs"][0]["columns"])
    rows = [TableRow(arm["name"], [_format_setting_range(arm, key) for key in keys]) for arm in arms]
    note = ""
    if summary["trials"]:
        splits = "each split" if summary["vary_split"] else "the split"
        note = (
            f"A search of {format_count(summary['trials'], 'trial')} for each arm on {splits} "
            f"chose {', '.join(summary['tuned'])}."
        )
    return ReportTable("Settings", ["arm", *keys], [rows], note)


def _format_setting_range(arm: ArmSummary, key: str) -> str:
    """Format a setting's value, or its range if tuning chose different values on different splits."""
    values = sorted({value for run in arm["runs"] if (value := run["columns"][key]) is not None})
    if len(values) > 1:
        values = [values[0], values[-1]]
    return " to ".join(map(format_setting, values)) or MISSING_VALUE


def _build_best_round_table(arms: list[ArmSummary], task: Task[object]) -> ReportTable:
    task_columns = filter_columns(task.presenter.best_round_columns, [arm["best"] for arm in arms])
    headings = ["arm", task.metric, "round", "episodes", "actions", *get_headings(task_columns), "untrained"]
    headings += _MODEL_SIZE_HEADINGS.values()
    rows = []
    for arm in arms:
        cells = [
            format_mean_std(arm["best"][task.metric]),
            format_mean_std(arm["best_round"], 1),
            format_mean_std(arm["episodes_to_best"], 0),
            format_mean_std(arm["actions_to_best"], 0),
            *format_cells(arm["best"], task_columns),
            format_mean_std(arm["untrained"][task.metric]),
            *(format_number(arm["model"].get(key), 0) for key in _MODEL_SIZE_HEADINGS),
        ]
        rows.append(TableRow(_format_arm_label(arm), cells))
    note = "The best round is chosen by the scores reported for it, so it flatters. The last is the fair figure."
    return ReportTable("The best round", headings, [rows], note)


def _iter_mann_whitney_tables(arms: list[ArmSummary], task: Task[object]) -> Iterator[ReportTable]:
    """Yield a table for each baseline that was tested against, and one for the first arm."""
    headings = ["arm", "round", "difference", "95% interval", "U", "p", "Cohen's d", "effect", "lower on"]
    note = f"The protocol's: two-sided, unpaired and uncorrected. The interval is from {RESAMPLE_COUNT:,} resamples."
    test_name = "Mann-Whitney of minus the return" if task.metric == "return" else "Mann-Whitney"
    for rival, rival_name in (RIVAL_NAMES | {"first": f"“{arms[0]['name']}”"}).items():
        sections: dict[str, list[TableRow]] = {"last": [], "best": []}
        for round_name, rows in sections.items():
            for arm in arms:
                if test := arm["versus"][round_name].get(rival):
                    rows.append(TableRow(arm["name"], [round_name, *_format_mann_whitney_cells(test)]))
        if sections["last"]:
            yield ReportTable(f"{test_name} against {rival_name}", headings, list(sections.values()), note)


def _format_mann_whitney_cells(test: UnpairedTest) -> list[str]:
    return [
        f"{test['difference']:+.3f}",
        " to ".join(f"{bound:+.3f}" for bound in test["interval"] or ()) or MISSING_VALUE,
        f"{test['u']:g}",
        format_number(test["p"]),
        format_number(test["d"], 2),
        test["effect"] or "",
        f"{test['wins']} of {test['seeds']}",
    ]


def iter_warnings(summary: ExperimentSummary) -> Iterator[str]:
    """Yield the distinct caveats of the arms' tasks, and then a line for each failed run."""
    caveats = (get_task(arm["config"]).presenter.get_caveat(arm["config"]) for arm in summary["arms"])
    yield from dict.fromkeys(filter(None, caveats))
    for arm in summary["arms"]:
        for run in arm["runs"]:
            if run["error"]:
                yield f"Failed, and left out: {arm['name']}, seed {run['seed']}: {run['error']}"
    if summary["failed"]:
        yield "--resume tries the failed runs again."
