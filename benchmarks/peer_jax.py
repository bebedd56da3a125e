"""PennyLane and TensorCircuit on JAX, in complex64, with the whole loop compiled by XLA."""

import os
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from opt_einsum import RandomGreedy
from peer_work import (
    CNOT,
    DRIFT,
    DRIFT_PERIOD,
    Loop,
    Workload,
    compute_outputs,
    evaluate_expression,
    get_kraus_operators,
    to_superoperator,
)

from qrl_fed.circuits.description import ROTATIONS, Gate

# This flag makes XLA compile a loop to one kernel instead of dispatching each operation, which is several times
# faster for small circuits.
os.environ["XLA_FLAGS"] = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000"
# Under `vmap`, the library calls that XLA would make for such small products are slower than its generated code.
COMPILER_OPTIONS = {"map": {}, "vmap": {"xla_cpu_experimental_ynn_fusion_type": ""}}
ProbabilityFunction = Callable[[jax.Array, jax.Array], jax.Array]  # takes the parameters and the encoded inputs


def _build_unitary(gates: list[Gate], theta: jax.Array, x: jax.Array) -> jax.Array:
    """Return the product of one qubit's rotations. XLA compiles these sums to faster code than four entries."""

    def sum_half_angles(name: str) -> jax.Array:
        return sum(evaluate_expression(gate.angle, jnp, t=theta, x=x) for gate in gates if gate.name == name) / 2

    half_x, half_y, half_z = map(sum_half_angles, ROTATIONS)
    ry_matrix = jnp.cos(half_y) * np.eye(2, dtype=np.float32) + jnp.sin(half_y) * np.float32([[0, -1], [1, 0]])
    matrix = ry_matrix.astype(jnp.complex64)
    if gates[-1].name == "rz":
        matrix = jax.lax.complex(jnp.cos(half_z) * ry_matrix, jnp.sin(half_z) * np.float32([[-1], [1]]) * ry_matrix)
    if gates[0].name == "rx":
        matrix = jnp.cos(half_x) * matrix - 1j * jnp.sin(half_x) * matrix[:, ::-1]
    return matrix


def _get_wires(workload: Workload, block: list[Gate]) -> list[int]:
    """Return the wires of a block. In both libraries, wire 0 is the highest bit."""
    return [workload.qubit_count - 1 - qubit for qubit in block[0].qubits]


def build_pennylane_loop(workload: Workload, variant: str) -> Loop:
    """Return PennyLane's loop. `variant` is the batching transform, "map" or "vmap"."""
    return _compile_loop(workload, build_pennylane_function(workload), variant)


def build_pennylane_function(workload: Workload) -> ProbabilityFunction:
    """Return a QNode that simulates the workload's circuit on one input."""
    import pennylane as qml

    @qml.qnode(
        qml.device("default.mixed" if workload.noise else "default.qubit", wires=workload.qubit_count), interface="jax"
    )
    def compute_probabilities(theta: jax.Array, x: jax.Array) -> jax.Array:
        for block in workload.blocks:
            wires = _get_wires(workload, block)
            for gates in [[gate] for gate in block] if workload.noise else [block]:
                name = gates[0].name
                if not gates[0].angle:
                    (qml.CNOT if name == "cx" else qml.CZ)(wires)
                else:
                    qml.QubitUnitary(_build_unitary(gates, theta, x), wires)
                if workload.noise and name in get_kraus_operators(workload.noise):
                    qml.QubitChannel(list(get_kraus_operators(workload.noise)[name]), wires)
        return qml.probs([workload.qubit_count - 1 - qubit for qubit in reversed(workload.measured_qubits)])

    return compute_probabilities


def build_tensorcircuit_loop(workload: Workload, variant: str) -> Loop:
    """Return TensorCircuit's loop. `variant` is "map" or "vmap", with " searched" to search for a contraction order."""
    import tensorcircuit as tc
    import tensornetwork as tn

    tc.set_backend("jax")
    # On a ring, a searched order of contraction may be three times faster than the default one, or ten times slower.
    batching, _, searched = variant.partition(" ")
    if searched:
        tc.set_contractor("custom_stateful", RandomGreedy, opt_conf={"max_repeats": 256}, preprocessing=True)
    else:
        tc.set_contractor("greedy", preprocessing=True)

    def simulate_statevector(theta: jax.Array, x: jax.Array) -> jax.Array:
        circuit = tc.Circuit(workload.qubit_count)
        for block in workload.blocks:
            if not block[0].angle:
                getattr(circuit, block[0].name)(*_get_wires(workload, block))
            else:
                circuit.any(*_get_wires(workload, block), unitary=_build_unitary(block, theta, x))
        state = circuit.state()
        unmeasured_axes = tuple(
            workload.qubit_count - 1 - qubit
            for qubit in range(workload.qubit_count)
            if qubit not in workload.measured_qubits
        )
        probabilities = state.real**2 + state.imag**2
        return (
            probabilities.reshape([2] * workload.qubit_count).sum(unmeasured_axes).ravel()
            if unmeasured_axes
            else probabilities
        )

    def build_channel(gate: Gate, theta: jax.Array, x: jax.Array) -> jax.Array:
        if gate.name == "cx":
            ideal = np.kron(CNOT, CNOT)
        else:
            unitary = _build_unitary([gate], theta, x)
            ideal = jnp.kron(unitary, unitary.conj())
        error = get_kraus_operators(workload.noise).get(gate.name)
        return ideal if error is None else to_superoperator(error).astype(np.complex64) @ ideal

    def simulate_density_matrix(theta: jax.Array, x: jax.Array) -> jax.Array:
        circuit = tc.DMCircuit2(workload.qubit_count)
        for block in workload.blocks:
            merged = reduce(jnp.matmul, [build_channel(gate, theta, x) for gate in reversed(block)])
            circuit.apply_superoperator(merged, *_get_wires(workload, block))
        # Contracting only the diagonal is up to 100 times faster than forming the density matrix.
        density = circuit.get_dm_as_quoperator()
        nodes = sorted(density.nodes, key=lambda node: node._stable_id_)
        diagonal_edges = []
        for ket, bra in zip(density.out_edges, density.in_edges, strict=True):
            nodes.append(tn.Node(jnp.array([[[1, 0], [0, 0]], [[0, 0], [0, 1]]], jnp.complex64)))
            tn.connect(nodes[-1][0], ket)
            tn.connect(nodes[-1][1], bra)
            diagonal_edges.append(nodes[-1][2])
        return tc.cons.contractor(nodes, output_edge_order=diagonal_edges).tensor.real.ravel()

    return _compile_loop(workload, simulate_density_matrix if workload.noise else simulate_statevector, batching)


def _compile_loop(workload: Workload, compute_probabilities: ProbabilityFunction, batching: str) -> Loop:
    """Compile the whole benchmark loop around a function that simulates one circuit."""

    def map_rows(function: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
        if len(rows) == 1:
            return function(rows[0])[None]
        return jax.lax.map(function, rows) if batching == "map" else jax.vmap(function)(rows)

    def run_loop(parameters: jax.Array, states: jax.Array, iteration_count: int) -> jax.Array:
        def evaluate_iteration(index: jax.Array, parameters: jax.Array) -> jax.Array:
            drift = DRIFT * (index % DRIFT_PERIOD)
            inputs = evaluate_expression(workload.encoding, jnp, u=states + drift)

            def simulate_inputs(theta: jax.Array) -> jax.Array:
                return map_rows(lambda x: compute_probabilities(theta, x), inputs)

            probabilities = map_rows(simulate_inputs, parameters + drift)
            normals = jax.random.normal(jax.random.key(index), output_shape) if workload.shots else None
            return compute_outputs(workload, probabilities, normals, jnp)

        output_shape = (len(parameters), len(states), workload.outcome_values.shape[1])
        if workload.is_gradient:
            output_gradients = np.eye(2, dtype=np.float32)[np.arange(len(states)) % 2]
            compute_gradient = jax.grad(
                lambda parameters, index: (evaluate_iteration(index, parameters) * output_gradients).sum()
            )
            return jax.lax.fori_loop(
                0,
                iteration_count,
                lambda n, total: total + compute_gradient(parameters, n)[0],
                jnp.zeros_like(parameters[0]),
            )
        return jax.lax.fori_loop(
            0, iteration_count, lambda n, total: total + evaluate_iteration(n, parameters), jnp.zeros(output_shape)
        )

    compiled = jax.jit(run_loop, compiler_options={"xla_cpu_enable_fast_math": True, **COMPILER_OPTIONS[batching]})
    return lambda parameters, states, iteration_count: np.asarray(compiled(parameters, states, iteration_count))
