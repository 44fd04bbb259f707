"""The one mechanism by which models, tasks and engines are found by name."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import entry_points
from pkgutil import resolve_name

from stancelab.utils.errors import InputError, format_unknown_name


class Registry[T]:
    """Maps names to built-in values, registered values, and the entry points of installed packages.

    A name is only ever looked up. It is never treated as an import path, so a stored run cannot choose what to import.

    Args:
        kind: What the values are, such as `"model"`. The entry point group is `stancelab.KINDs`.
        builtins: Each built-in name with its value, or with the `"module:attribute"` that is imported on first use.
    """

    def __init__(self, kind: str, builtins: Mapping[str, T | str]) -> None:
        self.kind = kind
        self._builtin_names = frozenset(builtins)
        self._entries = dict(builtins)

    def register(self, name: str, value: T) -> None:
        """Make `value` available as `name` in this process. Registering a name again replaces its value."""
        if name in self._builtin_names:
            raise InputError(f"Cannot register the {self.kind} {name!r}: a built-in {self.kind} has that name.")
        self._entries[name] = value

    @cached_property
    def _entry_points(self) -> dict[str, str]:
        return {
            point.name: f"{point.module}:{point.attr or ''}" for point in entry_points(group=f"stancelab.{self.kind}s")
        }

    def __contains__(self, name: object) -> bool:
        return name in self._entries or name in self._entry_points

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._entries, *self._entry_points]))

    def __getitem__(self, name: str) -> T:
        """Return the value of `name`, or raise an `InputError` that lists the known names."""
        if name not in self:
            raise InputError(format_unknown_name(self.kind, name, self))
        entry = self._entries[name] if name in self._entries else self._entry_points[name]
        if not isinstance(entry, str):
            return entry
        try:
            value: T = resolve_name(entry)
        except (ImportError, AttributeError) as error:
            raise InputError(f"Cannot import the {self.kind} {name!r} from {entry}: {error}") from error
        self._entries[name] = value
        return value
