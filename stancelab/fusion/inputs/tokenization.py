"""Join several texts into one encoder input, within a token budget."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

from stancelab.data.columns import should_keep_end

TOKENIZER_BATCH_SIZE = 1024
CHARACTERS_PER_TOKEN = 8
"""The first estimate of how much of a long text is needed. It is raised if it gives too few tokens."""
MARGIN_TOKEN_COUNT = 128
"""Cutting a text can change the tokens of the word at the cut, so this many tokens next to it are never used."""


class TextInput(NamedTuple):
    """The texts of one input, in order. Empty ones are omitted."""

    prompt: str = ""
    text: str = ""
    extras: Mapping[str, str] = {}
    """Further texts by column name, which determines the end that truncation removes."""


class TokenSequence(NamedTuple):
    ids: tuple[int, ...]
    first_segment_length: int
    """The number of IDs that belong to the first text, including its special tokens."""


def allocate_tokens(lengths: Sequence[int], budget: int) -> list[int]:
    """Divide `budget` so that short segments stay complete and long ones are truncated to the same length."""
    allocations = list(lengths)
    for rank, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        allocations[index] = min(lengths[index], budget // (len(lengths) - rank))
        budget -= allocations[index]
    return allocations


class SequenceBuilder:
    """Builds `[CLS] prompt [SEP] text [SEP] extra [SEP]`, with the special tokens that the encoder uses."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self.clear()
        word, pair = self.tokenize("a"), tokenizer("a", "a")["input_ids"]
        first, second = (index for index in range(len(pair)) if pair[index : index + len(word)] == word)
        self.prefix, self.separator = pair[:first], pair[first + len(word) : second]
        self.suffix = pair[second + len(word) :]

    def clear(self) -> None:
        self._token_ids: dict[str, list[int]] = {"": []}

    def _call_tokenizer(self, texts: Sequence[str]) -> list[list[int]]:
        token_ids: list[list[int]] = self.tokenizer(
            list(texts),
            add_special_tokens=False,
            split_special_tokens=True,  # A "[SEP]" in a post is ordinary text.
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]
        return token_ids

    def _tokenize_missing(self, texts: Iterable[str]) -> None:
        missing = [text for text in dict.fromkeys(texts) if text not in self._token_ids]
        window_length = CHARACTERS_PER_TOKEN * (self.max_length + MARGIN_TOKEN_COUNT)
        for batch in batched(
            (text for text in missing if len(text) <= 2 * window_length), TOKENIZER_BATCH_SIZE, strict=False
        ):
            self._token_ids.update(zip(batch, self._call_tokenizer(batch), strict=True))
        for text in missing:
            if text not in self._token_ids:
                self._token_ids[text] = self._tokenize_ends(text, window_length)

    def _tokenize_ends(self, text: str, window_length: int) -> list[int]:
        """Return tokens whose first and last `max_length` are those of `text`, without tokenizing its middle."""
        while 2 * window_length < len(text):
            head_ids, tail_ids = self._call_tokenizer([text[:window_length], text[-window_length:]])
            if min(len(head_ids), len(tail_ids)) >= self.max_length + MARGIN_TOKEN_COUNT:
                return head_ids + tail_ids
            window_length *= 4
        return self._call_tokenizer([text])[0]

    def tokenize(self, text: str) -> list[int]:
        self._tokenize_missing([text])
        return self._token_ids[text]

    def build_sequences(self, inputs: Sequence[TextInput]) -> list[TokenSequence]:
        self._tokenize_missing(
            segment for prompt, text, extras in inputs for segment in (prompt, text, *extras.values())
        )
        return [self._build_sequence(*text_input) for text_input in inputs]

    def _build_sequence(self, prompt: str, text: str, extras: Mapping[str, str]) -> TokenSequence:
        """Allocate the budget to the prompt, then to the text, which leaves at least a quarter to the extras."""
        extra_ids = {name: self._token_ids[extra] for name, extra in extras.items() if extra}
        extra_lengths = [len(ids) for ids in extra_ids.values()]
        budget = self.max_length - len(self.prefix) - len(self.suffix) - len(self.separator) * (1 + len(extra_ids))
        prompt_ids = self._token_ids[prompt][: max(budget, 0) * 3 // 4]
        budget = max(budget - len(prompt_ids), 0)
        text_ids = self._token_ids[text][: budget - min(sum(extra_lengths), budget // 4)]
        truncated_extras = [
            ids[len(ids) - length :] if should_keep_end(name, extras[name]) else ids[:length]
            for (name, ids), length in zip(
                extra_ids.items(), allocate_tokens(extra_lengths, budget - len(text_ids)), strict=True
            )
        ]
        first_segment, *other_segments = [ids for ids in (prompt_ids, text_ids, *truncated_extras) if ids] or [[]]
        ids = self.prefix + first_segment
        first_segment_length = len(ids) + len(self.separator)
        for segment in other_segments:
            ids += self.separator + segment
        return TokenSequence(tuple(ids + self.suffix), first_segment_length)
