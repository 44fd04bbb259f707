"""Derive a hypothesis for each label of a codebook, for a natural language inference (NLI) model to test."""

import re

from stancelab.data.codebook import Codebook, Label
from stancelab.utils.errors import InputError

FAVOR_LABELS = {"favor", "favour", "support", "supports", "pro", "for", "agree", "in favor", "in favour"}
AGAINST_LABELS = {"against", "oppose", "opposes", "refute", "refutes", "con", "anti", "deny", "disagree"}
NEUTRAL_LABELS = {"neutral", "none", "neither", "no stance", "other", "unrelated", "comment", "unclear"}
FAVOR_HYPOTHESIS = "The author of this text supports {target}."
AGAINST_HYPOTHESIS = "The author of this text opposes {target}."

_TARGET_MENTION = re.compile(r"\bthe target\b", re.IGNORECASE)
_FIRST_VERB = re.compile(r"(?!(?:this|posts|tweets|texts|memes)\b)[a-z]+s\b", re.IGNORECASE)


def create_hypotheses(codebook: Codebook) -> dict[str, str]:
    """Return each label's hypothesis, in which `{target}` stands for a post's target.

    The first neutral label without a `hypothesis` is left out. It is the answer if no hypothesis is entailed.

    Example:
        >>> create_hypotheses(Codebook(labels={"favor": "", "mocks": "makes fun of the target", "none": ""}))
        {'favor': 'The author of this text supports {target}.', 'mocks': 'This text makes fun of {target}.'}
    """
    neutral_names = [
        name
        for name, label in codebook.labels.items()
        if not label.hypothesis and _is_one_of(NEUTRAL_LABELS, name, label)
    ]
    hypotheses = {
        name: _create_hypothesis(name, label) for name, label in codebook.labels.items() if [name] != neutral_names[:1]
    }
    names_by_hypothesis: dict[str, str] = {}
    for name, hypothesis in hypotheses.items():
        if (other_name := names_by_hypothesis.setdefault(hypothesis, name)) != name:
            raise InputError(
                f"The labels {other_name!r} and {name!r} have the same hypothesis, {hypothesis!r}. "
                "Give one of them its own `hypothesis` in the codebook."
            )
    return hypotheses


def fill_target(hypothesis: str, target: str) -> str:
    return hypothesis.replace("{target}", target.rstrip("."))


def _is_one_of(known_names: set[str], name: str, label: Label) -> bool:
    """Return whether the label's name is one of `known_names`. A code such as `1` is known by its spellings."""
    spellings = [name] if any(map(str.isalpha, name)) else label.spellings
    return any(spelling.casefold() in known_names for spelling in spellings)


def _create_hypothesis(name: str, label: Label) -> str:
    if label.hypothesis:
        return label.hypothesis
    if not label.definition or _TARGET_MENTION.search(label.definition):
        if _is_one_of(FAVOR_LABELS, name, label):
            return FAVOR_HYPOTHESIS
        if _is_one_of(AGAINST_LABELS, name, label):
            return AGAINST_HYPOTHESIS
    if not label.definition:
        return f"The stance of this text on {{target}} is {name}."
    sentence = _TARGET_MENTION.sub("{target}", label.definition.strip().rstrip("."))
    if _FIRST_VERB.match(sentence):
        return f"This text {sentence[0].lower()}{sentence[1:]}."
    return f"{sentence[0].upper()}{sentence[1:]}."
