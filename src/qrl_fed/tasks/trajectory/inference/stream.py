"""Online segmentation of one taxi's points as they arrive."""

import math
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.config import ReadSettings
from qrl_fed.data.clean import GPS_ERROR_KM
from qrl_fed.data.frame import to_km
from qrl_fed.data.logs import DAY, HOUR, Limits, find_timezone
from qrl_fed.data.sampling import get_max_duration, get_time_bin
from qrl_fed.data.trajectories import MIN_POINTS, SPLIT_POINTS, CoordinateFrame
from qrl_fed.qmodel.model import Model
from qrl_fed.tasks.trajectory.env.features import NON_CAUSAL_FEATURES
from qrl_fed.tasks.trajectory.inference.lengths import compute_step_mm, to_length_and_speed
from qrl_fed.tasks.trajectory.inference.online_episode import OnlineEpisode
from qrl_fed.tasks.trajectory.inference.segmentation import Segment
from qrl_fed.tasks.trajectory.objectives.objective import Objective
from qrl_fed.tasks.trajectory.objectives.problem import Problem

_MICROSECOND = timedelta(microseconds=1)


class _Fix(NamedTuple):
    """A validated GPS point."""

    point_index: int  # from 0 in its trajectory, before thinning and splitting
    time: datetime
    timestamp: int  # µs since 1970
    lat: float
    lon: float
    x: float
    y: float
    odometer_mm: float  # the length of its trajectory so far


class Stream:
    """Segments one taxi's points online, with the same thinning, splitting and cuts as `policy.segment`.

    A cut is announced `lookahead` points after it, or when its trajectory ends. The stream stores only the open
    trajectory. Create it with `policy.stream`.

    Attributes:
        taxi: The value of each segment's `taxi` field.
        dropped: The number of rejected points, by reason.
    """

    def __init__(
        self,
        model: Model,
        parameters: np.ndarray,
        objective: Objective,
        problem: Problem,
        frame: CoordinateFrame,
        settings: ReadSettings,
        taxi: str,
    ) -> None:
        live_features = {model.spec.features[index] for index in model.live_features}
        if non_causal := sorted(NON_CAUSAL_FEATURES & live_features):
            raise InputError(
                f"this policy cannot stream: it sees {' and '.join(non_causal)}, for which a trajectory's end must be "
                "known. Use `segment`, or train with other features"
            )
        if frame.clock == "absolute":
            raise InputError(
                "this policy cannot stream: the `paper` objective's centres cover only the dates that it was "
                "trained on. Use `segment`, or train with the `tracking` objective"
            )
        self.taxi = taxi
        self.dropped: Counter[str] = Counter()
        self._frame = frame
        self._centres = problem.centres
        self._objective = objective
        self._episode = OnlineEpisode(model, parameters, problem)
        self._timezone = settings.timezone
        self._source_timezone = settings.source_timezone
        self._limits = Limits.from_settings(settings)
        self._trip_id: str | None = None  # of the open trajectory
        self._first_position = (frame.lon, frame.lat)  # it determines the timezone if `timezone` is None
        self._has_accepted_point = False
        self._fixes: list[_Fix] = []  # the episode's points
        self._last_fix: _Fix | None = None  # of the open trajectory, even if it was thinned out
        self._bin_origin = 0  # the timestamp from which the time bins of thinning count
        self._clock_origin = 0  # the timestamp at which the trajectory's clock is 0
        self._segment_first = 0  # the index in `_fixes` at which the open segment begins
        self._trajectory_index = 0
        self._segment_index = 0  # of the open segment, in its trajectory

    def push(self, time: datetime, *, lat: float, lon: float, trip_id: object = None) -> list[Segment]:
        """Add the next point. An invalid point is counted in `dropped` and otherwise ignored.

        Args:
            time: The point's time, with or without a timezone.
            lat: The latitude in degrees.
            lon: The longitude in degrees.
            trip_id: The point's trip, if any. Another value than the last point's starts a new trajectory.

        Returns:
            The segments that this point completes, which is usually none.

        Raises:
            InputError: If `time` is not a datetime, or the first several points are all far from the centres.
        """
        if not isinstance(time, datetime):
            raise InputError(f"time must be a datetime, not {time!r}")
        if self._source_timezone and not time.tzinfo:
            time = time.replace(tzinfo=ZoneInfo(self._source_timezone))
        trip_text = None if trip_id is None or trip_id != trip_id else str(trip_id)  # NaN is pandas's empty cell
        completed = [] if trip_text == self._trip_id else self.end()
        self._trip_id = trip_text
        return completed + self._push_point(time, lat, lon)

    def _push_point(self, time: datetime, lat: float, lon: float) -> list[Segment]:
        lat, lon = np.array([lat, lon], float).tolist()  # None, from a receiver with no fix, becomes NaN
        x, y = (km.item() for km in to_km(self._frame, np.array([lon]), np.array([lat])))
        if reason := self._find_drop_reason(time, lat, lon, x, y):
            self._record_drop(reason, lat, lon)
            if reason != "teleport" or (self._last_fix and self._last_fix.point_index > 0):
                return []
            # A single first point is as likely to be the outlier, and would cause every later point to be rejected.
            self._clear_episode()
            self._last_fix = None
        if not self._has_accepted_point:
            self._first_position = lon, lat
            self._has_accepted_point = True
        if time.tzinfo and (timezone := find_timezone(*self._first_position, self._timezone)):
            time = time.astimezone(timezone)
        timestamp = _get_timestamp(time)
        completed = self.end() if self._starts_trajectory(timestamp) else []
        previous = self._last_fix
        odometer_mm = (
            previous.odometer_mm + float(compute_step_mm(previous.lon, previous.lat, lon, lat)) if previous else 0.0
        )
        fix = _Fix(previous.point_index + 1 if previous else 0, time, timestamp, lat, lon, x, y, odometer_mm)
        self._last_fix = fix
        if not previous:
            self._bin_origin = timestamp
            self._set_clock(fix)
        elif self._get_time_bin(fix) == self._get_time_bin(previous):
            return completed
        return completed + self._append_fix(fix)

    def end(self) -> list[Segment]:
        """End the open trajectory, as at the end of a trip. A later `push` starts a new one.

        Returns:
            The trajectory's remaining segments. There are none if it has fewer than two points.
        """
        last_fix = self._last_fix
        self._last_fix = None
        if not last_fix:
            return []
        if last_fix.point_index == 0:
            self.dropped["too_short"] += 1
            self._clear_episode()
            return []
        # Thinning always keeps a trajectory's last point.
        completed = [] if last_fix is self._fixes[-1] else self._append_fix(last_fix)
        return completed + self._close_episode()

    def _get_time_bin(self, fix: _Fix) -> int:
        return get_time_bin(self._frame, fix.timestamp - self._bin_origin)

    def _set_clock(self, first: _Fix) -> None:
        self._clock_origin = first.timestamp
        if self._frame.clock == "day":
            self._clock_origin -= _get_timestamp(first.time.replace(tzinfo=None)) % DAY

    def _starts_trajectory(self, timestamp: int) -> bool:
        is_next_day = self._frame.clock == "day" and timestamp - self._clock_origin >= DAY
        return is_next_day or self._is_after_gap(timestamp)

    def _is_after_gap(self, timestamp: int) -> bool:
        """Check for a gap in either direction, so that one far-future time does not invalidate all later points."""
        return not self._last_fix or abs(timestamp - self._last_fix.timestamp) > self._limits.max_gap

    def _find_drop_reason(self, time: datetime, lat: float, lon: float, x: float, y: float) -> str | None:
        """Apply those checks of `read_logs` that need no later points. Return None for a valid point."""
        if math.isnan(lat + lon) or time != time:  # pandas's NaT is a datetime
            return "unreadable"
        if abs(lat) > 90 or abs(lon) > 180:
            return "out_of_range"
        if lat == lon == 0:
            return "zero_position"
        max_radius_km = math.inf if self._has_accepted_point else self._frame.radius_km
        if not math.hypot(x, y) < max_radius_km:
            return "outside_area"
        last = self._last_fix
        timestamp = _get_timestamp(time)
        if not last or self._is_after_gap(timestamp):
            return None
        hours = (timestamp - last.timestamp) / HOUR
        if hours <= 0:
            return "not_later"
        too_far = math.hypot(x - last.x, y - last.y) > GPS_ERROR_KM + self._limits.max_speed_kmh * hours
        return "teleport" if too_far else None

    def _record_drop(self, reason: str, lat: float, lon: float) -> None:
        self.dropped[reason] += 1
        if reason == "outside_area" and not self._has_accepted_point and self.dropped[reason] >= MIN_POINTS:
            frame = self._frame
            raise InputError(
                f"no point so far is near the centres (within {frame.radius_km:.0f} km of {frame.lat:.2f}, "
                f"{frame.lon:.2f}), and the last has latitude {lat:.2f}, longitude {lon:.2f}: check their order, "
                "or train a policy on logs of this area"
            )

    def _append_fix(self, fix: _Fix) -> list[Segment]:
        """Pass a point to the policy, and return the segments that a split or a cut completes."""
        completed = []
        if self._must_split(fix):
            shared_fix = self._fixes[-1]
            completed = self._close_episode()
            self._set_clock(shared_fix)
            self._append_fix(shared_fix)
        self._fixes.append(fix)
        cuts = self._episode.append_point(fix.x, fix.y, (fix.timestamp - self._clock_origin) / HOUR)
        return completed + [self._close_segment(cut) for cut in cuts]

    def _must_split(self, fix: _Fix) -> bool:
        if len(self._fixes) < 2:
            return False
        duration = fix.timestamp - self._fixes[0].timestamp
        return len(self._fixes) == SPLIT_POINTS or duration > get_max_duration(self._frame)

    def _close_segment(self, last: int) -> Segment:
        trajectory, assigned = self._episode.assign_segment(self._segment_first, last)
        start = self._fixes[self._segment_first]
        end = self._fixes[last]
        length_km, speed_kmh = to_length_and_speed(end.odometer_mm - start.odometer_mm, end.timestamp - start.timestamp)
        segment = Segment(
            taxi=self.taxi,
            trajectory=self._trajectory_index,
            segment=self._segment_index,
            start_time=start.time,
            end_time=end.time,
            points=end.point_index - start.point_index + 1,
            cluster=int(assigned.centre[0]),
            distance_km=float(self._objective.compute_mean_distances(self._centres, trajectory, assigned)[0]),
            start_lat=start.lat,
            start_lon=start.lon,
            end_lat=end.lat,
            end_lon=end.lon,
            trip_id=self._trip_id,
            length_km=length_km,
            speed_kmh=speed_kmh,
        )
        self._segment_first = last
        self._segment_index += 1
        return segment

    def _close_episode(self) -> list[Segment]:
        segments = [self._close_segment(last) for last in (*self._episode.flush_cuts(), len(self._fixes) - 1)]
        self._trajectory_index += 1
        self._clear_episode()
        return segments

    def _clear_episode(self) -> None:
        self._episode.reset()
        self._fixes = []
        self._segment_first = 0
        self._segment_index = 0


def _get_timestamp(time: datetime) -> int:
    """Return µs since 1970. A naive time is treated as UTC, whatever this machine's timezone."""
    return (time - datetime(1970, 1, 1, tzinfo=UTC if time.tzinfo else None)) // _MICROSECOND
