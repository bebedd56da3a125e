"""A run's settings. Flags, scenario files and Python keywords all pass through `build_config`."""

import math
import reprlib
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from qrl_fed.common.errors import InputError, make_unknown_name_error
from qrl_fed.common.text import expand_user_path
from qrl_fed.common.validation import describe_value, format_error_reason
from qrl_fed.config import groups
from qrl_fed.config.fields import Constraint, ObjectReference, SettingsGroup, make_reference
from qrl_fed.config.groups import MIN_REFIT_CLIENTS, MIN_SECAGG_CLIENTS
from qrl_fed.config.groups.clients import OVERRIDE_KEYS, BackendOverrides
from qrl_fed.config.reading import PARSING_KEYS, ReadSettings
from qrl_fed.config.registries import BACKENDS, LEARNERS, OBJECTIVES, TASKS
from qrl_fed.presets import MODELS, VERSIONS

# The settings whose value names a preset in any letter case, and the valid names of each.
_PRESET_NAMES: dict[str, Collection[str]] = {"version": VERSIONS, "model": MODELS, "objective": OBJECTIVES}
_EXACT_READOUT_DEFAULTS: dict[str, object] = {"shots": 0, "eval_shots": 0, "adaptive_shots": False}
_SERIALISABLE_BACKEND_REQUIREMENT = "backend = 'fast' or 'aer': a primitive stays here, in this process"
_PATH_KEYS = ("data", "circuit", "init_from")
_JOB_LIMIT_REQUIREMENT = "an EstimatorV2 or a SamplerV2 as backend, from Python"
_EXPERIMENT_KEYS = {"seeds", "arms", "grid", "base"}  # a scenario with any of these describes an experiment


class Config(
    groups.ReportSettings,
    groups.EngineSettings,
    groups.EdgeSettings,
    groups.PrivacySettings,
    groups.LearnerSettings,
    groups.ClientBackendSettings,
    groups.ModelSettings,
    groups.EnvSettings,
    groups.ObjectiveSettings,
    groups.PartitionSettings,
    groups.SplitSettings,
    groups.DataSettings,
    groups.InitialPolicySettings,
):
    """All the settings of one run, in a flat namespace."""

    @property
    def fits_scales(self) -> bool:
        """Whether the features' normalisation is fitted to this run's data."""
        return self.scales is None and not self.init_from

    def dump_result_settings(self) -> dict[str, Any]:
        """Return the settings that determine the result, as JSON values.

        `data` is excluded, because a run identifies its data by a digest and not by its path.
        """
        excluded_keys = {"data", *groups.EngineSettings.model_fields, *groups.ReportSettings.model_fields}
        return self.model_dump(mode="json", exclude=excluded_keys)

    def extract_group[G: SettingsGroup](self, group: type[G]) -> G:
        """Return an instance of `group` that has no other settings, such as for sending to clients."""
        return group(**{key: getattr(self, key) for key in group.model_fields})

    def iter_constraints(self) -> Iterator[Constraint]:
        """Yield the constraints that span several groups, and those of the selected components.

        A stored run may name a task, model or learner that this process has not registered. Those are skipped.
        """
        yield from self._iter_task_constraints()
        yield from self._iter_model_constraints()
        yield from self._iter_federation_constraints()
        if self.learner in LEARNERS:
            yield from LEARNERS[self.learner].iter_constraints(self)
        backend = BACKENDS[self.backend]
        yield Constraint("engine", backend.is_serialisable, _SERIALISABLE_BACKEND_REQUIREMENT)
        yield Constraint("max_jobs", backend.enforces_max_jobs, _JOB_LIMIT_REQUIREMENT)
        yield Constraint(
            "client_settings score_clients personalise_episodes",
            backend.is_serialisable,
            "backend = 'fast' or 'aer': a primitive is one device, and its estimate of jobs covers only the rounds",
        )
        yield from backend.iter_constraints(self)

    def _iter_task_constraints(self) -> Iterator[Constraint]:
        if self.task not in TASKS:
            return
        task = TASKS[self.task]
        yield from task.iter_constraints(self)
        for other_task in TASKS.values():
            if unused_keys := [key for key in other_task.setting_keys if key not in task.setting_keys]:
                yield Constraint(" ".join(unused_keys), False, f"the task for {other_task.description}")

    def _iter_model_constraints(self) -> Iterator[Constraint]:
        if self.model not in MODELS:
            return
        architecture = MODELS[self.model]
        yield Constraint("hidden_widths", architecture.hidden is None, "model = 'mlp' or 'mlp-adam'")
        yield Constraint("circuit", architecture == MODELS[groups.DEFAULT_MODEL], "model unset")
        circuit_keys = " ".join(["layers head entanglement encoding", *groups.ClientBackendSettings.model_fields])
        yield Constraint(circuit_keys, architecture.is_circuit, f"a circuit, and {self.model} is a neural network")

    def _iter_federation_constraints(self) -> Iterator[Constraint]:
        # With one client for each taxi, the number of clients is unknown until the data is loaded.
        max_clients = math.inf if self.partition == "taxi" else self.clients
        clients_per_round = self.per_round or max_clients
        yield Constraint("hostile devices links fit_centres", self.mode == "federated", "mode = 'federated'")
        yield Constraint("client_settings", self.mode != "centralised", "mode = 'federated' or 'local'")
        yield Constraint(
            "client_settings", len(self.client_settings) <= max_clients, f"a client for each entry, not {self.clients}"
        )
        yield Constraint("personalise_episodes", not self.hostile, "hostile = 0: their replies are false")
        yield Constraint("per_round", clients_per_round <= max_clients, f"as many clients, not {self.clients}")
        yield Constraint("buffer", (self.buffer or 0) <= clients_per_round, "at least as many clients in a round")
        yield Constraint("hostile", not self.secure, "secure = false: robust aggregation cannot work on a sum")
        yield Constraint(
            "secure", clients_per_round >= MIN_SECAGG_CLIENTS, f"at least {MIN_SECAGG_CLIENTS} clients in a round"
        )
        yield Constraint(
            "fit_centres", max_clients >= MIN_REFIT_CLIENTS, f"{MIN_REFIT_CLIENTS} clients, not {self.clients}"
        )
        yield Constraint(
            "fit_centres", not self.privacy_epsilon, "privacy_epsilon unset: no noise is added to the centres"
        )


def build_config(
    scenario: str | Path | None = None, inherited: Mapping[str, Any] | None = None, /, **settings: Any
) -> Config:
    """Build and validate the settings of a new run.

    Args:
        scenario: A TOML file of settings. They override the defaults of the task, version, model and objective.
        inherited: A stored run's settings, which replace those defaults.
        **settings: Settings that override the scenario's.

    Returns:
        Every setting, with the defaults filled in.

    Raises:
        InputError: If a setting is unknown, is invalid, or would have no effect.
    """
    inherited = dict(inherited or {})
    overrides = merge_scenario(scenario, settings)
    overrides.setdefault("task", select_default_task(overrides))
    # The defaults depend on the overrides, so these are first validated over the fields' own defaults.
    preliminary = _validate_settings(Config, inherited | overrides)
    TASKS.check_name(preliminary.task)
    preset_names = {key: _find_preset_name(key, getattr(preliminary, key)) for key in _PRESET_NAMES}
    preliminary = preliminary.model_copy(update=preset_names)
    defaults = compute_defaults(preliminary, overrides.keys()) | inherited
    if preliminary.circuit:
        overrides["circuit"] = preliminary.circuit  # so that a file is parsed only once
    config = _validate_settings(Config, defaults | overrides | preset_names)
    LEARNERS.check_name(config.learner)
    _check_constraints(config, _validate_settings(Config, defaults))
    return config


def compute_defaults(config: Config, override_keys: Collection[str]) -> dict[str, object]:
    """Return the defaults that follow from the user's settings. `config` holds those over the fields' defaults."""
    architecture = MODELS[config.model]
    defaults = architecture.defaults | TASKS[config.task].get_defaults(config, override_keys)
    learner_name = config.learner if "learner" in override_keys else str(defaults.get("learner", config.learner))
    if learner_name in LEARNERS:
        defaults |= LEARNERS[learner_name].get_defaults()
    # Flower's FedProx holds the proximal coefficient, which the clients apply.
    if isinstance(config.strategy, ObjectReference) and (mu := getattr(config.strategy.target, "proximal_mu", None)):
        defaults["proximal"] = mu
    shots = config.shots if "shots" in override_keys else defaults.get("shots", config.shots)
    if shots == 0 or not architecture.is_circuit:
        defaults |= _EXACT_READOUT_DEFAULTS
    if config.circuit:
        defaults["head"] = not config.circuit.parameters  # otherwise there would be nothing to train
    return defaults


def _check_constraints(config: Config, default_config: Config) -> None:
    """Raise InputError for the first violated constraint on a setting that the user changed from its default."""
    for key, constraint in find_violated_constraints(config):
        value = getattr(config, key)
        if constraint.always or value != getattr(default_config, key):
            raise InputError(f"{key} = {value!r} needs {constraint.requirement}")


def select_default_task(settings: Mapping[str, object]) -> str:
    """Return the name of the task that `settings` imply, where they do not set `task`."""
    return "trajectory" if settings.get("env") is None else "gym"


def find_violated_constraints(config: Config) -> Iterator[tuple[str, Constraint]]:
    """Yield each setting that has no effect or is invalid in `config`, with the constraint that it violates."""
    for group in Config.__mro__:
        # Each group yields only the constraints that it defines, so every class's method is called.
        if iter_constraints := vars(group).get("iter_constraints"):
            for constraint in iter_constraints(config):
                if not constraint.satisfied:
                    yield from ((key, constraint) for key in constraint.keys.split())


def merge_resume_config(stored: Config, overrides: Mapping[str, Any], origin: str) -> Config:
    """Build the settings of a resumed run. The current defaults have no effect on them.

    Args:
        stored: The settings with which the run started.
        overrides: The settings that the user passed again. Those that determine the result must equal the stored ones.
        origin: What holds the stored settings, for error messages.

    Returns:
        The stored settings, with the overrides' Python objects, data path and engine.

    Raises:
        InputError: If an override is invalid or differs from the stored value, or a component is not registered.
    """
    config = _validate_settings(Config, stored.model_dump() | dict(overrides))
    if not BACKENDS[config.backend].is_serialisable and config.engine != "local":
        raise InputError(f"engine = {config.engine!r} needs {_SERIALISABLE_BACKEND_REQUIREMENT}")
    if config.max_jobs and not BACKENDS[config.backend].enforces_max_jobs:
        raise InputError(f"max_jobs = {config.max_jobs} needs {_JOB_LIMIT_REQUIREMENT}")
    stored_settings = stored.dump_result_settings()
    for key, value in config.dump_result_settings().items():
        stored_value = stored_settings[key]
        if key in PARSING_KEYS or value == stored_value:
            continue
        if key in _PRESET_NAMES and value.casefold() == stored_value.casefold():
            continue
        if key == "circuit":
            raise InputError(f"{origin} has another circuit")
        raise InputError(f"{origin} has {key} = {stored_value!r}, not {value!r}")
    TASKS.check_name(config.task)
    LEARNERS.check_name(config.learner)
    return config.model_copy(update={key: stored_settings[key] for key in _PRESET_NAMES})


def describe_object_settings(config: Config) -> str:
    """Return the end of an error message: the settings given as Python objects that can also change a run's digest."""
    has_noise_object = config.noise and config.noise.startswith(("NoiseModel", "BackendV2"))
    causes = {
        "another env": config.env,
        "other noise": has_noise_object,
        "another policy at init_from": config.init_from,
        "another learner object": isinstance(config.learner, ObjectReference),
        "another strategy object": config.strategy,
        "another estimator or sampler": config.backend in groups.PRIMITIVE_BACKENDS,
    }
    return "".join(f", or {cause}" for cause, applies in causes.items() if applies)


def merge_scenario(scenario: str | Path | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in the file `scenario`, overridden by `settings`. They are not validated."""
    if not scenario:
        return dict(settings)
    merged = read_scenario(expand_user_path(scenario)) | dict(settings)
    if merged.keys() & _EXPERIMENT_KEYS:
        raise InputError(f"{scenario} is an experiment: run it with `qrl-fed experiment`")
    return merged


def mark_user_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Mark flags or keywords as trusted.

    An `env` of the form `module:Name` imports that module, so it is accepted from the user but never from a file.
    """
    marked = dict(settings)
    if type(marked.get("env")) is str:
        marked["env"] = make_reference(marked["env"])
    return marked


def build_env_settings(**settings: Any) -> groups.EnvSettings:
    """Validate the settings with which a device's owner selects its local environment."""
    if server_keys := sorted(settings.keys() - {"env", "client_envs"}):
        valid_keys = ", ".join(["client_envs", *OVERRIDE_KEYS])
        raise InputError(f"{server_keys[0]} is not for a device to set: with --env, it takes only {valid_keys}")
    return _validate_settings(groups.EnvSettings, settings)


def build_initial_settings(settings: Mapping[str, Any]) -> groups.InitialPolicySettings:
    """Validate `task` and `init_from` alone, since the defaults of the other `settings` depend on them."""
    task = settings.get("task", select_default_task(settings))
    return _validate_settings(groups.InitialPolicySettings, {"task": task, "init_from": settings.get("init_from")})


def build_backend_overrides(settings: Mapping[str, object]) -> BackendOverrides:
    """Validate the `noise`, `shots` and `mitigation` among the settings that a device's owner gave."""
    overrides = {key: settings[key] for key in OVERRIDE_KEYS if key in settings}
    try:
        return _validate_settings(groups.ClientBackendSettings, {"client_settings": [overrides]}).client_settings[0]
    except InputError as error:
        raise InputError(str(error).replace("client_settings", " or ".join(overrides), 1)) from None


def build_read_settings(**settings: Any) -> ReadSettings:
    """Validate the settings for reading GPS logs."""
    return _validate_settings(ReadSettings, settings)


def read_scenario(path: Path) -> dict[str, Any]:
    """Read the settings in a TOML file, and resolve their paths relative to that file."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the scenario {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"the scenario {path} is not valid TOML: {error}") from None
    if not settings:
        raise InputError(f"the scenario {path} is empty: add settings to it, or omit it to run with the defaults")
    return resolve_relative_paths(settings, path)


def resolve_relative_paths(settings: dict[str, Any], scenario: Path) -> dict[str, Any]:
    """Return `settings` with each path resolved against the directory of the file `scenario`."""
    path_keys = [key for key in _PATH_KEYS if isinstance(settings.get(key), str) and settings[key]]
    return settings | {key: scenario.parent / expand_user_path(settings[key]) for key in path_keys}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `--set KEY=VALUE` flags. Lists and tables are TOML, `null` is None, and any other value stays a string."""
    settings = {}
    for assignment in assignments:
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"] if text.startswith(("[", "{")) else text
        except ValueError:
            raise InputError(f"{key}: {text} is not a TOML list or table") from None
        settings[key.replace("-", "_")] = None if text == "null" else value
    return settings


def _validate_settings[G: SettingsGroup](group: type[G], settings: dict[str, Any]) -> G:
    """Validate `settings`, and convert pydantic's first error to an InputError that names the setting."""
    try:
        return group.model_validate(settings)
    except ValidationError as error:
        details = error.errors()[0]
    key = str(details["loc"][0])
    value = details["input"]
    if details["type"] == "extra_forbidden":
        raise make_unknown_name_error("setting", key, group.model_fields)
    reason = format_error_reason(details["msg"])
    if key == "circuit":
        subject = f"the circuit {value}" if isinstance(value, str | Path) else "the circuit"
        raise InputError(f"{subject} cannot be used: {reason}")
    raise InputError(f"{key} cannot be {describe_value(value)}: {reason}")


def _find_preset_name(key: str, name: str) -> str:
    """Return the valid value of the setting `key` that equals `name`, ignoring case if there is no exact match."""
    valid_names = _PRESET_NAMES[key]
    if name in valid_names:
        return name
    for valid_name in valid_names:
        if valid_name.casefold() == name.casefold():
            return valid_name
    raise InputError(f"{key} cannot be {reprlib.repr(name)}: it should be one of {', '.join(valid_names)}")
