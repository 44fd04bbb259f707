"""Map a raw table's headers and cells to the standard columns."""

import logging
import re
from collections import Counter
from collections.abc import Mapping

import pandas as pd

from stancelab.data.cells import convert_to_text, normalize_header, normalize_ids, unwrap_lists
from stancelab.data.codebook import normalize_label
from stancelab.data.identity import merge_target_spellings, normalize_target
from stancelab.data.layout import describe_missing_posts
from stancelab.utils.errors import InputError, format_list, format_unknown_name, get_by_name
from stancelab.utils.files import compute_digest

logger = logging.getLogger(__name__)

STANDARD_COLUMNS = ("id", "text", "image", "target", "label", "split", "group", "context")
MAX_TEXT_LENGTH = 1_000_000
_SCIENTIFIC_NOTATION = re.compile(r"\d[.,]\d+[eE]\+\d\d")


def resolve_headers(table_name: str, table: pd.DataFrame, overrides: Mapping[str, str]) -> dict[str, str]:
    """Return the header of each column name. `overrides` maps standard names to the headers that the user chose.

    An empty override, or `none`, means that the table lacks that column, even if it has a header of that name.
    """
    names = [normalize_header(header) for header in table.columns]
    headers = dict(zip(names, table.columns, strict=True))
    for name in STANDARD_COLUMNS:
        if names.count(name) > 1 and name not in overrides:
            raise InputError(f"{table_name} has more than one {name!r} column. Select one with --column {name}=NAME.")
    overrides = {
        name: "" if header == "none" and header not in headers else header for name, header in overrides.items()
    }
    overridden = {
        name: header if header in table else get_by_name("column", normalize_header(header), headers)
        for name, header in overrides.items()
        if header
    }
    return {
        name: header for name, header in headers.items() if header not in overridden.values() and name not in overrides
    } | overridden


def check_post_columns(table_name: str, table: pd.DataFrame, headers: Mapping[str, str]) -> None:
    """Raise an `InputError` if `headers` has neither a text nor an image column."""
    if "text" not in headers and "image" not in headers:
        other_names = [name for name in headers if name not in STANDARD_COLUMNS]
        cause = describe_missing_posts(table) or format_unknown_name("column", "text", other_names)
        raise InputError(
            f"{table_name} needs a `text` or an `image` column. {cause} "
            "To use another column, pass --column text=NAME, or --text-columns NAME,NAME to join several."
        )


def extract_rows(table: pd.DataFrame, headers: Mapping[str, str]) -> pd.DataFrame:
    """Return the standard columns as text, indexed from 0, with the index of `table` in the column `row`."""
    row_numbers, table = table.index.tolist(), table.reset_index(drop=True)
    empty_column = pd.Series("", table.index, dtype=object)
    rows = pd.DataFrame(
        {name: convert_to_text(table[headers[name]]) if name in headers else empty_column for name in STANDARD_COLUMNS}
    )
    rows["row"], rows["id"] = row_numbers, normalize_ids(rows["id"])
    for name in ("label", "target", "image"):
        rows[name] = unwrap_lists(rows, name)
    rows["image"] = rows["image"].mask(rows["image"] == "NA", "")  # R's missing value, whatever the file's quoting.
    for name in ("text", "context"):
        _check_text_lengths(rows, name)
    for name in ("id", "group"):
        _check_unrounded(rows, name)
    return rows


def _check_text_lengths(rows: pd.DataFrame, column: str) -> None:
    if row_numbers := rows.loc[rows[column].map(len) > MAX_TEXT_LENGTH, "row"].tolist():
        raise InputError(
            f"The {column} of row {format_list(row_numbers)} is over the limit of {MAX_TEXT_LENGTH:,} characters."
        )


def _check_unrounded(rows: pd.DataFrame, column: str) -> None:
    """Reject identifiers in scientific notation, or long ones that all have only zeros after their 15th digit."""
    cells = rows[column].tolist()
    rounded_rows = rows[[bool(_SCIENTIFIC_NOTATION.fullmatch(cell)) for cell in cells]]
    long_numbers = [cell for cell in cells if len(cell) > 17 and cell.isdecimal()]
    if len(set(long_numbers)) > 2 and not any(cell[15:].strip("0") for cell in long_numbers):
        rounded_rows = rows[rows[column].isin(long_numbers)]
    if len(rounded_rows):
        raise InputError(
            f"The {column} of row {format_list(rounded_rows['row'].tolist())} was rounded by a spreadsheet or stored "
            f"as a float ({rounded_rows[column].iloc[0]}). Export it again as text, or remove the column."
        )


def standardize_values(rows: pd.DataFrame, column: str, spellings: Mapping[str, str]) -> pd.Series:
    """Return `column` with each cell replaced by its value in `spellings`, or raise an `InputError` for one without."""
    values = {cell: spellings.get(normalize_label(cell)) if cell else "" for cell in rows[column].unique()}
    for cell, value in values.items():
        if value is None:
            row_numbers = rows.loc[rows[column] == cell, "row"].tolist()
            raise InputError(f"Row {format_list(row_numbers)}: {format_unknown_name(column, cell, spellings)}")
    return rows[column].map(values).astype(object)


def standardize_targets(cells: pd.Series, default_targets: list[str]) -> pd.Series:
    """Fill empty `cells` with the first default, and merge targets that differ only in case or separators."""
    default_keys = set(map(normalize_target, default_targets))
    other_targets = sorted(cell for cell in set(cells) - {""} if normalize_target(cell) not in default_keys)
    if default_targets and other_targets:
        logger.warning(
            "--target fills only empty cells; "
            f"rows that name their own target ({format_list(other_targets, 3)}) keep it. "
            "If that column holds no stance targets, pass --column target=none."
        )
    return merge_target_spellings(cells.where(cells != "", default_targets[0] if default_targets else ""))


def compute_row_keys(rows: pd.DataFrame) -> list[str]:
    """Return a unique key for each row: a digest of its ID and target and, unless those are unique, its content.

    Exact duplicates get a numeric suffix, in an order that is independent of the table's.
    """
    identifiers = list(zip(rows["id"].tolist(), rows["target"].tolist(), strict=True))
    identifier_counts = Counter(identifiers)
    contents = zip(*(rows[name].tolist() for name in ("text", "image_digest", "context", "group")), strict=True)
    keys = [
        compute_digest(identifier if identifier[0] and identifier_counts[identifier] == 1 else [identifier, content])[
            :20
        ]
        for identifier, content in zip(identifiers, contents, strict=True)
    ]
    is_duplicate, key_counts = pd.Index(keys, dtype=object).duplicated(keep=False), Counter[str]()
    for index in rows[is_duplicate].sort_values(["split", "label"], kind="stable").index:
        key = keys[index]
        keys[index] = f"{key}-{key_counts[key]}" if key_counts[key] else key
        key_counts[key] += 1
    return keys
