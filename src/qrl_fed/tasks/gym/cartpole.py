"""Keyword arguments for CartPole's physical constants, which Gymnasium's constructor does not take."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from qrl_fed.common.validation import MIN_MAGNITUDE, check_number

if TYPE_CHECKING:
    import gymnasium
    from gymnasium.envs.classic_control import CartPoleEnv

CARTPOLE_ENTRY_POINT = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
PHYSICS_KEYS = ("length", "masspole", "masscart", "gravity", "force_mag")  # the names of CartPoleEnv's attributes


def make_cartpole(make_env: Callable[..., gymnasium.Env], /, **kwargs: Any) -> gymnasium.Env:
    """Call `make_env` with the `kwargs` that are not in PHYSICS_KEYS, and set the others as attributes."""
    physics = {key: check_number(key, kwargs.pop(key), MIN_MAGNITUDE) for key in PHYSICS_KEYS if key in kwargs}
    env = make_env(**kwargs)
    cartpole = cast("CartPoleEnv", env.unwrapped)
    for key, value in physics.items():
        setattr(cartpole, key, value)
    cartpole.total_mass = cartpole.masspole + cartpole.masscart
    cartpole.polemass_length = cartpole.masspole * cartpole.length
    return env
