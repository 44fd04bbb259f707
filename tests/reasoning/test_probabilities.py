import math

import pytest

from stancelab import Codebook
from stancelab.data.verdicts import VerdictParser
from stancelab.reasoning.probabilities import compute_label_probabilities


def compute_logprobs(probabilities):
    return {token: math.log(probability) for token, probability in probabilities.items()}


def test_every_prefix_of_a_label_counts_toward_it():
    spellings = VerdictParser(Codebook(labels=dict.fromkeys(("support", "oppose", "neutral"), ""))).forms
    candidates = {" Opp": 0.4, " O": 0.1, " Supp": 0.1, " support": 0.1, " Ne": 0.1, " The": 0.2}
    logprobs = [("Stance", {"Stance": 0}), (":", {":": 0}), (" Opp", compute_logprobs(candidates)), ("ose", {"ose": 0})]
    expected = {"oppose": 5 / 8, "support": 2 / 8, "neutral": 1 / 8}
    assert compute_label_probabilities(logprobs, "oppose", spellings) == pytest.approx(expected)
    assert compute_label_probabilities(logprobs, "neutral", spellings) is None


def test_ambiguous_first_token_is_divided_by_the_next_position():
    logprobs = [("N", compute_logprobs({"N": 0.8, "Yes": 0.2})), ("o", compute_logprobs({"o": 0.75, "eutral": 0.25}))]
    spellings = {label: label for label in ("no", "neutral", "yes")}
    expected = {"no": 0.6, "neutral": 0.2, "yes": 0.2}
    assert compute_label_probabilities(logprobs, "no", spellings) == pytest.approx(expected)


@pytest.mark.parametrize(
    "candidates",
    [
        {"no": 0.05, "I": 0.21, "You": 0.05, "The": 0.048, "To": 0.04},
        {"no": 0.001, "I": 0.6, "You": 0.3},
        {"no": 1.0},
        {"no": 1.0, "yes": 0.0},
    ],
    ids=["flat distribution", "constrained token", "no alternative", "greedy distribution"],
)
def test_candidates_that_do_not_bound_the_other_labels_give_no_probabilities(candidates):
    logprobs = {token: math.log(probability) if probability else -9999 for token, probability in candidates.items()}
    assert compute_label_probabilities([("no", logprobs)], "no", {"no": "no", "yes": "yes"}) is None


def test_unlisted_label_is_unlikely_but_not_impossible():
    logprobs = [("no", compute_logprobs({"no": 0.99, "The": 0.002}))]
    probabilities = compute_label_probabilities(logprobs, "no", {"no": "no", "yes": "yes"})
    assert probabilities == pytest.approx({"no": 0.99 / 0.991, "yes": 0.001 / 0.991})


def test_label_inside_a_sentence_needs_another_label_among_its_candidates():
    spellings = {"neutral": "neutral", "favor": "favor"}
    candidates = compute_logprobs({" neutral": 0.7, " positive": 0.2, " The": 0.002})
    sentence = [("takes a", {"takes a": 0})]
    assert compute_label_probabilities([*sentence, (" neutral", candidates)], "neutral", spellings) is None
    candidates[" favor"] = math.log(0.05)
    probabilities = compute_label_probabilities([*sentence, (" neutral", candidates)], "neutral", spellings)
    assert probabilities == pytest.approx({"neutral": 14 / 15, "favor": 1 / 15})
