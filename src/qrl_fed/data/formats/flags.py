"""Recognise the columns in which a file flags its own invalid rows, by their names and their values."""

import re
from collections.abc import Collection
from typing import NamedTuple


class FlagRule(NamedTuple):
    """Patterns of a column's normalised name, and of its lower-case cells in valid and in invalid rows."""

    name: str
    valid: str
    invalid: str


_TRUE = r"true|t|yes|y|1(\.0)?|wahr|vrai"
_FALSE = r"false|f|no|n|0(\.0)?|falsch|faux"
_NO_FIX = "v|void|invalid|no[ _]?fix"  # NMEA's status is A for a valid fix, and V otherwise
_NULL = "na|n/a|nan|null|"
_UNAMBIGUOUS_CELLS = ("true", "false", "invalid", "no fix", "no_fix", "nofix")  # whatever else their column contains
_SUBJECT = "(gps|gnss|fix|position|location|data|is|has)*"
_VALIDITY_RULE = FlagRule(
    f"visible|(.*(gps|position|location))?{_SUBJECT}valid(ity)?{_SUBJECT}(flag)?",
    f"{_TRUE}|a|valid|good|ok",
    f"{_FALSE}|{_NO_FIX}|bad",
)
_OUTLIER_RULE = FlagRule(f"(.*marked|{_SUBJECT})(outlier|invalid){_SUBJECT}(flag)?", _FALSE, _TRUE)
_RULES = [
    _VALIDITY_RULE,
    _OUTLIER_RULE,
    FlagRule(f"{_SUBJECT}status", "a|valid|ok|[23]d( fix)?", _NO_FIX),
    FlagRule(
        "(gps|gnss|has)?fix(quality|type)?|(gps|gnss)qual(ity)?",
        rf"{_TRUE}|[2-9](\.0)?|a|[23]d( fix)?|dgps|pps|rtk",
        f"{_FALSE}|{_NO_FIX}|none",
    ),
]
FLAG_NAME_PATTERN = "|".join(rule.name for rule in _RULES)
# A Movebank user can overrule an outlier mark. `visible` then holds the outcome.
_OVERRULING_NAMES = {"manuallymarkedvalid", "visible"}


def find_invalid_pattern(name: str, cells: Collection[str], all_names: Collection[str]) -> str | None:
    """Return the pattern of the cells that flag an invalid row, or None if the column is no flag.

    Args:
        name: The column's normalised name.
        cells: Its distinct lower-case cells in a sample. If the rule does not know them all, a letter or a digit may
            have another meaning, as where the status V stands for vacant and O for occupied. Only words count then.
        all_names: The normalised names of the table's columns.
    """
    rule = _find_rule(name)
    if rule is None or (rule is _OUTLIER_RULE and _OVERRULING_NAMES.issubset(all_names)):
        return None
    if all(re.fullmatch(f"{rule.valid}|{rule.invalid}|{_NULL}", cell) for cell in cells):
        return rule.invalid
    words = [word for word in _UNAMBIGUOUS_CELLS if word in cells and re.fullmatch(rule.invalid, word)]
    return "|".join(words) or None


def find_configured_pattern(name: str, cells: Collection[str]) -> str | None:
    """Like `find_invalid_pattern`, for the user's `valid_column`. Return None if none of its values is a flag."""
    rule = _OUTLIER_RULE if _find_rule(name) is _OUTLIER_RULE else _VALIDITY_RULE
    if pattern := find_invalid_pattern(name, cells, ()):
        return f"{pattern}|{rule.invalid}"
    values = [cell for cell in cells if not re.fullmatch(_NULL, cell)]
    if not values or any(re.fullmatch(f"{rule.valid}|{rule.invalid}", cell) for cell in values):
        return rule.invalid
    return None


def _find_rule(name: str) -> FlagRule | None:
    return next((rule for rule in _RULES if re.fullmatch(rule.name, name)), None)
