"""Classification of a circuit's parameter names into inputs and trainable parameters."""

import re
import unicodedata
from collections.abc import Sequence

_INPUT_STEMS = ("x", "input", "inputs", "feature", "features")
# Authors use these stems for inputs, but also for trainable parameters.
_AMBIGUOUS_STEMS = ("xs", "in", "inp", "feat", "data", "obs", "observation", "observations", "state", "states")
_CANONICAL_INPUT_PATTERN = re.compile(r"x\d+|x\[\d+\]|_x_\d+_")  # Qiskit exports x[0] to OpenQASM as _x_0_


class ParameterNameError(ValueError):
    """The parameter `name` cannot be classified as an input or as a trainable parameter."""

    def __init__(self, name: str, reason: str = "") -> None:
        reason = reason or f"{name} could be an input or a trainable parameter"
        super().__init__(f"{reason}: name the inputs x0, x1, … and the trainable parameters w0, w1, …")
        self.name = name


def _split_name(name: str) -> tuple[str, list[str]]:
    """Return the first word of `name`, and its other words and numbers: `X[0]` gives ("X", ["0"])."""
    stem, *suffixes = re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFKC", name)) or [""]
    return stem, suffixes


def has_input_stem(name: str) -> bool:
    """Return whether `name` starts with a word that `split_parameter_names` may take for an input's."""
    return _split_name(name)[0].lower() in (*_INPUT_STEMS, *_AMBIGUOUS_STEMS)


def split_parameter_names(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate inputs from trainable parameters.

    Args:
        names: The names of a circuit's parameters. An input is `x`, `input` or `feature`, in any letter case,
            followed by its index with any punctuation.

    Returns:
        The inputs in order of index, and the trainable parameters in the order of `names`.

    Raises:
        ParameterNameError: If a name could be of either kind, or the inputs are not numbered consecutively from 0.
    """
    input_indices: dict[str, int] = {}
    descriptive_names = []  # such as x_position or input_scale
    for name in filter(has_input_stem, names):
        stem, suffixes = _split_name(name)
        if not all(map(str.isdecimal, suffixes)):
            descriptive_names.append(name)
        elif stem.lower() in _INPUT_STEMS and len(suffixes) <= 1:
            input_indices[name] = int(suffixes[0]) if suffixes else 0
        else:
            raise ParameterNameError(name)
    if descriptive_names and not input_indices:
        raise ParameterNameError(descriptive_names[0])

    input_names = sorted(input_indices, key=input_indices.__getitem__)
    _check_input_spelling(input_names, set(names))
    if sorted(input_indices.values()) != list(range(len(input_names))):
        reason = f"its inputs are {', '.join(input_names)}, and must be numbered consecutively from 0"
        raise ParameterNameError(input_names[-1], reason)
    return input_names, [name for name in names if name not in input_indices]


def _check_input_spelling(input_names: Sequence[str], all_names: set[str]) -> None:
    """Raise ParameterNameError if the inputs have different stems, or may be angles about the x axis."""
    for name in input_names:
        if _split_name(name)[0] != _split_name(input_names[0])[0]:
            raise ParameterNameError(name, f"both {input_names[0]} and {name} are named like inputs")
        y_axis_name = name.replace("x", "y").replace("X", "Y")
        if y_axis_name != name and y_axis_name in all_names and not _CANONICAL_INPUT_PATTERN.fullmatch(name):
            raise ParameterNameError(name, f"{name} could be an input, or trainable like {y_axis_name}")
