"""Detect a column that holds the gold label under another name or spelling."""

import re

import pandas as pd

from stancelab.data.codebook import normalize_label
from stancelab.data.posts import Posts

MIN_AGREEMENT = 0.98
"""The share of rows whose label a copy gives. It is below 1 because labels may be corrected after they were copied."""
MAX_SPELLINGS_PER_LABEL = 3
MIN_ROWS_PER_SPELLING = 4
MAX_CHANCE_ROW_COUNT = 50
"""The number of rows up to which a recorded LLM may plausibly be right on all of them."""


def is_label_copy(posts: Posts, column: str) -> bool:
    """Return whether the cells of `column` spell out the gold labels, or are a recoding of them.

    Test rows are ignored, so that their labels select nothing. So are the cells that an LLM verifiably wrote.
    """
    labelled = posts.select_labelled()
    posts = labelled.where(labelled.rows["split"] != "test")
    cells, is_generated = posts.get_column(column), posts.get_stamps(column) != ""
    is_compared = (cells != "") & ~is_generated
    if is_compared.sum() <= is_generated.sum():  # These are a person's corrections.
        return False
    cells, labels = cells[is_compared], posts.rows.loc[is_compared, "label"]
    if labels.nunique() < 2 or (column in posts.provenance and len(cells) <= MAX_CHANCE_ROW_COUNT):
        return False
    spellings = cells.map({cell: _normalize_spelling(cell) for cell in set(cells)})
    labels_by_spelling = {_normalize_spelling(spelling): name for spelling, name in posts.codebook.spellings.items()}
    return bool((spellings.map(labels_by_spelling) == labels).mean() >= MIN_AGREEMENT) or _is_recoding(
        spellings, labels
    )


def _normalize_spelling(cell: str) -> str:
    """Remove case, a leading cue such as `Stance:`, and enclosing punctuation."""
    return normalize_label(re.sub(r"^\W*\w+\W*:", "", cell).strip(" \"'*.[]()")) or cell


def _is_recoding(spellings: pd.Series, labels: pd.Series) -> bool:
    """Return whether a few repeated values determine the label. Distinct texts would do so trivially."""
    spelling_count, label_count = spellings.nunique(), labels.nunique()
    is_one_to_one = spelling_count == label_count and len(spellings) >= 2 * label_count
    max_count = min(MAX_SPELLINGS_PER_LABEL * label_count, len(spellings) // MIN_ROWS_PER_SPELLING)
    if not is_one_to_one and spelling_count > max_count:
        return False
    counts = pd.crosstab(spellings, labels)
    predicts_every_label = counts.idxmax(axis=1).nunique() == label_count
    return bool(predicts_every_label and counts.max(axis=1).sum() >= MIN_AGREEMENT * len(spellings))
