"""Decide which rows of a corpus are its gold sample, with which probabilities, and which count only for themselves."""

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd

from stancelab.commands.shares.predictions import CorpusPredictions
from stancelab.commands.shares.randomness import SAMPLING_SIGNIFICANCE, RandomnessTest
from stancelab.data import Posts
from stancelab.data.annotation.columns import SampleRound, count_votes, read_ratings, read_rounds
from stancelab.data.identity import get_group_ids, get_post_ids, identify_posts
from stancelab.data.machine_labels import encode_labels
from stancelab.evaluation.prediction_powered import Corpus
from stancelab.evaluation.prevalence import MIN_GOLD_ROW_COUNT
from stancelab.evaluation.sampling import is_sampled_by_group
from stancelab.utils.errors import InputError

logger = logging.getLogger(__name__)

MIN_EXPECTED_COPY_COUNT = 5
"""A post with this many expected copies in the gold sample is in practically every random sample."""
MAX_ABSTENTION_GAP = 0.5
"""If the share of abstentions is this much lower in the sample than in the corpus, only the sample was predicted."""


class GoldSample(NamedTuple):
    """The role of each row in the estimate.

    Attributes:
        rows: The rows, with `is_seen`, `is_gold`, `is_tied`, and the `probability`,
            `is_counted`, `post` and `cluster` that `Corpus` describes.
        labels: Each row's gold distribution over labels, or NaN if it is unknown.
        predictions: Each row's predicted distribution.
        rounds: The recorded samples. Without any, the labelled rows are taken to be a random sample.
    """

    rows: pd.DataFrame
    labels: pd.DataFrame
    predictions: pd.DataFrame
    rounds: list[SampleRound]

    def count_gold_rows(self, index: pd.Index) -> int:
        """Return the number of gold rows in `index`. In a recorded sample, the copies of a post share one label."""
        posts = self.rows.loc[index, "post"][self.rows.loc[index, "is_gold"]]
        return int(posts.nunique()) if self.rounds else len(posts)

    def create_corpus(self, cells: pd.Series) -> Corpus:
        """Return the arrays for the rows in the index of `cells`, which holds their cells' indices."""
        rows = self.rows.loc[cells.index]
        return Corpus(
            self.predictions.loc[cells.index].to_numpy(),
            self.labels.loc[cells.index].to_numpy(),
            rows["probability"].to_numpy(),
            rows["is_counted"].to_numpy(),
            rows["post"].to_numpy(),
            rows["cluster"].to_numpy(),
            cells.to_numpy(),
        )


def require_gold_rows(posts: Posts, is_seen: pd.Series) -> None:
    """Raise an `InputError` unless people have labelled some of the posts that the machine has not seen."""
    is_rated = (read_ratings(posts, posts.codebook) != "").any(axis=1)
    if not ((is_rated | (posts.rows["label"] != "")) & ~is_seen).any():
        qualifier = " that the model was not trained or tuned on" if is_seen.any() else ""
        raise InputError(
            f"{posts.name} has no labelled row{qualifier}. Label a random sample of it, 100 rows or more for each "
            "target, with `sample` and `merge-labels`."
        )
    posts.where(~is_rated).select_labelled().require_gold_labels()


def select_gold_sample(predictions: CorpusPredictions) -> GoldSample:
    """Assign each row its role. The machine's training posts are counted, because its errors there are rare."""
    posts, probabilities = predictions.posts, predictions.machine.probabilities
    rows = posts.rows.assign(**identify_posts(posts.rows))
    post_ids = get_post_ids(rows)
    rows["post"] = rows.groupby([post_ids, "context"]).ngroup()
    rows["copy_count"] = rows.groupby("post")["post"].transform("size")
    rows["is_seen"] = predictions.is_seen.groupby(post_ids).transform("any")
    require_gold_rows(posts, rows["is_seen"])

    names = list(probabilities.columns)
    labels = encode_labels(rows["label"], names).fillna(count_votes(read_ratings(posts, posts.codebook), names))
    rows["is_labelled"], rows["is_tied"] = labels.notna().all(axis=1), labels.max(axis=1) < 1
    for source in (labels, predictions.seen_labels.reindex(rows.index)):
        labels = labels.fillna(source.groupby(rows["post"]).transform("mean"))
    rows["is_known"], rounds = labels.notna().all(axis=1), read_rounds(posts)
    test_count = rows.loc[rows["is_labelled"], "target"].nunique() * max(1, len(rounds))
    randomness = RandomnessTest(probabilities, predictions.may_be_out_of_fold, SAMPLING_SIGNIFICANCE / test_count)
    rows = pd.concat(
        _weight_recorded_samples(target_rows, rounds, randomness)
        if rounds
        else _weight_labelled_rows(target_rows, randomness)
        for _, target_rows in rows.groupby("target")
    ).loc[rows.index]
    _check_abstentions(rows, predictions.machine.labels == "")
    _warn_about_unknown_rows(rows)
    return GoldSample(rows, labels, probabilities, rounds)


def _weight_recorded_samples(rows: pd.DataFrame, rounds: list[SampleRound], randomness: RandomnessTest) -> pd.DataFrame:
    """Assign the roles of one target's rows from the rounds' probabilities, each times its share of rated posts.

    A post that was labelled before the first round is in no round's population, and so is counted.
    """
    exclusion_probabilities, is_sampled, is_certain = pd.Series(1.0, rows.index), False, False
    for number, sample_round in enumerate(rounds, 1):
        probabilities, is_drawn = sample_round.probabilities[rows.index], sample_round.is_drawn[rows.index]
        drawn_posts = rows[is_drawn].drop_duplicates("post")
        is_rated = drawn_posts["is_known"] & ~drawn_posts["is_seen"]
        if not drawn_posts["is_known"].all():  # A later round may have drawn what this one left unrated.
            for later_round in rounds[number:]:
                is_rated &= ~later_round.is_drawn[drawn_posts.index]
        response_rate = is_rated.sum() / max(1, len(drawn_posts))
        if randomness.has_selective_gaps(drawn_posts[~drawn_posts["is_seen"]]):
            response_rate, is_sampled = 1 - drawn_posts["is_seen"].mean(), is_sampled | is_drawn
        exclusion_probabilities *= 1 - response_rate * probabilities
        is_sampled |= is_drawn & rows["is_known"]
        is_certain |= (probabilities == 1) & (rows["copy_count"] >= MIN_EXPECTED_COPY_COUNT)
    return rows.assign(
        probability=(1 - exclusion_probabilities).where(is_sampled, 0),
        is_counted=rows["is_seen"] | is_certain | (exclusion_probabilities == 1),
        is_gold=is_sampled & rows["is_known"] & ~rows["is_seen"],
        cluster=rows["post"],
    )


def _weight_labelled_rows(rows: pd.DataFrame, randomness: RandomnessTest) -> pd.DataFrame:
    """Assign the roles of one target's rows, whose labelled ones must be a random sample of rows or of groups.

    A labelled post with so many copies that any random sample has one is counted.
    """
    is_gold = rows["is_labelled"] & ~rows["is_seen"]
    sampled_fraction = rows.loc[is_gold, "post"].nunique() / max(1, (~rows["is_seen"]).sum())
    is_frequent = rows["is_known"] & (rows["copy_count"] * sampled_fraction >= MIN_EXPECTED_COPY_COUNT)
    is_counted = rows["is_seen"] | (is_frequent & (is_gold & ~is_frequent).any())
    rows = rows.assign(is_gold=is_gold, is_counted=is_counted, probability=0.0, cluster=np.arange(len(rows)))
    population = rows[~is_counted]
    if (is_sampled := population["is_gold"].to_numpy()).any():
        groups = pd.factorize(get_group_ids(population))[0]
        randomness.check_gold_rows(population, groups)
        rows.loc[population.index, "probability"] = is_sampled * is_sampled.mean()
        if is_sampled_by_group(groups, is_sampled):
            rows.loc[population.index, "cluster"] = groups
    return rows


def _check_abstentions(rows: pd.DataFrame, is_abstention: pd.Series) -> None:
    is_sampled = (rows["probability"] > 0) & ~rows["is_counted"]
    corpus_share = is_abstention[~rows["is_counted"]].mean()
    if is_sampled.sum() >= MIN_GOLD_ROW_COUNT and corpus_share - is_abstention[is_sampled].mean() > MAX_ABSTENTION_GAP:
        raise InputError(
            f"{corpus_share:.0%} of the rows have no prediction, but only {is_abstention[is_sampled].mean():.0%} of "
            "the sample. Predict every row in the same way."
        )


def _warn_about_unknown_rows(rows: pd.DataFrame) -> None:
    is_unknown = rows["is_counted"] & ~rows["is_known"] & rows.groupby("target")["is_known"].transform("any")
    if count := (is_unknown & rows["is_seen"]).sum():
        logger.warning(
            f"{count:,} row(s) are training posts whose labels are not recorded, so the intervals allow for any label. "
            "To narrow them, label one copy of each post, or run `train` again."
        )
    if count := (is_unknown & ~rows["is_seen"]).sum():
        logger.warning(
            f"No labelled sample represents {count:,} row(s), so the intervals allow for any label there. Finish the "
            "sheets or, if the rows were added or excluded when they were drawn, run `sample` on this table."
        )
    for target, is_known in rows.groupby("target")["is_known"].any().items():
        if not is_known:
            logger.warning(f"No labelled row is about {target!r}, so its shares cannot be corrected.")
