"""Read GPS logs from a file, a directory, an archive or a DataFrame."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.text import expand_user_path
from qrl_fed.config import ReadSettings, build_read_settings
from qrl_fed.data.clean import MAX_INTERPRETED_POINTS, clean_fleet
from qrl_fed.data.collector import DOCUMENTATION_FILE_PATTERN, PointCollector, select_taxi_ids
from qrl_fed.data.diagnosis import SAMPLE_TAXI_COUNT, check_logs, find_advice, sample_points
from qrl_fed.data.formats.database import Database, connect_database
from qrl_fed.data.formats.unpack import SourceFile, list_files
from qrl_fed.data.logs import NO_OFFSET, NO_TIME, NO_TRIP, Limits, Logs, Points, concatenate_points, is_dataframe
from qrl_fed.data.synthetic import SYNTHETIC_ID_PATTERN, SYNTHETIC_LABEL
from qrl_fed.data.timezones import apply_source_timezone, apply_timezone

if TYPE_CHECKING:
    from pandas import DataFrame

_TAXI_FILE_PATTERN = re.compile(r"(?:^|/)(?:(\d+)|new_(\w+))\.txt$")  # the file names of T-Drive and cabspotting
_DEFAULT_SETTINGS = build_read_settings()


def read_logs(
    source: str | os.PathLike[str] | DataFrame,
    reading: ReadSettings = _DEFAULT_SETTINGS,
    inherited_keys: Collection[str] = (),
) -> Logs:
    """Read and clean GPS logs. docs/data.md describes the formats and the cleaning rules.

    Args:
        source: The path of a file, a directory or an archive, or a pandas DataFrame.
        reading: The taxis to select, and any column names, date format or time zone to use instead of detecting them.
        inherited_keys: The settings that come from a policy, a stored run or a server, and not from the user. They
            need not have an effect on these logs.

    Returns:
        The cleaned logs, with counts of what was dropped and skipped.

    Raises:
        InputError: If `source` cannot be read, exceeds a size limit, has no trajectory, or appears to be misread,
            or if a time zone setting has no effect on it.
    """
    with TemporaryDirectory(prefix="qrl-fed-") as temp_name, connect_database(Path(temp_name)) as database:
        temp_directory = Path(temp_name)
        if is_dataframe(source):
            path = None
            collector = PointCollector(database, reading, "the DataFrame", temp_directory)
            collector.add_dataframe(source)
            collector.filter_taxis()
        elif isinstance(source, str | os.PathLike) and str(source):
            path = expand_user_path(source).resolve()
            try:
                files = list_files(expand_user_path(source), temp_directory)
                collector = _read_files(files, database, reading, path.name, temp_directory)
            except OSError as error:
                raise InputError(f"cannot read {error.filename or source}: {error.strerror}") from None
        else:
            raise InputError(f"logs must be a path or a pandas DataFrame, not {str(source)[:40]!r}")
    if reading.column_rules != "legacy":
        _check_timezone_effects(collector, inherited_keys)
    return replace(_build_logs(collector), source=path)


def _read_files(
    files: list[SourceFile], database: Database, settings: ReadSettings, label: str, temp_directory: Path
) -> PointCollector:
    """Collect the points of the selected taxis. If files are named after taxis, other taxis' files are not read."""
    file_ids = {
        file: match[1] or match[2] for file in files if file.size and (match := _TAXI_FILE_PATTERN.search(file.name))
    }
    selected_ids = select_taxi_ids(file_ids.values(), settings)
    if 0 < len(selected_ids) < len(set(file_ids.values())):
        excluded_files = {file for file, taxi_id in file_ids.items() if taxi_id not in selected_ids}
        collector = PointCollector(database, settings, label, temp_directory)
        collector.add_files([file for file in files if (file.size or file.error) and file not in excluded_files])
        # If the ids in the files differ from the file names, all files must be read after all.
        if collector.chunks and collector.chunks.keys() <= selected_ids:
            return collector
    collector = PointCollector(database, settings, label, temp_directory)
    collector.add_files(files)
    collector.filter_taxis()
    return collector


def _build_logs(collector: PointCollector) -> Logs:
    """Clean and check the collected points, and attach the counts from reading. This empties `collector.chunks`."""
    label = collector.label
    unread_files = tuple(name for name in collector.file_errors if not DOCUMENTATION_FILE_PATTERN.search(name))
    if not collector.chunks and not collector.missing_id_count:
        if unread_files:
            raise collector.file_errors[unread_files[0]]
        raise InputError(f"{label} is empty: it contains no GPS points")
    if len(collector.trip_flags) > 1:
        raise InputError(
            f"{label} mixes files of trips with continuous logs: read one kind at a time, or set trip_column=none"
        )
    settings = collector.settings
    has_trips = True in collector.trip_flags
    samples: dict[str, Points] = {}

    def pop_taxi_points(taxi_id: str) -> Points:
        """Return a taxi's raw points, and release the collector's reference to them to reduce peak memory."""
        points = concatenate_points(collector.chunks.pop(taxi_id))
        points = apply_timezone(apply_source_timezone(points, settings.source_timezone), settings.timezone)
        if has_trips and settings.column_rules != "legacy":
            points = _separate_idle_periods(points)
        if len(samples) < SAMPLE_TAXI_COUNT:
            samples[taxi_id] = sample_points(points)
        return points

    point_count = sum(len(chunk.time) for chunks in collector.chunks.values() for chunk in chunks)
    logs = clean_fleet(
        collector.chunks,
        pop_taxi_points,
        label,
        has_trips=has_trips,
        use_interpreter=point_count <= MAX_INTERPRETED_POINTS,
        limits=Limits.from_settings(settings),
        trip_ids=collector.reader.trip_ids,
    )
    if logs.ids and all(map(SYNTHETIC_ID_PATTERN.fullmatch, logs.ids)):
        label = f"{label} ({SYNTHETIC_LABEL})"
    examples = dict(logs.examples)
    if "unreadable" in logs.dropped:
        examples["unreadable"] = collector.reader.unreadable_cell or ""
    skip_counts = {
        "empty_files": collector.empty_file_count,
        "empty_trips": collector.reader.empty_trip_count,
        "other_files": len(collector.file_errors),
    }
    logs = replace(
        logs,
        label=label,
        dropped=dict(Counter(logs.dropped) + Counter(no_id=collector.missing_id_count)),
        examples=examples,
        skipped={category: count for category, count in skip_counts.items() if count},
        layout_descriptions=tuple(f"{count:,} × {layout}" for layout, count in collector.layout_counts.items()),
        unread_files=unread_files,
    )
    check_logs(logs, samples, collector.id_column)
    if advice := find_advice(logs, samples, collector.id_column):
        return replace(logs, examples=examples | {"advice": advice})
    return logs


def _separate_idle_periods(points: Points) -> Points:
    """Give each run of a taxi's points without a trip id its own negative key, so that none spans a trip."""
    if not (points.trip == NO_TRIP).any():
        return points
    points = points.select_rows(np.lexsort((points.trip, points.time)))
    is_idle = points.trip == NO_TRIP
    return points._replace(trip=np.where(is_idle, NO_TRIP - np.cumsum(~is_idle), points.trip))


def _check_timezone_effects(collector: PointCollector, inherited_keys: Collection[str]) -> None:
    """Raise InputError if the user's `source_timezone` or `timezone` applies to none of the collected points."""
    settings = collector.settings

    def has_times(with_offset: bool) -> bool:
        chunks = (chunk for taxi_chunks in collector.chunks.values() for chunk in taxi_chunks)
        return any(
            (((chunk.utc_offset != NO_OFFSET) == with_offset) & (chunk.time > NO_TIME)).any() for chunk in chunks
        )

    if settings.source_timezone:
        if "source_timezone" not in inherited_keys and not has_times(False) and has_times(True):
            raise InputError(
                f"source_timezone = {settings.source_timezone!r} has no effect, since the times of {collector.label} "
                "already have an offset or are marked as UTC: remove it, or set timezone to convert them"
            )
        return
    if settings.timezone and "timezone" not in inherited_keys and not has_times(True) and has_times(False):
        raise InputError(
            f"timezone = {settings.timezone!r} has no effect, since the times of {collector.label} have no offset: "
            "set source_timezone to the zone in which they were written, such as UTC; or remove timezone"
        )
