"""An environment is checked before training, and each fault gets one line that names it."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from toy import Signs

import qrl_fed
from qrl_fed import InputError
from qrl_fed.config import build_config
from qrl_fed.storage.migrations import load_stored_config
from qrl_fed.tasks.gym.variants import EnvVariants

OBSERVATION = np.zeros(1, np.float32)


def make_env_class(base=Signs, **attributes):
    return type("CustomEnv", (base,), attributes)


def make_constant_step_env(*step_result):
    return make_env_class(step=lambda self, action: step_result)


def raise_multiline_error(self, *_):
    raise RuntimeError("first\nsecond")


FourValueEnv = make_constant_step_env(OBSERVATION, 1.0, True, {})
NoSeedEnv = make_env_class(reset=lambda self: (OBSERVATION, {}))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (make_env_class(type("Env", (), {"__module__": "gym.core"})), "old Gym API.* subclass gymnasium.Env"),
        (NoSeedEnv, "old Gym API.* reset must take the keywords seed"),
        (lambda: gymnasium.Wrapper(NoSeedEnv()), "old Gym API.* reset must take the keywords seed"),
        (make_env_class(reset=lambda self, seed: OBSERVATION), r"reset must return \(observation, info\).* old Gym"),
        (FourValueEnv, "step must return .* old Gym API"),
        (lambda: gymnasium.wrappers.ClipReward(FourValueEnv(), 0, 1), "old Gym API.* step must return"),
        (make_env_class(gymnasium.Env), "invalid action_space"),
        (make_env_class(observation_space=(1,)), "invalid observation_space"),
        (make_constant_step_env(np.zeros((1, 1)), 1.0, True, False, {}), r"shape \(1,\): .* shape \(1, 1\)"),
        (make_constant_step_env(OBSERVATION, None, True, False, {}), "reward must be a number .* not None"),
        (make_constant_step_env(OBSERVATION, np.nan, True, False, {}), "reward must be a number .* not nan"),
        (make_constant_step_env(OBSERVATION, "1", True, False, {}), "reward must be a number"),
        (make_constant_step_env(OBSERVATION, np.ones(1), True, False, {}), r"return reward.item\(\)"),
        (make_constant_step_env(OBSERVATION, 1, [False], False, {}), "terminated is a boolean"),
        (make_constant_step_env(OBSERVATION, 1, False, {}, False), "truncated is a boolean"),
        (make_constant_step_env(OBSERVATION, 1, True, False, [1]), "info is a dict"),
        (make_constant_step_env(OBSERVATION, 1, False, False, {"action_mask": [0, 0]}), "allows no action"),
        (make_constant_step_env(OBSERVATION, 1, False, False, {"action_mask": [1]}), r"with the shape \(2,\)"),
        (make_constant_step_env(OBSERVATION, 1, False, False, {"action_mask": [5, 6]}), "must hold 0 or 1"),
        (
            make_env_class(step=raise_multiline_error),
            r"step\([56]\), at step 1 after reset\(seed=0\), raised RuntimeError: first second \(test_env_checks.py",
        ),
        (make_env_class(close=raise_multiline_error), r"close\(\) raised RuntimeError"),
    ],
)
def test_faulty_environment_is_rejected_before_training(env, message):
    with pytest.raises(InputError, match=message) as error_info:
        EnvVariants(build_config(env=env))
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    "step_result",
    [
        ([3], 2, np.True_, 0, None),
        ((3.0,), np.float32(2), np.array([True]), None, {}),
        (np.array([3], np.uint8), np.array(2.0), 1, False, {"action_mask": None}),
    ],
)
def test_unambiguous_step_results_are_accepted(step_result):
    runner, _ = EnvVariants(build_config(env=make_constant_step_env(*step_result))).make_episode_runner([(0, 0)], None)
    runner.reset(0)
    runner.step(0, 0)
    assert (runner.observations.tolist(), runner.outcomes.tolist()) == ([[3]], [[2, 0, 1]])


class SeedRecordingEnv(Signs):
    def __init__(self, seeds):
        self.seeds = seeds

    def reset(self, seed=None, options=None):
        self.seeds.add(seed)
        return super().reset(seed=seed)


@pytest.mark.parametrize(("seed_bits", "training_limit"), [(32, 2**30), (64, 2**32)])
def test_seeds_fit_their_width_and_only_training_uses_the_lower_range(seed_bits, training_limit):
    def collect_seeds(rounds):
        seeds = set()
        env = partial(SeedRecordingEnv, seeds)
        qrl_fed.simulate(env=env, rounds=rounds, episodes=40, seed_bits=seed_bits, workers=1, progress=False)
        return seeds

    untrained_seeds = collect_seeds(0)
    training_seeds = collect_seeds(1) - untrained_seeds  # the last round repeats the seeds of round 0
    assert len(training_seeds) == 40
    assert max(training_seeds) < training_limit
    assert sum(training_limit <= seed < 2 ** (seed_bits - 1) for seed in untrained_seeds) == 100
    assert max(untrained_seeds) < 2 ** (seed_bits - 1)


def test_stored_run_without_the_settings_keeps_its_seeds_and_ignores_masks():
    config = load_stored_config({"env": "CartPole-v1", "learner": "dqn"}, "result.json")
    assert (config.seed_bits, config.action_masks) == (64, False)
