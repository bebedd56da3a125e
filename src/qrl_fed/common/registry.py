"""A registry of named components, in which the built-in ones are imported on first use."""

from collections.abc import Iterator, MutableMapping
from pkgutil import resolve_name

from qrl_fed.common.errors import InputError


class Registry[T](MutableMapping[str, T]):
    """A mapping from a setting's value to its component. Assign to a new name to register one.

    Args:
        setting: The setting whose values are the names, for error messages.
        entry_points: The built-in components, as `module:Class`. Each class takes no arguments.
        object_adapter: The `module:Class` of the component for a user's object, whose name has the form `Name(...)`.
            The class takes that name.
    """

    def __init__(self, setting: str, entry_points: dict[str, str], object_adapter: str = "") -> None:
        self._object_adapter = object_adapter
        self.setting = setting
        self._entries: dict[str, T | str] = dict(entry_points)

    def __getitem__(self, name: str) -> T:
        if self._is_object_name(name):
            return resolve_name(self._object_adapter)(name)
        entry = self._entries[name]
        if isinstance(entry, str):
            component: T = resolve_name(entry)()
            self._entries[name] = component
            return component
        return entry

    def __setitem__(self, name: str, component: T) -> None:
        self._entries[name] = component

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries or self._is_object_name(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _is_object_name(self, name: object) -> bool:
        return bool(self._object_adapter) and str(name).endswith(")")

    def check_name(self, name: str) -> None:
        """Raise InputError unless `name` is registered."""
        if name not in self:
            raise InputError(f"{self.setting} cannot be {name!r}: it should be one of {', '.join(self)}")
