"""Read and write tables in the format that a file's suffix names, without reinterpreting any cell."""

import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from stancelab.data.tables.delimited import format_csv, read_delimited, write_delimited
from stancelab.data.tables.json_records import read_json_records, write_json_records
from stancelab.data.tables.parquet import read_parquet, write_parquet
from stancelab.data.tables.rows import count_expected_columns
from stancelab.data.tables.xlsx import check_single_sheet, read_xlsx, write_xlsx
from stancelab.utils.errors import InputError
from stancelab.utils.files import check_writable, write_atomically

__all__ = ["DELIMITED_SUFFIXES", "check_output", "check_report_output", "format_csv", "read_table", "write_table"]


class TableFormat(NamedTuple):
    """The reader and the writer of a file format. A reader takes the arguments of `read_table`."""

    read: Callable[[Path, Collection[str], str | None], pd.DataFrame]
    write: Callable[[pd.DataFrame, Path], None]


DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_FORMATS = {
    **dict.fromkeys(DELIMITED_SUFFIXES, TableFormat(read_delimited, write_delimited)),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), TableFormat(read_json_records, write_json_records)),
    ".parquet": TableFormat(read_parquet, write_parquet),
    ".xlsx": TableFormat(read_xlsx, write_xlsx),
}


def _get_table_format(path: Path) -> TableFormat:
    if path.suffix.lower() not in TABLE_FORMATS:
        raise InputError(f"{path} is not a table: its suffix must be one of {', '.join(TABLE_FORMATS)}.")
    return TABLE_FORMATS[path.suffix.lower()]


def read_table(path: Path, expected_columns: Collection[str] = ("text",), encoding: str | None = None) -> pd.DataFrame:
    """Read the table in a file.

    Args:
        path: A file whose suffix is in `TABLE_FORMATS`.
        expected_columns: Lower-case column names by which to detect the header row, the delimiter and the sheet.
        encoding: The encoding of a text file. By default, it is UTF-8, UTF-16 or Windows-1252.

    Returns:
        The table, indexed by row number as a spreadsheet or an editor shows it.

    Example:
        >>> table = read_table(Path("posts.csv"), {"id", "text"})
    """
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    table_format = _get_table_format(path)
    if not path.stat().st_size:
        raise InputError(f"{path} has no rows.")
    try:
        return table_format.read(path, expected_columns, encoding)
    except (InputError, OSError, ValueError, LookupError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def check_output(path: Path) -> None:
    """Raise an `InputError` if `write_table` could not write `path`, or would delete sheets of a workbook."""
    _get_table_format(path)
    check_writable(path)
    if path.suffix.lower() == ".xlsx" and path.exists():
        check_single_sheet(path)


def check_report_output(path: Path) -> None:
    """Raise an `InputError` if a report or an archive cannot be written to `path`, or would replace posts."""
    check_writable(path)
    post_columns = ("text", "image", "label")
    try:
        headers = read_table(path, post_columns).columns if path.is_file() else []
    except InputError:
        return
    if count_expected_columns(headers, post_columns):
        raise InputError(f"Cannot write {path}: it is a table of posts, which would be lost. Name another file.")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a table atomically, without its index.

    Args:
        table: The table to write.
        path: A file whose suffix is in `TABLE_FORMATS`.

    Example:
        >>> write_table(pd.DataFrame({"text": ["More trams, please."]}), Path("posts.xlsx"))
    """
    table_format = _get_table_format(path)
    with write_atomically(path) as temporary_path:
        table_format.write(table, temporary_path)
