"""Build the load summary that result.json stores, and format it for consoles and reports.

The load summary counts the points and taxis that were read, dropped, and assigned to each split.
"""

import logging
import re
from collections.abc import Iterable, Iterator

import numpy as np

from qrl_fed.common.records import LoadSummary, Participation, ReadSummary, RefitSummary, SplitSummary
from qrl_fed.common.text import format_count
from qrl_fed.config.groups import MIN_REFIT_CLIENTS
from qrl_fed.data.frame import count_points_inside, count_sampling
from qrl_fed.data.logs import Logs
from qrl_fed.data.trajectories import MIN_POINTS, CoordinateFrame

WARNING_DROP_FRACTION = 0.2  # of the points read; if more are unused, `warn_of_dropped_points` logs the summary
MAX_LISTED_FILES = 5  # skipped files whose names are printed
DROP_REASON_DESCRIPTIONS = {
    "no_id": "with no taxi id",
    "too_wide": "in rows with more cells than the header",
    "missing_data": "in trips marked MISSING_DATA, whose times are unknown",
    "flagged_invalid": "in rows that the file flags as invalid",
    "unreadable": "with a time or a position that is missing or cannot be read",
    "out_of_range": "with a latitude past 90° or a longitude past 180°",
    "zero_position": "at (0, 0)",
    "repeated_time": "at a time that their taxi already has",
    "teleport": "that could be reached only above max_speed_kmh",
    "too_short": f"in trajectories of under {MIN_POINTS} points",
}


def build_read_summary(logs: Logs) -> ReadSummary:
    """Summarise what reading and cleaning did. docs/data.md describes each key."""
    counts = logs.summarise_counts()
    examples = dict(logs.examples)
    if logs.merged:
        examples["merged"] = next(iter(logs.merged))
    return {
        "found": list(logs.layout_descriptions),
        "taxis_read": len(logs.ids) + sum(logs.taxis_dropped.values()),
        "taxis": len(logs.ids),
        "trajectories": counts["trajectories"],
        "points_read": counts["points_read"],
        "points_kept": counts["points_kept"],
        "dropped": logs.dropped,
        "taxis_dropped": logs.taxis_dropped,
        "taxis_merged": len(logs.merged),
        "examples": examples,
        "skipped": logs.skipped,
        "unread": list(logs.unread_files),
    }


def build_split_summary(logs: Logs, frame: CoordinateFrame) -> SplitSummary:
    """Count the taxis and points of one split that lie inside and outside `frame`."""
    inside_counts = count_points_inside(logs, frame)
    taxi_count = int(np.count_nonzero(inside_counts))
    point_count = int(inside_counts.sum())
    points_thinned, trajectories_split = count_sampling(logs, frame)
    return {
        "taxis": taxi_count,
        "points": point_count,
        "taxis_outside": len(logs.ids) - taxi_count,
        "points_outside": int(logs.offsets[-1]) - point_count,
        "points_thinned": points_thinned,
        "trajectories_split": trajectories_split,
    }


def build_load_summary(logs: Logs, frame: CoordinateFrame, **splits: Logs) -> LoadSummary:
    """Summarise the reading of `logs`, and each of its named `splits`."""
    return {
        "reading": build_read_summary(logs),
        "parts": {name: build_split_summary(split, frame) for name, split in splits.items()},
    }


def redact_load_summary(summary: LoadSummary, private: bool) -> LoadSummary:
    """Remove positions, ids and file names. If `private`, remove every count that depends on the clients' logs."""
    if private:
        return {"parts": {name: split for name, split in summary["parts"].items() if name != "clients"}}
    cell = summary["reading"]["examples"].get("unreadable")
    # Unless the cell is a short marker such as n/a, it may be a position, so mask its digits and letters.
    if cell and not re.fullmatch(r"\D{1,4}", cell):
        cell = re.sub(r"\d", "#", cell)
        cell = re.sub(r"[^\W\d]", "x", cell)
    examples = {} if cell is None else {"unreadable": cell}
    return {"reading": summary["reading"] | {"examples": examples, "unread": []}, "parts": summary["parts"]}


def describe_sampling(points_thinned: int, trajectories_split: int) -> list[str]:
    """Return a phrase for each non-zero count."""
    phrases = []
    if points_thinned:
        phrases.append(f"{format_count(points_thinned, 'point')} thinned out")
    if trajectories_split:
        noun = "trajectory" if trajectories_split == 1 else "trajectories"
        phrases.append(f"{trajectories_split:,} long {noun} split")
    return phrases


def iter_summary_entries(summary: LoadSummary) -> Iterator[tuple[str, str]]:
    """Yield the lines of the load summary as (heading, text)."""
    if "reading" in summary:
        yield from _iter_read_entries(summary["reading"])
    for name, split in summary["parts"].items():
        yield name, _describe_split(split)
    assigned_count = sum(split["taxis"] + split["taxis_outside"] for split in summary["parts"].values())
    if assigned_count and "reading" in summary and (unused_count := summary["reading"]["taxis"] - assigned_count):
        yield "unused", f"{format_count(unused_count, 'taxi')} beyond reference_taxis, validation_taxis or client_taxis"


def _describe_split(split: SplitSummary) -> str:
    phrases = [f"{format_count(split['taxis'], 'taxi')}, {format_count(split['points'], 'point')}"]
    phrases += describe_sampling(split.get("points_thinned", 0), split.get("trajectories_split", 0))
    if split["points_outside"]:
        excluded = format_count(split["points_outside"], "point")
        if split["taxis_outside"]:
            excluded = f"{format_count(split['taxis_outside'], 'taxi')} and {excluded}"
        phrases.append(f"excluded as outside the centres' area or dates: {excluded}")
    return "; ".join(phrases)


def _iter_read_entries(summary: ReadSummary) -> Iterator[tuple[str, str]]:
    def format_example(reason: str) -> str:
        return f", such as {summary['examples'][reason]!r}" if reason in summary["examples"] else ""

    for layout_description in summary["found"]:
        yield "format", layout_description
    yield "taxis", f"{summary['taxis']:,} kept of {summary['taxis_read']:,} read"

    text = f"{summary['points_kept']:,} kept of {summary['points_read']:,} read"
    if summary["points_kept"] < 0.99 * summary["points_read"]:
        text += f" ({1 - summary['points_kept'] / summary['points_read']:.0%} dropped)"
    yield "points", text

    for reason, description in DROP_REASON_DESCRIPTIONS.items():
        if point_count := summary["dropped"].get(reason):
            text = f"{point_count:,} {description}{format_example(reason)}"
            if taxi_count := summary["taxis_dropped"].get(reason):
                text += f"; with them {format_count(taxi_count, 'taxi')}"
            yield "dropped", text
    if advice := summary["examples"].get("advice"):
        yield "warning", advice
    if merged_count := summary["taxis_merged"]:
        text = f"{format_count(merged_count, 'id')} with the jumps of several vehicles{format_example('merged')}"
        yield "warning", text

    file_names = ", ".join(summary["unread"][:MAX_LISTED_FILES])
    if len(summary["unread"]) > MAX_LISTED_FILES:
        file_names += ", ..."
    for category, count in summary["skipped"].items():
        text = format_count(count, category.replace("_", " ").removesuffix("s"))
        if file_names and category == "other_files":
            text += f" ({file_names}; `qrl-fed data FILE` says why)"
        yield "skipped", text


def format_load_summary(summary: LoadSummary) -> str:
    """Format the load summary as aligned lines of text."""
    return _format_entries(iter_summary_entries(summary))


def describe_logs(logs: Logs) -> str:
    """Format the read summary of `logs`, with their median position and their time range."""
    points = logs.points
    start_time, end_time = logs.get_datetimes(np.array([points.time.argmin(), points.time.argmax()]))
    sample = points.select_rows(slice(None, None, 1 + len(points.time) // 100_000))
    lat, lon = np.quantile([sample.lat, sample.lon], 0.5, axis=1, method="lower")
    trajectory_text = f"{logs.summarise_counts()['trajectories']:,}"
    if logs.trips:
        trajectory_text += " trips"
    extent_entries = [
        ("location", f"around latitude {lat:.2f}, longitude {lon:.2f}"),
        ("times", f"{start_time.isoformat(' ', 'seconds')} to {end_time.isoformat(' ', 'seconds')}"),
        ("trajectories", trajectory_text),
    ]
    entries = list(_iter_read_entries(build_read_summary(logs)))
    layout_count = len(logs.layout_descriptions)
    return _format_entries(entries[:layout_count] + extent_entries + entries[layout_count:])


def warn_of_dropped_points(summary: LoadSummary) -> None:
    """Log the summary if many points are unused or the logs may be misread. It serves callers that do not print it."""
    read_summary = summary["reading"]
    used_count = read_summary["points_kept"] - sum(split["points_outside"] for split in summary["parts"].values())
    has_parse_errors = bool(read_summary["dropped"].keys() & {"unreadable", "too_wide"})
    may_be_misread = read_summary["unread"] or read_summary["taxis_merged"] or has_parse_errors
    if may_be_misread or used_count < (1 - WARNING_DROP_FRACTION) * read_summary["points_read"]:
        logging.getLogger(__name__).warning(format_load_summary(summary))


def _format_entries(entries: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{heading:<13} {text}" for heading, text in entries)


def describe_participation(participation: Participation) -> str:
    """Describe how many clients took part in refitting the centres, or why the centres were not refitted."""
    clients = f"{participation['clients']:,} of {format_count(participation['asked'], 'client')}"
    if pass_count := participation["passes"]:
        return f"The centres were refitted from the secure sums of {clients}, {format_count(pass_count, 'time')}."
    if participation["clients"] >= MIN_REFIT_CLIENTS:
        reason = "too few completed a secure sum, or no vertex of a centre is visited by enough of their taxis"
        return f"The centres are still the server's: {clients} offered their sums, but {reason}."
    return (
        f"The centres are still the server's: a secure sum needs {MIN_REFIT_CLIENTS} clients, and only {clients} "
        "offered theirs before the deadline. A device does so only if it was started with --share-centres, "
        "and only if it has not sent the same sums in an earlier run."
    )


def describe_refit(refit: RefitSummary) -> Iterator[str]:
    """Yield a description of the participation and, if the centres were refitted, of the costs before and after."""
    yield describe_participation(refit)
    if refit["passes"]:
        server_costs = {name: f"{score['cost']:.3f}" for name, score in refit["server"].items()}
        fleet_costs = {name: f"{score['cost']:.3f}" for name, score in refit["fleet"].items()}
        yield (
            f"The optimum costs {server_costs['optimum']} with the server's centres and {fleet_costs['optimum']} with "
            f"the fleet's, and this policy {server_costs['policy']} and {fleet_costs['policy']}, where never cutting "
            "with the server's costs 1."
        )
