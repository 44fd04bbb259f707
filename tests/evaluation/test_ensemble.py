import numpy as np
import pytest
from scipy.special import softmax

from stancelab.evaluation.ensemble import EnsembleRule


@pytest.mark.parametrize(("rule", "expected"), [("confident", [1, 0, 0]), ("llm", [1, 1, 0])])
def test_unfitted_rule_selects_the_model_or_the_votes(rule, expected):
    probabilities = np.array([[0.7, 0.2, 0.1]] * 3)
    votes = np.array([[0.2, 0.8, 0], [0.4, 0.6, 0], [0, 0, 0]])
    assert EnsembleRule(name=rule).predict_proba(probabilities, votes).argmax(1).tolist() == expected


def test_weighted_rule_corrects_an_llm_that_always_swaps_two_labels():
    rng = np.random.default_rng(0)
    gold, probabilities = rng.integers(0, 3, 200), softmax(rng.normal(size=(200, 3)), 1)
    votes = np.eye(3)[[1, 0, 2]][gold]
    rule = EnsembleRule.fit(probabilities, votes, gold, group_count=200)
    assert (rule.predict_proba(probabilities, votes).argmax(1) == gold).all()
