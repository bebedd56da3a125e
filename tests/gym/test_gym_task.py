"""Training, storing, resuming and deploying on Gymnasium environments."""

import json
import os
import signal
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from devices.programs import ProcessLauncher, find_free_port
from gymnasium.spaces import Box, Dict, Discrete, Text
from server.federation import get_deterministic_fields
from toy import Signs

import qrl_fed
from qrl_fed import InputError
from qrl_fed.common.rng import make_rng
from qrl_fed.config import build_config
from qrl_fed.protocol.messages import RunSetup
from qrl_fed.qmodel.model import build_model
from qrl_fed.report.html import render_page
from qrl_fed.rl.replay import DISCOUNT, REWARD, STATE
from qrl_fed.rl.trainer import train_round
from qrl_fed.runtime.devices import fleet
from qrl_fed.tasks.gym.seeds import SEED_RANGES
from qrl_fed.tasks.gym.server import GymServerTask, build_gym_spec
from qrl_fed.tasks.gym.variants import EnvVariants

simulate = partial(qrl_fed.simulate, progress=False)
CARTPOLE_SETTINGS = {"env": "CartPole-v1", "rounds": 3, "episodes": 40, "eval_episodes": 10}
LAKE_VARIANTS = [{"desc": ["SF", "HG"], "is_slippery": False}, {"desc": ["SF", "FG"], "is_slippery": False}]


class StepCounterEnv(gymnasium.Env):
    """The observation is the step count and each reward is 1. It terminates after `length` steps, if that is set."""

    def __init__(self, length=None, observation_space=None, action_space=None):
        self.observation_space = observation_space or Box(0, np.inf, (1,))
        self.action_space = action_space or Discrete(2)
        self.length = length

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return self.get_observation(), {}

    def get_observation(self):
        return np.full(self.observation_space.shape, self.step_count)

    def step(self, action):
        self.step_count += 1
        return self.get_observation(), 1.0, self.step_count == self.length, False, {}


def test_one_step_env_is_learned_and_stored_policy_returns_env_actions(tmp_path):
    result = simulate(out=tmp_path, env=Signs, rounds=8, episodes=800)
    assert result["baselines"]["random"]["return"] < 0.65
    assert result["rounds"][-1]["return"] == -result["rounds"][-1]["cost"] > 0.9
    assert result["rounds"][-1]["episode_return"] == pytest.approx(0.75, abs=0.1)  # unscaled, with exploration
    policy = qrl_fed.load_policy(tmp_path)
    assert policy.act([-0.8]) == 5
    assert policy.act([[0.8], [-0.5]]).tolist() == [6, 5]
    with pytest.raises(InputError, match=r"shape \(1,\)"):
        policy.act([1, 2])
    with pytest.raises(InputError, match="cannot cut GPS logs"):
        policy.stream()
    assert "qrl_fed.simulate(env=Signs, " in render_page([tmp_path])


@pytest.mark.parametrize(
    "settings",
    [
        CARTPOLE_SETTINGS,
        {"env": "FrozenLake-v1", "client_envs": LAKE_VARIANTS, "rounds": 6, "episodes": 400, "discount": 0.5},
    ],
)
def test_score_matches_a_gymnasium_rollout_of_the_stored_policy(tmp_path, settings):
    result = simulate(out=tmp_path, **settings)
    policy = qrl_fed.load_policy(tmp_path)
    config = build_config(**settings)
    seeds = make_rng(0, "scoring").integers(2**30, 2**31, config.eval_episodes).tolist()
    returns = []
    for kwargs in config.client_envs or [{}]:
        env = gymnasium.make(config.env, **kwargs)
        total_reward = 0
        for seed in seeds:
            observation, _ = env.reset(seed=seed)
            is_done = False
            while not is_done:
                observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
                total_reward += reward
                is_done = terminated or truncated
        returns.append(total_reward / len(seeds))
    assert result["returns"] == pytest.approx(returns)
    assert (result["rounds"][-1]["return"], result["rounds"][-1]["worst_return"]) == (np.mean(returns), min(returns))
    assert max(returns) > 0
    for text in (render_page([tmp_path]), render_page([tmp_path, tmp_path])):
        assert config.env in text
        assert "taxi" not in text.split("</style>")[1]


def collect_transitions(env):
    """Train for one episode, and return the rows of the replay buffer."""
    config = build_config(env=env, scales={}, reward_scale=0.5, discount=0.75)
    model = build_model(build_gym_spec(config), config)
    variants = EnvVariants(config)
    server_task = GymServerTask(config, model, variants)
    setup = RunSetup(
        task="gym",
        spec=model.spec,
        backend={},
        learner={"discount": config.discount},
        task_payload=server_task.task_payload,
        counts=True,
    )
    make_environment = partial(variants.open_task(0, setup, model).make_environment, context=[])
    rng = np.random.default_rng(0)
    train_result = train_round(
        model, config, make_environment, model.init_parameters(rng), None, server_round=1, episode_count=1, rng=rng
    )
    return train_result.state["replay"]


def test_truncation_bootstraps_and_termination_does_not():
    terminated = collect_transitions(partial(StepCounterEnv, 3))
    truncated = collect_transitions(lambda: gymnasium.wrappers.TimeLimit(StepCounterEnv(), 3))
    assert terminated[:, DISCOUNT].tolist() == [0.75, 0.75, 0]
    assert truncated[:, DISCOUNT].tolist() == [0.75] * 3
    assert truncated[:, [REWARD, STATE, STATE + 1]].tolist() == [[0.5, 0, 1], [0.5, 1, 2], [0.5, 2, 3]]


@pytest.mark.parametrize(("mode", "expected_steps"), [("federated", 2 * (2 + 5 + 2)), ("centralised", 3 * (2 + 5))])
def test_each_client_trains_on_its_assigned_variant(mode, expected_steps):
    result = simulate(
        env=StepCounterEnv, client_envs=[{"length": 2}, {"length": 5}], clients=3, episodes=6, rounds=1, mode=mode
    )
    assert (result["rounds"][1]["steps"], result["returns"]) == (expected_steps, [2, 5])


def test_features_and_actions_may_outnumber_qubits():
    config = build_config(env=partial(StepCounterEnv, 2, Box(0, 1, (2, 6)), Discrete(10)))
    model = build_model(build_gym_spec(config), config)
    assert len(model.live_features) == 12
    assert len({readout.terms for readout in model.circuit.readouts}) == 10
    encoded_states = EnvVariants(
        build_config(env=partial(StepCounterEnv, observation_space=Discrete(500)))
    ).spaces.encode(np.arange(500))
    assert len(np.unique(encoded_states, axis=0)) == 500


@pytest.mark.parametrize(
    "settings",
    [
        {"aggregator": "fedadam", "proximal": 0.1},
        {"privacy_epsilon": 8, "devices": {"pi-4": 1}, "dropout": 0.2},
        {"buffer": 2, "links": {"nb-iot": 1}, "hostile": 0.25, "shots": 64},
    ],
)
def test_run_resumes_without_settings_on_a_different_worker_count(tmp_path, settings):
    with pytest.raises(KeyboardInterrupt):
        simulate(out=tmp_path, on_round=interrupt_after_round_one, workers=1, **CARTPOLE_SETTINGS | settings)
    resumed = simulate(out=tmp_path, resume=True)
    assert get_deterministic_fields(resumed) == get_deterministic_fields(
        simulate(workers=3, **CARTPOLE_SETTINGS | settings)
    )
    assert resumed["parameters"] != simulate(**CARTPOLE_SETTINGS | settings | {"rounds": 0})["parameters"]


def interrupt_after_round_one(record):
    if record["round"] == 1:
        raise KeyboardInterrupt


def test_scenario_and_run_files_never_import_modules(tmp_path, monkeypatch):
    (tmp_path / "custom_envs.py").write_text("import gymnasium, toy\ngymnasium.register('Signs-v0', toy.Signs)")
    (tmp_path / "s.toml").write_text('env = "custom_envs:Signs-v0"')
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="would import custom_envs"):
        simulate(tmp_path / "s.toml")
    assert "custom_envs" not in sys.modules
    for name, env, message in (("id", "custom_envs:Signs-v0", "would import"), ("function", Signs, "give it again")):
        with pytest.raises(KeyboardInterrupt):
            simulate(out=tmp_path / name, env=env, rounds=2, on_round=interrupt_after_round_one)
        with pytest.raises(InputError, match=message):
            simulate(out=tmp_path / name, resume=True)
        assert len(simulate(out=tmp_path / name, resume=True, env=env)["rounds"]) == 3
    del sys.modules["custom_envs"]
    assert qrl_fed.load_policy(tmp_path / "id").act([0.5]) in (5, 6)
    assert "custom_envs" not in sys.modules


@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("in_training", [False, True])  # in the server's evaluation, or on a client's thread
def test_environment_exception_propagates_through_the_compiled_loop(error_type, in_training):
    finished_rounds = []

    class FailingEnv(Signs):
        def reset(self, seed=None, options=None):
            self.is_training = seed < SEED_RANGES[32].training_limit
            return super().reset(seed=seed)

        def step(self, action):
            if finished_rounds and self.is_training == in_training:
                if error_type is not KeyboardInterrupt:
                    raise error_type
                os.kill(os.getpid(), signal.SIGINT)
                finished_rounds.clear()
            return super().step(action)

    with pytest.raises((InputError, KeyboardInterrupt)) as error_info:
        simulate(env=FailingEnv, rounds=2, on_round=finished_rounds.append)
    assert type(error_info.value.__cause__ or error_info.value) is error_type


class InfiniteObservationEnv(StepCounterEnv):
    def get_observation(self):
        return [np.inf if self.step_count else 0]


SHARED_ENV = StepCounterEnv(2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "Pendulum-v1"}, "continuous actions"),
        ({"env": partial(StepCounterEnv, observation_space=Box(0, 255, (84, 84, 3), np.uint8))}, "images"),
        ({"env": partial(StepCounterEnv, observation_space=Dict(a=Text(5)))}, "Text observations"),
        ({"env": partial(StepCounterEnv, observation_space=Dict(a=Box(0, 1, (65,))))}, "flatten to 65 numbers"),
        ({"env": "CartPol-v1"}, "nearest is 'CartPole-v1'"),
        ({"env": ""}, "Gymnasium id"),
        ({"env": SHARED_ENV}, "a function that makes"),
        ({"env": lambda: SHARED_ENV}, "a new environment at each call"),
        ({"env": lambda: 3}, "not a gymnasium.Env"),
        ({"env": InfiniteObservationEnv}, "not an array of finite numbers"),
        ({"env": "CartPole-v1", "client_envs": [{"lenght": 1}]}, "lenght"),
        ({"env": "FrozenLake-v1", "client_envs": [{}, {"map_name": "8x8"}]}, "share one model"),
        ({"env": "FrozenLake-v1", "client_envs": LAKE_VARIANTS, "clients": 1}, "as many clients"),
        ({"env": "CartPole-v1", "scales": {"obs4": 2}}, "unknown feature"),
        ({"client_envs": LAKE_VARIANTS}, "needs the task for a Gymnasium environment"),
        *(
            ({"env": "CartPole-v1", key: value}, f"^{key} .* needs the task for GPS logs")
            for key, value in {
                "version": "C",
                "data": "x.csv",
                "centres": 5,
                "objective": "paper",
                "skip": True,
            }.items()
        ),
    ],
)
def test_unsupported_settings_raise_a_one_line_error(settings, message):
    with pytest.raises(InputError, match=message) as error_info:
        simulate(**settings)
    assert "\n" not in str(error_info.value)


def test_experiment_compares_returns(tmp_path):
    scenario = {
        "env": Signs,
        "seeds": [0, 1, 2, 4, 5, 6, 7],  # the untrained policy of seed 3 is already optimal
        "episodes": 800,
        "arms": {"none": {"rounds": 0}, "six": {"rounds": 6}},
    }
    experiment = qrl_fed.experiment(scenario, tmp_path, progress=False)
    assert min(run["last_return"] for run in experiment.runs if run["arm"] == "six") > 0.85
    page = (tmp_path / "report.html").read_text().split("</style>")[1]
    assert not [word for word in ("taxi", "cost", "blind rule") if word in page.lower()]
    trained_total = sum(run["last_return"] for run in experiment.runs if run["arm"] == "six")
    untrained_total = sum(run["last_return"] for run in experiment.runs if run["arm"] == "none")
    gain = (trained_total - untrained_total) / 7
    assert (experiment.tests[0]["difference"], experiment.tests[0]["wins"]) == (pytest.approx(gain), 7)
    assert "return is higher for “six”" in experiment.headline
    assert qrl_fed.experiment(scenario, tmp_path, resume=True, progress=False).runs == experiment.runs


def test_resume_rejects_a_different_factory_with_the_same_name(tmp_path):
    def make_env_factory(reward_factor):
        return lambda: gymnasium.wrappers.TransformReward(Signs(), lambda reward: reward_factor * reward)

    with pytest.raises(KeyboardInterrupt):
        qrl_fed.simulate(out=tmp_path, env=make_env_factory(1), rounds=2, on_round=interrupt_after_round_one)
    with pytest.raises(qrl_fed.InputError, match="another environment"):
        qrl_fed.simulate(out=tmp_path, env=make_env_factory(-1), resume=True)
    assert len(qrl_fed.simulate(out=tmp_path, env=make_env_factory(1), resume=True)["rounds"]) == 3


def test_device_uses_the_environment_from_its_command_line(tmp_path):
    fleet.init_fleet(root := tmp_path / "fleet", "127.0.0.1", find_free_port(), 2)
    with ProcessLauncher(tmp_path) as programs:
        server = programs.start(
            "server", root / "server", "--env", "CartPole-v1", "--rounds", 2, "--out", tmp_path / "run"
        )
        step_limit_setting = "client_envs=[{max_episode_steps = 3}]"
        programs.start("client", root / "device-1", "--env", "CartPole-v1", "--set", step_limit_setting)
        programs.start("client", root / "device-2", "--env", "FrozenLake-v1").wait_for_output(
            "the server's environment has 2 actions"
        )
        assert server.wait_for_exit() == 0, server.output
    last_record = json.loads((tmp_path / "run" / "result.json").read_text())["rounds"][-1]
    assert (last_record["clients"], last_record["steps"], last_record["refused"]) == (
        [0],
        3 * last_record["episodes"],
        {"failed": 1},
    )
