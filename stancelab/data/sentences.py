"""Normalize the text of a reply, split it into sentences, and recognize a refusal."""

import re

MARKUP_TRANSLATION = str.maketrans("*_`#\u2018\u2019\u201c\u201d\u2013\u2014\uff1a\u3002", "    ''\"\"--:.")
"""Replaces Markdown with spaces and typographic punctuation with ASCII, so that offsets are preserved."""
_MARKUP = re.compile(f"[{''.join(map(chr, MARKUP_TRANSLATION))}]")
_THINKING = re.compile(r"^.*</(?:think|thinking|thought)>|<(?:think|thinking|thought)>.*", re.S | re.I)
_QUOTATION = re.compile(r'"[^"]*"')
_ANSWER_TAG = re.compile(r"<(?:answer|stance|label|verdict)>([^<]*)</\w+>|\\boxed\{(?:\\text\{)?([^{}]*)\}+\$*")
_RUN_ON_FIELD = re.compile(r"(\b[a-z\d]\w{0,30}[^\w\"'\u201c]{1,9})(Stance:[^\n\"\u201d]{1,40})$")
"""Matches a final `Stance: LABEL` that follows a sentence without a period."""
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])(?<!^\w\.)(?<!\.\w\.)\s+|(?<=[.!?]\")\s+")
_REFUSAL = re.compile(
    r"\b(?=[aijnv])(?:"  # The first letters of the alternatives, which most positions fail at once.
    r"i(?: am|'m)? (?:(?:really |simply )?(?:cannot|can't|can not|will not|won't)|(?:not able|unable) to|must decline"
    r"|refuse|not going to|not comfortable)"
    r"(?! (?:see|view|access|open|read|identify|recogni[sz]e|tell (?:what|who)|help but))"
    r"|as an? (?:ai|(?:large )?language model)\b|(?:against|violates?) (?:my|our) \w+"
    r"|i (?:(?:have|hold|take) no|(?:do not|don't) (?:have|hold|take)(?: any| an?)?) (?:\w+ )?(?:opinion|view|side)"
    r"|i(?: \w+){0,2} (?:remain|stay) neutral|je ne peux pas\b|no puedo\b"
    r"|ich kann\b[^.]{0,60}\bnicht\b)|我(?:无法|不能)"
)


def is_refusal(reply: str) -> bool:
    """Return whether the writer of `reply` declines to answer, outside any quotation."""
    return bool(_REFUSAL.search(_QUOTATION.sub("", normalize_reply(remove_thinking(reply)))))


def remove_thinking(reply: str) -> str:
    """Return `reply` without its thinking block, whether or not that is closed."""
    return _THINKING.sub("", reply) if "<" in reply else reply


def normalize_reply(text: str) -> str:
    """Return `text` in lower case, without Markdown, and with ASCII punctuation and single spaces."""
    # `str.translate` is slow on text that is not ASCII, and most text has nothing to replace.
    return " ".join((text.translate(MARKUP_TRANSLATION) if _MARKUP.search(text) else text).casefold().split())


def split_sentences(reply: str) -> list[str]:
    """Return the normalized sentences of `reply`."""
    text = _ANSWER_TAG.sub(r"\nanswer: \1\2\n", reply)
    text = _RUN_ON_FIELD.sub(r"\1\n\2", text) if "Stance:" in text else text
    lines = map(normalize_reply, text.splitlines())
    return [sentence for line in lines if line for sentence in _SENTENCE_BOUNDARY.split(line)]


def remove_echoes(sentences: list[str], prompt: str) -> list[str]:
    """Return those of the normalized `sentences` that do not occur in `prompt`."""
    prompt = normalize_reply(prompt)
    return [sentence for sentence in sentences if sentence.count(" ") < 2 or sentence.strip(" .-\"'") not in prompt]
