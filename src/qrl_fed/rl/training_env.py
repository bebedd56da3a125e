"""A client's environment with Gymnasium's `reset` and `step`, for a learner in plain Python."""

from concurrent.futures import CancelledError
from operator import index

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.jit import compiled
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.rl.environment import Environment, reset, step
from qrl_fed.rl.rollout import Rollout, allocate_rollout, read_observation

Info = dict[str, np.ndarray]


class TrainingEnv:
    """The episodes of one client in one round, on any task. They run one at a time, and their seeds are fixed.

    An observation is a new float32 array of shape (feature_count,), normalised as the model expects. If the environment
    masks actions, `info["action_mask"]` is a bool array of shape (action_count,). Otherwise `info` is empty.

    Attributes:
        step_count: The steps taken in this round.
        returns: The sum of the rewards of each episode that has started.
    """

    def __init__(
        self, env: Environment, spec: ModelSpec, episode_count: int, reward_scale: float, rng: np.random.Generator
    ) -> None:
        self.step_count = 0
        self.returns: list[float] = []
        self._env = env
        self._rollout = allocate_rollout(spec, env, 1)
        self._feature_count = len(spec.features)
        self._action_count = len(spec.actions)
        self._episode_count = episode_count
        self._reward_scale = reward_scale
        self._rng = rng
        self._column = np.zeros(len(self._rollout.raw_features), np.float32)  # the features, and then any mask
        self._mask = self._column[self._feature_count :]
        self._is_running = False

    def reset(self) -> tuple[np.ndarray, Info]:
        """Start the next episode.

        Returns:
            The first observation, and `info`.

        Raises:
            InputError: If the job's `episode_count` episodes have all been started.
        """
        if len(self.returns) == self._episode_count:
            raise InputError(f"this round has job.episode_count = {self._episode_count} episodes, and all have started")
        self._rollout.episodes[0] = len(self.returns)
        self.returns.append(0.0)
        self._is_running = _start_episode(self._env, self._rollout, self._column, self._rng)
        return self._get_observation()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        """Take an action.

        Args:
            action: The index of one of the model's outputs.

        Returns:
            The next observation, the unscaled reward, `terminated`, `truncated` and `info`.

        Raises:
            InputError: If no episode is in progress, or `action` is out of range or masked.
        """
        if self._rollout.stop_flag[0]:
            raise CancelledError
        if not self._is_running:
            raise InputError("no episode is in progress: call env.reset() before env.step()")
        action = index(action)
        if not 0 <= action < self._action_count:
            raise InputError(f"action must be from 0 to {self._action_count - 1}, not {action}")
        if len(self._mask) and not self._mask[action]:
            raise InputError(f'action {action} is forbidden by info["action_mask"]')
        reward, discount, is_done = _advance_episode(self._env, self._rollout, self._column, action)
        reward /= self._reward_scale
        self.step_count += 1
        self.returns[-1] += reward
        self._is_running = not is_done
        terminated = is_done and not discount
        observation, info = self._get_observation()
        return observation, reward, terminated, is_done and not terminated, info

    def _get_observation(self) -> tuple[np.ndarray, Info]:
        info = {"action_mask": self._mask > 0} if len(self._mask) else {}
        return self._column[: self._feature_count].copy(), info


@compiled
def _start_episode(env: Environment, rollout: Rollout, obs: np.ndarray, rng: np.random.Generator) -> bool:
    reset(env, rollout.episodes[0], rng)
    return read_observation(env, rollout, 0, obs)


@compiled
def _advance_episode(env: Environment, rollout: Rollout, obs: np.ndarray, action: int) -> tuple[float, float, bool]:
    """Apply `action`. If the episode has no final observation, `obs` keeps the previous one."""
    outcome = step(env, rollout.episodes[0], action)
    read_observation(env, rollout, 0, obs)
    return outcome
