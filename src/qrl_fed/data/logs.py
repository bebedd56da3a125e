"""Cleaned GPS logs, with the ids, times and degrees of their source."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict, TypeGuard
from zoneinfo import ZoneInfo

import numpy as np

from qrl_fed.config.reading import AS_WRITTEN, DEFAULT_MAX_GAP_MINUTES, DEFAULT_MAX_SPEED_KMH, ReadSettings

if TYPE_CHECKING:
    from pandas import DataFrame

SECOND = 1_000_000  # times are integer microseconds
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
NO_OFFSET = -(2**15)  # sentinel `utc_offset` of a time that was written without a time zone
NO_TIME = -(2**62)  # sentinel `time` of a raw point whose time could not be parsed
NO_TRIP = -1  # sentinel `trip` of a raw point whose trip cell is empty
COLUMN_TYPES = (np.int64, np.int16, np.float64, np.float64, np.int32)  # of the fields of `Points` in `Logs`


class Points(NamedTuple):
    """GPS points as columns, each of shape (point_count,)."""

    time: np.ndarray  # int64 µs since 1970: UTC if there is an offset, otherwise the local time as written
    utc_offset: np.ndarray  # int16 minutes, or NO_OFFSET
    lon: np.ndarray  # float64 degrees
    lat: np.ndarray  # float64 degrees
    trip: np.ndarray  # in `Logs`, the int32 index of the trajectory within its taxi; in raw points, any trip key

    def select_rows(self, rows: np.ndarray | slice) -> Points:
        return Points(*(column[rows] for column in self))


class Limits(NamedTuple):
    """The settings that bound one step of a trajectory."""

    max_gap_minutes: float = DEFAULT_MAX_GAP_MINUTES
    max_speed_kmh: float = DEFAULT_MAX_SPEED_KMH

    @classmethod
    def from_settings(cls, settings: ReadSettings) -> Limits:
        return cls(settings.max_gap_minutes, settings.max_speed_kmh)

    @property
    def max_gap(self) -> int:
        """`max_gap_minutes` in µs."""
        return round(self.max_gap_minutes * MINUTE)


DEFAULT_LIMITS = Limits()


class LogCounts(TypedDict):
    """The totals of a `Logs`. `dropped` counts points by reason."""

    taxis: int
    trajectories: int
    points_read: int
    points_kept: int
    dropped: dict[str, int]


def concatenate_points(chunks: Sequence[Points]) -> Points:
    """Concatenate `chunks`. A single chunk is returned without a copy."""
    if not chunks:
        return Points(*(np.empty(0, dtype) for dtype in COLUMN_TYPES))
    if len(chunks) == 1:
        return chunks[0]
    return Points(*map(np.concatenate, zip(*chunks, strict=True)))


def compute_offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the start of each of these consecutive runs, and the end of the last. The shape is (run_count + 1,)."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return offsets.cumsum()


def find_run_offsets(keys: np.ndarray) -> np.ndarray:
    """Return the start of each run of equal keys, and the end of the last. The shape is (run_count + 1,)."""
    is_boundary = np.ones(len(keys) + 1, bool)
    is_boundary[1:-1] = keys[1:] != keys[:-1]
    return is_boundary.nonzero()[0]


def sort_by_hash(ids: Sequence[str], salt: str) -> list[int]:
    """Return the indices of `ids` in a pseudo-random order. Adding an id does not reorder the others."""
    return sorted(range(len(ids)), key=lambda index: hashlib.sha256(f"{salt}:{ids[index]}".encode()).digest())


@dataclass(frozen=True, eq=False, repr=False)
class Logs:
    """The cleaned points of a fleet. Taxis are sorted by id, and taxi n has the rows `offsets[n]:offsets[n + 1]`.

    A taxi's trajectories are sorted by start time. Each has at least 10 points, at strictly increasing times. Only
    trips can overlap in time.
    """

    ids: list[str]
    offsets: np.ndarray  # int64 (taxi_count + 1,)
    points: Points
    label: str  # the name of the data in messages
    trips: bool = False  # whether the source marked its trips, in which case they were not split at midnight
    limits: Limits = DEFAULT_LIMITS  # with which the points were cleaned
    trip_ids: Sequence[str | None] = ()  # of every trajectory in order, as the source wrote them; empty without trips
    dropped: dict[str, int] = field(default_factory=dict)  # counts of dropped points, by reason
    examples: dict[str, str] = field(default_factory=dict)  # one dropped cell or point, by reason
    taxis_dropped: dict[str, int] = field(default_factory=dict)  # by the reason that dropped most of their points
    merged: dict[str, int] = field(default_factory=dict)  # the point count of each id that vehicles seem to share
    skipped: dict[str, int] = field(default_factory=dict)  # counts of files and trips without points, by reason
    layout_descriptions: tuple[str, ...] = ()  # each file format that was read, with the selected columns
    unread_files: tuple[str, ...] = ()  # the names of skipped files that might have been logs
    source: Path | None = None  # the file or directory that was read

    def __repr__(self) -> str:
        return f"<Logs {self.label!r}: {len(self.ids):,} taxis, {self.offsets[-1]:,} points>"

    def get_taxi_points(self, index: int) -> Points:
        """Return a view of the points of the taxi at `index`."""
        return self.points.select_rows(slice(self.offsets[index], self.offsets[index + 1]))

    def select_taxis(self, taxi_indices: Iterable[int]) -> Logs:
        """Return the logs of these taxis, sorted by id, without `trip_ids` and the counts from reading."""
        sorted_indices = sorted(set(taxi_indices))
        ids = [self.ids[index] for index in sorted_indices]
        taxis = [self.get_taxi_points(index) for index in sorted_indices]
        offsets = compute_offsets([len(taxi.time) for taxi in taxis])
        return Logs(ids, offsets, concatenate_points(taxis), self.label, self.trips, self.limits)

    def compute_digest(self) -> str:
        """Return the SHA-256 of the ids, times and degrees. It precedes projection, so it is machine-independent."""
        hasher = hashlib.sha256("\n".join(self.ids).encode())
        for column in (self.offsets, *self.points):
            hasher.update(column.data)
        return hasher.hexdigest()

    def summarise_counts(self) -> LogCounts:
        """Count the taxis, the trajectories, and the points before and after cleaning."""
        point_count = int(self.offsets[-1])
        last_trajectory_indices = self.points.trip[self.offsets[1:] - 1]
        return {
            "taxis": len(self.ids),
            "trajectories": int((last_trajectory_indices + 1).sum()),
            "points_read": point_count + sum(self.dropped.values()),
            "points_kept": point_count,
            "dropped": dict(self.dropped),
        }

    def get_trip_ids(self, rows: np.ndarray) -> np.ndarray:
        """Return the trip id of each of `rows`, or None where the source has none, as an array of objects."""
        if not self.trip_ids:
            return np.full(len(rows), None)
        trajectory_offsets = compute_offsets(self.points.trip[self.offsets[1:] - 1] + 1)
        taxi_indices = np.searchsorted(self.offsets, rows, "right") - 1
        return np.array(self.trip_ids, object)[trajectory_offsets[taxi_indices] + self.points.trip[rows]]

    def get_datetimes(self, rows: np.ndarray) -> list[datetime]:
        """Return the local times of `rows`. A time is timezone-aware if its point has a UTC offset."""
        utc_offsets = self.points.utc_offset[rows]
        naive_times = to_wall_clock(self.points.time[rows], utc_offsets).astype("datetime64[us]").tolist()
        zones = {offset: timezone(timedelta(minutes=offset)) for offset in set(utc_offsets.tolist()) - {NO_OFFSET}}
        return [
            time.replace(tzinfo=zones.get(offset))
            for time, offset in zip(naive_times, utc_offsets.tolist(), strict=True)
        ]

    def find_online_intervals(self, index: int) -> np.ndarray:
        """Return the intervals in which the taxi at `index` logged points, split at gaps over the limit.

        The result has shape (interval_count, 2), with each start and end in seconds since 1970.
        """
        time = np.sort(self.get_taxi_points(index).time)
        gap_indices = np.flatnonzero(np.diff(time) > self.limits.max_gap)
        return np.column_stack((time[np.append(0, gap_indices + 1)], time[np.append(gap_indices, -1)])) / SECOND


def is_dataframe(source: object) -> TypeGuard[DataFrame]:
    """Return whether `source` is a pandas DataFrame, without importing pandas, which is optional."""
    return hasattr(source, "iloc") and getattr(source, "ndim", None) == 2


def find_timezone(lon: float, lat: float, timezone: str | None) -> ZoneInfo | None:
    """Return the zone that `timezone` names, or the position's zone if it is None. Return None for `AS_WRITTEN`."""
    if timezone is None:
        from tzfpy import get_tz

        timezone = get_tz(lon, lat) or "UTC"
    return None if timezone == AS_WRITTEN else ZoneInfo(timezone)


def to_wall_clock(time: np.ndarray, utc_offset: np.ndarray) -> np.ndarray:
    """Convert `time` to local time, in µs since 1970-01-01 00:00 on the local clock."""
    return time + np.where(utc_offset == NO_OFFSET, 0, utc_offset).astype(np.int64) * MINUTE
