"""A policy that was trained on a Gymnasium environment. Using it makes no environment."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from qrl_fed.common.errors import InputError
from qrl_fed.storage.policy import Policy
from qrl_fed.storage.stored_policy import StoredPolicy
from qrl_fed.tasks.gym.env_checks import parse_action_mask
from qrl_fed.tasks.gym.spaces import Spaces


class GymPolicy(Policy):
    """A policy whose states are observations, as the environment returns them."""

    def __init__(self, stored: StoredPolicy, spaces: Spaces) -> None:
        super().__init__(stored)
        self.spaces = spaces

    def act(self, states: Any, action_mask: ArrayLike | None = None) -> int | np.ndarray:
        """Select the greedy action.

        Args:
            states: One observation, or a sequence of many.
            action_mask: `info["action_mask"]`, or one for each observation. None allows every action.

        Returns:
            The argument for `env.step`, or an array with one for each observation.

        Raises:
            InputError: If an observation is outside the environment's space, or a mask is invalid or all 0.
        """
        q_values = self.q_values(states)
        if action_mask is not None:
            masks = parse_action_mask("action_mask", action_mask, q_values.shape)
            if not masks.any(axis=-1).all():
                raise InputError("action_mask must allow at least one action")
            q_values[masks == 0] = -np.inf
        actions = q_values.argmax(axis=-1) + self.spaces.first_action
        return actions if actions.ndim else int(actions)

    def segment(self, *_: object, **__: object) -> NoReturn:
        """Raise InputError, since only a policy for GPS logs can segment them."""
        raise InputError(f"this policy was trained on {self.config.env}, so it cannot cut GPS logs")

    stream = segment

    def _encode_states(self, states: ArrayLike) -> np.ndarray:
        try:
            return self.spaces.encode(states)
        except InputError:  # Gymnasium, which flattens a structured observation, is missing
            raise
        except ValueError, TypeError:
            raise InputError(f"an observation of {self.config.env} is {self.spaces.describe_observation()}") from None
