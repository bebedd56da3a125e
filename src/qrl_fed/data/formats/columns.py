"""Find the candidate columns for each role by their names. column_selection.py then selects by their values."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from qrl_fed.common.errors import InputError, make_unknown_name_error
from qrl_fed.config.reading import NO_COLUMN, ReadSettings
from qrl_fed.data.formats.flags import FLAG_NAME_PATTERN


class UnsupportedLogError(InputError):
    """A file cannot be read as a GPS log. It is skipped if its directory contains readable logs."""


class Columns(NamedTuple):
    """The zero-based index of the column that has each role. A table has `lat` and `lon`, `point`, or `polyline`."""

    id: int | None = None
    trip: int | None = None
    date: int | None = None  # used if `time` contains only the time of day
    time: int | None = None
    lat: int | None = None
    lon: int | None = None
    point: int | None = None  # POINT(lon lat)
    polyline: int | None = None  # a whole trip, as [[lon, lat], ...]
    gaps: int | None = None  # true if a polyline has missing points
    north: int | None = None  # N or S, which some loggers write instead of a sign
    east: int | None = None  # E or W


ColumnCandidates = dict[str, dict[int, float]]  # role -> column index -> rank, where 0 is the best rank
# Virtual columns that are derived from a file's path, and follow the table's columns.
PATH_COLUMNS = ("file", "folder", "top_folder", "prefix", "path", "date of the path")
CONFIGURABLE_ROLES = ("id", "time", "lat", "lon")  # each has a setting named `<role>_column`
OPTIONAL_ROLES = ("trip", "valid")  # these have such a setting too, which may be `NO_COLUMN`

_VEHICLE = "(taxi|cab|vehicle|veh|car|bus|truck|van|vessel|ship|bike|scooter)"
_ID_SUFFIX = "(id|no|nr|num|number|ref|name|code|label|tag)"
_NON_VEHICLE = "route|line|stop|station|zone|road|link|type|status|fleet|agency|company|operator|direction"
_UPLOAD_PREFIX = r".*(server|upload|receiv|creat|updat|insert|modif|接收|入库)"
_HEMISPHERE_SUFFIX = "(ns|ew|dir|direction|hem|hemi|hemisphere|ref|sign|cardinal|indicator)"
_GENERIC_ID = rf"(?!.*({_NON_VEHICLE})).*\b(id|identifier)\b.*"
# A pattern's index is its rank. It is matched against a name's lower-case words, joined with and without spaces.
NAME_PATTERNS = {
    "id": [
        f"{_VEHICLE}id",
        f".*{_VEHICLE}{_ID_SUFFIX}|车牌号?码?|车辆(id|编号)|车号",
        _VEHICLE,
        f"driver{_ID_SUFFIX}?",
        f"(device|unit|tracker|terminal){_ID_SUFFIX}?|(设备|终端)(id|号|编号)",
        f"user{_ID_SUFFIX}?|uid",
        f".*plate{_ID_SUFFIX}?|mmsi|imei|vin",
        "id",
        "(track|trajectory|traj|t)id",
        f"(?!.*trip){_GENERIC_ID}",
        ".*tripid",
    ],
    "trip": ["tripid", "trip"],
    "date": ["date|datum|fecha|日期", "day", rf"(?!{_UPLOAD_PREFIX}).*\bdate\b.*"],
    "time": [
        "(gps|fix|position|location)(time|timestamp|datetime)|(tracked|recorded)at|(gps|定位)时间",
        "timestamp(ms)?",
        "datetime",
        "time|时间戳?",
        "epoch",
        "unixtime",
        "tst?",
        "t",
        "utc",
        rf"(?!{_UPLOAD_PREFIX})(.*\b(time|timestamp|datetime|epoch)\b.*|.*(time|时间| at))",
        rf"{_UPLOAD_PREFIX}.*(time|timestamp|at|时间)",
        "date|日期",
    ],
    "lat": [
        "latitude(e[567])?|纬度",
        "lat(e[567])?",
        "gpslat(itude)?",
        "(point|gps)?y",
        "northing",
        r".*\b(lat|latitude)\b.*|.*(latitude|纬度)",
    ],
    "lon": [
        "longitude(e[567])?|经度",
        "(lon|lng)(e[567])?",
        "long",
        "gps(lon|lng|long|longitude)",
        "(point|gps)?x",
        "easting",
        r".*\b(lon|lng|long|longitude)\b.*|.*(longitude|经度)",
    ],
    "point": ["geometry", "geom", "wkt"],
    "polyline": ["polyline"],
    "valid": [],
    "gaps": ["missingdata"],
    "north": [f"(ns|northsouth){_HEMISPHERE_SUFFIX}?|.*lat(itude)?{_HEMISPHERE_SUFFIX}"],
    "east": [f"(ew|eastwest){_HEMISPHERE_SUFFIX}?|.*(lon|lng|long|longitude){_HEMISPHERE_SUFFIX}"],
}
BARE_ID_RANK = NAME_PATTERNS["id"].index("id")  # of a column that is named just `id`
GENERIC_ID_RANK = len(NAME_PATTERNS["id"]) - 2  # of a column that matches only `_GENERIC_ID`

_TRIP = "(trip|order|ride|journey|booking|voyage)"
_TRIP_ID = rf"(.*\b|{_VEHICLE})?{_TRIP} ?(id|uuid|no|nr|num|number|ref|code|key)|{_TRIP}|(订单|行程)(id|号|编号)"
_FEED_PREFIX = ".*(header|feed|snapshot|poll|fetch|ingest|download|request|response|export)"
_TIME_SUFFIX = "(utc|gmt|local|s|ms|us|ns)?"
_DEGREES_SUFFIX = r"(deg|degrees|dd|dec|decimal|raw|gps|pos|val|value|wgs)?\d*"
# The two tables below refine `NAME_PATTERNS`, unless `column_rules` is "legacy". A row is (role, pattern, rank), and a
# fractional rank lies between two of that table's. A name that matches here has this rank, or a better one.
_PROMOTIONS = [
    ("id", ".*mmsi|ssvid|icao(24)?", 0.5),
    ("id", "(individual|animal|asset|equipment|aircraft|boat)(local)?(id|identifier)", 1.25),
    ("id", r"(.*\b)?(vin|imei)( number)?", 1.5),
    ("id", f".*{_VEHICLE}(uuid|guid|identifier)", 1.25),
    ("id", "(driver|device|user)(uuid|guid)|(device)?serial(number|no)?", 5.5),
    ("id", "imo(number|no|nr)?|medallion", 6.5),
    ("id", "trjid", 8),
    ("id", "callsign", 8.5),
    ("id", _TRIP_ID, 10),
    ("trip", _TRIP_ID, 2),
    ("valid", FLAG_NAME_PATTERN, 0),
    ("time", f".*({_VEHICLE}|gps|fix|position|location)(time|timestamp|datetime){_TIME_SUFFIX}", 0.5),
    ("time", ".*recordedattime", 0.5),
    ("time", f".*(time|timestamp|tstamp|epoch){_TIME_SUFFIX}", 9),
    ("time", r".*\b(time|timestamp)\b.*", 10),
    ("lat", f".*lat(itude)?{_DEGREES_SUFFIX}|.*latitude.*", 6),
    ("lon", f".*(lon|lng|long|longitude){_DEGREES_SUFFIX}|.*longitude.*", 7),
]
# A candidate that matches here has this rank, or a worse one.
_DEMOTIONS = [
    ("id", ".*(name|label)", GENERIC_ID_RANK),  # vehicles may share a display name
    ("id", _TRIP_ID, 10),
    ("time", f"(?!.*pickup)({_UPLOAD_PREFIX}|{_FEED_PREFIX}).*", 10),  # pickupdatetime contains "update"
]


def get_configured_columns(settings: ReadSettings) -> dict[str, str]:
    """Return the column names or numbers that the user set, by role."""
    names = {role: getattr(settings, f"{role}_column") for role in CONFIGURABLE_ROLES + OPTIONAL_ROLES}
    return {role: name for role, name in names.items() if name is not None and not _is_disabled(role, settings)}


def _is_disabled(role: str, settings: ReadSettings) -> bool:
    return role in OPTIONAL_ROLES and getattr(settings, f"{role}_column") == NO_COLUMN


def find_candidate_columns(
    header: Sequence[str], settings: ReadSettings, predefined: ColumnCandidates | None = None
) -> ColumnCandidates:
    """Return the candidates for each role: those in `predefined`, or else those whose names in `header` match.

    A column that `settings` specifies is the only candidate for its role.
    """
    candidates = predefined or _rank_columns(header, settings.column_rules == "legacy")
    for role in OPTIONAL_ROLES:
        if role not in candidates or _is_disabled(role, settings):
            candidates[role] = {}
    for role, name in get_configured_columns(settings).items():
        index = _find_column_index(name, header, PATH_COLUMNS[:-1] if role in ("id", "trip") else ())
        candidates[role] = {} if index is None else {index: 0}
    if candidates["polyline"]:
        return candidates | {"lat": {}, "lon": {}, "point": {}}
    if candidates["lat"] and candidates["lon"]:
        return candidates | {"gaps": {}, "point": {}}
    return candidates | {"gaps": {}}


def find_missing_roles(candidates: ColumnCandidates, settings: ReadSettings) -> list[str]:
    """Return the roles that are required or configured, but have no candidate."""
    required_roles = {"time", *get_configured_columns(settings)}
    if not candidates["point"] and not candidates["polyline"]:
        required_roles |= {"lat", "lon"}
    return [role for role in CONFIGURABLE_ROLES + OPTIONAL_ROLES if role in required_roles and not candidates[role]]


def require_columns(header: Sequence[str], settings: ReadSettings, source_name: str) -> None:
    """Raise UnsupportedLogError, naming the settings to use, unless every required role has a column in `header`."""
    missing_roles = find_missing_roles(find_candidate_columns(header, settings), settings)
    for role, name in get_configured_columns(settings).items():
        if role in missing_roles and header:
            raise UnsupportedLogError(f"{source_name}: {make_unknown_name_error('column', name, header)}")
    if missing_roles:
        setting_names = ", ".join(f"{role}_column" for role in missing_roles)
        raise UnsupportedLogError(
            f"{source_name} is not a GPS log with recognised column names: no {' or '.join(missing_roles)} column "
            f"among {str(list(header))[:200]}; if it is a GPS log, set {setting_names} to a name or a number from 1"
        )


def normalise_column_name(name: str, separator: str = "") -> str:
    """Return the lower-case words of `name` joined by `separator`, without any unit in brackets."""
    name = re.sub(r"[(\[（].*", "", name[:200])
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)  # split camelCase
    return separator.join(re.findall(r"[^\W_]+", name.lower()))


def is_position_name(name: str) -> bool:
    """Return whether a column of this name may contain latitudes or whole positions."""
    return bool(_rank_column_name(name, False).keys() & {"lat", "point"})


def _rank_columns(header: Sequence[str], is_legacy: bool) -> ColumnCandidates:
    candidates: ColumnCandidates = {role: {} for role in NAME_PATTERNS}
    for index, name in enumerate(header):
        for role, rank in _rank_column_name(name, is_legacy).items():
            candidates[role][index] = rank
    return candidates


@lru_cache(maxsize=4096)
def _rank_column_name(name: str, is_legacy: bool) -> dict[str, float]:
    """Return the best rank of `name` for each role that it matches."""
    spellings = {normalise_column_name(name), normalise_column_name(name, " ")}

    def is_match(pattern: str) -> bool:
        return any(re.fullmatch(pattern, spelling) for spelling in spellings)

    ranks: dict[str, float] = {}
    for role, patterns in NAME_PATTERNS.items():
        for index, pattern in enumerate(patterns):
            if is_match(pattern):
                ranks[role] = index
                break
    if not is_legacy:
        for role, pattern, rank in _PROMOTIONS:
            if is_match(pattern):
                ranks[role] = min(rank, ranks.get(role, rank))
        for role, pattern, rank in _DEMOTIONS:
            if role in ranks and is_match(pattern):
                ranks[role] = max(rank, ranks[role])
    # A hemisphere column is not a coordinate, and neither is one that matches both coordinates.
    if ranks.keys() & {"north", "east"} or ranks.keys() >= {"lat", "lon"}:
        ranks.pop("lat", None)
        ranks.pop("lon", None)
    return ranks


def _find_column_index(name: str, header: Sequence[str], virtual_columns: Sequence[str]) -> int | None:
    """Look up `name` exactly, then normalised, and then as a one-based column number."""
    if name in header:
        return header.index(name)
    normalised_names = [normalise_column_name(column) for column in (*header, *virtual_columns)]
    if (normalised_name := normalise_column_name(name)) in normalised_names:
        return normalised_names.index(normalised_name)
    if name.isdecimal() and 1 <= int(name) <= len(header):
        return int(name) - 1
    return None
