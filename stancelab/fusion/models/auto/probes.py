"""Ridge regression from a frozen encoder's features to the labels."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import ridge_regression

PENALTIES = (0.1, 0.5, 2.5, 12.5)
"""For features whose mean squared norm is 1."""


class Probe(NamedTuple):
    weight: np.ndarray
    """Shaped [feature size, labels]."""
    bias: np.ndarray
    held_out_scores: np.ndarray
    """Each row's scores, from a fit that excluded its fold."""


def fit_probe(features: np.ndarray, one_hot: np.ndarray, folds: np.ndarray, sample_weight: np.ndarray) -> Probe:
    """Fit a probe, with the penalty chosen by cross-validation. Rows in fold -1 are only scored.

    The scores exclude the labels' overall frequencies.
    """
    is_fitted, label_count = folds >= 0, one_hot.shape[1]
    if not np.ptp(features[is_fitted], 0).any():
        return Probe(np.zeros((features.shape[1], label_count)), np.zeros(label_count), np.zeros(one_hot.shape))
    mean, deviation = features[is_fitted].mean(0), features[is_fitted].std(0)
    # The offset keeps a nearly constant feature from being scaled up to the size of the others.
    scale = (deviation + 0.01 * deviation.mean()) * np.sqrt(len(deviation), dtype=np.float32)
    inputs = (features - mean) / scale

    def solve(rows: np.ndarray, penalty: float) -> np.ndarray:
        centered = one_hot[rows] - one_hot[rows].mean(0)
        weight: np.ndarray = ridge_regression(inputs[rows], centered, penalty, sample_weight=sample_weight[rows]).T
        return weight

    scores = np.zeros((len(PENALTIES), *one_hot.shape))
    for fold in np.unique(folds[is_fitted]):
        if (is_training := is_fitted & (folds != fold)).any():
            scores[:, folds == fold] = [inputs[folds == fold] @ solve(is_training, penalty) for penalty in PENALTIES]
    best = np.square(scores - (one_hot - one_hot[is_fitted].mean(0)))[:, is_fitted].sum((1, 2)).argmin()
    weight = solve(is_fitted, PENALTIES[best])
    scores[best, ~is_fitted] = inputs[~is_fitted] @ weight
    return Probe(weight / scale[:, None], -(mean / scale) @ weight, scores[best])
