"""Centres that move with time, and their cost table.

The cost is the integrated Euclidean distance (IED): the integral over time of the distance between two moving points.
"""

import math
from typing import NamedTuple

import numpy as np

from qrl_fed.jit import inlined, kernel, struct
from qrl_fed.jit.intrinsics import select_min
from qrl_fed.tasks.trajectory.objectives.cost_table import (
    START,
    T,
    X,
    Y,
    compute_overall_distance,
    estimate_future_cost,
    fill_forecast,
    fill_row,
    find_min_difference,
    get_distances,
    get_end_row,
    get_extent_until,
    get_min_step_cost,
    round_to_float32,
)

OVER_RELAXATION = 1.8  # multiplies Weiszfeld's steps, which are short and converge for any factor below 2
FORECAST_HORIZON = 0.025  # as a fraction of a trajectory's mean duration: 15 minutes on T-Drive
FORECAST_STEP_FRACTION = 0.5  # of the last step, by which `fill_forecast` extrapolates the position

# The rows of a cost table. Without `union` there are two rows, and INTEGRAL serves as START and as the end row.
END = 1  # read at a segment's last point; only with `union`
INTEGRAL = -2  # the IED from the trajectory's first point
DISTANCE = -1  # the distance at this point, in km

DistanceSample = tuple[float, float, float, float]  # x, y, time, and the distance to one centre


@struct
class Centres(NamedTuple):
    """Piecewise linear paths over shared knots. Each is stationary outside its span. Implements `AnyCentres`."""

    knots: np.ndarray  # float64 (knot_count,): times in hours
    xy: np.ndarray  # float64 (knot_count, 2, centre_count)
    spans: np.ndarray  # int64 (centre_count, 2): each centre's first and last knot
    union: bool  # whether IED covers the union of both spans (`paper`), or only the segment's span (`tracking`)

    def replace_vertices(self, xy: np.ndarray) -> Centres:
        return self._replace(xy=round_to_float32(xy))

    def move_vertices(self, weights: np.ndarray, mean_offsets: np.ndarray) -> Centres:
        """Take one over-relaxed step of Weiszfeld's iteration."""
        return self.replace_vertices(self.xy + OVER_RELAXATION * mean_offsets)

    def to_dict(self) -> dict[str, object]:
        return self._asdict()

    def compute_extent(
        self, points: np.ndarray, first: np.ndarray, last: np.ndarray, centre_indices: np.ndarray
    ) -> tuple[float, float]:
        """Return the segments' total hours twice, since every segment has a centre."""
        hours = (points[last, T] - points[first, T]).sum()
        return hours, hours

    def allocate_tables(self, *shape: int) -> np.ndarray:
        row_count = 4 if self.union else 2
        return np.empty((*shape, row_count, len(self.spans)))


@inlined
def _compute_norm(dx: float, dy: float) -> float:
    return math.sqrt(dx * dx + dy * dy)


@inlined
def _count_knots_until(knots: np.ndarray, time: float) -> int:
    """Count the knots at or before `time`, by binary search."""
    low = 0
    high = len(knots)
    while low < high:
        middle = (low + high) // 2
        if knots[middle] <= time:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _find_knot_interval(centres: Centres, time: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the positions (2, centre_count) at the knots before and after `time`, and the interpolation fraction."""
    next_knot = min(max(_count_knots_until(centres.knots, time), 1), len(centres.knots) - 1)
    fraction = (time - centres.knots[next_knot - 1]) / (centres.knots[next_knot] - centres.knots[next_knot - 1])
    return centres.xy[next_knot - 1], centres.xy[next_knot], min(max(fraction, 0.0), 1.0)


@inlined
def _compute_centre_distance(
    earlier: np.ndarray, later: np.ndarray, fraction: float, centre: int, x: float, y: float
) -> float:
    """Return the distance from (x, y) to `centre`, interpolated with the output of `_find_knot_interval`."""
    return _compute_norm(
        earlier[X, centre] + fraction * (later[X, centre] - earlier[X, centre]) - x,
        earlier[Y, centre] + fraction * (later[Y, centre] - earlier[Y, centre]) - y,
    )


@inlined
def _integrate_distance(
    centres: Centres, centre: int, start: DistanceSample, end: DistanceSample, first_knot: int, stop_knot: int
) -> float:
    """Integrate the distance to `centre` along a straight move, by trapezoids on `range(first_knot, stop_knot)`."""
    start_x, start_y, start_time, distance = start
    end_x, end_y, end_time, end_distance = end
    area = 0.0
    time = start_time
    for knot in range(max(first_knot, centres.spans[centre, 0]), min(stop_knot, centres.spans[centre, 1] + 1)):
        fraction = (centres.knots[knot] - start_time) / (end_time - start_time)
        x = start_x + fraction * (end_x - start_x)
        y = start_y + fraction * (end_y - start_y)
        knot_distance = _compute_norm(centres.xy[knot, X, centre] - x, centres.xy[knot, Y, centre] - y)
        area += (centres.knots[knot] - time) * (distance + knot_distance) / 2
        time = centres.knots[knot]
        distance = knot_distance
    return area + (end_time - time) * (distance + end_distance) / 2


@compute_overall_distance.register(Centres)
def _compute_mean_ied(centres: Centres, ied: float, segment_count: float, hours: float) -> float:
    """Average the IED over segments if it covers the union of both spans, and otherwise over hours."""
    return ied / (segment_count if centres.union else hours)


@fill_row.register(Centres)
def _fill_ied_row(centres: Centres, points: np.ndarray, j: int, table: np.ndarray) -> None:
    row = table[j]
    x, y, time = points[j, X], points[j, Y], points[j, T]
    centre_count = row.shape[1]
    earlier, later, fraction = _find_knot_interval(centres, time)
    for centre in range(centre_count):
        row[DISTANCE, centre] = _compute_centre_distance(earlier, later, fraction, centre, x, y)
    stop_knot = _count_knots_until(centres.knots, time)
    if j == 0:
        row[INTEGRAL] = 0
    elif stop_knot == 0 or centres.knots[stop_knot - 1] <= points[j - 1, T]:  # the step crosses no knot
        previous = table[j - 1]
        half_duration = (time - points[j - 1, T]) / 2
        for centre in range(centre_count):
            row[INTEGRAL, centre] = previous[INTEGRAL, centre] + half_duration * (
                previous[DISTANCE, centre] + row[DISTANCE, centre]
            )
    else:
        previous = table[j - 1]
        first_knot = _count_knots_until(centres.knots, points[j - 1, T])
        for centre in range(centre_count):
            start = (points[j - 1, X], points[j - 1, Y], points[j - 1, T], previous[DISTANCE, centre])
            end = (x, y, time, row[DISTANCE, centre])
            area = _integrate_distance(centres, centre, start, end, first_knot, stop_knot)
            row[INTEGRAL, centre] = previous[INTEGRAL, centre] + area
    if centres.union:
        _fill_union_rows(centres, x, y, time, stop_knot, row)


@kernel
def _fill_union_rows(centres: Centres, x: float, y: float, time: float, stop_knot: int, row: np.ndarray) -> None:
    """Fill START and END with the IED over the part of each centre's span that lies outside the segment.

    The segment's end point is stationary during that part. If the two spans are disjoint, the IED is infinite.
    """
    for centre in range(row.shape[1]):
        first, last = centres.spans[centre, 0], centres.spans[centre, 1]
        row[START, centre] = row[END, centre] = row[INTEGRAL, centre]
        current = (x, y, time, row[DISTANCE, centre])
        if time >= centres.knots[last]:
            row[START, centre] = -np.inf
        elif time <= centres.knots[first]:
            row[END, centre] = np.inf
        else:
            first_distance = _compute_norm(centres.xy[first, X, centre] - x, centres.xy[first, Y, centre] - y)
            span_start = (x, y, centres.knots[first], first_distance)
            last_distance = _compute_norm(centres.xy[last, X, centre] - x, centres.xy[last, Y, centre] - y)
            span_end = (x, y, centres.knots[last], last_distance)
            row[START, centre] -= _integrate_distance(centres, centre, span_start, current, first, stop_knot)
            row[END, centre] += _integrate_distance(centres, centre, current, span_end, stop_knot, last)


@get_min_step_cost.register(Centres)
def _get_min_step_ied(centres: Centres, table: np.ndarray, j: int) -> float:
    return find_min_difference(table[j + 1, INTEGRAL], table[j, INTEGRAL])


@get_distances.register(Centres)
def _get_distances_km(centres: Centres, table: np.ndarray, j: int, column: int) -> tuple[float, float]:
    min_distance = np.inf
    for centre in range(table.shape[2]):
        min_distance = select_min(min_distance, table[j, DISTANCE, centre])
    return table[j, DISTANCE, column], min_distance


@get_extent_until.register(Centres)
def _get_elapsed_hours(centres: Centres, points: np.ndarray, table: np.ndarray, j: int) -> float:
    return points[j, T] - points[0, T]


@estimate_future_cost.register(Centres)
def _estimate_future_ied(
    centres: Centres, points: np.ndarray, table: np.ndarray, first: int, j: int, mean_extent: float
) -> float:
    """Assume that the taxi stays at point j + 1. The centres' paths are known, so this needs no later point."""
    x, y = points[j + 1, X], points[j + 1, Y]
    hours = FORECAST_HORIZON * mean_extent
    earlier, later, fraction = _find_knot_interval(centres, points[j + 1, T] + hours / 2)
    start = table[first, START]
    cut_start = table[j, START]
    end = table[j + 1, get_end_row(table)]
    extend_cost = np.inf
    cut_cost = np.inf
    for centre in range(len(start)):
        forecast = end[centre] + hours * _compute_centre_distance(earlier, later, fraction, centre, x, y)
        extend_cost = select_min(extend_cost, forecast - start[centre])
        cut_cost = select_min(cut_cost, forecast - cut_start[centre])
    return extend_cost - cut_cost


@fill_forecast.register(Centres)
def _fill_ied_forecast(
    centres: Centres, points: np.ndarray, table: np.ndarray, j: int, mean_extent: float, end: np.ndarray
) -> None:
    """Assume that the taxi continues for part of its last step, and then stays there."""
    x = points[j, X] + FORECAST_STEP_FRACTION * (points[j, X] - points[j - 1, X])
    y = points[j, Y] + FORECAST_STEP_FRACTION * (points[j, Y] - points[j - 1, Y])
    hours = FORECAST_HORIZON * mean_extent
    earlier, later, fraction = _find_knot_interval(centres, points[j, T] + hours / 2)
    known = table[j, get_end_row(table)]
    for centre in range(len(end)):
        end[centre] = known[centre] + hours * _compute_centre_distance(earlier, later, fraction, centre, x, y)
