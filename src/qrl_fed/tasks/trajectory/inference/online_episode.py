"""An episode whose points arrive one at a time. Each point takes constant amortised time."""

import numpy as np

from qrl_fed.config.groups import MIN_LOOKAHEAD
from qrl_fed.data.trajectories import Trajectories
from qrl_fed.jit import compiled
from qrl_fed.qmodel.model import Model, evaluate_model
from qrl_fed.rl.rollout import SHADOW_GAIN
from qrl_fed.tasks.trajectory.env.environment import get_feature_and_action_ids
from qrl_fed.tasks.trajectory.env.episode import (
    CURSOR_DTYPE,
    Action,
    Episode,
    allocate_lookahead_costs,
    apply_action,
    begin_episode,
    get_repeat_count,
    move_cursor,
)
from qrl_fed.tasks.trajectory.env.features import LOOKAHEAD_FEATURE, compute_feature, get_feature_id
from qrl_fed.tasks.trajectory.objectives.cost_table import fill_row, find_nearest_column, get_segment_ied
from qrl_fed.tasks.trajectory.objectives.metrics import Segments
from qrl_fed.tasks.trajectory.objectives.problem import MIN_SEGMENT_STEPS, Problem

_FIRST_DECISION_POINT = MIN_SEGMENT_STEPS
_INITIAL_CAPACITY = 64  # points; it doubles when it is reached
# Indices of the two copies of the points and the cost table.
_OBSERVED = 0  # the policy's input, which DROP modifies
_ORIGINAL = 1  # unmodified, for assigning segments to centres


class OnlineEpisode:
    """Takes the same actions as `run_greedy_policy` on the whole trajectory, if `problem` is not `capped`."""

    def __init__(self, model: Model, parameters: np.ndarray, problem: Problem) -> None:
        self._spec = model.spec
        self._runner = model.make_runner(1, 0)
        self._parameters = parameters
        feature_ids, self._actions = get_feature_and_action_ids(model)
        self._feature_ids = np.array(feature_ids, np.int64)
        if get_feature_id(LOOKAHEAD_FEATURE) not in feature_ids:  # then a longer delay would change no cut
            problem = problem._replace(lookahead=MIN_LOOKAHEAD)
        self._problem = problem
        self._lookahead_costs = allocate_lookahead_costs(problem)
        self._rng = np.random.default_rng(0)  # exact readouts never draw from it
        self._cursors = np.zeros(1, CURSOR_DTYPE)
        self.reset()

    def reset(self) -> None:
        """Begin a new trajectory."""
        self.point_count = 0
        self._points = np.empty((2, _INITIAL_CAPACITY, 3))
        self._tables = self._problem.centres.allocate_tables(2, _INITIAL_CAPACITY)
        self._applied_actions = np.empty(_INITIAL_CAPACITY, np.int8)
        self._state = np.zeros(len(self._spec.features))
        self._action = Action.EXTEND  # chosen at the cursor, and applied when the cursor moves
        self._remaining_skips = 0

    def append_point(self, x: float, y: float, hours: float) -> list[int]:
        """Add a point, and return the index of the cut that it determines, in a list that is usually empty."""
        if self.point_count == len(self._applied_actions):
            self._points = np.concatenate([self._points, self._points], axis=1)
            self._tables = np.concatenate([self._tables, self._tables], axis=1)
            self._applied_actions = np.concatenate([self._applied_actions, self._applied_actions])
        self._points[:, self.point_count] = x, y, hours
        self.point_count += 1
        point = self.point_count - 1 - self._problem.lookahead
        return [point] if self._advance_to(point) == Action.CUT else []

    def flush_cuts(self) -> list[int]:
        """End the trajectory, and return the indices of the cuts at the points whose lookahead is incomplete."""
        pending_points = range(self.point_count - self._problem.lookahead, self.point_count - MIN_SEGMENT_STEPS)
        return [point for point in pending_points if self._advance_to(point) == Action.CUT]

    def _advance_to(self, point: int) -> Action:
        """Move the cursor to `point`, which must follow that of the previous call, and select the action there."""
        is_decision = _observe_point(
            self._problem,
            self._points,
            self._tables,
            self._lookahead_costs,
            self._applied_actions[: self.point_count],
            self._cursors,
            point,
            self._action.value,
            self._feature_ids,
            self._state[self._spec.recurrent :],
        )
        self._action = self._select_action() if is_decision else Action.EXTEND
        return self._action

    def assign_segment(self, first: int, last: int) -> tuple[Trajectories, Segments]:
        """Return points `first` to `last` as a trajectory of one segment, assigned as by `assign_segments`."""
        table = self._tables[_ORIGINAL]
        first_centre_column = table.shape[2] - self._problem.centres.xy.shape[2]
        centre = find_nearest_column(table, first, last) - first_centre_column
        ied = get_segment_ied(table, first, last)
        trajectory = Trajectories(self._points[_ORIGINAL, first : last + 1], np.array([0, last - first + 1]))
        return trajectory, Segments(np.array([0]), np.array([last - first]), np.array([centre]), np.array([ied]))

    def _select_action(self) -> Action:
        if self._remaining_skips:
            self._remaining_skips -= 1
            return Action.SKIP
        inputs = self._spec.normalise_features(self._state)
        if self._spec.recurrent:
            inputs[0] = self._state[0]  # as in the episode loop, the recurrent input is not scaled
        values = evaluate_model(self._runner, self._parameters[None], inputs[None], self._rng)[0, 0]
        if self._spec.recurrent:
            self._state[0] = SHADOW_GAIN * values[-1]
        action = self._actions[values[: len(self._actions)].argmax()]
        self._remaining_skips = get_repeat_count(action) - 1
        return action


@compiled
def _observe_point(
    problem: Problem,
    points: np.ndarray,
    tables: np.ndarray,
    lookahead_costs: np.ndarray,
    applied_actions: np.ndarray,
    cursors: np.ndarray,
    point: int,
    action: int,
    feature_ids: np.ndarray,
    state: np.ndarray,
) -> bool:
    """Apply `action` and advance to `point`. If a cut is allowed there, write `state` and return True."""
    point_count = len(applied_actions)
    fill_row(problem.centres, points[_ORIGINAL, :point_count], point_count - 1, tables[_ORIGINAL])
    if point < _FIRST_DECISION_POINT:
        return False
    episode = Episode(points[_OBSERVED, :point_count], tables[_OBSERVED], lookahead_costs, applied_actions, cursors[0])
    if point == _FIRST_DECISION_POINT:
        begin_episode(problem, episode, 0)
    else:
        apply_action(problem, episode, action)
        if not move_cursor(problem, episode):
            return False
    for index in range(len(feature_ids)):
        state[index] = compute_feature(feature_ids[index], problem, episode)
    return True
