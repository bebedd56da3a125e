"""Adapts the run's setup to one client and one round."""

from qrl_fed.common.errors import InputError
from qrl_fed.config.groups.clients import BackendOverrides
from qrl_fed.protocol.client_backends import ClientBackend, build_client_model, override_backend
from qrl_fed.protocol.messages import RunSetup, TrainRequest
from qrl_fed.qmodel.model import Model


def localise_setup(
    setup: RunSetup, model: Model, request: TrainRequest, device_overrides: BackendOverrides | None
) -> tuple[RunSetup, Model]:
    """Apply the client's entry of `client_settings`, then its device's own settings, and the personalisation schedule.

    Args:
        setup: The run's setup.
        model: The model on the run's back end.
        request: The training request.
        device_overrides: The settings that a real device's owner gave.

    Returns:
        The setup and the model with which the client trains.

    Raises:
        InputError: If `device_overrides` do not suit the run.
    """
    if request.round > setup.learner.rounds and setup.personalisation_rounds:
        # A learning rate decays to 0 by the end of `rounds`, so the schedule is extended to the end of personalisation.
        round_count = setup.learner.rounds + setup.personalisation_rounds
        setup = setup.model_copy(update={"learner": setup.learner.model_copy(update={"rounds": round_count})})
    if setup.client_backends:
        backend = setup.client_backends[request.client % len(setup.client_backends)]
    elif device_overrides:
        backend = ClientBackend(settings=setup.backend, routed=setup.spec.routed)
    else:
        return setup, model
    if device_overrides:
        if not setup.spec.circuit:
            keys = " or ".join(device_overrides)
            raise InputError(f"the server trains a neural network, which has no {keys}: start this client without it")
        backend = override_backend(setup.spec, backend, device_overrides)
        if backend.settings.mitigation and not backend.settings.noise:
            raise InputError("mitigation = true needs a noise model, and the server sets none: set noise too")
    return setup, build_client_model(setup.spec, backend)
