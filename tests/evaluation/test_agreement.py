import numpy as np
import pytest

from stancelab.evaluation.agreement import compute_cohen_kappa, compute_krippendorff_alpha

SHARES, RELIABILITY = [0.6, 0.3, 0.1], 0.8


@pytest.mark.parametrize(("function", "rater_count"), [(compute_krippendorff_alpha, 3), (compute_cohen_kappa, 2)])
def test_intervals_cover_with_missing_ratings_and_repeated_rows(function, rater_count):
    """Each rater gives the true label or else guesses, so both coefficients are the squared reliability."""
    rng, outcomes, groups = np.random.default_rng(0), [], np.repeat(np.arange(60), 2)
    for _ in range(150):
        shape = (60, rater_count)
        ratings = np.where(
            rng.random(shape) < RELIABILITY, *(rng.choice(3, size, p=SHARES) for size in ((60, 1), shape))
        )
        result = function(np.where(rng.random(shape) < 0.15, -1, ratings)[groups], groups)
        outcomes.append(result.low <= RELIABILITY**2 <= result.high)
    assert 0.91 <= np.mean(outcomes) < 1


@pytest.mark.parametrize("function", [compute_krippendorff_alpha, compute_cohen_kappa])
def test_perfect_agreement_has_an_interval_and_one_label_has_no_coefficient(function):
    result = function(np.tile(np.arange(20) % 2, (2, 1)).T, np.arange(20))
    assert 0.5 < result.low < 0.9 and result.value == result.high == pytest.approx(1)
    assert function(np.array([[1, 1], [1, 1], [0, -1]]), np.arange(3)) == (2, None, None, None)
