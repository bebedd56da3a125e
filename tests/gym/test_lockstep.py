"""Several episodes of a Gymnasium environment may be in progress at once."""

import gymnasium
import numpy as np
import pytest

from qrl_fed.config import build_config
from qrl_fed.qmodel.model import build_model
from qrl_fed.rl.rollout import run_greedy_episodes
from qrl_fed.tasks.gym.server import build_gym_spec
from qrl_fed.tasks.gym.variants import EnvVariants


@pytest.mark.parametrize(("lane_count", "expected_instance_count"), [(1, 2), (4, 4), (32, 12)])
def test_returns_do_not_depend_on_the_lane_count(lane_count, expected_instance_count):
    open_envs = []

    class TrackedEnv(gymnasium.Wrapper):
        def __init__(self, **kwargs):
            super().__init__(gymnasium.make("CartPole-v1", **kwargs))
            open_envs.append(self)

        def close(self):
            open_envs.remove(self)
            closed_envs.append(self)

    closed_envs = []
    config = build_config(env=TrackedEnv, client_envs=[{}, {"max_episode_steps": 9}])
    model = build_model(build_gym_spec(config), config)
    variants = EnvVariants(config)
    rng = np.random.default_rng(0)
    parameters = rng.uniform(-3, 3, model.parameter_count).astype(np.float32)
    plan = [(seed % 2, seed) for seed in range(12)]

    def compute_returns(episodes, lanes):
        runner, _ = variants.make_episode_runner(episodes, None)
        run_greedy_episodes(model, parameters, runner.make_compiled_env(), len(episodes), 0, rng, lanes)
        return runner.returns

    expected = [compute_returns([episode], 1)[0] for episode in plan]
    closed_envs.clear()
    assert compute_returns(plan, lane_count) == expected
    assert len(set(expected)) > 1
    assert (len(closed_envs), open_envs) == (expected_instance_count, [])
