"""The number of steps after which an environment's episode is truncated."""

import math
from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import gymnasium

DEFAULT_STEP_LIMIT = 1000  # without a TimeLimit, since a greedy policy may never end an episode
_LIMIT_ATTRIBUTE = "_max_episode_steps"  # TimeLimit's; `env.spec` would miss an environment that has no id


def apply_step_limit(env: gymnasium.Env, max_episode_steps: int | None) -> int:
    """Return the limit that `EpisodeRunner` must enforce on `env`.

    If `max_episode_steps` is set, it replaces the limit of every TimeLimit wrapper of `env`.
    """
    wrappers = list(_find_time_limits(env))
    if max_episode_steps:
        for wrapper in wrappers:
            # The wrapper never reaches this limit, so `EpisodeRunner` truncates the episode and records that it did.
            setattr(wrapper, _LIMIT_ATTRIBUTE, max_episode_steps + 1)
        return max_episode_steps
    if wrappers:
        return min(int(getattr(wrapper, _LIMIT_ATTRIBUTE)) for wrapper in wrappers)
    # Without a wrapper, nothing enforces the attribute, so it can only raise the default.
    declared_limit = env.get_wrapper_attr(_LIMIT_ATTRIBUTE) if env.has_wrapper_attr(_LIMIT_ATTRIBUTE) else None
    if isinstance(declared_limit, Integral):
        return max(int(declared_limit), DEFAULT_STEP_LIMIT)
    return DEFAULT_STEP_LIMIT


def strip_outer_wrappers(env: gymnasium.Env) -> tuple[gymnasium.Env, float]:
    """Remove the outermost TimeLimit and OrderEnforcing wrappers, which slow each step and repeat the runner's work.

    Returns:
        The environment inside them, and the least of their step limits, which is infinite if there is none.
    """
    from gymnasium.wrappers import OrderEnforcing, TimeLimit

    time_limit = math.inf
    while type(env) is TimeLimit or type(env) is OrderEnforcing:  # a subclass may do more
        time_limit = min(time_limit, getattr(env, _LIMIT_ATTRIBUTE, math.inf))
        env = env.env
    return env, time_limit


def _find_time_limits(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    import gymnasium

    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            yield env
        env = env.env
