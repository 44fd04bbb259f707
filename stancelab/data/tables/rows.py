"""Convert between a DataFrame and a file's rows, which may start with a title above the header."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pandas as pd

from stancelab.data.cells import format_cell, normalize_header
from stancelab.utils.errors import InputError, format_list

HEADER_SEARCH_ROW_COUNT = 30

IS_PARTIAL = "is_partial"
"""The key in a table's `attrs` that is true if its file has content that the table lacks, such as a title."""

type NumberedRow = tuple[int, Sequence[Any]]
"""A row's number, as a spreadsheet shows it, and its cells."""


def count_expected_columns(cells: Iterable[object], expected_columns: Collection[str]) -> int:
    """Return how many of `expected_columns` are named in `cells`."""
    return len({normalize_header(str(cell)) for cell in cells}.intersection(expected_columns))


def find_header_index(rows: Sequence[Sequence[object]], expected_columns: Collection[str]) -> int:
    """Return the index of the row that names the most `expected_columns` or, failing that, of the first widest row.

    The first cell does not add to a row's width, because pandas and R write an index with a blank header.
    """

    def score_row(index: int) -> tuple[int, int, bool]:
        match_count = count_expected_columns(rows[index], expected_columns)
        is_filled = [cell not in ("", None) for cell in rows[index]]
        return match_count, 0 if match_count else sum(is_filled[1:]), any(is_filled)

    return max(range(min(len(rows), HEADER_SEARCH_ROW_COUNT)), key=score_row, default=0)


def _check_row_widths(rows: Sequence[NumberedRow], column_count: int) -> None:
    if row_numbers := [number for number, cells in rows if len(cells) > column_count and any(cells[column_count:])]:
        raise InputError(
            f"row {format_list(row_numbers)} has more cells than the header, which has {column_count}. "
            "Quote text that contains the delimiter, with no space before the quote."
        )
    if column_count > 2 and (row_numbers := [number for number, cells in rows if len(cells) == 1]):
        raise InputError(
            f"row {format_list(row_numbers)} has one cell, and the header has {column_count}. "
            "Remove the row if it is a note, or quote the post if the row is part of one."
        )


def build_table(rows: Sequence[NumberedRow]) -> pd.DataFrame:
    """Return `rows`, of which the first is the header, as a table. Drop empty rows and empty, unnamed columns."""
    rows = [(number, cells) for number, cells in rows if any(format_cell(cell).strip() for cell in cells)]
    if not rows:
        return pd.DataFrame()
    headers = [format_cell(cell) for cell in rows[0][1]]
    column_count = len(headers)
    _check_row_widths(rows, column_count)
    if duplicate_headers := [header for header, count in Counter(headers).items() if header and count > 1]:
        raise InputError(f"the header names {format_list(duplicate_headers)} more than once.")
    table = pd.DataFrame(
        [[*cells[:column_count], *[""] * (column_count - len(cells))] for _, cells in rows[1:]],
        index=[number for number, _ in rows[1:]],
        columns=range(column_count),
        dtype=object,
    )
    indices = [index for index, header in enumerate(headers) if header or table[index].map(format_cell).any()]
    return table[indices].set_axis([headers[index] or f"Unnamed: {index}" for index in indices], axis=1)


def list_rows(table: pd.DataFrame) -> list[list[Any]]:
    """Return the rows of `table` as lists, with None for every null cell."""
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()
