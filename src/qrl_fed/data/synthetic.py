"""Generate a synthetic fleet, so that every command can run without data.

Taxis leave home, drive on a road grid between hot spots, wait for fares, and return home when their shift ends.
The logs resemble T-Drive's: they have a point every few minutes, outages, and GPS noise.

Positions are complex numbers here: km east + 1j × km north.
"""

import re

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.data.clean import KM_PER_DEGREE, clean_fleet
from qrl_fed.data.logs import DEFAULT_LIMITS, NO_OFFSET, SECOND, Limits, Logs, Points

SYNTHETIC_LABEL = "synthetic fleet"
SYNTHETIC_ID_PATTERN = re.compile(r"synthetic-\d{5,}")  # identifies synthetic taxis that are read back from files
MAX_TAXIS = 200_000
ORIGIN_LON = -40.0  # degrees; the origin is in the Atlantic, so that the map is not mistaken for a real city
ORIGIN_LAT = 35.0  # degrees
START_UNIX_SECONDS = 1_709_510_400  # Monday, 4 March 2024
DAY_COUNT = 5
STOPS_PER_SHIFT = 48  # the maximum, including home at the start and the end
OUTAGE_COUNT = 7  # for each taxi, over all days
BLOCK_KM = 0.5  # the spacing of the road grid
GPS_NOISE_KM = 0.015  # the standard deviation on each axis
STOP_NOISE_KM = 2.0  # the standard deviation of a home around its district, and of a stop around its hot spot
OUTER_DISTRICT_KM = 28  # a taxi whose home is farther from the origin seldom drives to a hot spot
SHIFT_HOURS = (11, 14, 19)  # each taxi draws its mean shift duration from these
LOG_INTERVALS_SECONDS = (150, 300, 300, 300, 300, 600, 600)  # each taxi draws its logging interval from these

_city_rng = np.random.default_rng(0)
HOT_SPOTS = 6.0 * (_city_rng.normal(size=40) + 1j * _city_rng.normal(size=40))
DISTRICTS = np.geomspace(4, 60, 60) * np.exp(2j * np.pi * _city_rng.random(60))


def generate_synthetic_fleet(taxi_count: int, first: int = 0, limits: Limits = DEFAULT_LIMITS) -> Logs:
    """Generate `taxi_count` taxis, numbered from `first`. A taxi's points depend only on its number.

    Raises:
        InputError: If `taxi_count` exceeds `MAX_TAXIS`.
    """
    if taxi_count > MAX_TAXIS:
        raise InputError(f"the synthetic fleet has at most {MAX_TAXIS:,} taxis, not {taxi_count:,}")
    taxi_numbers = {f"synthetic-{number:05d}": number for number in range(first, first + taxi_count)}
    return clean_fleet(
        taxi_numbers, lambda taxi_id: _generate_taxi_points(taxi_numbers[taxi_id]), SYNTHETIC_LABEL, limits=limits
    )


def _generate_taxi_points(taxi_number: int) -> Points:
    rng = np.random.default_rng([1, taxi_number])
    waypoint_hours, waypoints, shift_bounds = _generate_route(rng)
    seconds = _sample_log_times(rng, shift_bounds)
    positions = np.interp(seconds / 3600, waypoint_hours, waypoints) + _sample_noise(rng, GPS_NOISE_KM, len(seconds))
    lon = ORIGIN_LON + positions.real / (KM_PER_DEGREE * np.cos(np.radians(ORIGIN_LAT)))
    lat = ORIGIN_LAT + positions.imag / KM_PER_DEGREE
    return Points(
        time=(START_UNIX_SECONDS + seconds) * SECOND,
        utc_offset=np.full(len(seconds), NO_OFFSET, np.int16),
        lon=lon.round(5),
        lat=lat.round(5),
        trip=np.zeros_like(seconds),
    )


def _sample_noise(rng: np.random.Generator, std_km: float, count: int) -> np.ndarray:
    """Sample `count` isotropic Gaussian offsets, as complex numbers."""
    return std_km * rng.standard_normal(2 * count).view(complex)


def _generate_route(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Generate one taxi's route over all days.

    Returns:
        The hour of each turn and stop, its position, and each shift's first and last hour, of shape (DAY_COUNT, 2).
    """
    home = DISTRICTS[rng.integers(len(DISTRICTS))] + _sample_noise(rng, STOP_NOISE_KM, 1)[0]
    local_probability = 0.9 if abs(home) > OUTER_DISTRICT_KM else 0.25
    stop_count = DAY_COUNT * STOPS_PER_SHIFT
    local_draws, hot_spot_draws = rng.random((2, stop_count))
    hot_spots = HOT_SPOTS[(hot_spot_draws**2 * len(HOT_SPOTS)).astype(int)]
    stops = np.where(local_draws < local_probability, home, hot_spots) + _sample_noise(rng, STOP_NOISE_KM, stop_count)
    stops = (stops / BLOCK_KM).round().reshape(DAY_COUNT, STOPS_PER_SHIFT) * BLOCK_KM
    stops[:, 0] = home
    stops[:, -1] = home
    wait_hours = rng.exponential(0.3, (DAY_COUNT, STOPS_PER_SHIFT - 1))
    speed_kmh = rng.uniform(22, 38, (DAY_COUNT, STOPS_PER_SHIFT - 1))

    # A fare that would end after the shift is replaced by the drive home.
    shift_hours = SHIFT_HOURS[rng.integers(len(SHIFT_HOURS))] + rng.uniform(-1.5, 1.5, (DAY_COUNT, 1))
    legs = np.diff(stops)
    is_after_shift = np.cumsum((abs(legs.real) + abs(legs.imag)) / speed_kmh + wait_hours, axis=1) > shift_hours
    stops[:, 1:][is_after_shift] = home
    wait_hours[is_after_shift] = 0

    # In each fare, the taxi drives east or west, then north or south, and then waits.
    legs = np.diff(stops)
    waypoints = np.stack((stops[:, :-1], stops[:, :-1] + legs.real, stops[:, 1:]), axis=-1)
    durations = np.stack((abs(legs.real) / speed_kmh, abs(legs.imag) / speed_kmh, wait_hours), axis=-1)
    durations = durations.reshape(DAY_COUNT, -1)
    start_hours = 24 * np.arange(DAY_COUNT) + rng.normal(7.5, 1.5) + rng.uniform(-0.7, 0.7, DAY_COUNT)
    hours = np.maximum.accumulate((start_hours[:, None] + np.cumsum(durations, axis=1) - durations).ravel())
    return hours, waypoints.ravel(), hours.reshape(DAY_COUNT, -1)[:, [0, -1]]


def _sample_log_times(rng: np.random.Generator, shift_bounds: np.ndarray) -> np.ndarray:
    """Sample the times at which the logger records a point, in seconds since `START_UNIX_SECONDS`."""
    interval = LOG_INTERVALS_SECONDS[rng.integers(len(LOG_INTERVALS_SECONDS))]
    point_count = DAY_COUNT * 86_400 // interval
    seconds = (interval * (np.arange(point_count) + 0.3 * rng.random(point_count))).astype(np.int64)
    outage_starts = np.sort(rng.uniform(0, 24 * DAY_COUNT, OUTAGE_COUNT))
    outage_ends = outage_starts + rng.uniform(0.3, 3, OUTAGE_COUNT)
    outage_bounds = np.maximum.accumulate(np.column_stack((outage_starts, outage_ends)).ravel())
    is_logged = np.searchsorted(outage_bounds, seconds / 3600) % 2 == 0
    if rng.random() < 0.5:  # half of the loggers are off between shifts
        is_logged &= np.searchsorted(shift_bounds.ravel(), seconds / 3600) % 2 == 1
    return seconds[is_logged]
