"""The settings for reading GPS logs."""

from typing import Annotated, Literal
from zoneinfo import available_timezones

from pydantic import AfterValidator, Field, WithJsonSchema

from qrl_fed.common.errors import make_unknown_name_error
from qrl_fed.config.fields import Count, SettingsGroup

# A column's name, or its 1-based index.
Column = Annotated[
    str, Field(coerce_numbers_to_str=True), WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "integer"}]})
]
AS_WRITTEN = "as-written"  # the `timezone` under which each timestamp keeps its UTC offset
NO_COLUMN = "none"  # the `trip_column` or `valid_column` under which no column has that role
SERIAL_DATE_FORMAT = "excel"  # the `date_format` of a spreadsheet's serial dates, which count days
FIT_DATE_FORMAT = "fit"  # the `date_format` of FIT timestamps, which count seconds since 1989-12-31 in UTC
DEFAULT_MAX_GAP_MINUTES = 60.0
DEFAULT_MAX_SPEED_KMH = 200.0
LARGEST_LIMIT = 1e6  # of `max_gap_minutes` and `max_speed_kmh`
# These only control parsing. A run identifies its data by a digest, so they may change when it is resumed.
PARSING_KEYS = (
    "id_column",
    "time_column",
    "lat_column",
    "lon_column",
    "trip_column",
    "valid_column",
    "date_format",
    "coordinate_unit",
)
TIMEZONE_KEYS = ("source_timezone", "timezone")
LIMIT_KEYS = ("max_gap_minutes", "max_speed_kmh")

CoordinateUnit = Literal["degrees", "ddmm", "semicircles", "e5", "e6", "e7"]


def _validate_zone_name(name: str) -> str:
    if name not in (valid_names := available_timezones()):
        raise make_unknown_name_error("timezone", name, valid_names)
    return name


def _validate_timezone(name: str) -> str:
    return name if name == AS_WRITTEN else _validate_zone_name(name)


class ReadSettings(SettingsGroup):
    """Which taxis to read, and how to parse files whose layout cannot be detected."""

    taxis: Count | None = Field(default=None, description="number of taxis to use, selected by a hash of their ids")
    skip_taxis: int = Field(default=0, ge=0, description="number of taxis to skip first, to get a disjoint set")
    id_column: Column | None = Field(
        default=None, description="the column, or the path component, that identifies the taxi"
    )
    time_column: Column | None = Field(default=None, description="the column of timestamps")
    lat_column: Column | None = Field(default=None, description="the column of latitudes")
    lon_column: Column | None = Field(default=None, description="the column of longitudes")
    trip_column: Column | None = Field(default=None, description="the column that identifies a trip, or none")
    valid_column: Column | None = Field(default=None, description="the column that is false in invalid rows, or none")
    date_format: str | None = Field(
        default=None, description="a strptime format, such as %d/%m/%Y %H:%M; excel for serial dates; or fit"
    )
    coordinate_unit: CoordinateUnit | None = Field(
        default=None, description="the unit of positions; if unset, degrees unless a column's name ends in E5 to E7"
    )
    source_timezone: Annotated[str, AfterValidator(_validate_zone_name)] | None = Field(
        default=None, description="time zone of the times that have no offset, such as UTC; if unset, they are local"
    )
    timezone: Annotated[str, AfterValidator(_validate_timezone)] | None = Field(
        default=None,
        description="time zone to convert to, such as Europe/Rome or as-written; if unset, the positions' zone",
    )
    max_gap_minutes: float = Field(
        default=DEFAULT_MAX_GAP_MINUTES, gt=0, le=LARGEST_LIMIT, description="a longer gap ends a trajectory"
    )
    max_speed_kmh: float = Field(
        default=DEFAULT_MAX_SPEED_KMH, gt=0, le=LARGEST_LIMIT, description="a point that needs more speed is dropped"
    )
    column_rules: Literal["current", "legacy"] = Field(
        default="current", description="how columns are detected; runs stored before format 4 have `legacy`"
    )
