import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from stancelab.commands.shares.randomness import SAMPLING_SIGNIFICANCE
from stancelab.evaluation.sampling import (
    compute_inclusion_probabilities,
    compute_mean_p_value,
    compute_sampling_p_value,
    draw_sample,
    is_sampled_by_group,
)

ROW_COUNT = 1000


@given(st.lists(st.floats(0.01, 1000), min_size=1, max_size=30), st.data())
def test_a_sample_has_the_requested_number_of_distinct_eligible_units(sizes, data):
    sizes, is_eligible = np.array(sizes), np.arange(len(sizes)) % 4 != 3
    sample_size = data.draw(st.integers(1, is_eligible.sum()))
    probabilities = compute_inclusion_probabilities(sizes, is_eligible, sample_size)
    assert probabilities[is_eligible].sum() == pytest.approx(sample_size)
    assert 0 < probabilities.min() <= probabilities.max() <= 1
    sample = draw_sample(probabilities * is_eligible, np.arange(len(sizes)) % 3, np.random.default_rng(0))
    assert len(set(sample)) == is_eligible[sample].sum() == sample_size


def test_units_are_drawn_with_their_inclusion_probabilities():
    rng, strata = np.random.default_rng(0), np.array([0, 0, 1, 1, 1, 2])
    probabilities = compute_inclusion_probabilities(np.array([1.0, 2, 3, 4, 10, 50]), np.ones(6, bool), 3)
    assert probabilities == pytest.approx([0.1, 0.2, 0.3, 0.4, 1, 1])
    counts = np.bincount(np.concatenate([draw_sample(probabilities, strata, rng) for _ in range(3000)]))
    assert counts / 3000 == pytest.approx(probabilities, abs=0.025)


def test_whole_groups_are_distinguished_from_single_rows():
    groups = np.arange(ROW_COUNT) // 100
    assert is_sampled_by_group(groups, groups < 3)
    assert not is_sampled_by_group(groups, np.random.default_rng(0).random(ROW_COUNT) < 0.3)


def test_out_of_fold_predictions_differ_from_averaged_ones_only_if_the_rows_do():
    fold_probabilities = softmax(np.random.default_rng(0).normal(size=(5, ROW_COUNT, 3)), 2)
    for is_labelled in (np.arange(ROW_COUNT) < 200, fold_probabilities[0, :, 0] > 0.5):
        probabilities = np.where(is_labelled[:, None], fold_probabilities[0], fold_probabilities.mean(0))
        p_value = compute_mean_p_value(probabilities, is_labelled, np.arange(is_labelled.sum()))
        assert (p_value > SAMPLING_SIGNIFICANCE) == is_labelled[:200].all()


def simulate_refusals(get_weights, gold_row_count, shares=(0.6, 0.3, 0.1), group_size=1, trial_count=200):
    """Return how often a sample is refused whose groups are drawn with `get_weights(labels, probabilities)`."""
    rng, refusal_count = np.random.default_rng(0), 0
    groups = np.arange(ROW_COUNT) // group_size
    for _ in range(trial_count):
        labels = rng.choice(3, groups[-1] + 1, p=shares)[groups]
        probabilities = softmax(2 * (3 * np.eye(3)[labels] + rng.normal(size=(ROW_COUNT, 3))), 1)
        weights = np.bincount(groups, get_weights(labels, probabilities))
        sample = rng.choice(len(weights), gold_row_count // group_size, replace=False, p=weights / weights.sum())
        is_labelled = np.isin(groups, sample)
        sample_groups = np.unique(groups[is_labelled], return_inverse=True)[1]
        refusal_count += compute_sampling_p_value(probabilities, is_labelled, sample_groups) < SAMPLING_SIGNIFICANCE
    return refusal_count / trial_count


@pytest.mark.parametrize(
    ("gold_row_count", "options"),
    [(10, {}), (300, {}), (900, {}), (30, {"shares": (0.98, 0.01, 0.01)}), (200, {"group_size": 20})],
)
def test_a_random_sample_is_almost_never_refused(gold_row_count, options):
    assert simulate_refusals(lambda labels, _: np.ones(len(labels)), gold_row_count, **options) <= 0.005


@pytest.mark.parametrize(
    "get_weights",
    [
        lambda labels, _: np.where(labels == 1, 5, 1),
        lambda labels, _: 1 / np.bincount(labels)[labels],
        lambda _, probabilities: probabilities.max(1) < np.median(probabilities.max(1)),
    ],
    ids=["one label", "balanced labels", "uncertain rows"],
)
def test_hand_picked_rows_are_refused(get_weights):
    assert simulate_refusals(get_weights, 150, trial_count=40) >= 0.95
