"""Confidence intervals that resample whole groups and include the variance over seeds.

The resampling is the delete-a-group jackknife, with quantiles of Student's t distribution. With ten groups, the
intervals of a percentile bootstrap are too narrow, and these are not.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stancelab.evaluation.metrics import compute_count_metrics, count_outcomes

CONFIDENCE_LEVEL = 0.95
MIN_VARIANCE = 1e-15


def compute_critical_value(degrees_of_freedom: float) -> float:
    """Compute the two-sided critical value of Student's t distribution at `CONFIDENCE_LEVEL`."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2))


def compute_wilson_interval(proportion: float, sample_size: float, degrees_of_freedom: float) -> tuple[float, float]:
    """Compute Wilson's interval for a `proportion` with the effective `sample_size`."""
    shrinkage = compute_critical_value(degrees_of_freedom) ** 2 / sample_size
    center = proportion + shrinkage / 2
    margin = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    low, high = (center - margin) / (1 + shrinkage), (center + margin) / (1 + shrinkage)
    return max(0.0, float(low)), min(1.0, float(high))


def estimate_variance(replicates: np.ndarray, *per_seed: np.ndarray) -> tuple[float, float]:
    """Estimate the variance from groups and from seeds, and Satterthwaite's degrees of freedom for their sum.

    `replicates` holds the statistic with each group deleted. `per_seed` has an array for each system in the statistic.
    """
    group_degrees = len(replicates) - 1
    components = [(group_degrees * replicates.var(), group_degrees)]
    components += [(values.var(ddof=1) / len(values), len(values) - 1) for values in per_seed if len(values) > 1]
    total = sum(variance for variance, _ in components)
    if total < MIN_VARIANCE:
        return 0.0, group_degrees
    return total, min(group_degrees, total**2 / sum(variance**2 / degrees for variance, degrees in components))


@dataclass(frozen=True)
class JackknifeEstimate:
    """One metric of one system."""

    per_seed: np.ndarray
    replicates: np.ndarray
    """The mean over seeds, with each group deleted in turn."""
    row_count: int
    upper_bound: float = 1.0
    """The metric's largest possible value, such as `math.inf` for the log loss. Its smallest is 0."""

    @property
    def value(self) -> float:
        return float(self.per_seed.mean())

    @property
    def group_count(self) -> int:
        return len(self.replicates)

    def compute_interval(self) -> tuple[float, float]:
        """Compute the confidence interval of a metric from 0 to 1. It is (0, 1) for a single group."""
        if self.group_count < 2:
            return 0.0, 1.0
        variance, degrees_of_freedom = estimate_variance(self.replicates, self.per_seed)
        row_variance = self.value * (1 - self.value)
        sample_size = min(row_variance / variance, self.row_count) if variance and row_variance else self.group_count
        return compute_wilson_interval(self.value, sample_size, degrees_of_freedom)


type MetricEstimates = dict[str, JackknifeEstimate]
"""One system's estimates, by metric name."""


def estimate_metrics(
    gold: np.ndarray, predicted: np.ndarray, groups: np.ndarray, labels: Sequence[str]
) -> MetricEstimates:
    """Apply the jackknife to each metric. `predicted` is shaped [seeds, rows], and `groups` counts from 0."""
    group_counts = np.stack([count_outcomes(gold, predictions, len(labels), groups) for predictions in predicted])
    total_counts = group_counts.sum(1)
    per_seed = compute_count_metrics(total_counts, labels)
    replicates = compute_count_metrics(total_counts[:, None] - group_counts, labels)
    return {name: JackknifeEstimate(per_seed[name], replicates[name].mean(0), len(gold)) for name in per_seed}


def estimate_target_means(
    gold: np.ndarray, predicted: np.ndarray, groups: np.ndarray, targets: np.ndarray, labels: Sequence[str]
) -> MetricEstimates:
    """Apply the jackknife to each metric's unweighted mean over `targets`, which count from 0 like `groups`.

    A group may span targets. If deleting it leaves a target without rows, that replicate is the mean of the others.
    """
    (cell_groups, cell_targets), cells = np.unique([groups, targets], axis=1, return_inverse=True)
    cell_counts = np.stack([count_outcomes(gold, predictions, len(labels), cells) for predictions in predicted])
    target_counts = np.stack([count_outcomes(gold, predictions, len(labels), targets) for predictions in predicted])
    by_target = compute_count_metrics(target_counts, labels)
    without_cell = compute_count_metrics(target_counts[:, cell_targets] - cell_counts, labels)
    is_only_cell = np.bincount(cell_targets)[cell_targets] == 1
    remaining_target_counts = np.maximum(target_counts.shape[1] - np.bincount(cell_groups, is_only_cell), 1)

    def estimate_mean(name: str) -> JackknifeEstimate:
        scores = by_target[name].mean(0)
        changes = np.bincount(cell_groups, without_cell[name].mean(0) - scores[cell_targets])
        return JackknifeEstimate(by_target[name].mean(1), (scores.sum() + changes) / remaining_target_counts, len(gold))

    return {name: estimate_mean(name) for name in by_target}
