"""Deep Q-learning with ε-greedy exploration: the standard DQN and a duelling variant."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrl_fed.config.fields import Constraint
from qrl_fed.config.groups import LearnerSettings
from qrl_fed.jit import inlined, struct
from qrl_fed.qmodel.interface import backward, forward
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.critic import Critic, CriticLearner
from qrl_fed.rl.learner import EvaluationCounts
from qrl_fed.rl.losses import Q_VALUE_PREDICTOR, Predictor, compute_huber_gradient, minimise_td_loss
from qrl_fed.rl.optimisers import apply_adam_update
from qrl_fed.rl.policy import TrainablePolicy, build_policy, compute_remaining_fraction
from qrl_fed.rl.replay import Batch
from qrl_fed.rl.replay_learner import ReplayLearner, select_action, train_step
from qrl_fed.rl.rollout import find_best_action, forward_with_masks

UNIFORM_EXPLORATION = -1.0  # as `action_one_probability`, makes all actions equally likely
ACTION_TWO_PROBABILITY = 0.1  # that a non-uniform exploring step takes action 2, if there is one
CRITIC_LEARNING_RATE = 0.002  # of Adam, for V(s)
DISCRETE_ADVANTAGE_MARGIN = 0.6  # in units of the model's output
# With `advantage_margin`, V(s) learns only from actions within this fraction of the margin from the best one.
CRITIC_MARGIN_FRACTION = 0.5
# It then also ignores this fraction of their advantages, whose errors would otherwise accumulate and inflate V(s).
CRITIC_ADVANTAGE_SHRINKAGE = 0.5


@struct
class Exploration(NamedTuple):
    """How an exploratory action is drawn, and the one that is being repeated."""

    action_one_probability: float  # that it is action 1 rather than 0; or UNIFORM_EXPLORATION
    max_step_count: int  # for which it is repeated
    action: np.ndarray  # int64 [1]
    remaining_steps: np.ndarray  # int64 [1]


@struct
class Dqn(NamedTuple):
    """The instance of `DqnLearner`."""

    policy: TrainablePolicy
    exploration: Exploration


@struct
class DuellingDqn(NamedTuple):
    """The instance of `DuellingDqnLearner`."""

    policy: TrainablePolicy
    exploration: Exploration
    critic: Critic
    predictor: Predictor


class DqnLearner(ReplayLearner):
    """The standard DQN: the model's outputs are Q-values, and the target parameters give the TD target."""

    def build(
        self,
        model: Model,
        settings: LearnerSettings,
        parameters: np.ndarray,
        server_round: int,
        rng: np.random.Generator,
    ) -> Dqn:
        return Dqn(build_policy(model, settings, parameters, server_round), _build_exploration(settings))

    def count_evaluations(self, settings: LearnerSettings) -> EvaluationCounts:
        return EvaluationCounts(evaluations_per_step=1, forward_passes_per_update=1, optimiser_steps_per_update=1)

    def iter_constraints(self, settings: LearnerSettings) -> Iterator[Constraint]:
        yield Constraint("critic_widths", False, "learner = 'duelling' or 'sac'")
        yield Constraint("advantage_weight advantage_margin", False, "learner = 'duelling'")
        yield from super().iter_constraints(settings)


class DuellingDqnLearner(CriticLearner):
    """A duelling DQN (Wang et al., 2016): Q(s, a) = V(s) + w (f_a(s) − max f(s)).

    The critic learns V, so the model f uses its few parameters only to rank the actions.
    """

    def build(
        self,
        model: Model,
        settings: LearnerSettings,
        parameters: np.ndarray,
        server_round: int,
        rng: np.random.Generator,
    ) -> DuellingDqn:
        critic_learning_rate = CRITIC_LEARNING_RATE
        floor = -math.inf
        if margin := _select_advantage_margin(model, settings):
            floor = -settings.advantage_weight * margin
            # Late noise in V(s) would exceed the small advantages.
            critic_learning_rate *= compute_remaining_fraction(settings, server_round)
        return DuellingDqn(
            policy=build_policy(model, settings, parameters, server_round),
            exploration=_build_exploration(settings),
            critic=self.build_critic(model, settings, critic_learning_rate, rng),
            predictor=Predictor(len(model.spec.actions), float(settings.advantage_weight), floor),
        )

    def count_evaluations(self, settings: LearnerSettings) -> EvaluationCounts:
        # The critic evaluates the next states, so the TD target needs no forward pass of the model.
        return EvaluationCounts(evaluations_per_step=1, forward_passes_per_update=0, optimiser_steps_per_update=1)

    def count_critic_outputs(self, action_count: int) -> int:
        return 1

    def iter_constraints(self, settings: LearnerSettings) -> Iterator[Constraint]:
        yield Constraint("target_every", False, "learner = 'dqn' or 'sac'")
        yield from super().iter_constraints(settings)


def _select_advantage_margin(model: Model, settings: LearnerSettings) -> float | None:
    """Resolve `auto`. Continuous observations get no margin, since V(s) could diverge where it skips every action."""
    if settings.advantage_margin != "auto":
        return settings.advantage_margin
    return DISCRETE_ADVANTAGE_MARGIN if model.spec.discrete else None


def _build_exploration(settings: LearnerSettings) -> Exploration:
    return Exploration(
        action_one_probability=UNIFORM_EXPLORATION if settings.explore_cut is None else float(settings.explore_cut),
        max_step_count=settings.explore_steps,
        action=np.zeros(1, np.int64),
        remaining_steps=np.zeros(1, np.int64),
    )


@select_action.register(Dqn)
@select_action.register(DuellingDqn)
def _select_epsilon_greedy_action(
    instance: Dqn | DuellingDqn, obs: np.ndarray, epsilon: float, rng: np.random.Generator
) -> int:
    policy = instance.policy
    exploration = instance.exploration
    is_greedy = exploration.remaining_steps[0] == 0 and rng.random() >= epsilon
    is_recurrent = len(policy.action_runner.outputs) > policy.action_count
    if is_greedy or is_recurrent:  # a recurrent model's last output is an input of the next decision
        forward_with_masks(policy.action_runner, policy.parameters, obs, obs[policy.feature_count :], 1, rng)
    if is_greedy:
        return find_best_action(policy.action_runner.outputs, policy.action_count, 0)
    if exploration.remaining_steps[0] == 0:
        exploration.action[0] = _draw_exploratory_action(exploration, policy.action_count, rng)
        exploration.remaining_steps[0] = _draw_step_count(exploration, rng)
    exploration.remaining_steps[0] -= 1
    return exploration.action[0]


@inlined
def _draw_exploratory_action(exploration: Exploration, action_count: int, rng: np.random.Generator) -> int:
    if exploration.action_one_probability == UNIFORM_EXPLORATION:
        return int(rng.random() * action_count)
    if action_count > 2 and rng.random() < ACTION_TWO_PROBABILITY:
        return 2
    return 1 if rng.random() < exploration.action_one_probability else 0


@inlined
def _draw_step_count(exploration: Exploration, rng: np.random.Generator) -> int:
    """Draw a heavy-tailed duration, which is at least n with probability 1 / n (Dabney et al., 2020).

    A repeated action reaches distant states, where independent random actions would cancel each other.
    """
    if exploration.max_step_count == 1:
        return 1
    return min(int(1 / (1 - rng.random())), exploration.max_step_count)


@train_step.register(Dqn)
def _train_dqn(instance: Dqn, batch: Batch, rng: np.random.Generator) -> None:
    policy = instance.policy
    _compute_q_targets(policy, batch, rng)
    minimise_td_loss(policy.optimiser, policy.batch_runner, policy.parameters, batch, Q_VALUE_PREDICTOR, rng)


@inlined
def _compute_q_targets(policy: TrainablePolicy, batch: Batch, rng: np.random.Generator) -> None:
    """Write r + γ max Q(s′, ·; target parameters) to `batch.targets`."""
    batch_size = len(batch.actions)
    q_values = policy.batch_runner.outputs
    forward_with_masks(
        policy.batch_runner, policy.target_parameters, batch.next_states, batch.next_masks, batch_size, rng
    )
    for lane in range(batch_size):
        max_q_value = q_values[0, lane]
        for action in range(1, policy.action_count):
            max_q_value = max(max_q_value, q_values[action, lane])
        batch.targets[lane] = batch.rewards[lane] + batch.discounts[lane] * max_q_value


@train_step.register(DuellingDqn)
def _train_duelling_dqn(instance: DuellingDqn, batch: Batch, rng: np.random.Generator) -> None:
    policy = instance.policy
    _compute_advantage_targets(instance.critic, batch, rng)
    minimise_td_loss(policy.optimiser, policy.batch_runner, policy.parameters, batch, instance.predictor, rng)
    _update_critic(instance.critic, batch, instance.predictor.floor, rng)


@inlined
def _compute_advantage_targets(critic: Critic, batch: Batch, rng: np.random.Generator) -> None:
    """Write r + γ V(s′) − V(s) to `batch.targets`."""
    batch_size = len(batch.actions)
    network = critic.network
    forward(network, critic.parameters, batch.next_states, batch_size, rng)
    for lane in range(batch_size):
        batch.targets[lane] = batch.rewards[lane] + batch.discounts[lane] * network.outputs[0, lane]
    forward(network, critic.parameters, batch.states, batch_size, rng)
    for lane in range(batch_size):
        batch.targets[lane] -= network.outputs[0, lane]


@inlined
def _compute_critic_error(td_error: float, advantage: float, floor: float) -> float:
    """Return the error of V(s) on one transition. An advantage near the floor is only a bound, so it gives none."""
    if floor == -math.inf:
        return td_error
    if advantage < CRITIC_MARGIN_FRACTION * floor:
        return 0.0
    return td_error - CRITIC_ADVANTAGE_SHRINKAGE * advantage


@inlined
def _update_critic(critic: Critic, batch: Batch, floor: float, rng: np.random.Generator) -> None:
    """Take an Adam step on `batch.errors`. The critic's last forward pass must have been on `batch.states`."""
    batch_size = len(batch.actions)
    for lane in range(batch_size):
        error = _compute_critic_error(batch.errors[lane], batch.targets[lane] + batch.errors[lane], floor)
        batch.output_gradients[0, lane] = compute_huber_gradient(error) / batch_size
    backward(critic.network, critic.parameters, batch.states, batch.output_gradients, critic.optimiser.gradient, rng)
    apply_adam_update(critic.optimiser, critic.parameters)
