"""Distances on the WGS 84 ellipsoid, for the lengths and speeds of segments and clusters."""

from itertools import pairwise
from typing import Any

import numpy as np

from qrl_fed.data.logs import HOUR, Points, find_run_offsets

_MILLIMETRES_PER_KM = 1_000_000
_EQUATORIAL_RADIUS_KM = 6378.137
_ECCENTRICITY_SQUARED = 0.00669437999
_BATCH_POINTS = 100_000  # whose steps are measured at a time, which bounds the memory

type Values = np.ndarray | float


def compute_distance_km(lon: Values, lat: Values, next_lon: Values, next_lat: Values) -> np.ndarray:
    """Compute the distances between pairs of nearby positions in degrees.

    It uses the ellipsoid's local radii of curvature, since a geodesic takes twenty times as long.
    """
    east_degrees = (next_lon - lon + 180) % 360 - 180
    north_degrees = next_lat - lat
    cos_latitude = np.cos(np.radians(lat + north_degrees / 2))
    curvature_factor = 1 - _ECCENTRICITY_SQUARED * (1 - cos_latitude**2)
    north_degrees *= (1 - _ECCENTRICITY_SQUARED) / curvature_factor
    squared_degrees = (east_degrees * cos_latitude) ** 2 + north_degrees**2
    return np.radians(_EQUATORIAL_RADIUS_KM * np.sqrt(squared_degrees / curvature_factor))


def compute_step_mm(lon: Values, lat: Values, next_lon: Values, next_lat: Values) -> np.ndarray:
    """Compute distances in whole millimetres. Their sums are exact, so a stream's lengths equal those of a batch."""
    return np.rint(compute_distance_km(lon, lat, next_lon, next_lat) * _MILLIMETRES_PER_KM)


def compute_segment_mm(points: Points, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Compute each segment's length through all its points. `first` and `last` are ascending, inclusive rows."""
    lengths = np.empty(len(first))
    for start, stop in pairwise(find_run_offsets(first // _BATCH_POINTS)):
        first_row = first[start]
        batch = points.select_rows(slice(first_row, last[stop - 1] + 1))
        odometer = np.append(0, compute_step_mm(batch.lon[:-1], batch.lat[:-1], batch.lon[1:], batch.lat[1:]).cumsum())
        lengths[start:stop] = odometer[last[start:stop] - first_row] - odometer[first[start:stop] - first_row]
    return lengths


def to_length_and_speed(length_mm: Values, duration: Values) -> tuple[Any, Any]:
    """Convert a length, and a positive duration in µs, to km and km/h. Scalars give floats, and arrays give arrays."""
    length_km = length_mm / _MILLIMETRES_PER_KM
    return length_km, length_km * HOUR / duration
