"""A cascade, in which a model labels every row and only its most uncertain rows are sent to an LLM."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from stancelab.evaluation.ensemble import compute_clipped_log
from stancelab.evaluation.metrics import compute_count_metrics, count_outcomes
from stancelab.utils.errors import get_by_name

DEFAULT_SHARES = tuple(step / 20 for step in range(21))


class CascadeCurve(BaseModel, frozen=True):
    """A cascade's metrics against the share of rows that is sent to the LLM. The aliases are the stored keys."""

    shares: list[float] = Field(alias="shares")
    metrics: dict[str, list[float]] = Field(alias="metrics")
    """For each metric, its value at each of `shares`."""

    def select_share(self, metric: str = "macro_f1", tolerance: float = 0.01) -> float:
        """Return the smallest share at which `metric` is within `tolerance` of its maximum."""
        values = get_by_name("metric", metric, self.metrics)
        return min(share for share, value in zip(self.shares, values, strict=True) if value >= max(values) - tolerance)


def rank_by_uncertainty(probabilities: np.ndarray) -> np.ndarray:
    """Return the row indices in ascending order of the log-probability margin between the top two labels."""
    second, first = compute_clipped_log(np.sort(probabilities, 1)[:, -2:]).T
    return np.argsort(first - second, kind="stable")


def count_rows_in_share(share: float, row_count: int) -> int:
    """Return `share` of `row_count`, rounded down without floating-point error: 0.29 of 100 is 29."""
    return int(share * row_count + 1e-9)


def compute_cascade_curve(
    gold: np.ndarray,
    probabilities: np.ndarray,
    predicted_with_llm: np.ndarray,
    labels: Sequence[str],
    shares: Sequence[float] = DEFAULT_SHARES,
) -> CascadeCurve:
    """Compute a cascade's metrics at each of `shares`, averaged over seeds.

    `probabilities` are the model's own, shaped [seeds, rows, labels]. `predicted_with_llm` has the label index that
    each row gets if it is sent to the LLM, shaped [seeds, rows].
    """
    counts = np.empty((len(probabilities), len(shares), 3, len(labels)), int)
    for seed_index, seed_probabilities in enumerate(probabilities):
        ranks = np.argsort(rank_by_uncertainty(seed_probabilities))
        for share_index, share in enumerate(shares):
            is_sent = ranks < count_rows_in_share(share, len(gold))
            predicted = np.where(is_sent, predicted_with_llm[seed_index], seed_probabilities.argmax(1))
            counts[seed_index, share_index] = count_outcomes(gold, predicted, len(labels))[0]
    metrics = {name: values.mean(0).tolist() for name, values in compute_count_metrics(counts, labels).items()}
    return CascadeCurve(shares=list(shares), metrics=metrics)
