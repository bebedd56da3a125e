"""Migrations of earlier formats to the current one. They apply in memory, and never modify a file."""

from collections.abc import Collection
from typing import Any

import numpy as np
from pydantic import ValidationError

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import Result, find_best_round
from qrl_fed.common.validation import describe_error
from qrl_fed.config import Config, select_default_task
from qrl_fed.config.reading import AS_WRITTEN
from qrl_fed.config.registries import TASKS
from qrl_fed.presets import VERSIONS
from qrl_fed.rl.trainer import count_critic_parameters

# Format 1's noise presets had lower error rates than the current presets of the same names.
_FORMAT_1_NOISE_NAMES = {"eagle": "eagle-0.1", "heron": "heron-0.1"}
# The behaviour of trajectory runs before format 3 added these settings.
_FORMAT_2_TRAJECTORY_SETTINGS: dict[str, Any] = {"grid_km": 0, "long_logs": "capped"}
# The behaviour of runs before format 4 added these settings, by task. A stored value takes precedence.
_FORMAT_3_SETTINGS: dict[str, dict[str, Any]] = {
    "trajectory": {
        "charge_shots_and_noise": False,
        "column_rules": "legacy",
        "reference_clients": None,
        "lookahead": None,
    },
    "gym": {
        "charge_shots_and_noise": False,
        "action_masks": False,
        "seed_bits": 64,
        "reference_clients": None,
        "value_rms": 0.2,
    },
}


def load_stored_config(settings: dict[str, Any], origin: object) -> Config:
    """Build a Config from stored settings of any format, without applying the presets' current defaults.

    Args:
        settings: The stored settings. Those that no longer exist are ignored.
        origin: The file that holds them, for error messages.

    Returns:
        The settings with which the run was made.

    Raises:
        InputError: If the settings are invalid.
    """
    try:
        if "learner" not in settings:
            settings = _upgrade_format_1_settings(settings)
        settings = {"task": select_default_task(settings)} | settings
        if settings["task"] == "trajectory":
            settings = _FORMAT_2_TRAJECTORY_SETTINGS | settings
        settings = _FORMAT_3_SETTINGS.get(settings["task"], {}) | settings
        return Config(**{key: value for key, value in settings.items() if key in Config.model_fields})
    except ValidationError as error:
        raise InputError(f"{origin} is damaged: its settings are not valid: {describe_error(error)}") from None
    except KeyError, TypeError, AttributeError:
        raise InputError(f"{origin} is damaged: its settings are not valid") from None


def restore_trajectory_defaults(config: Config, given_keys: Collection[str], stored_format: int) -> Config:
    """Give a new trajectory run the defaults of format 2 or 3, in each setting that is not in `given_keys`."""
    defaults = dict(_FORMAT_3_SETTINGS["trajectory"])
    if stored_format == 2:
        defaults |= _FORMAT_2_TRAJECTORY_SETTINGS
    if isinstance(config.features, str):
        defaults["features"] = config.features.replace("lookahead", "forecast")
    if config.reward == "regret":
        defaults["reward"] = "cost"
    return config.model_copy(update={key: value for key, value in defaults.items() if key not in given_keys})


def _upgrade_format_1_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that format 1 derived from the names of the version and the model."""
    is_version_c = settings["version"] == "C"
    return settings | {
        "learner": "sac" if is_version_c else "dqn",
        "optimiser": "adam" if settings["model"].endswith(("adam", "dina")) else "spsa",
        "drop": is_version_c,
        "shadow": is_version_c,
        "noise": _FORMAT_1_NOISE_NAMES.get(settings["noise"], settings["noise"]),
        "timezone": settings["timezone"] or AS_WRITTEN,  # format 1 never derived the time zone from positions
    }


def require_version(config: Config, origin: object) -> None:
    """Raise InputError unless `config.version` is registered. Format 1 stored only that name, and not the circuit."""
    if config.version not in VERSIONS:
        raise InputError(
            f"{origin} has format 1, which does not store the circuit of version {config.version!r}: "
            "add that version to VERSIONS in Python before you open it"
        )


def upgrade_result(result: Result, origin: object) -> Result:
    """Return `result` with every current setting, and with the fields that earlier formats lack or define otherwise."""
    config = load_stored_config(result["config"], origin)
    upgraded = result.copy()
    upgraded["config"] = config.model_dump(mode="json")
    if config.task in TASKS:  # a third-party task need not be registered to read its result
        upgraded["best_round"] = find_best_round(result["rounds"], TASKS[config.task].has_validation_split)
    # Only soft actor-critic's network depends on the action count, which a result does not hold for an environment.
    if result["format"] < 3 and not (config.env and config.learner == "sac"):
        feature_count = len(result["model"]["features"]) + int(config.shadow)
        action_count = 2 + int(config.drop) + int(config.skip)  # EXTEND and CUT, and the optional actions
        upgraded["model"]["value_network_parameters"] = count_critic_parameters(config, feature_count, action_count)
    return upgraded


def upgrade_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's contents in the current format.

    Format 1 stored the state of every strategy at the top level of `progress`, and the task's context as `own_od`.
    """
    progress = stored["progress"]
    if "strategy" in progress:
        return stored
    client_parameters = progress.pop("private")
    strategy_state = {
        "vector": progress.pop("vector"),
        "velocity": progress.pop("velocity"),
        "replies": np.array(progress.pop("last_replies")),
        "clients": np.array(list(client_parameters), int),
        "own": np.array(list(client_parameters.values()), np.float32),
    }
    pending = {
        client: [server_round, episode_count, parameters, [own_od], deadline]
        for client, (server_round, episode_count, parameters, own_od, deadline) in progress["pending"].items()
    }
    context = [progress.pop("own_od")]
    progress = progress | {"strategy": strategy_state, "context": context, "pending": pending}
    return stored | {"spec": None, "progress": progress}
