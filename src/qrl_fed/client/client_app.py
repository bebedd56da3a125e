"""The Flower ClientApp, with one handler for each message type of `protocol.messages`."""

import secrets
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from qrl_fed.client.contributions import identify_contribution
from qrl_fed.client.local_setup import localise_setup
from qrl_fed.client.secagg import RequestRejectedError, handle_secagg_stage, start_secagg
from qrl_fed.client.store import SETUP_INDEX, ClientStateStore
from qrl_fed.common.errors import InputError
from qrl_fed.common.rng import make_rng
from qrl_fed.common.serialisation import decode_envelope, encode_envelope
from qrl_fed.config.fields import ObjectReference
from qrl_fed.config.groups import MIN_REFIT_CLIENTS, MIN_SECAGG_CLIENTS
from qrl_fed.config.groups.clients import BackendOverrides
from qrl_fed.protocol.messages import (
    RECORD_KEY,
    SECAGG_ACTION,
    SECURE_ACTION,
    SUMS_ACTION,
    RecordFields,
    RunSetup,
    TrainReply,
    TrainRequest,
    decode_max_weight,
    decode_secagg_request,
    decode_setup,
    decode_train_request,
    to_summands,
    validate_setup_fields,
)
from qrl_fed.protocol.task import ClientTask, LocalSumsFunction
from qrl_fed.qmodel.model import Model, build_model
from qrl_fed.rl.gradient_learner import GradientLearner
from qrl_fed.rl.trainer import get_learner, split_context, train_round

SECRET_SEED_BITS = 128  # the entropy that NumPy draws for an unseeded generator

ClientTaskFactory = Callable[[int, RunSetup, Model], ClientTask]  # the signature of `ClientData.open_task`


class ClientContext(NamedTuple):
    """The dependencies that a runtime provides to the ClientApp.

    Attributes:
        open_task: Builds a client's side of the task.
        store: The clients' state. The runtime commits it before it sends the reply.
        allow_missing_state: Whether a client that has lost its state starts again from scratch, as a device does.
            A simulation raises InputError instead.
        model: The server's model, if the client runs in the server's process. A message cannot carry an estimator.
        compute_sums: Computes the task's local sums. None unless the client's owner has agreed to share them.
        is_simulated: Whether the store may hold many clients, whose results must be reproducible.
        backend_overrides: A real device's own noise, shots and mitigation.
        learner: The server's setting `learner`, in a simulation. It may hold an object, which a message cannot carry.
    """

    open_task: ClientTaskFactory
    store: ClientStateStore
    allow_missing_state: bool = True
    model: Model | None = None
    compute_sums: LocalSumsFunction | None = None
    is_simulated: bool = False
    backend_overrides: BackendOverrides | None = None
    learner: str | None = None

    def get_party_index(self, client: int) -> int:
        """Return the index of a client's secure aggregation state. A device has one, whatever `client` is."""
        return client if self.is_simulated else 0


_RequestHandler = Callable[[ClientContext, RecordFields], dict[str, Any]]  # returns the fields of the reply


def make_client_app(open_client_context: Callable[[Context], ClientContext]) -> ClientApp:
    """Build the ClientApp.

    Args:
        open_client_context: Called for each message, with Flower's Context of the node that received it.

    Returns:
        An app that replies to a rejected request with an Error, and raises InputError for an invalid one.
    """

    def make_reply(handle_request: _RequestHandler, message: Message, context: Context) -> Message:
        try:
            reply_fields = handle_request(open_client_context(context), get_record(message))
        except RequestRejectedError as error:
            return Message(Error(0, str(error)), reply_to=message)
        return Message(RecordDict({RECORD_KEY: ConfigRecord(reply_fields)}), reply_to=message)

    app = ClientApp()
    app.train()(partial(make_reply, _handle_train))
    app.train(SECURE_ACTION)(partial(make_reply, _handle_secure_train))
    app.query(SUMS_ACTION)(partial(make_reply, _handle_sums))
    app.query(SECAGG_ACTION)(partial(make_reply, _handle_secagg))
    return app


def get_record(message: Message) -> Any:
    """Return the only ConfigRecord of `message`. Its values have not been validated."""
    return message.content[RECORD_KEY]


def _handle_train(client_context: ClientContext, fields: RecordFields) -> dict[str, Any]:
    setup, model = _load_setup(client_context, fields)
    request = decode_train_request(fields, model.codec)
    return _train_client(client_context, setup, client_context.model or model, request, is_secure=False)._asdict()


def _handle_secure_train(client_context: ClientContext, fields: RecordFields) -> dict[str, Any]:
    """Train, start a secure sum of the reply, and return the client's public keys."""
    setup, model = _load_setup(client_context, fields)
    request = decode_train_request(fields, model.codec)
    max_weight = decode_max_weight(fields)
    reply = _train_client(client_context, setup, client_context.model or model, request, is_secure=True)
    try:
        summands = to_summands(reply, model.codec.decode(request.parameters), model.codec, max_weight)
    except ValueError as error:
        raise RequestRejectedError(f"the trained parameters are {error}") from None
    # The digest is of the reply, because the server could change `summands` through max_weight.
    contribution = identify_contribution(list(reply), request.run, request.round)
    party_index = client_context.get_party_index(request.client)
    return {"body": start_secagg(client_context.store, party_index, summands, MIN_SECAGG_CLIENTS, contribution)}


def _handle_sums(client_context: ClientContext, fields: RecordFields) -> dict[str, Any]:
    """Compute the task's local sums, start a secure sum of them, and return the client's public keys."""
    request = decode_secagg_request(fields)
    if request.stage != SUMS_ACTION:  # a device logs the request by its stage, so that must not be false
        raise RequestRejectedError(f"a request for local sums must have stage={SUMS_ACTION!r}")
    if not client_context.compute_sums:
        raise RequestRejectedError("this device shares no sums, since it was not started with --share-centres")
    summands = client_context.compute_sums(request.client, request.body)
    contribution = identify_contribution(summands, request.run, request.body)
    party_index = client_context.get_party_index(request.client)
    return {"body": start_secagg(client_context.store, party_index, summands, MIN_REFIT_CLIENTS, contribution)}


def _handle_secagg(client_context: ClientContext, fields: RecordFields) -> dict[str, Any]:
    request = decode_secagg_request(fields)
    party_index = client_context.get_party_index(request.client)
    return {"body": handle_secagg_stage(client_context.store, party_index, request.stage, request.body)}


def _load_setup(client_context: ClientContext, fields: RecordFields) -> tuple[RunSetup, Model]:
    """Decode the run's setup from the request, or else from the store, and store it if it is new.

    Call this before validating the other fields: it detects another version of qrl-fed, whose fields may differ.
    """
    store = client_context.store
    validate_setup_fields(fields)
    stored_setup = store.get(fields["run"], SETUP_INDEX, SETUP_INDEX)
    encoded_setup = fields["setup"] or stored_setup
    if not encoded_setup:
        raise RequestRejectedError("this client has lost the run's setup")
    origin = "the server's setup" if fields["setup"] else store.path
    setup, model = _decode_setup_and_build_model(encoded_setup, origin)
    # A simulation's store has one setup with every client's back end, which a single client's must not replace.
    is_shared = bool(stored_setup and setup.client_backends and client_context.is_simulated)
    if encoded_setup != stored_setup and not is_shared:
        store.begin_run(fields["run"], encoded_setup)
    return setup, model


@lru_cache(maxsize=256)  # an experiment has one run in progress on each core
def _decode_setup_and_build_model(encoded_setup: bytes, origin: object) -> tuple[RunSetup, Model]:
    setup = decode_setup(encoded_setup, origin)
    return setup, build_model(setup.spec, setup.backend)


def _train_client(
    client_context: ClientContext, setup: RunSetup, model: Model, request: TrainRequest, is_secure: bool
) -> TrainReply:
    """Train for one round from the state of round `request.after`, and store the new state."""
    setup, model = localise_setup(setup, model, request, client_context.backend_overrides)
    store = client_context.store
    encoded_state = store.get(request.run, request.client, request.after)
    if request.after and not encoded_state and not client_context.allow_missing_state:
        raise InputError(f"the checkpoint is damaged: {store.path} lacks the state of client {request.client}")
    task = client_context.open_task(request.client, setup, model)
    seed = setup.learner.seed
    if is_secure and not client_context.is_simulated:
        # A device ignores the server's seed, with which the server could reproduce its update, or one that differs
        # only in the last bits.
        seed = secrets.randbits(SECRET_SEED_BITS)
    rng = make_rng(seed, "train", request.client, request.round)
    settings = setup.learner
    if isinstance(client_context.learner, ObjectReference):
        settings = settings.model_copy(update={"learner": client_context.learner})
    task_context, learner_context = split_context(settings, request.context)
    parameters, state, metrics, compact_reply = train_round(
        model,
        settings,
        partial(task.make_environment, context=task_context),
        model.codec.decode(request.parameters),
        decode_envelope("client state", encoded_state, store.path) if encoded_state else None,
        server_round=request.round,
        episode_count=request.episodes,
        rng=rng,
        pretrained_critic=setup.critic,
        context=learner_context,
        reward_scale=task.reward_scale,
        seed=seed,
    )
    state["circuits"] = np.array([metrics.circuits])  # for `read_evaluation_count`
    store.put(request.run, request.client, request.round, encode_envelope("client state", state), keep=request.after)
    metrics = metrics._replace(episode_return=metrics.episode_return / task.reward_scale)
    encoded_parameters = model.codec.encode(parameters, rng)
    if not setup.counts:
        return TrainReply(encoded_parameters)
    if compact_reply and not is_secure:
        encoded_parameters = compact_reply
    weight = float(task.weight)
    if isinstance(get_learner(setup.learner), GradientLearner):  # the update is a mean over the client's episodes
        weight *= request.episodes
    return TrainReply(encoded_parameters, weight, *metrics)


def read_evaluation_count(store: ClientStateStore, request_fields: RecordFields) -> int:
    """Return the number of model evaluations that a client made for a training request, or 0 if it did not train."""
    encoded_state = store.get(request_fields["run"], request_fields["client"], request_fields["round"])
    if not encoded_state:
        return 0
    state = decode_envelope("client state", encoded_state, store.path)
    return int(state.get("circuits", [0])[0])
