"""The federated model as a learner trains it: its runners, parameters, optimiser and learning rate schedule."""

from typing import NamedTuple

import numpy as np

from qrl_fed.config.groups import LearnerSettings
from qrl_fed.jit import struct
from qrl_fed.qmodel.interface import Runner
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.optimisers import Optimiser, Proximal, Spsa, make_adam, make_spsa
from qrl_fed.rl.state import State

RATE_REDUCTION = 0.25  # multiplies the learning rate once for Adam, and once for a classical network


@struct
class TrainablePolicy(NamedTuple):
    """The part of a learner that holds the federated model during one round."""

    batch_runner: Runner  # evaluates up to two parameter vectors on a batch
    action_runner: Runner  # evaluates one observation, with adaptive shots if they are enabled
    parameters: np.ndarray  # float32 [1, parameters]
    target_parameters: np.ndarray  # float32 [1, parameters]: a periodic copy of `parameters`, for TD targets
    action_count: int
    optimiser: Optimiser
    feature_count: int  # an observation's further rows are its action mask


def build_policy(model: Model, settings: LearnerSettings, parameters: np.ndarray, server_round: int) -> TrainablePolicy:
    """Return a policy with a new optimiser and with copies of `parameters`, float32 of shape (parameter_count,)."""
    optimiser = _build_optimiser(model, settings, parameters, server_round)
    shots = model.settings.shots
    needs_gradient = not isinstance(optimiser, Spsa)
    return TrainablePolicy(
        batch_runner=model.make_runner(2 * settings.batch, shots, training=True, gradient=needs_gradient),
        action_runner=model.make_runner(1, shots, training=True, adaptive=model.settings.adaptive_shots),
        parameters=parameters[None].copy(),
        target_parameters=parameters[None].copy(),
        action_count=len(model.spec.actions),
        optimiser=optimiser,
        feature_count=len(model.spec.features),
    )


def _build_optimiser(model: Model, settings: LearnerSettings, parameters: np.ndarray, server_round: int) -> Optimiser:
    is_circuit = model.spec.circuit is not None
    learning_rate = settings.step_size or compute_learning_rate(settings, server_round, is_circuit)
    proximal = Proximal(float(settings.proximal), parameters.copy(), model.angle_count)
    if settings.optimiser == "adam":
        return make_adam(model.parameter_count, learning_rate, settings.clip, proximal)
    return make_spsa(
        model.parameter_count,
        learning_rate,
        settings.perturbation,
        settings.momentum,
        settings.clip,
        is_normalised=not settings.step_size,
        proximal=proximal,
    )


def get_policy_state(policy: TrainablePolicy, settings: LearnerSettings) -> State:
    """Return references to the policy's arrays that persist between rounds, by their keys in a checkpoint."""
    optimiser = policy.optimiser
    state: State = {}
    if not settings.step_size:
        # Checkpoints have this key under Adam too, which does not use it.
        state["square"] = optimiser.mean_square if isinstance(optimiser, Spsa) else np.zeros(1)
    state["steps"] = optimiser.step_count
    state["moments"] = optimiser.moments
    if settings.target_every:
        state["target"] = policy.target_parameters
    return state


def compute_learning_rate(settings: LearnerSettings, server_round: int, is_circuit: bool) -> float:
    """Return the learning rate of a round: a linear decay, times an optional inverse-time decay.

    Large early steps find the right basin, and small late steps average out the noise. The rate is lower where steps
    accumulate: under Adam, whose steps keep their direction, and for a network, whose weights are unbounded.
    """
    decay = compute_remaining_fraction(settings, server_round)
    if settings.halving_rounds:
        decay /= 1 + server_round / settings.halving_rounds
    reduction = 1.0
    if settings.optimiser == "adam":
        reduction *= RATE_REDUCTION
    if not is_circuit:
        reduction *= RATE_REDUCTION
    return settings.learning_rate * decay * reduction


def compute_remaining_fraction(settings: LearnerSettings, server_round: int) -> float:
    """Return the fraction of the run's rounds that remain at the start of `server_round`, which counts from 1."""
    return max(1 - (server_round - 1) / max(settings.rounds, 1), 0)
