"""A client that has helped to unmask a sum does not send the same values again, whatever the server requests."""

import pickle
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from qmodel.reference import get_model
from server.federation import build_small_config, get_prepared_data
from trajectory.reference import get_evaluator

from qrl_fed.client.client_app import ClientContext, make_client_app
from qrl_fed.client.store import ClientStateStore
from qrl_fed.common.serialisation import pack_value
from qrl_fed.config.registries import TASKS
from qrl_fed.protocol.messages import (
    RECORD_KEY,
    SECAGG_MESSAGE_TYPE,
    SECURE_TRAIN_MESSAGE_TYPE,
    SUMS_MESSAGE_TYPE,
    RunSetup,
    SecAggRequest,
    TrainRequest,
)
from qrl_fed.runtime import engines, simulation
from qrl_fed.runtime.flower_private import set_server_identity
from qrl_fed.runtime.grid import LocalGrid, make_node_context
from qrl_fed.runtime.server_setup import build_server_context, ignore_event
from qrl_fed.server.exchange import MessageExchange
from qrl_fed.server.network import FIRST_NODE_ID, Network
from qrl_fed.server.secure_rounds import SecureRoundLoop
from qrl_fed.server.secure_sum import Cohorts, SecureSum, read_public_keys
from qrl_fed.storage.run_directory import open_run
from qrl_fed.tasks.trajectory.client import TrajectoryClientTask, TrajectoryPayload

CLIENT_COUNT = 6
REPEAT_ERROR = "has helped to unmask a sum with the same values"


def open_task(client, setup, model):
    return TrajectoryClientTask(lambda *_: get_evaluator().reference, client, setup, model)


def build_train_request(client=0, run_id="run", server_round=1, max_weight=100):
    model = get_model()
    task_payload = TrajectoryPayload(get_evaluator().frame, get_evaluator().problem).to_bytes()
    setup = RunSetup(task="trajectory", spec=model.spec, backend={}, learner={}, task_payload=task_payload, counts=True)
    parameters = model.codec.encode(np.zeros(model.parameter_count))
    request = TrainRequest(run_id, client, server_round, 0, 2, [1.0], parameters, setup.to_bytes())
    return request._asdict() | {"stage": "train", "body": pack_value(max_weight)}


def build_sums_request(client=0, run_id="run", server_round=1, query=b"query"):
    return SecAggRequest(run_id, client, server_round, "sums", query)._asdict()


def send_request(engine, message_type, request):
    """Send `request` to the node of client 0. Return the reason if it is rejected, or else an empty string."""
    set_server_identity()
    [reply] = engine([Message(RecordDict({RECORD_KEY: ConfigRecord(request)}), FIRST_NODE_ID, message_type)])
    return reply.error.reason if reply.has_error() else ""


def send_train_request(engine, **overrides):
    return send_request(engine, SECURE_TRAIN_MESSAGE_TYPE, build_train_request(**overrides))


def send_sums_request(engine, **overrides):
    return send_request(engine, SUMS_MESSAGE_TYPE, build_sums_request(**overrides))


def run_secure_sum(engine, message_type, build_request, size):
    network = Network(CLIENT_COUNT)
    exchange = MessageExchange(LocalGrid(network, engine), network)
    exchange.send_requests([build_request(client) for client in range(CLIENT_COUNT)], 1, message_type)
    public_keys, _ = exchange.collect_replies(CLIENT_COUNT, 1, read_public_keys)
    assert SecureSum(exchange, "run", 1, 1.0, seed=0).compute_total(public_keys, size, Cohorts(5)) is not None


def run_training_sum(engine):
    codec = get_model().codec
    size = 7 + codec.angle_count + codec.parameter_count
    run_secure_sum(engine, SECURE_TRAIN_MESSAGE_TYPE, build_train_request, size)


class DeviceEngine(ExitStack):
    """An engine whose clients each have a state file, as real devices do."""

    def __init__(self, directory, open_task=open_task):
        super().__init__()
        self.directory = directory
        self.open_task = open_task
        self.stores = {}

    def __call__(self, messages):
        return list(map(self.handle_message, messages))

    def handle_message(self, message):
        node_id = message.metadata.dst_node_id
        if node_id not in self.stores:
            self.stores[node_id] = self.enter_context(closing(ClientStateStore(self.directory / f"{node_id}.sqlite")))
        store = self.stores[node_id]
        client_context = ClientContext(self.open_task, store, compute_sums=lambda *_: np.full(3, float(node_id)))
        reply = make_client_app(lambda _: client_context)(message, make_node_context(node_id))
        store.commit()
        return reply


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


class PicklingActorPool:
    """A stub of ActorPool that copies each job and its result, as Ray does."""

    def __init__(self, _ray, _settings, function):
        self.function = function

    def map(self, jobs):
        return [copy_by_pickling(self.function(copy_by_pickling(job))) for job in jobs]

    def close(self):
        pass


class ContextStore(engines.MappingStore):
    def commit(self):
        """Do nothing, because Flower stores the Context itself."""


@pytest.fixture(params=["threads", "actors", "flower context"])
def simulated_engine(request, monkeypatch):
    monkeypatch.setattr(engines, "ActorPool", PicklingActorPool)
    with (
        closing(ClientStateStore(is_simulation=True)) as store,
        engines.open_actor_engine(None, build_small_config(), open_task, lambda: store) as actor_engine,
    ):
        yield {
            "threads": engines.make_thread_engine(open_task, lambda: store, map),
            "actors": actor_engine,
            "flower context": engines.make_thread_engine(open_task, partial(ContextStore, ConfigRecord()), map),
        }[request.param]


def test_repeated_training_request_is_rejected_only_after_unmasking(simulated_engine):
    assert [send_train_request(simulated_engine) for _ in range(2)] == ["", ""]
    run_training_sum(simulated_engine)
    restart_request = SecAggRequest("run", 0, 1, "keys", pack_value([]))._asdict()
    assert "'keys' cannot follow 'unmask'" in send_request(simulated_engine, SECAGG_MESSAGE_TYPE, restart_request)
    for overrides in ({}, {"run_id": "another"}, {"max_weight": 2}):
        assert REPEAT_ERROR in send_train_request(simulated_engine, **overrides)
    assert send_train_request(simulated_engine, server_round=2) == ""


@pytest.mark.parametrize(
    "overrides",
    [{}, {"server_round": 2}, {"client": 9}, {"run_id": "another"}, {"run_id": "another", "query": b"other query"}],
    ids=str,
)
def test_device_rejects_repeated_sums_before_and_after_a_restart(tmp_path, overrides):
    with DeviceEngine(tmp_path) as engine:
        run_secure_sum(engine, SUMS_MESSAGE_TYPE, build_sums_request, 3)
        assert REPEAT_ERROR in send_sums_request(engine, **overrides)
    with DeviceEngine(tmp_path) as engine:
        assert REPEAT_ERROR in send_sums_request(engine, **overrides)
        assert send_sums_request(engine, query=b"the next pass") == ""


def test_device_is_in_one_sum_at_a_time_whatever_its_client_index(tmp_path):
    with DeviceEngine(tmp_path) as engine:
        for client in (0, 1):
            assert send_sums_request(engine, client=client) == ""
        assert len(engine.stores[FIRST_NODE_ID].secagg_states) == 1


def test_devices_complete_a_round_that_the_server_repeats_after_a_crash(tmp_path):
    config = build_small_config(secure=True, rounds=2, episodes=24)
    simulated_task = TASKS["trajectory"].open_simulation(
        config, simulation.build_checked_model(config), get_prepared_data()
    )
    unsaved_parameters = []

    def run_server(engine, run_directory, is_crashing):
        network = Network(CLIENT_COUNT)
        server_context = build_server_context(config, simulated_task.task, network, run_directory, ignore_event, 0)

        def save_or_crash(checkpoint):
            if is_crashing and checkpoint.used:
                unsaved_parameters.append(checkpoint.strategy["vector"])
                raise KeyboardInterrupt
            server_context.save(checkpoint)

        SecureRoundLoop(LocalGrid(network, engine), server_context._replace(save=save_or_crash)).run()
        return server_context.checkpoint.rounds

    with DeviceEngine(tmp_path, simulated_task.client_data.open_task) as engine:
        for attempt in range(2):
            with pytest.raises(KeyboardInterrupt), open_run(tmp_path / "run", resume=attempt > 0) as run_directory:
                run_server(engine, run_directory, is_crashing=True)
        with open_run(tmp_path / "run", resume=True) as run_directory:
            rounds = run_server(engine, run_directory, is_crashing=False)
    assert [(len(record["clients"]), record["kept_model"]) for record in rounds[1:]] == [(CLIENT_COUNT, False)] * 2
    assert not np.allclose(*unsaved_parameters)


def test_simulation_does_not_persist_contributions(tmp_path):
    with closing(ClientStateStore(tmp_path / "clients.sqlite", is_simulation=True)) as store:
        store.add_contribution(0, b"record")
        store.commit()
        assert store.get_contributions(0) == [b"record"]
        assert store.get_contributions(1) == []
    with closing(ClientStateStore(tmp_path / "clients.sqlite", is_simulation=True)) as store:
        assert store.get_contributions(0) == []
