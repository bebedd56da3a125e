"""The table and the chart of a run's individual clients."""

from qrl_fed.common.records import Result
from qrl_fed.common.text import format_count, format_setting
from qrl_fed.report.components.charts import Chart, Mark, make_chart
from qrl_fed.report.components.curves import MAX_SERIES, get_series_style
from qrl_fed.report.components.table import ReportTable, TableRow
from qrl_fed.report.formatting import METRIC_DIGITS, format_number, get_task

MAX_LISTED_CLIENTS = 20  # result.json has them all
_ENTRY_HEADINGS = {"client_envs": "environment", "client_settings": "settings"}  # by setting


def build_client_table(result: Result) -> ReportTable | None:
    """Build a row for each client, with its settings and its final scores. Return None if the run has neither."""
    config = result["config"]
    scores_by_heading = _collect_final_scores(result)
    if not (scores_by_heading or config.get("client_settings")):
        return None
    entries_by_heading = {heading: config[key] for key, heading in _ENTRY_HEADINGS.items() if config.get(key)}
    digits = METRIC_DIGITS[get_task(config).metric]
    client_count = result["data"]["clients"]
    rows = []
    for client in range(min(client_count, MAX_LISTED_CLIENTS)):
        cells = [_format_entry(entries[client % len(entries)]) for entries in entries_by_heading.values()]
        cells += [format_number(scores[client], digits) for scores in scores_by_heading.values()]
        rows.append(TableRow(str(client), cells))
    headings = ["client", *entries_by_heading, *scores_by_heading]
    return ReportTable("Each client", headings, [rows], " ".join(_list_notes(result, bool(scores_by_heading))))


def _format_entry(entry: object) -> str:
    return format_setting(entry) if entry else "default"


def _collect_final_scores(result: Result) -> dict[str, list[float | None]]:
    metric = get_task(result["config"]).metric
    if personalisation := result.get("personalisation"):
        clients = personalisation["clients"]
        return {
            f"{metric} before": [client["before"] for client in clients],
            f"{metric} after": [client["after"] for client in clients],
        }
    if scores := result["rounds"][-1].get("client_scores"):
        return {metric: scores}
    return {}


def _list_notes(result: Result, has_scores: bool) -> list[str]:
    notes = []
    if has_scores:
        notes.append("A client is scored on held-out data that is like its own, under its own noise and shots.")
    if personalisation := result.get("personalisation"):
        episodes = format_count(result["config"]["personalise_episodes"], "episode")
        notes.append(f"The scores are before and after it fine-tuned the final model for {episodes}.")
        round_count = len(personalisation["rounds"])
        if incomplete_count := sum(client["rounds"] < round_count for client in personalisation["clients"]):
            notes.append(f"{format_count(incomplete_count, 'client')} missed some of those episodes.")
    if result["deployed"]:
        notes.append("A device's own settings take precedence, and the server does not learn them.")
    if result["data"]["clients"] > MAX_LISTED_CLIENTS:
        notes.append(f"These are the first {MAX_LISTED_CLIENTS} clients.")
    return notes


def build_client_score_chart(result: Result) -> Chart | None:
    """Chart the scores of the first MAX_SERIES clients by round. Return None if the run did not record them."""
    records = [record for record in result["rounds"] if "client_scores" in record]
    if not records:
        return None
    marks = []
    for client in range(min(len(records[0]["client_scores"]), MAX_SERIES)):
        scores = {
            record["round"]: score for record in records if (score := record["client_scores"][client]) is not None
        }
        if scores:
            marks.append(
                Mark("series", get_series_style(client), f"client {client}", list(scores), list(scores.values()))
            )
    return make_chart("round", get_task(result["config"]).metric, marks, is_x_integer=True)
