"""The policy that `load_policy` returns for GPS logs."""

import os
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from qrl_fed.common.workers import open_thread_pool
from qrl_fed.config import build_read_settings
from qrl_fed.config.reading import LIMIT_KEYS, TIMEZONE_KEYS
from qrl_fed.config.registries import OBJECTIVES
from qrl_fed.data.frame import find_taxis_inside, project_logs
from qrl_fed.data.logs import Logs, find_run_offsets
from qrl_fed.data.trajectories import CoordinateFrame, Trajectories
from qrl_fed.storage.policy import Policy
from qrl_fed.storage.stored_policy import StoredPolicy
from qrl_fed.tasks.trajectory.client import decode_trajectory_payload
from qrl_fed.tasks.trajectory.env.environment import run_greedy_policy
from qrl_fed.tasks.trajectory.env.episode import Action
from qrl_fed.tasks.trajectory.inference.clusters import to_degrees
from qrl_fed.tasks.trajectory.inference.segmentation import BATCH_POINTS, Segmentation
from qrl_fed.tasks.trajectory.inference.stream import Stream
from qrl_fed.tasks.trajectory.objectives.long_logs import remove_caps
from qrl_fed.tasks.trajectory.objectives.metrics import assign_segments

if TYPE_CHECKING:
    import pandas

_UNLIMITED_RADIUS_KM = 20_000.0  # training excludes distant points, but inference must segment every point


class TrajectoryPolicy(Policy):
    """A policy that segments GPS logs. The same logs always get the same cuts."""

    def __init__(self, stored: StoredPolicy) -> None:
        super().__init__(stored)
        self.objective = OBJECTIVES[stored.config.objective]
        payload = decode_trajectory_payload(stored.task_payload, stored.config.objective)
        self.frame = payload.frame
        self.problem = payload.problem
        if not self.objective.whole_logs:  # an objective on whole logs keeps the caps that it was trained with
            self.frame, self.problem = remove_caps(payload.frame, payload.problem, self.config)

    @property
    def _unlimited_frame(self) -> CoordinateFrame:
        return self.frame._replace(radius_km=_UNLIMITED_RADIUS_KM)

    def predict_cuts(self, trajectories: Trajectories) -> np.ndarray:
        """Return whether the greedy policy cuts at each point, as bool of shape (point_count,)."""
        rollout = run_greedy_policy(self.model, self.parameters, self.problem, trajectories, 0, self._rng)
        return rollout.actions == Action.CUT

    def segment(
        self, source: str | os.PathLike[str] | pandas.DataFrame, optimal: bool = False, **read_options: object
    ) -> Segmentation:
        """Cut GPS logs into segments, and assign each to a cluster.

        Args:
            source: The path of a file, a directory or an archive, or a DataFrame.
            optimal: Whether to use the cuts that minimise the objective, instead of the policy's.
            **read_options: The options of docs/data.md, such as `time_column` and `date_format`. `timezone`,
                `source_timezone`, `max_gap_minutes` and `max_speed_kmh` default to those of the training.

        Returns:
            The segments, ordered by taxi and time.

        Raises:
            InputError: If an option is invalid, the logs cannot be read, or they are all far from the centres.
        """
        from qrl_fed.data.read import read_logs  # DuckDB is slow to import

        inherited = self._get_inherited_settings(read_options)
        return self.segment_logs(read_logs(source, build_read_settings(**read_options | inherited), inherited), optimal)

    def _get_inherited_settings(self, read_options: dict[str, object]) -> dict[str, object]:
        """Return the training's time zones and limits, except those that `read_options` sets."""
        return {key: getattr(self.config, key) for key in TIMEZONE_KEYS + LIMIT_KEYS if read_options.get(key) is None}

    def segment_logs(self, logs: Logs, optimal: bool = False) -> Segmentation:
        """Like `segment`, for logs that are already read. Batches of taxis are segmented in parallel."""
        find_taxis_inside(logs, self.frame)  # raises if all the logs are far from the centres
        taxi_indices = find_taxis_inside(logs, self._unlimited_frame)
        batch_points = logs.offsets[-1] if optimal and not self.objective.additive else BATCH_POINTS
        batch_offsets = find_run_offsets(logs.offsets[taxi_indices] // batch_points)
        batches = [taxi_indices[start:stop] for start, stop in pairwise(batch_offsets)]
        with open_thread_pool(os.process_cpu_count() or 1) as pool:
            batch_columns = list(pool.map(partial(self._segment_taxis, logs, optimal), batches))
        columns = map(np.concatenate, zip(*batch_columns, strict=True))
        lines = [to_degrees(self.frame, line) for line in self.objective.get_centre_lines(self.problem.centres)]
        return Segmentation(logs, self._unlimited_frame, lines, *columns)

    def _segment_taxis(self, logs: Logs, optimal: bool, taxi_indices: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the arrays `first`, `last`, `segment`, `cluster` and `distance_km` of these taxis' `Segmentation`."""
        batch_logs = logs.select_taxis(taxi_indices)
        projected = project_logs(batch_logs, self._unlimited_frame)
        trajectories = projected.trajectories
        if optimal:
            cuts = self.objective.find_optimal_cuts(self.problem, trajectories)
        else:
            cuts = self.predict_cuts(trajectories)
        centres = self.problem.centres
        segments = assign_segments(centres, trajectories, cuts)
        distance_km = self.objective.compute_mean_distances(centres, trajectories, segments)

        trajectory_indices = np.searchsorted(trajectories.offsets, segments.first, "right") - 1
        segment_indices = np.arange(len(trajectory_indices)) - np.searchsorted(trajectory_indices, trajectory_indices)
        taxi_row_shifts = logs.offsets[taxi_indices] - batch_logs.offsets[:-1]  # from rows of the batch to `logs`
        row_shifts = taxi_row_shifts[projected.taxi_indices[trajectory_indices]]
        first_rows = projected.rows[segments.first] + row_shifts
        last_rows = projected.rows[segments.last] + row_shifts
        return first_rows, last_rows, segment_indices, segments.centre, distance_km

    def stream(
        self,
        taxi: str = "",
        *,
        source_timezone: str | None = None,
        max_gap_minutes: float | None = None,
        max_speed_kmh: float | None = None,
    ) -> Stream:
        """Open a stream that segments one taxi's points as they arrive.

        Args:
            taxi: The value of each segment's `taxi` field. It has no other effect.
            source_timezone: The zone of times that have no offset. None means the training's, as for the next two.
            max_gap_minutes: A longer gap ends a trajectory.
            max_speed_kmh: A point that needs more speed is dropped.

        Returns:
            A stream with no points.

        Raises:
            InputError: If a live feature needs the trajectory's end, or the centres cover only the training dates.
        """
        options: dict[str, object] = {
            "source_timezone": source_timezone,
            "max_gap_minutes": max_gap_minutes,
            "max_speed_kmh": max_speed_kmh,
        }
        settings = build_read_settings(**options | self._get_inherited_settings(options))
        return Stream(self.model, self.parameters, self.objective, self.problem, self.frame, settings, taxi)
