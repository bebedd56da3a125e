"""Tuple, Dict and MultiDiscrete observation spaces, as data that a policy file can store. Gymnasium flattens them."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from qrl_fed.common.errors import InputError, require_extra
from qrl_fed.common.validation import MAX_MAGNITUDE

if TYPE_CHECKING:
    import gymnasium

REAL_KINDS = "biuf"  # NumPy's codes for the dtypes of real numbers
_MAX_START = 2**53  # of a Discrete part, so that float64 represents it exactly

Length = Annotated[int, Field(ge=1)]
Start = Annotated[int, Field(ge=-_MAX_START, le=_MAX_START)]


class Structure(BaseModel):
    """A space or one of its parts. A MultiBinary space is a "Box", and a Discrete one a "MultiDiscrete" of shape ()."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)

    kind: Literal["Box", "MultiDiscrete", "Tuple", "Dict"]
    shape: tuple[Length, ...] = ()  # of a Box or a MultiDiscrete
    counts: tuple[Length, ...] = ()  # the number of values of each element of a MultiDiscrete
    starts: tuple[Start, ...] = ()  # the least value of each element of a MultiDiscrete
    parts: tuple[Structure, ...] = ()  # of a Tuple or a Dict
    keys: tuple[str | int, ...] = ()  # of a Dict's parts

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        element_count = math.prod(self.shape) if self.kind == "MultiDiscrete" else 0
        key_count = len(self.parts) if self.kind == "Dict" else 0
        if (len(self.counts), len(self.starts), len(self.keys)) != (element_count, element_count, key_count):
            raise ValueError(f"this {self.kind} needs {element_count} counts and starts, and {key_count} keys")
        if bool(self.parts) != (self.kind in ("Tuple", "Dict")):
            raise ValueError(f"a {self.kind} cannot have {len(self.parts)} parts")
        return self

    def count_features(self) -> int:
        """Return the length of a flattened observation, in which each element is one number."""
        return sum(math.prod(leaf.shape) for leaf in self._iter_leaves())

    def make_flattener(self) -> Callable[[object], np.ndarray]:
        """Return a function that flattens one observation to float64, and raises ValueError for an invalid one."""
        require_extra("gym", f"a {self.kind} observation")
        from gymnasium import spaces

        # A discrete part is declared as a Box, or Gymnasium would make it one-hot, which needs a much larger circuit.
        flat_space = spaces.Tuple(spaces.Box(-np.inf, np.inf, leaf.shape, np.float64) for leaf in self._iter_leaves())
        return lambda observation: np.asarray(spaces.flatten(flat_space, tuple(self._iter_arrays(observation))), float)

    def _iter_leaves(self) -> Iterator[Structure]:
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part._iter_leaves()

    def _iter_arrays(self, value: Any) -> Iterator[np.ndarray]:
        """Validate `value`, which Gymnasium would flatten unchecked, and yield a 1-D array for each leaf."""
        if not self.parts:
            yield self._check_array(value)
            return
        if self.kind == "Dict":
            if not isinstance(value, Mapping) or value.keys() != set(self.keys):
                raise ValueError(f"expected the keys {self.keys}")
            value = [value[key] for key in self.keys]
        elif not isinstance(value, tuple | list | np.ndarray):
            raise ValueError("expected a tuple")
        for part, part_value in zip(self.parts, value, strict=True):
            yield from part._iter_arrays(part_value)

    def _check_array(self, value: Any) -> np.ndarray:
        array = np.asarray(value)
        if array.shape != self.shape or array.dtype.kind not in REAL_KINDS:
            raise ValueError(f"expected numbers of shape {self.shape}")
        elements = array.ravel().tolist()
        if not all(abs(element) <= MAX_MAGNITUDE for element in elements):
            raise ValueError(f"expected numbers within ±{MAX_MAGNITUDE:g}")
        for element, start, count in zip(elements, self.starts, self.counts, strict=False):
            if element % 1 or not start <= element < start + count:
                raise ValueError(f"expected a whole number from {start} to {start + count - 1}")
        return np.array(elements, float)

    def __str__(self) -> str:
        if self.kind == "Tuple":
            return f"Tuple({', '.join(map(str, self.parts))})"
        if self.kind == "Dict":
            return f"Dict({', '.join(f'{key!r}: {part}' for key, part in zip(self.keys, self.parts, strict=True))})"
        if self.kind == "Box":
            return f"Box(shape={self.shape})"
        counts, starts = (np.reshape(values, self.shape).tolist() for values in (self.counts, self.starts))
        arguments = f"{counts}, start={starts}" if any(self.starts) else str(counts)
        return f"MultiDiscrete({arguments})" if self.shape else f"Discrete({arguments})"


def compute_half_widths(space: gymnasium.Space[Any]) -> np.ndarray:
    """Return half the range of each element of `space`, in the order of a flattened observation."""
    from gymnasium import spaces

    match space:
        case spaces.Tuple() | spaces.Dict():
            parts = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
            return np.concatenate([compute_half_widths(part) for part in parts])
        case spaces.Discrete():
            return np.array([space.n - 1]) / 2
        case spaces.MultiDiscrete():
            return (space.nvec.ravel() - 1) / 2
    box = cast(spaces.Box, spaces.flatten_space(space))
    return box.high.astype(float) / 2 - box.low.astype(float) / 2  # the difference itself may overflow


def extract_structure(space: gymnasium.Space[Any], name: str) -> Structure:
    """Describe an observation space.

    Args:
        space: The space, or one of its parts.
        name: The environment's name, for error messages.

    Returns:
        The description.

    Raises:
        InputError: If a part has no fixed size.
        ValidationError: If a part is empty, or a Dict's key is neither a string nor an integer.
    """
    from gymnasium import spaces

    match space:
        case spaces.Box() | spaces.MultiBinary():
            return Structure(kind="Box", shape=tuple(map(int, space.shape)))
        case spaces.Discrete():
            return Structure(kind="MultiDiscrete", counts=(int(space.n),), starts=(int(space.start),))
        case spaces.MultiDiscrete():
            counts, starts = (tuple(array.ravel().tolist()) for array in (space.nvec, space.start))
            return Structure(kind="MultiDiscrete", shape=space.shape, counts=counts, starts=starts)
        case spaces.Tuple():
            return Structure(kind="Tuple", parts=tuple(extract_structure(part, name) for part in space.spaces))
        case spaces.Dict():
            parts = tuple(extract_structure(part, name) for part in space.spaces.values())
            return Structure(kind="Dict", parts=parts, keys=tuple(space.spaces))
    raise InputError(
        f"{name} has {type(space).__name__} observations, and a model takes Box, Discrete, MultiBinary, MultiDiscrete, "
        "Tuple or Dict ones: convert them with gymnasium.wrappers.TransformObservation"
    )
