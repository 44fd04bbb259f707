"""Read the columns that the fields of a prompt template name, and refuse those that reveal a person's label."""

import re
from dataclasses import replace

import pandas as pd

from stancelab.data.cells import convert_to_text, normalize_header
from stancelab.data.codebook import normalize_label
from stancelab.data.label_copies import is_label_copy
from stancelab.data.posts import Posts
from stancelab.data.stamps import is_stamp_header
from stancelab.utils.errors import InputError, format_unknown_name

RATER_PREFIXES = ("label_by_", "note_by_")
"""Start the names of the columns that `merge-labels` writes for each rater."""
MIN_LABEL_SHARE = 0.8
"""The share of a column's typed cells that must spell a label for it to be a rater's column."""
MIN_RATER_KAPPA = 0.3
"""Numbers and Booleans have other uses, so a column of them must also agree this much with the gold labels."""
_NUMBER_OR_BOOLEAN = re.compile(r"[-+\d.,]+|yes|no|true|false")


def get_field_name(header: str) -> str:
    """Return the field that names the column `header`, such as `post_date` for `Post date`."""
    return re.sub(r"\W+", "_", normalize_header(header)).strip("_")


def find_field_header(posts: Posts, field: str) -> str | None:
    """Return the header of the column that `field` names, by its role or its own header, or None if there is none."""
    headers = {get_field_name(header): header for header in posts.table} | posts.headers
    return headers.get(field.casefold()) or headers.get(get_field_name(field))


def read_field(posts: Posts, field: str) -> pd.Series:
    """Return the selected rows of the column that `field` names, as text.

    Raises:
        InputError: If there is no such column, or if it holds the gold labels, the splits, image paths or stamps.
    """
    hidden_headers = {posts.headers.get(name) for name in ("label", "split", "image")}
    hidden_headers |= {header for header in posts.table if is_stamp_header(header)}
    if not (header := find_field_header(posts, field)):
        fields = [get_field_name(header) for header in posts.table if header not in hidden_headers]
        raise InputError(f"{posts.name} has no column for {{{field}}}. {format_unknown_name('column', field, fields)}")
    if header in hidden_headers:
        raise InputError(f"{{{field}}} is the column {header!r}. No prompt includes a label, split, path or stamp.")
    return convert_to_text(posts.table.loc[posts.rows.index, header])


def check_field(posts: Posts, field: str) -> None:
    """Raise an `InputError` if a prompt may not include the column `field`. All rows count, selected or not."""
    posts = _select_all_rows(posts)
    cells, header = read_field(posts, field), find_field_header(posts, field) or ""
    posts = replace(posts, headers=posts.headers | {field.casefold(): header})
    is_generated = posts.get_stamps(field) != ""
    is_typed = (cells != "") & ~is_generated
    if is_label_copy(posts, field.casefold()):
        raise InputError(f"The column {header!r} is a copy of the gold label, which no prompt may include.")
    is_rating = is_typed.sum() > is_generated.sum() and _are_ratings(cells[is_typed], posts)
    if is_rating or get_field_name(header).startswith(RATER_PREFIXES):
        raise InputError(f"The column {header!r} holds a rater's labels or notes, which no prompt may include.")


def _select_all_rows(posts: Posts) -> Posts:
    """Return every row of the table with only its label, and as a train row, since `is_label_copy` ignores test."""
    cells = pd.Series("", posts.table.index, dtype=object)
    if posts.has_column("label"):
        cells = convert_to_text(posts.table[posts.headers["label"]])
    return replace(posts, rows=pd.DataFrame({"label": _parse_labels(cells, posts), "split": "train"}))


def _parse_labels(cells: pd.Series, posts: Posts) -> pd.Series:
    """Return the label that each of `cells` spells, or else the cell."""
    return cells.map({cell: posts.codebook.spellings.get(normalize_label(cell), cell) for cell in cells.unique()})


def _are_ratings(cells: pd.Series, posts: Posts) -> bool:
    ratings = _parse_labels(cells, posts)
    is_rating = ratings.isin(posts.codebook.names)
    if is_rating.mean() < MIN_LABEL_SHARE:
        return False
    if not all(_NUMBER_OR_BOOLEAN.fullmatch(normalize_label(cell)) for cell in cells[is_rating].unique()):
        return True
    labels = posts.select_labelled().rows["label"]
    ratings, labels = ratings.align(labels, join="inner")
    chance = (ratings.value_counts(normalize=True) * labels.value_counts(normalize=True)).sum()
    return bool((ratings == labels).mean() - chance > MIN_RATER_KAPPA * (1 - chance))
