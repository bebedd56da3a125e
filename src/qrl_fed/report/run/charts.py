"""The charts of a run's page that every task has."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from qrl_fed.common.records import Result, RoundRecord
from qrl_fed.report.components.charts import Chart, Mark, make_chart
from qrl_fed.report.components.curves import build_baseline_marks
from qrl_fed.report.formatting import get_task
from qrl_fed.report.run.participation import has_missing_replies
from qrl_fed.report.scores import to_statistics

MAX_DIALS = 24  # about three rows on a wide screen


def build_score_line(result: Result, key: Literal["cost", "return", "worst_return"], style: str, label: str) -> Mark:
    """Build the line of one score, through the rounds that have it."""
    values = {record["round"]: value for record in result["rounds"] if (value := record.get(key)) is not None}
    return Mark("line", style, label, list(values), list(values.values()))


def build_learning_curve(result: Result, extra_marks: Sequence[Mark] = ()) -> Chart:
    """Chart the task's metric by round, over its baselines and `extra_marks`."""
    task = get_task(result["config"])
    baseline_marks = build_baseline_marks(to_statistics(result["baselines"]), task)
    policy_line = build_score_line(result, task.metric, "policy", "policy")
    return make_chart("round", task.metric, [*baseline_marks, *extra_marks, policy_line], is_x_integer=True)


def build_client_charts(result: Result) -> dict[str, Chart]:
    """Chart whichever of time, bytes, energy, participation, return and loss the run recorded, by title."""
    rounds = [record for record in result["rounds"] if "clients" in record]
    if not rounds:
        return {}
    charts: dict[str, Chart] = {}
    has_clock = "joules" in rounds[-1]
    if has_clock:
        charts |= _build_edge_charts(rounds, _make_reply_bytes_line(result, rounds))
    if has_clock or has_missing_replies(result):
        charts["Participation"] = _build_participation_chart(rounds)
    if trained_rounds := [record for record in rounds if "loss" in record]:
        returns = _make_line(trained_rounds, [record["episode_return"] for record in trained_rounds], "clients")
        charts["Return in training"] = make_chart("round", "mean return", [returns], is_x_integer=True)
    if any(record["loss"] for record in trained_rounds):  # a learner that has no loss reports 0
        losses = _make_line(trained_rounds, [record["loss"] for record in trained_rounds], "clients")
        charts["Loss in training"] = make_chart("round", "mean loss", [losses], is_x_integer=True)
    return charts


def _make_reply_bytes_line(result: Result, rounds: list[RoundRecord]) -> Mark:
    """Make the line of the cumulative bytes that the accepted replies gave to the aggregator."""
    model = result["model"]
    if reply_bits := model.get("reply_bits_per_episode"):
        episode_counts = np.cumsum([record["episodes"] for record in rounds])
        return _make_line(rounds, (reply_bits * episode_counts / 8).tolist(), "results of episodes")
    reply_counts = np.cumsum([len(record["clients"]) for record in rounds])
    return _make_line(rounds, (model["payload_bytes"] * reply_counts).tolist(), "parameters")


def _build_edge_charts(rounds: list[RoundRecord], reply_bytes_line: Mark) -> dict[str, Chart]:
    seconds = [record["clock_seconds"] for record in rounds]
    total_bytes = np.cumsum([record.get("bytes", 0) for record in rounds]).tolist()
    joules = np.cumsum([record.get("joules", 0) for record in rounds]).tolist()
    return {
        "Time": _make_totals_chart("seconds so far", _make_line(rounds, seconds, "clock")),
        "Bytes": _make_totals_chart(
            "bytes so far",
            reply_bytes_line,
            _make_line(rounds, total_bytes, "all on the air", "threshold"),
        ),
        "Energy": _make_totals_chart("joules so far", _make_line(rounds, joules, "all clients")),
    }


def _build_participation_chart(rounds: list[RoundRecord]) -> Chart:
    accepted_counts = [len(record["clients"]) for record in rounds]
    missing_counts = [len(record.get("late", ())) for record in rounds]
    rejected_counts = [sum(record.get("refused", {}).values()) for record in rounds]
    return _make_totals_chart(
        "clients",
        _make_line(rounds, accepted_counts, "answered"),
        _make_line(rounds, missing_counts, "missing", "threshold"),
        _make_line(rounds, rejected_counts, "refused", "blind"),
    )


def _make_line(rounds: list[RoundRecord], values: Sequence[float], label: str, style: str = "policy") -> Mark:
    return Mark("line", style, label, [record["round"] for record in rounds], values)


def _make_totals_chart(y_title: str, main_line: Mark, *other_lines: Mark) -> Chart:
    """Make a chart whose y axis starts at 0. It omits any of `other_lines` that is always 0."""
    marks = [main_line, *(line for line in other_lines if any(line.y))]
    return make_chart("round", y_title, marks, is_x_integer=True, from_zero=True)


class Dial(NamedTuple):
    """One rotation angle of the circuit, in degrees."""

    parameter_index: int
    global_angle: float
    client_angles: list[float]


def build_dials(result: Result) -> list[Dial]:
    """Build a dial for each of the first MAX_DIALS live angles."""
    model = result["model"]
    global_angles = np.degrees(result["parameters"]).round(1)
    client_angles = np.degrees(result.get("client_angles", [])).round(1)
    indices = [index for index in model["live"] if index < model["angles"]][:MAX_DIALS]
    return [Dial(index, global_angles[index], [angles[index] for angles in client_angles]) for index in indices]
