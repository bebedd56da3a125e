"""Conversion of an OpenQASM 3 program to a flat Qiskit circuit: constants, arrays, loops and subroutines."""

import math
import re
from typing import Any, NoReturn, cast

from openqasm3 import ast
from qiskit.circuit import Clbit, Parameter, ParameterExpression
from qiskit.circuit.library import GlobalPhaseGate
from qiskit_qasm3_import import types
from qiskit_qasm3_import.data import Scope, Symbol
from qiskit_qasm3_import.exceptions import raise_from_node
from qiskit_qasm3_import.state import State

from qrl_fed.circuits.description import MAX_GATES, check_size
from qrl_fed.circuits.expansion import MAX_DEPTH
from qrl_fed.circuits.qasm_expressions import ExpressionResolver, TypedValue, attach_type
from qrl_fed.circuits.qasm_gates import GateConverter, check_bit_count

MAX_UNROLLED_STEPS = 100_000  # counts array elements, and statements and expression nodes in blocks
_STEPS_PER_BLOCK = 5  # entering a scope takes about as long as this many expression nodes
_STEPS_PER_GATE = 10  # the same for building a gate, and for each of its modifiers
# The start of a message from Qiskit or its importer, and the advice that it lacks.
_IMPORTER_ADVICE = {
    "Undefined symbol": "declare it first, with `input float`, `const` or `qubit`",
    "required a constant": "a size or a modifier's argument cannot depend on an input",
    "register size error": "measure into as many bits as qubits",
    "duplicate bit arguments": "give the gate distinct qubits",
    "Physical qubit referenced": "use only declared qubits, or only physical ones",
    "Virtual qubit declared": "use only declared qubits, or only physical ones",
}
_CALIBRATION_ADVICE = ("a pulse calibration", "remove it, and define the gate with `gate`")
# For each unsupported statement, its description and how to avoid it.
_UNSUPPORTED_STATEMENTS: dict[type, tuple[str, str]] = {
    ast.ClassicalAssignment: ("an assignment", "give each value its own name where it is declared"),
    ast.Pragma: ("a pragma", "remove it, and declare any observable as `// observable: IZ`"),
    ast.ExternDeclaration: ("`extern`", "pass the function's result as an `input float`"),
    ast.ReturnStatement: ("`return`", "let the subroutine only apply gates, and measure outside it"),
    ast.BreakStatement: ("`break`", "shorten the loop's range"),
    ast.ContinueStatement: ("`continue`", "loop over a set, such as {0, 2, 3}"),
    ast.EndStatement: ("`end`", "remove it and the statements after it"),
    ast.CalibrationGrammarDeclaration: _CALIBRATION_ADVICE,
    ast.CalibrationStatement: _CALIBRATION_ADVICE,
    ast.CalibrationDefinition: _CALIBRATION_ADVICE,
}


class StatementError(ValueError):
    """A statement is invalid or unsupported. The message starts with its line number."""


class ProgramConverter(GateConverter):
    """Unrolls loops and inlines subroutines. A variable is never assigned, so it is treated as a constant.

    Attributes:
        instruction_lines: The line number of each instruction in the converted circuit.
        input_lines: The line number of each `input` declaration, by name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.instruction_lines: list[int] = []
        self.input_lines: dict[str, int] = {}
        self._subroutines: dict[str, ast.SubroutineDefinition] = {}
        self._block_depth = 0
        self._step_count = 0
        self._program_state: State | None = None

    def visit(self, node: Any, context: Any = None) -> State:
        """Convert a statement. Any failure, including one inside Qiskit, is reported with the statement's line."""
        if isinstance(node, ast.Program):
            return self._convert_program(node, context)
        line_number = node.span.start_line
        try:
            if annotations := getattr(node, "annotations", None):
                raise_from_node(node, f"the annotation @{annotations[0].keyword} is not supported: remove it")
            self._add_block_steps(_count_statement_steps(node))
            super().visit(node, context)
            if self._program_state and context.circuit is self._program_state.circuit:
                instruction_count = len(context.circuit.data)
                check_size(gate_count=instruction_count)
                self.instruction_lines += [line_number] * (instruction_count - len(self.instruction_lines))
        except StatementError:
            raise
        except Exception as error:
            raise StatementError(f"line {line_number}: {_describe_error(error)}") from None
        return context

    def _convert_program(self, node: ast.Program, context: State) -> State:
        self._program_state = context
        self.visit_Program(node, context)
        # The importer would keep all unused inputs in one global phase, which would exceed the limit on an angle.
        for parameter in context.all_parameters - set(context.circuit.parameters):
            context.circuit.append(GlobalPhaseGate(parameter), [])
        return context

    def generic_visit(self, node: ast.QASMNode, context: Any = None) -> NoReturn:
        construct, advice = _UNSUPPORTED_STATEMENTS.get(type(node), (type(node).__name__, "remove it"))
        raise_from_node(node, f"{construct} is not supported: {advice}")

    visit_BreakStatement = generic_visit
    visit_ContinueStatement = generic_visit

    def _add_steps(self, step_count: int) -> None:
        self._step_count += step_count
        if self._step_count > MAX_UNROLLED_STEPS:
            raise ValueError(f"its loops, calls and arrays take over {MAX_UNROLLED_STEPS:,} steps, which is the limit")

    def _add_block_steps(self, step_count: int) -> None:
        if self._block_depth:  # the size of the file bounds the steps outside blocks
            self._add_steps(step_count)

    def _cast_value(self, value: Any, is_integer: bool) -> Any:
        """Convert a number, or each number of an array, to a float. If `is_integer`, require an int instead."""
        if isinstance(value, list):
            self._add_steps(len(value))
            return [self._cast_value(element, is_integer) for element in value]
        if isinstance(value, int):
            return value if is_integer else float(value)
        if is_integer or not isinstance(value, float | ParameterExpression):
            raise ValueError(f"{value} does not fit the declared type: declare it as float, or cast it")
        return value

    def _resolve_generic(self, node: ast.Expression, context: State, strict: bool) -> TypedValue:
        return ExpressionResolver(context, strict, self._add_block_steps).resolve(node)

    def _convert_block(self, statements: list[Any], bindings: dict[str, TypedValue], context: State) -> State:
        """Convert `statements` in a new scope, in which `bindings` are defined."""
        self._block_depth += 1
        if self._block_depth > MAX_DEPTH:
            raise ValueError(f"its subroutines are nested over {MAX_DEPTH} deep, which is the limit")
        self._add_steps(_STEPS_PER_BLOCK + len(bindings))
        inner = State.new_with_local_scope(context)
        for name, value in bindings.items():
            _define_symbol(name, value, inner)
        for statement in statements:
            self.visit(statement, inner)
        context.symbol_table.pop()
        self._block_depth -= 1
        return context

    def _resolve_value(self, declared_type: ast.ClassicalType, node: Any, context: State) -> TypedValue:
        """Evaluate the initialiser or the argument `node` as a value of `declared_type`."""
        is_array = isinstance(declared_type, ast.ArrayType | ast.ArrayReferenceType)
        scalar_type = getattr(declared_type, "base_type", None) if is_array else declared_type
        is_integer = isinstance(scalar_type, ast.IntType | ast.UintType)
        if node is None or not (is_integer or isinstance(scalar_type, ast.FloatType | ast.AngleType)):
            raise ValueError("a variable needs an initial value, and the type int, float, angle or an array of them")
        value, value_type = self._resolve_generic(node, context, strict=is_integer)
        if is_array != isinstance(value_type, types.Sequence):
            raise ValueError(f"a value of type {value_type.pretty()} does not fit the declared type")
        return attach_type(self._cast_value(value, is_integer))

    def visit_Include(self, node: ast.Include, context: State) -> State:
        if node.filename != "stdgates.inc":
            raise_from_node(node, f'only "stdgates.inc" can be included: copy the gates of "{node.filename}" here')
        return super().visit_Include(node, context)

    def visit_ConstantDeclaration(
        self, node: ast.ConstantDeclaration | ast.ClassicalDeclaration, context: State
    ) -> State:
        _define_symbol(node.identifier.name, self._resolve_value(node.type, node.init_expression, context), context)
        return context

    def visit_ClassicalDeclaration(self, node: ast.ClassicalDeclaration, context: State) -> State:
        if not isinstance(node.type, ast.BitType):
            return self.visit_ConstantDeclaration(node, context)
        if context.scope is not Scope.GLOBAL or not isinstance(node.init_expression, ast.QuantumMeasurement | None):
            raise_from_node(node, "bits only hold measurements: declare them outside any block, with no initial value")
        return super().visit_ClassicalDeclaration(node, context)

    def visit_IODeclaration(self, node: ast.IODeclaration, context: State) -> State:
        name = node.identifier.name
        if node.io_identifier is ast.IOKeyword.output:
            if not isinstance(node.type, ast.BitType):
                raise_from_node(node, f"the output {name} is not of bits: use `// observable: IZ` for a Q-value")
            return self.visit_ClassicalDeclaration(ast.ClassicalDeclaration(node.type, node.identifier, None), context)
        scalar_type: ast.ClassicalType = node.type
        shape = []
        if isinstance(node.type, ast.ArrayType):
            scalar_type = node.type.base_type
            shape = [self._resolve_constant_int(dimension, context) for dimension in node.type.dimensions]
        if not isinstance(scalar_type, ast.FloatType | ast.AngleType):
            raise_from_node(node, f"the input {name} is not a float or an angle: make it one, or make it `const`")
        if min(shape, default=1) < 1 or len(context.all_parameters) + math.prod(shape) > MAX_GATES:
            raise_from_node(node, f"the input {name} must be non-empty, and all inputs at most {MAX_GATES:,} values")
        self.input_lines[name] = node.span.start_line if node.span else 0
        _define_symbol(name, attach_type(_declare_parameters(name, shape, context)), context)
        return context

    def visit_AliasStatement(self, node: ast.AliasStatement, context: State) -> State:
        value, value_type = self._resolve_generic(node.value, context, strict=True)
        if isinstance(value_type, types.QubitArray | types.BitArray):
            value = list(value)
            self._add_steps(len(value))
            if len(set(value)) < len(value):
                raise_from_node(node, f"the alias {node.target.name} repeats a bit or a qubit")
        _define_symbol(node.target.name, (value, value_type), context)
        return context

    def visit_QuantumMeasurementStatement(self, node: ast.QuantumMeasurementStatement, context: State) -> State:
        if node.target is not None:
            return super().visit_QuantumMeasurementStatement(node, context)
        if not isinstance(node.measure, ast.QuantumMeasurement):
            raise_from_node(node, "a calibrated measurement is not supported: use `measure`")
        operand = self._resolve_qarg(cast(ast.Expression, node.measure.qubit), context)
        for (qubit,) in self._broadcast_gate([operand], node):
            check_bit_count(context.circuit.num_clbits + 1)
            clbit = Clbit()
            context.circuit.add_bits([clbit])
            context.circuit.measure(qubit, clbit)
        return context

    def visit_QuantumBarrier(self, node: ast.QuantumBarrier, context: State) -> State:
        """Check the operands, but append nothing: a barrier has no effect, and may span thousands of qubits."""
        for operand in node.qubits:
            self._resolve_qarg(operand, context)
        return context

    def visit_ForInLoop(self, node: ast.ForInLoop, context: State) -> State:
        values, values_type = self._resolve_generic(cast(ast.Expression, node.set_declaration), context, strict=True)
        if isinstance(values_type, types.Range) and None not in (values.start, values.stop):
            values = range(values.start, values.stop, 1 if values.step is None else values.step)
        elif not isinstance(values_type, types.Sequence):
            raise_from_node(node, "a `for` loop needs a constant range such as [0:3], a set or an array")
        is_integer = isinstance(node.type, ast.IntType | ast.UintType)
        for value in values:
            bindings = {node.identifier.name: attach_type(self._cast_value(value, is_integer))}
            self._convert_block(node.block, bindings, context)
        return context

    def visit_Box(self, node: ast.Box, context: State) -> State:
        if node.duration is not None:
            raise_from_node(node, "a `box` with a duration is not supported: remove the duration")
        return self._convert_block(node.body, {}, context)

    def visit_CompoundStatement(self, node: ast.CompoundStatement, context: State) -> State:
        return self._convert_block(node.statements, {}, context)

    def visit_SubroutineDefinition(self, node: ast.SubroutineDefinition, context: State) -> State:
        name = node.name.name
        if node.return_type is not None:
            raise_from_node(
                node, f"`def {name}` returns a value, which is not supported: write its body where it is used"
            )
        if name in self._subroutines:
            raise_from_node(node, f"`def {name}` is already defined: rename one of them")
        self._subroutines[name] = node
        return context

    def visit_ExpressionStatement(self, node: ast.ExpressionStatement, context: State) -> State:
        """Inline a call of a subroutine. Its body sees its arguments and the global names, but not the caller's."""
        call = node.expression
        if not isinstance(call, ast.FunctionCall) or call.name.name not in self._subroutines:
            raise_from_node(node, "the statement is not a call of an earlier `def`: if it is a gate, add its qubits")
        subroutine = self._subroutines[call.name.name]
        if len(call.arguments) != len(subroutine.arguments):
            raise_from_node(
                node, f"{call.name.name} takes {len(subroutine.arguments)} arguments, not {len(call.arguments)}"
            )
        bindings = {}
        for parameter, argument in zip(subroutine.arguments, call.arguments, strict=True):
            if isinstance(parameter, ast.QuantumArgument):
                bindings[parameter.name.name] = self._resolve_qubit_argument(parameter, argument, context)
            else:
                bindings[parameter.name.name] = self._resolve_value(parameter.type, argument, context)
        caller_tables = [context.symbol_table.pop() for _ in range(len(context.symbol_table) - 1)]
        self._convert_block(subroutine.body, bindings, context)
        for table in reversed(caller_tables):
            context.symbol_table.push(table)
        return context

    def _resolve_qubit_argument(
        self, parameter: ast.QuantumArgument, node: ast.Expression, context: State
    ) -> TypedValue:
        operand = self._resolve_qarg(node, context)
        qubits = [qubit for (qubit,) in self._broadcast_gate([operand], node)]
        size = self._resolve_constant_int(parameter.size, context) if parameter.size else 1
        if len(qubits) != size:
            raise_from_node(node, f"the argument {parameter.name.name} takes {size} qubits, not {len(qubits)}")
        return (qubits, types.QubitArray(size)) if parameter.size else (qubits[0], types.Qubit())


def _count_statement_steps(node: ast.Statement) -> int:
    if isinstance(node, ast.QuantumGate):
        return _STEPS_PER_GATE * (1 + len(node.modifiers))
    return 1


def _describe_error(error: Exception) -> str:
    """Return the message on one line, without the importer's position, and with advice if it has none."""
    reason = " ".join(re.sub(r"^\d+,\d+: ", "", getattr(error, "message", str(error))).split())
    for prefix, advice in _IMPORTER_ADVICE.items():
        if reason.startswith(prefix):
            return f"{reason.removesuffix('.')}: {advice}"
    return reason


def _define_symbol(name: str, value: TypedValue, context: State) -> None:
    if name in context.symbol_table[-1].symbols:
        raise ValueError(f"{name} is already defined: rename one of them")
    scope = Scope.GLOBAL if context.scope is Scope.GLOBAL else Scope.LOCAL
    context.symbol_table.insert(Symbol(name, *value, scope))


def _declare_parameters(name: str, shape: list[int], context: State) -> Parameter | list[Any]:
    """Return a parameter, or nested lists of `shape` whose parameters are named like `name[0][1]`."""
    if shape:
        return [_declare_parameters(f"{name}[{index}]", shape[1:], context) for index in range(shape[0])]
    parameter = Parameter(name)
    context.all_parameters.add(parameter)
    return parameter
