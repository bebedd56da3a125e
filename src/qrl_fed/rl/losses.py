"""The Huber loss of the temporal-difference (TD) error, and one optimiser step on it."""

import math
from typing import NamedTuple

import numpy as np

from qrl_fed.jit import generic, inlined
from qrl_fed.qmodel.interface import Runner, backward
from qrl_fed.rl.optimisers import Adam, Optimiser, Spsa, apply_adam_update, apply_spsa_update, perturb_parameters
from qrl_fed.rl.replay import Batch
from qrl_fed.rl.rollout import find_best_action, forward_with_masks

HUBER_DELTA = 1.0  # the absolute error at which the loss changes from quadratic to linear


class Predictor(NamedTuple):
    """What is compared with the TD target: the action's output f_a, or its advantage w (f_a − max f)."""

    advantage_count: int = 0  # the outputs over which the maximum is taken, or 0 for f_a itself
    weight: float = 1.0  # w
    floor: float = -math.inf  # a prediction is trained no lower than this, however low its target is


Q_VALUE_PREDICTOR = Predictor()


@inlined
def compute_huber_loss(error: float) -> float:
    clipped_error = min(abs(error), HUBER_DELTA)
    return clipped_error * (abs(error) - clipped_error / 2)


@inlined
def compute_huber_gradient(error: float) -> float:
    return min(max(error, -HUBER_DELTA), HUBER_DELTA)


@inlined
def compute_prediction(outputs: np.ndarray, action: int, predictor: Predictor, lane: int) -> float:
    """Return the Q-value or the advantage of `action` in column `lane` of `outputs`."""
    if not predictor.advantage_count:
        return outputs[action, lane]
    best_action = find_best_action(outputs, predictor.advantage_count, lane)
    return np.float32(predictor.weight) * (outputs[action, lane] - outputs[best_action, lane])


@inlined
def _is_saturated(prediction: float, target: float, predictor: Predictor) -> bool:
    """Return whether both values are below the floor, where the loss does not depend on the prediction.

    An action that is far worse than the best needs only to rank below it. Fitting how much worse it is would take
    the capacity that the small advantages need.
    """
    return max(prediction, target) < predictor.floor


@inlined
def _compute_td_loss(prediction: float, target: float, predictor: Predictor) -> float:
    if _is_saturated(prediction, target, predictor):
        return compute_huber_loss(predictor.floor - target)
    return compute_huber_loss(prediction - target)


@inlined
def compute_td_loss_difference(outputs: np.ndarray, batch: Batch, predictor: Predictor) -> float:
    """Compare the loss under two parameter vectors, and write the mean of their TD errors to `batch.errors`.

    Args:
        outputs: Shape (output_count, ≥ 2 × batch_size): the outputs under the first vector, then under the second.
        batch: The transitions, with their TD targets.
        predictor: What is compared with the targets.

    Returns:
        The first loss minus the second, summed over the batch.
    """
    batch_size = len(batch.actions)
    difference = 0.0
    for lane in range(batch_size):
        action = batch.actions[lane]
        target = batch.targets[lane]
        first = compute_prediction(outputs, action, predictor, lane)
        second = compute_prediction(outputs, action, predictor, batch_size + lane)
        difference += _compute_td_loss(first, target, predictor) - _compute_td_loss(second, target, predictor)
        batch.errors[lane] = ((first - target) + (second - target)) / 2
    return difference


@inlined
def compute_td_output_gradients(outputs: np.ndarray, batch: Batch, predictor: Predictor) -> None:
    """Write the TD errors to `batch.errors`, and the gradient of the mean loss to `batch.output_gradients`.

    Args:
        outputs: The model's outputs on `batch.states`, of shape (output_count, ≥ batch_size).
        batch: The transitions, with their TD targets.
        predictor: What is compared with the targets.
    """
    batch_size = len(batch.actions)
    for lane in range(batch_size):
        prediction = compute_prediction(outputs, batch.actions[lane], predictor, lane)
        batch.errors[lane] = prediction - batch.targets[lane]
        gradient = compute_huber_gradient(batch.errors[lane]) / batch_size * predictor.weight
        if _is_saturated(prediction, batch.targets[lane], predictor):
            gradient = 0.0
        best_action = find_best_action(outputs, predictor.advantage_count, lane) if predictor.advantage_count else -1
        for action in range(len(batch.output_gradients)):
            sign = int(action == batch.actions[lane]) - int(action == best_action)  # branch-free, for speed
            batch.output_gradients[action, lane] = gradient * sign


@generic
def minimise_td_loss(
    optimiser: Optimiser,
    runner: Runner,
    parameters: np.ndarray,
    batch: Batch,
    predictor: Predictor,
    rng: np.random.Generator,
) -> None:
    """Take one optimiser step on the batch's mean TD loss, and write the TD errors to `batch.errors`.

    Args:
        optimiser: The optimiser of `parameters`.
        runner: The model. SPSA needs 2 × batch_size lanes, and Adam needs support for `backward`.
        parameters: float32 of shape (1, parameter_count). Updated in place.
        batch: The transitions, with their TD targets.
        predictor: What is compared with the targets.
        rng: The generator for perturbations and shots.
    """
    raise NotImplementedError


@minimise_td_loss.register(Spsa)
def _minimise_with_spsa(
    optimiser: Spsa,
    runner: Runner,
    parameters: np.ndarray,
    batch: Batch,
    predictor: Predictor,
    rng: np.random.Generator,
) -> None:
    batch_size = len(batch.actions)
    c = perturb_parameters(optimiser, parameters, runner.live_indices, rng)
    forward_with_masks(runner, optimiser.perturbed_parameters, batch.states, batch.masks, batch_size, rng)
    difference = compute_td_loss_difference(runner.outputs, batch, predictor)
    apply_spsa_update(optimiser, parameters, runner.live_indices, difference / batch_size / (2 * c))


@minimise_td_loss.register(Adam)
def _minimise_with_adam(
    optimiser: Adam,
    runner: Runner,
    parameters: np.ndarray,
    batch: Batch,
    predictor: Predictor,
    rng: np.random.Generator,
) -> None:
    forward_with_masks(runner, parameters, batch.states, batch.masks, len(batch.actions), rng)
    compute_td_output_gradients(runner.outputs, batch, predictor)
    backward(runner, parameters, batch.states, batch.output_gradients, optimiser.gradient, rng)
    apply_adam_update(optimiser, parameters)
