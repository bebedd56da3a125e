"""Convert JSON, JSON lines and GeoJSON points to tab-separated tables."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qrl_fed.config import ReadSettings
from qrl_fed.data.formats.columns import (
    CONFIGURABLE_ROLES,
    UnsupportedLogError,
    find_candidate_columns,
    find_missing_roles,
    is_position_name,
    require_columns,
)
from qrl_fed.data.formats.convert import MAX_JSON_CHARACTERS, write_temp_table
from qrl_fed.data.formats.layout import Layout
from qrl_fed.data.formats.paths import extract_path_keys
from qrl_fed.data.formats.unpack import SourceFile
from qrl_fed.data.trajectories import MIN_POINTS

_TIMELINE_PATTERN = re.compile(r'"(semanticSegments|timelineObjects|timelinePath)"')  # keys of Google's Timeline
_MIN_KEY_COUNT = 3  # a point has a time and two coordinates
_FLATTEN_ADVICE = "convert it to CSV or JSON lines with a time, a latitude and a longitude in each row, as jq can"


def is_json(file: SourceFile, head: str) -> bool:
    """Return whether a text file that starts with `head` is JSON."""
    return bool(head.strip() and (re.match(r'[\s\[]*\{\s*"', head) or re.search(r"(?i)jsonl?$", file.name)))


class JsonTables:
    """The converted JSON files of one source.

    A key has the same column in every table. Snapshots of one feed therefore share a layout, although their optional
    keys differ, and their columns are selected together.
    """

    def __init__(self, settings: ReadSettings, temp_directory: Path) -> None:
        self._settings = settings
        self._temp_directory = temp_directory
        self._column_names: dict[str, None] = {}  # an ordered set
        # By schema, which is the partition keys and the best name for each role.
        self._tables: defaultdict[tuple[tuple[str, ...], ...], list[SourceFile]] = defaultdict(list)
        self._schema_keys: defaultdict[tuple[tuple[str, ...], ...], set[str]] = defaultdict(set)

    def add_file(self, file: SourceFile, head: str) -> None:
        """Convert `file`, which starts with `head`, to a row for each record or GeoJSON point.

        Raises:
            UnsupportedLogError: If the file is invalid, or its records lack a time or a position.
        """
        column_names = dict(self._column_names)
        keys: dict[str, None] = {}  # of this file alone

        def iter_rows() -> Iterator[Iterator[object]]:
            for record in _read_records(file):
                if not record.keys() <= keys.keys():
                    keys.update(dict.fromkeys(record))
                    column_names.update(keys)
                yield map(record.get, column_names)

        table = write_temp_table(file, iter_rows(), self._temp_directory)
        partition_keys = tuple(extract_path_keys(file))
        header = (*keys, *partition_keys)
        candidates = find_candidate_columns(header, self._settings)
        if find_missing_roles(candidates, self._settings):
            _reject_nested_layout(file, head, header)
            require_columns(header, self._settings, file.name)
        best_names = tuple(
            min((rank, header[index]) for index, rank in candidates[role].items())[1]
            for role in CONFIGURABLE_ROLES
            if candidates[role] and max(candidates[role]) < len(header)
        )
        self._column_names = column_names
        self._tables[partition_keys, best_names].append(table)
        self._schema_keys[partition_keys, best_names].update(keys)

    def group_by_layout(self) -> dict[Layout, list[SourceFile]]:
        """Return the tables of each layout. A key that none of a layout's tables has is an unnamed column there."""
        tables_by_layout: defaultdict[Layout, list[SourceFile]] = defaultdict(list)
        for schema, tables in self._tables.items():
            names = tuple(name if name in self._schema_keys[schema] else "" for name in self._column_names)
            tables_by_layout[Layout("JSON", names, delimiter="\t", partition_keys=schema[0])] += tables
        return tables_by_layout


def _reject_nested_layout(file: SourceFile, head: str, header: tuple[str, ...]) -> None:
    """Raise UnsupportedLogError if the points are in a structure for which no column setting can help."""
    if _TIMELINE_PATTERN.search(head):
        raise UnsupportedLogError(f"{file.name} is a Google Timeline export, a nested JSON layout: {_FLATTEN_ADVICE}")
    if array := re.search(r'"([^"]{1,60})"\s*:\s*\[[\s\[]*-?\d', head):
        raise UnsupportedLogError(
            f"{file.name} has a nested JSON layout, with numbers in the array {array[1]!r}: {_FLATTEN_ADVICE}"
        )
    if len(header) < _MIN_KEY_COUNT or sum(1 for _ in _read_records(file)) < MIN_POINTS:
        raise UnsupportedLogError(
            f"{file.name} is not a GPS log, or has a nested JSON layout with no list of points (its keys are "
            f"{str(list(header))[:200]}): {_FLATTEN_ADVICE}"
        )


def _read_records(file: SourceFile) -> Iterator[dict[str, Any]]:
    """Yield the flat records of a JSON or JSON lines file."""
    with Path(file.path).open(encoding="utf-8-sig", errors="replace") as stream:
        first_line = stream.readline(MAX_JSON_CHARACTERS).strip()
        stream.seek(0)
        is_json_lines = not first_line or (first_line.startswith("{") and first_line.endswith("}"))
        lines = iter(lambda: stream.readline(MAX_JSON_CHARACTERS), "")
        documents = lines if is_json_lines else [stream.read(MAX_JSON_CHARACTERS)]
        for document in filter(str.strip, documents):
            if len(document) >= MAX_JSON_CHARACTERS:
                raise UnsupportedLogError(
                    f"{file.name} exceeds the limit of 100 MB for JSON: use JSON lines, with one point on each line"
                )
            try:
                for record in _iter_records(json.loads(document, parse_float=str, parse_int=str)):
                    if record.get("geometry.type"):
                        raise UnsupportedLogError(
                            f"{file.name} contains a {record['geometry.type']}: only points with times are read"
                        )
                    yield record
            except (json.JSONDecodeError, RecursionError) as error:
                raise UnsupportedLogError(f"{file.name} is truncated, or is not valid JSON ({error})") from None


def _iter_records(document: object) -> Iterator[dict[str, Any]]:
    """Yield a flat record for each object in `document`, descending into nested lists of records.

    A nested record inherits its parent's scalar fields. If the parent has several such lists, the record also gets
    its list's key as `list.id`, which may identify the taxi.
    """
    for item in document if isinstance(document, list) else [document]:
        if not isinstance(item, dict):
            continue
        fields = dict(_flatten_object(item))
        lists = {key: value for key, value in item.items() if isinstance(value, list) and _is_record_list(key, value)}
        if not lists and not _has_position(fields):  # such as a feed's snapshot, with a few vehicles
            lists = {key: value for key, value in _iter_lists(item) if any(map(_has_position, _iter_records(value)))}
        if not lists:
            yield fields
        for key, value in lists.items():
            inherited_fields = fields | {"list.id": key} if len(lists) > 1 else fields
            for record in _iter_records(value):
                yield inherited_fields | record


def _has_position(record: dict[str, Any]) -> bool:
    return any(map(is_position_name, record))


def _iter_lists(json_object: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each list in `json_object` or in an object within it, with its key."""
    for key, value in json_object.items():
        if isinstance(value, list):
            yield key, value
        elif isinstance(value, dict):
            yield from _iter_lists(value)


def _is_record_list(key: str, items: list[Any]) -> bool:
    """Return whether `items` are GeoJSON features, or are enough objects to form a trajectory."""
    min_length = 1 if key == "features" else MIN_POINTS
    return len(items) >= min_length and isinstance(items[0], dict)


def _flatten_object(json_object: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the scalar fields under dotted keys. A GeoJSON point becomes WKT, and lists are omitted."""
    for key, value in json_object.items():
        if isinstance(value, dict) and value.get("type") == "Point" and isinstance(value.get("coordinates"), list):
            yield "geometry", f"POINT ({' '.join(map(str, value['coordinates']))})"
        elif isinstance(value, dict):
            yield from _flatten_object(value, "" if key == "properties" else f"{prefix}{key}.")
        elif not isinstance(value, list):
            is_feature_id = key == "id" and "properties" in json_object
            yield ("feature.id" if is_feature_id else prefix + key), value
