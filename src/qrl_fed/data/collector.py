"""Dispatch each file to the reader for its format, and collect the raw points by taxi id."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from qrl_fed.common.errors import InputError
from qrl_fed.config import ReadSettings
from qrl_fed.data.formats.column_selection import format_column_name
from qrl_fed.data.formats.columns import UnsupportedLogError
from qrl_fed.data.formats.convert import convert_gpx, convert_to_utf8, convert_workbook
from qrl_fed.data.formats.database import Database
from qrl_fed.data.formats.json_tables import JsonTables, is_json
from qrl_fed.data.formats.layout import GPX_LAYOUT, Layout, detect_layout, read_head
from qrl_fed.data.formats.paths import build_path_cells
from qrl_fed.data.formats.table import TableReader
from qrl_fed.data.formats.unpack import SourceFile
from qrl_fed.data.logs import Points, sort_by_hash

if TYPE_CHECKING:
    from pandas import DataFrame

_OGR_ADVICE = "convert it with `ogr2ogr -f CSV -lco GEOMETRY=AS_XY logs.csv FILE`"
# Maps a pattern of file extensions to a description of the format, and advice on converting it.
UNSUPPORTED_FORMATS = {
    "gpkg": ("a GeoPackage", _OGR_ADVICE),
    "shp|dbf|shx|fgb": ("a shapefile or FlatGeobuf", _OGR_ADVICE),
    "km[lz]|fit|tcx|nmea?": ("a track in KML, FIT, TCX or NMEA", "convert it to GPX, for example with GPSBabel"),
    "pbf?": ("a Protocol Buffers file, such as GTFS-realtime", "convert it to JSON with the feed's bindings"),
    "xlsb?|ods|numbers": ("a workbook in a format other than .xlsx", "save it as .xlsx or CSV"),
    "db|sqlite3?|duckdb|mdb": ("a database", "export its table of points as CSV"),
    "feather|arrow|pkl|pickle|h5|hdf5|rds|mat|np[yz]": ("a serialised table", "load it and write Parquet or CSV"),
    "7z|rar|bz2|xz|zst": ("an archive in a format other than .zip, .gz or .tar", "unpack it first"),
}
# Documentation is never read, because one that lists the columns and shows a row would be detected as a log.
DOCUMENTATION_FILE_PATTERN = re.compile(r"(?i)(?:^|/)(?:readme|licen[cs]e)(?:\.\w+)?$|\.md$")
_FLOAT_ID_PATTERN = re.compile(r"(-?\d+)\.0+")  # pandas writes integer ids as floats if one is missing


def select_taxi_ids(taxi_ids: Iterable[str], settings: ReadSettings) -> set[str]:
    """Return the ids that `settings.skip_taxis` and `settings.taxis` select, in the order of a fixed hash."""
    unique_ids = list(set(taxi_ids))
    selected_indices = sort_by_hash(unique_ids, "choose")[settings.skip_taxis :][: settings.taxis]
    return {unique_ids[index] for index in selected_indices}


class PointCollector:
    """Accumulates each taxi's raw points, with counts of what was read and skipped."""

    def __init__(self, database: Database, settings: ReadSettings, label: str, temp_directory: Path) -> None:
        self.settings = settings
        self.label = label
        self.temp_directory = temp_directory
        self.reader = TableReader(database, settings, label)
        self.json_tables = JsonTables(settings, temp_directory)
        self.chunks: defaultdict[str, list[Points]] = defaultdict(list)  # by taxi id
        self.trip_flags: set[bool] = set()  # for the layouts read, whether they mark trips
        self.id_column = ""  # of the largest layout, as a setting takes it
        self.layout_counts: Counter[str] = Counter()  # the number of files, by description of their layout
        self.file_errors: dict[str, UnsupportedLogError] = {}  # why each file was skipped, by name
        self.empty_file_count = 0
        self.missing_id_count = 0  # points with an empty id

    def add_dataframe(self, dataframe: DataFrame) -> None:
        """Read the points of a pandas DataFrame."""
        layout = self.reader.register_dataframe(dataframe)
        self._read_tables({layout: [SourceFile(path="", name=self.label, size=1)]})

    def add_files(self, files: list[SourceFile]) -> None:
        """Read the points of `files`, and record in `file_errors` those that are not logs."""
        tables_by_layout: defaultdict[Layout, list[SourceFile]] = defaultdict(list)
        for file in files:
            try:
                for table, layout in self._iter_tables(file):
                    if layout is None:
                        self.empty_file_count += 1
                    else:
                        tables_by_layout[layout].append(table)
            except UnsupportedLogError as error:
                self.file_errors[file.name] = error
        self._read_tables(tables_by_layout | self.json_tables.group_by_layout())

    def filter_taxis(self) -> None:
        """Discard the taxis that the settings `taxis` and `skip_taxis` do not select."""
        selected_ids = select_taxi_ids(self.chunks, self.settings)
        if self.chunks and not selected_ids:
            raise InputError(
                f"skip_taxis={self.settings.skip_taxis} skips all {len(self.chunks):,} taxis of {self.label}"
            )
        for taxi_id in self.chunks.keys() - selected_ids:
            del self.chunks[taxi_id]

    def _iter_tables(self, file: SourceFile) -> Iterator[tuple[SourceFile, Layout | None]]:
        """Yield each table of `file` in a format that DuckDB reads, with its layout, or None if it is blank.

        A JSON file is added to `json_tables` instead, since its layout depends on the other files.
        """
        if file.error or DOCUMENTATION_FILE_PATTERN.search(file.name):
            raise UnsupportedLogError(file.error)
        extension = file.name.rpartition(".")[2].lower()
        for pattern, (description, advice) in UNSUPPORTED_FORMATS.items():
            if re.fullmatch(pattern, extension):
                raise UnsupportedLogError(f"{file.name} is {description}, which qrl-fed does not read: {advice}")
        if not file.size:
            yield file, None
        elif extension in ("parquet", "pq", "geoparquet"):
            yield file, self.reader.read_parquet_layout(file)
        elif extension == "gpx":
            yield convert_gpx(file, self.temp_directory), GPX_LAYOUT
        elif extension in ("xlsx", "xlsm"):
            for sheet in convert_workbook(file, self.temp_directory):
                try:
                    layout = detect_layout(sheet, read_head(sheet), self.settings)
                    yield sheet, None if layout is None else layout._replace(kind="Excel")
                except UnsupportedLogError as error:
                    self.file_errors[sheet.name] = error
        else:
            file = convert_to_utf8(file, self.temp_directory)
            head = read_head(file)
            if is_json(file, head):
                self.json_tables.add_file(file, head)
            else:
                yield file, detect_layout(file, head, self.settings)

    def _read_tables(self, tables_by_layout: dict[Layout, list[SourceFile]]) -> None:
        """Read each layout's tables. Those that prove not to be logs are skipped, up to half of all bytes."""
        table_kinds = {table: layout.kind for layout, tables in tables_by_layout.items() for table in tables}
        self.reader.path_cells = build_path_cells(table_kinds, self.label)
        byte_counts = {layout: sum(table.size for table in tables) for layout, tables in tables_by_layout.items()}
        skippable_bytes = sum(byte_counts.values()) / 2
        for layout in sorted(tables_by_layout, key=byte_counts.__getitem__, reverse=True):
            tables = tables_by_layout[layout]
            try:
                resolved_layout, chunks = self.reader.read_points(layout, tables)
            except UnsupportedLogError as error:
                skippable_bytes -= byte_counts[layout]
                if skippable_bytes < 0:
                    raise
                self.file_errors.update((table.name, error) for table in tables)
                continue
            for taxi_id, points in chunks:
                self.chunks[taxi_id].append(points)
            self.missing_id_count += sum(len(points.time) for points in self.chunks.pop("", []))
            columns = resolved_layout.columns
            self.id_column = self.id_column or format_column_name(resolved_layout, columns.id or 0)
            self.trip_flags.add(columns.trip is not None or columns.polyline is not None)
            self.layout_counts[f"{resolved_layout.kind} ({resolved_layout.describe_columns()})"] += len(tables)
        self._merge_float_ids()

    def _merge_float_ids(self) -> None:
        """Merge an id such as 100.0 into 100 if both occur. An id that occurs only as 100.0 is not changed."""
        for taxi_id in list(self.chunks):
            match = _FLOAT_ID_PATTERN.fullmatch(taxi_id)
            if match and match[1] in self.chunks:
                self.chunks[match[1]] += self.chunks.pop(taxi_id)
