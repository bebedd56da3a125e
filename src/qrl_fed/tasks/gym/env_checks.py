"""Validation of what a Gymnasium environment returns, and the one-line errors for what it raises."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from qrl_fed.common.errors import InputError, describe_exception
from qrl_fed.common.validation import MAX_MAGNITUDE, describe_value
from qrl_fed.tasks.gym.structure import REAL_KINDS

if TYPE_CHECKING:
    import gymnasium

_RESET_API = "reset must return (observation, info)"
_STEP_API = "step must return (observation, reward, terminated, truncated, info)"
# The rule that an environment of the old Gym API breaks, by a part of the message that Python then raises.
_OLD_API_SYMPTOMS = {
    "unexpected keyword argument 'seed'": "reset must take the keywords seed and options",
    "unexpected keyword argument 'options'": "reset must take the keywords seed and options",
    "(expected 5, got 4)": _STEP_API,  # inside a wrapper
}


def check_env_type(env: object, name: str) -> gymnasium.Env:
    """Return `env` if it is a Gymnasium environment. Otherwise raise an InputError that calls its factory `name`."""
    import gymnasium

    if isinstance(env, gymnasium.Env):
        return env
    message = f"{name} returns a {type(env).__name__}, not a gymnasium.Env"
    if any(base.__module__.partition(".")[0] == "gym" for base in type(env).__mro__):
        message += ": it uses the old Gym API, so subclass gymnasium.Env, or wrap it with the package shimmy"
    raise InputError(message)


def parse_reset(reset_result: object) -> tuple[object, Mapping[str, Any] | None]:
    """Validate the result of `env.reset`, and return its observation and info."""
    match reset_result:
        case [observation, Mapping() | None as info]:
            return observation, info
    raise InputError(
        f"the environment's {_RESET_API}, not {describe_value(reset_result)}: "
        "only the old Gym API returns the observation alone"
    )


def parse_step(step_result: Any) -> tuple[object, float, bool, bool, Mapping[str, Any] | None]:
    """Validate the result of `env.step`. Return its observation, reward, `terminated`, `truncated` and info."""
    try:
        observation, reward, terminated, truncated, info = step_result
    except TypeError, ValueError:
        message = f"the environment's {_STEP_API}, not {describe_value(step_result)}"
        if isinstance(step_result, tuple | list) and len(step_result) == 4:
            message += ": only the old Gym API returns four values"
        raise InputError(message) from None
    # Each first condition passes the usual type without a call, since a run takes millions of steps.
    if type(reward) is not float or not -MAX_MAGNITUDE <= reward <= MAX_MAGNITUDE:
        reward = _parse_reward(reward)
    if type(terminated) is not bool:
        terminated = _parse_flag("terminated", terminated)
    if type(truncated) is not bool:
        truncated = _parse_flag("truncated", truncated)
    if type(info) is not dict and not isinstance(info, Mapping | None):
        raise InputError(f"the environment's {_STEP_API}, where info is a dict, not {describe_value(info)}")
    return observation, reward, terminated, truncated, info


def _parse_reward(reward: Any) -> float:
    try:
        if not isinstance(reward, (complex, np.complexfloating)) and math.fabs(reward) <= MAX_MAGNITUDE:
            return float(reward)
    except TypeError, ValueError, OverflowError:
        pass
    message = f"the environment's reward must be a number within ±{MAX_MAGNITUDE:g}, not {describe_value(reward)}"
    if isinstance(reward, np.ndarray) and reward.ndim and reward.size == 1:
        message += ": return reward.item()"
    raise InputError(message)


def _parse_flag(name: str, flag: Any) -> bool:
    """Accept what has an unambiguous truth value: None, a number, or an array of one number. `[False]` has none."""
    try:
        if not isinstance(flag, (str, bytes, list, tuple, dict, set)):
            return bool(flag)
    except TypeError, ValueError:
        pass
    raise InputError(f"the environment's {_STEP_API}, where {name} is a boolean, not {describe_value(flag)}")


def parse_action_mask(name: str, mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Validate an action mask, or an array of them.

    Args:
        name: The mask's name, for error messages.
        mask: A list or an array, in which 1 or True allows the action with that index.
        shape: The expected shape, (..., action_count).

    Returns:
        The mask as an array, which may be `mask` itself.

    Raises:
        InputError: If it has another shape, or a value other than 0 and 1.
    """
    try:
        array = np.asarray(mask)
        if array.shape == shape and array.dtype.kind in REAL_KINDS and {0, 1}.issuperset(array.ravel().tolist()):
            return array
    except TypeError, ValueError:
        pass
    raise InputError(f"{name} must hold 0 or 1 for each action, with the shape {shape}, not {describe_value(mask)}")


def make_call_error(call: str, error: Exception) -> InputError:
    """Describe an exception that an environment raised, and the line that raised it.

    Args:
        call: The call that failed, such as "reset(seed=3)".
        error: The exception.

    Returns:
        The error to raise from `error`.
    """
    for symptom, rule in _OLD_API_SYMPTOMS.items():
        if symptom in str(error):
            return InputError(f"the environment uses the old Gym API, but its {rule} ({error})")
    return InputError(f"the environment's {call} raised {describe_exception(error)}")


def close_env(env: gymnasium.Env) -> None:
    """Close `env`, and raise InputError if that fails."""
    try:
        env.close()
    except Exception as error:
        raise make_call_error("close()", error) from error
