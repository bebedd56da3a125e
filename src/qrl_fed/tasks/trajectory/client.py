"""The client's side of the trajectory task."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.rng import make_rng
from qrl_fed.common.serialisation import pack_value, unpack_value
from qrl_fed.common.validation import check_array, check_number, describe_value
from qrl_fed.config.reading import DEFAULT_MAX_GAP_MINUTES, DEFAULT_MAX_SPEED_KMH, LIMIT_KEYS
from qrl_fed.config.registries import OBJECTIVES
from qrl_fed.data.frame import project_logs
from qrl_fed.data.logs import Logs
from qrl_fed.data.trajectories import CoordinateFrame, Trajectories
from qrl_fed.protocol.messages import RunSetup
from qrl_fed.qmodel.model import Model
from qrl_fed.tasks.trajectory.env.environment import TrajectoryEnv, get_feature_and_action_ids, make_trajectory_env
from qrl_fed.tasks.trajectory.env.rewards import RewardScheme
from qrl_fed.tasks.trajectory.objectives.problem import Problem
from qrl_fed.tasks.trajectory.payload_validation import decode_own_od, decode_payload_fields
from qrl_fed.tasks.trajectory.refit import TAXI_COUNT_ROW, compute_vertex_sums

MAX_GRID_KM = 100  # the limit of the `grid_km` setting


class TrajectoryPayload(NamedTuple):
    """The task's data in a `RunSetup` and in a policy file. The fields after `problem` are the run's settings."""

    frame: CoordinateFrame
    problem: Problem
    reward: str = "cost"
    spikes: float = 0.0
    timezone: str | None = None
    objective: str = "tracking"  # decodes the centres; a client has no other source for it
    max_gap_minutes: float = DEFAULT_MAX_GAP_MINUTES
    max_speed_kmh: float = DEFAULT_MAX_SPEED_KMH

    def to_bytes(self) -> bytes:
        fields = self._asdict()
        del fields["problem"]
        for key in LIMIT_KEYS:  # defaults are omitted, so that a resumed run of format 3 sends as many bytes as before
            if fields[key] == self._field_defaults[key]:
                del fields[key]
        return pack_value(fields | {"frame": self.frame._asdict(), "task": self.problem.to_dict()})


@lru_cache(maxsize=256)
def decode_trajectory_payload(data: bytes, objective_name: str | None = None) -> TrajectoryPayload:
    """Validate and decode the output of `TrajectoryPayload.to_bytes`.

    Args:
        data: The packed payload.
        objective_name: The `objective` setting of the run. It is required for a stored payload, since files of
            release 0.4.0 and earlier do not name their objective there. None suits a payload from a `RunSetup`.

    Returns:
        The payload. It is cached, so its arrays must not be modified.

    Raises:
        InputError: If `data` is invalid, or belongs to another objective.
    """
    return TrajectoryPayload(**decode_payload_fields(unpack_value(data), TrajectoryPayload, objective_name))


def _decode_sums_query(query: bytes) -> tuple[TrajectoryPayload, np.ndarray, float]:
    """Return the payload, the mask (vertex_count, centre_count) of the requested vertices, and `grid_km`."""
    fields = unpack_value(query)
    match fields:
        case [str(objective_name), bytes(data), vertex_mask, grid_km]:
            task_payload = decode_trajectory_payload(data, objective_name)
            vertex_count, _, centre_count = task_payload.problem.centres.xy.shape
            return (
                task_payload,
                check_array("the sums query's vertex mask", vertex_mask, np.bool, (vertex_count, centre_count), 0, 1),
                check_number("the sums query's grid_km", grid_km, 0, MAX_GRID_KM),
            )
    expected = "an objective, a task payload, a vertex mask and grid_km"
    raise InputError(f"a sums query must be {expected}, not {describe_value(fields)}")


@lru_cache(maxsize=1)  # every refit pass quantises the same logs
def _quantise_logs(objective_name: str, logs: Logs, grid_km: float) -> Logs:
    return OBJECTIVES[objective_name].quantise_logs(logs, grid_km)


def compute_local_sums(
    get_logs: Callable[[TrajectoryPayload], Logs], query: bytes, taxi_indices: np.ndarray | None = None
) -> np.ndarray:
    """Compute a client's vertex sums for one refit pass. They reveal positions, so they may be sent only masked.

    Args:
        get_logs: Returns the client's logs, or those of a whole simulated fleet.
        query: The server's packed list of the objective's name, the task payload, a vertex mask and `grid_km`.
        taxi_indices: The client's taxis, if `get_logs` returns a whole fleet.

    Returns:
        The flattened output of `compute_vertex_sums`. Outside the mask, only the taxi counts are non-zero.

    Raises:
        InputError: If `query` is invalid.
    """
    task_payload, vertex_mask, grid_km = _decode_sums_query(query)
    logs = _quantise_logs(task_payload.objective, get_logs(task_payload), grid_km)
    if taxi_indices is not None:
        logs = logs.select_taxis(taxi_indices)
    trajectories, _, trajectory_taxis = project_logs(logs, task_payload.frame)
    objective = OBJECTIVES[task_payload.objective]
    sums = compute_vertex_sums(objective, task_payload.problem, trajectories, trajectory_taxis)
    # At a vertex that had few taxis in the previous pass, even the fleet's total could be one taxi's position.
    sums[:TAXI_COUNT_ROW] *= vertex_mask
    return sums.ravel()


class TrajectoryClientTask:
    """Implements `ClientTask` on one client's trajectories.

    Args:
        get_trajectories: Returns a client's trajectories in the payload's frame, given the client's index.
        client: The client's index.
        setup: The run's setup.
        model: The model that is trained.
    """

    reward_scale = 1.0

    def __init__(
        self,
        get_trajectories: Callable[[int, TrajectoryPayload], Trajectories],
        client: int,
        setup: RunSetup,
        model: Model,
    ) -> None:
        self.client = client
        self.settings = setup.learner
        self.model = model
        self.task_payload = decode_trajectory_payload(setup.task_payload)
        self.trajectories = get_trajectories(client, self.task_payload)
        self.weight = len(self.trajectories.offsets) - 1

    def make_environment(self, episodes: range, context: list[float]) -> tuple[TrajectoryEnv, int]:
        """Return an environment for `episodes`, and their total number of points, which bounds their steps."""
        order = self._get_trajectory_order(episodes)
        feature_ids, actions = get_feature_and_action_ids(self.model)
        env = make_trajectory_env(
            self.task_payload.problem._replace(own_od=decode_own_od(context)),
            self.trajectories,
            order,
            feature_ids,
            actions,
            lane_count=1,
            reward_scheme=RewardScheme[self.task_payload.reward.upper()],
            discount=self.settings.discount,
            spike_rate=self.task_payload.spikes,
        )
        return env, int(np.diff(self.trajectories.offsets)[order].sum())

    def _get_trajectory_order(self, episodes: range) -> np.ndarray:
        """Return the trajectory of each episode. The client's trajectories are shuffled again in each epoch."""
        trajectory_count = self.weight
        epochs = range(episodes[0] // trajectory_count, episodes[-1] // trajectory_count + 1)
        permutations = [
            make_rng(self.settings.seed, "epoch", self.client, epoch).permutation(trajectory_count) for epoch in epochs
        ]
        start = episodes[0] % trajectory_count
        return np.concatenate(permutations)[start : start + len(episodes)]
