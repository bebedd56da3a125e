"""Conversion of OpenQASM 3 gates and registers. This extends Qiskit's importer with limits on expansion."""

from functools import cache
from typing import Any, cast

from openqasm3 import ast
from qiskit import QuantumCircuit
from qiskit.circuit import ControlledGate, Gate, ParameterExpression
from qiskit.circuit.library import UnitaryGate
from qiskit_qasm3_import.converter import _STDGATES, ConvertVisitor
from qiskit_qasm3_import.data import Scope
from qiskit_qasm3_import.exceptions import raise_from_node
from qiskit_qasm3_import.state import State

from qrl_fed.circuits.description import MAX_QUBITS, check_size
from qrl_fed.circuits.expansion import MAX_MATRIX_QUBITS, ExpansionBudget, count_tokens, iter_operations
from qrl_fed.circuits.from_qiskit import STANDARD_GATES

MAX_CLASSICAL_BITS = 1024  # in all registers; Qiskit allocates an object for each bit
_PHASE_OPERATIONS = 40  # the cost of a `gphase`, for which the importer builds a circuit and a gate
_GATE_PREFIX = "gate "  # of a gate's key in the symbol table, so that an input may be named `x` like the gate
# The names of gates in OpenQASM 2 and in Amazon Braket, and their equivalents in OpenQASM 3.
_GATE_EQUIVALENTS = {
    "cnot": "cx",
    "ccnot": "ccx",
    "i": "id",
    "si": "sdg",
    "ti": "tdg",
    "v": "sx",
    "vi": "inv @ sx",
    "sxdg": "inv @ sx",
    "phaseshift": "p",
    "cphaseshift": "cp",
    "cu1": "cp",
    "u": "U",
}


class GateConverter(ConvertVisitor):
    """Counts gates before it copies them, since a few lines of nested definitions can expand to billions of gates."""

    def __init__(self) -> None:
        super().__init__()
        self._budget = ExpansionBudget()

    def _apply_gate_modifier(self, modifier: ast.QuantumGateModifier, gate: Gate, context: State) -> Gate:
        name = modifier.modifier.name
        control_count = 0
        if name in ("ctrl", "negctrl"):
            control_count = self._resolve_constant_int(modifier.argument, context) if modifier.argument else 1
            if control_count < 0:
                raise_from_node(modifier, f"{name} cannot take {control_count} controls")
        is_matrix = name == "pow" or isinstance(gate, UnitaryGate)
        max_qubits = MAX_MATRIX_QUBITS if is_matrix else MAX_QUBITS
        if gate.num_qubits + control_count > max_qubits:
            subject = "a gate with pow" if is_matrix else f"a gate with {name}"
            raise_from_node(modifier, f"{subject} is on over {max_qubits} qubits, which is the limit")
        if is_matrix:  # the cost of synthesis is estimated as the number of real values in the matrix
            self._budget.add_operations(2 * 4 ** (gate.num_qubits + control_count))
        circuit = _wrap_gate(gate)
        self._budget.add_circuit(circuit)
        if control_count and type(gate) in (Gate, ControlledGate):  # Qiskit adds the controls to each inner gate
            for operation, _ in iter_operations(circuit):
                if operation is not None and operation.name in STANDARD_GATES:
                    self._budget.add_operations(_count_controlled_operations(operation.name, control_count))
        return super()._apply_gate_modifier(modifier, gate, context)

    def visit_QuantumGate(self, node: ast.QuantumGate, context: State) -> State:
        """Append a gate as the importer does, but without copying it, and count it once for each broadcast operand."""
        name = node.name.name
        symbol = context.symbol_table.get(name if name == "U" else _GATE_PREFIX + name, node)
        if symbol is None:
            raise_from_node(node, f"the gate {name} is not defined: {_suggest_gate_definition(name)}")
        if node.duration is not None:
            raise_from_node(node, f"the gate {name} has a duration, which is not supported: remove it")
        argument_count = 3 if name == "U" else symbol.type.n_classical
        if len(node.arguments) != argument_count:
            raise_from_node(node, f"the gate {name} takes {argument_count} arguments, not {len(node.arguments)}")
        gate = symbol.data(*(self._resolve_angle(argument, context) for argument in node.arguments))
        for modifier in reversed(node.modifiers):
            gate = self._apply_gate_modifier(modifier, gate, context)
        circuit = _wrap_gate(gate)
        operands = [self._resolve_qarg(cast(ast.Expression, qubit), context) for qubit in node.qubits]
        for qubits in self._broadcast_gate(operands, node):
            self._budget.add_circuit(circuit)
            if context.scope is Scope.GATE and type(gate) is Gate:  # a flat definition is quick to copy
                context.circuit.compose(gate.definition, qubits, inplace=True, copy=False)
            else:
                context.circuit.append(gate, qubits, copy=False)
        return context

    def _define_gate(
        self, name: str, builder: Any, argument_count: int, qubit_count: int, node: ast.QASMNode, context: State
    ) -> State:
        """Define a gate that binds its arguments in declaration order. The importer binds them alphabetically."""
        if not isinstance(node, ast.QuantumGateDefinition):
            return super()._define_gate(_GATE_PREFIX + name, builder, argument_count, qubit_count, node, context)
        body = builder._definition
        argument_names = [argument.name for argument in node.arguments]
        check_size(qubit_count=qubit_count)

        def build_gate(*values: ParameterExpression | float) -> Gate:
            argument_sizes = dict(zip(argument_names, map(count_tokens, values), strict=True))
            ExpansionBudget().add_circuit(body, argument_sizes)
            gate = Gate(name, qubit_count, list(values))
            bindings = {parameter: values[argument_names.index(parameter.name)] for parameter in body.parameters}
            gate.definition = body.assign_parameters(bindings)
            return gate

        return super()._define_gate(_GATE_PREFIX + name, build_gate, argument_count, qubit_count, node, context)

    def visit_QuantumPhase(self, node: ast.QuantumPhase, context: State) -> State:
        """Apply `gphase`. Without controls it is observable only inside a gate, which may be controlled later."""
        self._budget.add_operations(_PHASE_OPERATIONS)
        if any("ctrl" in modifier.modifier.name for modifier in node.modifiers):
            if not node.qubits:
                raise_from_node(node, "a controlled gphase needs its control qubits")
            return super().visit_QuantumPhase(node, context)
        super().visit_QuantumPhase(ast.QuantumPhase(node.modifiers, node.argument, []), context)
        if context.scope is Scope.GLOBAL:
            context.circuit.global_phase = 0
        self._budget.add_angle(count_tokens(context.circuit.global_phase))
        return context

    def visit_QubitDeclaration(self, node: ast.QubitDeclaration, context: State) -> State:
        size = self._resolve_constant_int(node.size, context) if node.size else 1
        check_size(qubit_count=size)
        check_size(qubit_count=context.circuit.num_qubits + size)
        return super().visit_QubitDeclaration(node, context)

    def visit_ClassicalDeclaration(self, node: ast.ClassicalDeclaration, context: State) -> State:
        if isinstance(node.type, ast.BitType) and node.type.size:
            check_bit_count(context.circuit.num_clbits + self._resolve_constant_int(node.type.size, context))
        return super().visit_ClassicalDeclaration(node, context)


def check_bit_count(bit_count: int) -> None:
    """Raise ValueError if `bit_count` exceeds `MAX_CLASSICAL_BITS`."""
    if bit_count > MAX_CLASSICAL_BITS:
        raise ValueError(f"it has {bit_count:,} classical bits, and the limit is {MAX_CLASSICAL_BITS:,}")


def _suggest_gate_definition(name: str) -> str:
    if name in _STDGATES:
        return 'add include "stdgates.inc"; before it'
    if name in _GATE_EQUIVALENTS:
        return f'write {_GATE_EQUIVALENTS[name]} instead, with include "stdgates.inc";'
    return f"define it first with `gate {name} … {{ … }}`, or call a subroutine as {name}(arguments, qubits);"


def _wrap_gate(gate: Gate) -> QuantumCircuit:
    """Return a circuit that contains only `gate`."""
    circuit = QuantumCircuit(gate.num_qubits)
    circuit.append(gate, circuit.qubits, copy=False)
    return circuit


@cache
def _count_controlled_operations(name: str, control_count: int) -> int:
    """Return the number of operations to which the standard gate `name` expands with `control_count` controls."""
    budget = ExpansionBudget()
    budget.add_circuit(_wrap_gate(STANDARD_GATES[name].control(control_count, annotated=False)))
    return budget.operation_count
