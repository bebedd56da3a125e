"""The errors that are shown to users, and the checks for optional dependencies."""

import sys
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

# The module that each extra installs.
_EXTRA_MODULES = {
    "geo": "geopandas",
    "gym": "gymnasium",
    "ibm": "qiskit_ibm_runtime",
    "ray": "ray",
}
_LAST_SUPPORTED_PYTHON = (3, 14)  # of Ray, and of dm-tree, which dp-accounting imports


class InputError(ValueError):
    """A setting, argument or file is invalid. The message is one line that names the cause."""


class RunFailedError(InputError):
    """A run started, but received no usable update from its clients."""


def describe_exception(error: BaseException) -> str:
    """Describe an exception from a user's code in one line, with the file and line that raised it."""
    message = " ".join(str(error).split())
    if isinstance(error, InputError):
        return message
    frame = traceback.extract_tb(error.__traceback__)[-1]
    summary = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return f"{summary} ({Path(frame.filename).name}, line {frame.lineno})"


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for a misspelt `name`, which suggests the most similar of `valid_names`."""
    nearest = get_close_matches(name, list(valid_names), n=1, cutoff=0)
    return InputError(f"unknown {kind} {name!r}; the nearest is {nearest[0]!r}")


def require_python_build(module: str, setting: str) -> None:
    """Raise InputError if `module`, which `setting` needs, is missing and has no build for this Python version."""
    major, minor = sys.version_info[:2]
    if (major, minor) > _LAST_SUPPORTED_PYTHON and not find_spec(module):
        supported = ".".join(map(str, _LAST_SUPPORTED_PYTHON))
        raise InputError(f"{setting} needs Python {supported}: {module} cannot be installed on Python {major}.{minor}")


def require_extra(extra: str, setting: str) -> None:
    """Raise InputError if `extra`, which `setting` needs, is not installed.

    The install command names the extra's libraries and not `qrl-fed[extra]`, because qrl-fed is in no package index.
    """
    if find_spec(_EXTRA_MODULES[extra]):
        return
    from importlib.metadata import requires

    requirements = (line.partition(";") for line in requires("qrl-fed") or ())
    libraries = " ".join(f'"{library.strip()}"' for library, _, marker in requirements if extra in marker)
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    installer = "pip install" if find_spec("pip") else f"uv pip install --python {python}"  # Flower depends on uv
    raise InputError(f"{setting} needs the `{extra}` extra; install it with: {python} -m {installer} {libraries}")
