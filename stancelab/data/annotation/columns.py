"""The ordinary columns in which a table records its samples and its raters' labels."""

import re
from itertools import count
from typing import NamedTuple

import numpy as np
import pandas as pd

from stancelab.data.annotation.design import SampleDesign
from stancelab.data.codebook import Codebook
from stancelab.data.machine_labels import encode_labels, parse_labels, read_probabilities
from stancelab.data.posts import Posts
from stancelab.utils.errors import InputError

RATER_PREFIX, NOTE_PREFIX = "label_by_", "note_by_"
MAJORITY_COLUMN = f"{RATER_PREFIX}majority"
"""The labels that `merge-labels` wrote. A label that differs from it is a person's own, and is never replaced."""
PROBABILITY_COLUMN = "inclusion_probability"


class SampleRound(NamedTuple):
    """One sample, indexed like the rows of the posts.

    Attributes:
        description: Its method and its seed, in words.
        probabilities: Each row's inclusion probability, which is 0 outside the population that it was drawn from.
        is_drawn: Whether the row is in the sample.
    """

    description: str
    probabilities: pd.Series
    is_drawn: pd.Series


def create_design_columns(posts: Posts, design: SampleDesign, digests: pd.Series) -> dict[str, pd.Series]:
    """Return `sample_N` and `inclusion_probability_N`, with the number that `design` has in the table or a new one."""
    number = next(
        number
        for number in count(1)
        if (
            posts.get_column(f"sample_{number}").str.startswith(design.id).any()
            if posts.has_column(f"sample_{number}")
            else not posts.has_column(f"{PROBABILITY_COLUMN}_{number}")
        )
    )
    return {
        f"sample_{number}": digests.map(dict.fromkeys(design.drawn_posts, f"{design.id}: {design.description}")),
        f"{PROBABILITY_COLUMN}_{number}": digests.map(design.inclusion_probabilities).astype(float),
    }


def read_rounds(posts: Posts) -> list[SampleRound]:
    """Return the samples that a column `inclusion_probability` describes and that `merge-labels` recorded, in order."""
    rounds = []
    for name in sorted(posts.headers, key=lambda name: (len(name), name)):
        if name == PROBABILITY_COLUMN:
            rounds.append(_read_external_round(posts))
        elif match := re.fullmatch(rf"{PROBABILITY_COLUMN}_(\d+)", name):
            cells = posts.get_column(f"sample_{match[1]}")
            probabilities, is_drawn = read_probabilities(posts, name).fillna(0), cells != ""
            if (is_missing := is_drawn & (probabilities == 0)).any():
                raise InputError(
                    f"Row {posts.rows.loc[is_missing, 'row'].iloc[0]} is in sample_{match[1]}, but its {name} is blank "
                    "or 0. Run `merge-labels` again to restore it."
                )
            if is_drawn.any():
                rounds.append(SampleRound(cells[is_drawn].iloc[0].partition(": ")[2], probabilities, is_drawn))
        elif (match := re.fullmatch(r"sample_(\d+)", name)) and posts.get_column(name).str.match(r"s\w{8}: ").any():
            posts.get_column(f"{PROBABILITY_COLUMN}_{match[1]}")  # Raises if the column was deleted.
    return rounds


def _read_external_round(posts: Posts) -> SampleRound:
    """Return the labelled rows that have a probability. Unlabelled rows need none to be in its population."""
    probabilities, is_labelled = read_probabilities(posts, PROBABILITY_COLUMN), posts.rows["label"] != ""
    probabilities = probabilities.mask(probabilities.isna() & ~is_labelled, probabilities.mean()).fillna(0)
    return SampleRound("with known inclusion probabilities", probabilities, is_labelled & (probabilities > 0))


def find_drawn_rows(posts: Posts) -> pd.Series:
    """Return which rows are in any sample."""
    masks = {index: sample_round.is_drawn for index, sample_round in enumerate(read_rounds(posts))}
    return pd.DataFrame(masks, posts.rows.index).any(axis=1)


def list_rater_columns(posts: Posts) -> list[str]:
    """Return the names of the columns that hold one rater's labels each."""
    return sorted(name for name in posts.headers if name.startswith(RATER_PREFIX) and name != MAJORITY_COLUMN)


def normalize_rater_name(name: str) -> str:
    """Return `name` as it appears in the header of a rater's column, after the prefix."""
    return re.sub(r"\W+", "_", name.casefold()).strip("_")


def read_ratings(posts: Posts, codebook: Codebook) -> pd.DataFrame:
    """Return each rater's labels under the name of the rater's column. A missing rating is ""."""
    columns = {name: parse_labels(posts.get_column(name), codebook) for name in list_rater_columns(posts)}
    return pd.DataFrame(columns, posts.rows.index, dtype=object)


def count_votes(ratings: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """Return each row's distribution over the `labels` that have the most votes, or NaN if it has no rating."""
    counts = pd.DataFrame(np.zeros((len(ratings), len(labels))), ratings.index, labels)
    for _, cells in ratings.items():
        counts += encode_labels(cells, labels).fillna(0)
    is_winner = counts.eq(counts.max(axis=1), axis=0) & (counts > 0)
    return is_winner.div(is_winner.sum(axis=1), axis=0)


def find_majority_labels(votes: pd.DataFrame) -> pd.Series:
    """Return each row's label from the result of `count_votes`, or "" if it has a tie or no rating."""
    return votes.fillna(0).idxmax(axis=1).astype(object).where(votes.max(axis=1) == 1, "")
