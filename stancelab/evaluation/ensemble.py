"""Rules that combine a model's probabilities with an LLM's votes.

Both are shaped [rows, labels]. A row's votes sum to 1, or to 0 where the LLM gave no verdict.
"""

from typing import Self

import numpy as np
from pydantic import BaseModel, Field

from stancelab.evaluation.stacking import LogitStacker

RULES = ("weighted", "confident", "llm")
MIN_PROBABILITY = 1e-6


def compute_clipped_log(probabilities: np.ndarray) -> np.ndarray:
    """Compute the logarithm of `probabilities`, clipped from below at `MIN_PROBABILITY`."""
    log_probabilities: np.ndarray = np.log(np.maximum(probabilities, MIN_PROBABILITY))
    return log_probabilities


def _estimate_log_likelihoods(confusion_counts: np.ndarray) -> np.ndarray:
    """Estimate log P(verdict | gold label) from counts shaped [..., verdicts, labels]."""
    smoothed = confusion_counts + 1 + np.eye(confusion_counts.shape[-1])
    return compute_clipped_log(smoothed / smoothed.sum(-2, keepdims=True))


class EnsembleRule(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """One of `RULES`, with its parameters. The aliases are the stored keys.

    `weighted` is fitted on dev rows, `confident` selects the more confident of the two (as in T-MAD), and `llm` selects
    the LLM's verdict.
    """

    name: str = Field(alias="rule")
    weights: list[float] = Field(default=[], alias="weights")
    """The weight of the model, then that of the LLM."""
    bias: list[float] = Field(default=[], alias="bias")
    log_likelihoods: list[list[float]] = Field(default=[], alias="evidence")
    """Log P(verdict | gold label), shaped [verdicts, labels]."""

    @classmethod
    def fit(cls, probabilities: np.ndarray, votes: np.ndarray, gold: np.ndarray, group_count: int) -> Self:
        """Fit the `weighted` rule: the LLM's confusion matrix, then the weights of the model and the LLM."""
        row_confusions = votes[:, :, None] * np.eye(probabilities.shape[1])[gold][:, None]
        confusion_counts = row_confusions.sum(0)
        # Without leave-one-out counts, an LLM that answers at random would appear to be informative.
        llm_scores = np.einsum("rv,rvl->rl", votes, _estimate_log_likelihoods(confusion_counts - row_confusions))
        stacker = LogitStacker.fit(np.stack([compute_clipped_log(probabilities), llm_scores]), gold, group_count)
        log_likelihoods = _estimate_log_likelihoods(confusion_counts).tolist()
        return cls(name="weighted", weights=stacker.weights, bias=stacker.bias, log_likelihoods=log_likelihoods)

    def predict_proba(self, probabilities: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """Return the combined probabilities. A row without a verdict keeps the model's `probabilities`."""
        if self.name == "weighted":
            scores = np.stack([compute_clipped_log(probabilities), votes @ self.log_likelihoods])
            combined = np.exp(LogitStacker(self.weights, self.bias).predict_log_proba(scores))
        elif self.name == "confident":
            combined = np.where(votes.max(1, keepdims=True) > probabilities.max(1, keepdims=True), votes, probabilities)
        else:
            combined = votes
        return np.where(votes.any(1, keepdims=True), combined, probabilities)
