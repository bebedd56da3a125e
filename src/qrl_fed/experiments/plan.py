"""Expand a scenario into arms. An arm is one set of settings, which is run once for each seed."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from numbers import Number
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from qrl_fed.common.errors import InputError, make_unknown_name_error
from qrl_fed.common.records import Metric, Result
from qrl_fed.common.text import expand_user_path
from qrl_fed.config import Config, read_scenario, resolve_relative_paths
from qrl_fed.config.fields import Seed, make_reference
from qrl_fed.data.logs import is_dataframe
from qrl_fed.protocol.task import DataFrameReference
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.runtime.edge.clock_settings import has_clock
from qrl_fed.storage.initial_policy import build_run_config

MAX_RUNS = 10_000  # of one experiment, including its tuning trials; more is probably a mistake in the grid
MAX_TRIALS = 500  # of one search
ARMS_AXIS = "arms"  # the axis of the named arms; each other axis is named after its key in the grid

_PRINTABLE_TYPES = (str, Number, np.generic, Path, list, tuple, dict, NoneType)  # `str()` gives these a usable label
_EXPERIMENT_WIDE_KEYS = ("seed", "engine", "workers", "ray_address")  # settings that cannot differ between arms
_UNINHERITED_KEYS = ("description", "arms", "grid", "compare")  # keys that a scenario does not take from its `base`


class Design(BaseModel):
    """The keys of a scenario that are not settings of a run. docs/experiments.md describes each."""

    model_config = ConfigDict(frozen=True)

    description: str = ""
    seeds: list[Seed] = Field([], min_length=1)
    vary_split: bool = False  # whether each run's seed is also its `split_seed`
    arms: dict[str, dict[str, Any]] = {}
    grid: dict[str, list[Any]] = {}
    compare: str | None = None  # the axis that the headline is about
    metrics: list[Metric] = Field(["cost"], min_length=1)
    mann_whitney: bool = False
    target_return: float | None = Field(None, allow_inf_nan=False)  # ends the simulated fleet's totals
    tune: int = Field(0, ge=0, le=MAX_TRIALS)  # the number of trials in each search

    @property
    def axes(self) -> list[str]:
        """The axes along which arms differ."""
        return [ARMS_AXIS, *self.grid] if self.arms else list(self.grid)

    def count_runs(self) -> int:
        """Count the experiment's runs, including tuning trials."""
        arm_count = (len(self.arms) or 1) * math.prod(map(len, self.grid.values()))
        run_count = arm_count * (len(self.seeds) or 1)
        search_count = run_count if self.vary_split else arm_count
        return run_count + self.tune * search_count


class Arm(NamedTuple):
    """One set of settings in an experiment."""

    name: str
    axis_labels: dict[str, str]  # the parts of its name, by axis
    settings: dict[str, Any]  # the settings that distinguish it from the other arms
    configs: list[Config]  # one for each seed
    overrides: dict[str, Any]  # every setting that the scenario gives it, including the shared ones


class Plan(NamedTuple):
    """A validated scenario."""

    name: str
    scenario: str | dict[str, Any]  # the file's path, or the caller's dict
    overrides: dict[str, Any]  # the flags or keywords that replace the scenario's top-level keys
    design: Design
    arms: list[Arm]
    dataframe: DataFrameReference | None


class PlannedRun(NamedTuple):
    """One arm on one seed, or one tuning trial of an arm."""

    arm_index: int  # an index into `Plan.arms`
    config: Config
    directory: Path  # relative to the experiment's output directory
    digest: str  # covers its data and its Python objects; see fingerprint.py
    dataframe: DataFrameReference | None
    stored_spec: ModelSpec | None = None  # the arm's model from an earlier release, which `config` does not build
    trial: int | None = None  # its index in a search, if it is a trial, which is never scored on the validation data


class FinishedRun(NamedTuple):
    """The outcome of a run: a result or an error."""

    run: PlannedRun
    result: Result | None = None  # None if the run failed
    policy: bytes = b""  # the policy file's contents, which are dropped after they are saved
    error: str | None = None


def build_plan(scenario: str | Path | Mapping[str, Any], /, **overrides: Any) -> Plan:
    """Validate a scenario and expand it into arms, without loading any data.

    Args:
        scenario: The path of a TOML file, or a dict with the same keys.
        **overrides: Values that replace the scenario's top-level keys.

    Returns:
        The plan, with a `Config` for each arm and seed.

    Raises:
        InputError: If the scenario cannot be read, or a key or a setting is invalid.
    """
    if isinstance(scenario, Mapping):
        path = Path("experiment")
        scenario_entries = dict(scenario)
    elif isinstance(scenario, str | Path):
        path = expand_user_path(scenario)
        scenario_entries = read_scenario(path)
    else:
        raise InputError(f"scenario must be a file's path or a dict, not a {type(scenario).__name__}")
    dataframe = _extract_dataframe(scenario_entries, overrides)
    entries = _merge_base_scenario(scenario_entries | overrides, path)
    design = _validate_design(entries)
    shared_settings = {key: value for key, value in entries.items() if key in Config.model_fields}
    _check_design(design, shared_settings, overrides, has_dataframe=dataframe is not None)

    arms = []
    for axis_labels, arm_settings in _iter_axis_combinations(design):
        name = ", ".join(axis_labels.values()) if axis_labels else path.stem
        all_settings = shared_settings | resolve_relative_paths(arm_settings, path)
        if not name.strip() or not name.isprintable():
            raise InputError(f"arms: {name!r} cannot be an arm's name: use printable text")
        arms.append(Arm(name, axis_labels, arm_settings, _build_seed_configs(name, all_settings, design), all_settings))
    if design.target_return is not None and not any(has_clock(arm.configs[0]) for arm in arms):
        raise InputError(f"target_return = {design.target_return:g} needs a simulated fleet: set devices or links")
    recorded_scenario = scenario_entries if isinstance(scenario, Mapping) else str(path)
    return Plan(path.stem, recorded_scenario, overrides, design, arms, dataframe)


def _extract_dataframe(*sources: dict[str, Any]) -> DataFrameReference | None:
    """Return the last `data` among `sources` if it is a DataFrame, and replace each DataFrame with a placeholder."""
    dataframe = None
    for source in sources:
        if "data" not in source:
            continue
        dataframe = None
        if is_dataframe(source["data"]):
            dataframe = DataFrameReference(source["data"])
            source["data"] = "DataFrame"  # results record this instead of a path
    return dataframe


def _merge_base_scenario(entries: dict[str, Any], path: Path) -> dict[str, Any]:
    """Add the settings and seeds of the scenario that `base` names, where `entries` does not set them."""
    if "base" not in entries:
        return entries
    base_entries = read_scenario(path.parent / expand_user_path(str(entries.pop("base"))))
    if "base" in base_entries:
        raise InputError(f"base: the base of {path} has a base of its own, {base_entries['base']!r}; name that instead")
    return {key: value for key, value in base_entries.items() if key not in _UNINHERITED_KEYS} | entries


def _validate_design(entries: dict[str, Any]) -> Design:
    valid_keys = ["base", *Design.model_fields, *Config.model_fields]
    for key in entries:
        if key not in valid_keys:
            raise make_unknown_name_error("key", str(key), valid_keys)
    try:
        return Design.model_validate(entries)
    except ValidationError as error:
        details = error.errors()[0]
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    reason = details["msg"].replace("Input", "it", 1)
    raise InputError(f"{key} cannot be {details['input']!r}: {reason}")


def _check_design(
    design: Design, shared_settings: dict[str, Any], overrides: dict[str, Any], has_dataframe: bool
) -> None:
    """Raise InputError if the design is too large, repeats a value, or sets a key twice so that one value is lost."""
    named_arm_keys = {key for settings in design.arms.values() for key in settings}
    varying_keys = named_arm_keys | design.grid.keys()

    if (run_count := design.count_runs()) > MAX_RUNS:
        factors = "arms × grid × seeds, with the trials," if design.tune else "arms × grid × seeds"
        raise InputError(f"{factors} makes {run_count:,} runs, and the limit is {MAX_RUNS:,}")
    if design.compare not in (None, *design.axes):
        raise InputError(f"compare cannot be {design.compare!r}: this varies {', '.join(design.axes) or 'nothing'}")
    if len(set(design.metrics)) < len(design.metrics):
        raise InputError(f"metrics holds a name twice: {design.metrics}")
    if has_dataframe and "data" in varying_keys:
        raise InputError("data is a DataFrame, which all arms share, so no arm can set data")
    if len(set(design.seeds)) < len(design.seeds):
        [(repeated_seed, _)] = Counter(design.seeds).most_common(1)
        raise InputError(f"seeds holds a seed twice: {repeated_seed}")
    if design.seeds and "seed" in shared_settings:
        raise InputError("seed and seeds cannot both be set: list every seed in seeds")
    if design.vary_split and ("split_seed" in shared_settings or "split_seed" in varying_keys):
        raise InputError("split_seed cannot be set with vary_split = true")

    for key, values in design.grid.items():
        if not values:
            raise InputError(f"grid.{key} is empty")
        [(label, label_count)] = Counter(_format_grid_labels(values)).most_common(1)
        if label_count > 1:
            raise InputError(f"grid.{key} holds a value twice: {label}")
        if key in named_arm_keys:
            raise InputError(f"{key} is set both by the grid and by an arm")
    for key in _EXPERIMENT_WIDE_KEYS:
        if key in varying_keys:
            raise InputError(f"{key} cannot differ between arms: set it at the top level of the scenario")
    for key in overrides:
        if key in varying_keys:
            raise InputError(f"{key} differs between the arms, so it cannot be overridden: change it in the scenario")


def _format_grid_labels(values: list[Any]) -> list[str]:
    """Label the values of one grid key. Objects that share a name are numbered by their position, from 1."""
    labels = [_format_label(value) for value in values]
    label_counts = Counter(labels)
    for index, (label, value) in enumerate(zip(labels, values, strict=True)):
        if label_counts[label] > 1 and label != str(value):
            labels[index] = f"{label} #{index + 1}"
    return labels


def _format_label(value: object) -> str:
    """Label an object by its name, since `str()` may give a circuit diagram or a memory address."""
    if isinstance(value, list | tuple) and not all(isinstance(item, _PRINTABLE_TYPES) for item in value):
        return f"[{', '.join(map(_format_label, value))}]"
    return str(value) if isinstance(value, _PRINTABLE_TYPES) else str(make_reference(value))


def _iter_axis_combinations(design: Design) -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    """Yield the axis labels and the settings of each named arm at each point of the grid."""
    options_by_axis: list[list[tuple[str, dict[str, Any]]]] = []  # each option is a label and its settings
    if design.arms:
        options_by_axis.append(list(design.arms.items()))
    for key, values in design.grid.items():
        labelled_values = zip(_format_grid_labels(values), values, strict=True)
        options_by_axis.append([(f"{key}={label}", {key: value}) for label, value in labelled_values])
    for options in product(*options_by_axis):
        axis_labels = {}
        settings: dict[str, Any] = {}
        for axis, (label, option_settings) in zip(design.axes, options, strict=True):
            axis_labels[axis] = label
            settings |= option_settings
        yield axis_labels, settings


def _build_seed_configs(arm_name: str, settings: dict[str, Any], design: Design) -> list[Config]:
    try:
        config = build_run_config(settings)
    except InputError as error:
        raise add_arm_name(arm_name, error) from None
    seed_keys = ("seed", "split_seed") if design.vary_split else ("seed",)
    seeds = design.seeds or [config.seed]
    return [config.model_copy(update=dict.fromkeys(seed_keys, seed)) for seed in seeds]


def add_arm_name(arm_name: str, error: InputError) -> InputError:
    """Return a copy of `error` whose message names the arm that caused it."""
    return InputError(f"{error} (in the arm {arm_name!r})")
