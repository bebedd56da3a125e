"""Routing of a circuit onto a Qiskit back end or an Aer noise model, with the errors of the selected qubits."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Gate as QiskitGate
from qiskit.exceptions import QiskitError
from qiskit.providers import BackendV2
from qiskit.quantum_info import PTM
from qiskit.transpiler import CouplingMap, InstructionProperties, Target

from qrl_fed.circuits import noise
from qrl_fed.circuits.bases import group_measurement_bases
from qrl_fed.circuits.description import Circuit, Gate
from qrl_fed.circuits.from_qiskit import FUNCTION_ALIASES, STANDARD_GATES, reduce_gate
from qrl_fed.circuits.noise import NoiseStep, RoutedCircuit, Step
from qrl_fed.circuits.to_qiskit import append_gate, index_variable_angles, make_placeholder_parameters
from qrl_fed.common.errors import InputError, make_unknown_name_error, require_extra

if TYPE_CHECKING:
    from qiskit_aer.noise import NoiseModel

Qubits = tuple[int, ...]
TranspileOptions = dict[str, Any]  # keyword arguments of `qiskit.transpile`


class CalibrationErrors(NamedTuple):
    """The errors in a back end's calibration, converted to the channels that Aer would build from them."""

    target: Target

    def _get_duration_and_error(self, operation_name: str, qubits: Qubits) -> tuple[float, float]:
        """Return an operation's duration in seconds and its error rate. A missing value is 0."""
        properties = self.target[operation_name].get(qubits) if operation_name in self.target else None
        if not properties:
            return 0, 0
        return properties.duration or 0, properties.error or 0

    def _get_lifetimes(self, qubit: int) -> tuple[float, float]:
        """Return a qubit's T1 and T2 in seconds. A missing value is infinite."""
        if not self.target.qubit_properties:
            return math.inf, math.inf
        properties = self.target.qubit_properties[qubit]
        return properties.t1 or math.inf, properties.t2 or math.inf

    def get_transfer_matrix(self, operation_name: str, qubits: Qubits) -> np.ndarray | None:
        """Return the Pauli transfer matrix of an operation's error, or None if it has no error."""
        if operation_name == "measure":
            return None
        duration, gate_error = self._get_duration_and_error(operation_name, qubits)
        if not duration and not gate_error:
            return None
        relaxation = noise.compute_relaxation(duration, [self._get_lifetimes(qubit) for qubit in qubits])
        return noise.apply_depolarising(relaxation, noise.solve_depolarising_probability(gate_error, relaxation))

    def get_readout_error(self, qubit: int) -> tuple[float, float]:
        """Return P(0 read as 1) and P(1 read as 0)."""
        _, probability = self._get_duration_and_error("measure", (qubit,))
        return probability, probability


class NoiseModelErrors(NamedTuple):
    """The errors of an Aer NoiseModel. They are read from private attributes, since it has no public accessor."""

    model: NoiseModel

    def get_transfer_matrix(self, operation_name: str, qubits: Qubits) -> np.ndarray | None:
        """Return the Pauli transfer matrix of an operation's error, or None if it has no error."""
        default_error = self.model._default_quantum_errors.get(operation_name)
        error = self.model._local_quantum_errors.get(operation_name, {}).get(qubits, default_error)
        if error is None:
            return None
        return noise.to_qiskit_order(PTM(error.to_quantumchannel()).data.real)

    def get_readout_error(self, qubit: int) -> tuple[float, float]:
        """Return P(0 read as 1) and P(1 read as 0). Raise ValueError if the model has correlated readout errors."""
        for qubits in self.model._local_readout_errors:
            if len(qubits) > 1:
                raise ValueError(f"the correlated readout error on qubits {qubits} is not supported")
        error = self.model._local_readout_errors.get((qubit,), self.model._default_readout_error)
        if error is None:
            return 0, 0
        return error.probabilities[0, 1], error.probabilities[1, 0]

    def build_transpile_options(self, qubit_count: int) -> TranspileOptions:
        """Return the options that transpile a circuit of `qubit_count` qubits for this noise model.

        If the pairs that have two-qubit errors connect enough qubits, they form the coupling map of a target.
        Otherwise the circuit is only translated to the model's basis gates, and is not routed.
        """
        local_errors = self.model._local_quantum_errors
        operations = [STANDARD_GATES.get(name) for name in self.model.basis_gates]
        gates = [gate for gate in operations if isinstance(gate, QiskitGate) and gate.num_qubits in (1, 2)]
        pairs = [pair for gate in gates if gate.num_qubits == 2 for pair in local_errors.get(gate.name, ())]
        coupling_map = CouplingMap(pairs)
        if not coupling_map.size() or len(coupling_map.largest_connected_component()) < qubit_count:
            return {"basis_gates": [gate.name for gate in gates], "optimization_level": 1}
        return {"target": self._build_target(gates, coupling_map.size()), "optimization_level": 2}

    def _build_target(self, gates: Sequence[QiskitGate], qubit_count: int) -> Target:
        """Return a target with this model's error rates, from which the transpiler selects the best qubits."""
        target = Target(num_qubits=qubit_count)
        single_qubits = [(qubit,) for qubit in range(qubit_count)]
        for gate in gates:
            gate_errors = self.model._local_quantum_errors.get(gate.name, {})
            error_rates = {qubits: 1 - max(error.probabilities) for qubits, error in gate_errors.items()}
            operands = single_qubits if gate.num_qubits == 1 else list(error_rates)
            if operands:
                properties = {qubits: InstructionProperties(error=error_rates.get(qubits, 0)) for qubits in operands}
                target.add_instruction(gate, properties)
        measure_properties = {
            qubits: InstructionProperties(error=np.mean(self.get_readout_error(*qubits))) for qubits in single_qubits
        }
        target.add_instruction(STANDARD_GATES["measure"], measure_properties)
        return target


DeviceErrors = CalibrationErrors | NoiseModelErrors


@cache
def load_fake_backend(name: str) -> BackendV2:
    """Return the fake back end `name` of qiskit-ibm-runtime. Raise InputError if it is unknown or not installed."""
    require_extra("ibm", f"noise = {name!r}")
    from qiskit_ibm_runtime import fake_provider

    backend_classes = {getattr(member, "backend_name", None): member for member in vars(fake_provider).values()}
    if name not in backend_classes:
        raise make_unknown_name_error("fake back end", name, filter(None, backend_classes))
    return backend_classes[name]()


def route_circuit(circuit: Circuit, device_name: str, device: BackendV2 | NoiseModel) -> RoutedCircuit:
    """Transpile `circuit` for `device`, and insert the device's error after each gate.

    Args:
        circuit: The circuit, with its readouts.
        device_name: The name by which results and error messages refer to the device.
        device: A Qiskit back end or an Aer noise model.

    Returns:
        The routed circuit. The same circuit and device always give the same layout.

    Raises:
        InputError: If the transpiler fails, or the device has an unsupported kind of error.
    """
    try:
        errors, transpile_options = _read_device(device, circuit.qubits)
        return _build_routed_circuit(circuit, device_name, errors, transpile_options)
    except (QiskitError, ValueError) as error:
        reason = " ".join(getattr(error, "message", str(error)).split())
        raise InputError(f"the circuit cannot be routed onto {device_name}: {reason}") from None


def _read_device(device: BackendV2 | NoiseModel, qubit_count: int) -> tuple[DeviceErrors, TranspileOptions]:
    if not hasattr(device, "target"):  # a NoiseModel; Aer is optional, so its class is not imported
        errors = NoiseModelErrors(device)
        return errors, errors.build_transpile_options(qubit_count)
    backend = cast(BackendV2, device)
    transpile_options = {"target": backend.target, "optimization_level": 2}
    # Only Aer's option is used. A fake back end also has it, but sets it only when it first runs a job.
    if type(backend).__module__.startswith("qiskit_aer") and backend.options.noise_model:
        return NoiseModelErrors(backend.options.noise_model), transpile_options
    return CalibrationErrors(backend.target), transpile_options


def _build_routed_circuit(
    circuit: Circuit, device_name: str, errors: DeviceErrors, transpile_options: TranspileOptions
) -> RoutedCircuit:
    angle_indices = index_variable_angles(circuit.gates)
    bases = group_measurement_bases(circuit)
    measured_qubits = [
        qubit for qubit in range(circuit.qubits) if any(basis.label[-1 - qubit] != "I" for basis in bases)
    ]
    logical = _build_logical_circuit(circuit, angle_indices, measured_qubits)
    initial_layout = _get_initial_layout(circuit, transpile_options.get("target"))
    physical = transpile(logical, **transpile_options, initial_layout=initial_layout, seed_transpiler=0)

    # The physical qubit on which each logical qubit ends.
    final_qubits = physical.layout.final_index_layout() if physical.layout else list(range(circuit.qubits))
    native_gates = _list_gates(physical)
    layout = sorted({*final_qubits, *(qubit for _, qubits in native_gates for qubit in qubits)})
    replacements = FUNCTION_ALIASES | {f"angle_{index}": f"({angle})" for angle, index in angle_indices.items()}
    transfer_indices: dict[noise.SparseTransferMatrix, int] = {}

    def to_wires(physical_qubits: Sequence[int]) -> Qubits:
        return tuple(map(layout.index, physical_qubits))

    @cache
    def get_noise_steps(operation_name: str, qubits: Qubits) -> list[Step]:
        matrix = errors.get_transfer_matrix(operation_name, qubits)
        if matrix is None:
            return []
        transfer_index = transfer_indices.setdefault(noise.to_sparse(matrix), len(transfer_indices))
        return [NoiseStep(to_wires(qubits), transfer_index)]

    def build_noisy_steps(gates: Sequence[tuple[QiskitGate, Qubits]]) -> list[Step]:
        steps: list[Step] = []
        for gate, qubits in gates:
            steps += reduce_gate(gate, list(to_wires(qubits)), replacements)
            steps += get_noise_steps(gate.name, qubits)
        return steps

    def build_measurement_steps(rotation_gates: Sequence[Gate]) -> tuple[Step, ...]:
        rotations = QuantumCircuit(physical.num_qubits)
        for gate in rotation_gates:
            append_gate(rotations, gate._replace(qubits=(final_qubits[gate.qubits[0]],)), {}, ())
        if rotation_gates:
            fixed_layout_options: TranspileOptions = transpile_options | {
                "layout_method": "trivial",
                "optimization_level": 1,
            }
            rotations = transpile(rotations, **fixed_layout_options)
        steps = build_noisy_steps(_list_gates(rotations))
        for qubit in measured_qubits:
            steps += get_noise_steps("measure", (final_qubits[qubit],))
        return tuple(steps)

    # These two calls fill `transfer_indices`.
    circuit_steps = tuple(build_noisy_steps(native_gates))
    measurement_steps = tuple(build_measurement_steps(basis.get_rotation_gates()) for basis in bases)
    gate_counts = Counter(gate.name for gate, _ in native_gates)
    physical_two_qubit_count = sum(len(qubits) == 2 for _, qubits in native_gates)
    logical_two_qubit_count = sum(len(gate.qubits) == 2 for gate in circuit.gates)
    return RoutedCircuit(
        device=device_name,
        layout=tuple(layout),
        steps=circuit_steps,
        endings=measurement_steps,
        transfers=tuple(transfer_indices),
        wires=to_wires(final_qubits),
        misreads=tuple(map(errors.get_readout_error, final_qubits)),
        gates=tuple(sorted(gate_counts.items())),
        added=physical_two_qubit_count - logical_two_qubit_count,
    )


def _get_initial_layout(circuit: Circuit, target: Target | None) -> list[int] | None:
    """Return the physical qubits that the circuit's author chose, if any. Raise ValueError if `target` lacks one."""
    if circuit.layout is None or target is None:
        return None
    highest_qubit = max(circuit.layout.physical_qubits)
    if highest_qubit >= target.num_qubits:
        raise ValueError(f"it uses physical qubit {highest_qubit}, which the device lacks: give it untranspiled")
    return list(circuit.layout.physical_qubits)


def _build_logical_circuit(
    circuit: Circuit, angle_indices: dict[str, int], measured_qubits: list[int]
) -> QuantumCircuit:
    """Return `circuit` as a Qiskit circuit, with a placeholder parameter for each variable angle."""
    placeholders = make_placeholder_parameters(angle_indices)
    logical = QuantumCircuit(circuit.qubits, circuit.qubits)
    for gate in circuit.gates:
        append_gate(logical, gate, angle_indices, placeholders)
    # Without a barrier the transpiler would remove final Z rotations, which affect measurements in X and Y.
    logical.barrier()
    logical.measure(measured_qubits, measured_qubits)
    return logical


def _list_gates(circuit: QuantumCircuit) -> list[tuple[QiskitGate, Qubits]]:
    """Return each gate of `circuit` with its qubit indices, skipping barriers and measurements."""
    return [
        (instruction.operation, tuple(circuit.find_bit(qubit).index for qubit in instruction.qubits))
        for instruction in circuit.data
        if isinstance(instruction.operation, QiskitGate)
    ]
