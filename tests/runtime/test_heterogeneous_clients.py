"""`client_settings`, `score_clients`, `eval_envs` and `personalise_episodes`."""

import csv
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from qiskit_aer.noise import NoiseModel, ReadoutError

import qrl_fed
from qrl_fed.client.client_app import ClientContext, get_record, make_client_app
from qrl_fed.client.store import ClientStateStore
from qrl_fed.common.errors import InputError
from qrl_fed.config import build_backend_overrides, build_config
from qrl_fed.data.partition import compute_median_positions, partition_taxis
from qrl_fed.protocol.messages import RECORD_KEY, decode_setup
from qrl_fed.report.console import print_result
from qrl_fed.report.html import render_page
from qrl_fed.runtime import simulation
from qrl_fed.runtime.devices.client import open_device_data
from qrl_fed.runtime.grid import LocalGrid, make_node_context
from qrl_fed.storage.run_directory import RunDirectory
from qrl_fed.tasks.gym.server import GymServerTask
from qrl_fed.tasks.gym.variants import EnvVariants
from qrl_fed.tasks.trajectory.client_scorers import partition_validation_taxis
from qrl_fed.tasks.trajectory.preparation import prepare_data

CARTPOLE = {
    "env": "CartPole-v1",
    "layers": 1,
    "clients": 2,
    "rounds": 2,
    "episodes": 4,
    "batch": 8,
    "eval_episodes": 2,
    "max_episode_steps": 30,
}
TAXIS = {"taxis": 40, "clients": 2, "rounds": 1, "episodes": 2, "shots": 0}
POLICY_SEARCH = {key: value for key, value in CARTPOLE.items() if key != "batch"} | {
    "learner": "policy-search",
    "episodes": 8,
    "perturbation": 1,
}
LENGTHS = [{"length": 0.1}, {"length": 2.0}]
NOISY = {"noise": "eagle", "shots": 300, "mitigation": True}


def simulate(base=CARTPOLE, /, **settings):
    return qrl_fed.simulate(progress=False, workers=1, **base | settings)


class ConstantRewardEnv(gymnasium.Env):
    """Episodes of three steps, each of which gives `reward`."""

    def __init__(self, reward=1.0, action_count=2):
        self.reward = reward
        self.observation_space = gymnasium.spaces.Box(-1, 1, (2,))
        self.action_space = gymnasium.spaces.Discrete(action_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.observe(), {}

    def step(self, action):
        self.step_count += 1
        return self.observe(), self.reward, self.step_count == 3, False, {}

    def observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)


def make_constant_reward_env(**kwargs):
    return ConstantRewardEnv(**kwargs)


CONSTANT = CARTPOLE | {"env": make_constant_reward_env, "client_envs": [{"reward": 1}, {"reward": 2}]}


def interrupt_at_save(monkeypatch, save_number):
    """Make the checkpoint with this number fail, after the clients have stored their state for its round."""
    save_checkpoint = RunDirectory.save_checkpoint
    saves = []

    def save_or_interrupt(*arguments):
        saves.append(None)
        if len(saves) == save_number:
            raise KeyboardInterrupt
        save_checkpoint(*arguments)

    monkeypatch.setattr(RunDirectory, "save_checkpoint", save_or_interrupt)


@pytest.fixture
def exchanges(monkeypatch):
    """The records of each request and its reply, in the simulations of a test."""
    pairs = []
    deliver_messages = LocalGrid._deliver_messages

    def record_messages(grid, messages):
        deliver_messages(grid, messages)
        for message in messages:
            pairs.append((dict(get_record(message)), dict(get_record(grid._replies[message.metadata.message_id]))))

    monkeypatch.setattr(LocalGrid, "_deliver_messages", record_messages)
    return pairs


def test_each_client_trains_as_it_would_in_a_run_with_its_settings(exchanges):
    def collect_replies(**settings):
        exchanges.clear()
        simulate(mode="local", clients=3, **settings)
        return {(request["round"], request["client"]): reply for request, reply in exchanges}

    mixed = collect_replies(client_settings=[NOISY, {}])
    noisy = collect_replies(**NOISY)
    ideal = collect_replies()
    assert len(mixed) == 6
    for key, reply in mixed.items():
        assert noisy[key] != ideal[key]
        assert reply == (ideal if key[1] == 1 else noisy)[key]


def test_client_receives_only_its_own_back_end(exchanges):
    simulate(rounds=1, noise="eagle", mitigation=True, client_settings=[{"noise": "none"}, {"shots": 64}])
    backends = [decode_setup(request["setup"], "test").client_backends for request, _ in exchanges]
    settings = [(backend.settings.noise, backend.settings.mitigation, backend.settings.shots) for [backend] in backends]
    assert settings == [(None, False, 0), ("eagle", True, 64)]


def test_device_settings_replace_the_servers(exchanges):
    simulate(rounds=1, client_settings=[{"shots": 64}, {}])
    request, server_settings_reply = exchanges[0]
    simulate(rounds=1, **NOISY)
    _, expected = exchanges[2]

    def reply_on_device(**settings):
        client_data = open_device_data({"env": "CartPole-v1", **settings}, print)
        message = Message(RecordDict({RECORD_KEY: ConfigRecord(request)}), 2, "train")
        with closing(ClientStateStore()) as store:
            context = ClientContext(client_data.open_task, store, backend_overrides=build_backend_overrides(settings))
            return dict(get_record(make_client_app(lambda _: context)(message, make_node_context(2))))

    assert reply_on_device() == server_settings_reply
    assert reply_on_device(noise="eagle", shots="300", mitigation="true") == expected
    with pytest.raises(InputError, match="needs a noise model"):
        reply_on_device(mitigation="true")


def test_clock_charges_each_client_for_its_own_shots_and_noise():
    def compute_joules_per_circuit(**settings):
        record = simulate(rounds=1, devices={"pi-4": 1}, per_round=1, **settings)["rounds"][1]
        return record["clients"], record["joules"] / record["circuits"]

    [client], ideal_joules = compute_joules_per_circuit()
    joules = {}
    for name, entry in {"shots": {"shots": 300}, "noise": NOISY}.items():
        entries = [entry if index == client else {} for index in range(2)]
        _, joules[name] = compute_joules_per_circuit(client_settings=entries)
        assert compute_joules_per_circuit(client_settings=entries[::-1])[1] == pytest.approx(ideal_joules)
    joules_per_flop = 4.0 / 2e9
    assert joules["shots"] - ideal_joules == pytest.approx(300 * 4 * joules_per_flop)
    assert joules["noise"] > 2 * joules["shots"]


@pytest.mark.parametrize("base", [CARTPOLE, POLICY_SEARCH], ids=["DQN", "policy search"])
def test_run_resumes_during_personalisation_without_its_noise_object(base, tmp_path, monkeypatch):
    noise_model = NoiseModel()
    noise_model.add_all_qubit_readout_error(ReadoutError([[0.9, 0.1], [0.2, 0.8]]))
    settings = {"client_settings": [{"noise": noise_model}, {}], "score_clients": True, "personalise_episodes": 8}
    settings |= {"devices": {"pi-4": 1}, "buffer": 1, "episodes": 2}
    expected = simulate(base, **settings)
    interrupt_at_save(monkeypatch, save_number=6)
    with pytest.raises(KeyboardInterrupt):
        simulate(base, out=tmp_path, **settings)
    actual = qrl_fed.simulate(out=tmp_path, resume=True, progress=False)
    for key in ("parameters", "rounds", "personalisation"):
        assert actual[key] == expected[key]


def test_eval_envs_and_client_scores_use_their_own_environments():
    result = simulate(CONSTANT, clients=3, eval_envs=[{"reward": -1}, {"reward": -3}], score_clients=True)
    assert result["returns"] == [-3, -9]
    assert result["baselines"]["random"]["return"] == -6
    for record in result["rounds"]:
        assert (record["return"], record["worst_return"]) == (-6, -9)
        assert record["client_scores"] == [3, 6, 3]
        assert (record["client_return"], record["worst_client_return"]) == (4, 3)


def test_scoring_and_personalisation_leave_training_unchanged():
    expected = simulate(client_envs=LENGTHS)
    actual = simulate(client_envs=LENGTHS, eval_envs=[{"length": 5}], score_clients=True, personalise_episodes=2)
    assert actual["parameters"] == expected["parameters"]
    assert actual["rounds"][-1]["client_scores"] == expected["returns"]


def test_local_client_is_scored_with_its_own_policy(monkeypatch):
    def get_first_parameter(model, parameters, server_round):
        return float(parameters[0])

    monkeypatch.setattr(GymServerTask, "make_client_scorers", lambda _, count: [get_first_parameter] * count)
    result = simulate(mode="local", score_clients=True, rounds=1)
    initial_scores, final_scores = (record["client_scores"] for record in result["rounds"])
    assert initial_scores[0] == initial_scores[1]
    assert final_scores[0] == result["parameters"][0]  # the run stores the first client's policy
    assert final_scores[1] not in (final_scores[0], initial_scores[1])


def test_cartpole_takes_its_physical_constants_as_keywords():
    env = EnvVariants(build_config(env="CartPole-v1", client_envs=[{"length": 2, "masspole": 0.5}])).make_env(0)
    assert (env.unwrapped.length, env.unwrapped.polemass_length, env.unwrapped.total_mass) == (2, 1, 1.5)


@pytest.mark.parametrize("base", [CARTPOLE, TAXIS, POLICY_SEARCH], ids=["cartpole", "taxis", "policy search"])
def test_personalisation_trains_each_client_and_is_reported(base, exchanges, tmp_path, capsys):
    result = simulate(base, out=tmp_path, personalise_episodes=10, score_clients=True)
    personalisation = result["personalisation"]
    codec = qrl_fed.load_policy(tmp_path).model.codec
    for client, record in enumerate(personalisation["clients"]):
        requests = [request for request, _ in exchanges if request["client"] == client][base["rounds"] :]
        assert sum(request["episodes"] for request in requests) == 10
        assert codec.decode(requests[0]["parameters"]) == pytest.approx(result["parameters"], abs=1e-6)
        assert record["before"] == result["rounds"][-1]["client_scores"][client]
        assert record["parameters"] != pytest.approx(result["parameters"], abs=1e-4)
    assert result["timing"]["updates"] == sum(reply["updates"] for _, reply in exchanges)
    first, second = personalisation["clients"]
    assert first["parameters"] != second["parameters"]
    print_result(result, None)
    for text in (capsys.readouterr().out, render_page([tmp_path])):
        assert "personalised" in text
        assert f"{second['after']:.2f}"[:-1] in text


def test_step_budget_does_not_change_the_episodes_of_personalisation():
    result = simulate(CONSTANT, steps=60, personalise_episodes=4)
    assert result["rounds"][2]["episodes"] == 20
    assert [metrics["episodes"] for metrics in result["personalisation"]["rounds"]] == [4, 4]


def test_single_client_has_the_cost_of_all_the_validation_taxis():
    for record in simulate(TAXIS, clients=1, score_clients=True)["rounds"]:
        assert record["client_scores"] == pytest.approx([record["cost"]])


def test_validation_taxis_follow_the_clients_partition():
    config = build_config(taxis=100, clients=2, partition="district")
    data = prepare_data(config)
    frame = data.evaluator.frame
    _, validation = data.evaluator.split_logs

    def partition_validation(**settings):
        client_taxis = partition_taxis(data.logs, frame, config.model_copy(update=settings))
        return client_taxis, partition_validation_taxis(validation, data.logs, client_taxis, frame)

    client_taxis, shares = partition_validation()
    assert sorted(shares[0] + shares[1]) == list(range(len(validation.ids)))
    districts = np.array([compute_median_positions(data.logs, frame)[taxis].mean(axis=0) for taxis in client_taxis])
    for client, share in enumerate(shares):
        centre = compute_median_positions(validation, frame)[list(share)].mean(axis=0)
        assert np.linalg.norm(districts - centre, axis=1).argmin() == client
    _, shares = partition_validation(partition="skewed", skew=3)
    assert len(shares[0]) > 2 * len(shares[1])
    _, shares = partition_validation(partition="taxi")
    assert all(shares)


def test_experiment_reports_clients_and_personalisation(tmp_path):
    arms = {"global": {}, "personalised": {"personalise_episodes": 2, "client_settings": [{"shots": 300}]}}
    scenario = CONSTANT | {"score_clients": True, "seeds": [0], "arms": arms, "metrics": ["client_return"]}
    experiment = qrl_fed.experiment(scenario, out=tmp_path, workers=1, progress=False)
    assert experiment.tests[0]["metric"] == "client_return"
    assert [row["before_personalisation_client_return"] for row in experiment.runs] == [None, 4.5]
    assert [row["client_return_mean"] for row in experiment.arms[:2]] == [4.5, 4.5]
    with (tmp_path / "clients.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["round"], row["client"], row["score"], row["personalised_score"]) for row in csv.DictReader(file)]
    assert len(rows) == 2 * 3 * 2
    assert rows[-3:] == [("1", "1", "6.0", ""), ("2", "0", "3.0", "3.0"), ("2", "1", "6.0", "6.0")]
    assert "before personalisation" in render_page([tmp_path])
    assert qrl_fed.experiment(scenario, out=tmp_path, resume=True, progress=False).clients == experiment.clients


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client_settings": [{"layers": 2}]}, "can set only noise, shots, mitigation, not layers"),
        ({"client_settings": [{"shots": -1}]}, "client_settings cannot be -1"),
        ({"client_settings": [{"noise": "fake_unknown"}]}, "client_settings, entry 0"),
        ({"client_settings": [{}, {"mitigation": True}]}, "noise for the mitigation of entry 1"),
        ({"client_settings": [{}, {}, {"shots": 1}]}, "a client for each entry"),
        ({"client_settings": [{"shots": 1}], "mode": "centralised"}, "mode = 'federated' or 'local'"),
        ({"client_settings": [{"shots": 1}], "model": "linear", "layers": None}, "a neural network"),
        ({"score_clients": True, "secure": True, "clients": 3}, "secure = false"),
        ({"score_clients": True, "privacy_epsilon": 1}, "privacy_epsilon unset"),
        ({"personalise_episodes": 1, "secure": True, "clients": 3}, "secure = false"),
        ({"personalise_episodes": 1, "privacy_epsilon": 1}, "privacy_epsilon unset"),
        ({"personalise_episodes": 1, "mode": "local"}, "mode = 'federated'"),
        ({"eval_envs": [{"length": 0}]}, "length must be a number"),
        (CONSTANT | {"eval_envs": [{"action_count": 3}]}, "eval_envs must suit the model"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        simulate(**settings)


@pytest.mark.parametrize("key", ["score_clients", "personalise_episodes"])
def test_real_devices_are_not_scored(key):
    with pytest.raises(InputError, match=f"{key} is for a simulation"):
        simulation.build_checked_model(build_config(**{key: 1}), simulated=False)
