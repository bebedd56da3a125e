"""Apply the settings `source_timezone` and `timezone` to raw points."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from qrl_fed.data.logs import MINUTE, NO_OFFSET, NO_TIME, SECOND, Points, find_timezone

_BIN_SECONDS = 900  # UTC offsets change only on a quarter of an hour, so one lookup serves a bin of this length


def apply_source_timezone(points: Points, source_timezone: str | None) -> Points:
    """Make the points that have no offset timezone-aware. A wall-clock time that occurs twice is the earlier one."""
    if source_timezone is None:
        return points
    is_naive = (points.utc_offset == NO_OFFSET) & (points.time > NO_TIME)
    offsets = _find_offsets(points.time[is_naive], ZoneInfo(source_timezone), _get_wall_clock_offset)
    time = points.time.copy()
    time[is_naive] -= offsets.astype(np.int64) * MINUTE
    utc_offset = points.utc_offset.copy()
    utc_offset[is_naive] = offsets
    return points._replace(time=time, utc_offset=utc_offset)


def apply_timezone(points: Points, timezone: str | None) -> Points:
    """Give one taxi's timezone-aware points the offsets of `timezone`, or of its median position if that is None.

    A point without an offset is already in local time, and is not changed.
    """
    is_aware = (points.utc_offset != NO_OFFSET) & (points.time > NO_TIME)
    if not is_aware.any():
        return points
    zone = find_timezone(*_compute_median_position(points), timezone)
    if zone is None:
        return points
    utc_offset = points.utc_offset.copy()
    utc_offset[is_aware] = _find_offsets(points.time[is_aware], zone, _get_instant_offset)
    return points._replace(utc_offset=utc_offset)


def _find_offsets(time: np.ndarray, zone: ZoneInfo, get_offset: Callable[[ZoneInfo, int], int]) -> np.ndarray:
    """Return the UTC offset in minutes at each time. `get_offset` is called once for each bin."""
    time_bins, bin_indices = np.unique(time // (_BIN_SECONDS * SECOND), return_inverse=True)
    return np.array([get_offset(zone, time_bin) for time_bin in time_bins.tolist()], np.int16)[bin_indices]


def _compute_median_position(points: Points) -> tuple[float, float]:
    """Return the median longitude and latitude of the valid positions, or (0, 0) if there are none."""
    rows = np.flatnonzero((np.abs(points.lat) <= 90) & (np.abs(points.lon) <= 180) & (points.lat * points.lon != 0))
    if not len(rows):
        return 0.0, 0.0
    middle = len(rows) // 2
    return np.sort(points.lon[rows])[middle], np.sort(points.lat[rows])[middle]


@lru_cache(maxsize=1 << 16)
def _get_instant_offset(zone: ZoneInfo, time_bin: int) -> int:
    return _get_offset_minutes(datetime.fromtimestamp(_BIN_SECONDS * time_bin, zone))


@lru_cache(maxsize=1 << 16)
def _get_wall_clock_offset(zone: ZoneInfo, time_bin: int) -> int:
    return _get_offset_minutes(datetime.fromtimestamp(_BIN_SECONDS * time_bin, UTC).replace(tzinfo=zone))


def _get_offset_minutes(time: datetime) -> int:
    return (time.utcoffset() or timedelta()) // timedelta(minutes=1)
