"""Read raw points from CSV, Parquet and DataFrames through DuckDB. table_sql.py builds the queries."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np

from qrl_fed.common.csv_writer import strip_formula_guard
from qrl_fed.common.errors import InputError
from qrl_fed.config.reading import AS_WRITTEN, ReadSettings
from qrl_fed.data.formats.column_selection import find_path_candidates, select_columns, select_trip_column
from qrl_fed.data.formats.columns import UnsupportedLogError, normalise_column_name, require_columns
from qrl_fed.data.formats.coordinates import describe_coordinate_unit
from qrl_fed.data.formats.database import Database
from qrl_fed.data.formats.flags import find_configured_pattern, find_invalid_pattern
from qrl_fed.data.formats.layout import Layout
from qrl_fed.data.formats.paths import PathCells, extract_path_keys
from qrl_fed.data.formats.table_sql import (
    DATAFRAME_VIEW,
    UNCLOSED_QUOTE_MESSAGE,
    build_cells_sql,
    build_flag_sql,
    build_parquet_sql,
    build_points_sql,
    build_scan_sql,
)
from qrl_fed.data.formats.times import build_time_sql, describe_unreadable_time, reject_fit_times
from qrl_fed.data.formats.unpack import SourceFile
from qrl_fed.data.logs import NO_TIME, NO_TRIP, Points, find_run_offsets

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MAX_ROWS = 200_000_000
MAX_TAXIS = 1_000_000
BATCH_BYTES = 64 * 10**6  # of files that DuckDB loads at a time, which bounds its memory
PAGE_ROWS = 2_000_000  # fetched into NumPy at a time, which bounds the memory for sorting them
TRIAL_ROWS = 50_000  # the size of the sample on which columns are selected
_TYPICAL_POLYLINE_POINTS = 20  # a table of polylines needs this many times fewer rows in the sample
_ID_HASH_SQL = "if(id = '', 0, hash(id))"

Chunk = tuple[str, Points]  # a taxi id, and some of that taxi's points


class TableReader:
    """Reads tables in sequence, and enforces the limits on their total rows and taxis."""

    def __init__(self, database: Database, settings: ReadSettings, label: str) -> None:
        self.database = database
        self.settings = settings
        self.label = label
        self.row_count = 0
        self.empty_trip_count = 0
        self.id_hashes: set[int] = set()
        self.trip_ids: dict[int, str] = {}  # by trip key
        self.path_cells: PathCells = {}
        self.unreadable_cell: str | None = None  # the first cell that could not be parsed

    def read_parquet_layout(self, file: SourceFile) -> Layout:
        """Return the layout of a Parquet file, from its schema."""
        try:
            schema = self.database.run(f"DESCRIBE FROM {build_parquet_sql([file])}")
        except duckdb.Error as error:
            raise UnsupportedLogError(f"{file.name}: {_describe_error(error)}") from None
        names, types, *_ = zip(*schema, strict=True)
        partition_keys = tuple(extract_path_keys(file))
        require_columns(names + partition_keys, self.settings, file.name)
        return Layout("Parquet", names, parquet_types=types, partition_keys=partition_keys)

    def register_dataframe(self, dataframe: DataFrame) -> Layout:
        """Register the candidate columns of `dataframe` with DuckDB, and return the layout for `read_points`."""
        index_names = [name for name in dataframe.index.names if name is not None and name not in dataframe.columns]
        dataframe = dataframe.reset_index(index_names).reset_index(drop=True)
        layout = Layout("DataFrame", tuple(map(str, dataframe.columns)))
        require_columns(layout.column_names, self.settings, self.label)
        candidates = layout.find_candidates(self.settings)
        # A column that is a candidate for several roles gets the first of them.
        roles = {index: role for role, ranks in reversed(candidates.items()) for index in ranks}
        columns = {
            f"c{index}": _convert_series(dataframe.iloc[:, index], role)
            for index, role in roles.items()
            if index < len(layout.column_names)
        }
        self.database.connection.register(DATAFRAME_VIEW, dataframe.iloc[:, :0].assign(**columns, file_index=0))
        return layout

    def read_points(self, layout: Layout, files: Sequence[SourceFile]) -> tuple[Layout, list[Chunk]]:
        """Read files that share `layout`.

        Returns:
            The layout with the selected columns, and the points in chunks. A taxi may have several chunks.

        Raises:
            UnsupportedLogError: If the files cannot be read as GPS logs.
            InputError: If the total exceeds `MAX_ROWS` or `MAX_TAXIS`.
        """
        source_name = files[0].name
        if len(files) > 1:
            source_name += f" (or one of {len(files) - 1:,} files like it)"
        try:
            if not layout.delimiter:  # a small Parquet file can contain any number of rows, but stores their count
                scan_sql = build_scan_sql(layout, files, self.path_cells, [])
                self._check_row_limit(self._query_scalar(f"SELECT count(*) FROM {scan_sql}"), source_name)
            return self._read_batches(self._select_columns(layout, files), files, source_name)
        except (duckdb.Error, UnsupportedLogError) as error:
            raise UnsupportedLogError(f"{source_name}: {_describe_error(error)}") from None

    def _select_columns(self, layout: Layout, files: Sequence[SourceFile]) -> Layout:
        """Select among the candidate columns, using the first rows of a few pairs of adjacent files."""
        layout = layout._replace(coordinate_unit=self.settings.coordinate_unit)
        candidates = layout.find_candidates(self.settings)
        if self.settings.id_column is None and layout.columns.id is None:
            candidates["id"] |= find_path_candidates(layout, self.path_cells.values())
        path_date_index = len(layout.header) - 1
        column_indices = {path_date_index}.union(*candidates.values())
        stride = 2 + len(files) // 8
        sample_files = [file for index, file in enumerate(files) if index % stride < 2]
        rows_per_file = TRIAL_ROWS // len(sample_files)
        if candidates["polyline"]:
            rows_per_file //= _TYPICAL_POLYLINE_POINTS
        sample_sql = " UNION ALL ".join(
            f"(FROM {build_scan_sql(layout, [file], self.path_cells, column_indices)} LIMIT {rows_per_file})"
            for file in sample_files
        )
        self.database.run(f"CREATE OR REPLACE TABLE sample_rows AS {sample_sql}")

        def read_sample(trial: Layout) -> tuple[np.ndarray, Points]:
            cells_sql = build_cells_sql(trial, "sample_rows")
            time_sql, _ = build_time_sql(
                self.database, cells_sql, self.settings.date_format, is_utc=trial.is_utc, reject_ambiguous=False
            )
            self.database.run(f"CREATE OR REPLACE TABLE raw_points AS {build_points_sql(trial, time_sql)}")
            return self._fetch_page(0)

        layout = select_columns(layout, candidates, read_sample, self.settings.max_speed_kmh)
        trip_ranks = candidates["trip"]
        if trip_ranks and (self.settings.trip_column or self.settings.column_rules == "legacy"):
            trip_index = min(trip_ranks, key=trip_ranks.__getitem__)
            layout = layout._replace(columns=layout.columns._replace(trip=trip_index))
        else:
            layout = select_trip_column(layout, trip_ranks, read_sample)
        layout = layout._replace(flags=self._select_flags(layout, candidates["valid"]))
        is_format_1 = self.settings.timezone == AS_WRITTEN and self.settings.column_rules == "legacy"
        return layout if is_format_1 else layout.infer_utc()

    def _select_flags(self, layout: Layout, column_indices: Iterable[int]) -> tuple[tuple[int, str], ...]:
        """Return `Layout.flags`, for those of these columns whose cells in `sample_rows` are flags."""
        names = [normalise_column_name(name) for name in layout.header]
        flags = []
        for index in column_indices:
            cells = [cell for (cell,) in self.database.run(f"SELECT DISTINCT {build_flag_sql(index)} FROM sample_rows")]
            if self.settings.valid_column:
                pattern = find_configured_pattern(names[index], cells)
                if pattern is None:
                    raise UnsupportedLogError(
                        f"valid_column = {layout.header[index]!r} has no effect, since its cells are not flags such as "
                        f"true and false or 1 and 0, but {str(sorted(cells))[:100]}: set another column, or none"
                    )
                flags.append((index, pattern))
            elif pattern := find_invalid_pattern(names[index], cells, names):
                flags.append((index, pattern))
        return tuple(flags)

    def _read_batches(
        self, layout: Layout, files: Sequence[SourceFile], source_name: str
    ) -> tuple[Layout, list[Chunk]]:
        """Read all rows with the columns of `layout`, in batches of about `BATCH_BYTES`."""
        self._create_cells_view(layout, files)
        time_sql, uses_date_column = build_time_sql(
            self.database, "FROM cells", self.settings.date_format, is_utc=layout.is_utc, reject_ambiguous=True
        )
        if layout.coordinate_unit == "semicircles" and self.settings.date_format is None:
            reject_fit_times(self.database)
        if not uses_date_column:
            layout = layout._replace(columns=layout.columns._replace(date=None))
        chunks: list[Chunk] = []
        point_count = 0
        error_counts: Counter[str] = Counter()
        unreadable_cell = None
        batch_indices = np.cumsum([file.size for file in files]) // BATCH_BYTES
        for batch_start, batch_end in pairwise(find_run_offsets(batch_indices)):
            self._create_cells_view(layout, files[batch_start:batch_end])
            self.database.run(f"CREATE OR REPLACE TABLE raw_points AS {build_points_sql(layout, time_sql)}")
            batch_row_count = self._query_scalar("SELECT count(*) FROM raw_points")
            self._check_row_limit(batch_row_count, source_name)
            self.row_count += batch_row_count
            self.empty_trip_count += self._query_scalar("SELECT count(*) FROM raw_points WHERE is_empty_trip")
            taxi_ids = self._fetch_taxi_ids(layout, source_name)
            if layout.columns.trip is not None:
                self._fetch_trip_ids()
            for page_start in range(0, batch_row_count, PAGE_ROWS):
                id_hashes, points = self._fetch_page(page_start)
                point_count += len(id_hashes)
                error_counts.update(_count_errors(points))
                for start, end in pairwise(find_run_offsets(id_hashes)):
                    chunks.append((taxi_ids[int(id_hashes[start])], points.select_rows(slice(start, end))))
            if unreadable_cell is None and (error_counts["time"] or error_counts["position"]):
                points_sql = build_points_sql(layout, time_sql, include_errors=True)
                query = f"SELECT coalesce(unreadable_cell, '') FROM ({points_sql}) WHERE is_unreadable LIMIT 1"
                unreadable_cell = next((cell[:60] for (cell,) in self.database.run(query)), None)
        self._create_cells_view(layout, files)
        # Cleaning drops and counts invalid rows. If most rows have one kind of error, the layout is wrong.
        for error_kind, error_count in error_counts.items():
            if 2 * error_count > point_count:
                description = self._describe_row_error(error_kind, layout, time_sql, unreadable_cell)
                raise UnsupportedLogError(f"{description} (using {layout.describe_columns()})")
        self.database.run("DROP TABLE raw_points")
        self.unreadable_cell = self.unreadable_cell or unreadable_cell
        return layout, chunks

    def _create_cells_view(self, layout: Layout, files: Sequence[SourceFile]) -> None:
        scan_sql = build_scan_sql(layout, files, self.path_cells, [*layout.columns, *dict(layout.flags)])
        self.database.run(f"CREATE OR REPLACE VIEW cells AS {build_cells_sql(layout, scan_sql)}")

    def _query_scalar(self, query: str) -> Any:
        return self.database.run(query)[0][0]

    def _check_row_limit(self, new_row_count: int, source_name: str) -> None:
        if self.row_count + new_row_count > MAX_ROWS:
            raise InputError(f"{source_name} exceeds the limit of {MAX_ROWS:,} points: use a subset of the data")

    def _fetch_taxi_ids(self, layout: Layout, source_name: str) -> dict[int, str]:
        """Return the normalised ids in the table `raw_points`, by hash."""
        distinct_sql = f"SELECT DISTINCT id FROM raw_points LIMIT {MAX_TAXIS + 1}"
        # NFC normalisation is needed because macOS stores file names with decomposed accents.
        rows = self.database.run(f"SELECT {_ID_HASH_SQL}, nfc_normalize(id) FROM ({distinct_sql})")
        # The guard is stripped in every format. Otherwise an id such as '=1 would change in a CSV round trip.
        taxi_ids = {id_hash: strip_formula_guard(taxi_id) for id_hash, taxi_id in rows}
        self.id_hashes.update(taxi_ids)
        advice = f"set id_column to the taxi's column (using {layout.describe_columns()})"
        if len(self.id_hashes) > MAX_TAXIS:
            raise InputError(f"{source_name} exceeds the limit of {MAX_TAXIS:,} taxis: {advice}")
        if 2 * len(self.id_hashes) > self.row_count > 1000:
            raise UnsupportedLogError(f"there is a new id on nearly every row: {advice}")
        return taxi_ids

    def _fetch_trip_ids(self) -> None:
        """Add the trips in the table `raw_points` to `trip_ids`."""
        query = f"""SELECT trip, nfc_normalize(min(trip_id)) FROM raw_points
            WHERE trip_id != '' AND trip != {NO_TRIP} GROUP BY trip"""
        self.trip_ids.update(self.database.run(query))

    def _fetch_page(self, first_row: int) -> tuple[np.ndarray, Points]:
        """Return the id hashes and the points of up to `PAGE_ROWS` rows of `raw_points`, in long runs of one id."""
        query = f"""
            SELECT {_ID_HASH_SQL}, coalesce(time, {NO_TIME}), utc_offset,
                coalesce(lon, 'nan'), coalesce(lat, 'nan'), trip
            FROM raw_points WHERE rowid >= {first_row} AND rowid < {first_row + PAGE_ROWS} AND NOT is_empty_trip"""
        id_hashes, *columns = self.database.run(query, "fetchnumpy").values()
        is_grouped = len(find_run_offsets(id_hashes)) < len(id_hashes) // 100
        order = slice(None) if is_grouped else np.argsort(id_hashes, kind="stable")
        return np.asarray(id_hashes)[order], Points(*map(np.asarray, columns)).select_rows(order)

    def _describe_row_error(self, error_kind: str, layout: Layout, time_sql: str, cell: str | None) -> str:
        """Describe a kind of error from `_count_errors`, and how to fix it."""
        if error_kind == "time":
            rows = self.database.run(f"SELECT time_text FROM ({time_sql}) WHERE time IS NULL LIMIT 9")
            return describe_unreadable_time(rows[len(rows) // 2][0], self.settings.date_format)
        if error_kind == "position" and re.fullmatch(r"\d{4,5}\.\d+ ?[NSEW]", cell or ""):
            return (
                f"positions such as {cell!r} are degrees and minutes (ddmm.mmmm) with a hemisphere: move the letters "
                "to columns named lat_dir and lon_dir, and then set coordinate_unit=ddmm"
            )
        if error_kind == "position":
            return f"most positions are empty or not numbers, such as {cell!r}: write decimal degrees, such as 41.1496"
        if error_kind == "swapped":
            return "latitude and longitude look swapped (latitudes exceed 90°): set lat_column and lon_column"
        query = f"""SELECT lat, lon FROM ({build_points_sql(layout, time_sql)})
            WHERE isfinite(lat + lon) AND (abs(lat) > 90 OR abs(lon) > 180) LIMIT {TRIAL_ROWS}"""
        lat, lon = np.array(self.database.run(query)).T
        return describe_coordinate_unit(lat, lon, layout.find_unit(layout.columns.lat))


def _convert_series(column: Series, role: str) -> Series:
    """Convert a pandas column to a type that DuckDB reads without changing its values."""
    if role in ("id", "trip") and column.dtype.kind == "f":  # pandas stores integer ids as floats if one is missing
        return column.convert_dtypes()
    # As text, a time keeps its UTC offset and a geometry becomes WKT.
    dtype_name = str(column.dtype)
    is_object_time = role == "time" and dtype_name == "object"
    if is_object_time or re.match(r"(datetime64|timestamp)\[\w+, |period|geometry", dtype_name):
        return column.astype(object).map(str, na_action="ignore")
    return column


def _count_errors(points: Points) -> dict[str, int]:
    """Count the points with each kind of error, except those whose row is already marked to be dropped."""
    abs_lon = np.abs(points.lon)
    abs_lat = np.abs(points.lat)
    is_unmarked = points.time >= NO_TIME
    is_swapped = (abs_lat > 90) & (abs_lat <= 180) & (abs_lon <= 90)
    masks = {
        "time": points.time == NO_TIME,
        "position": ~np.isfinite(abs_lon + abs_lat),
        "swapped": is_swapped,
        "projected": ((abs_lat > 90) | (abs_lon > 180)) & ~is_swapped & np.isfinite(abs_lon + abs_lat),
    }
    return {error_kind: int(np.count_nonzero(mask & is_unmarked)) for error_kind, mask in masks.items()}


def _describe_error(error: Exception) -> str:
    """Format an UnsupportedLogError or a DuckDB error as one line."""
    message = str(error)
    if UNCLOSED_QUOTE_MESSAGE in message:
        return f'{UNCLOSED_QUOTE_MESSAGE}, which merges rows: remove the stray "'
    if isinstance(error, UnsupportedLogError):
        return message
    return f"cannot read it: {' '.join(message.split())[:200]}"
