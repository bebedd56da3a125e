"""Soft actor-critic for discrete actions (Christodoulou, 2019)."""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from qrl_fed.config.fields import Constraint
from qrl_fed.config.groups import LearnerSettings
from qrl_fed.jit import inlined, struct
from qrl_fed.qmodel.interface import forward
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.critic import Critic, CriticLearner
from qrl_fed.rl.learner import EvaluationCounts
from qrl_fed.rl.losses import Q_VALUE_PREDICTOR, minimise_td_loss
from qrl_fed.rl.optimisers import Spsa, apply_spsa_update, perturb_parameters
from qrl_fed.rl.policy import TrainablePolicy, build_policy, compute_remaining_fraction
from qrl_fed.rl.replay import Batch
from qrl_fed.rl.replay_learner import select_action, train_step
from qrl_fed.rl.rollout import find_best_action, forward_with_masks

CRITIC_LEARNING_RATE = 0.001  # of Adam, for Q(s, a)
LOGIT_SCALE = 25.0  # converts outputs to logits, since a readout lies within ±1
REWARD_SCALE = 3.0  # the weight of Q-values relative to the entropy term
INITIAL_ENTROPY_FACTOR = 2.5  # multiplies the setting `entropy` in the first round
FINAL_ENTROPY_FACTOR = 0.5  # the floor of that factor's linear decay


@struct
class Sac(NamedTuple):
    """The instance of `SacLearner`."""

    policy: TrainablePolicy
    optimiser: Spsa  # `policy.optimiser`, which SAC requires to be SPSA
    entropy_coefficient: float  # α
    logit_scale: float
    reward_scale: float
    critic: Critic


class SacLearner(CriticLearner):
    """The model's scaled outputs are the logits of a softmax policy, and the critic learns Q(s, a)."""

    def build(
        self,
        model: Model,
        settings: LearnerSettings,
        parameters: np.ndarray,
        server_round: int,
        rng: np.random.Generator,
    ) -> Sac:
        policy = build_policy(model, settings, parameters, server_round)
        return Sac(
            policy=policy,
            optimiser=cast(Spsa, policy.optimiser),  # `iter_constraints` ensures it
            entropy_coefficient=_compute_entropy_coefficient(settings, server_round),
            logit_scale=LOGIT_SCALE,
            reward_scale=REWARD_SCALE,
            critic=self.build_critic(model, settings, CRITIC_LEARNING_RATE, rng),
        )

    def count_evaluations(self, settings: LearnerSettings) -> EvaluationCounts:
        return EvaluationCounts(evaluations_per_step=1, forward_passes_per_update=1, optimiser_steps_per_update=1)

    def count_critic_outputs(self, action_count: int) -> int:
        return action_count

    def iter_constraints(self, settings: LearnerSettings) -> Iterator[Constraint]:
        exploration_keys = "explore_cut explore_steps epsilon_decay epsilon_episode_decay epsilon_min"
        yield Constraint(exploration_keys, False, "a learner other than SAC")
        yield Constraint("advantage_weight advantage_margin", False, "learner = 'duelling'")
        yield Constraint("learner", settings.optimiser == "spsa", "optimiser = 'spsa'", always=True)

    def needs_pretraining(self, settings: LearnerSettings) -> bool:
        """A fixed `step_size` reproduces the original SAC, which starts with a random critic."""
        return not settings.step_size


def _compute_entropy_coefficient(settings: LearnerSettings, server_round: int) -> float:
    """Return α, which decays over the rounds unless `step_size` is set.

    A policy whose entropy falls too early never takes a rare action again, and one whose entropy stays high takes it
    too often.
    """
    if settings.step_size:
        return settings.entropy
    factor = INITIAL_ENTROPY_FACTOR * compute_remaining_fraction(settings, server_round)
    return settings.entropy * max(factor, FINAL_ENTROPY_FACTOR)


@inlined
def _compute_log_partition(instance: Sac, outputs: np.ndarray, lane: int) -> float:
    """Return the log-sum-exp of the logits in column `lane`."""
    action_count = instance.policy.action_count
    max_logit = instance.logit_scale * outputs[find_best_action(outputs, action_count, lane), lane]
    total = 0.0
    for action in range(action_count):
        total += math.exp(instance.logit_scale * outputs[action, lane] - max_logit)
    return max_logit + math.log(total)


@inlined
def _compute_soft_value(instance: Sac, policy_lane: int, critic_lane: int) -> float:
    """Return V = Σ π(a) (Q(a) − α log π(a)), from the last outputs of the model and of the critic."""
    outputs = instance.policy.batch_runner.outputs
    value = 0.0
    log_partition = _compute_log_partition(instance, outputs, policy_lane)
    for action in range(instance.policy.action_count):
        log_probability = instance.logit_scale * outputs[action, policy_lane] - log_partition
        q_value = instance.reward_scale * instance.critic.network.outputs[action, critic_lane]
        value += math.exp(log_probability) * (q_value - instance.entropy_coefficient * log_probability)
    return value / instance.reward_scale


@select_action.register(Sac)
def _sample_softmax_action(instance: Sac, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    policy = instance.policy
    outputs = policy.action_runner.outputs
    forward_with_masks(policy.action_runner, policy.parameters, obs, obs[policy.feature_count :], 1, rng)
    log_partition = _compute_log_partition(instance, outputs, 0)
    remaining_probability = rng.random()
    for action in range(1, policy.action_count):
        remaining_probability -= math.exp(instance.logit_scale * outputs[action, 0] - log_partition)
        if remaining_probability < 0:
            return action
    return 0


@train_step.register(Sac)
def _train_sac(instance: Sac, batch: Batch, rng: np.random.Generator) -> None:
    """Fit the critic to r + γ V(s′), then increase V(s) by an SPSA step on the model."""
    batch_size = len(batch.actions)
    policy = instance.policy
    runner = policy.batch_runner
    critic = instance.critic

    forward_with_masks(runner, policy.target_parameters, batch.next_states, batch.next_masks, batch_size, rng)
    forward(critic.network, critic.parameters, batch.next_states, batch_size, rng)
    for lane in range(batch_size):
        batch.targets[lane] = batch.rewards[lane] + batch.discounts[lane] * _compute_soft_value(instance, lane, lane)
    # This also leaves Q(s, ·) in the critic's outputs, where the model's update reads it.
    minimise_td_loss(critic.optimiser, critic.network, critic.parameters, batch, Q_VALUE_PREDICTOR, rng)

    c = perturb_parameters(instance.optimiser, policy.parameters, runner.live_indices, rng)
    forward_with_masks(runner, instance.optimiser.perturbed_parameters, batch.states, batch.masks, batch_size, rng)
    difference = 0.0  # of the loss, which is −V
    for lane in range(batch_size):
        difference += _compute_soft_value(instance, batch_size + lane, lane) - _compute_soft_value(instance, lane, lane)
    apply_spsa_update(instance.optimiser, policy.parameters, runner.live_indices, difference / batch_size / (2 * c))
