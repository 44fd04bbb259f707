"""Read and write CSV and TSV files, with any common delimiter, quoted or not."""

import csv
import io
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import TextIO

import pandas as pd

from stancelab.data.cells import format_cell
from stancelab.data.tables.encoding import decode_file
from stancelab.data.tables.rows import (
    HEADER_SEARCH_ROW_COUNT,
    IS_PARTIAL,
    NumberedRow,
    build_table,
    count_expected_columns,
    find_header_index,
    list_rows,
)
from stancelab.utils.errors import InputError

DELIMITERS = (",", ";", "\t", "|")
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_FORMULA = re.compile(r"(?![-+][\d.]+(?:[eE][-+]?\d+)?\Z)'*[-=+@\t\r]")


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell` as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def unescape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` without the apostrophes that `write_delimited` adds, which remain if pandas read the file."""
    table = table.rename(columns=_unescape_formula)
    for index, (_, cells) in enumerate(table.items()):
        if pd.api.types.infer_dtype(cells) == "string" and cells.str.startswith("'", na=False).any():
            table.isetitem(index, cells.map(_unescape_formula, na_action="ignore").astype(cells.dtype).array)
    return table


def _get_default_delimiter(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","


def _split_first_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    return [next(csv.reader([line], delimiter=delimiter), []) for line in lines[:HEADER_SEARCH_ROW_COUNT]]


def _detect_delimiter(lines: list[str], default_delimiter: str, expected_columns: Collection[str]) -> str:
    """Return the delimiter that yields the most `expected_columns` or, failing that, the widest first row."""

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = _split_first_lines(lines, delimiter)
        match_count = max((count_expected_columns(row, expected_columns) for row in rows), default=0)
        return match_count, 0 if match_count or not rows else len(rows[0])

    return max((default_delimiter, *DELIMITERS), key=score_delimiter)


def _parse_plain_tsv(lines: list[str], header_index: int) -> list[NumberedRow]:
    """Parse each line as one row, so that a post may start with a quote. Return no rows if their widths differ."""
    rows = [
        (number, line.rstrip("\r\n").split("\t"))
        for number, line in enumerate(lines[header_index:], header_index + 1)
        if line.strip()
    ]
    if not rows or any(len(cells) != len(rows[0][1]) for _, cells in rows):
        return []
    is_header_quoted = rows[0][1][0].startswith('"')

    def unquote_cell(cell: str) -> str:
        match = _QUOTED_CELL.fullmatch(cell)
        return match[1].replace('""', '"') if match and (is_header_quoted or '""' in cell) else cell

    return [(number, [unquote_cell(cell) for cell in cells]) for number, cells in rows]


def _is_fully_quoted(line: str, delimiter: str) -> bool:
    return '"' in line and not _QUOTED_CELL.sub("", line).strip(f"{delimiter}\r\n")


def _remove_unquoted_na(text: str, delimiter: str) -> str:
    """Empty each cell that is an unquoted `NA`, which is how R writes a missing value. It quotes the text `"NA"`."""
    boundaries = rf"{re.escape(delimiter)}\r\n"
    return re.sub(rf'(?<![^{boundaries}])(?:("(?:[^"]++|"")*+")|NA(?![^{boundaries}]))', r"\1", text)


def _parse_rows(text: str, default_delimiter: str, expected_columns: Collection[str]) -> list[NumberedRow]:
    """Return the header and every row below it."""
    csv.field_size_limit(2**31 - 1)
    lines = list(io.StringIO(text, newline=""))
    delimiter = _detect_delimiter(lines, default_delimiter, expected_columns)
    header_index = find_header_index(_split_first_lines(lines, delimiter), expected_columns)
    if lines and _is_fully_quoted(lines[header_index], delimiter) and re.search(r'NA(?![\w"])', text):
        lines = list(io.StringIO(_remove_unquoted_na(text, delimiter), newline=""))
    if delimiter == "\t" and (rows := _parse_plain_tsv(lines, header_index)):
        return rows
    rows = []
    try:
        for cells in csv.reader(islice(lines, header_index, None), delimiter=delimiter, strict=True):
            rows.append((header_index + len(rows) + 1, cells))
    except csv.Error as error:
        raise InputError(
            f"row {header_index + len(rows) + 1} has a quote that is not closed at the end of its cell ({error}). "
            'Enclose the whole cell in quotes, and double each quote inside it ("").'
        ) from None
    return rows


def read_delimited(path: Path, expected_columns: Collection[str], encoding: str | None) -> pd.DataFrame:
    """Read a delimited file, with every cell as text."""
    text = decode_file(path, encoding)
    if "\0" in text[:16]:
        raise InputError("it is not text. If it is a workbook, name it .xlsx; otherwise try --encoding utf-16-le.")
    rows = _parse_rows(text, _get_default_delimiter(path), expected_columns)
    table = build_table([(number, [_unescape_formula(cell) for cell in cells]) for number, cells in rows])
    table.attrs[IS_PARTIAL] = bool(rows) and rows[0][0] > 1
    return table


def _write_rows(table: pd.DataFrame, file: TextIO, delimiter: str) -> None:
    rows = ([_escape_formula(format_cell(cell)) for cell in row] for row in [table.columns, *list_rows(table)])
    csv.writer(file, delimiter=delimiter).writerows(rows)


def write_delimited(table: pd.DataFrame, path: Path) -> None:
    """Write a UTF-8 file in which no cell is evaluated as a formula."""
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        _write_rows(table, file, _get_default_delimiter(path))


def format_csv(table: pd.DataFrame) -> str:
    """Return the text that `write_table` would write to a CSV file."""
    buffer = io.StringIO()
    _write_rows(table, buffer, ",")
    return buffer.getvalue()
