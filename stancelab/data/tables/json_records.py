"""Read and write JSON and JSON Lines files."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from stancelab.data.cells import normalize_header
from stancelab.data.tables.annotation_tools import convert_tool_export, is_label_studio_task
from stancelab.data.tables.encoding import decode_file
from stancelab.data.tables.rows import IS_PARTIAL, count_expected_columns, list_rows
from stancelab.utils.errors import InputError, format_list

MAX_NESTING_DEPTH = 100


def _check_depth(value: Any) -> None:
    """Raise a `RecursionError` if `value` is nested too deeply for the recursive code that formats and writes cells."""
    containers = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING_DEPTH):
        children = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in containers)
        containers = [child for child in children if type(child) in (list, dict)]
    if containers:
        raise RecursionError


def _parse_document(text: str) -> Any:
    """Return `text` as one JSON value, or None if it may be JSON Lines."""
    if text.lstrip().startswith("["):
        return json.loads(text)
    with suppress(ValueError):
        return json.loads(text)
    return None


def _parse_lines(text: str) -> dict[int, Any]:
    records = {}
    for line_number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        try:
            if line.strip():
                records[line_number] = json.loads(line)
        except ValueError as error:
            raise InputError(
                f"line {line_number} is not a JSON object ({error}). Write one object per line, or a list of objects."
            ) from None
    return records


def _find_record_lists(document: dict[str, Any], prefix: str = "") -> dict[str, list[Any]]:
    """Return each list of objects in `document` or in its nested objects, by its dotted key."""
    record_lists: dict[str, list[Any]] = {}
    for key, value in document.items():
        if isinstance(value, dict):
            record_lists |= _find_record_lists(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            record_lists[prefix + key] = value
    return record_lists


def _unwrap_records(document: dict[str, Any], expected_columns: Collection[str]) -> list[Any] | None:
    """Return the list of posts that `document` wraps, or None if it is a post itself or an object of columns."""
    own_columns = set(map(normalize_header, document)).intersection(expected_columns)
    record_lists = _find_record_lists(document)
    if "text" in own_columns or not record_lists:
        return None
    other_columns = set(expected_columns) - own_columns - {"id"}
    keys = [
        key for key, records in record_lists.items() if count_expected_columns(set().union(*records), other_columns)
    ]
    if not keys and own_columns:
        return None
    keys = keys or list(record_lists)
    keys = [key for key in keys if count_expected_columns(record_lists[key][0], ["text"])] or keys
    if len(keys) > 1:
        raise InputError(f"it has several lists of objects ({format_list(keys)}). Write one list with every post.")
    return record_lists[keys[0]]


def _read_columns(document: dict[str, Any], expected_columns: Collection[str]) -> pd.DataFrame:
    if not count_expected_columns(document, expected_columns):
        raise InputError(
            f"it is one object with the keys {format_list(list(document))}. Write a list with one object per post."
        )
    table = pd.DataFrame(document, dtype=object)
    return table.set_axis(range(1, len(table) + 1))


def _build_table(records: dict[int, Any], *, is_partial: bool = False) -> pd.DataFrame:
    """Return the table of `records`, whose keys are row numbers."""
    if row_numbers := [number for number, record in records.items() if not isinstance(record, dict)]:
        raise InputError(f"row {format_list(row_numbers)} is not a JSON object.")
    rows = list(records.values())
    converted_rows = convert_tool_export(rows)
    table = pd.DataFrame(converted_rows or rows, index=list(records), dtype=object)
    table.attrs[IS_PARTIAL] = is_partial or converted_rows is not None
    return table


def read_json_records(path: Path, expected_columns: Collection[str], encoding: str | None) -> pd.DataFrame:
    """Read one object per line, a list of objects, an object that wraps such a list, or an object of columns."""
    text = decode_file(path, encoding)
    try:
        document = _parse_document(text)
        records_by_line = {} if isinstance(document, list | dict) else _parse_lines(text)
        _check_depth(document or records_by_line)
    except RecursionError:
        raise InputError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep, which is the limit.") from None
    if isinstance(document, list):
        return _build_table(dict(enumerate(document, 1)))
    if not isinstance(document, dict):
        return _build_table(records_by_line)
    if not is_label_studio_task(document):
        if records := _unwrap_records(document, expected_columns):
            return _build_table(dict(enumerate(records, 1)), is_partial=True)
        if document and all(isinstance(value, dict | list) for value in document.values()):
            return _read_columns(document, expected_columns)
    return _build_table({1: document})


def write_json_records(table: pd.DataFrame, path: Path) -> None:
    """Write one object per line, inside a list if the suffix is `.json`."""
    encoder = json.JSONEncoder(ensure_ascii=False, default=str)
    lines = [encoder.encode(dict(zip(table.columns, row, strict=True))) for row in list_rows(table)]
    text = "[\n" + ",\n".join(lines) + "\n]" if path.suffix.lower() == ".json" else "\n".join(lines)
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
