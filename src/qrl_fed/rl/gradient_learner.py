"""The interface of a learner whose clients only estimate a gradient, and whose server takes the optimiser's step."""

from abc import abstractmethod

import numpy as np

from qrl_fed.config.groups import LearnerSettings
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.learner import BaseLearner
from qrl_fed.rl.state import State

# A client's update is this factor times its gradient estimate. It exceeds the resolution of an 8-bit angle, and is
# small enough that the circular mean of the updates is within 0.02% of their arithmetic mean.
UPDATE_SCALE = 1 / 32


class GradientLearner(BaseLearner):
    """A learner whose round consists of independent samples, which the server numbers and divides among the clients.

    `train` returns the received parameters plus `UPDATE_SCALE` times the mean of its samples' gradient estimates,
    whose elements are from −1 to 1. Any strategy can aggregate those updates. `server.optimiser_strategy` converts
    the aggregate back to a gradient, and passes it to `update_server_state`.

    Attributes:
        episodes_per_sample: The number of episodes in one sample.
    """

    episodes_per_sample: int = 1
    shares_episodes = True

    @abstractmethod
    def init_server_state(self, parameters: np.ndarray) -> State:
        """Return the server's state before the first round.

        Args:
            parameters: The initial parameters, float32 of shape (parameter_count,).

        Returns:
            Arrays whose dtypes and shapes never change. `parameters` is the policy. Checkpoints store them all.
        """

    @abstractmethod
    def validate_server_state(self, state: State) -> None:
        """Validate a state from a checkpoint, whose dtypes, shapes and finiteness are already checked.

        Args:
            state: The arrays that `init_server_state` names.

        Raises:
            InputError: If training cannot continue from these values.
        """

    @abstractmethod
    def make_context(
        self, state: State, settings: LearnerSettings, server_round: int, first_sample: int
    ) -> list[float]:
        """Build a client's `TrainingJob.context`.

        Args:
            state: The server's state.
            settings: The run's settings.
            server_round: The round that is starting, from 1.
            first_sample: The index of the client's first sample. No two samples of a run have the same index.

        Returns:
            `context_length` numbers.
        """

    @abstractmethod
    def update_server_state(
        self, state: State, gradient: np.ndarray, model: Model, settings: LearnerSettings, server_round: int
    ) -> None:
        """Take one step in the direction of `gradient`.

        Args:
            state: The server's state, which is updated in place.
            gradient: The aggregated estimate, float64 of shape (parameter_count,). It is 0 if no client replied.
            model: The federated model.
            settings: The run's settings.
            server_round: The round that is ending.
        """
