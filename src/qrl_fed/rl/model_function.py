"""The federated model as a NumPy function of parameters and states, with its gradient."""

import numpy as np
from numpy.typing import ArrayLike

from qrl_fed.common.errors import InputError
from qrl_fed.common.validation import check_array
from qrl_fed.jit import compiled
from qrl_fed.jit.lanes import allocate_aligned
from qrl_fed.qmodel.interface import Runner, backward, forward
from qrl_fed.qmodel.model import Model, evaluate_model, select_implementation

BATCH_STATES = 256  # states in one call of the simulator, or in one job; more would overflow the processor's cache


class ModelFunction:
    """Evaluates the run's model on its back end, under its shots and noise. One thread may use it.

    Attributes:
        parameter_count: The length of a parameter vector.
        feature_count: The length of a state.
        action_count: The number of outputs for each state.
    """

    def __init__(self, model: Model, rng: np.random.Generator) -> None:
        self.parameter_count = model.parameter_count
        self.feature_count = len(model.spec.features)
        self.action_count = len(model.spec.actions)
        self._model = model
        self._rng = rng
        self._runner = model.make_runner(BATCH_STATES, model.settings.shots, training=True)
        self._gradient_runner: Runner | None = None  # compiled only if the learner needs it

    def __call__(self, parameters: ArrayLike, states: ArrayLike) -> np.ndarray:
        """Compute the outputs, which for a circuit are the expectation values of the actions' observables.

        Args:
            parameters: Shape (parameter_count,).
            states: Observations from the job's `env`, of shape (feature_count,) or (state_count, feature_count).

        Returns:
            float32 of shape (action_count,) or (state_count, action_count).

        Raises:
            InputError: If an argument has another shape, or an angle is not finite.
        """
        parameter_rows = self._to_parameter_rows(parameters)
        state_array = np.asarray(states, np.float32)
        if state_array.shape == (self.feature_count,):
            return evaluate_model(self._runner, parameter_rows, state_array[None], self._rng)[0, 0]
        self._check_states(state_array)
        outputs = np.empty((len(state_array), self.action_count), np.float32)
        for start in range(0, len(state_array), BATCH_STATES):
            batch = slice(start, start + BATCH_STATES)
            outputs[batch] = evaluate_model(self._runner, parameter_rows, state_array[batch], self._rng)[0]
        return outputs

    def compute_gradient(self, parameters: ArrayLike, states: ArrayLike, output_gradients: ArrayLike) -> np.ndarray:
        """Compute the gradient of `(output_gradients * model(parameters, states)).sum()`, a vector-Jacobian product.

        It is exact without shots. With shots, it is estimated by the parameter-shift rule.

        Args:
            parameters: Shape (parameter_count,).
            states: Shape (state_count, feature_count).
            output_gradients: The derivative of the objective with respect to each output, of shape
                (state_count, action_count).

        Returns:
            float64 of shape (parameter_count,).

        Raises:
            InputError: If an argument has another shape, or is not finite.
        """
        parameter_rows = self._to_parameter_rows(parameters)
        state_array = np.asarray(states, np.float32)
        self._check_states(state_array)
        weights = np.asarray(output_gradients, np.float32)
        check_array("output_gradients", weights, np.float32, (len(state_array), self.action_count))
        if self._gradient_runner is None:
            # The parameter-shift rule evaluates two parameter vectors at once.
            shots = self._model.settings.shots
            self._gradient_runner = self._model.make_runner(2 * BATCH_STATES, shots, training=True, gradient=True)
        run_backward = select_implementation(_run_backward, self._gradient_runner)

        total = np.zeros(self.parameter_count)
        gradient = np.zeros(self.parameter_count, np.float32)
        columns = allocate_aligned(self.feature_count, BATCH_STATES)
        for start in range(0, len(state_array), BATCH_STATES):
            batch = slice(start, start + BATCH_STATES)
            batch_weights = np.ascontiguousarray(weights[batch].T)
            columns[:, : batch_weights.shape[1]] = state_array[batch].T
            run_backward(self._gradient_runner, parameter_rows, columns, batch_weights, gradient, self._rng)
            total += gradient
        return total

    def count_executions(self) -> tuple[int, int]:
        """Return the numbers of circuits and shots that have been run so far."""
        runners = (runner for runner in (self._runner, self._gradient_runner) if runner is not None)
        circuit_count, shot_count = np.sum([runner.execution_counts for runner in runners], axis=0).tolist()
        return circuit_count, shot_count

    def _to_parameter_rows(self, parameters: ArrayLike) -> np.ndarray:
        parameter_array = np.array(parameters, np.float32)
        if parameter_array.shape != (self.parameter_count,):
            raise InputError(f"parameters must have shape ({self.parameter_count},), not {parameter_array.shape}")
        return parameter_array[None]

    def _check_states(self, states: np.ndarray) -> None:
        check_array("states", states, np.float32, (None, self.feature_count))


@compiled
def _run_backward(
    runner: Runner,
    parameters: np.ndarray,
    states: np.ndarray,
    output_gradients: np.ndarray,
    gradient: np.ndarray,
    rng: np.random.Generator,
) -> None:
    forward(runner, parameters, states, output_gradients.shape[1], rng)
    backward(runner, parameters, states, output_gradients, gradient, rng)
