import numpy as np
import pytest

from stancelab.evaluation.cascade import CascadeCurve, compute_cascade_curve, count_rows_in_share


def test_row_count_is_rounded_down_without_floating_point_error():
    assert [count_rows_in_share(share, 100) for share in (0, 0.29, 0.299, 1)] == [0, 29, 29, 100]


def test_curve_replaces_the_most_uncertain_rows_first_and_averages_seeds():
    gold = np.zeros(4, int)
    first_label_probabilities = np.array([[0.9, 0.45, 0.1, 0.7], [0.9, 0.6, 0.8, 0.7]])
    probabilities = np.stack([first_label_probabilities, 1 - first_label_probabilities], -1)
    curve = compute_cascade_curve(gold, probabilities, np.zeros((2, 4), int), ["a", "b"], [0, 0.25, 0.5, 1])
    assert curve.metrics["accuracy"] == pytest.approx([0.75, 0.875, 0.875, 1])


def test_selected_share_is_the_smallest_within_the_tolerance():
    curve = CascadeCurve(shares=[0, 0.25, 0.5, 1], metrics={"macro_f1": [0.6, 0.795, 0.8, 0.7]})
    assert (curve.select_share(), curve.select_share(tolerance=0)) == (0.25, 0.5)
