"""Routes, which are directed lines that vehicles share, and their cost table.

On a route's best edge, a step costs its length × min(1, d / reach + (1 − cos φ) / 2). Here d is the distance from the
step's end point to the edge, and φ is the angle between step and edge. Column 0 of a cost table is "no route".
"""

import math
from typing import NamedTuple

import numpy as np

from qrl_fed.jit import compiled, inlined, struct
from qrl_fed.jit.intrinsics import select_min
from qrl_fed.tasks.trajectory.objectives.cost_table import (
    T,
    X,
    Y,
    compute_overall_distance,
    estimate_future_cost,
    fill_forecast,
    fill_row,
    get_distances,
    get_extent_until,
    get_min_step_cost,
    get_segment_ied,
    round_to_float32,
)

OFF_ROUTE_COST = 0.9  # per km on no route; it is below 1, the cost on a wrong route
CUT_PRICE_IN_REACHES = 1.5
WALKING_SPEED_KMH = 4.8  # a short step above this speed belongs to a dense log, and is not GPS noise
SMOOTHING_IN_REACHES = 0.5  # a refit smooths out corners of about this size
FORECAST_IN_REACHES = 0.75  # how far the forecast extrapolates past the last known point
DELAYED_CUT_IN_PRICES = 1.3  # the forecast's cost of a cut one point later; above 1, since the delay adds risk
MIN_EDGE_KM = 1e-12  # avoids division by zero

# The columns of an edge. X and Y are its start point.
DIRECTION_X = 2  # of a unit vector
DIRECTION_Y = 3
LENGTH = 4  # in km
TABLE_COLUMN = 5  # only in `Routes.edges`: the cost table column of the edge's route


class RouteMetric(NamedTuple):
    """The lengths in km that define a step's cost. The field names are keys in stored files."""

    reach: float  # the distance from a route at which a step has the maximum cost
    still: float  # the minimum step length: a shorter step below walking speed is GPS noise, and counts as 0
    longest: float  # the maximum step length: a longer step's road is unknown, and it counts as this length


@struct
class Routes(NamedTuple):
    """Routes with a spatial hash of their edges, in square cells of side `reach`. Implements `AnyCentres`.

    Use `build_routes` to construct one.
    """

    xy: np.ndarray  # float64 (vertex_count, 2, route_count)
    metric: RouteMetric
    bucket_offsets: np.ndarray  # int64 (bucket_count + 1,): the index in `edges` at which each bucket starts
    edges: np.ndarray  # float64 (entry_count, 6): a copy of each edge for every cell near it

    @property
    def reach(self) -> float:
        return self.metric.reach

    def replace_vertices(self, xy: np.ndarray) -> Routes:
        return build_routes(round_to_float32(xy), self.metric)

    def move_vertices(self, weights: np.ndarray, mean_offsets: np.ndarray) -> Routes:
        """Fit a smoothing spline through each vertex plus its mean offset. A vertex with no weight does not move."""
        # The first axis of these arrays is the route, and the second is the vertex.
        lines = self.xy.transpose(2, 0, 1)
        weights = np.maximum(weights.T[..., None], 0)
        offsets = mean_offsets.transpose(2, 0, 1).clip(-self.reach, self.reach)
        has_weight = weights > 0

        identity = np.eye(len(self.xy))
        second_differences = np.diff(identity, 2, axis=0)
        spacing = compute_edges(lines)[..., LENGTH:].mean(axis=1)
        smoothing = weights.mean(axis=1) * (SMOOTHING_IN_REACHES * self.reach / spacing) ** 4
        stiffness = smoothing[..., None] * (second_differences.T @ second_differences)
        matrix = np.where(has_weight, weights * identity + stiffness, identity)
        right_side = np.where(has_weight, weights * offsets - stiffness @ lines, 0.0)
        displacements = np.where(has_weight, np.linalg.solve(matrix, right_side), 0.0)
        return self.replace_vertices((lines + displacements).transpose(1, 2, 0))

    def to_dict(self) -> dict[str, object]:
        return {"xy": self.xy, **self.metric._asdict()}

    def compute_extent(
        self, points: np.ndarray, first: np.ndarray, last: np.ndarray, centre_indices: np.ndarray
    ) -> tuple[float, float]:
        """Return the segments' total km, and the km that follow their route."""
        steps = project_steps(self, points, first, last, centre_indices)
        return steps.km.sum(), steps.km[steps.cost_per_km < 1].sum()

    def allocate_tables(self, *shape: int) -> np.ndarray:
        return np.empty((*shape, 1, 1 + self.xy.shape[2]))


def build_routes(xy: np.ndarray, metric: RouteMetric) -> Routes:
    """Index each edge under every cell of its bounding box, with a margin of one cell on each side."""
    lines = xy.transpose(2, 0, 1)
    edges = compute_edges(lines).reshape(-1, 5)
    starts = lines[:, :-1].reshape(-1, 2) / metric.reach
    ends = lines[:, 1:].reshape(-1, 2) / metric.reach
    min_cells = np.floor(np.minimum(starts, ends) - 1).astype(int)
    max_cells = np.floor(np.maximum(starts, ends) + 1).astype(int)
    widths, heights = (max_cells - min_cells + 1).T

    edge_indices = np.arange(len(edges)).repeat(widths * heights)
    indices_in_box = np.arange(len(edge_indices)) - np.searchsorted(edge_indices, edge_indices)
    cells = min_cells[edge_indices] + np.column_stack(np.divmod(indices_in_box, heights[edge_indices]))
    bucket_offsets, order = build_grid_index(cells)
    table_columns = 1 + edge_indices // (len(xy) - 1)
    return Routes(xy, metric, bucket_offsets, np.column_stack([edges[edge_indices], table_columns])[order])


def compute_edges(lines: np.ndarray) -> np.ndarray:
    """Convert lines (..., vertex_count, 2) to edges (..., vertex_count - 1, 5): start, direction and length."""
    vectors = lines[..., 1:, :] - lines[..., :-1, :]
    lengths = np.hypot(vectors[..., :1], vectors[..., 1:])
    return np.concatenate([lines[..., :-1, :], vectors / np.maximum(lengths, MIN_EDGE_KM), lengths], axis=-1)


def compute_huber_weights(step_km: np.ndarray, offsets: np.ndarray, reach: float) -> np.ndarray:
    """Return Huber's weights, for a robust mean of the `offsets` (step_count, 2) of steps from a route."""
    return step_km / np.maximum(np.hypot(*offsets.T), reach / 2)


def build_grid_index(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Build a hash table of items by their `cells`, int64 of shape (item_count, 2).

    Returns:
        The offset at which each bucket starts, of shape (bucket_count + 1,), and the item indices in bucket order.
    """
    bucket_count = 2 << len(cells).bit_length()
    buckets = hash_cell(cells[:, X], cells[:, Y], bucket_count)
    return np.cumsum(np.bincount(buckets + 1, minlength=bucket_count + 1)), np.argsort(buckets, kind="stable")


@inlined
def hash_cell[Index: (int, np.ndarray)](column: Index, row: Index, bucket_count: int) -> Index:
    """Return the bucket of a cell. `bucket_count` must be a power of two."""
    return (column * 1_000_003 + row) & (bucket_count - 1)


@inlined
def _measure_step(metric: RouteMetric, points: np.ndarray, j: int) -> tuple[float, float, float]:
    """Return the effective length of the step that ends at point j, and the x and y of its unit direction."""
    dx = points[j, X] - points[j - 1, X]
    dy = points[j, Y] - points[j - 1, Y]
    length = math.sqrt(dx * dx + dy * dy)
    if length < metric.still and length <= WALKING_SPEED_KMH * (points[j, T] - points[j - 1, T]):
        return 0.0, 0.0, 0.0
    return min(length, metric.longest), dx / length, dy / length


@inlined
def project_onto_edge(
    edges: np.ndarray, edge: int, x: float, y: float, ux: float, uy: float, reach: float
) -> tuple[float, float, float, float]:
    """Project a step that ends at (x, y), with unit direction (ux, uy), onto `edges[edge]`.

    Returns:
        The cost per km, not yet capped at 1; the position of the nearest point on the line, as a fractional vertex
        index; and the x and y offsets from that point.
    """
    dx = x - edges[edge, X]
    dy = y - edges[edge, Y]
    ex, ey = edges[edge, DIRECTION_X], edges[edge, DIRECTION_Y]
    along_km = min(max(dx * ex + dy * ey, 0.0), edges[edge, LENGTH])
    offset_x = dx - along_km * ex
    offset_y = dy - along_km * ey
    cost_per_km = math.sqrt(offset_x * offset_x + offset_y * offset_y) / reach + (1 - ux * ex - uy * ey) / 2
    position = edge + along_km / max(edges[edge, LENGTH], MIN_EDGE_KM)
    return cost_per_km, position, offset_x, offset_y


@fill_row.register(Routes)
def _fill_route_row(routes: Routes, points: np.ndarray, j: int, table: np.ndarray) -> None:
    row = table[j, 0]
    previous = table[j - 1, 0]
    reach = routes.metric.reach
    if j == 0:
        for column in range(len(row)):
            row[column] = 0
        return
    length, ux, uy = _measure_step(routes.metric, points, j)
    for column in range(len(row)):
        row[column] = previous[column] + length
    row[0] = previous[0] + OFF_ROUTE_COST * length
    if length:
        x, y = points[j, X], points[j, Y]
        bucket = hash_cell(math.floor(x / reach), math.floor(y / reach), len(routes.bucket_offsets) - 1)
        for edge in range(routes.bucket_offsets[bucket], routes.bucket_offsets[bucket + 1]):
            column = int(routes.edges[edge, TABLE_COLUMN])
            row[column] = min(
                row[column], previous[column] + length * project_onto_edge(routes.edges, edge, x, y, ux, uy, reach)[0]
            )


@get_min_step_cost.register(Routes)
def _get_min_route_step_cost(routes: Routes, table: np.ndarray, j: int) -> float:
    return get_segment_ied(table, j, j + 1)


@get_distances.register(Routes)
def _get_costs_per_km(routes: Routes, table: np.ndarray, j: int, column: int) -> tuple[float, float]:
    """Use the cost per km of the step that ends at point j as the distance."""
    length = max((table[j, 0, 0] - table[j - 1, 0, 0]) / OFF_ROUTE_COST, routes.metric.still)
    return (table[j, 0, column] - table[j - 1, 0, column]) / length, get_segment_ied(table, j - 1, j) / length


@get_extent_until.register(Routes)
def _get_driven_km(routes: Routes, points: np.ndarray, table: np.ndarray, j: int) -> float:
    return table[j, 0, 0] / OFF_ROUTE_COST


@compute_overall_distance.register(Routes)
def _compute_mean_cost_per_km(routes: Routes, ied: float, segment_count: float, extent: float) -> float:
    return ied / extent if extent else OFF_ROUTE_COST


@estimate_future_cost.register(Routes)
def _estimate_future_route_cost(
    routes: Routes, points: np.ndarray, table: np.ndarray, first: int, j: int, mean_extent: float
) -> float:
    """Extrapolate the step from point j + 1 to j + 2, which is known by the time that a cut at j takes effect.

    The alternative to a cut at j is the cheaper of no cut and a cut at j + 1.
    """
    start = table[first, 0]
    cut_start = table[j, 0]
    delayed_start = table[j + 1, 0]
    end = table[j + 2, 0]
    reach = routes.metric.reach
    repeats = FORECAST_IN_REACHES * reach / max((end[0] - delayed_start[0]) / OFF_ROUTE_COST, routes.metric.still)
    extend_cost = np.inf
    cut_cost = np.inf
    delayed_cost = np.inf
    for column in range(len(start)):
        forecast = end[column] + repeats * (end[column] - delayed_start[column])
        extend_cost = select_min(extend_cost, forecast - start[column])
        cut_cost = select_min(cut_cost, forecast - cut_start[column])
        delayed_cost = select_min(delayed_cost, forecast - delayed_start[column])
    delayed_total = (
        get_segment_ied(table, first, j + 1) + DELAYED_CUT_IN_PRICES * CUT_PRICE_IN_REACHES * reach + delayed_cost
    )
    return min(extend_cost, delayed_total) - cut_cost


@fill_forecast.register(Routes)
def _fill_route_forecast(
    routes: Routes, points: np.ndarray, table: np.ndarray, j: int, mean_extent: float, end: np.ndarray
) -> None:
    """Assume that one more step costs the same on each route as the last step."""
    known = table[j, 0]
    previous = table[j - 1, 0]
    for column in range(len(end)):
        end[column] = known[column] + (known[column] - previous[column])


class StepProjections(NamedTuple):
    """The step that ends at each point, projected onto its segment's route. All are 0 at a trajectory's first point."""

    km: np.ndarray  # float64 (point_count,): the effective length
    cost_per_km: np.ndarray  # not capped at 1; infinite for a segment with no route
    position: np.ndarray  # of the nearest point on the route, as a fractional vertex index
    offset: np.ndarray  # (point_count, 2): from that nearest point to the step's end point


def project_steps(
    routes: Routes, points: np.ndarray, first: np.ndarray, last: np.ndarray, route_indices: np.ndarray
) -> StepProjections:
    """Project the steps of each segment, from point `first` to point `last`, onto the route in `route_indices`."""
    projections = np.zeros((5, len(points)))
    edges = compute_edges(routes.xy.transpose(2, 0, 1))
    _fill_projections(edges, routes.metric, points, first, last, route_indices, projections)
    return StepProjections(projections[0], projections[1], projections[2], projections[3:].T)


@compiled
def _fill_projections(
    edges: np.ndarray,
    metric: RouteMetric,
    points: np.ndarray,
    first: np.ndarray,
    last: np.ndarray,
    route_indices: np.ndarray,
    projections: np.ndarray,
) -> None:
    """Write each step's length to row 0 of `projections`, and its best `project_onto_edge` to rows 1 to 4."""
    for segment in range(len(route_indices)):
        route_edges = edges[route_indices[segment]]
        for j in range(first[segment] + 1, last[segment] + 1):
            length, ux, uy = _measure_step(metric, points, j)
            projections[0, j] = length
            projections[1, j] = np.inf
            if route_indices[segment] < 0 or not length:
                continue
            for edge in range(len(route_edges)):
                projection = project_onto_edge(route_edges, edge, points[j, X], points[j, Y], ux, uy, metric.reach)
                if projection[0] < projections[1, j]:
                    projections[1, j], projections[2, j], projections[3, j], projections[4, j] = projection
