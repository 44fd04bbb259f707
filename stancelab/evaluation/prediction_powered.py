"""Label shares from many predictions and a probability sample of gold labels, by prediction-powered inference.

The estimate is the weighted share in the sample, plus a correction for how the sample's mean prediction differs from
that of all rows. Power tuning scales that correction by the coefficients that minimize the variance. They form a
matrix, so that every predicted label can inform every share. The population is the finite corpus.
"""

from typing import NamedTuple

import numpy as np

from stancelab.evaluation.share_intervals import SamplingError, ShareEstimate

PRIOR_UNIT_COUNT = 20
"""The weight, in sampled units, with which the coefficient matrix is shrunk toward a single coefficient."""
MIN_PREDICTION_VARIANCE = 1e-12
MAX_LEVERAGE = 0.99


class Corpus(NamedTuple):
    """The rows about one target. Every array has an entry for each row, and indices count from 0.

    Attributes:
        predictions: The predicted distribution over labels.
        labels: The gold distribution over labels, or NaN if it is unknown.
        inclusion_probabilities: The probability with which a row entered the sample, or 0 if it is not in it. A sampled
            row without a label is missing for a reason that may depend on its label.
        is_counted: Whether the row is outside the population that was sampled, and counts only for itself.
        posts: An index that copies of a post share.
        clusters: An index that rows share if they were sampled together.
        cells: The index of the set of rows whose shares are estimated.
    """

    predictions: np.ndarray
    labels: np.ndarray
    inclusion_probabilities: np.ndarray
    is_counted: np.ndarray
    posts: np.ndarray
    clusters: np.ndarray
    cells: np.ndarray


class _Units(NamedTuple):
    """The labelled sample, with the rows that share a cluster and a cell averaged into one unit."""

    cells: np.ndarray
    weights: np.ndarray
    probabilities: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    max_post_weights: np.ndarray


def estimate_shares(corpus: Corpus) -> list[ShareEstimate | None]:
    """Estimate the label shares in each cell. A cell that needs a sample and has no gold row gets None.

    The coefficients are fitted on all cells together, and each cell is corrected with its own gold rows.

    Example:
        >>> low, high = estimate_shares(corpus)[0].compute_interval()
    """
    is_sampled = (corpus.inclusion_probabilities > 0) & ~corpus.is_counted
    is_gold = is_sampled & ~np.isnan(corpus.labels[:, 0])
    units = _aggregate_units(corpus, is_gold)
    coefficients, leverages = _tune_coefficients(units)
    if (is_sampled & ~is_gold).any():  # The gold rows then represent only a part of the rows, which is not identified.
        coefficients, leverages = np.zeros_like(coefficients), np.zeros_like(leverages)
    order = np.argsort(corpus.cells, kind="stable")
    estimates = []
    for cell, indices in enumerate(np.split(order, np.bincount(corpus.cells).cumsum()[:-1])):
        is_in_cell = units.cells == cell
        cell_units = _Units(*(values[is_in_cell] for values in units))
        cell_rows = Corpus(*(values[indices] for values in corpus))
        estimates.append(_estimate_cell(cell_rows, cell_units, coefficients, leverages[is_in_cell]))
    return estimates


def _average_by(indices: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of the rows of `values` that have each index."""
    sums = np.stack([np.bincount(indices, weights * column) for column in values.T], axis=1)
    means: np.ndarray = sums / np.bincount(indices, weights)[:, None].clip(min=1e-300)
    return means


def _aggregate_units(corpus: Corpus, is_gold: np.ndarray) -> _Units:
    gold = Corpus(*(values[is_gold] for values in corpus))
    weights, cell_count = 1 / gold.inclusion_probabilities, corpus.cells.max() + 1
    keys, units = np.unique(gold.clusters * cell_count + gold.cells, return_inverse=True)
    posts = np.unique(gold.posts * cell_count + gold.cells, return_inverse=True)[1]
    max_post_weights = np.zeros(len(keys))
    np.maximum.at(max_post_weights, units, np.bincount(posts, weights)[posts])
    unit_weights = np.bincount(units, weights)
    return _Units(
        keys % cell_count,
        unit_weights,
        np.bincount(units) / unit_weights,
        _average_by(units, gold.labels, weights),
        _average_by(units, gold.predictions, weights),
        max_post_weights,
    )


def _tune_coefficients(units: _Units) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of the predictions, and each unit's leverage on them.

    The coefficients are 0 unless they reduce the leave-one-out error, so an uninformative model does no harm.
    """
    scales = (units.weights * np.sqrt((1 - units.probabilities).clip(min=0)))[:, None]
    labels, predictions = (
        scales * (values - _average_by(units.cells, values, units.weights)[units.cells])
        for values in (units.labels, units.predictions)
    )
    identity, total_variation = np.eye(labels.shape[1]), (predictions**2).sum()
    if total_variation > MIN_PREDICTION_VARIANCE * (scales**2).sum():
        prior = max(0, (predictions * labels).sum() / total_variation) * identity
        penalty = PRIOR_UNIT_COUNT * total_variation / len(labels) / (len(identity) - 1)
        projection = np.linalg.solve(predictions.T @ predictions + penalty * identity, predictions.T)
        coefficients = prior + projection @ (labels - predictions @ prior)
        leverages = (predictions * projection.T).sum(1).clip(max=MAX_LEVERAGE)
        if (((labels - predictions @ coefficients) / (1 - leverages[:, None])) ** 2).sum() < (labels**2).sum():
            return coefficients, leverages
    return 0 * identity, np.zeros(len(labels))


def _estimate_cell(
    rows: Corpus, units: _Units, coefficients: np.ndarray, leverages: np.ndarray
) -> ShareEstimate | None:
    """Add up the counted rows, the estimate for the sampled population, and the rows whose labels could be any."""
    is_known = ~np.isnan(rows.labels[:, 0])
    if is_known.all():
        rows = rows._replace(is_counted=is_known)
    if not (is_known.any() if rows.is_counted.all() else len(units.cells)):
        return None
    shares = min_shares = np.zeros(rows.labels.shape[1])
    error, represented_count = None, 0.0
    if not rows.is_counted.all():
        shares, error = _estimate_sampled_shares(units, rows.predictions[~rows.is_counted], coefficients, leverages)
        is_sampled = ~rows.is_counted & (rows.inclusion_probabilities > 0)
        sampled_weight = (1 / rows.inclusion_probabilities[is_sampled]).sum()
        represented_count = (~rows.is_counted).sum() * units.weights.sum() / sampled_weight
        gold_counts = rows.labels[is_sampled & is_known].sum(0)
        min_shares = gold_counts / max(represented_count, gold_counts.sum())
        shares = _clip_shares(shares, min_shares)
    low = (rows.labels[rows.is_counted & is_known].sum(0) + represented_count * shares) / len(is_known)
    missing_count = (~rows.is_counted).sum() - represented_count
    imputed = (rows.predictions[rows.is_counted & ~is_known].sum(0) + missing_count * shares) / len(is_known)
    bounds = np.stack([low, low + imputed.sum()])
    max_margins = np.stack([shares - min_shares, min_shares + 1 - min_shares.sum() - shares]).clip(min=0)
    return ShareEstimate(low + imputed, bounds, max_margins, represented_count / len(is_known), error)


def _clip_shares(shares: np.ndarray, min_shares: np.ndarray) -> np.ndarray:
    """Raise `shares` to at least `min_shares`, and scale their excess so that they sum to 1."""
    excess = (shares - min_shares).clip(min=0)
    clipped_shares: np.ndarray = min_shares + excess * (1 - min_shares.sum()) / max(excess.sum(), 1e-300)
    return clipped_shares


def _estimate_sampled_shares(
    units: _Units, all_predictions: np.ndarray, coefficients: np.ndarray, leverages: np.ndarray
) -> tuple[np.ndarray, SamplingError]:
    """Return the corrected shares, and their sampling distribution from the leave-one-out residuals."""
    weights = units.weights / units.weights.sum()
    intercepts = weights @ (units.labels - units.predictions @ coefficients)
    fitted, all_fitted = (intercepts + values @ coefficients for values in (units.predictions, all_predictions))
    terms = (weights / np.sqrt(1 - weights).clip(min=1e-6) / (1 - leverages))[:, None] * (units.labels - fitted)
    unsampled_fractions = (1 - units.probabilities).clip(min=0)
    post_influences = unsampled_fractions * units.max_post_weights / units.weights.sum()
    error = SamplingError(
        variance=unsampled_fractions @ terms**2,
        third_moment=(unsampled_fractions * (1 - 2 * units.probabilities)) @ terms**3,
        curvature=_compute_curvature(terms * np.sqrt(unsampled_fractions)[:, None]) * (weights @ unsampled_fractions),
        max_influence=_compute_max_influence(post_influences, fitted, all_fitted),
        effective_size=float(1 / (weights**2).sum()),
        sampling_fraction=float(len(weights) / (1 / units.probabilities).sum()),
        row_count=len(all_predictions),
    )
    return all_fitted.mean(0), error


def _compute_max_influence(post_influences: np.ndarray, fitted: np.ndarray, all_fitted: np.ndarray) -> np.ndarray:
    """Return how far one post with another label could lower (row 0) and raise (row 1) each share.

    A small sample may lack a predicted label, so the extremes of `all_fitted` count too, with the least influence.
    """
    influences = np.append(post_influences, [min(post_influences[post_influences > 0], default=0)] * 2)
    values = np.vstack([fitted, all_fitted.min(0), all_fitted.max(0)])
    max_influence: np.ndarray = (influences[:, None] * np.stack([values, 1 - values]).clip(0, 1)).max(1)
    return max_influence


def _compute_curvature(terms: np.ndarray) -> np.ndarray:
    """Return the excess over Pearson's lower bound on the kurtosis of each column, divided by its length."""
    second, third, fourth = ((terms**power).sum(0) for power in (2, 3, 4))
    second = second.clip(min=1e-30)
    curvature: np.ndarray = (fourth / second**2 - third**2 / second**3 - 1 / len(terms)).clip(min=0)
    return curvature
