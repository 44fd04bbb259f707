"""Paired significance tests between systems that were evaluated on the same rows."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from stancelab.evaluation.intervals import (
    CONFIDENCE_LEVEL,
    JackknifeEstimate,
    MetricEstimates,
    compute_critical_value,
    estimate_variance,
)
from stancelab.utils.errors import get_by_name

LARGE_DIFFERENCE = 0.15

type Average = Literal["pooled", "target_mean"]
"""Whether a metric is computed on all rows together, or on each target's rows and then averaged."""


class Difference(NamedTuple):
    """A difference between two systems, with its confidence interval and its two-sided p-value."""

    value: float
    low: float
    high: float
    p: float


class PairedTestResult(BaseModel, frozen=True):
    """`first` minus `second`. `p_holm` is corrected for the whole family of tests, and the interval is not."""

    first: str = Field(alias="first")
    second: str = Field(alias="second")
    metric: str = Field(alias="metric")
    difference: float = Field(alias="difference")
    low: float = Field(alias="low")
    high: float = Field(alias="high")
    p: float = Field(alias="p")
    p_holm: float = Field(alias="p_holm")
    average: Average = Field(default="pooled", alias="average")

    @property
    def is_significant(self) -> bool:
        return self.p_holm < 1 - CONFIDENCE_LEVEL

    @property
    def is_inconclusive(self) -> bool:
        """Whether the test is not significant although its interval includes a large difference."""
        return not self.is_significant and max(-self.low, self.high) > LARGE_DIFFERENCE

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)


def compute_difference(first: JackknifeEstimate, second: JackknifeEstimate) -> Difference:
    """Compute `first` minus `second`. The standard error is at least the weight of one row."""
    from scipy.special import stdtr

    value, min_value, max_value = first.value - second.value, -second.upper_bound, first.upper_bound
    if first.group_count < 2:
        return Difference(value, min_value, max_value, 1.0)
    variance, degrees_of_freedom = estimate_variance(
        first.replicates - second.replicates, first.per_seed, second.per_seed
    )
    standard_error = max(variance**0.5, 1 / first.row_count)
    margin = float(compute_critical_value(degrees_of_freedom) * standard_error)
    p = float(2 * stdtr(degrees_of_freedom, -abs(value) / standard_error))
    return Difference(value, max(min_value, value - margin), min(max_value, value + margin), p)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Correct `p_values` for multiple comparisons, and return them in the same order."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1).tolist()


def run_paired_tests(
    pairs: Sequence[tuple[str, str]], estimates: Mapping[str, MetricEstimates], metric: str, average: Average = "pooled"
) -> list[PairedTestResult]:
    """Test each pair of system names on `metric`, as one family. `estimates` is keyed by system name."""
    selected = {name: get_by_name("metric", metric, by_metric) for name, by_metric in estimates.items()}
    differences = [compute_difference(selected[first], selected[second]) for first, second in pairs]
    corrected = apply_holm_correction([difference.p for difference in differences])
    return [
        PairedTestResult(
            first=first,
            second=second,
            metric=metric,
            difference=value,
            low=low,
            high=high,
            p=p,
            p_holm=p_holm,
            average=average,
        )
        for (first, second), (value, low, high, p), p_holm in zip(pairs, differences, corrected, strict=True)
    ]
