"""The interface through which learners and evaluators run any model: a compiled circuit, a network or a back end."""

from functools import singledispatch
from typing import NamedTuple, Protocol

import numpy as np

from qrl_fed.jit import generic


class Runner(Protocol):
    """A model with its working buffers, for use by one thread. `forward` must be registered for its class.

    A lane is a column of the buffers, and holds one evaluation: one parameter vector on one state.
    """

    @property
    def outputs(self) -> np.ndarray:
        """The results of the last `forward`, float32 of shape (output_count, lane_count)."""
        ...

    @property
    def live_indices(self) -> np.ndarray:
        """The indices of the parameters that can change an output, int64."""
        ...

    @property
    def execution_counts(self) -> np.ndarray:
        """The circuits run (or states evaluated) and the shots taken so far, int64 of shape (2,)."""
        ...


class RunnerOptions(NamedTuple):
    """The arguments of `CircuitModel.make_runner`, which documents them, as it passes them to a back end."""

    lane_count: int
    shots: int
    training: bool = False
    adaptive: bool = False
    gradient: bool = False
    choosing: bool = False


@generic
def forward(
    runner: Runner, parameters: np.ndarray, states: np.ndarray, state_count: int, rng: np.random.Generator
) -> None:
    """Evaluate the model. Output o of parameter vector v on state s goes to `runner.outputs[o, v * state_count + s]`.

    Args:
        runner: A runner with at least `len(parameters) * state_count` lanes.
        parameters: One or two parameter vectors, float32 of shape (1 or 2, parameter_count).
        states: One state in each column, in an array from `allocate_aligned(feature_count, state_count)`.
        state_count: The number of leading columns of `states` to evaluate.
        rng: The generator for shots.
    """
    raise NotImplementedError


@singledispatch
def forward_pairwise(runner: Runner, parameters: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> None:
    """Evaluate parameter vector n on state n, in one job of an external back end. Lane n receives the outputs.

    Args:
        runner: An external back end's runner, with at least `len(parameters)` lanes.
        parameters: float32 of shape (lane_count, parameter_count).
        states: As for `forward`, with at least `lane_count` columns.
        rng: The generator for shots.
    """
    raise NotImplementedError


@generic
def backward(
    runner: Runner,
    parameters: np.ndarray,
    states: np.ndarray,
    output_gradients: np.ndarray,
    gradient: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Compute the vector-Jacobian product Σ output_gradients[a, s] × ∂Q(s, a)/∂parameters.

    Args:
        runner: A runner whose last call was `forward` with the same `parameters` and `states`.
        parameters: float32 of shape (1, parameter_count).
        states: As for `forward`.
        output_gradients: float32 of shape (action_count, state_count).
        gradient: Receives the result. float32 of shape (parameter_count,).
        rng: The generator for shots.
    """
    raise NotImplementedError
