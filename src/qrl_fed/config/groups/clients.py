"""The back-end settings in which one client may differ from the rest of its run."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypedDict

from pydantic import BeforeValidator, Field, PlainValidator

from qrl_fed.config import validators
from qrl_fed.config.fields import SERIALISE_AS_NAME, Constraint
from qrl_fed.config.groups.backend import BURST_SHOTS, BackendSettings, Shots

NO_NOISE = "none"  # TOML has no null


def _validate_client_noise(value: object) -> str | None:
    return NO_NOISE if value is None or value == NO_NOISE else validators.validate_noise(value)


class BackendOverrides(TypedDict, total=False):
    """One client's values of the settings with these names. A missing key keeps the run's value."""

    noise: Annotated[Any, PlainValidator(_validate_client_noise), *SERIALISE_AS_NAME]
    shots: Shots
    mitigation: bool


OVERRIDE_KEYS = tuple(BackendOverrides.__annotations__)


def _reject_unknown_keys(entry: object) -> object:
    if isinstance(entry, Mapping) and (unknown_keys := [key for key in entry if key not in OVERRIDE_KEYS]):
        raise ValueError(f"an entry can set only {', '.join(OVERRIDE_KEYS)}, not {unknown_keys[0]}")
    return entry


def apply_overrides(settings: BackendSettings, overrides: BackendOverrides) -> BackendSettings:
    """Return a client's settings. Those that its noise or shots would leave without effect are switched off."""
    values = {key: getattr(settings, key) for key in BackendSettings.model_fields}
    if overrides.get("noise") == NO_NOISE:
        values["mitigation"] = False
    values |= overrides
    if values["noise"] == NO_NOISE:
        values["noise"] = None
    if values["shots"] <= BURST_SHOTS:
        values["adaptive_shots"] = False
    if "shots" in overrides:
        values["eval_shots"] = overrides["shots"]
    return BackendSettings(**values)


class ClientBackendSettings(BackendSettings):
    """The back end of each client."""

    client_settings: tuple[Annotated[BackendOverrides, BeforeValidator(_reject_unknown_keys)], ...] = Field(
        default=(), description="each client's own `noise`, `shots` and `mitigation`; the entries repeat"
    )

    def iter_constraints(self) -> Iterator[Constraint]:
        for index, overrides in enumerate(self.client_settings):
            is_valid = not overrides.get("mitigation") or bool(apply_overrides(self, overrides).noise)
            yield Constraint("client_settings", is_valid, f"noise for the mitigation of entry {index}")
