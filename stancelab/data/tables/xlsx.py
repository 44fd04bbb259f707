"""Read and write Excel workbooks."""

import logging
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import pandas as pd

from stancelab.data.cells import format_cell, replace_surrogates
from stancelab.data.tables.rows import (
    HEADER_SEARCH_ROW_COUNT,
    IS_PARTIAL,
    build_table,
    count_expected_columns,
    find_header_index,
    list_rows,
)
from stancelab.utils.errors import InputError, format_list

logger = logging.getLogger(__name__)

MAX_CELL_LENGTH = 32_767
MAX_CELL_COUNT = 50_000_000
"""The limit on a sheet's non-empty rows times its non-empty columns."""
EXACT_NUMBER_LIMIT = 10**15
"""A spreadsheet keeps 15 significant digits, so it rounds integers from this magnitude on."""
_CHARACTER_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _iterate_cells(sheet: Any) -> Iterator[Any]:
    """Yield the cells that a read-only sheet stores. Its declared dimensions are ignored, because they may be stale."""
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()
    return (cell for row in sheet.rows for cell in row if cell is not EMPTY_CELL)


def _iterate_rows(cells: Iterable[Any]) -> Iterator[tuple[int, dict[int, Any]]]:
    """Yield the number of each non-empty row, and its values by column number."""
    from openpyxl.utils.escape import unescape

    def parse_value(value: Any) -> Any:
        if isinstance(value, int) and abs(value) >= EXACT_NUMBER_LIMIT:
            return float(value)  # As a float, a rounded ID is detected by `load`.
        return unescape(value) if isinstance(value, str) else value

    filled_cells = (cell for cell in cells if cell.value is not None)
    for row_number, row_cells in groupby(filled_cells, attrgetter("row")):
        yield row_number, {cell.column: parse_value(cell.value) for cell in row_cells}


def _select_sheet(sheets: list[Any], expected_columns: Collection[str], path: Path) -> Any:
    """Return the first of the sheets whose headers name the most `expected_columns`, preferring a visible one."""

    def score_sheet(sheet: Any) -> tuple[int, bool]:
        rows = islice(_iterate_rows(_iterate_cells(sheet)), HEADER_SEARCH_ROW_COUNT)
        match_counts = (count_expected_columns(values.values(), expected_columns) for _, values in rows)
        return max(match_counts, default=-1), sheet.sheet_state == "visible"

    scores = {sheet: score_sheet(sheet) for sheet in sheets}
    selected_sheet, *tied_sheets = [sheet for sheet in sheets if scores[sheet] == max(scores.values())]
    if tied_sheets:
        titles = format_list([repr(sheet.title) for sheet in tied_sheets])
        logger.warning(f"Reading only the sheet {selected_sheet.title!r} of {path}, and not {titles}.")
    return selected_sheet


def _check_formula_values(formula_sheet: Any, empty_coordinates: set[str]) -> None:
    """Reject a formula that has no stored value, because it would be read as an empty cell."""
    formula_cells = (cell for cell in _iterate_cells(formula_sheet) if cell.data_type == "f")
    coordinates = [cell.coordinate for cell in formula_cells if cell.coordinate in empty_coordinates]
    if coordinates:
        raise InputError(
            f"cell {format_list(coordinates)} is a formula with no value. Open the file in a spreadsheet and save it "
            'or, if the cell is a post that starts with "=", write the table as CSV.'
        )


def read_xlsx(path: Path, expected_columns: Collection[str], encoding: str | None) -> pd.DataFrame:
    """Read the sheet whose header names the most `expected_columns`."""
    from openpyxl import load_workbook

    with path.open("rb") as file:
        sheet = _select_sheet(load_workbook(file, read_only=True, data_only=True).worksheets, expected_columns, path)
        cells = list(_iterate_cells(sheet))
        if empty_coordinates := {cell.coordinate for cell in cells if cell.value is None and cell.data_type == "n"}:
            _check_formula_values(load_workbook(file, read_only=True)[sheet.title], empty_coordinates)
    values_by_row = dict(_iterate_rows(cells))
    column_numbers = sorted(set[int]().union(*values_by_row.values()))
    if len(values_by_row) * len(column_numbers) > MAX_CELL_COUNT:
        raise InputError(
            f"the sheet {sheet.title!r} has {len(values_by_row):,} rows and {len(column_numbers):,} columns, "
            f"and the limit is {MAX_CELL_COUNT:,} cells."
        )
    rows = [list(map(values.get, column_numbers)) for values in values_by_row.values()]
    table = build_table(list(zip(values_by_row, rows, strict=True))[find_header_index(rows, expected_columns) :])
    table.attrs[IS_PARTIAL] = True  # Formulas, comments and formatting are not read.
    return table


def check_single_sheet(path: Path) -> None:
    """Raise an `InputError` if `path` is a workbook of several sheets, which `write_xlsx` would replace by one."""
    from openpyxl import load_workbook

    try:
        with path.open("rb") as file:
            titles = load_workbook(file, read_only=True).sheetnames
    except OSError, ValueError, LookupError, SyntaxError, zipfile.BadZipFile:
        return
    if len(titles) > 1:
        raise InputError(
            f"Cannot write {path}: it has the sheets {format_list(titles)}, which one sheet would replace. "
            "Set --out to another file."
        )


def write_xlsx(table: pd.DataFrame, path: Path) -> None:
    """Write a workbook of one sheet, in which no cell is evaluated as a formula or rounded."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("posts")

    def create_cell(value: Any) -> Any:
        if value is None or (isinstance(value, int | float) and abs(value) < EXACT_NUMBER_LIMIT):
            return value
        text = _CHARACTER_TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", replace_surrogates(format_cell(value)))
        if len(text) > MAX_CELL_LENGTH:
            raise InputError(
                f"A cell has {len(text):,} characters, and the xlsx limit is {MAX_CELL_LENGTH:,}. Write CSV or Parquet."
            )
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # A string, even if it starts with "=".
        return cell

    # Appending opens a temporary file, so every cell is validated first.
    rows = [[create_cell(value) for value in row] for row in [table.columns, *list_rows(table)]]
    for row in rows:
        sheet.append(row)
    workbook.save(path)
