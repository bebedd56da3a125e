"""Policy search: its reply, its server's step, and its combinations with the other settings."""

import math
from types import SimpleNamespace

import gymnasium
import msgpack
import numpy as np
import pytest
from flwr.serverapp import strategy as flower
from qiskit.primitives import StatevectorEstimator
from qmodel.test_estimator import ConstantEstimator
from server.federation import get_deterministic_fields, get_prepared_data, make_interrupt_callback

import qrl_fed
from qrl_fed import InputError
from qrl_fed.client import client_app
from qrl_fed.client.store import ClientStateStore
from qrl_fed.config import build_config
from qrl_fed.experiments.tuning import get_searched_keys
from qrl_fed.protocol.messages import TrainRequest
from qrl_fed.report.html import render_page
from qrl_fed.rl.gradient_learner import UPDATE_SCALE
from qrl_fed.rl.policy_search import PolicySearchLearner
from qrl_fed.rl.sign_codec import SignCodec, draw_directions, pack_signs
from qrl_fed.rl.trainer import train_round
from qrl_fed.runtime.simulation import build_checked_model, run_simulation
from qrl_fed.storage.run_directory import open_run
from qrl_fed.tasks.gym.spaces import extract_spaces
from qrl_fed.tasks.gym.variants import EnvVariants, GymPayload

LEARNER = PolicySearchLearner()


class SignSequence(gymnasium.Env):
    """Three to five steps, each of which rewards the action that matches the sign of the first feature."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = self.np_random.integers(3, 6)
        return self.draw_features(), self.make_info()

    def make_info(self):
        return {}

    def draw_features(self):
        self.features = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.features

    def step(self, action):
        reward = float(action == (self.features[0] > 0))
        self.remaining_steps -= 1
        return self.draw_features(), reward, self.remaining_steps == 0, False, self.make_info()


class MaskedSignSequence(SignSequence):
    """It has a third action, and forbids a different action in each step."""

    action_space = gymnasium.spaces.Discrete(3)

    def make_info(self):
        return {"action_mask": (np.arange(3) != self.remaining_steps % 3).astype(np.int8)}


gymnasium.register("SignSequence-v0", SignSequence)
SETTINGS = {"env": "SignSequence-v0", "learner": "policy-search", "layers": 2, "rounds": 4, "episodes": 16}


def build_search_config(**settings):
    return build_config(**SETTINGS | {"eval_episodes": 1, "workers": 1} | settings)


def run_search(**settings):
    return run_simulation(build_search_config(**settings)).result


@pytest.fixture
def replies(monkeypatch):
    """The list of each training request with its reply, before any masking or attack."""
    recorded = []
    train_client = client_app._train_client

    def train_and_record(client_context, setup, model, request, is_secure):
        recorded.append((request, train_client(client_context, setup, model, request, is_secure)))
        return recorded[-1][1]

    monkeypatch.setattr(client_app, "_train_client", train_and_record)
    return recorded


@pytest.fixture(scope="module")
def model():
    return build_checked_model(build_search_config())


@pytest.mark.parametrize("shots", [0, 512])
def test_parameters_do_not_depend_on_the_client_count(shots):
    results = [run_search(clients=client_count, shots=shots) for client_count in (1, 3, 4, 64)]
    assert all(result["parameters"] == results[0]["parameters"] for result in results)
    assert results[0]["parameters"] != run_search(rounds=0)["parameters"]
    assert [record["episodes"] for record in results[-1]["rounds"][1:]] == [16] * 4
    assert len({client for record in results[-1]["rounds"][1:] for client in record["clients"]}) > 16


def test_run_equals_an_independent_implementation(replies, model):
    result = run_search(clients=1, rounds=3, episodes=32)
    parameters = model.codec.decode(replies[0][0].parameters).astype(float)
    mean = 0
    mean_square = 0
    for step, (_, reply) in enumerate(replies, 1):
        codes = [(byte >> shift) & 3 for byte in reply.parameters for shift in (6, 4, 2, 0)]
        signs = np.array([{0: 0, 1: -1, 2: 1}[code] for code in codes])
        gradient = signs @ draw_directions(model, 0, range(16 * (step - 1), 16 * step))
        gradient /= np.linalg.norm(gradient)
        mean = 0.9 * mean + 0.1 * gradient
        mean_square = 0.999 * mean_square + 0.001 * gradient**2
        learning_rate = 0.08 * (1 - (step - 1) / 3)
        parameters += learning_rate * mean / (1 - 0.9**step) / (np.sqrt(mean_square / (1 - 0.999**step)) + 1e-9)
    assert result["parameters"] == pytest.approx(parameters, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "circuit", "layers": 2, "bits": 8, "seed": 100},
        {"mode": "centralised"},
        {"aggregator": "median"},
        {"aggregator": "fedadam", "model": "circuit", "layers": 2, "seed": 100},
        {"aggregator": "fedyogi", "model": "circuit", "layers": 2, "seed": 100},
        {"strategy": flower.FedAvgM(server_momentum=0.5)},
        {"buffer": 2, "links": {"lte": 1, "nb-iot": 1}},
        {"privacy_epsilon": 1000},
        {"aggregator": "trimmed", "trim": 0.25, "hostile": 0.25},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_policy_improves(settings):
    """Privacy and trimming weaken the gradient, so 16 rounds suffice for them only on a linear model."""
    common_settings = {"model": "linear", "layers": None, "rounds": 16, "learning_rate": 0.2, "eval_episodes": 20}
    result = run_search(**common_settings | settings)
    assert result["rounds"][-1]["return"] > result["baselines"]["random"]["return"] + 1


def test_circuit_takes_the_same_first_step_through_every_aggregator_and_privacy():
    """With one client and one pair, the aggregate must point along that pair's direction."""
    one_pair = {"clients": 1, "episodes": 2, "perturbation": 1, "seed": 4}
    initial_parameters = np.array(run_search(rounds=0, **one_pair)["parameters"])
    expected = run_search(rounds=1, **one_pair)["parameters"]
    assert abs(expected - initial_parameters) == pytest.approx(0.08, abs=1e-5)
    cases = [{"aggregator": name} for name in ("plain", "median", "trimmed", "fedadam", "fedyogi", "multikrum")]
    for settings in [*cases, {"privacy_epsilon": 1e6}]:
        assert run_search(rounds=1, **one_pair | settings)["parameters"] == pytest.approx(expected, abs=1e-5), settings


def test_flipping_clients_negate_the_step():
    initial_parameters = np.array(run_search(rounds=0)["parameters"])
    honest_step = run_search(rounds=1)["parameters"] - initial_parameters
    flipped_step = run_search(rounds=1, hostile=1)["parameters"] - initial_parameters
    assert honest_step.any()
    assert flipped_step == pytest.approx(-honest_step, abs=1e-6)


def test_local_clients_train_separate_policies(replies):
    run_search(mode="local", clients=2, rounds=3, episodes=32)
    assert len({request.parameters for request, _ in replies}) == 1 + 2 + 2


def test_reply_has_two_bits_for_each_pair_and_the_edge_model_charges_them(replies):
    result = run_search(clients=2, rounds=2, episodes=32, devices={"pi-4": 1})
    assert {len(reply.parameters) for _, reply in replies} == {2}
    assert result["model"]["reply_bits_per_episode"] == 1
    record = result["rounds"][2]
    assert record["circuits"] == record["steps"]
    messages = [message for exchange in replies[2:] for message in exchange]
    assert record["bytes"] == sum(len(msgpack.packb(list(message))) for message in messages)


def test_page_shows_neither_a_loss_nor_uploaded_parameters(tmp_path):
    qrl_fed.simulate(**SETTINGS, eval_episodes=1, workers=1, links={"lte": 1}, out=tmp_path, progress=False)
    page = render_page([tmp_path])
    assert "Return in training" in page
    assert "results of episodes" in page
    for phrase in ("Loss in training", "value network", "DQN", "sends back its parameters"):
        assert phrase not in page


def test_secure_run_equals_the_plain_run():
    assert run_search(secure=True, rounds=2)["parameters"] == run_search(rounds=2)["parameters"]


def test_private_reply_holds_only_the_step(replies, model):
    result = run_search(privacy_epsilon=4, rounds=1)
    assert result["privacy"]["epsilon"] <= 4
    assert len(replies) == 4
    for request, reply in replies:
        assert reply == type(reply)(reply.parameters)
        assert request.context[0] == 2 * request.client  # independent of the other clients
        step = model.codec.decode(reply.parameters) - model.codec.decode(request.parameters)
        assert abs(step).max() < 1.001 * UPDATE_SCALE


def test_device_hides_its_directions_from_a_secure_sum(model):
    """A server that knew each Δ could solve the sum for every client's signs."""
    config = build_search_config()
    payload = GymPayload(extract_spaces(SignSequence(), "SignSequence"), 1.0).to_bytes()
    setup = SimpleNamespace(
        task="gym", learner=config, task_payload=payload, critic=b"", counts=True, client_backends=()
    )
    device = client_app.ClientContext(EnvVariants(config).open_task, ClientStateStore())
    parameters = model.codec.encode(np.zeros(model.parameter_count))
    request = TrainRequest("run", 0, 1, 0, 32, [0.0, 1.0], parameters, b"")

    def count_distinct_replies(is_secure):
        return len({client_app._train_client(device, setup, model, request, is_secure) for _ in range(2)})

    assert count_distinct_replies(is_secure=False) == 1
    assert count_distinct_replies(is_secure=True) == 2
    device.store.close()


@pytest.mark.parametrize(
    "settings",
    [{"mode": "local"}, {"aggregator": "fedyogi"}, {"buffer": 2, "links": {"lte": 1, "nb-iot": 1}, "hostile": 0.25}],
    ids=lambda settings: ",".join(settings),
)
def test_resumed_run_is_bit_identical(tmp_path, settings):
    config = build_search_config(**settings)
    with pytest.raises(KeyboardInterrupt), open_run(tmp_path) as run_directory:
        run_simulation(config, run_directory, make_interrupt_callback(2))
    with open_run(tmp_path, resume=True) as run_directory:
        result = run_simulation(config, run_directory).result
    assert get_deterministic_fields(result) == get_deterministic_fields(run_search(**settings))


def test_exploration_widens_the_search_and_moves_to_the_better_episode(model):
    config = build_search_config(rounds=100_000)
    state = LEARNER.init_server_state(np.zeros(model.parameter_count))
    [direction] = draw_directions(model, 0, range(1))

    def apply_gradient(gradient):
        LEARNER.update_server_state(state, gradient, model, config, 1)
        return LEARNER.make_context(state, config, 1, 0)[1]

    perturbations = [apply_gradient(0 * direction) for _ in range(12)]
    assert perturbations == pytest.approx([min(0.15 * 1.3**count, 1.5) for count in range(1, 13)])
    assert apply_gradient(-direction / 16) == pytest.approx(0.15)
    assert state["parameters"] == pytest.approx(-1.5 * direction)
    apply_gradient(direction)  # the first gradient step ends the exploration phase
    assert apply_gradient(0 * direction) == pytest.approx(0.15)


@pytest.mark.parametrize("data", [b"", b"\0\0\0", b"\xc0\0", b"\0\1", "ab", None])
def test_invalid_reply_is_rejected(model, data):
    codec = SignCodec(np.zeros(model.parameter_count, np.float32), draw_directions(model, 0, range(5)), 0)
    valid_data = pack_signs(np.array([1, 0, -1, -1, 1]))
    assert codec.encode(codec.decode(valid_data)) == valid_data
    with pytest.raises(ValueError, match=r"wrong length|malformed"):
        codec.decode(data)


@pytest.mark.parametrize(
    ("episode_count", "context"), [(3, [0, 0.1]), (2, [0.1]), (2, [-1, 0.1]), (2, [0, math.nan]), (2, [0, 1e300])]
)
def test_invalid_request_is_refused(model, episode_count, context):
    arguments = (model, build_search_config(), None, np.zeros(model.parameter_count), None)
    with pytest.raises(InputError, match="must"):
        train_round(*arguments, server_round=1, episode_count=episode_count, rng=None, context=context)


@pytest.mark.parametrize(
    "settings",
    [
        {"discount": 0.5},
        {"batch": 8},
        {"optimiser": "adam"},
        {"reward_scale": 2},
        {"episodes": 7},
        {"secure": True, "episodes": 4},
        {"server_rate": 0.1, "aggregator": "fedadam"},
    ],
    ids=str,
)
def test_unused_setting_is_refused(settings):
    with pytest.raises(InputError, match=f"^{next(iter(settings))} = .* needs"):
        build_search_config(**settings)


def test_fedprox_is_refused_and_the_discount_is_not_tuned():
    with pytest.raises(InputError, match=r"^proximal = "):
        build_search_config(strategy=flower.FedProx(proximal_mu=0.1))
    assert get_searched_keys(build_search_config(), ()) == ["learning_rate", "init_range"]


def test_external_back_end_takes_one_job_for_each_step_of_the_longest_episode():
    batch_sizes = []

    class CountingEstimator(StatevectorEstimator):
        def run(self, pubs, *, precision=None):
            batch_sizes.extend(len(angles) for *_, angles in pubs)
            return super().run(pubs, precision=precision)

    def train_client(**settings):
        config = build_search_config(env=MaskedSignSequence, head=True, eval_shots=0, **settings)
        model = build_checked_model(config)
        variants = EnvVariants(config)

        def make_environment(episodes):
            runner, max_step_count = variants.make_episode_runner([(0, episodes.start)], None)
            return runner.make_compiled_env(), max_step_count

        arguments = (model, config, make_environment, model.init_parameters(np.random.default_rng(0)), None)
        return train_round(*arguments, server_round=1, episode_count=12, rng=None, context=[0, 0.5])

    result = train_client(backend=CountingEstimator())
    expected = train_client()
    assert any(expected.compact_reply)
    assert (result.compact_reply, result.metrics) == (expected.compact_reply, expected.metrics)
    assert len(batch_sizes) == 5
    assert sum(batch_sizes) == result.metrics.steps


@pytest.mark.parametrize("settings", [{"clients": 3}, {"clients": 9}, {"clients": 9, "privacy_epsilon": 4}], ids=str)
def test_job_estimate_is_exact_when_episodes_reach_the_step_limit(settings):
    estimator = ConstantEstimator()
    messages = []
    config = build_search_config(backend=estimator, shots=64, max_episode_steps=2, rounds=2, **settings)
    run_simulation(config, log=messages.append)
    job_count, circuit_count, shot_count = estimator.totals
    assert f"{job_count:,} jobs, of {circuit_count:,} circuits and {shot_count:,} shots" in messages[-1]


def test_recurrent_policy_trains_on_trajectories_with_spikes():
    config = build_config(taxis=40, version="C", learner="policy-search", rounds=2, episodes=12, workers=1)
    result = run_simulation(config, prepared_data=get_prepared_data()).result
    assert result["model"]["value_network_parameters"] == 0
    assert result["rounds"][2]["cost"] != result["rounds"][0]["cost"]


def test_experiment_totals_end_at_the_target_return():
    scenario = SETTINGS | {"links": {"lorawan": 1}, "deadline": 7200, "eval_episodes": 1, "workers": 1}
    rounds = run_search(links={"lorawan": 1}, deadline=7200)["rounds"]
    [early_run] = qrl_fed.experiment(scenario, target_return=0).runs
    [full_run] = qrl_fed.experiment(scenario, target_return=6).runs
    assert (early_run["target_round"], early_run["bytes"]) == (1, rounds[1]["bytes"])
    assert (full_run["target_round"], full_run["clock_seconds"]) == (None, rounds[4]["clock_seconds"])
    with pytest.raises(InputError, match="needs a simulated fleet"):
        qrl_fed.experiment(SETTINGS, target_return=0)
