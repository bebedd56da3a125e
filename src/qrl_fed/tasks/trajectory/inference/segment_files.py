"""Write segments as CSV, GeoJSON or GeoParquet, and clusters as CSV or GeoJSON."""

import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qrl_fed.common.csv_writer import write_csv_rows
from qrl_fed.common.errors import InputError
from qrl_fed.common.text import expand_user_path, format_count
from qrl_fed.data.load_summary import describe_logs, describe_sampling
from qrl_fed.storage.run_directory import POLICY_FILE, RESULT_FILE, has_file_signature
from qrl_fed.tasks.trajectory.inference.clusters import Cluster, Clusters
from qrl_fed.tasks.trajectory.inference.lines import LineCollection, is_stationary
from qrl_fed.tasks.trajectory.inference.segmentation import Segment, Segmentation
from qrl_fed.tasks.trajectory.map_sample import SAMPLE_FILE

_EXPERIMENT_TABLES = ("runs.csv", "rounds.csv", "tests.csv", "summary.csv")
_WKB_HEADER = struct.Struct("<BII")  # byte order, geometry type and point count
_WKB_POINT_RECORD = struct.Struct("<BIdd")  # byte order, geometry type, longitude and latitude
_WKB_LITTLE_ENDIAN = 1
_WKB_POINT = 1
_WKB_LINE_STRING = 2

type Writer[Rows] = Callable[[Rows, Path], None]


def check_output_path(path: Path, overwrite: bool, logs_path: Path | None = None) -> None:
    """Raise InputError unless `path` may be written.

    Even with `overwrite`, it may not be one of the logs at `logs_path`, or a file that a run or an experiment wrote.
    """
    if logs_path and path.is_file() and _contains_file(logs_path, path):
        raise InputError(f"{path} is among the logs in {logs_path}, so it is never replaced: choose another name")
    is_experiment_table = (
        path.name in _EXPERIMENT_TABLES and path.exists() and (path.parent / "experiment.json").exists()
    )
    if is_experiment_table or any(has_file_signature(path, kind) for kind in (POLICY_FILE, RESULT_FILE, SAMPLE_FILE)):
        raise InputError(f"{path} is an output of a run, so it is never replaced: choose another name")
    if path.is_dir():
        raise InputError(f"{path} is a directory: name a file to write")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists: choose another name, or add --overwrite")


def _contains_file(source: Path, file: Path) -> bool:
    """Return whether `file` is `source` or is inside it, including through symbolic or hard links."""
    candidates: Iterable[Path] = [source]
    if source.is_dir():
        candidates = (Path(directory, name) for directory, _, names in os.walk(source) for name in names)
    return any(candidate.exists() and candidate.samefile(file) for candidate in candidates)


@contextmanager
def open_new_file(path: Path, overwrite: bool, logs_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block succeeds."""
    check_output_path(path, overwrite, logs_path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".qrl-fed-", dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, "partial")
            yield temporary_path
            temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_outputs(
    segments_path: Path | None, clusters_path: Path | None, overwrite: bool, logs_path: Path | None
) -> None:
    """Raise InputError unless both paths have a known format and may be written. Call it before segmenting."""
    if segments_path:
        _select_writer(segments_path, _SEGMENT_WRITERS)
        check_output_path(segments_path, overwrite, logs_path)
    if clusters_path:
        _select_writer(clusters_path, _CLUSTER_WRITERS)
        check_output_path(clusters_path, overwrite, logs_path)
    if segments_path and clusters_path:
        first, second = sorted(Path(os.path.realpath(path)) for path in (segments_path, clusters_path))
        if second.is_relative_to(first):
            raise InputError(f"{segments_path} and {clusters_path} cannot both be written: choose distinct paths")


def write_segments(
    segments: Segmentation,
    path: str | Path | None = None,
    *,
    clusters: str | Path | None = None,
    overwrite: bool = False,
) -> None:
    """Write the segments, their clusters, or both. Neither file appears until both are complete.

    Args:
        segments: The result of `policy.segment`.
        path: A .csv, .geojson or .parquet file for the segments.
        clusters: A .csv or .geojson file for the clusters.
        overwrite: Whether to replace an existing file. The input logs and a run's files are never replaced.

    Raises:
        InputError: If no path is given, a suffix is unknown, or a file may not or cannot be written.
    """
    if not isinstance(segments, Segmentation) or not (path or clusters):
        raise InputError("write_segments takes what policy.segment returns, with a path, clusters=PATH, or both")
    segments_path = expand_user_path(path) if path else None
    clusters_path = expand_user_path(clusters) if clusters else None
    logs_path = segments.logs.source
    check_outputs(segments_path, clusters_path, overwrite, logs_path)
    with ExitStack() as stack:
        if clusters_path:
            temporary_path = stack.enter_context(open_new_file(clusters_path, overwrite, logs_path))
            _select_writer(clusters_path, _CLUSTER_WRITERS)(segments.clusters, temporary_path)
        if segments_path:
            temporary_path = stack.enter_context(open_new_file(segments_path, overwrite, logs_path))
            _select_writer(segments_path, _SEGMENT_WRITERS)(segments, temporary_path)


def _select_writer[Rows](path: Path, writers: Mapping[str, Writer[Rows]]) -> Writer[Rows]:
    if path.suffix.lower() not in writers:
        raise InputError(f"cannot infer a format from the name {path}: end it with one of {', '.join(writers)}")
    return writers[path.suffix.lower()]


def describe_segmentation(segments: Segmentation, radius_km: float) -> Iterator[str]:
    """Yield the lines of a summary, which counts the segments that are over `radius_km` from their centre."""
    logs = segments.logs
    yield describe_logs(logs)
    taxi_count = len(set(segments.columns["taxi"]))
    unsegmented_count = segments.unsegmented_point_count
    point_count = logs.offsets[-1] - unsegmented_count
    counts = f"{format_count(len(segments), 'segment')} of {format_count(taxi_count, 'taxi')}"
    yield f"{counts}, from {point_count:,} points."
    if sampling := describe_sampling(*segments.count_sampling()):
        yield f"In the policy's input: {'; '.join(sampling)}."
    if off_route_count := int(np.count_nonzero(segments.cluster < 0)):
        off_route_km = segments.clusters.off_route_km
        total_km = off_route_km + sum(row.km for row in segments.clusters)
        share = off_route_km / (total_km or 1)
        yield (
            f"Off every route, with cluster -1: {format_count(off_route_count, 'segment')}, "
            f"and {share:.0%} of the kilometres."
        )
    if distant_count := int(np.count_nonzero(segments.distance_km > radius_km)):
        yield (
            f"Over {radius_km:.0f} km from every centre, where clusters mean little: "
            f"{format_count(distant_count, 'segment')}."
        )
    if unsegmented_count:
        yield f"Left out, as outside the dates that the centres cover: {format_count(unsegmented_count, 'point')}."


def _write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv_rows(file, header, rows)


def _replace_nan(value: float | None) -> float | None:
    """Replace NaN with None, which is written as an empty cell."""
    return None if value is None or math.isnan(value) else value


def _write_segment_csv(segments: Segmentation, path: Path) -> None:
    def format_row(row: Segment) -> Iterable[object]:
        return (
            row.taxi,
            row.trajectory,
            row.segment,
            row.start_time.isoformat(),
            row.end_time.isoformat(),
            row.points,
            row.cluster,
            _replace_nan(row.distance_km),
            row.start_lat,
            row.start_lon,
            row.end_lat,
            row.end_lon,
            row.trip_id,
            row.length_km,
            row.speed_kmh,
        )

    _write_csv(path, Segment._fields, map(format_row, segments))


def _write_cluster_csv(clusters: Clusters, path: Path) -> None:
    """Write each centre line in a column named wkt, which GDAL (and so QGIS and GeoPandas) reads as the geometry."""

    def format_row(row: Cluster, line: np.ndarray) -> Iterable[object]:
        return *map(_replace_nan, row), _encode_wkt(line)

    _write_csv(path, (*Cluster._fields, "wkt"), map(format_row, clusters, clusters.paths(), strict=True))


def _write_geojson(lines: LineCollection, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(lines.iter_geojson())


def _encode_wkt(line: np.ndarray) -> str:
    """Encode coordinates [n, 2] as a LineString or a Point in well-known text."""
    positions = [f"{lon} {lat}" for lon, lat in line]
    return f"POINT ({positions[0]})" if is_stationary(line) else f"LINESTRING ({', '.join(positions)})"


def _encode_wkb(line: np.ndarray) -> bytes:
    """Encode coordinates [n, 2] as a LineString or a Point in well-known binary."""
    if is_stationary(line):
        return _WKB_POINT_RECORD.pack(_WKB_LITTLE_ENDIAN, _WKB_POINT, *line[0])
    return _WKB_HEADER.pack(_WKB_LITTLE_ENDIAN, _WKB_LINE_STRING, len(line)) + line.astype("<f8", copy=False).tobytes()


def _write_parquet(segments: Segmentation, path: Path) -> None:
    import duckdb

    from qrl_fed.data.formats.database import connect_database, quote_sql_string

    columns = segments.to_columns()
    columns["geometry"] = np.fromiter(map(_encode_wkb, segments.paths()), object, len(segments))
    time_type = "TIMESTAMPTZ" if segments.has_utc_offsets else "TIMESTAMP"
    with connect_database(path.parent) as database:
        database.run("SET preserve_insertion_order = true")
        database.connection.register("segments", columns)
        query = (
            f"SELECT * REPLACE (start_time::{time_type} AS start_time, end_time::{time_type} AS end_time, "
            "trip_id::VARCHAR AS trip_id, ST_SetCRS(ST_GeomFromWKB(geometry), 'OGC:CRS84') AS geometry) FROM segments"
        )
        try:
            database.run(f"COPY ({query}) TO {quote_sql_string(str(path.resolve()))} (FORMAT parquet)")
        except duckdb.IOException as error:
            raise OSError(0, str(error).splitlines()[0]) from None


_CLUSTER_WRITERS: dict[str, Writer[Clusters]] = {".csv": _write_cluster_csv, ".geojson": _write_geojson}
_SEGMENT_WRITERS: dict[str, Writer[Segmentation]] = {
    ".csv": _write_segment_csv,
    ".geojson": _write_geojson,
    ".parquet": _write_parquet,
}
