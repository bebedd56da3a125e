"""The base class of the settings groups, their constraints, and the field types that they share."""

import inspect
from collections.abc import Iterator
from numbers import Real
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, WithJsonSchema

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, le=1e9)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class ObjectReference(str):
    """The name of a value that the user passed to this process. Files store only the name, which runs no code.

    Attributes:
        target: The value: a Python object, or a string that is trusted because no file supplied it.
    """

    target: Any


def make_reference(target: object, name: str = "") -> ObjectReference:
    """Wrap `target`. Unless it is a string or `name` is set, its name is derived from its function or class."""
    reference = ObjectReference(target if isinstance(target, str) else name or _describe_object(target))
    reference.target = target
    return reference


def _describe_object(target: object) -> str:
    unwrapped = getattr(target, "func", target)  # the function of a functools.partial
    if hasattr(unwrapped, "__qualname__"):
        return f"{unwrapped.__qualname__}()"
    return _describe_instance(unwrapped)


def _describe_instance(instance: object) -> str:
    """Return the class name and, for a strategy or a learner, the non-default arguments that distinguish it."""
    class_name = type(instance).__qualname__
    has_hyperparameters = hasattr(instance, "aggregate_train") or hasattr(instance, "train")
    if has_hyperparameters and (arguments := format_arguments(instance)):
        return f"{class_name}({arguments})"
    return class_name


def format_arguments(instance: object) -> str:
    """Format the numbers and strings that `instance` stores under its constructor's names, if they are not defaults."""
    arguments = []
    for name, default in _get_constructor_defaults(type(instance)).items():
        value = getattr(instance, name, default)
        if name == "strategy" and value != default:  # the inner strategy of a wrapper
            arguments.append(f"strategy={_describe_instance(value)}")
        elif isinstance(value, Real | str) and value != default:
            arguments.append(f"{name}={value!r}")
    return ", ".join(arguments)


def _get_constructor_defaults(instance_type: type) -> dict[str, object]:
    """Return the default of each `__init__` parameter in the class and its bases. A subclass's takes precedence."""
    defaults: dict[str, object] = {}
    for base in instance_type.__mro__[:-1]:
        if constructor := vars(base).get("__init__"):
            for name, parameter in inspect.signature(constructor).parameters.items():
                defaults.setdefault(name, parameter.default)
    return defaults


def _validate_name_or_object(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else make_reference(value)


# Annotations that serialise an ObjectReference as its name alone.
SERIALISE_AS_NAME = PlainSerializer(lambda name: name and str(name)), WithJsonSchema({"type": "string"})
NameOrObject = Annotated[Any, PlainValidator(_validate_name_or_object), *SERIALISE_AS_NAME]


class Constraint(NamedTuple):
    """A condition without which some settings would have no effect, or would be invalid.

    Attributes:
        keys: The names of those settings, separated by spaces.
        satisfied: Whether the condition holds.
        requirement: The condition, as the end of the message "KEY = VALUE needs ...".
        always: Whether a violation is an error even where the settings have their default values.
    """

    keys: str
    satisfied: bool
    requirement: str
    always: bool = False


class SettingsGroup(BaseModel):
    """An immutable group of related settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, defer_build=True)

    def iter_constraints(self) -> Iterator[Constraint]:
        """Yield the constraints that this class defines. An override does not include those of its base classes."""
        yield from ()
