"""Combine the scores of several classifiers into calibrated probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

PRIOR_STANDARD_DEVIATION = 0.3
"""Of a label's bias around 0, and of a classifier's weight around its prior weight."""


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    log_probabilities: np.ndarray = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return log_probabilities


@dataclass(frozen=True)
class LogitStacker:
    """A softmax over the weighted sum of scores that are shaped [classifiers, rows, labels]."""

    weights: list[float]
    bias: list[float]

    @classmethod
    def fit(cls, scores: np.ndarray, gold: np.ndarray, group_count: int, prior_weights: Sequence[float] = ()) -> Self:
        """Fit non-negative weights and a bias by minimizing the regularized, label-smoothed cross-entropy.

        The fewer the rows and `group_count`, the closer the weights stay to `prior_weights`. Without `prior_weights`,
        only the bias is regularized.
        """
        from scipy.optimize import minimize

        classifier_count, row_count, label_count = scores.shape
        smoothing = 1 / (row_count + label_count)
        targets = np.eye(label_count)[gold] * (1 - label_count * smoothing) + smoothing
        prior = np.r_[prior_weights or np.zeros(classifier_count), np.zeros(label_count)]
        is_regularized = np.r_[np.full(classifier_count, bool(prior_weights)), np.ones(label_count)]
        penalties = is_regularized / (np.sqrt(group_count * row_count) * PRIOR_STANDARD_DEVIATION**2)

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            weights, bias = parameters[:classifier_count], parameters[classifier_count:]
            log_probabilities = _log_softmax(np.tensordot(weights, scores, 1) + bias)
            residuals = (np.exp(log_probabilities) - targets) / row_count
            loss = -(log_probabilities * targets).sum() / row_count + penalties @ np.square(parameters - prior) / 2
            gradient = np.r_[(scores * residuals).sum((1, 2)), residuals.sum(0)] + penalties * (parameters - prior)
            return loss, gradient

        bounds = [(0, None)] * classifier_count + [(None, None)] * label_count
        optimum = minimize(compute_loss_and_gradient, prior, jac=True, bounds=bounds).x
        return cls(optimum[:classifier_count].tolist(), optimum[classifier_count:].tolist())

    def predict_log_proba(self, scores: np.ndarray) -> np.ndarray:
        """Return log-probabilities shaped [rows, labels]."""
        return _log_softmax(np.tensordot(self.weights, scores, 1) + self.bias)
