"""The commands that repeat a run or an experiment. Their paths are absolute or start with ~, so they work anywhere."""

import re
import shlex
from collections.abc import Collection, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from qrl_fed.common.records import ExperimentSummary, Result
from qrl_fed.common.serialisation import FORMAT
from qrl_fed.common.text import expand_user_path, format_setting
from qrl_fed.config import Config, compute_defaults, find_violated_constraints, select_default_task
from qrl_fed.config.groups import PRIMITIVE_BACKENDS
from qrl_fed.presets import VERSIONS
from qrl_fed.report.formatting import get_task

# The classes of the Qiskit objects that `noise` and `backend` accept from Python.
_OBJECT_CLASS_NAMES = ("NoiseModel", "BackendV2", *PRIMITIVE_BACKENDS)
# The settings that select the defaults of other settings. Each one's own default depends only on earlier ones.
_PRESET_KEYS = ("version", "model", "objective", "env", "client_envs", "learner", "shots", "rounds", "episodes")
_EARLIER_RUN_COMMENT = (
    "# An earlier release made this run. This command has its settings, but may give other parameters,\n"
    "# because training amplifies any numerical difference between releases.\n"
)
_EARLIER_ENV_RUN_COMMENT = (
    "# These are settings of release 0.4.0 or earlier. This command cannot reproduce a run of those releases,\n"
    "# because the default circuit and the normalisation of features have changed.\n"
)
# The settings that have a command-line flag. Any other is given with --set.
_RUN_FLAGS = (
    "version",
    "circuit",
    "model",
    "layers",
    "objective",
    "data",
    "taxis",
    "clients",
    "rounds",
    "seed",
    "shots",
    "noise",
    "env",
)
_EXPERIMENT_FLAGS = ("data", "tune")


def abbreviate_home(text: str) -> str:
    """Replace the home directory, which reveals the user's name, with ~ wherever it starts a path."""
    home = re.escape(str(expand_user_path("~")))
    return re.sub(rf"""(?<![^\s'"=]){home}/""", "~/", text)


def format_command(*arguments: str) -> str:
    """Quote `arguments` for a POSIX shell."""
    return " ".join(_quote_argument(abbreviate_home(argument)) for argument in arguments)


def _quote_argument(argument: str) -> str:
    if argument.startswith("~/"):  # a shell expands ~ only outside quotes
        return "~/" + shlex.quote(argument.removeprefix("~/"))
    return shlex.quote(argument)


def iter_setting_arguments(settings: Mapping[str, object], flags: Container[str] = _RUN_FLAGS) -> Iterator[str]:
    """Yield the command-line arguments that give `settings`."""
    for key, value in settings.items():
        if key in flags:
            yield from (f"--{key}", format_setting(value))
        else:
            yield from ("--set", f"{key}={format_setting(value)}")


def find_changed_settings(result: Result) -> dict[str, Any]:
    """Return the settings that differ from this release's defaults, which need not be the defaults that the run had."""
    config = Config(**result["config"])
    # A setting that has no effect on this run may still hold an earlier release's default. A mandatory constraint
    # is violated only by the stored name of a Python object, which does have an effect.
    inactive_keys = {key for key, constraint in find_violated_constraints(config) if not constraint.always}
    values = result["config"] | get_task(result["config"]).presenter.get_pinned_settings(result)
    values = {key: value for key, value in values.items() if key not in inactive_keys}
    if config.circuit:
        values["circuit"] = config.circuit.name

    changed: dict[str, Any] = {}
    if (task := values.pop("task")) != select_default_task(values):
        changed["task"] = task
    defaults = _dump_defaults(config, changed)
    for key in _PRESET_KEYS:
        if key in values and values[key] != defaults[key]:
            changed[key] = values[key]
            defaults = _dump_defaults(config, changed)
    return changed | {key: value for key, value in values.items() if value != defaults[key]}


def _dump_defaults(config: Config, given_keys: Collection[str]) -> dict[str, Any]:
    """Return each setting's default as a JSON value, for a command that gives `given_keys` their values in `config`."""
    reset_keys = set(_PRESET_KEYS).difference(given_keys)
    if config.version not in VERSIONS:
        reset_keys.add("version")
    config = config.model_copy(update={key: Config.model_fields[key].default for key in reset_keys})
    defaults: dict[str, Any] = compute_defaults(config, given_keys)
    return Config(**defaults).model_dump(mode="json")


def _format_object_expression(key: str, value: Any) -> str | None:
    """Return a Python expression for a setting that was a Python object, or None if a flag can give the setting."""
    if key == "env" and value.endswith("()"):
        return value.removesuffix("()")
    if key == "data" and value == "DataFrame":
        return "DataFrame(...)"
    if key == "learner" and value.endswith(")"):
        return value
    if key == "strategy":
        return value if value.endswith(")") else f"{value}()"
    if key in ("noise", "backend") and (class_name := str(value).split()[0]) in _OBJECT_CLASS_NAMES:
        return f"{class_name}(...)"
    return None


def build_reproduce_command(result: Result, run_directory: Path) -> str:
    """Build the shell command that repeats a run, or the Python call if a setting was a Python object.

    If the command cannot give the same result, a comment before it says so.
    """
    command = _format_run_command(result, run_directory)
    # Unlike the result's format, `seed_bits` also identifies an earlier release's run that this release resumed.
    if result["config"]["env"] and result["config"]["seed_bits"] == 64:
        return _EARLIER_ENV_RUN_COMMENT + command
    if result.get("format", FORMAT) < FORMAT:
        return _EARLIER_RUN_COMMENT + command
    return command


def _format_run_command(result: Result, run_directory: Path) -> str:
    settings = find_changed_settings(result)
    if "circuit" in settings:  # the result holds the whole circuit, whereas the original file may have moved
        settings["circuit"] = str(run_directory.absolute())
    expressions = {key: _format_object_expression(key, value) for key, value in settings.items()}
    if any(expressions.values()):
        keywords = (f"{key}={expressions[key] or repr(value)}" for key, value in settings.items())
        return f"qrl_fed.simulate({', '.join(keywords)})"
    subcommand = ["server", result.get("server_folder", "SERVER_FOLDER")] if result["deployed"] else ["simulate"]
    return format_command("qrl-fed", *subcommand, *iter_setting_arguments(settings))


def build_experiment_command(summary: ExperimentSummary) -> str:
    """Build the shell command that repeats an experiment, or the Python call if its scenario was not a file."""
    scenario = summary["scenario"]
    overrides = summary["overrides"]
    if isinstance(scenario, str):
        return format_command("qrl-fed", "experiment", scenario, *iter_setting_arguments(overrides, _EXPERIMENT_FLAGS))
    arguments = [repr(scenario), *(f"{key}={value!r}" for key, value in overrides.items())]
    return f"qrl_fed.experiment({', '.join(arguments)})"
