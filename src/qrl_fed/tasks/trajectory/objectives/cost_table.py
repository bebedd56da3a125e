"""A trajectory's cost table, from which the cost of any segment follows with one subtraction per centre.

A table has the shape (point_count, row_count, column_count). The cost of points i..j in column c is
`table[j, end_row, c] - table[i, START, c]`. If costs add over steps, the end row is `START` itself.

The generic functions here dispatch on the type of the centres. A new type of centres registers a case of each.
"""

from typing import Protocol, Self

import numpy as np

from qrl_fed.jit import generic, inlined, inlined_generic, kernel
from qrl_fed.jit.intrinsics import select_min

# The columns of a point.
X = 0  # km east of the frame's origin
Y = 1  # km north of the frame's origin
T = 2  # hours on the frame's clock

START = 0  # the table row that is subtracted at a segment's first point


class AnyCentres(Protocol):
    """The centres of all clusters. An implementation is a `@struct` NamedTuple, so that compiled code can take it."""

    @property
    def xy(self) -> np.ndarray:
        """The vertices in km, float64 of shape (vertex_count, 2, centre_count)."""
        ...

    def replace_vertices(self, xy: np.ndarray) -> Self:
        """Return a copy whose vertices are `xy`, of the shape of `self.xy`, rounded to float32."""
        ...

    def move_vertices(self, weights: np.ndarray, mean_offsets: np.ndarray) -> Self:
        """Take one step of a refit.

        Args:
            weights: The total weight of each vertex's points, of shape (vertex_count, centre_count).
            mean_offsets: The mean offset in km from each vertex to its points, of the shape of `self.xy`.

        Returns:
            A copy with the moved vertices.
        """
        ...

    def to_dict(self) -> dict[str, object]:
        """Return `xy` and the other fields that `Objective.decode_centres` needs."""
        ...

    def compute_extent(
        self, points: np.ndarray, first: np.ndarray, last: np.ndarray, centre_indices: np.ndarray
    ) -> tuple[float, float]:
        """Measure segments in the unit over which their cost accrues, such as hours or km.

        Args:
            points: The points of all trajectories, of shape (point_count, 3).
            first: The index of each segment's first point, of shape (segment_count,).
            last: The index of each segment's last point, likewise.
            centre_indices: Each segment's centre, or -1 for none, likewise.

        Returns:
            The total extent of the segments, and the part of it that follows a centre.
        """
        ...

    def allocate_tables(self, *shape: int) -> np.ndarray:
        """Return an uninitialised float64 array of shape (*shape, row_count, column_count)."""
        ...


def round_to_float32(xy: np.ndarray) -> np.ndarray:
    """Round float64 vertices to float32 values, so that they can be sent as float32 with no loss."""
    return xy.astype(np.float32).astype(float, order="C")


@generic
def fill_row(centres: AnyCentres, points: np.ndarray, j: int, table: np.ndarray) -> None:
    """Compute `table[j]` from `table[j - 1]` and the points j - 1 and j."""
    raise NotImplementedError


@inlined_generic
def get_min_step_cost(centres: AnyCentres, table: np.ndarray, j: int) -> float:
    """Return the cost of the step from point j to point j + 1, minimised over the centres."""
    raise NotImplementedError


@inlined_generic
def get_distances(centres: AnyCentres, table: np.ndarray, j: int, column: int) -> tuple[float, float]:
    """Return the distances from point j to the centre of `column` and to the nearest centre."""
    raise NotImplementedError


@inlined_generic
def get_extent_until(centres: AnyCentres, points: np.ndarray, table: np.ndarray, j: int) -> float:
    """Return the extent of points 0..j: the hours or km over which their cost has accrued."""
    raise NotImplementedError


@inlined_generic
def compute_overall_distance(centres: AnyCentres, ied: float, segment_count: float, extent: float) -> float:
    """Return the overall distance (OD) of `segment_count` segments with a total cost `ied` and a total `extent`."""
    raise NotImplementedError


@inlined_generic
def estimate_future_cost(
    centres: AnyCentres, points: np.ndarray, table: np.ndarray, first: int, j: int, mean_extent: float
) -> float:
    """Forecast the cost of a segment that starts at `first`, minus that of one that starts at j.

    Both segments end a short horizon after point j + 1. `mean_extent` is the mean extent of a trajectory.
    """
    raise NotImplementedError


@inlined_generic
def fill_forecast(
    centres: AnyCentres, points: np.ndarray, table: np.ndarray, j: int, mean_extent: float, end: np.ndarray
) -> None:
    """Write to `end`, of shape (column_count,), the end row of a segment that ends a short horizon after point j.

    It must read no point after j. `mean_extent` is the mean extent of a trajectory.
    """
    raise NotImplementedError


@kernel
def fill_table(centres: AnyCentres, points: np.ndarray, table: np.ndarray) -> None:
    for j in range(len(points)):
        fill_row(centres, points, j, table)


@inlined
def get_end_row(table: np.ndarray) -> int:
    """Return the row that is read at a segment's last point. Only a table of over two rows has a separate one."""
    return START + (table.shape[1] > 2)  # branch-free, since it runs in every inner loop


@inlined
def find_min_difference(end: np.ndarray, start: np.ndarray) -> float:
    """Return the minimum of `end - start`, without allocating an array."""
    minimum = np.inf
    for column in range(len(end)):
        minimum = select_min(minimum, end[column] - start[column])
    return minimum


@inlined
def get_segment_ied(table: np.ndarray, i: int, j: int) -> float:
    """Return the cost of points i..j on their nearest centre."""
    return find_min_difference(table[j, get_end_row(table)], table[i, START])


@inlined
def find_nearest_column(table: np.ndarray, i: int, j: int) -> int:
    """Return the first column in which points i..j have their minimum cost."""
    min_cost = get_segment_ied(table, i, j)
    end = table[j, get_end_row(table)]
    for column in range(table.shape[2]):
        if end[column] - table[i, START, column] <= min_cost:
            return column
    return 0
