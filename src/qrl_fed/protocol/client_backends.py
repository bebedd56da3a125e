"""The back ends of clients whose noise, shots or mitigation differ from the run's."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict

from qrl_fed.circuits.noise import RoutedCircuit
from qrl_fed.common.errors import InputError
from qrl_fed.common.validation import attribute_errors_to
from qrl_fed.config.fields import ObjectReference
from qrl_fed.config.groups import BackendSettings
from qrl_fed.config.groups.clients import BackendOverrides, ClientBackendSettings, apply_overrides
from qrl_fed.qmodel.model import Model, add_routing, build_model
from qrl_fed.qmodel.spec import ModelSpec

MAX_CACHED_MODELS = 256  # one for each distinct back end of each run in progress


class ClientBackend(BaseModel):
    """How one client executes the run's circuit."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    settings: BackendSettings
    routed: RoutedCircuit | None  # replaces `ModelSpec.routed`


def override_backend(
    spec: ModelSpec, backend: ClientBackend, overrides: BackendOverrides, stored_routing: RoutedCircuit | None = None
) -> ClientBackend:
    """Apply a client's own settings, and route the circuit onto its device if it has other noise.

    Args:
        spec: The run's model.
        backend: The back end that the client has without `overrides`.
        overrides: The client's own settings.
        stored_routing: The client's routing in a checkpoint, which is used instead of a new one.

    Returns:
        The client's back end.

    Raises:
        InputError: If the noise is unknown or differs from `stored_routing`.
    """
    settings = apply_overrides(backend.settings, overrides)
    if "noise" not in overrides:
        return ClientBackend(settings=settings, routed=backend.routed)
    spec = spec.model_copy(update={"routed": stored_routing})
    # Two Qiskit objects may have the same name, so only a fake back end's routing is cached.
    route = add_routing if isinstance(settings.noise, ObjectReference) else _add_cached_routing
    return ClientBackend(settings=settings, routed=route(spec, settings.noise).routed)


_add_cached_routing = lru_cache(MAX_CACHED_MODELS)(add_routing)


def build_client_backends(
    settings: ClientBackendSettings, spec: ModelSpec, stored_routings: Sequence[dict[str, Any] | None] = ()
) -> tuple[ClientBackend, ...]:
    """Build a back end for each entry of `client_settings`.

    Args:
        settings: The run's settings.
        spec: The run's model, as routed for the run's own `noise`.
        stored_routings: `Checkpoint.client_routings`, if the run is resumed.

    Returns:
        The back ends. Client n has the one at index n modulo their count.

    Raises:
        InputError: If an entry's noise is unknown, or differs from the stored one.
    """
    run_backend = ClientBackend(settings=apply_overrides(settings, {}), routed=spec.routed)
    with attribute_errors_to("the checkpoint"):
        routings = {index: RoutedCircuit.model_validate(value) for index, value in enumerate(stored_routings) if value}
    backends = []
    for index, overrides in enumerate(settings.client_settings):
        try:
            backends.append(override_backend(spec, run_backend, overrides, routings.get(index)))
        except InputError as error:
            raise InputError(f"client_settings, entry {index}: {error}") from None
    return tuple(backends)


@lru_cache(MAX_CACHED_MODELS)
def build_client_model(spec: ModelSpec, backend: ClientBackend) -> Model:
    """Build the run's model on a client's back end. Raise InputError if the routing is not that of its circuit."""
    with attribute_errors_to("a client's back end"):
        client_spec = ModelSpec.model_validate(dict(spec) | {"routed": backend.routed})
    return build_model(client_spec, backend.settings)
