"""The environment interface: generic functions that compiled code calls and that each environment registers.

An environment is a NamedTuple that holds an indexed list of episodes, several of which may be in progress at once.
"""

from functools import singledispatch

import numpy as np

from qrl_fed.jit import generic

Environment = tuple[object, ...]


@singledispatch
def get_mask_size(env: Environment) -> int:
    """Return the number of actions if `env` masks some, and otherwise 0, which is the default. Only Python calls it."""
    return 0


@generic
def reset(env: Environment, episode: int, rng: np.random.Generator) -> None:
    """Start the episode with index `episode`."""
    raise NotImplementedError


@generic
def observe(env: Environment, episode: int, obs: np.ndarray) -> bool:
    """Write the episode's current observation to `obs`, of shape (feature_count + mask_size,).

    The features are followed by the action mask, in which 1 allows an action and 0 forbids it. At least one is 1.

    Returns:
        False if the episode has ended and has no final observation.
    """
    raise NotImplementedError


@generic
def step(env: Environment, episode: int, action: int) -> tuple[float, float, bool]:
    """Apply `action` to the episode.

    Returns:
        The reward, the discount of the next state's value (0 for a terminal state), and whether the episode has ended.
    """
    raise NotImplementedError
