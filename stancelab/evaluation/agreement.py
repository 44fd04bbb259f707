"""Chance-corrected agreement on nominal labels, with jackknife confidence intervals.

Ratings are label indices, shaped [rows, raters], with -1 for a missing one.
"""

from typing import NamedTuple

import numpy as np

from stancelab.evaluation.intervals import compute_wilson_interval, estimate_variance


class Agreement(NamedTuple):
    """A coefficient on the `rows` that have two or more ratings. It is None if they have fewer than two labels."""

    rows: int
    value: float | None = None
    low: float | None = None
    high: float | None = None


def compute_krippendorff_alpha(ratings: np.ndarray, groups: np.ndarray) -> Agreement:
    """Compute Krippendorff's alpha. The interval treats the rows of each of `groups` as dependent."""
    from nltk.metrics.agreement import AnnotationTask

    ratings, groups = _select_paired_rows(ratings, groups)
    if len(np.unique(ratings[ratings >= 0])) < 2:
        return Agreement(len(ratings))
    rows, raters = np.nonzero(ratings >= 0)
    alpha = AnnotationTask(zip(raters.tolist(), rows.tolist(), ratings[rows, raters].tolist(), strict=True)).alpha()
    counts = np.stack([(ratings == label).sum(1) for label in range(ratings.max() + 1)], axis=1)
    matches = (counts * (counts - 1)).sum(1) / (counts.sum(1) - 1)
    return Agreement(len(ratings), alpha, *_compute_interval(alpha, matches, counts, counts, groups))


def compute_cohen_kappa(ratings: np.ndarray, groups: np.ndarray) -> Agreement:
    """Compute Cohen's kappa for two raters. The interval treats the rows of each of `groups` as dependent."""
    from sklearn.metrics import cohen_kappa_score

    ratings, groups = _select_paired_rows(ratings, groups)
    if len(np.unique(ratings)) < 2:
        return Agreement(len(ratings))
    first, second = ratings.T
    kappa, identity = float(cohen_kappa_score(first, second)), np.eye(ratings.max() + 1)
    interval = _compute_interval(kappa, first == second, identity[first], identity[second], groups)
    return Agreement(len(ratings), kappa, *interval)


def _select_paired_rows(ratings: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_paired = (ratings >= 0).sum(1) > 1
    return ratings[is_paired], np.unique(groups[is_paired], return_inverse=True)[1]


def _compute_interval(
    value: float, matches: np.ndarray, first_counts: np.ndarray, second_counts: np.ndarray, groups: np.ndarray
) -> tuple[float, float]:
    """Return the interval of a coefficient, from each row's matching ratings and each side's label counts.

    It is Wilson's interval for the observed agreement, with the jackknife variance of the coefficient, so it has a
    width even if the raters always agree.
    """
    if (group_count := groups.max() + 1) < 2:
        return -1.0, 1.0

    def sum_without_each_group(values: np.ndarray) -> np.ndarray:
        sums = np.stack([np.bincount(groups, column) for column in values.reshape(len(groups), -1).T], axis=1)
        return np.asarray(sums.sum(0) - sums)

    match_sums, first_sums, second_sums = map(sum_without_each_group, (matches, first_counts, second_counts))
    totals = first_sums.sum(1)
    expected = (first_sums * second_sums).sum(1) / totals**2
    replicates = (match_sums[:, 0] / totals - expected) / (1 - expected).clip(min=1e-12)
    variance, degrees_of_freedom = estimate_variance(replicates)
    chance = first_counts.sum(0) @ second_counts.sum(0) / first_counts.sum() ** 2
    observed = float(np.clip(chance + value * (1 - chance), 0, 1))
    has_variance = variance and 0 < observed < 1
    sample_size = observed * (1 - observed) / (variance * (1 - chance) ** 2) if has_variance else group_count
    low, high = (np.array(compute_wilson_interval(observed, sample_size, degrees_of_freedom)) - chance) / (1 - chance)
    return max(-1.0, float(low)), float(high)
