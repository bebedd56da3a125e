"""A minimal learner and a minimal back end, written as a user of the package would write them."""

from typing import NamedTuple

import numpy as np

from qrl_fed.jit import struct
from qrl_fed.qmodel.backends.backend import Backend
from qrl_fed.qmodel.backends.external import ExternalRunner
from qrl_fed.rl.learner import EvaluationCounts
from qrl_fed.rl.losses import Q_VALUE_PREDICTOR, minimise_td_loss
from qrl_fed.rl.policy import TrainablePolicy, build_policy
from qrl_fed.rl.replay_learner import ReplayLearner, select_action, train_step


@struct
class Bandit(NamedTuple):
    policy: TrainablePolicy


@select_action.register(Bandit)
def _select_random_action(bandit, obs, epsilon, rng):
    return int(rng.random() * bandit.policy.action_count)


@train_step.register(Bandit)
def _fit_rewards(bandit, batch, rng):
    for index in range(len(batch.targets)):
        batch.targets[index] = batch.rewards[index]
    policy = bandit.policy
    minimise_td_loss(policy.optimiser, policy.batch_runner, policy.parameters, batch, Q_VALUE_PREDICTOR, rng)


class ToyLearner(ReplayLearner):
    """A contextual bandit: it acts at random, and fits the model to the immediate rewards."""

    def build(self, model, settings, parameters, server_round, rng):
        return Bandit(build_policy(model, settings, parameters, server_round))

    def count_evaluations(self, settings):
        return EvaluationCounts(evaluations_per_step=0, forward_passes_per_update=0, optimiser_steps_per_update=1)


class ToyRunner(ExternalRunner):
    def measure(self, angle_rows, shots, rng):
        part_count = sum(len(basis.parts) for basis in self.model.bases)
        return np.cos(angle_rows.cumsum(axis=1)[:, -part_count:]).T


class ToyBackend(Backend):
    """Simulates no circuit: each expectation is the cosine of a sum of the gate angles."""

    def make_runner(self, model, options):
        return ToyRunner(model, options)
