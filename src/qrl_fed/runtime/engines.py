"""Engines, which run the ClientApp for simulated clients: on threads of this process, or on Ray actors."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import closing, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from flwr.app import Message

from qrl_fed.client.client_app import ClientContext, ClientTaskFactory, get_record, make_client_app
from qrl_fed.client.secagg import get_state_key
from qrl_fed.client.store import SETUP_INDEX, ClientStateStore
from qrl_fed.common.workers import MapFunction
from qrl_fed.config import Config
from qrl_fed.protocol.messages import SECURE_TRAIN_MESSAGE_TYPE, SUMS_MESSAGE_TYPE, TRAINING_MESSAGE_TYPES, RecordFields
from qrl_fed.protocol.task import LocalSumsFunction
from qrl_fed.qmodel.model import Model
from qrl_fed.runtime.grid import Engine, make_node_context
from qrl_fed.runtime.ray_engine import ActorPool


class MappingStore(ClientStateStore):
    """A `ClientStateStore` for a single run, backed by a mapping that can be sent with a message."""

    def __init__(self, entries: MutableMapping[str, Any]) -> None:
        self.path = None
        self.secagg_states = entries
        self._entries = entries

    def get(self, run: str, client: int, server_round: int) -> bytes | None:
        return self._entries.get(f"{client} {server_round}")

    def put(self, run: str, client: int, server_round: int, data: bytes, keep: int) -> None:
        client_keys = [key for key in self._entries if key.startswith(f"{client} ")]
        for key in client_keys:
            if key != f"{client} {keep}":
                del self._entries[key]
        self._entries[f"{client} {server_round}"] = data

    def begin_run(self, run: str, setup: bytes) -> None:
        self.put(run, SETUP_INDEX, SETUP_INDEX, setup, SETUP_INDEX)

    def get_contributions(self, client: int) -> list[bytes]:
        return list(self._entries.get(f"contributions {client}", ()))

    def add_contribution(self, client: int, record: bytes) -> None:
        self._entries[f"contributions {client}"] = [*self.get_contributions(client), record]


def make_message_handler(
    open_task: ClientTaskFactory,
    store: ClientStateStore,
    model: Model | None = None,
    compute_sums: LocalSumsFunction | None = None,
    learner: str | None = None,
) -> Callable[[Message], Message]:
    """Make a function that runs one ClientApp on the messages of all the clients whose states are in `store`.

    Args:
        open_task: Builds a client's side of the task.
        store: The clients' states. The caller commits it.
        model: The server's model, or None to build one from the run's setup.
        compute_sums: Computes a client's summands for a secure sum, or None if the clients share none.
        learner: The run's setting `learner`, which may hold an object.

    Returns:
        A function from a request to its reply.
    """
    client_context = ClientContext(
        open_task,
        store,
        allow_missing_state=False,
        model=model,
        compute_sums=compute_sums,
        is_simulated=True,
        learner=learner,
    )
    app = make_client_app(lambda _: client_context)

    def handle_message(message: Message) -> Message:
        return app(message, make_node_context(message.metadata.dst_node_id))

    return handle_message


def make_thread_engine(
    open_task: ClientTaskFactory,
    get_store: Callable[[], ClientStateStore],
    map_function: MapFunction,
    model: Model | None = None,
    compute_sums: LocalSumsFunction | None = None,
    learner: str | None = None,
) -> Engine:
    """Make an engine that handles each batch of messages with `map_function`, and then commits the store."""

    def handle_messages(messages: list[Message]) -> list[Message]:
        store = get_store()
        handle_message = make_message_handler(open_task, store, model, compute_sums, learner)
        replies = list(map_function(handle_message, messages))
        store.commit()
        return replies

    return handle_messages


class _ActorJob(NamedTuple):
    """A message, with the entries of the store that its client needs to handle it."""

    message: Message
    store: MappingStore


class _ActorResult(NamedTuple):
    """A reply, with the client's writes to its store."""

    reply: Message
    client_state: bytes | None
    secagg_state: bytes | None
    new_contributions: list[bytes]


@contextmanager
def open_actor_engine(
    ray: ModuleType, settings: Config, open_task: ClientTaskFactory, get_store: Callable[[], ClientStateStore]
) -> Iterator[Engine]:
    """Yield an engine that handles messages on Ray actors, and kill the actors on exit.

    The store stays in this process, and each job includes its client's state. The actors are therefore stateless,
    and the batch of one that fails can be retried.
    """

    def handle_messages(messages: list[Message]) -> list[Message]:
        store = get_store()
        jobs = [_ActorJob(message, _copy_client_entries(store, message)) for message in messages]
        results: list[_ActorResult] = actor_pool.map(jobs)
        for message, result in zip(messages, results, strict=True):
            _store_result(store, get_record(message), result)
        store.commit()
        return [result.reply for result in results]

    with closing(ActorPool(ray, settings, partial(_handle_on_actor, open_task, settings.learner))) as actor_pool:
        yield handle_messages


def _copy_client_entries(store: ClientStateStore, message: Message) -> MappingStore:
    """Copy the entries of `store` that a client reads to handle `message`."""
    request = get_record(message)
    message_type = message.metadata.message_type
    run = request["run"]
    client = request["client"]
    job_store = MappingStore({})
    job_store.path = store.path  # error messages name this file
    secagg_key = get_state_key(client)
    if secagg_key in store.secagg_states:
        job_store.secagg_states[secagg_key] = store.secagg_states[secagg_key]
    if message_type in TRAINING_MESSAGE_TYPES:
        if setup := store.get(run, SETUP_INDEX, SETUP_INDEX):
            job_store.begin_run(run, setup)
        last_accepted_round = request["after"]
        if client_state := store.get(run, client, last_accepted_round):
            job_store.put(run, client, last_accepted_round, client_state, last_accepted_round)
    if message_type in (SECURE_TRAIN_MESSAGE_TYPE, SUMS_MESSAGE_TYPE):
        for record in store.get_contributions(client):
            job_store.add_contribution(client, record)
    return job_store


def _handle_on_actor(open_task: ClientTaskFactory, learner: str, job: _ActorJob) -> _ActorResult:
    request = get_record(job.message)
    client = request["client"]
    previous_contribution_count = len(job.store.get_contributions(client))
    reply = make_message_handler(open_task, job.store, learner=learner)(job.message)
    return _ActorResult(
        reply,
        client_state=job.store.get(request["run"], client, request["round"]),
        secagg_state=job.store.secagg_states.get(get_state_key(client)),
        new_contributions=job.store.get_contributions(client)[previous_contribution_count:],
    )


def _store_result(store: ClientStateStore, request: RecordFields, result: _ActorResult) -> None:
    client = request["client"]
    if result.client_state:
        store.put(request["run"], client, request["round"], result.client_state, request["after"])
    if result.secagg_state:
        store.secagg_states[get_state_key(client)] = result.secagg_state
    for record in result.new_contributions:
        store.add_contribution(client, record)
