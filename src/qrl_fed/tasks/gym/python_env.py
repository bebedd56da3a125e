"""Adapts Gymnasium environments to the compiled environment interface, which calls back into Python for each step."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.jit.callback import invoke_callback, make_callback
from qrl_fed.rl.environment import get_mask_size, observe, reset, step
from qrl_fed.tasks.gym.env_checks import close_env, make_call_error, parse_action_mask, parse_reset, parse_step
from qrl_fed.tasks.gym.spaces import Spaces, make_encoder
from qrl_fed.tasks.gym.step_limit import apply_step_limit, strip_outer_wrappers

if TYPE_CHECKING:
    import gymnasium

# Columns of the outcome of an episode's last step.
REWARD = 0
BOOTSTRAP = 1  # 1 if the next state's value counts in the TD target, and 0 if the episode terminated
DONE = 2  # 1 if the episode terminated or was truncated
_OUTCOME_SIZE = 3

MASK_KEY = "action_mask"  # in `info`
_MASK_NAME = f"the environment's info[{MASK_KEY!r}]"


class MaskMode(Enum):
    """What a runner does with an action mask in `info`."""

    FOLLOW = auto()  # a step that has no mask allows every action
    REJECT = auto()  # for an environment that gave none when it was checked, so that its transitions store none
    IGNORE = auto()


class PythonEnv(NamedTuple):
    """The compiled side of an `EpisodeRunner`."""

    reset_callback: np.ndarray  # takes the episode's index
    step_callback: np.ndarray  # takes the episode's index and the action's
    rows: np.ndarray  # float64 [episodes, 3 + features + mask_size]: the outcome, features and mask of each episode
    mask_size: int
    reward_scale: float
    discount: float


@get_mask_size.register(PythonEnv)
def _get_mask_size(env: PythonEnv) -> int:
    return env.mask_size


@reset.register(PythonEnv)
def _reset_episode(env: PythonEnv, episode: int, rng: np.random.Generator) -> None:
    invoke_callback(env.reset_callback, (episode,))


@observe.register(PythonEnv)
def _copy_observation(env: PythonEnv, episode: int, obs: np.ndarray) -> bool:
    for index in range(len(obs)):
        obs[index] = env.rows[episode, _OUTCOME_SIZE + index]
    return True


@step.register(PythonEnv)
def _take_step(env: PythonEnv, episode: int, action: int) -> tuple[float, float, bool]:
    invoke_callback(env.step_callback, (episode, action))
    reward = env.reward_scale * env.rows[episode, REWARD]
    return reward, env.discount * env.rows[episode, BOOTSTRAP], env.rows[episode, DONE] > 0


@dataclass(slots=True)
class _Instance:
    """One Gymnasium environment, which runs one episode at a time."""

    env: gymnasium.Env
    variant: int
    step_limit: int
    time_limit: float  # of the TimeLimit wrappers that were stripped from `env`; infinite if there were none
    step_count: int = 0


class EpisodeRunner:
    """Runs the episodes of `plan`, any number of them at once, and validates what their environments return.

    Each episode in progress has its own environment, which a later episode of the same variant reuses. The
    environments are closed when every episode has ended.

    Args:
        plan: Each episode's variant index and seed.
        make_env: Creates a new environment of the variant with the given index.
        spaces: The spaces of every variant.
        max_episode_steps: The step limit, or None for the environment's.
        mask_mode: What to do with action masks.

    Attributes:
        max_step_count: An upper bound on the episodes' total step count.
        returns: Each episode's undiscounted return.
        truncation_limits: The step limit of each episode that was truncated here, and not by its environment.
        observations: Each episode's current features, float64 of shape (episode_count, feature_count).
        outcomes: The result of each episode's last step, with the columns REWARD, BOOTSTRAP and DONE.
        has_seen_mask: Whether the runner has followed an action mask.
    """

    def __init__(
        self,
        plan: Sequence[tuple[int, int]],
        make_env: Callable[[int], gymnasium.Env],
        spaces: Spaces,
        max_episode_steps: int | None,
        mask_mode: MaskMode,
    ) -> None:
        self._plan = plan
        self._make_env = make_env
        self._max_episode_steps = max_episode_steps
        self._mask_mode = mask_mode
        self._action_count = spaces.action_count
        self._default_mask = [1] * spaces.action_count if mask_mode is MaskMode.FOLLOW else []
        self._first_action = spaces.first_action
        self._encode_observation = make_encoder(spaces)
        self._step_limits: dict[int, int] = {}
        self._idle_instances = {variant: [self._make_instance(variant)] for variant in dict(plan)}
        self._active_instances: dict[int, _Instance] = {}  # by episode
        self._unfinished_count = len(plan)
        self.max_step_count = sum(self._step_limits[variant] for variant, _ in plan)
        self.returns = [0.0] * len(plan)
        self.truncation_limits: list[int] = []
        self.has_seen_mask = False

        # `struct` writes a short row several times faster than NumPy does.
        first_mask_column = _OUTCOME_SIZE + len(spaces.features)
        column_count = first_mask_column + len(self._default_mask)
        row_format = struct.Struct(f"{column_count}d")
        self._write_row = row_format.pack_into
        self._row_size = row_format.size  # in bytes
        self._buffer = bytearray(len(plan) * row_format.size)
        self._rows = np.frombuffer(self._buffer).reshape(len(plan), column_count)
        self.outcomes = self._rows[:, :_OUTCOME_SIZE]
        self.observations = self._rows[:, _OUTCOME_SIZE:first_mask_column]
        self._masks = self._rows[:, first_mask_column:]

    def make_compiled_env(self, reward_scale: float = 1.0, discount: float = 1.0) -> PythonEnv:
        """Return an environment through which compiled code calls this runner."""
        mask_size = len(self._default_mask)
        return PythonEnv(
            make_callback(self.reset), make_callback(self.step), self._rows, mask_size, reward_scale, discount
        )

    def reset(self, episode: int) -> None:
        """Start the episode with this index in the plan."""
        variant, seed = self._plan[episode]
        idle_instances = self._idle_instances[variant]
        instance = idle_instances.pop() if idle_instances else self._make_instance(variant)
        instance.step_count = 0
        self._active_instances[episode] = instance
        try:
            reset_result = instance.env.reset(seed=seed)
        except Exception as error:
            raise make_call_error(f"reset(seed={seed})", error) from error
        observation, info = parse_reset(reset_result)
        mask = self._read_mask(info.get(MASK_KEY), is_done=False) if info else self._default_mask
        self._write_row(self._buffer, episode * self._row_size, 0, 1, 0, *self._encode_observation(observation), *mask)

    def step(self, episode: int, action: int) -> None:
        """Take the action with this index, from 0, and update the episode's row of `observations` and `outcomes`."""
        instance = self._active_instances[episode]
        instance.step_count += 1
        env_action = action + self._first_action
        try:
            step_result = instance.env.step(env_action)
        except Exception as error:
            call = f"step({env_action}), at step {instance.step_count} after reset(seed={self._plan[episode][1]}),"
            raise make_call_error(call, error) from error
        observation, reward, terminated, truncated, info = parse_step(step_result)
        features = self._encode_observation(observation)
        self.returns[episode] += reward
        is_done = terminated or truncated
        if not is_done and instance.step_count >= instance.step_limit:  # the replay buffer is allocated for this limit
            is_done = True
            if instance.step_count < instance.time_limit:
                self.truncation_limits.append(instance.step_limit)
        mask = self._read_mask(info.get(MASK_KEY), is_done) if info else self._default_mask
        bootstrap = not terminated  # the last state of a truncated episode still has a value
        self._write_row(self._buffer, episode * self._row_size, reward, bootstrap, is_done, *features, *mask)
        if is_done:
            self._finish_episode(episode)

    def get_allowed_actions(self, episode: int) -> Sequence[int]:
        """Return the indices of the actions that the episode's current mask allows."""
        if self._mask_mode is MaskMode.FOLLOW:
            return np.flatnonzero(self._masks[episode]).tolist()
        return range(self._action_count)

    def close(self) -> None:
        """Close every environment, including those whose episodes are in progress."""
        for instances in (list(self._active_instances.values()), *self._idle_instances.values()):
            while instances:
                close_env(instances.pop().env)
        self._active_instances.clear()

    def _read_mask(self, mask: object, is_done: bool) -> list[int]:
        if mask is None or self._mask_mode is MaskMode.IGNORE:
            return self._default_mask
        if self._mask_mode is MaskMode.REJECT:
            raise InputError(
                f"{_MASK_NAME} appears only in some states: return it from every reset, or set action_masks = false"
            )
        self.has_seen_mask = True
        elements: list[int] = parse_action_mask(_MASK_NAME, mask, (self._action_count,)).tolist()
        if any(elements):
            return elements
        if not is_done:
            raise InputError(f"{_MASK_NAME} allows no action, but the episode has not ended")
        return self._default_mask  # a TD target takes a maximum over the last state's actions, so it needs one

    def _make_instance(self, variant: int) -> _Instance:
        env = self._make_env(variant)
        # `max_step_count` depends on the limit of the variant's first instance.
        step_limit = self._step_limits.setdefault(variant, apply_step_limit(env, self._max_episode_steps))
        env, time_limit = strip_outer_wrappers(env)
        return _Instance(env, variant, step_limit, time_limit)

    def _finish_episode(self, episode: int) -> None:
        instance = self._active_instances.pop(episode)
        self._idle_instances[instance.variant].append(instance)
        self._unfinished_count -= 1
        if not self._unfinished_count:
            self.close()
