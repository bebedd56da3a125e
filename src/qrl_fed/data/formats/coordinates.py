"""Convert the units of `coordinate_unit` to degrees, and identify the unit of positions that are not degrees."""

import numpy as np

_UNITS_PER_DEGREE = {"semicircles": 2**31 / 180, "e7": 1e7, "e6": 1e6, "e5": 1e5}
_MAX_PROJECTED_METRES = 2.1e7  # half of the equator, which bounds a projected coordinate
_MIN_MATCHING_FRACTION = 0.95  # of the positions, for a unit to be suggested
_REPROJECTION_ADVICE = "convert them to WGS 84 (EPSG:4326)"


def build_conversion_sql(number_sql: str, unit: str | None) -> str:
    """Build an expression that converts a DOUBLE in `unit` to degrees."""
    if unit == "ddmm":
        return f"round(trunc({number_sql} / 100) + ({number_sql} - 100 * trunc({number_sql} / 100)) / 60, 10)"
    if unit in _UNITS_PER_DEGREE:
        return f"({number_sql} / {_UNITS_PER_DEGREE[unit]}::DOUBLE)"
    return number_sql


def describe_coordinate_unit(lat: np.ndarray, lon: np.ndarray, unit: str | None) -> str:
    """Describe why these positions are out of range, and how to read them. `unit` is the one that was applied."""
    if unit not in (None, "degrees"):
        return f"the coordinates are out of range with coordinate_unit={unit}: set another, or {_REPROJECTION_ADVICE}"
    # A longitude from 180 to 360 has been wrapped, so its minutes are unknown.
    has_minutes = (np.abs(lat) % 100 < 60) & ((np.abs(lon) % 100 < 60) | (np.abs(lon) <= 180))
    if np.mean(has_minutes & (np.abs(lat) <= 9000) & (np.abs(lon) <= 18000)) >= _MIN_MATCHING_FRACTION:
        return "the coordinates look like NMEA's degrees and minutes (ddmm.mmmm): set coordinate_unit=ddmm"
    median_lat = np.median(lat)
    median_lon = np.median(lon)
    readings = [
        f"coordinate_unit={name} (latitude {median_lat / scale:.2f}, longitude {median_lon / scale:.2f})"
        for name, scale in _UNITS_PER_DEGREE.items()
        if abs(median_lat) <= 90 * scale and abs(median_lon) <= 180 * scale
    ]
    if not readings or np.mean((lat % 1 == 0) & (lon % 1 == 0)) < _MIN_MATCHING_FRACTION:
        return f"the coordinates look projected, not degrees: {_REPROJECTION_ADVICE}"
    advice = f"semicircles, as in FIT files, or scaled degrees: set {' or '.join(readings)}"
    if max(abs(median_lat), abs(median_lon)) > _MAX_PROJECTED_METRES:
        return f"the coordinates look like {advice}"
    return f"the coordinates look projected: {_REPROJECTION_ADVICE}; or, if they are {advice}"
