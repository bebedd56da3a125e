"""The setting `init_from`: a new run takes its model and its initial parameters from a stored policy.

The policy is read only when a run starts. Checkpoints and the run's own policy file hold everything that it gave.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qrl_fed.circuits.description import Circuit
from qrl_fed.common.errors import InputError
from qrl_fed.config import Config, build_config, build_initial_settings
from qrl_fed.config.groups import ModelSettings
from qrl_fed.config.registries import TASKS
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.storage.policy import read_validated_policy
from qrl_fed.storage.run_directory import RunDirectory
from qrl_fed.storage.stored_policy import StoredPolicy

_REPLACED_KEYS = ("scales", "init_range")  # the stored normalisation and parameters leave these without effect


def build_run_config(settings: Mapping[str, Any], run_directory: RunDirectory | None = None) -> Config:
    """Build a run's settings. With `init_from`, the model's settings default to the stored run's.

    Args:
        settings: The settings that the user gave.
        run_directory: The run's directory. If the run is resumed, the other settings come from its checkpoint.

    Returns:
        Every setting, with the defaults filled in.

    Raises:
        InputError: If a setting is invalid, or `init_from` holds no policy of this run's task.
    """
    if run_directory and run_directory.is_resumed:
        return run_directory.restore_config(settings)
    initial_settings = build_initial_settings(settings)
    if not initial_settings.init_from:
        return build_config(**settings)
    stored = _read_initial_policy(initial_settings.init_from, initial_settings.task)
    return build_config(None, _extract_model_settings(stored.config), **settings)


def load_initial_model(config: Config) -> tuple[ModelSpec, np.ndarray]:
    """Read the policy that `config.init_from` names, and check that `config` describes the same model.

    Args:
        config: The new run's settings.

    Returns:
        The stored spec without its routing, and the stored parameters, float32 of shape (parameter_count,).

    Raises:
        InputError: If the policy cannot be read, or its model differs. The message names the difference.
    """
    assert config.init_from
    stored = _read_initial_policy(config.init_from, config.task)
    if differences := _find_differences(stored, config):
        raise InputError(
            f"init_from: {config.init_from} has {'; '.join(differences)}. "
            "Leave the model's settings unset to use that run's, or start from another run"
        )
    return stored.spec.model_copy(update={"routed": None}), stored.parameters


def _read_initial_policy(path: str, task: str) -> StoredPolicy:
    try:
        stored = read_validated_policy(Path(path))
    except InputError as error:
        raise InputError(f"init_from: {error}") from None
    if stored.config.task != task:
        TASKS.check_name(task)
        trained_on = stored.config.env or TASKS[stored.config.task].description
        raise InputError(f"init_from: {path} was trained on {trained_on}, but this run is on {TASKS[task].description}")
    return stored


def _extract_model_settings(config: Config) -> dict[str, Any]:
    """Return the model's settings, without those that belong only to another task."""
    task_keys = {key for task in TASKS.values() for key in task.setting_keys}
    unused_keys = task_keys - set(TASKS[config.task].setting_keys)
    return {key: getattr(config, key) for key in ModelSettings.model_fields if key not in unused_keys}


def _find_differences(stored: StoredPolicy, config: Config) -> list[str]:
    """Describe how the stored model differs from the one that `config` describes."""
    spec = TASKS[config.task].build_spec(config)
    changed = {
        key: _describe_difference(key, value, getattr(config, key))
        for key, value in _extract_model_settings(stored.config).items()
        if key != "features" and value != getattr(config, key)  # a feature set is compared by its features, below
    }
    # Other settings may describe the same model, such as a built-in circuit that was exported to OpenQASM.
    if changed and (changed.keys() & _REPLACED_KEYS or not _has_same_architecture(stored.spec, spec)):
        return list(changed.values())
    return [
        _describe_difference(key, list(getattr(stored.spec, key)), list(getattr(spec, key)))
        for key in ("features", "actions")
        if getattr(stored.spec, key) != getattr(spec, key)
    ]


def _has_same_architecture(first: ModelSpec, second: ModelSpec) -> bool:
    if any(getattr(first, key) != getattr(second, key) for key in ("recurrent", "encoding", "head", "hidden")):
        return False
    if first.circuit and second.circuit:
        return (first.circuit.gates, first.circuit.readouts) == (second.circuit.gates, second.circuit.readouts)
    return first.circuit == second.circuit


def _describe_difference(key: str, stored_value: object, value: object) -> str:
    if key != "circuit":
        return f"{key} = {stored_value!r}, not {value!r}"
    if isinstance(stored_value, Circuit) and isinstance(value, Circuit):
        for index, (stored_gate, gate) in enumerate(zip(stored_value.gates, value.gates, strict=False)):
            if stored_gate != gate:
                return f"{stored_gate} at index {index} of its circuit, not {gate}"
    return f"{_describe_circuit(stored_value)}, not {_describe_circuit(value)}"


def _describe_circuit(circuit: object) -> str:
    if not isinstance(circuit, Circuit):
        return "a built-in model"
    return f"a custom circuit of {circuit.qubits} qubits and {len(circuit.gates)} gates"
