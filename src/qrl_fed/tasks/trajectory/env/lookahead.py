"""The minimum cost of the rest of a trajectory, by backward recursion: within the lookahead, or in hindsight.

For a segment that may end at point i or later, the *completion costs* of point i are, in each column, the minimum of
the segment's end row plus all later costs and prices. Subtracting the START row of its first point gives its total.
"""

import numpy as np

from qrl_fed.jit import inlined, kernel
from qrl_fed.jit.intrinsics import select_min
from qrl_fed.tasks.trajectory.env.episode import Episode, extend_table
from qrl_fed.tasks.trajectory.objectives.cost_table import START, fill_forecast, find_min_difference, get_end_row
from qrl_fed.tasks.trajectory.objectives.problem import MIN_SEGMENT_STEPS, Problem


@inlined
def _fill_completion_costs(table: np.ndarray, price: float, i: int, costs: np.ndarray, row_mask: int) -> None:
    """Compute the completion costs of point i from those of the next two. Point i's are `costs[i & row_mask]`."""
    cost_after_cut = price + find_min_difference(costs[(i + MIN_SEGMENT_STEPS) & row_mask], table[i, START])
    end = table[i, get_end_row(table)]
    current = costs[i & row_mask]
    following = costs[(i + 1) & row_mask]
    for column in range(len(current)):
        current[column] = select_min(following[column], end[column] + cost_after_cut)


@inlined
def _copy_row(source: np.ndarray, destination: np.ndarray) -> None:
    for column in range(len(source)):
        destination[column] = source[column]


@inlined
def compute_cut_saving(problem: Problem, episode: Episode) -> float:
    """Return the minimum cost through point j + `problem.lookahead` without a cut at j, minus the minimum with one.

    This is the margin of a fixed-lag Viterbi decision at the current point j. It excludes the price of that cut.
    Later cuts are allowed in both cases, at their price, and the last segment continues with `fill_forecast`. If the
    trajectory ends before point j + `problem.lookahead`, a stream knows that too, so there is no forecast.
    """
    cursor = episode.cursor
    table = episode.table
    costs = episode.lookahead_costs  # a ring buffer of two rows
    j = cursor["point"]
    last_point = len(episode.points) - 1
    if j + problem.lookahead <= last_point:
        last_cut = j + problem.lookahead
        fill_forecast(problem.centres, episode.points, table, last_cut, problem.hours, costs[0])
    else:
        last_cut = last_point - MIN_SEGMENT_STEPS
        _copy_row(table[last_point, get_end_row(table)], costs[0])
    _copy_row(costs[0], costs[1])
    for i in range(last_cut, j, -1):
        _fill_completion_costs(table, problem.price, i, costs, 1)

    cost_without_cut = find_min_difference(costs[(j + 1) & 1], table[cursor["first"], START])
    cost_after_cut = find_min_difference(costs[(j + MIN_SEGMENT_STEPS) & 1], table[j, START])
    return cost_without_cut - (cursor["open_ied"] + cost_after_cut)


@kernel
def fill_hindsight_costs(problem: Problem, episode: Episode, costs: np.ndarray) -> None:
    """Write the exact completion costs of every point to `costs`, of shape (≥ point_count, column_count)."""
    extend_table(problem, episode, len(episode.points))
    table = episode.table
    last_point = len(episode.points) - 1
    for i in range(last_point, -1, -1):
        if i > last_point - MIN_SEGMENT_STEPS:
            _copy_row(table[last_point, get_end_row(table)], costs[i])
        else:
            _fill_completion_costs(table, problem.price, i, costs, -1)


@inlined
def compute_hindsight_cost(problem: Problem, episode: Episode, costs: np.ndarray) -> float:
    """Return the episode's total cost if every decision from the current one is optimal, given its hindsight costs."""
    cursor = episode.cursor
    closed_cost = cursor["closed_ied"] + problem.price * (cursor["segment_count"] - 1)
    return closed_cost + find_min_difference(costs[cursor["point"]], episode.table[cursor["first"], START])
