"""The state of one episode: a pass over one trajectory that pauses at each point where a cut is allowed."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from qrl_fed.jit import inlined, kernel
from qrl_fed.tasks.trajectory.objectives.cost_table import X, Y, fill_row, get_min_step_cost, get_segment_ied
from qrl_fed.tasks.trajectory.objectives.problem import MIN_SEGMENT_POINTS, Problem, can_cut

SKIP_POINTS = 5  # the decisions that one SKIP replaces
MAX_CONSECUTIVE_DROPS = 3
MAX_DROP_FRACTION = 0.3  # of a trajectory's points
RECENT_CUT_DECAY = 0.97  # multiplies the cursor's `recent_cuts` at each point


class Action(IntEnum):
    EXTEND = 0  # add the next point to the open segment
    CUT = 1  # close the open segment at the current point, and start a new one there
    DROP = 2  # treat the next point as a GPS error, and replace its position by the current one
    SKIP = 3  # EXTEND `SKIP_POINTS` times without evaluating the policy


# The mutable state of an episode. It is a NumPy record, since compiled code cannot modify a tuple.
CURSOR_DTYPE = np.dtype(
    [
        ("point", "i8"),  # the index of the current point; the next point is known too
        ("first", "i8"),  # the index of the open segment's first point
        ("previous_first", "i8"),  # the index of the previous segment's first point
        ("segment_count", "i8"),  # including the open segment
        ("drop_count", "i8"),
        ("consecutive_drops", "i8"),
        ("closed_ied", "f8"),  # the IED of the closed segments
        ("open_ied", "f8"),  # the IED of the open segment, up to the current point
        ("extended_ied", "f8"),  # the IED of the open segment, up to the next point
        ("min_step_cost", "f8"),  # the cost of the step to the next point, minimised over the centres
        ("ied_lower_bound", "f8"),  # the sum of `min_step_cost` over the steps so far
        ("recent_cuts", "f8"),  # an exponentially decaying count
        ("window_first", "i8"),  # the index at which the current window of `Problem.window_points` starts
        ("window_cuts", "i8"),  # the number of cuts before that point
        ("window_ied", "f8"),  # the IED up to that point
        ("trajectory", "i8"),  # the index of the trajectory that the cost table belongs to
        ("filled_rows", "i8"),  # the number of points for which the cost table is valid
    ]
)


class Episode(NamedTuple):
    points: np.ndarray  # float64 (point_count, 3); DROP modifies it
    table: np.ndarray  # the cost table (≥ point_count, row_count, column_count), filled as the cursor advances
    lookahead_costs: np.ndarray  # scratch space from `allocate_lookahead_costs`, which episodes may share
    actions: np.ndarray  # int8 (point_count,): the action that took effect at each point
    cursor: Any  # a record of `CURSOR_DTYPE`


def allocate_lookahead_costs(problem: Problem) -> np.ndarray:
    """Return the uninitialised float64 array of shape (2, column_count) that `compute_cut_saving` overwrites."""
    return np.empty((2, problem.centres.allocate_tables().shape[1]))


@kernel
def begin_episode(problem: Problem, episode: Episode, filled_rows: int) -> None:
    """Reset the cursor and advance to the first decision. The table is already valid for `filled_rows` points."""
    cursor = episode.cursor
    cursor["point"] = cursor["first"] = cursor["previous_first"] = 0
    cursor["segment_count"] = 1
    cursor["drop_count"] = cursor["consecutive_drops"] = 0
    cursor["closed_ied"] = cursor["open_ied"] = cursor["ied_lower_bound"] = 0
    cursor["recent_cuts"] = 0
    cursor["window_first"] = cursor["window_cuts"] = 0
    cursor["window_ied"] = 0
    cursor["filled_rows"] = filled_rows
    episode.actions[:] = Action.EXTEND.value
    _update_step_costs(problem, episode)
    advance_episode(problem, episode, Action.EXTEND.value)


@inlined
def is_done(episode: Episode) -> bool:
    return episode.cursor["point"] == len(episode.points) - 1


@inlined
def can_drop(problem: Problem, episode: Episode) -> bool:
    """Check both limits on DROP. Unless `capped`, only the points so far count, so that a stream agrees."""
    cursor = episode.cursor
    point_count = len(episode.points) if problem.capped else cursor["point"] + MIN_SEGMENT_POINTS
    return (
        cursor["consecutive_drops"] < MAX_CONSECUTIVE_DROPS
        and cursor["drop_count"] + 1 <= MAX_DROP_FRACTION * point_count
    )


@inlined
def get_repeat_count(action: int) -> int:
    return SKIP_POINTS if action == Action.SKIP else 1


@kernel
def advance_episode(problem: Problem, episode: Episode, action: int) -> None:
    """Apply `action`, and advance to the next decision or to the end of the trajectory."""
    apply_action(problem, episode, action)
    while not move_cursor(problem, episode):
        pass


@inlined
def apply_action(problem: Problem, episode: Episode, action: int) -> None:
    """Apply `action` at the current point. A DROP that `can_drop` forbids becomes an EXTEND."""
    cursor = episode.cursor
    points = episode.points
    j = cursor["point"]
    if action == Action.DROP and not can_drop(problem, episode):
        action = Action.EXTEND.value
    episode.actions[j] = action
    if action == Action.CUT:
        cursor["previous_first"] = cursor["first"]
        cursor["first"] = j
        cursor["segment_count"] += 1
        cursor["recent_cuts"] += 1
        cursor["closed_ied"] += cursor["open_ied"]
        cursor["extended_ied"] = get_segment_ied(episode.table, j, j + 1)
    elif action == Action.DROP:
        points[j + 1, X], points[j + 1, Y] = points[j, X], points[j, Y]
        cursor["drop_count"] += 1
        cursor["filled_rows"] = j + 1
        _update_step_costs(problem, episode)
    cursor["consecutive_drops"] = cursor["consecutive_drops"] + 1 if action == Action.DROP else 0


@inlined
def move_cursor(problem: Problem, episode: Episode) -> bool:
    """Move to the next point, and return whether it is a decision point or the last point."""
    cursor = episode.cursor
    cursor["point"] += 1
    cursor["open_ied"] = cursor["extended_ied"]
    cursor["ied_lower_bound"] += cursor["min_step_cost"]
    cursor["recent_cuts"] *= RECENT_CUT_DECAY
    if is_done(episode):
        return True
    if cursor["point"] - cursor["window_first"] == problem.window_points:
        cursor["window_first"] = cursor["point"]
        cursor["window_cuts"] = cursor["segment_count"] - 1
        cursor["window_ied"] = cursor["closed_ied"] + cursor["open_ied"]
    _update_step_costs(problem, episode)
    return can_cut(cursor["first"], cursor["point"], len(episode.points), cursor["segment_count"], problem.capped)


@inlined
def extend_table(problem: Problem, episode: Episode, row_count: int) -> None:
    """Make the table valid for the first `row_count` points."""
    cursor = episode.cursor
    while cursor["filled_rows"] < row_count:
        fill_row(problem.centres, episode.points, cursor["filled_rows"], episode.table)
        cursor["filled_rows"] += 1


@inlined
def _update_step_costs(problem: Problem, episode: Episode) -> None:
    """Fill the table up to `problem.lookahead` points after the current one, and compute the next step's costs."""
    cursor = episode.cursor
    extend_table(problem, episode, min(cursor["point"] + problem.lookahead + 1, len(episode.points)))
    cursor["extended_ied"] = get_segment_ied(episode.table, cursor["first"], cursor["point"] + 1)
    cursor["min_step_cost"] = get_min_step_cost(problem.centres, episode.table, cursor["point"])
