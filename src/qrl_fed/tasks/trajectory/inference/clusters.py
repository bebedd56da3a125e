"""Summary statistics for the segments of each cluster."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qrl_fed.data.frame import make_projection
from qrl_fed.data.logs import HOUR, Logs, compute_offsets, find_run_offsets, to_wall_clock
from qrl_fed.data.trajectories import CoordinateFrame
from qrl_fed.tasks.trajectory.inference.lengths import compute_distance_km
from qrl_fed.tasks.trajectory.inference.lines import LineCollection

ACTIVE_HOURS_SHARE = 0.8  # the share of a cluster's kilometres that is driven between `from_hour` and `to_hour`
_HOURS_PER_DAY = 24
_BATCH_STEPS = 100_000  # steps that are summed at a time, which bounds the memory


class Cluster(NamedTuple):
    """The statistics of one cluster. docs/formats.md describes the fields."""

    cluster: int
    segments: int
    taxis: int
    km: float
    hours: float
    speed_kmh: float
    from_hour: int | None
    to_hour: int | None
    peak_hour: int | None
    length_km: float


@dataclass(frozen=True, eq=False, repr=False)
class Clusters(LineCollection):
    """The clusters of a segmentation. Iterating yields each as a `Cluster`, in descending order of kilometres."""

    rows: list[Cluster]
    lines: list[np.ndarray]  # each centre's longitudes and latitudes [vertices, 2], indexed by cluster
    off_route: Cluster  # the segments of cluster -1

    @property
    def off_route_km(self) -> float:
        return self.off_route.km

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<{len(self):,} clusters>"

    def __iter__(self) -> Iterator[Cluster]:
        return iter(self.rows)

    def paths(self) -> Iterator[np.ndarray]:
        return (self.lines[row.cluster] for row in self)

    def to_columns(self) -> dict[str, Sequence[object] | np.ndarray]:
        return dict(zip(Cluster._fields, zip(*self, strict=True), strict=True))


def to_degrees(frame: CoordinateFrame, xy: np.ndarray) -> np.ndarray:
    """Convert positions [n, 2] in km to longitude and latitude [n, 2], rounded to about 10 cm."""
    projection = make_projection(frame.lon, frame.lat)
    return np.column_stack(projection(xy[:, 0], xy[:, 1], inverse=True)).round(6)


def summarise_clusters(
    logs: Logs, first: np.ndarray, last: np.ndarray, cluster: np.ndarray, lines: list[np.ndarray]
) -> Clusters:
    """Compute each cluster's statistics.

    Args:
        logs: The segmented logs.
        first: Each segment's first row in `logs.points`, of shape (segment_count,).
        last: Each segment's last row, inclusive.
        cluster: Each segment's cluster, or -1 if it is off every route.
        lines: Each cluster's centre line.
    """
    bin_count = len(lines) + 1
    bins = cluster % bin_count  # cluster -1 takes the last bin, so index -1 selects it
    hourly_km = _sum_hourly_km(logs, first, last, bins, bin_count)
    km = hourly_km.sum(axis=1).tolist()
    segment_hours = (logs.points.time[last] - logs.points.time[first]) / HOUR
    hours = np.bincount(bins, segment_hours, bin_count).tolist()
    segment_counts = np.bincount(bins, minlength=bin_count).tolist()
    taxi_numbers = np.searchsorted(logs.offsets, first, "right")
    taxi_bin_pairs = np.unique(taxi_numbers * bin_count + bins)
    taxi_counts = np.bincount(taxi_bin_pairs % bin_count, minlength=bin_count).tolist()

    def build_row(index: int) -> Cluster:
        speed_kmh = km[index] / hours[index] if hours[index] else math.nan
        active_hours = _find_active_hours(hourly_km[index])
        length_km = _compute_line_km(lines[index]) if index >= 0 else math.nan
        return Cluster(
            index,
            segment_counts[index],
            taxi_counts[index],
            km[index],
            hours[index],
            speed_kmh,
            *active_hours,
            length_km,
        )

    rows = sorted(map(build_row, range(len(lines))), key=lambda row: (-row.km, -row.segments))
    return Clusters(rows, lines, off_route=build_row(-1))


def _sum_hourly_km(logs: Logs, first: np.ndarray, last: np.ndarray, bins: np.ndarray, bin_count: int) -> np.ndarray:
    """Sum the segments' step lengths by bin and by the local hour of each step's midpoint, as [bin_count, 24]."""
    points = logs.points
    hourly_km = np.zeros((bin_count, _HOURS_PER_DAY))
    for start, stop in pairwise(find_run_offsets(first // _BATCH_STEPS)):
        step_counts = last[start:stop] - first[start:stop]
        row_shifts = first[start:stop] - compute_offsets(step_counts)[:-1]
        rows = row_shifts.repeat(step_counts) + np.arange(step_counts.sum())
        midpoint_times = (points.time[rows] + points.time[rows + 1]) // 2
        hours = to_wall_clock(midpoint_times, points.utc_offset[rows]) // HOUR % _HOURS_PER_DAY
        flat_indices = _HOURS_PER_DAY * bins[start:stop].repeat(step_counts) + hours
        step_km = compute_distance_km(points.lon[rows], points.lat[rows], points.lon[rows + 1], points.lat[rows + 1])
        hourly_km += np.bincount(flat_indices, step_km, hourly_km.size).reshape(hourly_km.shape)
    return hourly_km


def _compute_line_km(line: np.ndarray) -> float:
    """Compute the length of a line of longitudes and latitudes [n, 2]."""
    return float(compute_distance_km(*line[:-1].T, *line[1:].T).sum())


def _find_active_hours(hourly_km: np.ndarray) -> tuple[int | None, int | None, int | None]:
    """Return the start and end of the shortest window with ACTIVE_HOURS_SHARE of the distance, and the peak hour.

    The window may cross midnight. All three are None if there is no distance.
    """
    if not hourly_km.any():
        return None, None, None
    hours = np.arange(_HOURS_PER_DAY)
    window_km = hourly_km[(hours[:, None] + hours) % _HOURS_PER_DAY].cumsum(axis=0)  # [length − 1, start]
    last_offset = int(np.argmax(window_km.max(axis=1) >= ACTIVE_HOURS_SHARE * hourly_km.sum()))
    start = int(window_km[last_offset].argmax())
    return start, (start + last_offset) % _HOURS_PER_DAY + 1, int(hourly_km.argmax())
