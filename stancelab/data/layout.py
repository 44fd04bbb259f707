"""Detect a table whose posts are not where its header suggests, and describe the fix."""

import re

import pandas as pd

from stancelab.data.cells import convert_to_text, format_cell, parse_collection
from stancelab.utils.errors import InputError, format_list, format_option

INSPECTED_ROW_COUNT = 50
MIN_POST_WORD_COUNT = 4
MIN_WORD_OVERLAP = 0.5
_WORD = re.compile(r"\w+")


def _resembles_cell(header: str, cells: pd.Series) -> bool:
    """Return whether `header` is a number, a sentence, or a value of its own column."""
    return header.isdecimal() or len(header.split()) >= MIN_POST_WORD_COUNT or header in set(map(format_cell, cells))


def describe_missing_posts(table: pd.DataFrame) -> str:
    """Return the likely reason that `table` has neither a text nor an image column, or an empty string."""
    first_rows = table.head(INSPECTED_ROW_COUNT)
    for header, cells in first_rows.items():
        if all(
            isinstance(cell, list) and any("text" in item for item in cell if isinstance(item, dict)) for cell in cells
        ):
            return (
                f"Each row holds a list of posts in {header!r}. Flatten the file to one post per line, "
                "as `twarc2 flatten` does."
            )
    if any(_resembles_cell(str(header), cells) for header, cells in first_rows.items()):
        return (
            f"It seems to have no header: its first row ({format_list([header[:40] for header in table.columns])}) "
            "resembles a post. Add a first row that names each column, such as id, target, text and label."
        )
    return ""


def _find_similar_column(table: pd.DataFrame, header: str) -> str | None:
    """Return the column of plain text that shares the most words with the column `header`, if any shares enough."""
    texts = {str(name): convert_to_text(cells) for name, cells in table.items()}
    words = {name: set(_WORD.findall(" ".join(cells).casefold())) for name, cells in texts.items()}
    overlaps = {
        name: len(words[name] & words[header]) / len(words[name] | words[header])
        for name, cells in texts.items()
        if words[name] and not _has_only_collections(cells)
    }
    best_header = max(overlaps, key=overlaps.__getitem__, default=None)
    return best_header if best_header and overlaps[best_header] >= MIN_WORD_OVERLAP else None


def _has_only_collections(cells: pd.Series) -> bool:
    collections = [parse_collection(cell) for cell in cells if cell]
    return any(collections) and None not in collections


def check_text_column(table_name: str, table: pd.DataFrame, header: str | None, *, is_selected: bool) -> None:
    """Raise an `InputError` if the text column `header` holds objects or, unless the user selected it, lists."""
    first_rows = table.head(INSPECTED_ROW_COUNT)
    if header is None or not _has_only_collections(cells := convert_to_text(first_rows[header])):
        return
    if is_selected and not cells.str.match(r"[\[\s]*\{").any():
        return
    if similar_header := _find_similar_column(first_rows, header):
        hint = f"The posts seem to be in {similar_header!r}: pass {format_option('--column', f'text={similar_header}')}"
    else:
        hint = "Flatten the file to one post per row, or select a column of plain text with --column text=NAME."
    raise InputError(f"The column {header!r} of {table_name} holds lists or objects instead of text. {hint}")
