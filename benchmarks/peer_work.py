"""The workload that `peers.py` gives to every simulator, derived from a model's circuit description."""

from collections.abc import Callable
from functools import cache
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit.library import efficient_su2

from qrl_fed.circuits import angles
from qrl_fed.circuits.bases import apply_to_each_bit
from qrl_fed.circuits.description import Gate
from qrl_fed.circuits.noise import NOISE_PRESETS, to_sparse
from qrl_fed.config import build_config
from qrl_fed.qmodel.model import CircuitModel, build_model
from qrl_fed.tasks.trajectory.server import build_trajectory_spec

# The settings of each benchmark circuit.
CIRCUITS: dict[str, dict[str, Any]] = {
    **{version: {"version": version} for version in "ABCD"},
    "ring": {"version": "A", "entanglement": "ring"},
    "deep": {"version": "B", "entanglement": "ring", "layers": 4},
    "upload": {
        "circuit": Path(__file__).parents[1] / "scenarios/reuploading.qasm",
        "features": ("stay_cost", "extend_cost", "jump", "step"),
        "encoding": "none",
    },
    **{f"wide{n}": {"circuit": efficient_su2(n, entanglement="circular")} for n in (12, 16)},
}
MODES = {"exact": (0, None), "shots": (512, None), "noise": (0, "eagle")}  # (shots, noise preset)
BATCHES = {"step": (2, 32), "decision": (1, 1), "gradient": (1, 32)}  # (parameter sets, states)
# Iteration i of a loop adds DRIFT × (i mod DRIFT_PERIOD) to every parameter and feature, so that a compiler cannot
# hoist any computation out of the loop.
DRIFT = np.float32(0.01)
DRIFT_PERIOD = 16  # iterations
CNOT = np.eye(4)[[0, 1, 3, 2]]  # the control is the higher bit
MAX_FULL_READOUT_QUBITS = 8  # for a wider state, marginalising in the simulator is faster than copying it out

# Takes parameters (sets, parameters), states (states, features) and an iteration count. Returns the sum over the
# iterations of the outputs (sets, states, outputs). In a gradient case it returns the sum of the gradients
# (parameters,) instead, of output 0 summed over the even states plus output 1 summed over the odd states.
Loop = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


class Case(NamedTuple):
    """One benchmark case, as keys of `MODES`, `BATCHES` and `CIRCUITS`."""

    mode: str
    batch: str
    circuit: str


class Workload(NamedTuple):
    """A circuit restricted to its active qubits. Its outputs are `probabilities @ outcome_values`."""

    qubit_count: int
    # A block is a two-qubit gate, or consecutive rotations of one qubit: an optional RX, any RYs, an optional RZ.
    blocks: list[list[Gate]]
    encoding: str  # an expression in the feature `u`
    measured_qubits: list[int]
    outcome_values: np.ndarray  # float32 (2^measured qubits, outputs); the first measured qubit is the lowest bit
    noise: str | None
    shots: int
    is_gradient: bool


@cache
def get_model(circuit_name: str, noise: str | None) -> CircuitModel:
    config = build_config(**CIRCUITS[circuit_name], noise=noise)
    model = build_model(build_trajectory_spec(config), config)
    assert isinstance(model, CircuitModel)
    return model


def draw_inputs(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Return seeded random parameters (sets, parameters) and unencoded states (states, features), as float32."""
    model = get_model(case.circuit, None)
    set_count, state_count = BATCHES[case.batch]
    rng = np.random.default_rng(0)
    parameters = rng.uniform(-np.pi, np.pi, (set_count, model.parameter_count)).astype(np.float32)
    states = rng.standard_normal((state_count, len(model.circuit.inputs)), np.float32)
    return parameters, states


def build_workload(case: Case) -> Workload:
    shots, noise = MODES[case.mode]
    return build_model_workload(get_model(case.circuit, noise), shots, is_gradient=case.batch == "gradient")


def build_model_workload(model: CircuitModel, shots: int = 0, is_gradient: bool = False) -> Workload:
    """Return the workload of `model`, pruned to the gates that can affect an output."""
    noise = model.settings.noise
    [basis] = model.bases
    head = model.head
    weights, biases = np.split(head.default_coefficients, [len(head.output_indices)])
    output_weights = np.eye(len(biases))[:, head.output_indices] * weights
    output_values = output_weights @ basis.compute_eigenvalues() + biases[:, None]
    output_values = apply_to_each_bit(model.routed.confusion_matrices, output_values)

    readout_qubits = [qubit for qubit, pauli in enumerate(reversed(basis.label)) if pauli != "I"]
    gates = _find_noisy_light_cone(model, set(readout_qubits)) if noise else model.light_cone
    active_qubits = sorted({qubit for gate in gates for qubit in gate.qubits})
    measured_qubits = active_qubits if len(active_qubits) <= MAX_FULL_READOUT_QUBITS else readout_qubits
    # For each outcome of the measured qubits, its index among the outcomes of the whole circuit.
    outcome_indices = [
        sum((outcome >> bit & 1) << qubit for bit, qubit in enumerate(measured_qubits))
        for outcome in range(2 ** len(measured_qubits))
    ]
    renumbered_gates = [gate._replace(qubits=tuple(map(active_qubits.index, gate.qubits))) for gate in gates]
    blocks = [list(block) for _, block in groupby(_sort_rotations(renumbered_gates), lambda gate: gate.qubits)]
    return Workload(
        qubit_count=len(active_qubits),
        blocks=blocks,
        encoding=angles.ENCODINGS[model.spec.encoding],
        measured_qubits=list(map(active_qubits.index, measured_qubits)),
        outcome_values=output_values[:, outcome_indices].T.astype(np.float32),
        noise=noise,
        shots=shots,
        is_gradient=is_gradient,
    )


def _sort_rotations(gates: list[Gate]) -> list[Gate]:
    """Sort each run of one-qubit gates by qubit, so that a qubit's rotations are adjacent and can be merged."""
    sorted_gates = []
    for qubit_count, run in groupby(gates, lambda gate: len(gate.qubits)):
        run_gates = list(run)
        if qubit_count == 1:
            run_gates.sort(key=lambda gate: gate.qubits)
        sorted_gates += run_gates
    return sorted_gates


def _find_noisy_light_cone(model: CircuitModel, readout_qubits: set[int]) -> list[Gate]:
    """Return every gate that is causally connected to a readout, except the noiseless RZs that have no effect.

    A gate that commutes with the readouts is included, because its noise channel can still affect them.
    """
    connected_qubits = set(readout_qubits)
    gates = []
    for gate in reversed(model.circuit.gates):
        if connected_qubits & set(gate.qubits) and (gate.name != "rz" or gate in model.light_cone):
            connected_qubits |= set(gate.qubits)
            gates.append(gate)
    return gates[::-1]


def evaluate_expression(expression: str, xp: ModuleType, **variables: Any) -> Any:
    """Evaluate an angle in `t` and `x`, which are indexed on their first axis, or an encoding in `u`.

    `xp` is the array module: NumPy or jax.numpy.
    """

    def get_variable(name: str) -> Any:
        prefix, index = name[0], name[1:]
        return variables[prefix][int(index)] if index else variables[prefix]

    return angles.evaluate_angle(expression, get_variable, lambda name, value: getattr(xp, name)(value))


def compute_outputs(workload: Workload, probabilities: Any, normals: Any, xp: ModuleType = np) -> Any:
    """Return the exact outputs or, with shots, a normal sample with the mean and covariance of that many shots."""
    values = workload.outcome_values
    if not workload.shots:
        return probabilities @ values
    output_count = values.shape[1]
    pairs = [(i, j) for i in range(output_count) for j in range(i + 1)]
    products = [values[:, i] * values[:, j] for i, j in pairs]
    moments = xp.moveaxis(probabilities @ np.column_stack([values, *products]), -1, 0)
    # The Cholesky factorisation is unrolled, because LAPACK is slower on matrices this small.
    cholesky: dict[tuple[int, int], Any] = {}
    for index, (i, j) in enumerate(pairs, start=output_count):
        covariance = moments[index] - moments[i] * moments[j]
        residual = covariance - sum(cholesky[i, k] * cholesky[j, k] for k in range(j))
        cholesky[i, j] = xp.sqrt(xp.maximum(residual, 1e-7)) if i == j else residual / cholesky[j, j]
    errors = [sum(cholesky[i, j] * normals[..., j] for j in range(i + 1)) for i in range(output_count)]
    return xp.stack([moments[i] + errors[i] / workload.shots**0.5 for i in range(output_count)], -1)


def make_batched_loop(
    workload: Workload, rotations: list[list[Gate]], simulate: Callable[[np.ndarray], np.ndarray]
) -> Loop:
    """Return a loop that evaluates all of its iterations with one call to `simulate`.

    Args:
        workload: The workload.
        rotations: For each rotation of the peer's circuit, the gates that were merged into it.
        simulate: Maps angles (circuits, rotations) to probabilities (circuits, outcomes).
    """
    rng = np.random.default_rng(0)
    expressions = [gate.angle for gates in rotations for gate in gates]

    def count_variables(prefix: str) -> int:
        return 1 + max(index for angle in expressions for index in angles.find_variable_indices(angle, prefix))

    parameter_count = count_variables("t")
    input_count = count_variables("x")
    compound_expressions = [angle for angle in dict.fromkeys(expressions) if not angle.isalnum()]
    terms = [f"t{index}" for index in range(parameter_count)]
    terms += [f"x{index}" for index in range(input_count)]
    terms += compound_expressions
    # How often each term occurs in the angle of each rotation, with shape (terms, rotations).
    counts = np.array([[sum(gate.angle == term for gate in gates) for gates in rotations] for term in terms], float)
    theta_counts, x_counts, compound_counts = np.split(counts, [parameter_count, parameter_count + input_count])

    def run_loop(parameters: np.ndarray, states: np.ndarray, iteration_count: int) -> np.ndarray:
        drift = DRIFT * (np.arange(iteration_count) % DRIFT_PERIOD)[:, None, None, None]
        theta = parameters[:, None, :parameter_count] + drift
        x = evaluate_expression(workload.encoding, np, u=states[:, :input_count] + drift)
        rotation_angles = theta @ theta_counts + x @ x_counts
        for expression, row in zip(compound_expressions, compound_counts, strict=True):
            value = evaluate_expression(expression, np, t=np.moveaxis(theta, -1, 0), x=np.moveaxis(x, -1, 0))
            rotation_angles += value[..., None] * row
        probabilities = simulate(rotation_angles.reshape(-1, len(rotations)))
        normals = None
        if workload.shots:
            normals = rng.standard_normal((len(probabilities), workload.outcome_values.shape[1]))
        return compute_outputs(workload, probabilities, normals).reshape(*rotation_angles.shape[:3], -1).sum(0)

    return run_loop


def merge_rotations(workload: Workload, block: list[Gate]) -> list[list[Gate]]:
    """Group a block's consecutive rotations about the same axis. With noise, each gate stays separate."""
    if workload.noise:
        return [[gate] for gate in block]
    return [list(run) for _, run in groupby(block, lambda gate: gate.name)]


@cache
def get_kraus_operators(noise: str) -> dict[str, np.ndarray]:
    """Return the Kraus operators of each noisy gate's error. The error of a CNOT is symmetric in its qubits."""
    from qrl_fed.qmodel.backends.aer import to_kraus_channel

    operators = {}
    for gate_name, qubit_count in {"rx": 1, "ry": 1, "cx": 2}.items():
        transfer = to_sparse(NOISE_PRESETS[noise].get_transfer_matrix(qubit_count))
        operators[gate_name] = np.array(to_kraus_channel(transfer, qubit_count).data)
    return operators


def to_superoperator(kraus_operators: np.ndarray) -> np.ndarray:
    """Return the channel as a matrix that acts on a density matrix flattened in row-major order."""
    return sum(np.kron(operator, operator.conj()) for operator in kraus_operators)
