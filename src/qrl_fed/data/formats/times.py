"""Build SQL that parses times: ISO 8601, Unix times in any unit, and common regional date formats."""

import re

import duckdb

from qrl_fed.common.errors import InputError
from qrl_fed.config.reading import FIT_DATE_FORMAT, SERIAL_DATE_FORMAT
from qrl_fed.data.formats.columns import UnsupportedLogError
from qrl_fed.data.formats.database import Database, quote_sql_string
from qrl_fed.data.logs import NO_OFFSET

SAMPLE_ROWS = 10_000  # from which the style of the times is detected

# Matches 2024-03-15 08:30:00. Most files use this form, and their rows then skip every regular expression.
_SIMPLE_ISO_SQL = "time_text LIKE '____-__-_____:__:__'"
_ISO_PATTERN = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d(:?\d\d)?)?"
_OFFSET_PATTERN = r"(?i)(:\d\d(?:[.,]\d+)?(?: ?[ap]m)?|T\d{6}) ?(?:Z|(?:UTC|GMT)?[-+]\d\d?(?::?\d\d)?|UTC|GMT)$"
_OFFSET_AND_NAME_PATTERN = r"( [-+]\d{4}) ([A-Z]{2,5}|[-+]\d+)$"  # Go writes both, as in 08:30:00 +0000 UTC
_SERIAL_DATE_PATTERN = r"[2-7]\d{4}([.,]\d+| \d\d?:.*)"  # days since 1899-12-30, with a fraction or a time of day
_DAY_FRACTION_PATTERN = r"^0[.,]\d{4,}$"  # a spreadsheet's time of day
_FIT_EPOCH_SECONDS = 631_065_600  # 1989-12-31 as a Unix time
_MAX_FIT_SECONDS = 1.5e9  # 2037 as a FIT timestamp, and 2017 as a Unix time
_DATE_DIRECTIVE_PATTERN = r"%-?[yYGcxdmjbB]"  # in a strptime format
_AMBIGUOUS_DATE_PATTERN = r"^\d\d?[-/. ]+\d\d?[-/. ]+\d+[T, ]"  # such as 01/02/03 or 01/02/2003
_TIME_FORMATS_24H = ["%H:%M:%S", "%H:%M", "%H:%M:%S.%n", "%H%M%S", "%H%M%S.%n"]
_TIME_FORMATS_12H = ["%I:%M:%S %p", "%I:%M %p", "%I:%M:%S.%n %p", "%I:%M:%S%p", "%I:%M%p"]
_UNAMBIGUOUS_DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d", "%d-%b-%y", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y"]
_COMPACT_FORMATS = ["%Y%m%d%H%M%S", "%Y%m%dT%H%M%S"]
# The formats for an ambiguous date: day first, month first, and year first.
_DATE_ORDERS = [["%d-%m-%y", "%d-%m-%Y"], ["%m-%d-%y", "%m-%d-%Y"], ["%y-%m-%d"]]
# `time_text` without its offset. An abbreviation such as CST can mean several offsets, so it is removed and ignored.
_LOCAL_TEXT_SQL = rf"regexp_replace(regexp_replace(time_text, '{_OFFSET_PATTERN}', '\1'), ' [A-Z]{{1,4}}[A-Z]T$', '')"


def build_time_sql(
    database: Database, cells_sql: str, date_format: str | None, *, is_utc: bool, reject_ambiguous: bool
) -> tuple[str, bool]:
    """Extend a query with the columns `time`, in µs or NULL if it cannot be parsed, and `utc_offset`.

    Args:
        database: The database in which the times are inspected.
        cells_sql: A query with the text columns `time_text` and `date_text`.
        date_format: The user's strptime format, `SERIAL_DATE_FORMAT`, `FIT_DATE_FORMAT`, or None to detect it.
        is_utc: Whether times without an offset are UTC rather than local.
        reject_ambiguous: Whether to raise an error if the dates fit several orders of day and month.

    Returns:
        The extended query, and whether it uses `date_text`.

    Raises:
        InputError: If `date_format` is invalid.
        UnsupportedLogError: If `reject_ambiguous` is set and the dates are ambiguous.
    """
    _create_time_sample(database, cells_sql)
    if _find_example(database, _OFFSET_AND_NAME_PATTERN):
        text_sql = rf"regexp_replace(time_text, '{_OFFSET_AND_NAME_PATTERN}', '\1')"
        cells_sql = f"SELECT * REPLACE ({text_sql} AS time_text) FROM ({cells_sql})"
    if date_format == FIT_DATE_FORMAT:
        unix_time_sql = f"(try_cast(time_text AS DOUBLE) + {_FIT_EPOCH_SECONDS})::VARCHAR"
        cells_sql = f"SELECT * REPLACE (coalesce({unix_time_sql}, time_text) AS time_text) FROM ({cells_sql})"
        return _build_epoch_sql(cells_sql, "NULL::TIMESTAMP", 0, has_extra_days=False, allow_unix_time=True), False
    is_serial = date_format == SERIAL_DATE_FORMAT
    is_time_only_format = (
        date_format is not None and not is_serial and not re.search(_DATE_DIRECTIVE_PATTERN, date_format)
    )
    join_all_rows = is_time_only_format or bool(is_serial and _find_example(database, _DAY_FRACTION_PATTERN))
    uses_date_column = join_all_rows or _has_times_of_day(database, cells_sql)
    if uses_date_column:
        cells_sql = _build_date_join_sql(cells_sql, join_all_rows)
        _create_time_sample(database, cells_sql)
    if is_serial:
        timestamp_sql = _build_serial_date_sql()
    elif date_format is not None:
        timestamp_sql = _build_custom_format_sql(database, date_format, is_time_only_format)
    else:
        timestamp_sql = _build_timestamp_sql(_detect_date_order(database, cells_sql, reject_ambiguous))
    time_sql = _build_epoch_sql(
        cells_sql,
        timestamp_sql,
        default_offset=0 if is_utc else NO_OFFSET,
        has_extra_days=uses_date_column,
        allow_unix_time=date_format is None,
    )
    return time_sql, uses_date_column


def reject_fit_times(database: Database) -> None:
    """Raise UnsupportedLogError if the times that `build_time_sql` last sampled may be FIT timestamps.

    Call it for positions in semicircles. As Unix times, such timestamps would be 20 years early.
    """
    query = f"FROM time_sample WHERE try_cast(time_text AS DOUBLE) BETWEEN 3.2e8 AND {_MAX_FIT_SECONDS} LIMIT 1"
    if rows := database.run(query):
        raise UnsupportedLogError(
            f"the time {rows[0][0][:60]!r} looks like a FIT timestamp, in seconds since 1989-12-31: "
            f"set date_format={FIT_DATE_FORMAT}; or, if it is a Unix time, write times like 2024-03-01 08:30:00"
        )


def describe_unreadable_time(text: str | None, date_format: str | None) -> str:
    """Describe why `text` could not be parsed as a time, and how to fix it."""
    if not text:
        return "the time column is empty: set time_column to the correct column"
    if date_format is not None:
        return f"the time {text[:60]!r} does not match date_format {date_format!r}"
    if re.fullmatch(r"\d{12}", text):
        return f"the order of the digits in the time {text!r} is ambiguous: set date_format, such as '%y%m%d%H%M%S'"
    if match := re.fullmatch(r"\d{6} \d{6}(\.\d+)?", text):
        nmea_format = "%d%m%y %H%M%S.%n" if match[1] else "%d%m%y %H%M%S"
        return f"the order of the digits in {text!r} is ambiguous: set date_format, such as NMEA's {nmea_format!r}"
    if re.fullmatch(f"{_SERIAL_DATE_PATTERN}|{_DAY_FRACTION_PATTERN}", text):
        return f"the time {text[:60]!r} looks like a spreadsheet's serial date: set date_format={SERIAL_DATE_FORMAT}"
    if re.fullmatch(r"\d+([.,]\d+)?", text):  # such as elapsed seconds
        return f"the number {text[:60]!r} is not a Unix time: write times like 2024-03-01 08:30:00"
    if re.fullmatch(r"\d+[-/.]\w+[-/.]\d+", text):
        return f"the date {text!r} has no time of day: set time_column to the column of times"
    return f"cannot read the time {text[:60]!r}: set date_format, such as '%d/%m/%Y %H:%M:%S'"


def _create_time_sample(database: Database, cells_sql: str) -> None:
    """Store the first times in the table `time_sample`, since each query on thousands of files is slow to start."""
    database.run(f"CREATE OR REPLACE TABLE time_sample AS SELECT time_text FROM ({cells_sql}) LIMIT {SAMPLE_ROWS}")


def _find_example(database: Database, pattern: str) -> str | None:
    """Return a time in `time_sample` that contains `pattern`, if there is one."""
    rows = database.run(f"FROM time_sample WHERE regexp_matches(time_text, '{pattern}') LIMIT 1")
    return rows[0][0][:60] if rows else None


def _has_times_of_day(database: Database, cells_sql: str) -> bool:
    """Return whether the times have no date, like 9:52:00, 95200 or 095200.00.

    Elapsed seconds are recognised by digit pairs from 60 to 99. Numbers of up to four digits are ambiguous, and do not
    count as times of day.
    """
    fractions_sql = r"""avg(regexp_matches(time_text, '^\d\d?:')::INT),
        avg(regexp_full_match(time_text, '\d{1,6}|\d{6}\.\d+')::INT)"""
    colon_fraction, digits_fraction = database.run(f"SELECT {fractions_sql} FROM time_sample")[0]
    if (colon_fraction or 0) > 0.1:
        return True
    if (digits_fraction or 0) <= 0.5:
        return False
    is_hhmmss_sql = r"""avg(regexp_matches(lpad(split_part(time_text, '.', 1), 6, '0'), '[0-5]\d[0-5]\d$')::INT) > 0.99
        AND max(length(time_text)) > 4"""
    return bool(database.run(f"SELECT {is_hhmmss_sql} FROM ({cells_sql})")[0][0])


def _build_date_join_sql(cells_sql: str, join_all_rows: bool) -> str:
    """Prefix each time of day with its `date_text`. An hour of 24 or more, as timetables have, sets `extra_days`."""
    return rf"""
        SELECT * EXCLUDE (padded, hour) REPLACE (
            CASE WHEN {join_all_rows} OR hour IS NOT NULL THEN regexp_replace(date_text, '[ T]00:00(:00)?$', '') || ' '
                || if(hour BETWEEN 24 AND 47, lpad((hour - 24)::VARCHAR, 2, '0') || padded[3:], padded)
            ELSE time_text END AS time_text), coalesce(hour // 24, 0) AS extra_days
        FROM (SELECT *, try_cast(regexp_extract(padded, '^(\d\d?)(:|\d{{4}}(\.\d+)?$)', 1) AS INT) AS hour
              FROM (SELECT *, if({not join_all_rows} AND regexp_full_match(time_text, '\d{{1,5}}'),
                                 lpad(time_text, 6, '0'), time_text) AS padded
                    FROM ({cells_sql})))"""


def _build_epoch_sql(
    cells_sql: str, timestamp_sql: str, default_offset: int, has_extra_days: bool, allow_unix_time: bool
) -> str:
    """Add `time` and `utc_offset`, from a Unix time or else from the local `timestamp_sql` and any written offset."""
    # A Unix time's unit is the one that puts it between 1980, when GPS time began, and 2100.
    unit_cases_sql = " ".join(
        f"WHEN number BETWEEN 3.2e8 * {unit} AND 4.1e9 * {unit} THEN round(number * (1e6 / {unit}))::BIGINT"
        for unit in ("1e0", "1e3", "1e6", "1e9")
    )
    number_sql = "NULL::DOUBLE"
    if allow_unix_time:
        number_sql = "CASE WHEN NOT is_simple_iso THEN try_cast(replace(time_text, ',', '.') AS DOUBLE) END"
    extra_days_sql = " + to_days(extra_days)" if has_extra_days else ""
    offset_sql = r"regexp_extract(right(time_text, 6), '[-+]\d\d?(:?\d\d)?$')"
    return f"""
        WITH numbers AS (SELECT *, {number_sql} AS number
            FROM (SELECT *, {_SIMPLE_ISO_SQL} AS is_simple_iso FROM ({cells_sql}))),
        unix_times AS (SELECT *, CASE {unit_cases_sql} END AS unix_time FROM numbers),
        wall_clocks AS (
            SELECT *, CASE WHEN unix_time IS NULL THEN {timestamp_sql} END{extra_days_sql} AS wall_clock,
                CASE WHEN NOT is_simple_iso AND unix_time IS NULL AND regexp_matches(time_text, '{_OFFSET_PATTERN}')
                     THEN replace({offset_sql}, ':', '') END AS offset_text
            FROM unix_times),
        offsets AS (
            SELECT *, CASE WHEN offset_text = '' THEN 0 WHEN length(offset_text) <= 3 THEN offset_text::INT * 60
                           ELSE offset_text::INT // 100 * 60 + offset_text::INT % 100 END AS offset_minutes
            FROM wall_clocks)
        SELECT *, coalesce(offset_minutes, if(unix_time IS NULL, {default_offset}, 0))::SMALLINT AS utc_offset,
            CASE WHEN wall_clock BETWEEN TIMESTAMP '1900-01-01' AND TIMESTAMP '2200-01-01'
                     AND abs(coalesce(offset_minutes, 0)) < 1440
                 THEN epoch_us(wall_clock) - coalesce(offset_minutes, 0)::BIGINT * 60000000 ELSE unix_time END AS time
        FROM offsets"""


def _build_timestamp_sql(extra_date_formats: list[str]) -> str:
    """Build an expression that parses `time_text` as a local timestamp. The cast to TIMESTAMP ignores any offset."""
    date_formats = extra_date_formats + _UNAMBIGUOUS_DATE_FORMATS
    dashed_sql = rf"regexp_replace({_LOCAL_TEXT_SQL}, '^(\w+)[-/. ]+(\w+)[-/., ]+(\d+)[T, ]+', '\1-\2-\3 ')"

    def build_strptime_sql(time_formats: list[str]) -> str:
        formats = [f"{date} {time}" for date in date_formats for time in time_formats] + _COMPACT_FORMATS
        return f"try_strptime(replace({dashed_sql}, ',', '.'), {formats})::TIMESTAMP"

    # A format that fails to match is slow, so each time is tried with only the 12-hour or the 24-hour formats.
    return rf"""CASE
        WHEN is_simple_iso OR regexp_full_match(time_text, '{_ISO_PATTERN}') THEN try_cast(time_text AS TIMESTAMP)
        WHEN regexp_matches(time_text, '(?i)\d ?[ap]m') THEN {build_strptime_sql(_TIME_FORMATS_12H)}
        ELSE {build_strptime_sql(_TIME_FORMATS_24H)} END"""


def _build_serial_date_sql() -> str:
    """Build an expression that parses a spreadsheet's serial date, which a time of day or a fraction may follow.

    It is rounded to seconds, unless it has the nine decimals that resolve a millisecond.
    """
    date_sql = "split_part(time_text, ' ', 1)"
    time_sql = "split_part(time_text, ' ', 2)"
    days_sql = f"""(coalesce(try_cast(replace({date_sql}, ',', '.') AS DOUBLE),
                             date_diff('day', DATE '1899-12-30', try_strptime({date_sql}, '%Y-%m-%d')))
        + coalesce(try_cast(replace({time_sql}, ',', '.') AS DOUBLE), 0))"""
    time_of_day_sql = f"coalesce(epoch(try_cast({time_sql} AS TIME)), 0)"
    seconds_sql = rf"round({days_sql} * 86400, if(regexp_matches(time_text, '[.,]\d{{9}}'), 3, 0)) + {time_of_day_sql}"
    return f"""CASE WHEN {days_sql} BETWEEN 1 AND 1e5 AND NOT regexp_matches({time_sql}, '^[1-9][0-9]*([.,]|$)')
        THEN TIMESTAMP '1899-12-30' + to_milliseconds(round(1000 * ({seconds_sql}))::BIGINT) END"""


def _build_custom_format_sql(database: Database, date_format: str, is_time_only: bool) -> str:
    """Build an expression that parses `time_text` with `date_format`. A trailing offset is parsed separately."""
    local_format = re.sub(r" ?(%z|%Z|Z)$", "", date_format)
    if is_time_only:
        local_format = f"%Y-%m-%d {local_format}"
    format_sql = quote_sql_string(local_format)
    try:
        database.run(f"SELECT try_strptime('', {format_sql})")
    except duckdb.Error:
        raise InputError(f"date_format {date_format!r} is not a strptime format, such as '%d/%m/%Y %H:%M'") from None
    if not re.search(r"%-?[yYGcx]", format_sql):  # strptime would put every point in 1900
        raise InputError(f"date_format {date_format!r} has no %Y: a date needs its year, as in '%d/%m/%Y %H:%M'")
    return f"try_strptime({_LOCAL_TEXT_SQL}, {format_sql})::TIMESTAMP"


def _infer_date_format(example: str, first_directive: str, second_directive: str) -> str:
    """Return the strptime format of `example`, whose year is its third field, to suggest in an error message."""
    example = re.sub(_OFFSET_PATTERN, r"\1", example)
    example = re.sub(r"(?i)[ap]m", "%p", example)
    year_directive = "%Y" if re.search(r"\d{4}", example.partition(":")[0]) else "%y"
    hour_directive = "%I" if "%p" in example else "%H"
    directives = iter([first_directive, second_directive, year_directive, hour_directive, "%M", "%S", "%n"])
    return re.sub(r"\d+", lambda digits: next(directives, digits[0]), example)


def _detect_date_order(database: Database, cells_sql: str, reject_ambiguous: bool) -> list[str]:
    """Return the formats in `_DATE_ORDERS` that parse the most dates, or none if the sample has no ambiguous date."""
    example = _find_example(database, _AMBIGUOUS_DATE_PATTERN)
    if example is None:
        return []
    # Each distinct date is parsed once in each order, with the time 00:00.
    date_sql = f"rtrim(regexp_extract(time_text, '{_AMBIGUOUS_DATE_PATTERN}'), 'T, ') || ' 00:00'"
    distinct_sql = f"SELECT DISTINCT false AS is_simple_iso, {date_sql} AS time_text FROM ({cells_sql})"
    select_list = [f"{_build_timestamp_sql(formats)} AS order{index}" for index, formats in enumerate(_DATE_ORDERS)]
    rows = database.run(f"SELECT {', '.join(select_list)} FROM ({distinct_sql})")
    dates_by_order = [
        [date if date and date.year >= 1900 else None for date in dates] for dates in zip(*rows, strict=True)
    ]
    failure_counts = [dates.count(None) for dates in dates_by_order]
    best_index = failure_counts.index(min(failure_counts))
    is_dotted_day_first = best_index == 0 and re.match(r"\d+\.", example)  # dates with dots are day first by convention
    is_ambiguous = any(
        failure_count == failure_counts[best_index] and dates != dates_by_order[best_index]
        for failure_count, dates in zip(failure_counts, dates_by_order, strict=True)
    )
    if reject_ambiguous and is_ambiguous and not is_dotted_day_first:
        raise UnsupportedLogError(
            f"the order of day and month is ambiguous in {example!r}: set date_format, "
            f"such as {_infer_date_format(example, '%d', '%m')!r} or {_infer_date_format(example, '%m', '%d')!r}"
        )
    return _DATE_ORDERS[best_index]
