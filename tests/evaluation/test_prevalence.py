import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks.prevalence import create_simulated_scenarios, measure_intervals, simulate_verdicts
from stancelab.evaluation.prediction_powered import Corpus, estimate_shares
from stancelab.evaluation.share_intervals import compute_difference_interval

SCENARIOS = dict(create_simulated_scenarios(np.random.default_rng(1)))


def create_corpus(labels, predictions, sample_size):
    """Return a corpus whose first `sample_size` rows are a random sample."""
    indices, is_sampled = np.arange(len(labels)), np.arange(len(labels)) < sample_size
    gold = np.where(is_sampled[:, None], np.eye(predictions.shape[1])[labels], np.nan)
    return Corpus(predictions, gold, is_sampled * is_sampled.mean(), indices < 0, indices, indices, 0 * indices)


@pytest.mark.parametrize(
    ("name", "max_width_ratio"),
    [
        ("uninformative", 1.005),
        ("90% right, a 2% class, stratified", 0.75),
        ("90% right, two rounds", 0.75),
        ("90% right, threads, sampled by thread", 0.75),
        ("biased probabilities, uncertainty", 0.75),
    ],
)
def test_intervals_cover_and_are_narrower_than_those_of_the_gold_rows_alone(name, max_width_ratio):
    results = measure_intervals(SCENARIOS[name], draw_count=150, seed=1)
    assert 0.9 <= results["coverage"] <= 0.99
    assert results["width_ratio"] <= max_width_ratio


@pytest.mark.parametrize("count", [0, 3, 100])
def test_without_predictions_the_interval_is_wilsons(count):
    labels = (np.arange(100_000) < count).astype(int)
    (estimate,) = estimate_shares(create_corpus(labels, np.full((100_000, 2), 0.5), 300))
    assert estimate.shares[1] == pytest.approx(count / 300)
    assert estimate.compute_interval()[:, 1] == pytest.approx(
        binomtest(count, 300).proportion_ci(method="wilson"), abs=5e-4
    )


@pytest.mark.parametrize(("row_count", "sample_size"), [(8, 4), (20, 5)])
def test_a_small_group_has_intervals_that_cover_and_that_its_gold_rows_allow(row_count, sample_size):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(200):
        labels = rng.choice(3, row_count, p=[0.65, 0.3, 0.05])
        (estimate,) = estimate_shares(create_corpus(labels, simulate_verdicts(rng, labels, 0.7), sample_size))
        shares, min_shares = (np.bincount(values, minlength=3) / row_count for values in (labels, labels[:sample_size]))
        low, high = estimate.compute_interval()
        ordered_values = [min_shares, low, estimate.shares, high, min_shares + 1 - sample_size / row_count]
        assert np.diff(ordered_values, axis=0).min() > -1e-9 and estimate.shares.sum() == pytest.approx(1)
        is_covered.append((low - 1e-9 <= shares) & (shares <= high + 1e-9))
    assert np.mean(is_covered, axis=0).min() >= 0.95


def test_the_estimate_matches_ppi_python():
    """The expected values are from `ppi_mean_pointestimate` and `ppi_mean_ci` of ppi-python 0.2.3."""
    rng = np.random.default_rng(0)
    labels = (rng.random(100_000) < 0.3).astype(int)
    scores = np.clip(0.3 + 0.5 * labels + rng.normal(0, 0.25, 100_000), 0, 1)
    (estimate,) = estimate_shares(create_corpus(labels, np.stack([1 - scores, scores], axis=1), 1000))
    assert [estimate.shares[1], *estimate.compute_interval()[:, 1]] == pytest.approx([0.2776, 0.2567, 0.2984], abs=5e-4)


def test_the_predicted_number_of_labels_gives_the_requested_width():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 5000, p=[0.5, 0.3, 0.2])
    verdicts = simulate_verdicts(rng, labels, 0.7)
    (pilot,) = estimate_shares(create_corpus(labels, verdicts, 200))
    assert pilot.count_additional_labels(200, 0.2) == 0
    (final,) = estimate_shares(create_corpus(labels, verdicts, 200 + pilot.count_additional_labels(200, 0.05)))
    assert np.ptp(final.compute_interval(), axis=0).max() == pytest.approx(0.05, rel=0.08)


def test_a_difference_without_predictions_has_newcombes_interval():
    """The example is 56/70 against 48/80, whose interval by that method is 0.0524 to 0.3339."""
    first, second = (
        estimate_shares(create_corpus((np.arange(100_000) < count).astype(int), np.full((100_000, 2), 0.5), size))[0]
        for count, size in ((56, 70), (48, 80))
    )
    assert compute_difference_interval(first, second)[:, 1] == pytest.approx([0.0524, 0.3339], abs=0.005)
