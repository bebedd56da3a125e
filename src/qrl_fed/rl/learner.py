"""The interface of the entries in `LEARNERS`. A learner in plain Python follows the smaller `qrl_fed.Learner`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from qrl_fed.config.fields import Constraint
from qrl_fed.config.groups import LearnerSettings
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.environment import Environment
from qrl_fed.rl.state import State

# Maps a range of a client's episode indices to their environment and the maximum number of steps that they take.
EnvironmentFactory = Callable[[range], tuple[Environment, int]]


class TrainingJob(NamedTuple):
    """One client's work in one round."""

    model: Model
    settings: LearnerSettings
    make_environment: EnvironmentFactory
    parameters: np.ndarray  # the global parameters, float32 [parameters]; they must not be modified
    state: State | None  # from the client's previous round, or None in its first; not validated
    server_round: int  # counted from 1
    episode_count: int
    rng: np.random.Generator  # the client's generator for this round
    pretrained_critic: bytes  # the result of `pretrain_critic`, or empty
    context: list[float]  # `BaseLearner.context_length` numbers from the server; only their count is validated
    reward_scale: float  # the factor by which the environment multiplies its rewards
    seed: int  # the run's seed, or a secret one on a device whose update the server must not be able to reproduce


class TrainMetrics(NamedTuple):
    """The metrics of one client in one round."""

    steps: int  # environment steps
    updates: int  # optimiser steps
    circuits: int  # evaluations of the model
    shots: int
    episode_return: float  # the mean over the episodes
    loss: float  # the mean over the updates


class TrainResult(NamedTuple):
    """The result of `BaseLearner.train`."""

    parameters: np.ndarray  # float32 [parameters]
    state: State
    metrics: TrainMetrics
    compact_reply: bytes = (
        b""  # `parameters` as `BaseLearner.make_reply_codec` encodes them; empty for the model's codec
    )


class ReplyCodec(Protocol):
    """The wire format of the parameters in the reply to one request. The model's `Codec` is one."""

    def encode(self, parameters: np.ndarray) -> bytes:
        """Encode the valid reply that is nearest to `parameters`, of shape (parameter_count,)."""

    def decode(self, data: object) -> np.ndarray:
        """Decode untrusted `data` to float32 of shape (parameter_count,). Raise ValueError if it is invalid."""


class EvaluationCounts(NamedTuple):
    """Upper bounds on a learner's use of the federated model, from which a back end's jobs are estimated."""

    evaluations_per_step: int  # evaluations of one observation, to select an action
    forward_passes_per_update: int  # evaluations of a batch, apart from those within an optimiser step
    optimiser_steps_per_update: int
    is_lockstep: bool = False  # whether all of a client's episodes in a round share each step's job


class BaseLearner(Protocol):
    """A reinforcement learning algorithm. It is stateless: one object serves every client, round and thread.

    A subclass inherits defaults that suit a learner with no value network and no pretraining.

    Attributes:
        context_length: The length of `TrainingJob.context`. Only a `GradientLearner` has a context.
        shares_episodes: Whether an episode's index is unique in the run, and not only on its client. A task then
            gives the same episode for an index to all clients that have the same data.
        reply_bits_per_episode: The size of `TrainResult.compact_reply`, or 0 if there is none.
    """

    context_length: int = 0
    shares_episodes: bool = False
    reply_bits_per_episode: int = 0

    @abstractmethod
    def train(self, job: TrainingJob) -> TrainResult:
        """Train on one client for one round.

        Args:
            job: The model, the environment, the global parameters and the client's state.

        Returns:
            The updated parameters, the client's new state and the training metrics.

        Raises:
            InputError: If the state is invalid.
        """

    def count_evaluations(self, settings: LearnerSettings) -> EvaluationCounts | None:
        """Count the learner's evaluations of the federated model.

        Args:
            settings: The run's settings.

        Returns:
            The counts for each step and each update, or by default None if they are unknown.
        """
        return None

    def get_defaults(self) -> dict[str, object]:
        """Return default values by setting. They take precedence over those of the task and of the model."""
        return {}

    def make_reply_codec(
        self, model: Model, settings: LearnerSettings, parameters: bytes, episode_count: int, context: list[float]
    ) -> ReplyCodec:
        """Return the codec of `TrainResult.compact_reply`, with which the server converts it to an ordinary update.

        Under differential privacy or secure aggregation it is not used, and the client sends the ordinary update.

        Args:
            model: The federated model.
            settings: The run's settings.
            parameters: The request's parameters, encoded by the model's codec.
            episode_count: The request's number of episodes.
            context: The request's `TrainingJob.context`.

        Returns:
            The model's codec by default.
        """
        return model.codec

    def count_critic_parameters(self, settings: LearnerSettings, feature_count: int, action_count: int) -> int:
        """Return the size of the classical value network that each client trains, or 0 if there is none.

        Args:
            settings: The run's settings.
            feature_count: The number of the model's inputs.
            action_count: The number of actions.
        """
        return 0

    def iter_constraints(self, settings: LearnerSettings) -> Iterator[Constraint]:
        """Yield the rules on `settings` that depend on the learner.

        The default rejects `entropy`, which only SAC reads. The trainer gives every learner ε and target parameters.

        Args:
            settings: The run's settings.
        """
        yield Constraint("entropy", False, "learner = 'sac'")

    def adapt_to_clients(self, settings: LearnerSettings, client_count: int) -> LearnerSettings:
        """Return the settings that the server sends to the clients.

        Args:
            settings: The run's settings.
            client_count: The number of clients that share a round's episodes, and whose parameters are averaged.

        Returns:
            `settings` by default.
        """
        return settings

    def needs_pretraining(self, settings: LearnerSettings) -> bool:
        """Decide whether the server pretrains a state for new clients to start from.

        Args:
            settings: The run's settings.

        Returns:
            False by default.
        """
        return False

    def export_pretrained_state(self, state: State, settings: LearnerSettings) -> State:
        """Select the arrays that the server sends to clients after pretraining.

        Args:
            state: The state after the last round of pretraining.
            settings: The run's settings.

        Returns:
            A subset of the arrays that `get_state` returns.
        """
        return {}
