"""Clean raw points into `Logs`. Each taxi is cleaned independently, and cleaning is idempotent."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import numpy as np

from qrl_fed.data.logs import (
    COLUMN_TYPES,
    DAY,
    DEFAULT_LIMITS,
    HOUR,
    MINUTE,
    NO_OFFSET,
    NO_TIME,
    Limits,
    Logs,
    Points,
    compute_offsets,
    find_run_offsets,
)
from qrl_fed.data.trajectories import MIN_POINTS

TOO_WIDE = NO_TIME - 1  # sentinel time of a raw point whose row has more cells than the header
MISSING_DATA = NO_TIME - 2  # sentinel time of a raw point in a Porto trip that is marked MISSING_DATA
FLAGGED = NO_TIME - 3  # sentinel time of a raw point whose row the file flags as invalid
KM_PER_DEGREE = 111.195  # of latitude, on a sphere with the Earth's mean radius
GPS_ERROR_KM = 0.1  # without this tolerance, the noise in a one-second log would exceed the speed limit
MAX_JUMP_FRACTION = 0.25  # of an id's steps; with more jumps, several vehicles probably share the id
MAX_INTERPRETED_POINTS = 20_000  # the interpreter cleans this many points in less time than Numba takes to start


def clean_fleet(
    taxi_ids: Iterable[str],
    get_raw_points: Callable[[str], Points],
    label: str,
    has_trips: bool = False,
    use_interpreter: bool = False,
    limits: Limits = DEFAULT_LIMITS,
    trip_ids: Mapping[int, str] | None = None,
) -> Logs:
    """Drop invalid points, and split each taxi's remaining points into trajectories.

    Args:
        taxi_ids: The taxis to clean, in any order.
        get_raw_points: Returns the points of a taxi id. It is called once for each id.
        label: The name of the data in messages.
        has_trips: Whether the source marks trips. If not, trajectories are split at midnight.
        use_interpreter: Run the loops without Numba, which is faster up to `MAX_INTERPRETED_POINTS` in total.
        limits: The longest gap and the highest speed within a trajectory.
        trip_ids: The source's id of each trip key.

    Returns:
        The logs of the taxis that have at least one trajectory, with counts of the dropped points and taxis.
    """
    dropped: Counter[str] = Counter()
    taxis_dropped: Counter[str] = Counter()
    examples: dict[str, str] = {}
    point_counts: dict[str, int] = {}
    merged: dict[str, int] = {}
    trajectory_trip_ids: list[str | None] = []
    buffers = [bytearray() for _ in COLUMN_TYPES]  # concatenating arrays instead would double the peak memory
    for taxi_id in sorted(taxi_ids):
        drop_counts: Counter[str] = Counter()
        points, trip_keys, is_merged = _clean_taxi(
            get_raw_points(taxi_id), has_trips, use_interpreter, limits, drop_counts, examples
        )
        if trip_ids:
            trajectory_trip_ids += map(trip_ids.get, trip_keys.tolist())
        dropped.update(drop_counts)
        if is_merged:
            merged[taxi_id] = len(points.time) + drop_counts.total()
        if not len(points.time):
            main_reason = max(drop_counts, key=drop_counts.__getitem__, default="too_short")
            taxis_dropped[main_reason] += 1
        else:
            point_counts[taxi_id] = len(points.time)
            for buffer, column in zip(buffers, points, strict=True):
                buffer += column.data
    return Logs(
        ids=list(point_counts),
        offsets=compute_offsets(list(point_counts.values())),
        points=Points(*(np.frombuffer(buffer, dtype) for buffer, dtype in zip(buffers, COLUMN_TYPES, strict=True))),
        label=label,
        trips=has_trips,
        limits=limits,
        trip_ids=trajectory_trip_ids,
        dropped=dict(dropped),
        examples=examples,
        taxis_dropped=dict(taxis_dropped),
        merged=merged,
    )


def to_plane(points: Points) -> np.ndarray:
    """Return approximate positions in km, as complex numbers whose real part points east."""
    lon_scale = math.cos(math.radians(points.lat[len(points.lat) // 2]))
    return (points.lon * lon_scale + 1j * points.lat) * KM_PER_DEGREE


def find_jumps(points: Points, max_speed_kmh: float) -> np.ndarray:
    """Return a mask, of shape (point_count - 1,), of the steps that are implausible for one vehicle.

    `points` must be sorted by time. A step is implausible if it is too fast, or if it returns to a position of two to
    four points earlier, as happens when the points of several vehicles are interleaved.
    """
    position_km = to_plane(points)
    step_km = np.abs(position_km[1:] - position_km[:-1])
    has_seconds = (points.time[:100] % MINUTE).any()
    time_tolerance = 0 if has_seconds else MINUTE  # the times may have been truncated to minutes
    max_step_km = (points.time[1:] - points.time[:-1] + time_tolerance) * (max_speed_kmh / HOUR)
    for lag in (2, 3, 4):
        displacement_km = np.abs(position_km[lag:] - position_km[:-lag])
        np.minimum(max_step_km[lag - 1 :], 3 * displacement_km, out=max_step_km[lag - 1 :])
    return step_km > max_step_km + 2 * GPS_ERROR_KM


def _has_multiple_vehicles(points: Points, max_speed_kmh: float) -> bool:
    """Return whether points that are sorted by time have the jumps of several vehicles under one id."""
    if len(points.time) < 2 * MIN_POINTS:
        return False
    jump_times = points.time[1:][find_jumps(points, max_speed_kmh)]
    if len(jump_times) <= MAX_JUMP_FRACTION * len(points.time):
        return False
    # The end of daylight saving time also interleaves points, but for at most one hour.
    return bool(np.ptp(jump_times) >= min(HOUR, np.ptp(points.time) / 2))


def _clean_taxi(
    raw_points: Points,
    has_trips: bool,
    use_interpreter: bool,
    limits: Limits,
    drop_counts: Counter[str],
    examples: dict[str, str],
) -> tuple[Points, np.ndarray, bool]:
    """Return one taxi's cleaned points, each trajectory's trip key, and whether several vehicles seem to share its id.

    `drop_counts` and `examples` are updated for each reason that drops a point.
    """
    mark_reachable, mark_starts = (_mark_reachable, _mark_trajectory_starts) if use_interpreter else _compile_loops()

    def filter_points(points: Points, is_valid: np.ndarray, reason: str) -> Points:
        dropped_count = len(is_valid) - int(np.count_nonzero(is_valid))
        if not dropped_count:
            return points
        drop_counts[reason] += dropped_count
        if reason not in examples:
            first_dropped = points.select_rows(np.flatnonzero(~is_valid)[:1])
            if first_dropped.time[0] > NO_TIME:
                examples[reason] = _format_point(first_dropped)
        return points.select_rows(np.flatnonzero(is_valid))

    points = filter_points(raw_points, raw_points.time != TOO_WIDE, "too_wide")
    points = filter_points(points, points.time != MISSING_DATA, "missing_data")
    points = filter_points(points, points.time != FLAGGED, "flagged_invalid")
    is_readable = (points.time != NO_TIME) & ~np.isnan(points.lat) & ~np.isnan(points.lon)
    points = filter_points(points, is_readable, "unreadable")
    points = filter_points(points, (np.abs(points.lat) <= 90) & (np.abs(points.lon) <= 180), "out_of_range")
    points = filter_points(points, (points.lat != 0) | (points.lon != 0), "zero_position")

    points = _sort_points(points)
    is_merged = _has_multiple_vehicles(
        points.select_rows(np.argsort(points.time, kind="stable")) if has_trips else points, limits.max_speed_kmh
    )
    is_new_time = np.ones(len(points.time), bool)
    is_new_time[1:] = (points.time[1:] != points.time[:-1]) | (points.trip[1:] != points.trip[:-1])
    points = filter_points(points, is_new_time, "repeated_time")

    is_reachable = np.zeros(len(points.time), bool)
    trip_offsets = find_run_offsets(points.trip)
    mark_reachable(
        points.time,
        points.lon,
        points.lat,
        trip_offsets,
        float(limits.max_speed_kmh),
        is_reachable,
        np.empty_like(points.time),
    )
    points = filter_points(points, is_reachable, "teleport")

    start_rows = np.empty_like(points.time)
    mark_starts(points.time, points.utc_offset, points.trip, not has_trips, limits.max_gap, start_rows)
    row_trip_keys = points.trip
    points = points._replace(trip=start_rows)
    lengths = np.diff(find_run_offsets(start_rows))
    is_long_enough = lengths >= MIN_POINTS
    points = filter_points(points, np.repeat(is_long_enough, lengths), "too_short")
    lengths = lengths[is_long_enough]
    if has_trips:
        start_times = np.repeat(points.time[compute_offsets(lengths)[:-1]], lengths)
        points = points.select_rows(np.argsort(start_times, kind="stable"))
        lengths = np.diff(find_run_offsets(points.trip))
    trajectory_indices = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    trip_keys = row_trip_keys[points.trip[compute_offsets(lengths)[:-1]]]
    return points._replace(trip=trajectory_indices), trip_keys, is_merged


def _format_point(points: Points) -> str:
    """Format the time, latitude and longitude of the first point."""
    time = np.datetime64(int(points.time[0]), "us").item()
    zone_suffix = "" if points.utc_offset[0] == NO_OFFSET else "Z"
    return f"{time}{zone_suffix}, {points.lat[0]}, {points.lon[0]}"


def _sort_points(points: Points) -> Points:
    """Sort by trip and time. Position breaks ties, so the result does not depend on the order of the input."""
    rows = np.lexsort((points.time, points.trip))
    time = points.time[rows]
    trip = points.trip[rows]
    tie_indices = np.flatnonzero((time[1:] == time[:-1]) & (trip[1:] == trip[:-1]))
    if len(tie_indices):
        # Sorting only the tied rows by every column is several times faster than sorting all rows that way.
        is_tied = np.zeros(len(rows), bool)
        is_tied[tie_indices] = True
        is_tied[tie_indices + 1] = True
        tied = points.select_rows(rows[is_tied])
        rows[is_tied] = rows[is_tied][np.lexsort((tied.utc_offset, tied.lat, tied.lon, tied.time, tied.trip))]
    return points.select_rows(rows)


@cache
def _compile_loops() -> tuple[Callable[..., None], Callable[..., None]]:
    """Return the Numba versions of `_mark_reachable` and `_mark_trajectory_starts`."""
    from qrl_fed.jit import compiled, kernel

    kernel(_is_reachable)
    return compiled(_mark_reachable), compiled(_mark_trajectory_starts)


def _mark_reachable(
    time: np.ndarray,
    lon: np.ndarray,
    lat: np.ndarray,
    trip_offsets: np.ndarray,
    max_speed_kmh: float,
    is_reachable: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Set `is_reachable` for a subset of each trip's points in which no step exceeds the speed limit.

    At a jump, the side with fewer conflicting points is dropped. `stack` is a scratch array of shape (point_count,)
    for the rows that are accepted so far.
    """
    for trip in range(len(trip_offsets) - 1):
        row = trip_offsets[trip]
        trip_end = trip_offsets[trip + 1]
        stack_size = 0
        while row < trip_end:
            run_end = row + 1
            if stack_size and not _is_reachable(time, lon, lat, max_speed_kmh, stack[stack_size - 1], row):
                while (
                    run_end < trip_end
                    and _is_reachable(time, lon, lat, max_speed_kmh, run_end - 1, run_end)
                    and not _is_reachable(time, lon, lat, max_speed_kmh, stack[stack_size - 1], run_end)
                ):
                    run_end += 1
                later_count = run_end - row
                earlier_count = 1
                while earlier_count < min(later_count, stack_size) and not _is_reachable(
                    time, lon, lat, max_speed_kmh, stack[stack_size - 1 - earlier_count], row
                ):
                    earlier_count += 1
                if earlier_count < later_count:
                    stack_size -= earlier_count
                else:
                    row = run_end
            while row < run_end:
                stack[stack_size] = row
                stack_size += 1
                row += 1
        for index in range(stack_size):
            is_reachable[stack[index]] = True


def _is_reachable(
    time: np.ndarray, lon: np.ndarray, lat: np.ndarray, max_speed_kmh: float, earlier_row: int, later_row: int
) -> bool:
    """Return whether the step between two rows is within `max_speed_kmh`, with a tolerance of `GPS_ERROR_KM`."""
    east = abs(lon[later_row] - lon[earlier_row])
    east = min(east, 360 - east) * math.cos(math.radians(lat[later_row] + lat[earlier_row]) / 2)
    north = lat[later_row] - lat[earlier_row]
    max_degrees = (GPS_ERROR_KM + max_speed_kmh * (time[later_row] - time[earlier_row]) / HOUR) / KM_PER_DEGREE
    return east * east + north * north <= max_degrees * max_degrees


def _mark_trajectory_starts(
    time: np.ndarray,
    utc_offset: np.ndarray,
    trip: np.ndarray,
    split_at_midnight: bool,
    max_gap: int,
    start_rows: np.ndarray,
) -> None:
    """Fill `start_rows` with the first row of each row's trajectory.

    A trajectory starts at a new trip, after a gap of over `max_gap` µs, and optionally at midnight. It uses the UTC
    offset of its first point throughout, so its clock is continuous across a daylight saving change.
    """
    start_row = 0
    next_midnight = 0
    for row in range(len(time)):
        is_continuation = row > 0 and trip[row] == trip[row - 1] and time[row] - time[row - 1] <= max_gap
        if not is_continuation or (split_at_midnight and time[row] >= next_midnight):
            offset = 0 if utc_offset[row] == NO_OFFSET else np.int64(utc_offset[row]) * MINUTE
            start_row = row
            next_midnight = ((time[row] + offset) // DAY + 1) * DAY - offset
        start_rows[row] = start_row
