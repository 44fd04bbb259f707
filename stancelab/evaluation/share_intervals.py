"""Confidence intervals for estimated label shares and their differences, and the sample size for a given width."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np

from stancelab.evaluation.intervals import CONFIDENCE_LEVEL, compute_critical_value

ERROR_RATE = 1 - CONFIDENCE_LEVEL


@dataclass(frozen=True)
class SamplingError:
    """The sampling distribution of each label's estimated share.

    Attributes:
        variance: Its second central moment.
        third_moment: Its third central moment.
        curvature: The coefficient of the squared distance from the estimate in the variance at another share, beyond
            that of a plain proportion. It is positive if a few units have most of the error, in both directions.
        max_influence: How far one post with another label could lower (row 0) and raise (row 1) the estimate.
        effective_size: Kish's effective number of sampled units.
        sampling_fraction: The fraction of the units that is in the sample.
        row_count: The number of rows in the sampled population, whose share is a multiple of its inverse.
    """

    variance: np.ndarray
    third_moment: np.ndarray
    curvature: np.ndarray
    max_influence: np.ndarray
    effective_size: float
    sampling_fraction: float
    row_count: int

    def compute_margins(self, error_rate: float) -> np.ndarray:
        """Return the distances from the estimate to the lower (row 0) and the upper (row 1) end of a score interval.

        The variance at a hypothetical share is extrapolated from the higher moments. That gives Wilson's interval for a
        plain proportion, and approximates Tango's for paired proportions. Like the latter, each margin allows for
        errors of the model that are too rare to be in the sample.
        """
        from scipy.special import stdtrit

        if self.effective_size <= 1:
            return np.where(self.max_influence > 0, np.inf, 0)
        squared_quantile = stdtrit(self.effective_size - 1, 1 - error_rate / 2) ** 2
        scale = squared_quantile / (1 + squared_quantile / self.effective_size)
        third_moments = np.outer([-1, 1], self.third_moment) + self.max_influence**3
        shifts = scale / 2 * third_moments / (self.variance + self.max_influence**2).clip(min=1e-30)
        variance = self.variance * (1 + squared_quantile * self.curvature)
        margins = np.maximum(shifts + np.sqrt(shifts**2 + scale * variance), scale * self.max_influence)
        return np.where(margins > 0, margins + 0.5 / self.row_count, 0)  # A continuity correction.

    def scale_sample(self, factor: float) -> Self:
        """Return the expected distribution for a sample that is `factor` times as large."""
        ratio = max(0, 1 / factor - self.sampling_fraction) / max(1e-12, 1 - self.sampling_fraction)
        return replace(
            self,
            variance=self.variance * ratio,
            third_moment=self.third_moment * ratio**2,
            curvature=self.curvature * ratio,
            max_influence=self.max_influence * ratio,
            effective_size=self.effective_size * factor,
        )


@dataclass(frozen=True)
class ShareEstimate:
    """Each label's share of a set of rows.

    Attributes:
        shares: The estimates, which sum to 1.
        bounds: The shares if none (row 0) or all (row 1) of the rows that no sample represents have the label.
        max_margins: How far the shares among the rows that the sample represents could be below (row 0) and above
            (row 1) their estimates, given the labels of the gold rows.
        sampled_fraction: The fraction of all rows that the sample represents.
        error: The sampling distribution of the shares among those rows, or None if every row is counted.
    """

    shares: np.ndarray
    bounds: np.ndarray
    max_margins: np.ndarray
    sampled_fraction: float
    error: SamplingError | None

    def compute_margins(self, error_rate: float) -> np.ndarray:
        """Return the sampling margins below (row 0) and above (row 1) `bounds`."""
        if self.error is None:
            return np.zeros_like(self.bounds)
        margins: np.ndarray = np.minimum(self.error.compute_margins(error_rate), self.max_margins)
        return self.sampled_fraction * margins

    def compute_interval(self, error_rate: float = ERROR_RATE) -> np.ndarray:
        """Return each label's lower (row 0) and upper (row 1) confidence limit."""
        limits: np.ndarray = (self.bounds + [[-1], [1]] * self.compute_margins(error_rate)).clip(0, 1)
        return limits

    def count_additional_labels(self, label_count: int, width: float) -> int | None:
        """Return how many labels beyond `label_count` make every interval at most `width` wide, or None if none do."""
        error = self.error

        def is_sufficient(additional_count: int) -> bool:
            scaled_error = error and error.scale_sample(1 + additional_count / label_count)
            low, high = replace(self, error=scaled_error).compute_interval()
            return bool((high - low).max() <= width)

        max_count = ceil(label_count / error.sampling_fraction) - label_count if error else 0
        count = bisect_left(range(max_count + 1), True, key=is_sufficient)
        return count if count <= max_count else None


def compute_difference_interval(
    first: ShareEstimate, second: ShareEstimate, error_rate: float = ERROR_RATE
) -> np.ndarray:
    """Return the limits of `first` minus `second`, which are independent, by Newcombe's square-and-add method."""
    margins = np.hypot(first.compute_margins(error_rate), second.compute_margins(error_rate)[::-1])
    limits: np.ndarray = first.bounds - second.bounds[::-1] + [[-1], [1]] * margins
    return limits


def compute_worst_case_sample_size(row_count: int, width: float) -> int:
    """Return the sample size at which the interval of a share of one half is `width` wide, with no predictions."""
    unlimited_size = (compute_critical_value(np.inf) / width) ** 2
    return ceil(unlimited_size / (1 + unlimited_size / row_count))
