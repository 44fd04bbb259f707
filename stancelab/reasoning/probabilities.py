"""Label probabilities from the log-probabilities of a reply's final tokens."""

import math
from collections.abc import Mapping

from stancelab.llm.messages import TokenLogprobs

MAX_UNLISTED_SHARE = 0.2
"""The largest share of the labels' probability that those outside the top candidates may have, for there to be any."""

_ROUNDING_ERROR = 1e-7
_MARKUP = " \n\t*_`\"'[(<:"


def compute_label_probabilities(
    logprobs: TokenLogprobs, verdict: str, spellings: Mapping[str, str]
) -> dict[str, float] | None:
    """Return each label's probability at the position of the verdict, or None if `logprobs` does not determine it.

    A label may span several tokens and have several tokenizations, so every candidate that is a prefix of a label
    counts toward it. If the generated token is a prefix of several labels, the next position divides its probability.

    A label that no candidate matches is not impossible: it is at most as likely as the last candidate. It gets half of
    that bound, and there are no probabilities if such labels could exceed `MAX_UNLISTED_SHARE`.

    Args:
        logprobs: The final tokens of the reply, with their candidates.
        verdict: The label that was parsed from the reply.
        spellings: The label of each case-folded spelling.
    """
    spellings = {spelling.strip(_MARKUP + "])"): label for spelling, label in spellings.items()}
    verdict_spellings = [spelling for spelling, label in spellings.items() if label == verdict]
    start = _find_verdict_start([token.casefold() for token, _ in logprobs], verdict_spellings)
    if start is None:
        return None
    masses = dict.fromkeys(spellings.values(), 0.0)
    prefix, prefix_probability, unlisted_bound = "", 1.0, 0.0
    for position in range(start, len(logprobs)):
        generated_token, candidates = logprobs[position]
        unlisted_bound += prefix_probability * _bound_unlisted_probability(generated_token, candidates)
        ambiguous_probability = 0.0
        for token, logprob in candidates.items():
            labels = _match_labels(prefix + token.casefold(), spellings)
            if token == generated_token and len(labels) > 1 and position + 1 < len(logprobs):
                ambiguous_probability = math.exp(logprob)
                continue
            for label in labels:
                masses[label] += prefix_probability * math.exp(logprob) / len(labels)
        if not ambiguous_probability:
            break
        prefix += generated_token.casefold()
        prefix_probability *= ambiguous_probability
    is_inside_sentence = start > 0 and logprobs[start - 1][0].rstrip(" ")[-1:].isalnum()
    if is_inside_sentence and sum(map(bool, masses.values())) == 1:
        return None  # As in "takes a neutral stance", where the grammar excludes the other labels.
    return _normalize_masses(masses, unlisted_bound)


def _bound_unlisted_probability(generated_token: str, candidates: Mapping[str, float]) -> float:
    """Return an upper bound on the probability of a token that is not among `candidates`.

    A constrained token is listed even if it is not a top candidate, so it sets no bound. Without any other, the server
    has reported its greedy choice and not the model's distribution.
    """
    alternatives = [math.exp(logprob) for token, logprob in candidates.items() if token != generated_token]
    if not any(alternatives):
        return 1.0
    remainder = 1 - sum(map(math.exp, candidates.values()))
    return min(*alternatives, max(remainder, _ROUNDING_ERROR))


def _normalize_masses(masses: dict[str, float], unlisted_bound: float) -> dict[str, float] | None:
    listed_mass = sum(masses.values())
    max_unlisted_mass = unlisted_bound * sum(not mass for mass in masses.values())
    if not listed_mass or max_unlisted_mass > MAX_UNLISTED_SHARE * (listed_mass + max_unlisted_mass):
        return None
    total_mass = listed_mass + max_unlisted_mass / 2
    return {label: (mass or unlisted_bound / 2) / total_mass for label, mass in masses.items()}


def _find_verdict_start(tokens: list[str], verdict_spellings: list[str]) -> int | None:
    """Return the index of the last token at which a spelling of the verdict starts as a whole word."""
    for index in reversed(range(len(tokens))):
        is_inside_word = index > 0 and tokens[index - 1][-1:].isalnum() and tokens[index][:1].isalnum()
        if is_inside_word or not tokens[index].strip(_MARKUP):
            continue
        suffix = "".join(tokens[index:]).lstrip(_MARKUP)
        for spelling in verdict_spellings:
            if suffix.startswith(spelling) and not suffix.removeprefix(spelling)[:1].isalnum():
                return index
    return None


def _match_labels(text: str, spellings: Mapping[str, str]) -> set[str]:
    """Return the labels that have a spelling which `text` begins or completes."""
    prefix = text.lstrip(_MARKUP)
    word = prefix.rstrip(_MARKUP + "]).,")
    return {
        label for spelling, label in spellings.items() if prefix and (spelling.startswith(prefix) or spelling == word)
    }
