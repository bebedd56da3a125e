"""Reading of OpenQASM 3 files."""

import re
from contextlib import redirect_stderr
from functools import lru_cache
from io import StringIO
from pathlib import Path

import openqasm3

from qrl_fed.circuits.custom import map_readouts
from qrl_fed.circuits.description import MAX_GATES, Circuit, build_readouts, check_readouts, check_size
from qrl_fed.circuits.from_qiskit import convert_circuit
from qrl_fed.circuits.input_names import ParameterNameError
from qrl_fed.circuits.qasm_statements import ProgramConverter
from qrl_fed.circuits.qasm_text import check_qasm_text, find_observables
from qrl_fed.circuits.qiskit_operations import InstructionError

MAX_FILE_BYTES = 500_000  # 100 bytes for each of `MAX_GATES` gates


def read_qasm(path: Path) -> Circuit:
    """Read a circuit from an OpenQASM 3 file.

    Args:
        path: The file. Each comment of the form `// observable: IIZZ` declares one observable.

    Returns:
        The circuit, with one readout for each observable.

    Raises:
        ValueError: If the file is unreadable or invalid, exceeds a limit, or has an unsupported operation.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"the file has over {MAX_FILE_BYTES:,} bytes, which is the limit")
        return _parse_qasm(path.read_text("utf-8-sig"), path.name)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text: export the circuit with qiskit.qasm3.dump") from None


@lru_cache(maxsize=32)  # an experiment builds a configuration, and so reads the file, for each arm
def _parse_qasm(text: str, name: str) -> Circuit:
    check_size(gate_count=text.count(";") - MAX_GATES)  # up to `MAX_GATES` statements may be declarations
    check_qasm_text(text)
    observables = find_observables(text)
    with redirect_stderr(StringIO()) as parser_output:
        try:
            program = openqasm3.parse(text)
        except Exception as error:
            reason = _describe_parse_error(error, parser_output.getvalue())
            raise ValueError(" ".join(reason.split())) from None
    converter = ProgramConverter()
    source = converter.convert(program, source=text).circuit
    try:
        circuit = convert_circuit(source, name)
    except InstructionError as error:
        raise ValueError(f"line {converter.instruction_lines[error.index]}: {error.reason}") from None
    except ParameterNameError as error:
        declared_name = error.name.partition("[")[0]
        raise ValueError(f"line {converter.input_lines[declared_name]}: {error}") from None
    for line_number, observable in observables:
        try:
            check_readouts(map_readouts(build_readouts([observable]), circuit.layout), circuit.qubits)
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
    readouts = build_readouts([observable for _, observable in observables])
    return circuit.replace_fields(readouts=map_readouts(readouts, circuit.layout))


def _describe_parse_error(error: Exception, parser_output: str) -> str:
    """Return the most specific message available. The parser reports some errors only on stderr, and some nowhere."""
    recognition_error = getattr(error.__cause__, "args", [None])[0]
    if token := getattr(recognition_error, "offendingToken", None):
        return f"line {token.line} is not OpenQASM 3, at {token.text!r}"
    reason = getattr(error, "message", str(error)) or parser_output or "it is not OpenQASM 3"
    return re.sub(r"^L(\d+):C\d+:", r"line \1:", reason)
