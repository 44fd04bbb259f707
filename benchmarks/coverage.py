"""Simulate the coverage of the confidence intervals and the false positive rate of the paired tests.

python -m benchmarks.coverage
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from benchmarks.common import write_results
from stancelab.evaluation.intervals import JackknifeEstimate, estimate_metrics
from stancelab.evaluation.significance import apply_holm_correction, compute_difference

LABELS = ["a", "b", "c"]
ALPHA = 0.05
TRIAL_COUNT = 2000


class SimulatedRows(NamedTuple):
    gold: np.ndarray
    predicted: np.ndarray
    """Shaped [systems, seeds, rows]."""
    groups: np.ndarray


def simulate_test_set(rng: np.random.Generator, group_count: int, system_count: int, seed_count: int) -> SimulatedRows:
    """Simulate groups of unequal size, label distribution and difficulty, and systems of equal expected accuracy."""
    groups = np.repeat(np.arange(group_count), rng.lognormal(3.5, 0.6, group_count).astype(int) + 1)
    cumulative_shares = rng.dirichlet([5, 3, 2], group_count).cumsum(1)
    gold = (rng.random((len(groups), 1)) > cumulative_shares[groups, :2]).sum(1)
    logits = 1 + rng.normal(0, 0.6, group_count) + rng.normal(0, 0.3, (system_count, 1, group_count))
    logits = logits + rng.normal(0, 0.1, (system_count, seed_count, 1))
    is_correct = rng.random((system_count, seed_count, len(groups))) < expit(logits[..., groups])
    return SimulatedRows(gold, np.where(is_correct, gold, (gold + rng.integers(1, 3, is_correct.shape)) % 3), groups)


def estimate_macro_f1(gold: np.ndarray, predicted: np.ndarray, groups: np.ndarray) -> JackknifeEstimate:
    return estimate_metrics(gold, predicted, groups, LABELS)["macro_f1"]


def simulate_comparisons(group_count: int, trial_count: int) -> dict[str, float]:
    """Return the coverage and the false positive rates for three systems on `group_count` groups."""
    rng = np.random.default_rng(group_count)
    large_test_sets = (simulate_test_set(rng, 400, system_count=1, seed_count=5) for _ in range(40))
    true_f1 = np.mean(
        [estimate_macro_f1(gold, predicted[0], np.zeros_like(gold)).value for gold, predicted, _ in large_test_sets]
    )
    outcomes = []
    for _ in range(trial_count):
        gold, predicted, groups = simulate_test_set(rng, group_count, system_count=3, seed_count=3)
        estimates = [estimate_macro_f1(gold, system_predictions, groups) for system_predictions in predicted]
        ungrouped_estimate = estimate_macro_f1(gold, predicted[0], np.arange(len(gold)))
        intervals = estimates[0].compute_interval(), ungrouped_estimate.compute_interval()
        p_values = [compute_difference(first, second).p for first, second in combinations(estimates, 2)]
        is_covered = [low <= true_f1 <= high for low, high in intervals]
        outcomes.append([*is_covered, p_values[0] < ALPHA, min(apply_holm_correction(p_values)) < ALPHA])
    keys = "coverage", "coverage_if_rows_were_resampled", "false_positives", "false_positives_in_three_tests"
    return dict(zip(keys, np.mean(outcomes, 0).tolist(), strict=True))


def main() -> None:
    results = {f"{count} groups": simulate_comparisons(count, TRIAL_COUNT) for count in (5, 10, 50)}
    write_results("coverage", results)


if __name__ == "__main__":
    main()
