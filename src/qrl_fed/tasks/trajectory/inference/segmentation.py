"""The result of segmenting logs with a policy."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrl_fed.data.frame import count_sampling
from qrl_fed.data.logs import NO_OFFSET, Logs, to_wall_clock
from qrl_fed.data.trajectories import CoordinateFrame
from qrl_fed.tasks.trajectory.inference.clusters import Clusters, summarise_clusters
from qrl_fed.tasks.trajectory.inference.lengths import compute_segment_mm, to_length_and_speed
from qrl_fed.tasks.trajectory.inference.lines import LineCollection

if TYPE_CHECKING:
    import geopandas

BATCH_POINTS = 100_000  # points that one thread segments at a time
_ROW_BATCH_SIZE = 100_000  # segments that are converted to Python objects at a time, which bounds the memory
_PATH_BATCH_SIZE = 1000  # segments whose points are copied at a time, which bounds the memory
_TIME_FIELDS = ("start_time", "end_time")


class Segment(NamedTuple):
    """One segment of a trajectory. docs/formats.md describes the fields."""

    taxi: str
    trajectory: int
    segment: int
    start_time: datetime
    end_time: datetime
    points: int
    cluster: int
    distance_km: float
    start_lat: float
    start_lon: float
    end_lat: float
    end_lon: float
    trip_id: str | None
    length_km: float
    speed_kmh: float


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation(LineCollection):
    """The segments of some logs, ordered by taxi and time. Iterating yields each as a `Segment`."""

    logs: Logs
    frame: CoordinateFrame  # in which they were thinned and split
    centres: list[np.ndarray]  # each cluster's line [vertices, 2], as longitude and latitude
    first: np.ndarray  # each segment's first row in `logs.points`
    last: np.ndarray  # each segment's last row, inclusive
    segment: np.ndarray  # each segment's index in its trajectory
    cluster: np.ndarray
    distance_km: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    def __repr__(self) -> str:
        return f"<Segmentation of {self.logs.label!r}: {len(self):,} segments>"

    def __iter__(self) -> Iterator[Segment]:
        for start in range(0, len(self), _ROW_BATCH_SIZE):
            batch = slice(start, start + _ROW_BATCH_SIZE)
            columns = (
                self.logs.get_datetimes(column[batch]) if name in _TIME_FIELDS else column[batch].tolist()
                for name, column in self.columns.items()
            )
            yield from map(Segment, *columns, strict=True)

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """An array for each field of `Segment`, in order. The time fields hold row indices into `logs.points`."""
        points = self.logs.points
        taxi_indices = np.searchsorted(self.logs.offsets, self.first, "right") - 1
        trajectory_counts = np.cumsum(self.segment == 0)
        taxi_first_segments = np.searchsorted(taxi_indices, taxi_indices)
        durations = points.time[self.last] - points.time[self.first]
        length_km, speed_kmh = to_length_and_speed(compute_segment_mm(points, self.first, self.last), durations)
        return {
            "taxi": np.array(self.logs.ids, object)[taxi_indices],
            "trajectory": trajectory_counts - trajectory_counts[taxi_first_segments],
            "segment": self.segment,
            "start_time": self.first,
            "end_time": self.last,
            "points": self.last - self.first + 1,
            "cluster": self.cluster,
            "distance_km": self.distance_km,
            "start_lat": points.lat[self.first],
            "start_lon": points.lon[self.first],
            "end_lat": points.lat[self.last],
            "end_lon": points.lon[self.last],
            "trip_id": self.logs.get_trip_ids(self.first),
            "length_km": length_km,
            "speed_kmh": speed_kmh,
        }

    @property
    def has_utc_offsets(self) -> bool:
        """Whether every time has a UTC offset. If so, time columns are in UTC, and otherwise in wall-clock time."""
        return bool((self.logs.points.utc_offset != NO_OFFSET).all())

    def to_columns(self) -> dict[str, np.ndarray]:
        points = self.logs.points
        columns = dict(self.columns)
        has_utc_offsets = self.has_utc_offsets
        for name in _TIME_FIELDS:
            rows = columns[name]
            times = points.time[rows]
            if not has_utc_offsets:
                times = to_wall_clock(times, points.utc_offset[rows])
            columns[name] = times.astype("datetime64[us]")
        return columns

    def to_geopandas(self) -> geopandas.GeoDataFrame:
        dataframe = super().to_geopandas()
        if self.has_utc_offsets:
            for name in _TIME_FIELDS:
                dataframe[name] = dataframe[name].dt.tz_localize("UTC")
        return dataframe

    @cached_property
    def clusters(self) -> Clusters:
        """The statistics and the centre line of each cluster."""
        return summarise_clusters(self.logs, self.first, self.last, self.cluster, self.centres)

    def paths(self) -> Iterator[np.ndarray]:
        """Yield each segment's longitudes and latitudes, of shape (point_count, 2), including thinned-out points."""
        points = self.logs.points
        for batch_start in range(0, len(self), _PATH_BATCH_SIZE):
            batch = slice(batch_start, batch_start + _PATH_BATCH_SIZE)
            starts = self.first[batch]
            stops = self.last[batch] + 1
            rows = slice(starts[0], stops[-1])
            degrees = np.column_stack((points.lon[rows], points.lat[rows]))
            for start, stop in zip(starts - starts[0], stops - starts[0], strict=True):
                yield degrees[start:stop]

    @property
    def unsegmented_point_count(self) -> int:
        """The number of points in no segment. Only points outside the dates of a `paper` policy have none."""
        shared_points = np.count_nonzero(self.first[1:] == self.last[:-1])
        return int(self.logs.offsets[-1] - (self.last - self.first + 1).sum() + shared_points)

    def count_sampling(self) -> tuple[int, int]:
        """Count the points that were thinned out of the policy's input, and the trajectories that were split."""
        return count_sampling(self.logs, self.frame)
