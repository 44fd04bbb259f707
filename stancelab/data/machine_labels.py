"""Read a column of labels that a model or an LLM wrote, with its probabilities if the table has them."""

import logging
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from stancelab.data.codebook import MAX_LABEL_COUNT, Codebook, Label, find_most_common_spellings, normalize_label
from stancelab.data.posts import Posts
from stancelab.data.verdicts import VerdictParser
from stancelab.utils.errors import InputError, format_list

logger = logging.getLogger(__name__)

DEFAULT_PREDICTION_COLUMN = "prediction"
MAX_LABEL_WORD_COUNT = 4
"""A column with a longer cell holds replies, whose text names no further label."""


class MachineLabels(NamedTuple):
    """A machine's labels, indexed like the rows of the posts.

    Attributes:
        labels: The name of the label, or "" for an abstention.
        probabilities: A column for each label. Without probabilities a row is one-hot, or uniform for an abstention.
        has_probabilities: Whether any row has probabilities of its own.
    """

    labels: pd.Series
    probabilities: pd.DataFrame
    has_probabilities: bool = True


def extend_codebook(posts: Posts, columns: Iterable[str]) -> Codebook:
    """Return the codebook of `posts` and, if it was inferred from their labels, add those that `columns` name."""
    cells = (posts.get_column(column).rename(column) for column in columns if posts.codebook.inferred)
    return reduce(_add_labels, cells, posts.codebook)


def _add_labels(codebook: Codebook, cells: pd.Series) -> Codebook:
    if any(len(cell.split()) > MAX_LABEL_WORD_COUNT for cell in cells.unique()):
        return codebook
    spellings = find_most_common_spellings(cells)
    if len(spellings.keys() | codebook.spellings.keys()) > MAX_LABEL_COUNT:
        raise InputError(f"The column {cells.name!r} has {len(spellings):,} different values, so it holds no labels.")
    parser = VerdictParser(codebook) if codebook.labels else None
    new_labels = {
        spellings[normalized]: Label()
        for normalized in sorted(spellings.keys() - codebook.spellings.keys())
        if not (parser and parser.parse(spellings[normalized]))
    }
    return Codebook(labels=codebook.labels | new_labels, domain=codebook.domain, inferred=True)


def parse_labels(cells: pd.Series, codebook: Codebook) -> pd.Series:
    """Return the label that each of `cells` spells or, as an LLM's reply, states. Any other cell gives ""."""
    parser = VerdictParser(codebook)
    labels = {
        cell: cell and (codebook.spellings.get(normalize_label(cell)) or parser.parse(cell) or "")
        for cell in cells.unique()
    }
    return cells.map(labels).astype(object)


def encode_labels(labels: pd.Series, names: list[str]) -> pd.DataFrame:
    """Return `labels` in one-hot encoding, with NaN in the rows that have none of the `names`."""
    encodings = np.vstack([np.eye(len(names)), np.full(len(names), np.nan)])
    return pd.DataFrame(encodings[pd.Index(names).get_indexer(labels)], labels.index, names)


def read_label_column(posts: Posts, column: str, codebook: Codebook) -> pd.Series:
    """Return `parse_labels` of `column`, with a warning about the cells that are filled but state no label."""
    cells = posts.get_column(column)
    labels = parse_labels(cells, codebook) if codebook.labels else cells.map(lambda _: "")
    known_labels = format_list(codebook.names) or "none is known"
    hint = "If it has other labels or spellings, list them in --codebook FILE."
    if not cells.any():
        raise InputError(f"The column {column!r} of {posts.name} is empty.")
    if not labels.any():
        raise InputError(f"No cell of the column {column!r} states a label ({known_labels}). {hint}")
    if row_numbers := posts.rows.loc[(labels == "") & (cells != ""), "row"].tolist():
        logger.warning(
            f"{len(row_numbers):,} cell(s) of {column!r} state no label ({known_labels}), and count as blank: "
            f"row {format_list(row_numbers)}. {hint}"
        )
    return labels


def read_machine_labels(posts: Posts, column: str) -> MachineLabels:
    """Read the labels in `column`. Those of the column `prediction` get the probabilities in the `p_LABEL` columns.

    Example:
        >>> read_machine_labels(load("labelled.csv"), "prediction").probabilities.mean()
    """
    codebook = extend_codebook(posts, [column])
    labels = read_label_column(posts, column, codebook)
    one_hot = encode_labels(labels, codebook.names).fillna(1 / len(codebook.labels))
    probability_columns = [f"p_{name}" for name in codebook.names]
    if column.casefold() != DEFAULT_PREDICTION_COLUMN or not all(map(posts.has_column, probability_columns)):
        return MachineLabels(labels, one_hot, has_probabilities=False)
    values = pd.DataFrame({name: read_probabilities(posts, f"p_{name}") for name in codebook.names})
    probabilities = values.div(values.sum(axis=1, skipna=False), axis=0)
    return MachineLabels(labels, probabilities.fillna(one_hot), bool(probabilities.notna().any(axis=None)))


def read_probabilities(posts: Posts, column: str) -> pd.Series:
    """Return the numbers from 0 to 1 in `column`, which may have a decimal comma. An empty cell gives NaN."""
    cells = posts.get_column(column)
    values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
    if (is_invalid := (cells != "") & ~values.between(0, 1)).any():
        raise InputError(
            f"Row {format_list(posts.rows.loc[is_invalid, 'row'].tolist())}: {column} must be a number from 0 to 1, "
            f"not {cells[is_invalid].iloc[0][:50]!r}."
        )
    return values
