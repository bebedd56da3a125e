"""Evaluation of OpenQASM 3 expressions. This extends Qiskit's importer with functions, arrays, casts, `**` and `%`."""

import math
from collections.abc import Callable
from typing import Any

from openqasm3 import ast
from qiskit.circuit import ParameterExpression
from qiskit_qasm3_import import types
from qiskit_qasm3_import.exceptions import raise_from_node
from qiskit_qasm3_import.expression import ValueResolver
from qiskit_qasm3_import.state import State, physical_qubit_index

from qrl_fed.circuits import angles
from qrl_fed.circuits.expansion import check_angle_tokens, count_tokens
from qrl_fed.circuits.from_qiskit import FUNCTION_ALIASES
from qrl_fed.circuits.qiskit_operations import MAX_PHYSICAL_QUBITS

TypedValue = tuple[Any, types.Type]  # the importer's result for an expression: its value and its OpenQASM type

_MAX_INTEGER_BITS = 64  # without a limit, repeated squaring would exhaust memory
_TOKENS_PER_STEP = 4  # counting this many tokens of a symbolic value takes about as long as one evaluation step
_STEPS_PER_FUNCTION = 4  # the additional cost of a function call
_FUNCTION_NAMES = (*angles.FUNCTIONS, "sqrt")
_FUNCTION_LIST = ", ".join(_FUNCTION_NAMES)


def attach_type(value: Any) -> TypedValue:
    """Return a number, a symbolic value or an array, which is a list, with its OpenQASM type."""
    if isinstance(value, list):
        return value, types.Sequence(types.Float())
    if isinstance(value, int):
        return value, types.Int(const=True)
    return value, types.Float(const=not isinstance(value, ParameterExpression))


class ExpressionResolver(ValueResolver):
    """Evaluates an expression to a number, a symbolic value, an array or bits.

    Args:
        context: The importer's state.
        strict: True where an integer or bits are expected, and False in an angle.
        add_steps: Called with the cost of each evaluated node.
    """

    def __init__(self, context: State, strict: bool, add_steps: Callable[[int], None]) -> None:
        super().__init__(context, strict)
        self._add_steps = add_steps

    def visit(self, node: ast.QASMNode, context: None = None) -> TypedValue:
        value, value_type = super().visit(node)
        self._add_steps(1)
        if isinstance(value, ParameterExpression):
            token_count = count_tokens(value)
            check_angle_tokens(token_count)
            self._add_steps(token_count // _TOKENS_PER_STEP)
        elif isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise_from_node(node, f"an integer has over {_MAX_INTEGER_BITS} bits, which is the limit")
        elif isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            raise_from_node(node, f"an expression is {value}, and must be a finite real number")
        return value, value_type

    def generic_visit(self, node: ast.QASMNode, context: None = None) -> TypedValue:
        raise_from_node(node, f"an expression of the kind {type(node).__name__} is not supported: write its value")

    def resolve_number(self, node: ast.Expression) -> Any:
        """Return the int, float or symbolic value of `node`."""
        value, value_type = self.visit(node)
        if not isinstance(value_type, types.Int | types.Uint | types.Float):
            raise_from_node(node, f"a number is expected, not a value of type {value_type.pretty()}")
        return value

    def visit_ArrayLiteral(self, node: ast.ArrayLiteral) -> TypedValue:
        elements = [
            self.visit(element)[0] if isinstance(element, ast.ArrayLiteral) else self.resolve_number(element)
            for element in node.values
        ]
        return attach_type(elements)

    def visit_Cast(self, node: ast.Cast) -> TypedValue:
        value = self.resolve_number(node.argument)
        if isinstance(node.type, ast.FloatType | ast.AngleType):
            return attach_type(1.0 * value)
        if not isinstance(node.type, ast.IntType) or isinstance(value, ParameterExpression):
            raise_from_node(node, "a cast must be to float, or of a constant to int: remove it")
        return attach_type(int(value))

    def visit_FunctionCall(self, node: ast.FunctionCall) -> TypedValue:
        name = FUNCTION_ALIASES.get(node.name.name, node.name.name)
        if name not in _FUNCTION_NAMES or len(node.arguments) != 1:
            raise_from_node(
                node,
                f"{node.name.name} is not a known function of one argument: use {_FUNCTION_LIST}",
            )
        value = self.resolve_number(node.arguments[0])
        self._add_steps(_STEPS_PER_FUNCTION)
        if name == "sqrt":
            return attach_type(value**0.5)
        if isinstance(value, ParameterExpression):
            return attach_type(getattr(value, name)())
        return attach_type(float(angles.evaluate_angle(f"{name}({value})", float)))

    def visit_BinaryExpression(self, node: ast.BinaryExpression) -> TypedValue:
        operator = node.op.name
        if operator in ("+", "-", "*"):
            return super().visit_BinaryExpression(node)
        if operator not in ("/", "%", "**"):
            raise_from_node(node, f"the operator {operator} is not supported: use +, -, *, /, % or, for a power, **")
        left = self.resolve_number(node.lhs)
        right = self.resolve_number(node.rhs)
        are_integers = isinstance(left, int) and isinstance(right, int)
        if operator == "**":
            try:
                power = (1.0 * left) ** right  # a float overflows, where an integer would grow without bound
            except OverflowError:
                raise_from_node(node, "a power is over 1.8e308, which is the limit of a float")
            is_integer = are_integers and right >= 0 and self._strict
            return attach_type(left**right if is_integer else power)
        if operator == "%":
            if not are_integers or left < 0 or right <= 0:
                raise_from_node(node, "% needs a constant integer of at least 0, and a positive one: add the modulus")
            return attach_type(left % right)
        if not are_integers:
            return attach_type(left / right)
        if left % right and not self._strict:
            raise_from_node(
                node, f"{left}/{right} is an integer division, which drops the remainder: write {left}.0/{right}"
            )
        return attach_type(int(left / right))

    def visit_Identifier(self, node: ast.Identifier) -> TypedValue:
        """Resolve a name. The type `angle` is treated as `float`, so that a gate's argument may multiply an input."""
        if (physical_qubit_index(node.name) or 0) >= MAX_PHYSICAL_QUBITS:
            raise_from_node(node, f"{node.name} is beyond the limit of {MAX_PHYSICAL_QUBITS:,} physical qubits")
        value, value_type = super().visit_Identifier(node)
        if isinstance(value_type, types.Angle):
            return value, types.Float(const=value_type.const)
        return value, value_type

    def _index_collection(
        self, collection: Any, collection_type: types.Type, indexer: Any, base: ast.QASMNode
    ) -> TypedValue:
        """Index an array or a register. The importer would clamp a range, and empty one that ends at -1 or 0."""
        index_resolver = ExpressionResolver(self._context, True, self._add_steps)
        if isinstance(collection_type, types.Sequence) and isinstance(indexer, list):
            for index_node in indexer:
                if not isinstance(collection, list):
                    raise_from_node(base, "an array has more indices than dimensions")
                collection = collection[index_resolver._resolve_index(index_node, len(collection))]
            return attach_type(collection)
        if not isinstance(collection_type, types.BitArray | types.QubitArray):
            raise_from_node(base, f"a value of type {collection_type.pretty()} cannot take this index")
        size = len(collection)
        match indexer:
            case ast.DiscreteSet(values=index_nodes):
                indices = [index_resolver._resolve_index(index_node, size) for index_node in index_nodes]
            case [ast.RangeDefinition(start=start, end=end, step=step_node)]:
                step = index_resolver.resolve_number(step_node) if step_node else 1
                first, last = (0, size - 1) if step > 0 else (size - 1, 0)
                first = index_resolver._resolve_index(start, size) if start else first
                last = index_resolver._resolve_index(end, size) if end else last
                indices = list(range(first, last + (1 if step > 0 else -1), step))
            case [index_node]:
                element_type = types.Bit() if isinstance(collection_type, types.BitArray) else types.Qubit()
                return collection[index_resolver._resolve_index(index_node, size)], element_type
            case _:
                raise_from_node(base, "a register takes one index")
        if not indices:
            raise_from_node(base, "the range of a register is empty: write it as [first:last] or [first:step:last]")
        self._add_steps(len(indices))
        return [collection[index] for index in indices], type(collection_type)(len(indices))

    def _resolve_index(self, node: ast.Expression, size: int) -> int:
        """Return an index from 0 to `size` - 1. A negative index counts from the end."""
        index = self.resolve_number(node)
        if not isinstance(index, int) or not -size <= index < size:
            raise_from_node(
                node, f"the index {index} must be an integer from 0 to {size - 1}; a range includes its end"
            )
        return index % size
