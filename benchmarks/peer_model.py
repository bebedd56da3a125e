"""`ModelFunction`'s interface on PennyLane with jitted JAX: merged rotations, complex64, and exact gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from peer_jax import COMPILER_OPTIONS, build_pennylane_function
from peer_work import build_model_workload, evaluate_expression

from qrl_fed.qmodel.model import CircuitModel

BATCH_STATES = 64  # a batch is padded to a multiple of this, so that JAX compiles each function for one shape only


class PennyLaneModel:
    """A replacement for `job.model`. `batching` is the transform over states, "map" or "vmap"."""

    def __init__(self, model: CircuitModel, batching: str) -> None:
        self.action_count = len(model.spec.actions)
        workload = build_model_workload(model)
        compute_probabilities = build_pennylane_function(workload)

        def evaluate_state(theta: jax.Array, state: jax.Array) -> jax.Array:
            inputs = evaluate_expression(workload.encoding, jnp, u=state)
            return (compute_probabilities(theta, inputs)[:, None] * workload.outcome_values).sum(axis=0)

        def evaluate_batch(theta: jax.Array, states: jax.Array) -> jax.Array:
            if batching == "map":
                return jax.lax.map(lambda state: evaluate_state(theta, state), states)
            return jax.vmap(evaluate_state, (None, 0))(theta, states)

        def compute_objective(theta: jax.Array, states: jax.Array, weights: jax.Array) -> jax.Array:
            return (weights * evaluate_batch(theta, states)).sum()

        options = {"xla_cpu_enable_fast_math": True, **COMPILER_OPTIONS[batching]}
        self._evaluate_state = jax.jit(evaluate_state, compiler_options=options)
        self._evaluate_batch = jax.jit(evaluate_batch, compiler_options=options)
        self._compute_gradient = jax.jit(jax.grad(compute_objective), compiler_options=options)

    def __call__(self, parameters: np.ndarray, states: np.ndarray) -> np.ndarray:
        theta = parameters.astype(np.float32)
        if states.ndim == 1:
            return np.asarray(self._evaluate_state(theta, states))
        return np.concatenate([self._evaluate_batch(theta, batch) for batch in _split_rows(states)])[: len(states)]

    def compute_gradient(self, parameters: np.ndarray, states: np.ndarray, output_gradients: np.ndarray) -> np.ndarray:
        theta = parameters.astype(np.float32)
        batches = zip(_split_rows(states), _split_rows(output_gradients), strict=True)
        return np.sum([self._compute_gradient(theta, *batch) for batch in batches], axis=0, dtype=float)


def _split_rows(rows: np.ndarray) -> np.ndarray:
    """Pad `rows` with zeros, and return float32 of shape (batch_count, BATCH_STATES, column_count)."""
    padded_rows = np.pad(rows.astype(np.float32), ((0, -len(rows) % BATCH_STATES), (0, 0)))
    return padded_rows.reshape(-1, BATCH_STATES, rows.shape[1])
