"""Select among candidate columns by their values: with the correct columns, the points form plausible tracks."""

import re
import shlex
from collections.abc import Callable, Collection, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from qrl_fed.data.clean import find_jumps
from qrl_fed.data.formats.columns import (
    BARE_ID_RANK,
    CONFIGURABLE_ROLES,
    GENERIC_ID_RANK,
    OPTIONAL_ROLES,
    PATH_COLUMNS,
    ColumnCandidates,
    Columns,
    UnsupportedLogError,
    normalise_column_name,
)
from qrl_fed.data.formats.layout import Layout
from qrl_fed.data.formats.paths import DEFAULT_DATE
from qrl_fed.data.logs import DAY, NO_TIME, NO_TRIP, Points, find_run_offsets

MAX_TRIALS = 30  # column assignments that are evaluated; each costs a query
MAX_CANDIDATES_PER_ROLE = 8  # bounds the number of assignments that are enumerated
PLAUSIBLE_SCORE_RATIO = 0.8  # an assignment is plausible if its score is at least this fraction of the best
SCORE_TOLERANCE = 0.02  # subtracted from that threshold, so that scores near 0 do not decide
MIN_TRIP_CONTINUITY = 0.5  # the fraction of a taxi's short steps that must stay within one trip
DEFAULT_DATE_PENALTY = 100  # added to the rank of an assignment without real dates, which then ranks last
_DEFAULT_DATE_DAYS = np.datetime64(DEFAULT_DATE).astype(int)  # since 1970
_TRIP_END_PATTERN = re.compile(r"pick ?up|drop ?off|\b(start|end|origin|destination)\b")  # in a position's name


type SampleReader = Callable[[Layout], tuple[np.ndarray, Points]]


class _Trial(NamedTuple):
    """The result of reading a sample with one assignment of columns to roles."""

    rank: float  # of the column names; lower is better
    layout: Layout
    score: float  # of the values, from 0 to 1; higher is better
    tracks: frozenset[bytes]  # assignments with equal tracks are equivalent


def find_path_candidates(layout: Layout, path_cells: Collection[tuple[str, ...]]) -> dict[int, float]:
    """Rank the virtual path columns as taxi ids: like a generic id column, or lower if all files share the value."""
    offsets = range(-len(PATH_COLUMNS), -2)  # from the end of the header, without `path` and the date
    if len(path_cells) == 1 or layout.kind in ("GeoLife", "cabspotting"):
        offsets = offsets[:1]  # only the file name
    ranks: dict[int, float] = {}
    for offset in offsets:
        is_constant = len({cells[offset] for cells in path_cells}) == 1
        ranks[len(layout.header) + offset] = GENERIC_ID_RANK + 2 if is_constant else GENERIC_ID_RANK
    return ranks


def select_columns(
    layout: Layout, candidates: ColumnCandidates, read_sample: SampleReader, max_speed_kmh: float
) -> Layout:
    """Return `layout` with the best-ranked assignment of columns under which the points form plausible tracks.

    Args:
        layout: The layout whose `columns` are to be set.
        candidates: The candidate columns for each role.
        read_sample: Reads some rows with a layout, and returns the hash of each row's id and the points.
        max_speed_kmh: The speed above which a step is implausible.

    Raises:
        UnsupportedLogError: If there is no valid assignment, or if two of equal rank give different tracks.
    """
    assignments = sorted(_iter_assignments(layout, candidates), key=lambda assignment: assignment[0])[:MAX_TRIALS]
    if not assignments:
        name = layout.header[min(candidates["lat"])]
        raise UnsupportedLogError(
            f"latitude and longitude would both be {name!r}: set lat_column and lon_column to two columns"
        )
    trials: list[_Trial] = []
    for rank, trial_layout in assignments:
        if any(trial.score >= PLAUSIBLE_SCORE_RATIO and trial.rank < rank for trial in trials):
            break
        id_hashes, points = read_sample(trial_layout)
        is_bare_id = candidates["id"].get(trial_layout.columns.id or 0) == BARE_ID_RANK
        if is_bare_id and len(find_run_offsets(id_hashes)) <= 2:  # a constant `id` ranks like a generic id column
            rank += GENERIC_ID_RANK - BARE_ID_RANK
        if 2 * np.count_nonzero(points.time // DAY == _DEFAULT_DATE_DAYS) > len(id_hashes):
            rank += DEFAULT_DATE_PENALTY
        trials.append(_Trial(rank, trial_layout, *_score_tracks(id_hashes, points, max_speed_kmh)))
    min_score = PLAUSIBLE_SCORE_RATIO * max(trial.score for trial in trials) - SCORE_TOLERANCE
    best, *alternatives = sorted((trial for trial in trials if trial.score >= min_score), key=lambda trial: trial.rank)
    if ties := [trial.layout for trial in alternatives if trial.rank == best.rank and trial.tracks != best.tracks]:
        raise _make_ambiguity_error(best.layout, ties)
    return best.layout


def select_trip_column(layout: Layout, ranks: dict[int, float], read_sample: SampleReader) -> Layout:
    """Return `layout` with the best-ranked of the candidate trip columns whose values divide the tracks into trips.

    A column of rank 0, which is `trip_id` or the configured one, needs only to have a value.

    Raises:
        UnsupportedLogError: If two columns of equal rank give different trips.
    """
    selected = layout
    selected_changes = np.empty(0, bool)
    for index in sorted(ranks, key=ranks.__getitem__)[:MAX_CANDIDATES_PER_ROLE]:
        selected_index = selected.columns.trip
        if selected_index is not None and ranks[selected_index] < ranks[index]:
            break
        trial = layout._replace(columns=layout.columns._replace(trip=index))
        id_hashes, points = read_sample(trial)
        rows = np.lexsort((points.lat, points.time, id_hashes))
        points = points.select_rows(rows)
        if (points.trip == NO_TRIP).all() or (ranks[index] and not _has_trip_runs(id_hashes[rows], points)):
            continue
        changes = (np.diff(points.trip) != 0) | (np.diff(id_hashes[rows]) != 0)
        if selected_index is None:
            selected = trial
            selected_changes = changes
        elif not np.array_equal(changes, selected_changes):
            raise UnsupportedLogError(
                f"two columns may identify the trips: set trip_column={format_column_name(layout, selected_index)}, "
                f"or trip_column={format_column_name(layout, index)}"
            )
    return selected


def _has_trip_runs(id_hashes: np.ndarray, points: Points) -> bool:
    """Return whether the trip keys of points sorted by id and time are neither a constant nor a row counter."""
    if not np.ptp(points.trip):
        return False
    steps = np.diff(points.time)
    is_step = (np.diff(id_hashes) == 0) & (steps > 0)
    if not is_step.any():
        return True
    is_short_step = is_step & (steps <= np.median(steps[is_step]))  # the sample may skip files
    return bool(np.mean(np.diff(points.trip)[is_short_step] == 0) >= MIN_TRIP_CONTINUITY)


def format_column_name(layout: Layout, index: int) -> str:
    """Format a column's name as a setting's value in a shell. The unnamed `column 3` is `3`."""
    return shlex.quote(layout.header[index].removeprefix("column "))


def _make_ambiguity_error(first: Layout, ties: list[Layout]) -> UnsupportedLogError:
    """Offer `first`, and the tie that differs from it in the most roles, so that one answer settles them all."""

    def find_different_roles(layout: Layout) -> list[str]:
        return [role for role in CONFIGURABLE_ROLES if getattr(first.columns, role) != getattr(layout.columns, role)]

    second = max(ties, key=lambda layout: len(find_different_roles(layout)))
    roles = find_different_roles(second)

    def format_settings(layout: Layout) -> str:
        names = {role: format_column_name(layout, getattr(layout.columns, role)) for role in roles}
        return " ".join(f"{role}_column={name}" for role, name in names.items())

    cause = "two column assignments are plausible:"
    lat_names = [normalise_column_name(layout.header[layout.columns.lat or 0], " ") for layout in (first, second)]
    if "lat" in roles and all(map(_TRIP_END_PATTERN.search, lat_names)):
        cause = "each row has the two ends of a trip, and not a GPS point: to read one end of each trip as a point,"
    return UnsupportedLogError(f"{cause} set {format_settings(first)}, or {format_settings(second)}")


def _iter_assignments(layout: Layout, candidates: ColumnCandidates) -> Iterator[tuple[float, Layout]]:
    """Yield the rank and the layout of each way to fill `CONFIGURABLE_ROLES`. Other roles use their best candidate."""
    shortlists = {
        role: sorted(ranks, key=ranks.__getitem__)[:MAX_CANDIDATES_PER_ROLE]
        for role, ranks in candidates.items()
        if role not in OPTIONAL_ROLES
    }
    best_indices: dict[str, int | None] = {role: indices[0] for role, indices in shortlists.items() if indices}
    names = [normalise_column_name(name) for name in layout.header]
    path_date_index = len(names) - 1
    choices: list[list[int | None]] = [[*shortlists[role]] or [None] for role in CONFIGURABLE_ROLES]
    for indices in product(*choices):
        assignment = dict(zip(CONFIGURABLE_ROLES, indices, strict=True))
        columns = Columns(**(best_indices | assignment))
        if columns.lat is not None and columns.lat == columns.lon:
            continue
        date_indices = [index for index in shortlists["date"] if index != columns.time] + [path_date_index]
        matching_date_name = names[columns.time or 0].replace("time", "date")  # gps_time prefers gps_date
        date_index = next((index for index in date_indices if names[index] == matching_date_name), date_indices[0])
        rank = sum(candidates[role][index] for role, index in assignment.items() if index is not None)
        yield rank, layout._replace(columns=columns._replace(date=date_index))


def _score_tracks(id_hashes: np.ndarray, points: Points, max_speed_kmh: float) -> tuple[float, frozenset[bytes]]:
    """Return a plausibility score from 0 to 1, and the serialised points of each id.

    The score is the fraction of points that follow an earlier point of their id without a jump, scaled down if the
    coordinates seldom change.
    """
    is_valid = (points.time > NO_TIME) & (np.abs(points.lat) <= 90) & (np.abs(points.lon) <= 180) & (id_hashes != 0)
    rows = np.flatnonzero(is_valid)
    rows = rows[np.lexsort((points.lon[rows], points.lat[rows], points.time[rows], id_hashes[rows]))]
    id_hashes = id_hashes[rows]
    points = points.select_rows(rows)
    if len(rows) < 2:
        return 0, frozenset()
    is_same_id = id_hashes[1:] == id_hashes[:-1]
    is_later = np.diff(points.time) > 0
    is_duplicate = is_same_id & ~is_later & (np.diff(points.lat) == 0) & (np.diff(points.lon) == 0)
    continuation_count = np.count_nonzero(is_same_id & is_later & ~find_jumps(points, max_speed_kmh))
    continuity = continuation_count / (len(is_valid) - np.count_nonzero(is_duplicate))
    # A column with a trip's origin or a depot's position has no jumps either, but it seldom changes.
    change_counts = [np.count_nonzero(np.diff(degrees)[is_same_id]) for degrees in (points.lat, points.lon)]
    movement = sum(min(0.5, 5 * change_count / len(rows)) for change_count in change_counts)
    tracks = np.split(np.column_stack((points.time, points.lat, points.lon)), find_run_offsets(id_hashes)[1:-1])
    return float(continuity * (1 + 2 * movement) / 3), frozenset(track.tobytes() for track in tracks)
