"""Order requests so that they share prefixes, and encode them in threads, ahead of the device."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
from jinja2 import TemplateError

from stancelab.llm.engines.hf.model import ChatModel
from stancelab.llm.engines.hf.tokenization import ChatTokenizer, Tokens
from stancelab.llm.messages import Message, Request, get_open_reasoning_tag
from stancelab.utils.parallel import get_worker_count, map_ahead

TEXT_BATCH_SIZE = 32
REASONING_TOKENS = 4096
"""The tokens that are added to the limit of a reply if the chat template makes the model reason first."""


@dataclass(eq=False)
class Prompt:
    """A tokenized request.

    Attributes:
        key: The request's cache key.
        max_tokens: The limit of the reply, reduced to what fits in the model's context.
        spellings: For each choice that is scored, its token ids as written and capitalized.
        reasoning_tag: The tag with which the chat template has opened the model's reasoning, if any.
    """

    key: str
    request: Request
    tokens: Tokens
    max_tokens: int
    spellings: list[dict[str, list[int]]]
    reasoning_tag: str

    @property
    def history(self) -> tuple[Message, ...]:
        """The messages before the last, such as few-shot examples."""
        return self.request.messages[:-1]

    @property
    def continuations(self) -> list[list[int]]:
        """The token ids of every spelling of every choice."""
        return [token_ids for spellings in self.spellings for token_ids in spellings.values()]

    @property
    def max_length(self) -> int:
        return len(self.tokens) + self.max_tokens

    def create_rng(self) -> np.random.Generator:
        """Return a generator that is seeded by the request alone, so that sampling does not depend on the batch."""
        return np.random.default_rng(int(self.key[:15], 16))


class EncodedBatch(NamedTuple):
    """The prompts about one image, or prompts without an image, and the reason for each request that failed."""

    prompts: list[Prompt]
    failures: dict[str, str]


def _batch_requests(requests: Mapping[str, Request], max_per_image: int) -> Iterator[dict[str, Request]]:
    """For each history, yield the requests about each image, then the others, ordered to share prefixes."""
    groups: dict[tuple[Message, ...], dict[str, list[tuple[str, Request]]]] = defaultdict(lambda: defaultdict(list))
    for key, request in requests.items():
        groups[request.messages[:-1]][request.image.digest if request.image else ""].append((key, request))
    for history in sorted(groups, key=repr):
        text_items = groups[history].pop("", [])
        for items in groups[history].values():
            yield from map(dict, batched(items, max_per_image, strict=False))
        # Rows of similar length need little padding, and long replies start first so that they do not run on alone.
        text_items.sort(key=lambda item: (-item[1].max_tokens, -len(item[1].prompt).bit_length(), item[1].prompt))
        yield from map(dict, batched(text_items, TEXT_BATCH_SIZE, strict=False))


class PromptEncoder:
    def __init__(self, model: ChatModel) -> None:
        self._model = model
        self._tokenizer = ChatTokenizer(model)
        self._spellings: dict[str, dict[str, list[int]]] = {}

    def encode_requests(self, requests: Mapping[str, Request], max_per_image: int) -> Generator[EncodedBatch]:
        return map_ahead(self.encode_batch, _batch_requests(requests, max_per_image), 2 * get_worker_count())

    def encode_batch(self, requests: Mapping[str, Request]) -> EncodedBatch:
        batch = EncodedBatch([], {})
        for key, request in requests.items():
            try:
                batch.prompts.append(self._encode_request(key, request))
            except TemplateError as error:
                batch.failures[key] = f"the model's chat template rejects the messages: {error}"
            except ValueError as error:
                batch.failures[key] = str(error)
        return batch

    def _encode_request(self, key: str, request: Request) -> Prompt:
        text = self._tokenizer.render_chat(request.messages)
        tokens, context_length = self._tokenizer.tokenize_chat(text, request.images), self._model.context_length
        if len(tokens) >= context_length:
            raise ValueError(
                f"the prompt has {len(tokens):,} tokens, and the model's maximum length is {context_length:,}"
            )
        reasoning_tag = get_open_reasoning_tag(text)
        max_tokens = min(request.max_tokens + (REASONING_TOKENS if reasoning_tag else 0), context_length - len(tokens))
        # Inside the reasoning, a choice would be the model's first guess. The reply is generated instead.
        spellings = [] if reasoning_tag else [self._encode_choice(choice, text) for choice in request.choices]
        return Prompt(key, request, tokens, max_tokens, spellings, reasoning_tag)

    def _encode_choice(self, choice: str, chat_text: str) -> dict[str, list[int]]:
        if choice not in self._spellings:
            separator = " " if chat_text.endswith(":") else ""  # As in "Assistant: favor".
            self._spellings[choice] = {
                spelling: self._model.tokenizer(separator + spelling, add_special_tokens=False)["input_ids"]
                for spelling in (choice, choice[:1].upper() + choice[1:])
            }
        return self._spellings[choice]
