"""Separation of a Qiskit circuit into its gates, its final measurements and its layout."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Delay, Instruction, ParameterExpression
from qiskit.circuit import Gate as QiskitGate

from qrl_fed.circuits.description import QubitLayout

MAX_PHYSICAL_QUBITS = 2048  # of a transpiled circuit, most of which are idle; more than any back end has
_NO_EFFECT_OPERATIONS = ("barrier", "global_phase")
# For each of Qiskit's control-flow operations, how to avoid it.
_CONTROL_FLOW_ADVICE = {
    "if_else": "use a controlled gate instead",
    "switch_case": "use controlled gates instead",
    "for_loop": "unroll it with qiskit.transpiler.passes.UnrollForLoops",
    "while_loop": "append its gates a fixed number of times",
    "box": "append its gates without the box",
}


class InstructionError(ValueError):
    """The instruction `circuit.data[index]` is not supported."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(f"circuit.data[{index}]: {reason}")
        self.index = index
        self.reason = reason


class Operation(NamedTuple):
    """An operation, with the indices of its bits in the outermost circuit."""

    instruction: Instruction
    qubits: list[int]
    clbits: list[int]


class UnitaryPart(NamedTuple):
    """What remains of a circuit after its composite gates are expanded."""

    gates: list[Operation]
    measured_qubits: list[int]  # in the order of the classical bits that hold their results
    has_delay: bool


def flatten_instruction(
    circuit: QuantumCircuit, instruction: CircuitInstruction, opaque_types: tuple[type, ...] = ()
) -> Iterator[Operation]:
    """Yield the operations of an instruction of `circuit`, expanded down to standard gates and `opaque_types`."""
    operation = instruction.operation
    qubits = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
    clbits = [circuit.find_bit(clbit).index for clbit in instruction.clbits]
    is_composite = not instruction.is_standard_gate() and not isinstance(operation, opaque_types)
    if is_composite and getattr(operation, "definition", None) is not None:
        for inner_instruction in operation.definition.data:
            for inner in flatten_instruction(operation.definition, inner_instruction, opaque_types):
                inner_qubits = [qubits[index] for index in inner.qubits]
                yield Operation(inner.instruction, inner_qubits, [clbits[index] for index in inner.clbits])
    elif operation.name not in _NO_EFFECT_OPERATIONS:
        yield Operation(operation, qubits, clbits)


def extract_unitary_part(source: QuantumCircuit) -> UnitaryPart:
    """Return the gates and final measurements of `source`. Raise InstructionError for any other effect on the state."""
    gates = []
    qubits_by_clbit: dict[int, int] = {}
    measured_qubits: set[int] = set()
    used_qubits: set[int] = set()
    has_delay = False
    for index, instruction in enumerate(source.data):
        for operation in flatten_instruction(source, instruction):
            if reason := _find_unsupported_reason(operation, used_qubits, measured_qubits):
                raise InstructionError(index, reason)
            if isinstance(operation.instruction, QiskitGate):
                gates.append(operation)
                used_qubits.update(operation.qubits)
            elif operation.instruction.name == "measure":
                qubits_by_clbit[operation.clbits[0]] = operation.qubits[0]
                measured_qubits.update(operation.qubits)
            elif isinstance(operation.instruction, Delay):
                has_delay = True
    return UnitaryPart(gates, [qubits_by_clbit[clbit] for clbit in sorted(qubits_by_clbit)], has_delay)


def _find_unsupported_reason(operation: Operation, used_qubits: set[int], measured_qubits: set[int]) -> str | None:
    """Return why `operation` cannot follow gates on `used_qubits` and measurements of `measured_qubits`, or None."""
    instruction = operation.instruction
    if isinstance(instruction, Delay):
        if isinstance(instruction.duration, ParameterExpression):
            return f"the delay of {instruction.duration} has a parameter, which cannot be trained: remove the delay"
        return None
    if instruction.name == "measure":
        return None
    if instruction.name != "reset" and not isinstance(instruction, QiskitGate):
        advice = _CONTROL_FLOW_ADVICE.get(instruction.name, "transpile it to standard gates, or remove it")
        return f"the operation {instruction.name} is not a gate or a final measurement: {advice}"
    if reused_qubits := measured_qubits.intersection(operation.qubits):
        return (
            f"qubit {min(reused_qubits)} is measured in mid-circuit, before this {instruction.name}: "
            "measure it last, or replace the measurement with a cx onto an extra qubit"
        )
    if instruction.name == "reset" and used_qubits.intersection(operation.qubits):
        return f"qubit {operation.qubits[0]} has a reset after a gate: reset it first, or continue on an extra qubit"
    return None


def read_layout(source: QuantumCircuit, gates: Sequence[Operation], measured: Sequence[int]) -> QubitLayout | None:
    """Return the layout of a circuit on physical qubits, without the idle ones, or None if it has no effect.

    Args:
        source: The circuit.
        gates: Its gates.
        measured: Its measured qubits. They are the logical qubits of a circuit that was read from OpenQASM, which
            does not record the transpiler's layout.
    """
    if source.layout is None:
        return None
    all_qubits = list(range(source.num_qubits))
    used_qubits = {qubit for gate in gates for qubit in gate.qubits}.union(measured)
    if source.layout._input_qubit_count is not None:  # only the transpiler sets it, and it has no public accessor
        initial_qubits = source.layout.initial_index_layout(filter_ancillas=True)
        final_qubits = source.layout.final_index_layout()
        if initial_qubits == final_qubits == all_qubits:
            return None
    else:
        initial_qubits = []
        final_qubits = list(dict.fromkeys(measured))
        if len(used_qubits) == source.num_qubits and final_qubits == all_qubits[: len(final_qubits)]:
            return None
    physical_qubits = sorted(used_qubits.union(initial_qubits, final_qubits))
    return QubitLayout(
        physical_qubit_count=source.num_qubits,
        physical_qubits=tuple(physical_qubits),
        initial_qubits=tuple(map(physical_qubits.index, initial_qubits)),
        final_qubits=tuple(map(physical_qubits.index, final_qubits)),
    )
