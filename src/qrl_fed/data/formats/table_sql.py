"""Build the DuckDB queries that turn tables into points.

Each query reads from the previous one: `build_scan_sql`, `build_cells_sql`, `times.build_time_sql`, `build_points_sql`.
The column at index n of `Layout.header` is named `c<n>`.
"""

import glob
from collections.abc import Iterable, Sequence

from qrl_fed.data.clean import FLAGGED, MISSING_DATA, TOO_WIDE
from qrl_fed.data.formats.coordinates import build_conversion_sql
from qrl_fed.data.formats.database import quote_sql_string
from qrl_fed.data.formats.layout import Layout
from qrl_fed.data.formats.paths import PathCells
from qrl_fed.data.formats.unpack import SourceFile
from qrl_fed.data.logs import NO_TRIP, SECOND

POLYLINE_INTERVAL = 15 * SECOND  # between the points of a Porto trip
DATAFRAME_VIEW = "frame"  # the name under which a DataFrame is registered with DuckDB
UNCLOSED_QUOTE_MESSAGE = "a quote is opened and never closed"
_NULL_CELLS = ("", "na", "n/a", "nan", "none", "null", "-")  # in lower case


def build_parquet_sql(files: Sequence[SourceFile]) -> str:
    """Build the table function call that reads Parquet `files`."""
    return f"read_parquet({_format_path_list(files)}, hive_partitioning = false)"


def build_scan_sql(
    layout: Layout, files: Sequence[SourceFile], path_cells: PathCells, column_indices: Iterable[int | None]
) -> str:
    """Build a subquery of all `files`, with the columns at `column_indices` and the flag `is_too_wide`."""
    width = len(layout.column_names)
    aliases = [f"c{index}" for index in range(width)]
    too_wide_sql = "false"
    quote_check_sql = "true"
    if layout.kind == "DataFrame":
        source_sql = DATAFRAME_VIEW
    elif layout.kind == "Parquet":
        renamed_sql = ", ".join(f"#{index + 1} AS {alias}" for index, alias in enumerate(aliases))
        source_sql = f"(SELECT {renamed_sql}, file_index FROM {build_parquet_sql(files)})"
    else:
        source_sql = f"""read_csv(
            {_format_path_list(files)}, columns = {dict.fromkeys([*aliases, "extra"], "VARCHAR")},
            delim = {quote_sql_string(layout.delimiter)}, skip = {layout.skip_lines}, header = false,
            quote = '"', escape = '"', auto_detect = false, strict_mode = false, null_padding = true, parallel = false,
            hive_partitioning = false, compression = 'none')"""
        too_wide_sql = "CASE WHEN extra IS NULL THEN false ELSE trim(extra) != '' END"
        # After an unclosed quote, a cell contains whole rows, which would be lost without being counted.
        row_pattern = quote_sql_string("%\n" + f"%{layout.delimiter}" * (width - 1) + "%\n%")
        contains_row_sql = " OR ".join(f"{alias} LIKE {row_pattern}" for alias in aliases)
        quote_check_sql = f"if({contains_row_sql}, error('{UNCLOSED_QUOTE_MESSAGE}'), true)"

    def build_column_sql(index: int) -> str:
        if index < width:
            return f"c{index}"
        literals = [quote_sql_string(path_cells[file][index - width]) for file in files]
        value_sql = literals[0] if len(set(literals)) == 1 else f"[{', '.join(literals)}][file_index::INT + 1]"
        if layout.kind == "GPX" and index < len(layout.header) - 1:  # append the track's name, except to the date
            value_sql += " || coalesce(c3, '')"
        return f"{value_sql} AS c{index}"

    select_list = [build_column_sql(index) for index in _sort_indices(column_indices)]
    select_list.append(f"{too_wide_sql} AS is_too_wide")
    return f"(SELECT {', '.join(select_list)} FROM {source_sql} WHERE {quote_check_sql})"


def build_cells_sql(layout: Layout, scan_sql: str) -> str:
    """Build a query of the non-blank rows, with `id`, `time_text`, `date_text`, `trip` and the position's columns.

    The column `sentinel_time` is `TOO_WIDE`, `MISSING_DATA` or `FLAGGED` for a row to drop, and otherwise NULL.
    If there is a trip column, `trip_id` is its text.
    """
    columns = layout.columns
    trip_sql = "0::BIGINT AS trip"
    if columns.trip is not None:  # numeric keys are not hashed, so that exported trips are read back in order
        key_sql = _build_text_sql(columns.trip)
        trip_sql = f"""{key_sql} AS trip_id,
            CASE WHEN regexp_full_match({key_sql}, '[0-9]{{1,18}}') THEN {key_sql}::BIGINT
                 WHEN coalesce(lower({key_sql}), '') IN {_NULL_CELLS} THEN {NO_TRIP}
                 ELSE (hash({key_sql}) >> 1)::BIGINT END AS trip"""
    flag_cases_sql = " ".join(
        f"WHEN regexp_full_match({build_flag_sql(index)}, {quote_sql_string(pattern)}) THEN {FLAGGED}"
        for index, pattern in layout.flags
    )
    date_sql = "''" if columns.date is None else _build_text_sql(columns.date)
    gaps_sql = "false" if columns.gaps is None else f"lower({_build_text_sql(columns.gaps)}) IN ('true', '1')"
    position_indices = [columns.lat, columns.lon, columns.point, columns.polyline, columns.north, columns.east]
    position_aliases = [f"c{index}" for index in _sort_indices(position_indices)]
    has_position_sql = " OR ".join(f"trim({alias}::VARCHAR) != ''" for alias in position_aliases)
    return f"""
        SELECT coalesce({_build_text_sql(columns.id)}, '') AS id, {_build_text_sql(columns.time)} AS time_text,
            {trip_sql}, {date_sql} AS date_text, {", ".join(position_aliases)},
            CASE WHEN is_too_wide THEN {TOO_WIDE} WHEN {gaps_sql} THEN {MISSING_DATA} {flag_cases_sql} END
                AS sentinel_time
        FROM {scan_sql} WHERE CASE WHEN time_text != '' THEN true ELSE {has_position_sql} END"""


def build_flag_sql(column_index: int) -> str:
    """Build an expression for the cells of a flag column, in lower case."""
    return f"lower(coalesce({_build_text_sql(column_index)}, ''))"


def build_points_sql(layout: Layout, time_sql: str, include_errors: bool = False) -> str:
    """Build a query with one row for each point. A trip without points gives one row, with `is_empty_trip` set.

    `include_errors` adds the flag `is_unreadable`, and the `unreadable_cell` that could not be parsed.
    """
    columns = layout.columns
    unit = layout.coordinate_unit
    trip_id_sql = "" if columns.trip is None else "trip_id,"
    if columns.polyline is not None:  # each row is a trip whatever its id, which a spreadsheet may have rounded
        if trip_id_sql:
            trip_id_sql = "if(point_number = 1, trip_id, NULL) AS trip_id,"
        lon_cell = lat_cell = f"c{columns.polyline}"
        positions_sql = f"""
            SELECT * REPLACE (time + (point_number - 1) * {POLYLINE_INTERVAL} AS time),
                {build_conversion_sql("point[1]", unit)} AS raw_lon, {build_conversion_sql("point[2]", unit)} AS lat
            FROM (SELECT *, unnest(line) AS point, generate_subscripts(line, 1) AS point_number
                  FROM (SELECT * REPLACE ((hash(time, parsed) >> 1)::BIGINT AS trip),
                            coalesce(len(parsed) = 0, false) AS is_empty_trip,
                            if(len(parsed) > 0, parsed, [NULL]) AS line
                        FROM (SELECT *, try_cast({lon_cell} AS DOUBLE[][]) AS parsed FROM ({time_sql}))))"""
    else:
        lon_cell, lat_cell = _build_position_cells_sql(layout)
        lon_sql = _build_degrees_sql(lon_cell, layout.find_unit(columns.lon), columns.east, negative_letter="W")
        lat_sql = _build_degrees_sql(lat_cell, layout.find_unit(columns.lat), columns.north, negative_letter="S")
        positions_sql = f"SELECT *, {lon_sql} AS raw_lon, {lat_sql} AS lat, false AS is_empty_trip FROM ({time_sql})"
    errors_sql = ""
    if include_errors:
        errors_sql = f""",
            NOT is_empty_trip AND sentinel_time IS NULL AND coalesce(isnan(time + raw_lon + lat), true)
                AS is_unreadable,
            CASE WHEN time IS NULL THEN time_text WHEN coalesce(isnan(lat), true) THEN {lat_cell}::VARCHAR
                 ELSE {lon_cell}::VARCHAR END AS unreadable_cell"""
    return f"""
        SELECT id, coalesce(sentinel_time, time) AS time, utc_offset, lat, trip, {trip_id_sql} is_empty_trip,
            if(raw_lon > 180 AND raw_lon <= 360, round(raw_lon - 360, 10), raw_lon) AS lon {errors_sql}
        FROM ({positions_sql})"""


def _sort_indices(column_indices: Iterable[int | None]) -> list[int]:
    """Return the distinct indices in order, without None."""
    return sorted({index for index in column_indices if index is not None})


def _format_path_list(files: Sequence[SourceFile]) -> str:
    return "[" + ", ".join(quote_sql_string(glob.escape(file.path)) for file in files) + "]"


def _build_text_sql(column_index: int | None) -> str:
    """Build an expression for a column as text, without leading and trailing spaces."""
    cell = f"c{column_index}::VARCHAR"
    return f"CASE WHEN {cell} LIKE ' %' OR {cell} LIKE '% ' THEN trim({cell}) ELSE {cell} END"


def _build_position_cells_sql(layout: Layout) -> tuple[str, str]:
    """Build expressions for the unparsed longitude and latitude, from two columns or from one WKT point."""
    columns = layout.columns
    if columns.point is None:
        return f"c{columns.lon}", f"c{columns.lat}"
    coordinates = f"split_part(rtrim(c{columns.point}::VARCHAR, ') '), '(', 2)"
    first = f"split_part({coordinates}, ' ', 1)"
    second = f"split_part({coordinates}, ' ', 2)"
    return (second, first) if layout.is_lat_first else (first, second)


def _build_degrees_sql(cell: str, unit: str | None, hemisphere_index: int | None, negative_letter: str) -> str:
    """Build an expression that parses `cell` as degrees, negated if its hemisphere starts with `negative_letter`."""
    ascii_cell = f"translate({cell}::VARCHAR, ',−', '.-')"  # replaces a decimal comma and a Unicode minus sign
    number = f"coalesce(try_cast({cell} AS DOUBLE), try_cast({ascii_cell} AS DOUBLE))"
    degrees = build_conversion_sql(number, unit)
    if hemisphere_index is None:
        return degrees
    return f"if(upper(trim(c{hemisphere_index}::VARCHAR))[1] = '{negative_letter}', -abs({degrees}), {degrees})"
