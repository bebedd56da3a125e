"""The observable comments of OpenQASM text, and checks before parsing, whose cost grows steeply with nesting."""

import re

from qrl_fed.circuits.expansion import MAX_DEPTH, TOKEN_PATTERN

MAX_OPERATORS = 100  # in one expression; each is a level of the syntax tree
MAX_BLOCK_DEPTH = 6  # of loops and braces; the parser reads a block again for each one that encloses it
# Unsupported keywords, which are slow to parse when nested, and how to avoid each.
_CONTROL_FLOW_ADVICE = {
    "if": "use `ctrl @` for a condition on a qubit, or write out the gates that apply",
    "switch": "use `ctrl @` for a condition on a qubit, or write out the gates that apply",
    "while": "use a `for` loop over a constant range",
}
_DECLARATION_PATTERN = re.compile(r"(?i)(?://+|/\*+)\s*+observable\s*+:(.*?)(?:\*/)?")
# A comment with "observable", or an abbreviation or misspelling of it, as the label of a Pauli string or in prose.
_OBSERVABLE_WORD = r"(?i:obs(?!ervation|olete)[a-z]{0,9}+)"
_PAULI_STRING = r"\b(?:[IXYZ]{2,}+|[XYZ]\d++|[XYZ])\b"
_LABEL_PATTERN = re.compile(
    rf"\W*+(?:(?i:observables?)[\W\d_]{{0,9}}[:=]|{_OBSERVABLE_WORD}[\W\d_]{{0,20}}{_PAULI_STRING})"
)
# Comments, string literals, pragmas and annotations.
_NON_CODE_PATTERN = re.compile(r"""//.*|/\*[\s\S]*?(?:\*/|\Z)|"[^"\n]*"|'[^'\n]*'|(?m:^[ \t]*(?:#?pragma\b|@\w).*)""")
_OPERATOR_CHARACTERS = "+-*/%^&|<>=!~"


def find_observables(text: str) -> list[tuple[int, str]]:
    """Return the line number and the text of each `// observable: …` comment, in any letter case.

    Raises:
        ValueError: If another comment appears to declare an observable.
    """
    observables = []
    prose_line_numbers = []
    line_number = 1
    offset = 0
    for comment in _NON_CODE_PATTERN.finditer(text):
        line_number += text.count("\n", offset, comment.start())
        offset = comment.start()
        if not comment[0].startswith("/"):
            continue
        if declaration := _DECLARATION_PATTERN.fullmatch(comment[0]):
            observables.append((line_number, declaration[1].strip()))
            continue
        for comment_line_number, line in enumerate(comment[0].split("\n"), line_number):
            if _LABEL_PATTERN.match(line):
                raise _make_comment_error(comment_line_number)
            if "observable" in line.lower() and re.search(_PAULI_STRING, line):
                prose_line_numbers.append(comment_line_number)
    if prose_line_numbers and not observables:
        raise _make_comment_error(prose_line_numbers[0])
    return observables


def _make_comment_error(line_number: int) -> ValueError:
    return ValueError(
        f"line {line_number}: the comment appears to declare an observable: "
        "write each one on its own line as `// observable: IZ`, or reword the comment"
    )


def check_qasm_text(text: str) -> None:
    """Raise ValueError if `text` is OpenQASM 2, has a branch, or nests blocks, brackets or operators too deeply."""
    code = _NON_CODE_PATTERN.sub(lambda match: " " + "\n" * match[0].count("\n"), text)
    _check_version(code)
    _check_block_depth(code)
    operator_counts = [0]  # a stack with the current expression's operator count at each bracket level
    for line_number, line in enumerate(code.split("\n"), 1):
        for token in TOKEN_PATTERN.findall(line):
            if token in _CONTROL_FLOW_ADVICE:
                raise ValueError(f"line {line_number}: `{token}` is not supported: {_CONTROL_FLOW_ADVICE[token]}")
            if token == "[":  # an index is an operator too
                operator_counts[-1] += 1
            if token in ("(", "[", "{"):
                operator_counts.append(0)
            elif token in (")", "]", "}") and len(operator_counts) > 1:
                operator_counts.pop()
            elif token in (",", ";"):
                operator_counts[-1] = 0
            elif token[0] in _OPERATOR_CHARACTERS:
                operator_counts[-1] += 1
            if len(operator_counts) - 1 > MAX_DEPTH:
                raise ValueError(f"line {line_number} nests brackets over {MAX_DEPTH} deep, which is the limit")
            if sum(operator_counts) > MAX_OPERATORS:
                raise ValueError(f"line {line_number} chains over {MAX_OPERATORS} operators, which is the limit")


def _check_version(code: str) -> None:
    if not code.strip():
        raise ValueError("the file has no OpenQASM statements")
    if version := re.match(r"\s*+OPENQASM\s++2\b", code):
        line_number = version[0].count("\n") + 1
        raise ValueError(
            f"line {line_number}: OpenQASM 2 has no parameters, so it cannot hold inputs or trainable angles: export "
            "the unbound circuit with qiskit.qasm3.dump, or write OPENQASM 3.0 and declare each with `input float`"
        )


def _check_block_depth(code: str) -> None:
    """Raise ValueError if braces and loops, whose bodies need no braces, are nested over `MAX_BLOCK_DEPTH` deep."""
    block_depths = [0]  # the depth inside each open brace
    loop_count = 0  # loops that the current statement has opened
    for token in re.finditer(r"\bin\s*+\{[^{};]*+\}|\bfor\b|[{};]", code):
        if token[0] == "for":
            loop_count += 1
        elif token[0] == "{":
            block_depths.append(block_depths[-1] + max(loop_count, 1))
        elif token[0] == "}" and len(block_depths) > 1:
            block_depths.pop()
        if token[0] in ("{", "}", ";"):
            loop_count = 0
        if block_depths[-1] + loop_count > MAX_BLOCK_DEPTH:
            line_number = code.count("\n", 0, token.start()) + 1
            raise ValueError(f"line {line_number} nests blocks over {MAX_BLOCK_DEPTH} deep, which is the limit")
