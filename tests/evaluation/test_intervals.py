import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.coverage import simulate_comparisons
from stancelab.evaluation.intervals import JackknifeEstimate, estimate_metrics, estimate_target_means
from stancelab.evaluation.metrics import compute_metrics
from stancelab.evaluation.significance import apply_holm_correction, compute_difference


def estimate_accuracy(is_correct, groups):
    """Estimate the accuracy from `is_correct`, which is shaped [seeds, rows]."""
    gold, predicted = np.zeros(len(groups), int), np.where(is_correct, 0, 1)
    return estimate_metrics(gold, predicted, np.array(groups), ["a", "b"])["accuracy"]


@pytest.mark.parametrize("group_count", [5, 10])
def test_coverage_and_false_positive_rate_are_nominal_with_few_groups(group_count):
    rates = simulate_comparisons(group_count, trial_count=300)
    assert 0.92 <= rates["coverage"] <= 0.995
    assert rates["coverage_if_rows_were_resampled"] < 0.85
    assert max(rates["false_positives"], rates["false_positives_in_three_tests"]) <= 0.08


def test_difference_is_significant_unless_the_variance_over_seeds_is_large():
    groups = np.arange(400) // 10
    better, worse, unstable = (
        estimate_accuracy([np.arange(400) % 10 < count for count in correct_counts], groups)
        for correct_counts in ([8, 8, 8], [6, 6, 6], [3, 6, 9])
    )
    stable_difference, unstable_difference = compute_difference(better, worse), compute_difference(better, unstable)
    assert [stable_difference.value, unstable_difference.value] == pytest.approx([0.2, 0.2])
    assert stable_difference.p < 0.001
    assert unstable_difference.p > 0.2


def test_small_samples_give_wide_intervals_and_large_p_values():
    assert estimate_accuracy([[True] * 8], range(8)).compute_interval()[0] < 0.7
    assert estimate_accuracy([[True, False] * 50], [0] * 100).compute_interval() == (0, 1)
    all_correct, all_wrong = (estimate_accuracy([[is_correct] * 3], range(3)) for is_correct in (True, False))
    assert compute_difference(all_correct, all_wrong).p > 0.05


def test_holm_correction_is_monotonic_and_keeps_the_order():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_difference_of_an_unbounded_metric_is_not_clipped():
    high_loss, low_loss = (
        JackknifeEstimate(np.array([loss]), loss * np.array([0.99, 1, 1.01]), 100, math.inf) for loss in (3.0, 0.5)
    )
    difference = compute_difference(high_loss, low_loss)
    assert 1 < difference.low < difference.value < difference.high
    assert compute_difference(low_loss, high_loss).low == pytest.approx(-difference.high)


@given(st.integers(0, 1000), st.integers(2, 12))
def test_target_mean_replicates_equal_those_computed_by_deleting_each_group(seed, group_count):
    rng, labels = np.random.default_rng(seed), ["favor", "against", "neutral"]
    gold, predicted = rng.integers(3, size=16), rng.integers(-1, 3, size=(2, 16))
    groups, targets = (np.unique(rng.permutation(16) % count, return_inverse=True)[1] for count in (group_count, 7))

    def compute_mean(is_kept):
        masks = [is_kept & (targets == target) for target in set(targets[is_kept])]
        return np.mean([compute_metrics(gold[m], row[m], None, labels)["macro_f1"] for m in masks for row in predicted])

    estimate = estimate_target_means(gold, predicted, groups, targets, labels)["macro_f1"]
    assert estimate.value == pytest.approx(compute_mean(groups >= 0))
    assert estimate.replicates == pytest.approx([compute_mean(groups != group) for group in range(group_count)])
