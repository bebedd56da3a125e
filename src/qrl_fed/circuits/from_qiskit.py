"""Conversion of a Qiskit circuit to a `Circuit`. Qiskit's basis translator reduces it to the supported gates."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, Parameter, ParameterExpression
from qiskit.circuit.equivalence_library import SessionEquivalenceLibrary
from qiskit.circuit.library import MCPhaseGate, get_standard_gate_name_mapping
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import Operator
from qiskit.transpiler.passes import BasisTranslator

from qrl_fed.circuits import angles
from qrl_fed.circuits.description import GATE_QUBIT_COUNTS, Circuit, Gate, check_gates, check_size
from qrl_fed.circuits.expansion import ExpansionBudget
from qrl_fed.circuits.input_names import split_parameter_names
from qrl_fed.circuits.qiskit_operations import Operation, extract_unitary_part, flatten_instruction, read_layout

STANDARD_GATES = get_standard_gate_name_mapping()
# Qiskit's function names, and their equivalents in an angle expression. The conjugate of a real number is itself.
FUNCTION_ALIASES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "conj": ""}


def convert_circuit(source: object, name: str) -> Circuit:
    """Convert a Qiskit circuit to a description without readouts.

    Args:
        source: A QuantumCircuit. `split_parameter_names` defines which of its parameters are inputs.
        name: The name by which reports and error messages refer to the circuit.

    Returns:
        The description, with the 2π-periodic parameters first.

    Raises:
        ValueError: If `source` is not a QuantumCircuit, exceeds a limit, has an unsupported operation, or has
            ambiguous parameter names.
    """
    if not isinstance(source, QuantumCircuit):
        raise ValueError(f"it must be an OpenQASM 3 file or a QuantumCircuit, not {type(source).__name__}")
    check_size(gate_count=max(len(source.data), source.num_parameters))
    if source.layout is None:
        check_size(source.num_qubits)
    ExpansionBudget().add_circuit(source)

    operations, measured_qubits, has_delay = extract_unitary_part(source)
    if measured_qubits == list(range(source.num_qubits)):  # `measure_all` neither selects nor orders the qubits
        measured_qubits = []
    layout = read_layout(source, operations, measured_qubits)
    source_qubits = layout.physical_qubits if layout else range(source.num_qubits)
    check_size(len(source_qubits))

    input_names, trainable_names = split_parameter_names([parameter.name for parameter in source.parameters])
    variables = {user_name: f"x{index}" for index, user_name in enumerate(input_names)}
    variables |= {user_name: f"t{index}" for index, user_name in enumerate(trainable_names)}
    gates = _reduce_circuit(_build_flat_circuit(operations, source_qubits), variables)
    check_gates(gates, len(source_qubits), set(variables.values()))

    aperiodic_variables = _find_aperiodic_variables(source, variables)
    periodic_names = [user_name for user_name in trainable_names if variables[user_name] not in aperiodic_variables]
    aperiodic_names = [user_name for user_name in trainable_names if variables[user_name] in aperiodic_variables]
    parameter_names = (*periodic_names, *aperiodic_names)
    renumbering = {variables[user_name]: f"t{index}" for index, user_name in enumerate(parameter_names)}
    return Circuit(
        name=name,
        qubits=len(source_qubits),
        gates=tuple(gate._replace(angle=angles.rename_variables(gate.angle, renumbering)) for gate in gates),
        inputs=tuple(input_names),
        parameters=parameter_names,
        angles=len(periodic_names),
        layout=layout,
        measured_qubits=tuple(map(source_qubits.index, measured_qubits)),
        has_delay=has_delay,
    )


def _build_flat_circuit(operations: Sequence[Operation], source_qubits: Sequence[int]) -> QuantumCircuit:
    """Return a circuit of `operations`, whose qubit i is `source_qubits[i]`."""
    flattened = QuantumCircuit(len(source_qubits))
    reduced_gate_count = 0
    for operation, qubits, _ in operations:
        flattened.append(operation, list(map(source_qubits.index, qubits)), copy=False)
        if operation.name in STANDARD_GATES:
            reduced_gate_count += len(_translate_standard_gate(operation.name).data)
        else:
            reduced_gate_count += 1
        check_size(gate_count=reduced_gate_count)
    return flattened


def _find_aperiodic_variables(source: QuantumCircuit, variables: Mapping[str, str]) -> set[str]:
    """Return the variables for which adding 2π changes some gate of `source` by more than a global phase.

    This examines the original gates, because reduction halves the angle of a controlled phase gate, which would
    then appear to have a period of 4π.
    """
    # One RZ for each symbolic gate argument, scaled so that the argument's period becomes 2π.
    rotations = QuantumCircuit(1)
    operations = (item for entry in source.data for item in flatten_instruction(source, entry, (MCPhaseGate,)))
    for operation, _, _ in operations:
        for argument_index, angle in enumerate(operation.params):
            if not isinstance(angle, ParameterExpression):
                continue
            if isinstance(operation, MCPhaseGate) or _is_argument_periodic(operation.name, argument_index):
                rotations.rz(angle, 0)
            else:
                rotations.rz(angle / 2, 0)
    expressions = {gate.angle for gate in _reduce_circuit(rotations, variables)}
    return {
        variable
        for expression in expressions
        for variable in angles.find_variables(expression)
        if not angles.is_periodic(expression, variable)
    }


@cache
def _is_argument_periodic(gate_name: str, argument_index: int) -> bool:
    """Return whether an argument of a standard gate has period 2π, up to a global phase. Otherwise it has 4π."""
    gate = STANDARD_GATES[gate_name]
    arguments = np.arange(1.0, 1 + len(gate.params))
    shifted_arguments = arguments.copy()
    shifted_arguments[argument_index : argument_index + 1] += 2 * np.pi
    return Operator(gate.base_class(*arguments)).equiv(gate.base_class(*shifted_arguments))


def _reduce_circuit(circuit: QuantumCircuit, variables: Mapping[str, str]) -> tuple[Gate, ...]:
    """Reduce `circuit` to the supported gates. `variables` maps its parameter names to angle variables."""
    # A user's parameter name may be any string, so it is first replaced with an identifier.
    placeholders = {parameter: Parameter(f"_p{index}_") for index, parameter in enumerate(circuit.parameters)}
    replacements = FUNCTION_ALIASES | {
        placeholder.name: variables[parameter.name] for parameter, placeholder in placeholders.items()
    }
    gates: list[Gate] = []
    for instruction in circuit.assign_parameters(placeholders).data:
        qubits = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
        gates += reduce_gate(instruction.operation, qubits, replacements)
        check_size(gate_count=len(gates))
    return tuple(gates)


def reduce_gate(operation: Instruction, qubits: list[int], replacements: Mapping[str, str]) -> list[Gate]:
    """Reduce one Qiskit gate on `qubits` to the supported gates, applying `replacements` to names in its angles."""
    if not operation.params and operation.name in STANDARD_GATES and not operation.mutable:
        translated = _translate_standard_gate(operation.name)
    else:
        translated = _translate_gate(operation)
    gates = []
    for instruction in translated.data:
        gate_qubits = tuple(qubits[translated.find_bit(qubit).index] for qubit in instruction.qubits)
        angle = ""
        if instruction.params:
            angle = angles.rename_variables(_format_angle(instruction.params[0]), replacements)
        gates.append(Gate(instruction.name, gate_qubits, angle))
    return gates


def _translate_gate(operation: Instruction) -> QuantumCircuit:
    """Return a circuit of supported gates that is equivalent to `operation`."""
    circuit = QuantumCircuit(operation.num_qubits)
    circuit.append(operation, circuit.qubits)
    if operation.name in GATE_QUBIT_COUNTS:
        return circuit
    try:
        return BasisTranslator(SessionEquivalenceLibrary, list(GATE_QUBIT_COUNTS))(circuit)
    except QiskitError:
        raise ValueError(f"its gate {operation.name} has no definition: define it by standard gates") from None


@cache
def _translate_standard_gate(gate_name: str) -> QuantumCircuit:
    return _translate_gate(STANDARD_GATES[gate_name])


def _format_angle(angle: ParameterExpression | float) -> str:
    if isinstance(angle, ParameterExpression) and angle.parameters:
        return str(angle)
    return repr(float(angle))
