"""The errors that a user sees as one message, and helpers that format them."""

import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args

if TYPE_CHECKING:
    from pydantic import BaseModel

EXTRAS_PYTHON_VERSION = (3, 14)
"""The latest Python for which vLLM and Ray have builds."""
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class StancelabError(Exception):
    """An expected failure, which the command reports without a traceback."""

    exit_status = 1


class InputError(StancelabError):
    """The table, an option or a file that the user gave cannot be used."""

    exit_status = 2


class EngineError(StancelabError):
    """An LLM cannot answer any request: an invalid key, an exhausted quota, an unknown model or a failed server."""


def format_list(items: Sequence[object], max_count: int = 8, separator: str = ", ") -> str:
    """Return the first `max_count` items, followed by the number of omitted ones."""
    suffix = f"{separator}and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return separator.join(map(str, items[:max_count])) + suffix


def format_option(option: str, value: object) -> str:
    """Return `option` and its `value`, quoted so that they can be pasted into a shell."""
    return f"{option} {shlex.quote(str(value))}"


def format_unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Return a sentence that reports an unknown `name`, suggests the closest known one, and lists the others."""
    names = list(known)
    matches = get_close_matches(name.casefold(), names, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    return f"Unknown {kind} {name!r}.{hint} Known: {format_list(names, 30) or 'none'}."


def get_by_name[T](kind: str, name: str, registry: Mapping[str, T]) -> T:
    if name not in registry:
        raise InputError(format_unknown_name(kind, name, registry))
    return registry[name]


def validate_fields[M: BaseModel](schema: type[M], values: Mapping[str, Any], source: str) -> M:
    """Return `values` as a pydantic model, or raise an `InputError` that names `source` and each invalid field."""
    from pydantic import ValidationError

    try:
        return schema.model_validate(values)
    except ValidationError as error:
        messages = []
        for detail in error.errors():
            field = ".".join(map(str, detail["loc"]))
            if detail["type"] == "extra_forbidden":
                messages.append(format_unknown_name("setting", field, _get_field_names(schema, detail["loc"][:-1])))
            else:
                messages.append(f"{field}: {detail['msg']}".removeprefix(": ").replace("Value error, ", ""))
        raise InputError(f"{source}: {'; '.join(messages)}") from None


def _get_field_names(schema: Any, location: Sequence[str | int]) -> Iterable[str]:
    """Return the fields of the section at `location`, a path of keys and list indices."""
    for step in location:
        schema = schema.model_fields[step].annotation if hasattr(schema, "model_fields") else get_args(schema)[-1]
        if NoneType in get_args(schema):  # An optional section.
            schema = get_args(schema)[0]
    return list(schema.model_fields)


def describe_missing_extra(extra: str) -> str:
    """Return the sentence that tells how to install the optional dependency `extra` for this interpreter."""
    command = f'run pip install ".[{extra}]" in a clone of stancelab'
    if sys.version_info[:2] == EXTRAS_PYTHON_VERSION:
        return f"To install the {extra} extra, {command}."
    required, current = ("{}.{}".format(*version) for version in (EXTRAS_PYTHON_VERSION, sys.version_info))
    return (
        f"The {extra} extra needs Python {required}, and this is Python {current}. With Python {required}, {command}."
    )


def split_names(value: str | Iterable[Any]) -> list[str]:
    """Return `"a,b"` or `["a", "b"]` as a list without duplicates."""
    parts = value.split(",") if isinstance(value, str) else map(str, value)
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def replace_control_characters(text: str) -> str:
    """Return `text` with `?` for each character that could control a terminal or that UTF-8 cannot encode."""
    return _CONTROL_CHARACTER.sub("?", text)
