import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.evaluation.stacking import LogitStacker


@given(st.integers(0, 1000), st.floats(0.3, 3))
def test_stacker_recovers_the_temperature_and_ignores_noise(seed, temperature):
    rng = np.random.default_rng(seed)
    logits, noise = rng.normal(0, 1.5, (2, 4000, 3))
    gold = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    stacker = LogitStacker.fit(np.stack([logits * temperature, noise]), gold, group_count=4000)
    assert [stacker.weights[0] * temperature, stacker.weights[1]] == pytest.approx([1, 0], abs=0.12)


def test_weights_stay_closer_to_the_prior_with_fewer_groups():
    rng = np.random.default_rng(0)
    noise, gold = rng.normal(size=(1, 100, 3)), rng.integers(0, 3, 100)
    few, many = (LogitStacker.fit(noise, gold, count, prior_weights=[1.0]).weights[0] for count in (2, 100))
    assert many < few < 1
