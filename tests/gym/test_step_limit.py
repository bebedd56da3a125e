"""Episodes end at a limit that qrl-fed enforces, and a run reports those that it truncated."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

import qrl_fed
from qrl_fed.config import build_config, build_env_settings
from qrl_fed.protocol.messages import RunSetup
from qrl_fed.qmodel.model import build_model
from qrl_fed.report.console import print_result
from qrl_fed.report.html import render_page
from qrl_fed.rl.trainer import train_round
from qrl_fed.tasks.gym.python_env import DONE
from qrl_fed.tasks.gym.server import GymServerTask, build_gym_spec
from qrl_fed.tasks.gym.variants import EnvVariants

simulate = partial(qrl_fed.simulate, progress=False, rounds=2, clients=1, episodes=2, eval_episodes=2)


class FinalRewardEnv(gymnasium.Env):
    """Its only reward comes at step `length`, where it terminates."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length, declared_limit=None):
        self.length = length
        if declared_limit:
            self._max_episode_steps = declared_limit

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return [0.5], {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == self.length
        return [0.5], float(terminated), terminated, False, {}


class IgnoreTruncation(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, False, info


def test_episode_may_exceed_an_unenforced_limit_attribute():
    result = simulate(env=partial(FinalRewardEnv, 21, declared_limit=20), rounds=4, batch=8)
    assert [record["steps"] for record in result["rounds"][1:]] == [42] * 4
    assert result["rounds"][-1]["return"] == 1
    assert "truncation" not in result


@pytest.mark.parametrize(
    ("make_env", "max_episode_steps", "expected_steps", "truncated"),
    [
        (lambda: FinalRewardEnv(1200), None, 1000, True),
        (lambda: FinalRewardEnv(1000), None, 1000, False),
        (lambda: FinalRewardEnv(1200), 1200, 1200, False),
        (lambda: FinalRewardEnv(1200, declared_limit=1500), None, 1200, False),
        (lambda: FinalRewardEnv(1200, declared_limit=1100), None, 1100, True),
        (lambda: TimeLimit(FinalRewardEnv(2000), 1500), None, 1500, False),
        (lambda: TimeLimit(FinalRewardEnv(50), 10), 20, 20, True),
        (lambda: TimeLimit(FinalRewardEnv(50), 10), 5, 5, True),
        (lambda: IgnoreTruncation(TimeLimit(FinalRewardEnv(50), 10)), None, 10, True),
    ],
)
def test_episode_ends_within_the_declared_steps(make_env, max_episode_steps, expected_steps, truncated):
    runner, max_steps = EnvVariants(build_config(env=make_env)).make_episode_runner([(0, 0)], max_episode_steps)
    runner.reset(0)
    step_count = 0
    while not runner.outcomes[0, DONE]:
        runner.step(0, 0)
        step_count += 1
    assert step_count == expected_steps <= max_steps
    assert runner.truncation_limits == ([expected_steps] if truncated else [])


def test_truncation_is_in_the_result_the_console_and_the_page(tmp_path, capsys):
    result = simulate(out=tmp_path, env=partial(FinalRewardEnv, 12), max_episode_steps=10)
    counts = {"policy": 2, "untrained": 2, "random": 100}
    stored_result = json.loads((tmp_path / "result.json").read_text())
    assert stored_result["truncation"] == {"step_limit": 10, "episodes": counts, "truncated": counts}
    assert result["rounds"][-1]["steps"] == 20
    print_result(result, tmp_path)
    for text in (capsys.readouterr().out, render_page([tmp_path])):
        assert "truncated at 10 steps: 2 of 2 with the trained policy" in text
        assert "Set max_episode_steps" in text


def test_device_takes_the_limit_from_the_task_payload():
    env = partial(FinalRewardEnv, 12)
    config = build_config(env=env, max_episode_steps=7)
    task = GymServerTask(config, build_model(build_gym_spec(config), config), EnvVariants(config))
    setup = RunSetup(
        task="gym", spec=task.model.spec, backend={}, learner={}, task_payload=task.task_payload, counts=True
    )
    device_task = EnvVariants(build_env_settings(env=env)).open_task(0, setup, task.model)
    rng = np.random.default_rng(0)
    make_environment = partial(device_task.make_environment, context=[])
    train_result = train_round(
        task.model,
        config,
        make_environment,
        task.model.init_parameters(rng),
        None,
        server_round=1,
        episode_count=3,
        rng=rng,
    )
    assert train_result.metrics.steps == 21
