"""The grammar of the forms in which a reply states a label. All patterns match normalized, lower-case text."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

MAX_CONTEXT_LENGTH = 400
"""The number of characters on each side of a label that are inspected, which keeps the parsing time linear."""

_NOUN = r"(?:author|writer|poster|user|speaker|post|tweet|text|statement|message|comment|meme|article|piece|sentence)"
_SUBJECT = rf"(?:the|this) {_NOUN}(?: of (?:the|this) {_NOUN}|'s {_NOUN})?"
_ADVERBS = r"(?:(?:clearly|(?:most )?likely|probably|definitely|therefore|thus|overall|strongly|firmly|really) )*"
_CONNECTIVE = r"(?:therefore|thus|hence|so|overall|ultimately|in conclusion|in summary|on balance)"
_PRIMARY_KEY = r"(?:stance|verdict|answer|haltung|antwort|réponse|postura|respuesta|立场|答案)"
_KEY = rf"(?:{_PRIMARY_KEY}|label|classification|prediction|conclusion|category|rating|score|position)"
_KEY_PHRASE = (
    rf"(?:(?:the|my(?! stance| position)|its|their|{_SUBJECT}'s) )?"
    rf"(?:(?:final|overall|predicted|correct|best|most \w+) )?(?P<key>{_KEY})"
    rf"(?: label)?(?: here| (?:of|(?:expressed |taken )?(?:in|by)) {_SUBJECT})?"
    r"(?P<target> (?:towards?|on|regarding|about|with regards? to)(?: [^\s,;:]+){1,8}?)?"
)
_OPENERS = r"[\s\"'(\[<{]*"
_VALUE_START = rf"{_OPENERS}{_ADVERBS}(?:one of |in |an? )?{_OPENERS}"
_COPULA = (
    rf" {_ADVERBS}(?:is|would be|(?:appears|seems) to be"
    r"|(?:can|should|is best|is) (?:be )?(?:classified|labell?ed|rated) as):?"
)

# These patterns match the text before a label.
_FIELD = re.compile(rf"[\W\d]*?{_KEY_PHRASE}[\"']? ?(?:[:=]| -)")
_VALUE_PREFIX = re.compile(_VALUE_START)
_BARE_PREFIX = re.compile(rf"[-\s]*(?:{_CONNECTIVE}[,:]? )?{_OPENERS}(?:in |option )?{_OPENERS}")
_DECLARATION = re.compile(
    rf"\b(?:{_KEY_PHRASE}(?:{_COPULA}|[\"']?:)"
    rf"|(?:i|we)(?: would|'d| will)? (?:(?:choose|select|pick|say|go with)"
    r"|(?:rate|label|classify|categori[sz]e|score|give)"
    rf"(?: (?:it|this(?: one)?|(?:{_SUBJECT}(?:'s stance)?)|(?:its|the) stance))?(?: as)?)){_VALUE_START}$"
)
_DESCRIPTION = re.compile(
    rf"\b(?:{_SUBJECT}|(?P<pronoun>it|this))"
    rf"(?:(?P<copula>{_COPULA}){_VALUE_START}|(?P<noun_phrase> (?:takes|has|expresses) an? {_OPENERS})| {_ADVERBS})$"
)
_CLAUSE_BOUNDARY = re.compile(rf"[,;:] |\b(?:{_CONNECTIVE}|but),? ")
_ASSERTION = re.compile(
    r"[-\s]*|.*\b(?:clear|evident|apparent|the case|it (?:appears|seems)|concluded?|infer(?:red)?"
    r"|show(?:s|ing)|suggest(?:s|ing)"
    r"|indicat(?:es|ing)|impl(?:ies|ying)|mean(?:s|ing)|i(?: would)? (?:think|believe|say))(?: that)? "
)
_QUALIFIED_CLAUSE = re.compile(
    r"n't\b|\b(?:not|no(?! doubt)|never|neither|nor|cannot|hardly|nothing|may|might|could|perhaps|maybe|wrong(?:ly)?"
    r"|some|others|many|critics|people|who|says?(?<!i say)(?<!would say)|claims?)\b"
)
_QUALIFIED_SENTENCE = re.compile(
    r"\b(?:if|unless|whether|otherwise|at first|initially|first guess|on the surface|literally|according to)\b"
    r"|^(?:(?:to|for) )?(?:some|others|many|critics)\b"
    r"|\b(?:says?|said|claims?|writes|argues)[,:] (?!so\b|therefore\b)"
)
_QUALIFIED_TAG = re.compile(
    r"(?:(?:n't|\b(?:not|never|neither|nor|cannot|than|instead of|anything but))(?: \S+){0,2}"
    r"|\b(?:may|might|could|if|whether|unclear|not clear|who)\b[^,;]*) $"
)

# These patterns match the text after a label.
_CLOSERS = r"[\"')\]>}]*"
_ALTERNATIVE = re.compile(
    rf"{_CLOSERS} ?(?:,|/|\||-|\(|,? ?\b(?:or|nor|and|to|vs\.?) ){_OPENERS}(?:in |an? )?{_OPENERS}"
)
_REPETITION = re.compile(rf"{_CLOSERS}(?:[.,:]| -)?{_OPENERS}(?:in )?")
_SCALE = re.compile(r" ?(?:/|out of) ?\d+")
_RETRACTION = re.compile(rf"{_CLOSERS}(?:\?|[ ,(-]+(?:if|when|unless|or)\b| (?:is|does|would) ?(?:not|n't))")
_PHRASE_END = re.compile(
    rf"{_CLOSERS}(?: ?(?:$|[.,;:!(\[]|- )| (?:towards?|on|about|regarding|with|to|because|since|as|given|here)\b)"
    r"|[\"'\])]"
)
_NEGATIVE_VALUE = r"\"?(?:\.?\d|(?:no|false|null|n/a)\b)"
_BARE_END = re.compile(rf"{_CLOSERS}(?: ?(?:$|[.,;!(]|- |: (?!{_NEGATIVE_VALUE}))| (?:because|since)\b)")
_OTHER_OBJECT = re.compile(r" (?:my|our|its|nothing|this (?:claim|point|view)|the (?:rules|law|guidelines))\b")
_REVERSING_OBJECT = re.compile(
    r"[\"']?(?: of| to)? (?:(?!because|since|as |given)[\w'-]+ ){0,3}?(?:anti-|no\b|those\b|people\b|anyone\b|critics\b"
    r"|(?:ban|bann|cancel|cancell|abolish|abolit|end|stop|stopp|repeal|restrict|limit|cut|cutt|remov|clos|reduc|block"
    r"|defund|outlaw|prohibit|scrap|scrapp|eliminat|criminali[sz]|boycott|reject|oppos|oppon|attack|deni|deny)"
    r"(?:e?s|ents?|al|ing|ure|(?:at|it|t)?ions?)?\b)"
    r"|[^.;:]*?\b(?:and|while) (?:\w+ly )?(?:loves|likes|wants|prefers|praises|backs|welcomes|hates|dislikes|rejects)\b"
)
"""Matches an object, such as `banning trams`, toward which the stance may be the opposite of that toward the target."""
_WORD = re.compile(r"\w+")
_PREPOSITIONS = frozenset({"against", "for", "pro", "anti", "contra"})
_FUNCTION_WORDS = frozenset({"no", "none", "not", "other"})


class Form(Enum):
    """How a label is stated."""

    DECLARATION = auto()
    """`The stance is favor`, `I would rate it "2"` or `[NO]`."""
    BARE = auto()
    """A sentence that starts with the label, such as `3 (neutral)`."""
    DESCRIPTION = auto()
    """`The author is in favor of trams`."""
    VERB = auto()
    """`The post opposes the plan`."""


@dataclass(frozen=True)
class Field:
    """A sentence of the form `KEY: VALUE`.

    Attributes:
        value: The text after the colon.
        is_primary: Whether the key is `stance` or a synonym, and not a weaker one such as `score`.
        has_target: Whether the key names a target, as in `Stance toward trams`.
    """

    value: str
    is_primary: bool
    has_target: bool


@dataclass(frozen=True)
class Mention:
    """A sentence, divided at a label. Repetitions such as `[NO] against` are one mention."""

    label: str
    prefix: str
    word: str
    suffix: str
    is_tag: bool
    """Whether the label is in square brackets."""
    is_symbol: bool
    """Whether the label is written as a number or a single character, which has other uses in prose."""

    @property
    def ends_phrase(self) -> bool:
        """Whether the label is a complete phrase, unlike `no` in `no longer clear`."""
        takes_of = self.prefix.rstrip("\"'[").endswith("in ") or bool(re.search(r"^in[ -]|ive$", self.word))
        takes_object = self.word in _PREPOSITIONS or (takes_of and self.suffix.startswith(" of "))
        return bool(_PHRASE_END.match(self.suffix) or (takes_object and not _OTHER_OBJECT.match(self.suffix)))

    @property
    def is_value(self) -> bool:
        """Whether the mention starts a text that is known to be an answer, such as a field's value."""
        is_ambiguous = self.is_symbol or self.word in _FUNCTION_WORDS
        return bool(_VALUE_PREFIX.fullmatch(self.prefix)) and (self.ends_phrase or not is_ambiguous)

    def get_form(self) -> Form | None:
        """Return the form in which the sentence states the label, or None if it only mentions it."""
        if self.suffix.endswith("?") or (not self.is_tag and self._has_reversing_object()):
            return None
        if _BARE_PREFIX.fullmatch(self.prefix) and self._is_bare():
            return Form.BARE
        if self.is_tag and not self.is_symbol:
            return None if _QUALIFIED_TAG.search(self.prefix.rstrip("[")) else Form.DECLARATION
        if (match := _DECLARATION.search(self.prefix)) and self._is_asserted(match.start()):
            return Form.DECLARATION if self.ends_phrase else None
        if self.is_symbol or not (match := _DESCRIPTION.search(self.prefix)) or not self._is_asserted(match.start()):
            return None
        if match["pronoun"] and match.start() and not re.search(rf"\b{_CONNECTIVE},? $", self.prefix[: match.start()]):
            return None
        if match["copula"]:
            return Form.DESCRIPTION if self.ends_phrase else None
        if match["noun_phrase"]:
            return Form.DESCRIPTION if self.suffix.lstrip("\"'").startswith(" stance") else None
        is_verb = self.word.endswith("s") and not match["pronoun"] and not _OTHER_OBJECT.match(self.suffix)
        return Form.VERB if is_verb else None

    def _has_reversing_object(self) -> bool:
        takes_object = self.word in _PREPOSITIONS or self.word.endswith("s") or self.suffix.startswith((" of ", " to "))
        return takes_object and bool(_REVERSING_OBJECT.match(self.suffix))

    def _is_bare(self) -> bool:
        if (
            self.is_symbol
            and self.word.isdigit()
            and re.match(r"[.),] (?!because|since)", self.suffix)
            and "(" not in self.prefix
        ):
            return False  # The number of a list item.
        is_complement = self.prefix.endswith("in ") and self.suffix.startswith(" of ") and "," not in self.suffix
        return is_complement or self.is_tag or bool(_BARE_END.match(self.suffix))

    def _is_asserted(self, start: int) -> bool:
        """Return whether the writer asserts the statement at `start`, without negation, doubt or attribution."""
        clause = _CLAUSE_BOUNDARY.split(self.prefix[:start])[-1]
        return bool(
            _ASSERTION.fullmatch(clause)
            and not _QUALIFIED_CLAUSE.search(clause)
            and not _QUALIFIED_SENTENCE.search(self.prefix)
            and self.prefix[:start].count('"') % 2 == 0
        )


def parse_field(sentence: str) -> Field | None:
    """Return `sentence` as a field, or None if it is not one."""
    if not (match := _FIELD.match(sentence)):
        return None
    is_primary = bool(re.fullmatch(_PRIMARY_KEY, match["key"])) or "final " in match[0]
    return Field(sentence[match.end() :].strip(), is_primary, bool(match["target"]))


def create_word_pattern(words: Iterable[str]) -> str:
    """Return a regular expression that matches any of `words` as a whole word."""
    alternatives = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    return rf"(?<![\w-])(?:{alternatives})(?![\w-]|\.\d)"


class MentionFinder:
    """Find the labels in a sentence.

    Args:
        label_by_word: The label of each word or phrase.
        label_by_letter: The label of each lower-case letter, if the prompt offered letters.
    """

    def __init__(self, label_by_word: Mapping[str, str], label_by_letter: Mapping[str, str]) -> None:
        self._labels = {**label_by_letter, **label_by_word}
        self._letters = label_by_letter.keys() - label_by_word.keys()
        # A letter must end a phrase, which excludes the article "a".
        letters = rf"|(?<![\w'-])[{''.join(self._letters)}](?=$|[.,:;)\]\"/]|'\W| [(-]| or )" if self._letters else ""
        self.pattern = re.compile(create_word_pattern(label_by_word) + letters)
        self._first_words = {match[0] if (match := _WORD.search(text)) else "" for text in self._labels}

    def may_have_mentions(self, text: str) -> bool:
        """Return False if no sentence of `text` can mention a label. This is several times faster than the pattern."""
        return "" in self._first_words or not self._first_words.isdisjoint(_WORD.findall(text))

    def find_mentions(self, sentence: str) -> list[Mention]:
        """Return the mentions in `sentence`, without those that are retracted or listed as alternatives."""
        groups: list[list[re.Match[str]]] = []
        for match in self.pattern.finditer(sentence):
            if groups and self._is_repetition(groups[-1][-1], match):
                groups[-1].append(match)
            else:
                groups.append([match])
        if not groups:
            return []
        listed_indices = {
            index + offset
            for index in range(len(groups) - 1)
            if self._are_alternatives(groups[index][-1], groups[index + 1][0])
            for offset in (0, 1)
        }
        mentions = (self._create_mention(group) for index, group in enumerate(groups) if index not in listed_indices)
        return [mention for mention in mentions if not _RETRACTION.match(mention.suffix)]

    def get_label(self, word: str) -> str:
        return self._labels[word]

    def _is_repetition(self, first: re.Match[str], second: re.Match[str]) -> bool:
        """Return whether `second` repeats `first`, or names the label that the letter `first` stands for."""
        is_same = self._labels[first[0]] == self._labels[second[0]]
        is_named_letter = first[0] in self._letters and second[0] not in self._letters
        return (is_same or is_named_letter) and bool(_REPETITION.fullmatch(first.string, first.end(), second.start()))

    def _are_alternatives(self, first: re.Match[str], second: re.Match[str]) -> bool:
        sentence = first.string
        is_scale = (
            first[0].isdecimal()
            and second[0] == max(filter(str.isdecimal, self._labels), key=int)
            and _SCALE.match(sentence, first.end())
        )
        is_gloss = sentence[first.end() : second.start()].strip(" ]") == "(" and sentence.startswith(" ", second.end())
        return not (is_scale or is_gloss) and bool(_ALTERNATIVE.fullmatch(sentence, first.end(), second.start()))

    def _create_mention(self, group: list[re.Match[str]]) -> Mention:
        sentence, start, end = group[0].string, group[0].start(), group[-1].end()
        if group[-1][0].isdigit() and (scale := _SCALE.match(sentence, end)):
            end = scale.end()
        return Mention(
            label=self._labels[group[-1][0]],
            prefix=sentence[max(0, start - MAX_CONTEXT_LENGTH) : start],
            word=group[-1][0],
            suffix=sentence[end : end + MAX_CONTEXT_LENGTH],
            is_tag=any("[" in sentence[max(0, match.start() - 1) : match.start() + 1] for match in group),
            is_symbol=all(len(match[0]) < 2 or not any(map(str.isalpha, match[0])) for match in group),
        )
