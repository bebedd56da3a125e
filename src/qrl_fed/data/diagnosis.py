"""Refuse logs that appear to be misread, with the cause and a setting that is known to help."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.config.reading import NO_COLUMN
from qrl_fed.data.clean import clean_fleet, to_plane
from qrl_fed.data.logs import HOUR, MINUTE, NO_TIME, Limits, Logs, Points
from qrl_fed.data.trajectories import MIN_POINTS

MAX_MERGED_FRACTION = 0.25  # of all points, under ids that several vehicles seem to share
# If these reasons drop over half of the points, the wrong columns were probably selected.
MISREAD_REASONS = ("no_id", "too_wide", "unreadable", "out_of_range", "teleport")
MAX_PLAUSIBLE_SPEED_KMH = 1500  # faster than an airliner with a tailwind, so faster steps are not one vehicle's
SAMPLE_TAXI_COUNT = 20  # on which other settings are tried
SAMPLE_POINT_COUNT = 1000  # of each of those taxis
_STEP_QUANTILE = 0.9  # a suggested limit admits this fraction of the steps, with a margin
_LIMIT_MARGIN = 1.5
_ROUNDED_ID_PATTERN = re.compile(r"\d([.,]\d+)?[eE]\+\d+")  # such as 1.37E+18


class Remedy(NamedTuple):
    """Why points are dropped, and a setting that keeps them."""

    cause: str
    key: str
    value: object


class RemediableError(InputError):
    """The logs are unusable as they were read, and usable with other values of the settings in `keys`."""

    def __init__(self, message: str, keys: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.keys = keys


def sample_points(points: Points) -> Points:
    """Copy the earliest of a taxi's raw points that have a time and a position, in order of time."""
    rows = np.flatnonzero((points.time > NO_TIME) & (np.abs(points.lat) <= 90) & (np.abs(points.lon) <= 180))
    return points.select_rows(rows[np.argsort(points.time[rows], kind="stable")[:SAMPLE_POINT_COUNT]])


def check_logs(logs: Logs, samples: Mapping[str, Points], id_column: str) -> None:
    """Check that cleaning left plausible logs.

    Args:
        logs: The cleaned logs.
        samples: The result of `sample_points` for some taxis, by id.
        id_column: The name of the column that identifies the taxis.

    Raises:
        InputError: If vehicles share ids, no trajectory remains, or `MISREAD_REASONS` dropped most points. It is a
            `RemediableError` if other settings are known to help.
    """
    if rounded_id := next(filter(_ROUNDED_ID_PATTERN.fullmatch, logs.merged), None):
        advice = "the ids look rounded by a spreadsheet, so export them again as text"
        raise InputError(f"{logs.label}: the id {rounded_id!r} appears to be shared by several vehicles: {advice}")
    points_read = logs.summarise_counts()["points_read"]
    is_merged = _has_merged_ids(logs)
    is_mostly_dropped = 2 * sum(logs.dropped.get(reason, 0) for reason in MISREAD_REASONS) > points_read
    if logs.ids and not is_merged and not is_mostly_dropped:
        return
    columns = logs.layout_descriptions[0].partition("(")[2].removesuffix(")")
    remedies = _find_remedies(logs, samples, id_column)
    if is_merged and not remedies:
        advice = "set id_column to the taxi's column, or to `path` if each file is a taxi; or check time_column"
        if "date of the path" in columns:
            advice += ", since times of day can cover only one day"
        taxi_id = next(iter(logs.merged))[:60]
        raise InputError(
            f"{logs.label}: the id {taxi_id!r} appears to be shared by several vehicles: {advice} (using {columns})"
        )
    if not logs.ids:
        problem = f"has no trajectory of {MIN_POINTS} points"
    elif is_mostly_dropped:
        problem = f"would lose most of its {points_read:,} points"
    else:
        problem = "has many implausible steps"
    drop_counts = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in logs.dropped.items())
    advice = _format_remedies(remedies) or "check id_column, time_column, lat_column and lon_column"
    message = f"{logs.label} {problem} (dropped: {drop_counts}): {advice} (using {columns})"
    if remedies:
        raise RemediableError(message, frozenset(remedy.key for remedy in remedies))
    raise InputError(message)


def find_advice(logs: Logs, samples: Mapping[str, Points], id_column: str) -> str | None:
    """Return the settings that would keep most points, for logs that `check_logs` accepts although they lost most."""
    lost_count = logs.dropped.get("too_short", 0) + logs.dropped.get("teleport", 0)
    return _format_remedies(_find_remedies(logs, samples, id_column)) if lost_count > logs.offsets[-1] else None


def _format_remedies(remedies: list[Remedy]) -> str | None:
    if not remedies:
        return None
    causes = ", and ".join(remedy.cause for remedy in remedies)
    settings = " ".join(f"{remedy.key}={remedy.value}" for remedy in remedies)
    return f"{causes}: set {settings}"


def _has_merged_ids(logs: Logs) -> bool:
    """Return whether too many points are under ids that vehicles share. Trips stay intact under any id."""
    return not logs.trips and sum(logs.merged.values()) > MAX_MERGED_FRACTION * logs.summarise_counts()["points_read"]


def _find_remedies(logs: Logs, samples: Mapping[str, Points], id_column: str) -> list[Remedy]:
    """Return the fewest settings with which cleaning keeps most of `samples`, if there are any."""
    points_read = logs.summarise_counts()["points_read"]
    if 2 * logs.dropped.get("flagged_invalid", 0) > points_read:
        return [Remedy("the file flags most rows as invalid", "valid_column", NO_COLUMN)]
    if 2 * sum(logs.dropped.get(reason, 0) for reason in MISREAD_REASONS if reason != "teleport") > points_read:
        return []
    whole_logs = {taxi_id: points._replace(trip=np.zeros_like(points.trip)) for taxi_id, points in samples.items()}
    # Each is the points, whether they are trips, and any remedy that this implies.
    groupings: list[tuple[Mapping[str, Points], bool, list[Remedy]]] = [(samples, logs.trips, [])]
    if logs.trips:
        groupings.append((whole_logs, False, [Remedy("its trips are too short", "trip_column", NO_COLUMN)]))
    groupings.append((whole_logs, True, [Remedy("a day or a trip has too few points", "trip_column", id_column)]))
    for points, has_trips, trip_remedies in groupings:
        for limits, limit_remedies in _iter_limits(logs.limits, samples):
            if remedies := limit_remedies + trip_remedies:
                trial = clean_fleet(points, points.__getitem__, "", has_trips, use_interpreter=True, limits=limits)
                if trial.offsets[-1] > sum(trial.dropped.values()) and not trial.merged:
                    return remedies
    return []


def _iter_limits(limits: Limits, samples: Mapping[str, Points]) -> Iterator[tuple[Limits, list[Remedy]]]:
    """Yield `limits` and then looser ones that suit `samples`, each with the remedies that give it."""
    yield limits, []
    tracks = [points for points in samples.values() if len(points.time) >= MIN_POINTS]
    if not tracks:
        return
    steps = np.concatenate([np.diff(points.time) for points in tracks])
    step_km = np.concatenate([np.abs(np.diff(to_plane(points))) for points in tracks])
    is_later = steps > 0
    if not is_later.any():
        return
    gap_minutes = float(np.quantile(steps[is_later], _STEP_QUANTILE)) / MINUTE
    speed_kmh = float(np.quantile(step_km[is_later] / steps[is_later], _STEP_QUANTILE)) * HOUR
    remedies: list[Remedy] = []
    if gap_minutes > limits.max_gap_minutes:
        max_gap_minutes = math.ceil(_LIMIT_MARGIN * gap_minutes)
        cause = f"its points are up to {gap_minutes:,.0f} minutes apart, over the limit of {limits.max_gap_minutes:g}"
        remedies.append(Remedy(cause, "max_gap_minutes", max_gap_minutes))
        limits = limits._replace(max_gap_minutes=max_gap_minutes)
        yield limits, list(remedies)
    if limits.max_speed_kmh < speed_kmh <= MAX_PLAUSIBLE_SPEED_KMH:
        max_speed_kmh = math.ceil(_LIMIT_MARGIN * speed_kmh)
        cause = f"its vehicles move at up to {speed_kmh:,.0f} km/h, over the limit of {limits.max_speed_kmh:g}"
        remedies.append(Remedy(cause, "max_speed_kmh", max_speed_kmh))
        yield limits._replace(max_speed_kmh=max_speed_kmh), remedies
