"""Parse the label that an LLM's reply states as its verdict. A label is never inferred from prose."""

import re
from collections.abc import Container, Mapping
from string import ascii_uppercase

import orjson

from stancelab.data.codebook import Codebook
from stancelab.data.sentences import (
    MARKUP_TRANSLATION,
    is_refusal,
    normalize_reply,
    remove_echoes,
    remove_thinking,
    split_sentences,
)
from stancelab.data.statements import Form, Mention, MentionFinder, create_word_pattern, parse_field

NO_VERDICT = "Stance: not given"

_SPELLING_VARIANTS = {"favor": ["favour"], "favour": ["favor"]}
_HEADING = re.compile(r"(?:final )?(?:stance|verdict|answer)")
_JSON_KEYS = ("stance", "verdict", "answer", "label", "prediction", "classification")
_COMPLETE_TEXT = re.compile(r"[.!?)\]][\"']*$")
_DANGLING_WORD = re.compile(r"(?:[,;:(-]|\b(?:the|an?|of|and|or|that|which|because|as|since|to|with|is|in))$")
_CONTRAST = re.compile(
    r"\b(?:but|however|yet|actually|wait|in fact|at first|on reflection|sarcas\w+|iron(?:y|ic\w*))\b|[a-z], not "
)
_CLAUSE_START = (
    r"(?:^|[,;] |\b(?:and|or|while|so) )(?:(?:\w+ ){0,2}(?:is|are|seems to) |it |the \w+ )?(?:\w+ly )?(?:in )?"
)


def get_choices(codebook: Codebook) -> dict[str, str]:
    """Return the label for each answer that an LLM is asked to choose from.

    The answers are the labels themselves, unless two share their first two characters. A reply's first token could
    not distinguish those, so all the answers are then letters.
    """
    names = codebook.names if codebook.is_self_describing else []
    if len({name[:2].casefold() for name in names}) == len(names) or len(names) > len(ascii_uppercase):
        return {name: name for name in names}
    return dict(zip(ascii_uppercase, names, strict=False))


def _list_inflections(word: str) -> list[str]:
    if not word.isalpha() or len(word) <= 3:
        return []
    stem = word.removesuffix("e")
    return [f"{word}s", *(stem + suffix for suffix in ("ed", "ing", "ive", "able", "ition"))]


def _get_json_value(reply: str, spellings: Container[str]) -> str | None:
    """Return the verdict's value if `reply` is a JSON object, possibly in a code fence, that has one.

    If its keys are labels, the value is the only label that is true, or else empty.
    """
    try:
        content = orjson.loads(reply.strip().strip("`").removeprefix("json"))
        values = {key.casefold(): value for key, value in content.items()}
    except ValueError, AttributeError:
        return None
    if key := next((key for key in _JSON_KEYS if key in values), None):
        return str(values[key])
    if not (labels := [key for key in values if key in spellings]):
        return None
    true_labels = [label for label in labels if values[label] is True]
    return true_labels[0] if len(true_labels) == 1 else ""


def _get_only_label(mentions: list[Mention]) -> str | None:
    return mentions[0].label if len({mention.label for mention in mentions}) == 1 else None


class VerdictParser:
    """Read the label that a reply states.

    The stated forms are, in order of precedence:

    1. A JSON value, or the last field such as `Stance: favor`.
    2. The label alone (`3 (neutral)`), in brackets, or declared (`The stance is favor`, `I would rate it "2"`).
    3. A description of the post or its author (`The author is in favor of trams`) that the reply does not qualify.

    A label that is negated, hypothetical, quoted from someone else or one of several has no effect, and statements
    that contradict each other give no verdict. In a reply that is cut off, only a field or the first sentence counts.

    Args:
        codebook: The labels and their spellings.
        allow_letters: Whether the prompt offered the choices of `get_choices`, which may be letters.

    Example:
        >>> parser = VerdictParser(Codebook(labels={"favor": "", "against": ""}))
        >>> parser.parse("The author is in favor of trams."), parser.parse("That goes against my guidelines.")
        ('favor', None)
    """

    def __init__(self, codebook: Codebook, allow_letters: bool = True) -> None:
        self.codebook = codebook
        self._label_by_letter = {
            choice.lower(): name for choice, name in get_choices(codebook).items() if allow_letters and choice != name
        }
        spellings = {normalize_reply(spelling): name for spelling, name in codebook.spellings.items()}
        variants = {variant: name for word, name in spellings.items() for variant in _SPELLING_VARIANTS.get(word, ())}
        words = variants | spellings
        self._label_by_word = {form: name for word, name in words.items() for form in _list_inflections(word)} | words
        self._label_by_word.pop("", None)
        unhyphenated = {re.sub(r"(?<=[a-z])-", " ", word): name for word, name in words.items() if word}
        self._finder = MentionFinder(unhyphenated | self._label_by_word, self._label_by_letter)
        self._clause_pattern = re.compile(rf"{_CLAUSE_START}({self._finder.pattern.pattern})")
        self._label_by_last_line = {f"stance: {name.casefold()}": name for name in codebook.names}
        self._label_by_reply: dict[str, str | None] = {}

    @property
    def forms(self) -> Mapping[str, str]:
        """The label for each lower-case form that a verdict may take."""
        return self._label_by_letter or self.codebook.spellings

    def parse(self, reply: str, prompt: str = "", cut_off: bool = False) -> str | None:
        """Return the label that `reply` states.

        Args:
            reply: The LLM's reply.
            prompt: The prompt, whose sentences are ignored if the reply repeats them.
            cut_off: Whether the reply is known to be truncated. A reply that ends in mid-sentence is treated as such.

        Returns:
            The label's name, or None if the reply has no verdict.
        """
        reply = remove_thinking(reply)
        if label := self._parse_last_line(reply) or self.codebook.spellings.get(reply.casefold()):
            return label
        if "{" in reply and (value := _get_json_value(reply, self._label_by_word)) is not None:
            return self._parse_value(normalize_reply(value))
        return self._parse_prose(reply, prompt, cut_off)

    def _parse_prose(self, reply: str, prompt: str, cut_off: bool) -> str | None:
        """Apply the grammar. A result that neither `prompt` nor `cut_off` affects is memoized for `append_verdict`."""
        if not (prompt or cut_off) and reply in self._label_by_reply:
            return self._label_by_reply[reply]
        label, has_echoes = None, False
        if self._finder.may_have_mentions(normalize_reply(reply)):
            sentences = split_sentences(reply)
            own_sentences = remove_echoes(sentences, prompt)
            label, has_echoes = self._parse_sentences(own_sentences, cut_off), own_sentences != sentences
        if not (has_echoes or cut_off):
            self._label_by_reply[reply] = label
        return label

    def _parse_last_line(self, reply: str) -> str | None:
        """Parse the requested format, which most replies have, without the cost of the grammar."""
        return self._label_by_last_line.get(reply.rpartition("\n")[2].rpartition(". ")[2].casefold())

    def _parse_value(self, value: str) -> str | None:
        mentions = self._finder.find_mentions(value)
        return mentions[0].label if mentions and mentions[0].is_value else None

    def _parse_sentences(self, sentences: list[str], cut_off: bool) -> str | None:
        labels_by_rank: dict[tuple[bool, bool], list[str]] = {}
        start = 0
        for index, sentence in enumerate(sentences):
            if not (field := parse_field(f"{sentence}:" if _HEADING.fullmatch(sentence) else sentence)):
                continue
            if label := self._parse_value(field.value or "".join(sentences[index + 1 : index + 2])):
                labels_by_rank.setdefault((field.is_primary, not field.has_target), []).append(label)
            elif field.is_primary and field.value and not field.has_target:
                labels_by_rank, start = {}, index  # `Stance: unclear` supersedes everything before it.
        if not labels_by_rank:
            return self._parse_statements(sentences[start:], cut_off)
        (_, is_for_any_target), labels = max(labels_by_rank.items())
        return labels[-1] if is_for_any_target or len(set(labels)) == 1 else None

    def _parse_statements(self, sentences: list[str], cut_off: bool) -> str | None:
        if not sentences:
            return None
        statements = [
            (index, form, mention)
            for index, sentence in enumerate(sentences)
            for mention in self._finder.find_mentions(sentence)
            if (form := mention.get_form())
        ]
        last_index = len(sentences) - 1
        ends_with_statement = any(
            index == last_index and not mention.suffix.strip("\"'") for index, _, mention in statements
        )
        cut_off = cut_off or not (
            _COMPLETE_TEXT.search(sentences[-1])
            or ends_with_statement
            or (last_index == 0 and not _DANGLING_WORD.search(sentences[0]))
        )
        explicit = [entry for entry in statements if entry[1] in (Form.BARE, Form.DECLARATION)]
        if explicit:
            is_stated = any(self._is_final(*entry, sentences, cut_off) for entry in explicit)
            return _get_only_label([mention for _, _, mention in explicit]) if is_stated else None
        if cut_off or not statements or (statements[-1][1] is Form.VERB and statements[-1][0] < last_index):
            return None
        index, _, mention = statements[0]
        if self._is_qualified(mention, sentences[index + 1 :]) or is_refusal(" ".join(sentences)):
            return None
        return _get_only_label([mention for _, _, mention in statements])

    @staticmethod
    def _is_final(index: int, form: Form, mention: Mention, sentences: list[str], cut_off: bool) -> bool:
        """Return whether an explicit statement is the answer, and not a list item or a step of the reasoning."""
        if cut_off:
            is_delimited = mention.is_tag or mention.suffix[:1] in ('"', "'") or len(sentences) > 1
            is_heading = form is Form.BARE and mention.suffix.startswith(":")
            return index == 0 and (is_delimited or form is Form.BARE) and not is_heading
        if form is not Form.BARE or mention.is_tag:
            return True
        is_alone = not mention.suffix.strip(".!\"')]")
        return index == 0 or (index == len(sentences) - 1 and (is_alone or mention.suffix.startswith(" (")))

    def _is_qualified(self, mention: Mention, later_sentences: list[str]) -> bool:
        """Return whether the text after a description contradicts it, or ascribes another label to anything."""
        return any(
            _CONTRAST.search(text)
            or any(self._finder.get_label(word) != mention.label for word in self._clause_pattern.findall(text))
            for text in (f"_{mention.suffix}", *later_sentences)
        )

    def append_verdict(self, reply: str, label: str | None) -> str:
        """Return `reply`, with a last line that states `label` if the text alone would be read differently.

        The result can be stored in a table. Its verdict does not depend on the prompt, on whether the reply was cut
        off, or on the labels that letters stand for.
        """
        if self.parse(reply) == label and not (label and self.uses_letter(reply)):
            return reply
        return f"{reply}\n{_format_label(label)}"

    def uses_letter(self, reply: str) -> bool:
        """Return whether `reply` mentions a letter, and does not end with a label's name."""
        if not self._label_by_letter or self._parse_last_line(reply):
            return False
        words = (word for sentence in split_sentences(reply) for word in self._finder.pattern.findall(sentence))
        return not self._label_by_letter.keys().isdisjoint(words)

    def format_verdict(self, reply: str) -> str:
        """Return the verdict of `reply` as `Stance: LABEL`, or `NO_VERDICT`."""
        return _format_label(self.parse(reply))

    def mask(self, text: str, mask: str = "[...]") -> str:
        """Return `text` with every mention of a label replaced by `mask`, whether or not it is the verdict."""
        # Brackets, "in ... of" and the number of words would each reveal the label, so they are masked too.
        mention = rf"(?:\bin )?\[?{create_word_pattern(self._label_by_word)}\]?(?: of\b)?"
        matches = re.finditer(rf"{mention}(?: {mention})*", text.translate(MARKUP_TRANSLATION), re.I)
        spans = [match.span() for match in matches]
        if letters := "".join(self._label_by_letter).upper():
            pattern = rf"(?:^|(?i:stance|answer|verdict)\W+(?:is\W+)?)\W*([{letters}])(?:[.):*\"]|\s*$| \()"
            spans += [match.span(1) for match in re.finditer(pattern, text, re.M)]
        for start, end in sorted(spans, reverse=True):
            text = text[:start] + mask + text[end:]
        return text


def _format_label(label: str | None) -> str:
    return f"Stance: {label}" if label else NO_VERDICT
