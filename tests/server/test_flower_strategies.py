"""The adapters for Flower's strategies, and the `strategy` setting."""

import random
from unittest import mock

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from server.federation import (
    build_small_config,
    get_deterministic_fields,
    make_interrupt_callback,
    make_stub_client,
    run_small_simulation,
    run_with_stub_clients,
)

import qrl_fed
from qrl_fed import InputError
from qrl_fed.runtime.grid import LocalGrid
from qrl_fed.server import flower_strategies
from qrl_fed.server.flower_strategies import CustomFlowerStrategy, select_strategy_class
from qrl_fed.server.network import FIRST_NODE_ID, Network
from qrl_fed.server.strategies import ClientUpdate, FedAvg, FedBuff, LocalOnlyStrategy
from qrl_fed.storage.run_directory import open_run

CLIENT_COUNT = 11
PARAMETER_COUNT = 5
# For each value of `aggregator`, a factory of the equivalent Flower strategy with 11 clients.
NAMED_STRATEGIES = {
    "fedadam": flower.FedAdam,
    "fedyogi": flower.FedYogi,
    "krum": lambda: flower.Krum(num_malicious_nodes=2),
    "multikrum": lambda: flower.MultiKrum(num_malicious_nodes=2, num_nodes_to_select=9),
    "bulyan": lambda: flower.Bulyan(num_malicious_nodes=2),
}
# Factories of objects for the `strategy` setting.
CUSTOM_STRATEGIES = {
    "FedAvg": lambda: flower.FedAvg(weighted_by_key="size"),
    "FedAvgM": lambda: flower.FedAvgM(server_momentum=0.9),
    "FedAdagrad": flower.FedAdagrad,
    "FedMedian": flower.FedMedian,
}
DELTAS = np.random.default_rng(0).normal(0.3, 0.3, (6, CLIENT_COUNT, PARAMETER_COUNT))  # for each of 6 rounds


def wrap_to_pi(angles):
    return np.angle(np.exp(1j * angles))


def compute_arc_distance(first, second):
    return np.abs(wrap_to_pi(np.asarray(first, float) - second))


def run_adapter(name, initial_parameters, angle_count, deltas=DELTAS):
    """Return the final parameters of qrl-fed's adapter, with clients that add `deltas`."""
    network = Network(CLIENT_COUNT)
    LocalGrid(network, list)  # sets the identity under which messages are made
    settings = {"aggregator": name} if name in NAMED_STRATEGIES else {"strategy": CUSTOM_STRATEGIES[name]()}
    config = build_small_config(clients=CLIENT_COUNT, **settings)
    strategy = select_strategy_class(config)(config, network, np.float32(initial_parameters), angle_count)
    for server_round, round_deltas in enumerate(deltas, 1):
        updates = []
        for client, job in strategy.configure_train(server_round, ()).jobs.items():
            parameters = job.parameters + round_deltas[client]
            if angle_count:
                parameters = wrap_to_pi(parameters)
            updates.append(ClientUpdate(client, 0, job.parameters, parameters, 1 + client))
        strategy.aggregate_train(server_round, updates)
    return strategy.get_policy_parameters()[0]


def run_flower_loop(name, initial_parameters):
    """Return the final parameters of Flower's `Strategy.start`, with clients that add `DELTAS`."""
    weight_key = "size" if name == "FedAvg" else "num-examples"

    def handle_messages(messages):
        for message in messages:
            client = message.metadata.dst_node_id - FIRST_NODE_ID
            server_round = message.content["config"]["server-round"]
            parameters = message.content["arrays"]["w"].numpy() + DELTAS[server_round - 1, client]
            metrics = MetricRecord({weight_key: 1 if "krum" in name else 1 + client})
            content = RecordDict({"arrays": ArrayRecord({"w": Array(parameters)}), "metrics": metrics})
            yield Message(content, reply_to=message)

    strategy = (NAMED_STRATEGIES | CUSTOM_STRATEGIES)[name]()
    strategy.fraction_evaluate = 0.0
    grid = LocalGrid(Network(CLIENT_COUNT), handle_messages)
    with mock.patch("gc.collect"):  # Bulyan calls it for each reply, and each call scans every object of the session
        result = strategy.start(grid, ArrayRecord({"w": Array(initial_parameters)}), len(DELTAS))
    return result.arrays["w"].numpy()


@pytest.mark.parametrize("name", [*NAMED_STRATEGIES, *CUSTOM_STRATEGIES])
def test_adapter_matches_flower_on_linear_parameters_and_is_equivariant_on_angles(name):
    initial_parameters = np.array([-3.1, 0, 1, 2.5, 3.1])
    expected = run_flower_loop(name, initial_parameters)
    assert run_adapter(name, initial_parameters, angle_count=0) == pytest.approx(expected, abs=1e-5)
    for rotation in (0, 1.0, -2.9):
        angles = run_adapter(name, wrap_to_pi(initial_parameters + rotation), angle_count=PARAMETER_COUNT)
        assert compute_arc_distance(angles, expected + rotation).max() < 1e-5
        assert abs(angles).max() <= np.float32(np.pi)


@pytest.mark.parametrize("name", ["krum", "multikrum", "bulyan", "FedAvg", "FedMedian"])
def test_aggregate_does_not_split_updates_across_pi(name):
    reference = run_adapter(name, np.zeros(PARAMETER_COUNT), PARAMETER_COUNT, DELTAS[:1])
    rotated = run_adapter(name, np.zeros(PARAMETER_COUNT), PARAMETER_COUNT, DELTAS[:1] + 2.8)
    assert compute_arc_distance(rotated, reference + 2.8).max() < 1e-5


@pytest.mark.parametrize("name", ["krum", "multikrum", "bulyan"])
def test_robust_rule_ignores_two_byzantine_clients_with_the_largest_weights(name):
    deltas = np.full((1, CLIENT_COUNT, PARAMETER_COUNT), 0.1)
    deltas[0, -2:] = 2
    assert run_adapter(name, np.zeros(PARAMETER_COUNT), PARAMETER_COUNT, deltas) == pytest.approx(0.1, abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [{"aggregator": "fedadam"}, {"aggregator": "fedyogi", "buffer": 2, "links": {"nb-iot": 1}, "server_rate": 0.05}],
)
def test_named_strategy_resumes_bit_identically(tmp_path, settings):
    with pytest.raises(KeyboardInterrupt), open_run(tmp_path) as run_directory:
        run_small_simulation(run_directory, make_interrupt_callback(2), rounds=4, **settings)
    with open_run(tmp_path, resume=True) as run_directory:
        assert get_deterministic_fields(
            run_small_simulation(run_directory, rounds=4, **settings)
        ) == get_deterministic_fields(run_small_simulation(rounds=4, **settings))


def test_strategy_object_warns_at_the_start_that_it_cannot_be_resumed(tmp_path):
    with pytest.warns(match="cannot be resumed"), pytest.raises(KeyboardInterrupt), open_run(tmp_path) as run_directory:
        run_small_simulation(run_directory, make_interrupt_callback(2), strategy=flower.FedAvg())
    with pytest.raises(InputError, match="cannot be resumed"), open_run(tmp_path, resume=True) as run_directory:
        run_small_simulation(run_directory, strategy=flower.FedAvg())


def test_strategy_object_samples_reproducibly_without_global_side_effects(capfd):
    rng_state = random.getstate()
    result, repeated_result = (run_small_simulation(strategy=flower.FedAvg(fraction_train=0.5)) for _ in range(2))
    assert get_deterministic_fields(result) == get_deterministic_fields(repeated_result)
    assert [(len(record["clients"]), record["episodes"]) for record in result["rounds"][1:]] == [(3, 6)] * 3
    assert result["config"]["strategy"] == "FedAvg(fraction_train=0.5)"
    assert random.getstate() == rng_state
    assert capfd.readouterr().err == ""


def test_fedprox_sets_the_proximal_term_and_reduces_client_drift():
    def compute_spread(result):
        return compute_arc_distance(result["client_angles"], np.array(result["parameters"])).mean()

    # Flower's mean is Euclidean and the default strategy's is circular, so only the clients' replies are equal.
    fedprox_result = run_small_simulation(rounds=1, strategy=flower.FedProx(proximal_mu=5.0))
    assert fedprox_result["client_angles"] == run_small_simulation(rounds=1, proximal=5.0)["client_angles"]
    assert compute_spread(fedprox_result) < compute_spread(run_small_simulation(rounds=1)) / 2


def test_bulyan_leaves_the_model_unchanged_with_too_few_replies_and_records_it():
    reply_with_delta = make_stub_client(lambda _: 0.1)

    def handle_request(message, request, codec):
        return reply_with_delta(message, request, codec) if request.client < 2 or request.round == 3 else None

    stub_run = run_with_stub_clients(handle_request, aggregator="bulyan")
    assert stub_run.parameters - stub_run.initial_parameters == pytest.approx(0.1, abs=1e-5)
    assert [record["kept_model"] for record in stub_run.rounds[1:]] == [True, True, False]


@pytest.mark.parametrize(
    ("strategy_class", "equivalent_settings"),
    [(FedAvg, {}), (FedBuff, {"buffer": 1}), (LocalOnlyStrategy, {"mode": "local"})],
)
def test_built_in_strategy_class_matches_the_settings_that_select_it(strategy_class, equivalent_settings):
    stub_client = make_stub_client(lambda request: 0.1 * (request.client + 1))
    stub_run = run_with_stub_clients(stub_client, strategy=strategy_class)
    expected_run = run_with_stub_clients(stub_client, **equivalent_settings)
    assert np.array_equal(stub_run.policies, expected_run.policies)
    assert stub_run.rounds == expected_run.rounds


class EvenClientsFedAvg(FedAvg):
    def sample_clients(self, server_round, busy_clients):
        return [client for client in super().sample_clients(server_round, busy_clients) if client % 2 == 0]


def test_subclass_of_fedavg_trains_and_is_stored_by_name(tmp_path):
    with pytest.warns(match="cannot be resumed"), open_run(tmp_path) as run_directory:
        result = run_small_simulation(run_directory, strategy=EvenClientsFedAvg)
    assert [record["clients"] for record in result["rounds"][1:]] == [[0, 2, 4]] * 3
    assert "EvenClientsFedAvg" in result["config"]["strategy"]
    assert qrl_fed.load_policy(tmp_path).parameters.tolist() == result["parameters"]


class DivergingStrategy(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        return ArrayRecord([np.full(20, np.nan)]), None


class UnknownClientFedAvg(FedAvg):
    def sample_clients(self, server_round, busy_clients):
        return [99]


class TruncatingFedAvg(FedAvg):
    def aggregate_train(self, server_round, updates):
        self.parameters = self.parameters[:3]


class FailingMixin:
    def aggregate_train(self, server_round, replies):
        if server_round == 2:
            raise KeyError("loss")
        return super().aggregate_train(server_round, replies)


class FailingFedAvg(FailingMixin, FedAvg):
    pass


class FailingFlowerStrategy(FailingMixin, flower.FedAvg):
    pass


@pytest.mark.parametrize("strategy", [FailingFedAvg, FailingFlowerStrategy()], ids=["subclass", "flower"])
def test_strategy_error_names_the_strategy_and_round_and_keeps_the_checkpoint(tmp_path, strategy):
    saved_files = {}

    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.suffix in (".msgpack", ".jsonl")}

    with (
        pytest.warns(match="cannot be resumed"),
        pytest.raises(InputError, match=r"strategy Failing.* round 2, in aggregate_train: KeyError: 'loss'") as caught,
        open_run(tmp_path) as run_directory,
    ):
        run_small_simulation(run_directory, lambda _: saved_files.update(read_files()), strategy=strategy)
    assert isinstance(caught.value.__cause__, KeyError)
    assert saved_files
    assert read_files() == saved_files


def test_server_side_clipping_accepts_zero_updates():
    strategy = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0, 1, 6)
    stub_run = run_with_stub_clients(make_stub_client(lambda _: 0), strategy=strategy, bits=32)
    assert stub_run.parameters == pytest.approx(stub_run.initial_parameters, abs=1e-6)


class BlockingStrategy(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        while len(grid.get_node_ids()) < 100:
            pass


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"strategy": flower.FedAvg(), "privacy_epsilon": 8}, "voids the guarantee"),
        ({"strategy": FedAvg, "privacy_epsilon": 8}, "voids the guarantee"),
        ({"aggregator": "krum", "privacy_epsilon": 8}, "privacy_epsilon unset"),
        ({"strategy": flower.FedAvg(), "aggregator": "median"}, "strategy unset"),
        ({"strategy": "FedAvg"}, "give an object"),
        ({"strategy": flower.FedAvg}, "not its class"),
        ({"strategy": FedAvg(build_small_config(), Network(6), np.zeros(20), 20)}, "not an instance"),
        ({"strategy": legacy.FedAvgM()}, "legacy API.*from flwr.serverapp.strategy import FedAvgM"),
        ({"strategy": legacy.FaultTolerantFedAvg}, "legacy API.*import FedAvg`"),
        ({"strategy": flower.DifferentialPrivacyServerSideFixedClipping(legacy.FedAvg(), 1, 1, 6)}, "legacy API"),
        ({"strategy": UnknownClientFedAvg}, "UnknownClientFedAvg.* round 1.*client 99"),
        ({"strategy": TruncatingFedAvg}, "TruncatingFedAvg.* round 1.*shape"),
        ({"strategy": dict}, "is not a strategy"),
        ({"strategy": CustomFlowerStrategy}, "is not a strategy"),
        ({"strategy": flower.FedAvg(min_available_nodes=7)}, "waits for 7 clients"),
        ({"strategy": flower.DifferentialPrivacyClientSideFixedClipping(flower.FedAvg(), 1, 1, 6)}, "clipping_norm"),
        ({"strategy": flower.FedProx(proximal_mu=1.0), "proximal": 2}, "proximal-mu"),
        ({"strategy": flower.QFedAvg(0.1)}, "train_loss"),
        ({"strategy": flower.FedXgbBagging()}, "XGBoost trees"),
        ({"strategy": flower.FedXgbCyclic()}, "XGBoost trees"),
        ({"strategy": flower.FedAvg(fraction_train=0)}, "no client would train"),
        ({"strategy": DivergingStrategy()}, "one array of"),
        ({"strategy": BlockingStrategy()}, "waits for more"),
        ({"aggregator": "bulyan", "per_round": 2}, "needs 3 clients"),
        ({"aggregator": "fedadm"}, "'fedadam'"),
        ({"server_rate": 0.1}, "fedadam"),
    ],
)
def test_unsupported_strategy_settings_are_rejected(monkeypatch, settings, expected_error):
    monkeypatch.setattr(flower_strategies, "NODE_POLL_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(InputError, match=expected_error):
        run_with_stub_clients(make_stub_client(lambda _: 0.1), **settings)
