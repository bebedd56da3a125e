"""The critic, a small classical value network that stays on the client, and the base of learners that have one."""

from abc import abstractmethod
from typing import NamedTuple, Protocol, cast

import numpy as np

from qrl_fed.config.groups import LearnerSettings
from qrl_fed.jit import struct
from qrl_fed.qmodel.mlp import Mlp, count_parameters, make_mlp
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.optimisers import Adam, make_adam
from qrl_fed.rl.replay_learner import LearnerInstance, ReplayLearner
from qrl_fed.rl.state import State, check_moments

INIT_RANGE = 0.3  # the critic's initial parameters are uniform within ± this
SHORT_ROUND_EPISODES = 2  # up to this many episodes are too few for new optimisers to estimate their gradients' scale


@struct
class Critic(NamedTuple):
    """A value network with its parameters and optimiser."""

    network: Mlp
    parameters: np.ndarray  # float32 [1, parameters]
    optimiser: Adam


class CriticInstance(LearnerInstance, Protocol):
    """The instance of a `CriticLearner`."""

    @property
    def critic(self) -> Critic:
        """The client's value network."""
        ...


class CriticLearner(ReplayLearner):
    """The base of learners with a critic. It builds, stores, validates and pretrains the critic."""

    @abstractmethod
    def count_critic_outputs(self, action_count: int) -> int:
        """Return 1 for a critic of V(s), or `action_count` for a critic of Q(s, a)."""

    def build_critic(
        self, model: Model, settings: LearnerSettings, learning_rate: float, rng: np.random.Generator
    ) -> Critic:
        """Return a critic with random parameters and a new optimiser."""
        widths = self._get_critic_widths(settings, len(model.spec.features), len(model.spec.actions))
        parameter_count = count_parameters(widths)
        return Critic(
            network=make_mlp(widths, settings.batch),
            parameters=rng.uniform(-INIT_RANGE, INIT_RANGE, (1, parameter_count)).astype(np.float32),
            optimiser=make_adam(parameter_count, learning_rate, settings.clip),
        )

    def _get_critic_widths(self, settings: LearnerSettings, feature_count: int, action_count: int) -> tuple[int, ...]:
        return feature_count, *settings.critic_widths, self.count_critic_outputs(action_count)

    def count_critic_parameters(self, settings: LearnerSettings, feature_count: int, action_count: int) -> int:
        return count_parameters(self._get_critic_widths(settings, feature_count, action_count))

    def get_state(self, instance: LearnerInstance, settings: LearnerSettings) -> State:
        critic = cast(CriticInstance, instance).critic
        return super().get_state(instance, settings) | {
            "critic": critic.parameters,
            "critic_steps": critic.optimiser.step_count,
            "critic_moments": critic.optimiser.moments,
        }

    def validate_state(self, state: State) -> None:
        super().validate_state(state)
        if "critic_moments" in state:
            check_moments("critic_moments", state["critic_moments"])

    def needs_pretraining(self, settings: LearnerSettings) -> bool:
        """An untrained critic would mislead a client that takes part in only one round."""
        return True

    def export_pretrained_state(self, state: State, settings: LearnerSettings) -> State:
        """Select the critic and its optimiser, and the scale of the gradient that normalised SPSA has estimated."""
        names = {"critic", "critic_steps", "critic_moments"}
        if settings.optimiser == "spsa" and not settings.step_size:
            names |= {"square", "steps"}
        return {name: array for name, array in state.items() if name in names}

    def load_pretrained_state(self, state: State, pretrained_state: State, episode_count: int) -> None:
        """Load the critic's parameters. Load the optimisers' state too if the round is short."""
        for name, array in pretrained_state.items():
            if name == "critic" or episode_count <= SHORT_ROUND_EPISODES:
                state[name][:] = array
