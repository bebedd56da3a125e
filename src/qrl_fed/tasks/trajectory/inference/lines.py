"""Conversion of rows that each have a line geometry to GeoJSON and GeoPandas."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pydantic_core import from_json, to_json

from qrl_fed.common.errors import require_extra

if TYPE_CHECKING:
    import geopandas


class LineCollection(ABC):
    """Rows that each have a line geometry: the base of `Segmentation` and `Clusters`."""

    @abstractmethod
    def __iter__(self) -> Iterator[NamedTuple]:
        """Yield each row as a named tuple."""

    @abstractmethod
    def paths(self) -> Iterator[np.ndarray]:
        """Yield each row's line as longitude and latitude, float64 of shape (point_count, 2)."""

    @abstractmethod
    def to_columns(self) -> Mapping[str, Sequence[object] | np.ndarray]:
        """Return the rows as columns, by field name."""

    def iter_geojson(self) -> Iterator[bytes]:
        """Yield a GeoJSON FeatureCollection in chunks, with one feature on each line."""
        yield b'{"type":"FeatureCollection","features":['
        for index, (row, points) in enumerate(zip(self, self.paths(), strict=True)):
            feature = {"type": "Feature", "properties": row._asdict(), "geometry": to_geojson_geometry(points)}
            yield (b",\n" if index else b"\n") + to_json(feature, inf_nan_mode="null")
        yield b"\n]}\n"

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        return from_json(b"".join(self.iter_geojson()))

    def to_geopandas(self) -> geopandas.GeoDataFrame:
        """Convert the rows to a GeoDataFrame.

        Returns:
            One row for each of these, with a LineString in degrees (EPSG:4326), or a Point if it has no length.

        Raises:
            InputError: If the `geo` extra is not installed.
        """
        require_extra("geo", "to_geopandas")
        import geopandas
        import shapely

        paths = [path if len(path) > 1 else path.repeat(2, axis=0) for path in self.paths()]
        row_indices = np.arange(len(paths)).repeat([len(path) for path in paths])
        lines = shapely.linestrings(np.concatenate(paths), indices=row_indices)
        is_point = shapely.length(lines) == 0
        lines[is_point] = shapely.get_point(lines[is_point], 0)
        return geopandas.GeoDataFrame(self.to_columns(), geometry=lines, crs="EPSG:4326")


def is_stationary(points: np.ndarray) -> bool:
    """Return whether positions [n, 2] are all equal. Their geometry is a Point, as a LineString would be invalid."""
    return bool(points[0, 0] == points[-1, 0] and (points == points[0]).all())


def to_geojson_geometry(points: np.ndarray) -> dict[str, object]:
    """Convert longitudes and latitudes [n, 2] to a GeoJSON geometry.

    A line that crosses the 180th meridian is split there (RFC 7946, 3.1.9), or maps would draw it round the world.
    """
    line = points.tolist()
    point = {"type": "Point", "coordinates": line[0]}
    if is_stationary(points):
        return point
    if np.ptp(points[:, 0]) <= 180:
        return {"type": "LineString", "coordinates": line}
    parts = [[line[0]]]
    for (lon, lat), (next_lon, next_lat) in pairwise(line):
        if abs(next_lon - lon) > 180:
            meridian = math.copysign(180, lon)
            lon_span = 360 - abs(next_lon - lon)
            fraction = abs(meridian - lon) / lon_span if lon_span else 0
            crossing_lat = lat + (next_lat - lat) * fraction
            parts[-1].append([meridian, crossing_lat])
            parts.append([[-meridian, crossing_lat]])
        parts[-1].append([next_lon, next_lat])
    parts = [part for part in parts if not is_stationary(np.array(part))]  # a line may start or end on the meridian
    return {"type": "MultiLineString", "coordinates": parts} if parts else point
