"""Describe the text columns that stage 1 generates and stage 2 reads, independently of any LLM."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import pandas as pd

from stancelab.utils.errors import InputError
from stancelab.utils.registry import Registry


@dataclass(frozen=True)
class ColumnSpec:
    """Declare how a generated column is filled, truncated and ordered.

    Args:
        name: The column's lower-case name.
        required_inputs: The standard columns (`"text"`, `"context"`, `"image"`) of which a row needs at least one for
            its cell to be expected. If empty, every row's cell is expected.
        keeps_end: Whether truncation keeps the end of the text, where a rationale has its verdict, or its start.
        position: The column's rank among a model's inputs, lowest first. Ties are ordered by name.

    Example:
        >>> ColumnSpec("emotion", required_inputs=("image",), keeps_end=False).position
        0
    """

    name: str
    required_inputs: tuple[str, ...] = ()
    keeps_end: bool = True
    position: int = 0

    def get_required_mask(self, rows: pd.DataFrame) -> pd.Series:
        """Return which of the normalized `rows` are expected to have a cell."""
        if self.required_inputs:
            return (rows[list(self.required_inputs)] != "").any(axis=1)
        return pd.Series(True, rows.index)


SUMMARY_COLUMN = ColumnSpec("summary", required_inputs=("text", "context"), keeps_end=False, position=-1)
CAPTION_COLUMN = ColumnSpec("caption", required_inputs=("image",), keeps_end=False)
OCR_COLUMN = ColumnSpec("ocr", required_inputs=("image",), keeps_end=False)
CONTEXT_COLUMN = ColumnSpec("context", keeps_end=False)
VERDICT_COLUMN = ColumnSpec("verdict")
RATIONALE_COLUMN = ColumnSpec("rationale", position=1)

BUILTIN_COLUMN_SPECS = {
    spec.name: spec
    for spec in (RATIONALE_COLUMN, SUMMARY_COLUMN, CAPTION_COLUMN, OCR_COLUMN, VERDICT_COLUMN, CONTEXT_COLUMN)
}
_column_specs = dict(BUILTIN_COLUMN_SPECS)


class _DeclaresColumn(Protocol):
    @property
    def column(self) -> ColumnSpec: ...


# Training never imports the task registry, so the tasks of installed packages are looked up here.
_installed_tasks = Registry[_DeclaresColumn]("task", {})


def list_declared_columns() -> list[str]:
    """Return the names of the built-in columns, the registered ones, and those of installed tasks."""
    return list(dict.fromkeys([*_column_specs, *_installed_tasks]))


def get_column_spec(name: str) -> ColumnSpec:
    """Return the spec of the column `name`.

    Args:
        name: A lower-case column name.

    Returns:
        The built-in or registered spec, that of an installed task, or else the default one. A name that starts with
        `rationale`, such as `rationale_gpt4`, gets the position of the rationale.

    Example:
        >>> get_column_spec("caption").keeps_end
        False
    """
    if name in _column_specs:
        return _column_specs[name]
    if name in _installed_tasks:
        return _installed_tasks[name].column
    return ColumnSpec(name, position=RATIONALE_COLUMN.position if name.startswith(RATIONALE_COLUMN.name) else 0)


class StartKeptText(str):
    """A cell whose task keeps its start, in a column that is not named after that task.

    The cell carries this itself, so that it applies in any model that passes `post.extras` to an encoder.
    """

    __slots__ = ()


def should_keep_end(name: str, cell: str) -> bool:
    """Return whether truncation keeps the end of `cell`, which is from the column `name`, or else its start."""
    return get_column_spec(name).keeps_end and not isinstance(cell, StartKeptText)


def register_column_spec(spec: ColumnSpec) -> None:
    """Declare a column for this process. `register_task` does this for its task's column.

    Args:
        spec: The column's spec. Registering a built-in spec again has no effect.

    Raises:
        InputError: If `spec` differs from the built-in spec of the same name, or requires an unknown input.

    Example:
        >>> register_column_spec(ColumnSpec("emotion", required_inputs=("image",), keeps_end=False))
    """
    if not set(spec.required_inputs) <= {"text", "context", "image"}:
        raise InputError(
            f"required_inputs={spec.required_inputs!r} of the column {spec.name!r} must be a tuple of "
            "'text', 'context' and 'image'."
        )
    if BUILTIN_COLUMN_SPECS.get(spec.name, spec) != spec:
        raise InputError(f"Cannot register the column {spec.name!r}: a built-in column has that name.")
    _column_specs[spec.name] = spec


def sort_columns(names: Iterable[str]) -> list[str]:
    """Return the column `names` in the order in which a model reads them."""
    return sorted(names, key=lambda name: (get_column_spec(name).position, name))
