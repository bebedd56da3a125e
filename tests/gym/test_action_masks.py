"""`info["action_mask"]` holds in exploration, greedy actions, TD targets, the random baseline and evaluation."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from scipy.special import log_softmax

import qrl_fed
from qrl_fed import InputError
from qrl_fed.config import build_config
from qrl_fed.qmodel.model import build_model, evaluate_model
from qrl_fed.rl.dqn import Dqn
from qrl_fed.rl.replay import allocate_batch
from qrl_fed.rl.replay_learner import train_step
from qrl_fed.rl.sac import Sac
from qrl_fed.rl.trainer import get_learner
from qrl_fed.tasks.gym.server import build_gym_spec

simulate = partial(qrl_fed.simulate, progress=False, workers=1, rounds=2, episodes=40, eval_episodes=20, batch=8)


class MaskedEnv(gymnasium.Env):
    """Each of 4 steps forbids one random action, and rewards the action's index. It reuses its mask's array."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(3, start=10)

    def __init__(self, convert_mask=np.asarray, forbidden_reward=None):
        self.convert_mask = convert_mask
        self.forbidden_reward = forbidden_reward
        self.mask = np.zeros(3, np.int8)

    def observe(self):
        self.mask[:] = self.step_count < 4  # the terminal state allows no action
        self.mask[self.np_random.integers(3)] = 0
        return self.np_random.uniform(-1, 1, 1), {"action_mask": self.convert_mask(self.mask)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.observe()

    def step(self, action):
        reward = action - 10 if self.mask[action - 10] else self.forbidden_reward  # None stops the run
        self.step_count += 1
        observation, info = self.observe()
        return observation, reward, self.step_count == 4, False, info


@pytest.mark.parametrize(
    ("settings", "convert_mask"),
    [({}, np.asarray), ({"learner": "dqn"}, list), ({"learner": "sac"}, partial(np.array, dtype=bool))],
)
def test_no_learner_takes_a_forbidden_action(settings, convert_mask):
    result = simulate(env=partial(MaskedEnv, convert_mask), **settings)
    assert result["baselines"]["random"]["return"] == pytest.approx(4, abs=0.5)
    assert 0 < result["rounds"][-1]["loss"] < 10


def test_policy_search_takes_no_forbidden_action():
    result = qrl_fed.simulate(env=MaskedEnv, learner="policy-search", rounds=2, workers=1, progress=False)
    assert result["rounds"][-1]["steps"] == 4 * result["config"]["episodes"]


def test_score_is_that_of_the_best_allowed_actions(tmp_path):
    seeds = []

    class RecordingEnv(MaskedEnv):
        def reset(self, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    result = simulate(out=tmp_path, env=RecordingEnv)
    policy = qrl_fed.load_policy(tmp_path)
    env = MaskedEnv()
    total_reward = 0
    for seed in seeds[-20:]:
        observation, info = env.reset(seed=seed)
        for _ in range(4):
            observation, reward, _, _, info = env.step(policy.act(observation, info["action_mask"]))
            total_reward += reward
    assert result["rounds"][-1]["return"] == pytest.approx(total_reward / 20)
    assert policy.act([[0.0]] * 3, np.eye(3)).tolist() == [10, 11, 12]
    for mask, message in (([0, 0, 0], "at least one action"), ([1, 1], r"shape \(3,\)")):
        with pytest.raises(InputError, match=message):
            policy.act([0.0], mask)


def test_masks_can_be_ignored():
    result = simulate(env=partial(MaskedEnv, forbidden_reward=-30), action_masks=False)
    assert result["baselines"]["random"]["return"] < -20
    assert result["rounds"][1]["episode_return"] < -20


def test_mask_that_the_check_did_not_see_is_rejected():
    class LateMaskEnv(MaskedEnv):
        def reset(self, seed=None, options=None):
            self.convert_mask = list if seed else lambda _: None
            return super().reset(seed=seed)

    with pytest.raises(InputError, match="appears only in some states"):
        simulate(env=partial(LateMaskEnv, forbidden_reward=0))


@pytest.mark.parametrize("settings", [{"learner": "dqn"}, {"learner": "sac"}, {"optimiser": "adam"}], ids=str)
def test_update_considers_only_allowed_actions(settings):
    config = build_config(env=MaskedEnv, batch=3, **settings)
    model = build_model(build_gym_spec(config), config)
    rng = np.random.default_rng(0)
    parameters = rng.uniform(-2, 2, model.parameter_count).astype(np.float32)
    learner = get_learner(config).build(model, config, parameters, 1, rng)
    outputs = evaluate_model(model.make_runner(1, 0), parameters[None], np.zeros((1, 1)), rng)[0, 0].astype(float)
    batch = allocate_batch(1, 3, 3, mask_size=3)
    batch.masks[:, :3] = batch.next_masks[:, :3] = 1 - np.eye(3)
    batch.actions[:] = [1, 2, 0]
    batch.discounts[:] = 1
    allowed_outputs = np.array([np.delete(outputs, action) for action in range(3)])

    if isinstance(learner, Sac):
        critic = learner.critic
        q_values = evaluate_model(critic.network, critic.parameters, np.zeros((1, 1)), rng)[0, 0]
        log_probabilities = log_softmax(learner.logit_scale * allowed_outputs, axis=1)
        soft_q_values = [np.delete(q_values, action) for action in range(3)]
        soft_q_values -= learner.entropy_coefficient / learner.reward_scale * log_probabilities
        train_step(learner, batch, rng)
        assert batch.targets == pytest.approx((np.exp(log_probabilities) * soft_q_values).sum(axis=1), abs=1e-4)
        return
    train_step(learner, batch, rng)
    if isinstance(learner, Dqn):
        assert batch.targets == pytest.approx(allowed_outputs.max(axis=1), abs=1e-5)
    else:
        advantages = config.advantage_weight * (outputs[batch.actions] - allowed_outputs.max(axis=1))
        assert batch.errors + batch.targets == pytest.approx(advantages, abs=1e-5)
        assert abs(learner.policy.optimiser.gradient).max() < 1
