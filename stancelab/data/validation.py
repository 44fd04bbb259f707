"""Detect likely mistakes in a table that loads without an error. `load` logs these warnings."""

import re
from difflib import get_close_matches

import pandas as pd

from stancelab.data.cells import normalize_header
from stancelab.data.embedded_images import is_embedded_image
from stancelab.data.images import IMAGE_SUFFIXES, is_url
from stancelab.data.posts import Posts
from stancelab.utils.errors import format_list, format_option

MAX_MISSPELLING_FREQUENCY = 0.1
"""The frequency of a misspelled label, relative to that of the intended one."""
MIN_MISSPELLING_SIMILARITY = 0.8
NULL_MARKERS = ("na", "nan", "null", "#n/a", "<na>")


def list_table_warnings(posts: Posts) -> list[str]:
    """Return the warnings about unused image columns, merged rows and spurious labels."""
    return [
        *_list_unused_image_warnings(posts),
        *_list_merged_row_warnings(posts),
        *_list_spurious_label_warnings(posts),
    ]


def _list_unused_image_warnings(posts: Posts) -> list[str]:
    if posts.has_column("image"):
        return []
    return [
        f"no image is used, but the column {header!r} has images; {_suggest_image_option(str(header), cells)}"
        for header, cells in posts.table.items()
        if header != posts.headers.get("text")
        and normalize_header(header) != "image"  # Otherwise, the user chose to ignore it.
        and any(
            cell.lower().endswith(IMAGE_SUFFIXES) if isinstance(cell, str) else is_embedded_image(cell)
            for cell in cells.head(1000)
        )
    ]


def _suggest_image_option(header: str, cells: pd.Series) -> str:
    if any(isinstance(cell, str) and is_url(cell) for cell in cells.head(1000)):
        return f"download them, and pass {format_option('--image-pattern', f'DIRECTORY/{{{header}}}')}"
    return f"pass {format_option('--column', f'image={header}')} to use them"


def _list_merged_row_warnings(posts: Posts) -> list[str]:
    """Detect a quote that opens in one post and closes in a later one, which merges the rows between into one cell."""
    labels = "|".join(map(re.escape, posts.codebook.spellings))
    row_ending = re.compile(rf"[,;\t][^\n]*(?<=[,;\t])(?:{labels})(?:[,;\t][^\n ]*)?\r?\n", re.I)
    row_numbers = [
        row_number
        for row_number, text in zip(posts.rows["row"], posts.rows["text"].tolist(), strict=True)
        if labels and "\n" in text and row_ending.search(text[:2000])
    ]
    if not row_numbers:
        return []
    return [f"the text of row {format_list(row_numbers)} seems to contain other rows; check for an unbalanced quote"]


def _list_spurious_label_warnings(posts: Posts) -> list[str]:
    """Detect null markers and misspellings, each of which becomes a class if there is no codebook."""
    if not posts.codebook.inferred:
        return []
    rows = posts.select_labelled().rows
    label_counts = rows["label"].value_counts()
    warnings = [
        f"the label {label!r} is a separate class; if it means unlabelled, leave those cells blank"
        for label in label_counts.index
        if label.casefold() in NULL_MARKERS
    ]
    if not posts.codebook.is_self_describing:
        return warnings
    for label, count in label_counts.items():
        frequent_labels = label_counts.index[label_counts >= count / MAX_MISSPELLING_FREQUENCY]
        for intended_label in get_close_matches(label, frequent_labels, n=1, cutoff=MIN_MISSPELLING_SIMILARITY):
            row_numbers = rows.loc[rows["label"] == label, "row"].tolist()
            warnings.append(
                f"the label {label!r} (row {format_list(row_numbers)}) is a separate class; "
                f"if it means {intended_label!r}, correct it or list it as a spelling in a codebook"
            )
    return warnings
