"""The default circuit, feature and reward scaling, and budgets for an environment."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import qrl_fed
from qrl_fed import InputError
from qrl_fed.config import build_config
from qrl_fed.qmodel.model import build_model
from qrl_fed.rl.trainer import get_learner
from qrl_fed.runtime.simulation import build_checked_model
from qrl_fed.server.step_budget import scale_episode_count
from qrl_fed.storage.migrations import load_stored_config
from qrl_fed.tasks.gym.server import GymServerTask, build_gym_spec
from qrl_fed.tasks.gym.variants import EnvVariants, decode_gym_payload


class ThermostatEnv(gymnasium.Env):
    """Action 1 is correct above 295 K. An episode has `length` steps."""

    def __init__(self, length=1, feature_count=1, action_count=2):
        self.observation_space = Box(290, 300, (feature_count,))
        self.action_space = Discrete(action_count)
        self.length = length

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.draw_observation(), {}

    def draw_observation(self):
        self.observation = self.np_random.uniform(290, 300, self.observation_space.shape).astype(np.float32)
        return self.observation

    def compute_reward(self, action):
        return float((action == 1) == (self.observation[0] > 295))

    def step(self, action):
        reward = self.compute_reward(action)
        self.step_count += 1
        return self.draw_observation(), reward, self.step_count == self.length, False, {}


class PenaltyEnv(ThermostatEnv):
    """Each step costs 2, except that the first costs 1,000."""

    def compute_reward(self, action):
        return -2.0 if self.step_count else -1000.0


def build_env_model(**settings):
    config = build_config(**settings)
    return build_model(build_gym_spec(config), config)


@pytest.mark.parametrize(
    ("env", "expected_qubits", "expected_parameters"),
    [("CartPole-v1", 4, 56), ("Acrobot-v1", 4, 56), ("MountainCar-v0", 3, 51), ("CliffWalking-v1", 4, 56)],
)
def test_default_circuit_fits_the_parameter_budget(env, expected_qubits, expected_parameters):
    model = build_env_model(env=env)
    assert (model.circuit.qubits, model.parameter_count) == (expected_qubits, expected_parameters)


@pytest.mark.parametrize(("feature_count", "layers"), [(1, None), (4, 1), (16, None), (24, 3), (64, None), (64, 8)])
def test_every_feature_reaches_an_output(feature_count, layers):
    model = build_env_model(env=partial(ThermostatEnv, feature_count=feature_count), layers=layers)
    assert model.live_features == list(range(feature_count))


def test_too_few_layers_are_refused():
    with pytest.raises(InputError, match="17 features need layers = 3"):
        build_env_model(env=partial(ThermostatEnv, feature_count=17), layers=2)


def test_observation_far_from_zero_is_centred_and_learned(tmp_path):
    result = qrl_fed.simulate(out=tmp_path, env=ThermostatEnv, rounds=8, episodes=800, progress=False)
    assert result["rounds"][-1]["return"] > 0.9
    policy = qrl_fed.load_policy(tmp_path)
    assert policy.model.spec.offsets == pytest.approx([295], abs=1)
    assert policy.act([[291], [299]]).tolist() == [0, 1]


def test_control_gets_the_same_features_as_the_circuit():
    inputs = []
    for model in ("circuit", "mlp4"):
        config = build_config(env=ThermostatEnv, model=model)
        task = GymServerTask(config, build_model(build_gym_spec(config), config), EnvVariants(config))
        inputs.append(task.model.spec.normalise_features(np.array([[290.0], [300.0]])).ravel())
    assert inputs[0].tolist() == inputs[1].tolist() == pytest.approx([-0.82, 0.82], abs=0.2)


def test_reward_scale_ignores_an_outlying_penalty():
    config = build_config(env=partial(PenaltyEnv, 3), discount=0.5)
    task = GymServerTask(config, build_model(build_gym_spec(config), config), EnvVariants(config))
    assert decode_gym_payload(task.task_payload).reward_scale == pytest.approx(1 / (2 + 1 + 0.5))


def test_episodes_adapt_to_the_step_budget_after_the_first_round():
    result = qrl_fed.simulate(env=partial(ThermostatEnv, 5), rounds=2, episodes=8, steps=200, progress=False)
    assert [(record["episodes"], record["steps"]) for record in result["rounds"][1:]] == [(8, 40), (40, 200)]


def test_understated_steps_cannot_raise_the_episodes_above_the_step_budget():
    config = build_config(env="CartPole-v1", episodes=8, steps=200)
    assert scale_episode_count(8, config, [{"steps": 1, "episodes": 1000}]) == 200


@pytest.mark.parametrize("settings", [{"episodes": 8}, {"privacy_epsilon": 8}, {"backend": "aer"}])
def test_step_budget_is_off_where_episodes_must_be_fixed(settings):
    assert build_config(env="CartPole-v1", **settings).steps is None


@pytest.mark.parametrize("settings", [{}, {"env": "CartPole-v1", "privacy_epsilon": 8}])
def test_step_budget_without_effect_is_refused(settings):
    with pytest.raises(InputError, match=r"^steps = 100 needs"):
        build_config(steps=100, **settings)


def get_rate_factor(config):
    client_settings = get_learner(config).adapt_to_clients(config, config.count_episode_shares(config.clients))
    return client_settings.learning_rate / config.learning_rate


@pytest.mark.parametrize(
    ("settings", "expected_factor"),
    [
        ({}, 1),
        ({"clients": 40}, 2),
        ({"clients": 1000, "episodes": 90}, 3),
        ({"clients": 40, "per_round": 5}, 1),
        ({"clients": 40, "mode": "local"}, 1),
        ({"env": "CartPole-v1", "clients": 64}, 4),
    ],
)
def test_learning_rate_grows_with_the_clients_that_share_a_round(settings, expected_factor):
    config = build_config(**settings)
    assert get_rate_factor(config) == pytest.approx(expected_factor)
    format_3_settings = config.model_dump(exclude={"reference_clients"})
    assert get_rate_factor(load_stored_config(format_3_settings, "a test")) == 1


@pytest.mark.parametrize(("env", "expected_floor"), [("CartPole-v1", -np.inf), ("FrozenLake-v1", -0.06)])
def test_default_advantage_margin_applies_only_to_discrete_observations(env, expected_floor):
    config = build_config(env=env)
    model = build_checked_model(config)
    rng = np.random.default_rng(0)
    instance = get_learner(config).build(model, config, model.init_parameters(rng), 1, rng)
    assert instance.predictor.floor == pytest.approx(expected_floor)
