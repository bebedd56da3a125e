"""Find the optimal cuts by dynamic programming, under the same constraints as a policy."""

import numpy as np

from qrl_fed.data.trajectories import Trajectories
from qrl_fed.jit import compiled, kernel
from qrl_fed.tasks.trajectory.objectives.cost_table import (
    START,
    AnyCentres,
    fill_table,
    find_min_difference,
    get_end_row,
    get_segment_ied,
)
from qrl_fed.tasks.trajectory.objectives.problem import MAX_SEGMENTS, MIN_SEGMENT_STEPS

PRUNING_MARGIN_IN_PRICES = 1.01  # 1 is exact, and the rest covers rounding errors


def find_min_cost_cuts(
    centres: AnyCentres, trajectories: Trajectories, price: float, capped: bool = False
) -> np.ndarray:
    """Minimise IED + `price` × the number of cuts. If `capped`, a trajectory has at most `MAX_SEGMENTS`."""
    table_buffer = centres.allocate_tables(np.diff(trajectories.offsets).max(initial=0))
    return _solve_cuts(centres, trajectories, price, capped, table_buffer)


@compiled
def _solve_cuts(
    centres: AnyCentres, trajectories: Trajectories, price: float, capped: bool, table_buffer: np.ndarray
) -> np.ndarray:
    cuts = np.zeros(len(trajectories.points), np.bool_)
    best_starts = np.empty(table_buffer.shape[2])
    # min_costs[s, j] is the minimum cost of points 0..j in s segments. Without the cap, row 0 serves for any s.
    min_costs = np.empty((MAX_SEGMENTS + 1 if capped else 1, len(table_buffer)))
    margin = PRUNING_MARGIN_IN_PRICES * price if get_end_row(table_buffer) == START and price > 0 else np.inf
    for trajectory in range(len(trajectories.offsets) - 1):
        begin, end = trajectories.offsets[trajectory], trajectories.offsets[trajectory + 1]
        table = table_buffer[: end - begin]
        trajectory_cuts = cuts[begin:end]
        last = end - begin - 1
        fill_table(centres, trajectories.points[begin:end], table)

        # Without the cap one forward pass is enough, and its solution usually satisfies the cap.
        min_costs[0, : last + 1] = np.inf
        min_costs[0, 0] = 0
        _run_forward_pass(table, price, min_costs[0], min_costs[0], best_starts)
        j = last
        segment_count = 0
        while j > 0:
            j = _find_segment_start(table, min_costs[0], j, margin)
            segment_count += 1
            trajectory_cuts[j] = j > 0
        if not capped or segment_count <= MAX_SEGMENTS:
            continue

        # Otherwise, solve for each number of segments, and backtrack from the best.
        trajectory_cuts[:] = False
        min_costs[:] = np.inf
        min_costs[0, 0] = 0
        best_count = 1
        for count in range(1, MAX_SEGMENTS + 1):
            _run_forward_pass(table, price, min_costs[count - 1], min_costs[count], best_starts)
            if min_costs[count, last] < min_costs[best_count, last]:
                best_count = count
        j = last
        for count in range(best_count - 1, 0, -1):
            j = _find_segment_start(table, min_costs[count], j, np.inf)
            trajectory_cuts[j] = True
    return cuts


@kernel
def _run_forward_pass(
    table: np.ndarray, price: float, prefix_costs: np.ndarray, costs: np.ndarray, best_starts: np.ndarray
) -> None:
    """Set `costs[j]` to the minimum over i of `prefix_costs[i]` + IED(i..j) + `price`.

    `best_starts` is scratch space for each column's running maximum of `table[i, START] - prefix_costs[i]`.
    """
    best_starts[:] = -np.inf
    for j in range(MIN_SEGMENT_STEPS, len(table)):
        prefix_cost = prefix_costs[j - MIN_SEGMENT_STEPS]
        start = table[j - MIN_SEGMENT_STEPS, START]
        for column in range(len(best_starts)):
            candidate = start[column] - prefix_cost
            best_starts[column] = candidate if candidate > best_starts[column] else best_starts[column]  # vectorises
        costs[j] = find_min_difference(table[j, get_end_row(table)], best_starts) + price


@kernel
def _find_segment_start(table: np.ndarray, prefix_costs: np.ndarray, j: int, margin: float) -> int:
    """Return the first point of the best segment that ends at j. Of equal segments, choose the longest.

    If costs add over steps and there is no cap, a cut at i adds at most one price to a segment that spans i. So once
    a start at i is worse than the best by more than `margin`, no segment that spans i can be the best, and the search
    stops. That keeps the time linear in the trajectory's length.
    """
    best_start = 0
    min_cost = np.inf
    earliest = 0
    i = j - MIN_SEGMENT_STEPS
    while i >= earliest:
        cost = prefix_costs[i] + get_segment_ied(table, i, j)
        if cost <= min_cost:
            best_start = i
            min_cost = cost
        elif cost > min_cost + margin:
            earliest = max(earliest, i - MIN_SEGMENT_STEPS + 1)
        i -= 1
    return best_start
