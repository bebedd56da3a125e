"""The settings that enable the simulated clock. Reports import this module, so it must not import Flower."""

from collections.abc import Iterable

from qrl_fed.common.errors import InputError
from qrl_fed.config import Config
from qrl_fed.config.groups import EdgeSettings

CLOCK_SETTING_KEYS = ("devices", "links", "dropout", "availability", "interval")  # each enables the simulated clock


def has_clock(settings: EdgeSettings) -> bool:
    """Return whether a run with these settings needs the simulated clock."""
    return bool(_find_non_default_keys(settings, CLOCK_SETTING_KEYS))


def reject_simulation_settings(config: Config, runtime_name: str, *extra_keys: str) -> None:
    """Raise InputError if `config` changes a setting that only `qrl-fed simulate` applies, or one of `extra_keys`."""
    keys = _find_non_default_keys(config, (*CLOCK_SETTING_KEYS, "hostile", "engine", *extra_keys))
    if keys:
        key = keys[0]
        raise InputError(f"{key} = {getattr(config, key)!r} is for `qrl-fed simulate`, not for {runtime_name}")


def _find_non_default_keys(settings: EdgeSettings, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if getattr(settings, key) != Config.model_fields[key].default]
