"""Convert table cells of any type to text."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from stancelab.utils.errors import InputError, format_list


def format_cell(cell: Any) -> str:
    """Return `cell` as text: empty if it is null, and `1` rather than `1.0`."""
    if isinstance(cell, str):
        return cell
    if cell is None or pd.isna(cell) is True:
        return ""
    if isinstance(cell, np.ndarray):
        return format_cell(cell.tolist())
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else str(cell)


def replace_surrogates(text: str) -> str:
    """Return `text` with `?` for each lone surrogate, which a truncated emoji leaves and UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def is_arrow_text(column: pd.Series) -> bool:
    """Return whether Arrow stores `column` as strings. Iterating over such a column is slow."""
    return isinstance(column.array, pd.arrays.ArrowExtensionArray) and column.dtype.type is str


def convert_to_text(column: pd.Series) -> pd.Series:
    """Return `column` as stripped text, without lone surrogates."""
    if is_arrow_text(column):  # Equal cells are converted once, and share one object.
        codes, values = pd.factorize(column, use_na_sentinel=False)
        return convert_to_text(pd.Series(values.to_numpy(object), dtype=object)).take(codes).set_axis(column.index)
    cells = [
        cell.strip() if type(cell) is str and cell.isascii() else replace_surrogates(format_cell(cell).strip())
        for cell in column.tolist()
    ]
    return pd.Series(cells, column.index, dtype=object)


def parse_collection(cell: str) -> list[Any] | dict[str, Any] | None:
    """Return the list or the dict that `cell` spells in JSON or in Python's syntax, or None if it is other text."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                with warnings.catch_warnings(action="ignore"):
                    value = parse(cell)
                return value if isinstance(value, list | dict) else None
    return None


def unwrap_lists(rows: pd.DataFrame, column: str) -> pd.Series:
    """Return `column` with `["favor"]` as `favor` and `[]` as empty, which is how annotation tools export a choice."""
    cells = rows[column]
    lists = {
        cell: items for cell in cells.unique() if cell[:1] == "[" and (items := parse_collection(cell)) is not None
    }
    long_lists = [cell for cell, items in lists.items() if len(items) > 1]
    if long_lists and column != "image":  # A list of images is reported as a bad row, which can be skipped.
        row_numbers = rows.loc[cells.isin(long_lists), "row"].tolist()
        raise InputError(
            f"Row {format_list(row_numbers)} has more than one {column}, such as {long_lists[0][:200]}. Keep one."
        )
    values = {cell: "".join(map(format_cell, items)).strip() for cell, items in lists.items() if len(items) < 2}
    return cells.mask(cells.isin(values), cells.map(values)) if values else cells


def normalize_ids(cells: pd.Series) -> pd.Series:
    """Return the IDs in `cells` without the `.0` that a conversion to float appends."""
    ids = [cell[:-2] if cell.endswith(".0") and cell[:-2].isdecimal() else cell for cell in cells.tolist()]
    return pd.Series(ids, cells.index, dtype=object)


def normalize_header(header: str) -> str:
    """Return the form in which two spellings of a column's header are equal."""
    return header.strip().casefold()
