"""Detect a text file's format and table layout from its name and its first lines.

DuckDB's CSV sniffer is not used: it cannot assign roles to columns without a header, and is slow on thousands of files.
"""

import csv
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from qrl_fed.config import ReadSettings
from qrl_fed.data.formats.columns import (
    PATH_COLUMNS,
    ColumnCandidates,
    Columns,
    UnsupportedLogError,
    find_candidate_columns,
    find_missing_roles,
    normalise_column_name,
    require_columns,
)
from qrl_fed.data.formats.paths import extract_path_keys
from qrl_fed.data.formats.unpack import SourceFile

HEAD_CHARACTERS = 8192  # the header or the first data row must lie within this many characters
HEAD_LINES = 50  # and within this many lines
DELIMITERS = "\t;|, "  # in the order tried; a comma may be a decimal separator, and a space may be part of a time
_OTHER_DELIMITERS_PATTERN = re.compile(r"([\t;|,]).*\1.*\1")  # three of one kind
_UTC_NAME_PATTERN = re.compile(r"(\b|_|(?=UTC))(?i:utc)(?! ?[-+]\d|[a-z])")  # matches utc_time, but not UTC+8


class Layout(NamedTuple):
    """The format and the columns of a table. Files with equal layouts are read together."""

    kind: str  # the name of the format, such as CSV or T-Drive
    column_names: tuple[str, ...] = ()  # without the virtual columns that are derived from the path
    columns: Columns = Columns()  # predefined for a published format, and otherwise set by `select_columns`
    delimiter: str = ""  # empty if the table is not text
    skip_lines: int = 0  # the number of lines above the data
    is_utc: bool = False  # whether times without an offset are UTC
    is_lat_first: bool = False  # whether points are POINT(lat lon)
    parquet_types: tuple[str, ...] = ()  # separates files of different types, which DuckDB would cast to one
    partition_keys: tuple[str, ...] = ()  # from directories named key=value
    flags: tuple[tuple[int, str], ...] = ()  # the index of each flag column, and the pattern of an invalid row's cell
    coordinate_unit: str | None = None  # the setting of that name

    @property
    def header(self) -> tuple[str, ...]:
        """The names of all columns, including the virtual ones."""
        return self.column_names + self.partition_keys + PATH_COLUMNS

    def infer_utc(self) -> Layout:
        """Return this layout with `is_utc` set if the name of the time column mentions UTC."""
        time_name = self.header[self.columns.time or 0]
        return self._replace(is_utc=self.is_utc or bool(_UTC_NAME_PATTERN.search(time_name)))

    def find_unit(self, index: int | None) -> str | None:
        """Return a column's `coordinate_unit`: the setting, or else the one in a name such as Google's latitudeE7."""
        if self.coordinate_unit or index is None:
            return self.coordinate_unit
        match = re.search(r"e[567]$", normalise_column_name(self.header[index]))
        return match[0] if match else None

    def find_candidates(self, settings: ReadSettings) -> ColumnCandidates:
        """Return the candidate columns for each role, from the predefined columns or else from the names."""
        predefined: ColumnCandidates = {
            role: {} if index is None else {index: 0} for role, index in self.columns._asdict().items()
        }
        if self.kind == "T-Drive":  # other logs with four columns have the latitude first
            predefined.update(lat={2: 0, 3: 0}, lon={2: 0, 3: 0})
        names = self.column_names + self.partition_keys
        candidates = find_candidate_columns(names, settings, predefined if predefined["time"] else None)
        return candidates | {role: predefined[role] for role in ("north", "east") if predefined[role]}

    def describe_columns(self) -> str:
        """Format the column of each role, as in `id = taxi_id, time = timestamp`."""
        indices = self.columns._asdict()
        roles = [*indices.items(), *(("flag", index) for index, _ in self.flags)]
        return ", ".join(f"{role} = {self.header[index]}" for role, index in roles if index is not None)


GPX_LAYOUT = Layout("GPX", ("time", "lat", "lon", "track"), Columns(time=0, lat=1, lon=2), "\t", is_utc=True)
_HEMISPHERE_ROLES = {"N": "north", "S": "north", "E": "east", "W": "east"}
_NUMBER = r"[-+−]?\d[\d.,]*(?:[eE][-+]?\d+)?"
_TIME = r"(?:[^\t]*\d:\d\d[^\t]*|\d{9}[\d.,]*)"
# Published formats that have no header. Each key is the pattern of a row whose cells are joined by tabs.
HEADERLESS_LAYOUTS = {
    rf"[^\t,;]+\t{_TIME}\t{_NUMBER}\t{_NUMBER}": Layout("T-Drive", (), Columns(id=0, time=1)),
    r"\d+\t[\d:]{8}\t11\d\.\d+\t2\d\.\d+\t[01]\t\d+": Layout("Shenzhen", (), Columns(id=0, time=1, lon=2, lat=3)),
    rf"[^\t]+\t{_TIME}\tPOINT ?\(.*\)": Layout("Rome", (), Columns(id=0, time=1, point=2), is_lat_first=True),
    rf"{_NUMBER}\t{_NUMBER}\t[01]\t\d{{9,13}}": Layout("cabspotting", (), Columns(lat=0, lon=1, time=3)),
    rf"(?:{_NUMBER}\t){{5}}[-\d]+\t{_TIME}": Layout("GeoLife", (), Columns(lat=0, lon=1, date=5, time=6), is_utc=True),
}
# Maps a pattern in the head of a file that has no layout to a description of its format, and advice on converting it.
_UNSUPPORTED_CONTENTS = {
    r"\A\s*<[?!\w]": ("XML other than a .gpx file", "convert it to GPX, CSV or JSON"),
    r"(?m)^\$G[A-Z](RMC|GGA|GLL),": ("a log of NMEA sentences", "convert it to GPX, for example with GPSBabel"),
    r"!AIVD[MO],": ("a log of encoded AIS messages", "decode it to CSV or JSON, for example with gpsdecode"),
    r'\A[^\n{]*\s\{"': ("JSON lines with a prefix, as OwnTracks's .rec files are", "remove the text before each {"),
}


def read_head(file: SourceFile) -> str:
    """Return the first `HEAD_CHARACTERS` of a UTF-8 text file."""
    with Path(file.path).open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(HEAD_CHARACTERS)


def detect_layout(file: SourceFile, head: str, settings: ReadSettings) -> Layout | None:
    """Detect the layout of a delimited text file that starts with `head`. Return None if it is blank.

    Raises:
        UnsupportedLogError: If the file has neither a usable header nor a published format.
    """
    if not head.strip():
        return None
    partition_keys = tuple(extract_path_keys(file))
    lines = head.split("\n", HEAD_LINES)[:HEAD_LINES]
    # The row that most resembles a header, for the error message: (matched roles, negated line index, cells).
    best_header: tuple[int, int, list[str]] = (-1, 0, [])
    delimiters = [delimiter for delimiter in DELIMITERS if delimiter in head] or [","]
    for delimiter in delimiters:
        previous_rows: list[list[str]] = []
        for line_index, line in enumerate(lines):
            cells = _split_cells(line, delimiter)
            layout = _match_headerless_layout(cells, previous_rows, settings)
            # Split at the spaces within its names, a header with another delimiter could seem to have every role.
            has_other_delimiter = delimiter == " " and _OTHER_DELIMITERS_PATTERN.search(line)
            if layout is None and (not has_other_delimiter or _is_data_row(cells)):
                layout = _match_header(cells, line_index, partition_keys, settings)
            if layout is not None:
                layout = layout._replace(delimiter=delimiter, partition_keys=partition_keys)
                data_lines = lines[layout.skip_lines : -1][:9]  # the last line of `head` may be incomplete
                _check_row_width(layout, data_lines, file.name)
                if data_lines and layout.kind == "CSV":
                    layout = _add_hemisphere_columns(layout, data_lines[0])
                return layout
            previous_rows.append(_trim_empty_cells(cells))
            if delimiter != " " and len(cells) > 1:
                role_count = sum(map(bool, find_candidate_columns(cells, settings).values()))
                best_header = max(best_header, (role_count, -line_index, cells))

    for pattern, (description, advice) in _UNSUPPORTED_CONTENTS.items():
        if re.search(pattern, head):
            raise UnsupportedLogError(f"{file.name} is {description}, which qrl-fed does not read: {advice}")
    cells = best_header[2] or head.split(maxsplit=9)[:9]
    if _is_data_row(cells) and len(cells) > 2:
        raise UnsupportedLogError(
            f"{file.name} has no header, and rows like {str(cells)[:200]}: if it is a GPS log, set id_column, "
            "time_column, lat_column and lon_column to numbers from 1"
        )
    require_columns(cells, settings, file.name)
    raise UnsupportedLogError(f"{file.name} has no row with a time, a latitude and a longitude in the selected columns")


def _split_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]


def _trim_empty_cells(cells: list[str]) -> list[str]:
    """Remove the empty cells at the end of a row."""
    width = max((index + 1 for index, cell in enumerate(cells) if cell), default=0)
    return cells[:width]


def _is_data_row(cells: list[str]) -> bool:
    """Return whether a cell is a time or a long number. A header may contain short numbers."""
    return any(len(cell) > 4 and re.fullmatch(rf"{_NUMBER}|\d[-\d/. T]*\d:\d\d.*", cell) for cell in cells)


def _check_row_width(layout: Layout, data_lines: list[str], source_name: str) -> None:
    """Raise UnsupportedLogError if every row is wider than the header, because any column may then be shifted."""
    if layout.delimiter == " " and any("  " in line.rstrip() for line in data_lines):
        raise UnsupportedLogError(
            f"{source_name} has columns aligned with runs of spaces: separate them with commas or tabs"
        )
    header_width = len(layout.column_names)
    if any(line.count(layout.delimiter) < header_width for line in data_lines):  # faster than splitting the lines
        return
    row_width = min((len(_trim_empty_cells(_split_cells(line, layout.delimiter))) for line in data_lines), default=0)
    if row_width > header_width:
        raise UnsupportedLogError(
            f"{source_name}: the rows have {row_width} cells and the header {header_width}: name every column, and "
            f"quote cells that contain {layout.delimiter!r}, such as numbers with a decimal comma"
        )


def _add_hemisphere_columns(layout: Layout, data_line: str) -> Layout:
    """Detect hemisphere columns by value: N or S after one decimal number, and E or W after another."""
    indices = {}
    for index, (previous_cell, cell) in enumerate(pairwise(_split_cells(data_line, layout.delimiter)), start=1):
        if cell in _HEMISPHERE_ROLES and re.fullmatch(r"\d+[.,]\d+", previous_cell):
            indices[_HEMISPHERE_ROLES[cell]] = index
    if "north" in indices and "east" in indices:
        return layout._replace(columns=Columns(north=indices["north"], east=indices["east"]))
    return layout


def _match_header(
    cells: list[str], line_index: int, partition_keys: tuple[str, ...], settings: ReadSettings
) -> Layout | None:
    """Return the layout of a table that starts with `cells`, or None if a required column is missing."""
    if _is_data_row(cells):  # no header is needed if `settings` specifies the columns by number
        layout = Layout("CSV", _make_numbered_names(cells), skip_lines=line_index, partition_keys=partition_keys)
    else:
        layout = Layout("CSV", tuple(cells), skip_lines=line_index + 1, partition_keys=partition_keys)
    candidates = layout.find_candidates(settings)
    if find_missing_roles(candidates, settings):
        return None
    return layout._replace(kind="Porto") if candidates["polyline"] else layout


def _match_headerless_layout(cells: list[str], previous_rows: list[list[str]], settings: ReadSettings) -> Layout | None:
    """Return the published layout that the row `cells` matches, if there is one."""
    cells = _trim_empty_cells(cells)
    row = "\t".join(cells)
    layout = next((layout for pattern, layout in HEADERLESS_LAYOUTS.items() if re.fullmatch(pattern, row)), None)
    if layout is None:
        return None
    # A preceding row of similar width is either malformed data, which must be read and counted, or a header.
    skip_lines = len(previous_rows)
    min_width = max(3, len(cells) - 1)
    while skip_lines and layout.kind != "GeoLife" and len(previous_rows[skip_lines - 1]) >= min_width:
        is_header = not re.search(r"\d\d", "".join(previous_rows[skip_lines - 1]))
        if is_header:
            if layout.kind == "T-Drive":
                return None  # under unrecognised names, the four columns may have other roles
            break
        skip_lines -= 1
    layout = layout._replace(column_names=_make_numbered_names(cells), skip_lines=skip_lines)
    return None if find_missing_roles(layout.find_candidates(settings), settings) else layout


def _make_numbered_names(cells: list[str]) -> tuple[str, ...]:
    return tuple(f"column {index + 1}" for index in range(len(cells)))
