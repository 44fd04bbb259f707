"""The requests that an engine receives, and the replies that it returns."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from stancelab.data.images import ImageFile

LOGPROB_TOKEN_COUNT = 16
"""The number of final tokens whose log-probabilities a reply stores."""

_CONTROL_TOKEN = re.compile(r"<\|[^<>\s]+\|>|</?s>|<image>|<(?:start|end)_of_\w+>|<fake_token_around_image>|\[/?INST\]")

REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>": "<channel|>",
}
"""The closing tag of each tag with which a thinking model opens its reasoning."""

_TAG_INITIALS = {tag[0] for tags in REASONING_TAGS.items() for tag in tags}
_REASONING_START = re.compile("|".join(map(re.escape, REASONING_TAGS)))
_REASONING_END = re.compile("|".join(map(re.escape, REASONING_TAGS.values())))

type TokenLogprobs = Sequence[tuple[str, dict[str, float]]]
"""The final tokens of a reply, each with the log-probabilities of the top candidates at its position."""


class RequestError(Exception):
    """A failure of one request that does not affect the others."""


class Message(NamedTuple):
    """One turn of a chat. Its `content` is a sequence of text and image parts."""

    role: Literal["system", "user", "assistant"]
    content: tuple[str | ImageFile, ...]


class Request(NamedTuple):
    """A chat and its decoding parameters. Every field is part of the cache key, except the paths of images.

    Attributes:
        messages: The chat, which ends with a user message.
        max_tokens: The maximum length of the reply.
        temperature: The sampling temperature; 0 is greedy decoding.
        sample_index: Distinguishes several samples of the same chat.
        choices: The only valid replies, for engines that support constrained decoding.
        logprobs: Whether the reply should include log-probabilities.
    """

    messages: tuple[Message, ...]
    max_tokens: int = 256
    temperature: float = 0.0
    sample_index: int = 0
    choices: tuple[str, ...] = ()
    logprobs: bool = False

    @classmethod
    def from_prompt(cls, prompt: str, image: ImageFile | None = None, **decoding_parameters: Any) -> Self:
        """Create a single-turn request."""
        return cls((Message("user", (image, prompt) if image else (prompt,)),), **decoding_parameters)

    @property
    def prompt(self) -> str:
        """The last text part of the last message."""
        for part in reversed(self.messages[-1].content):
            if isinstance(part, str):
                return part
        return ""

    @property
    def image(self) -> ImageFile | None:
        """The first image of the last message."""
        for part in self.messages[-1].content:
            if not isinstance(part, str):
                return part
        return None

    @property
    def texts(self) -> list[str]:
        """The text parts of all messages."""
        return [part for message in self.messages for part in message.content if isinstance(part, str)]

    @property
    def images(self) -> list[ImageFile]:
        """The images of all messages."""
        return [part for message in self.messages for part in message.content if not isinstance(part, str)]

    def with_image_paths(self, paths_by_digest: Mapping[str, str]) -> Self:
        """Return a copy whose images are read from other paths."""

        def relocate_part(part: str | ImageFile) -> str | ImageFile:
            return part if isinstance(part, str) else ImageFile(paths_by_digest[part.digest], part.digest)

        messages = tuple(Message(role, tuple(map(relocate_part, content))) for role, content in self.messages)
        return self._replace(messages=messages)


class Reply(NamedTuple):
    """The raw output of an LLM for one request.

    Attributes:
        llm: The LLM's `ENGINE:MODEL` name.
        text: The generated text.
        is_truncated: Whether generation stopped at the token limit.
        prompt_tokens: The number of input tokens, or 0 if it is unknown.
        completion_tokens: The number of generated tokens, or 0 if it is unknown.
        logprobs: The log-probabilities of the last `LOGPROB_TOKEN_COUNT` tokens, if they were requested.
    """

    llm: str
    text: str
    is_truncated: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    logprobs: TokenLogprobs = ()

    @property
    def answer(self) -> str:
        """The text after the model's reasoning. It is empty if the reasoning was never closed."""
        if not any(map(self.text.__contains__, _TAG_INITIALS)):  # This is much faster than the patterns.
            return self.text.strip()
        return _REASONING_START.split(_REASONING_END.split(self.text)[-1], 1)[0].strip()

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that the cache stores."""
        return {
            "llm": self.llm,
            "text": self.text,
            "cut_off": self.is_truncated,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "tail": self.logprobs,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Return the reply that `to_dict` serialized. The LLM's name is interned, since replies share it."""
        return cls(
            sys.intern(stored["llm"]),
            stored["text"],
            stored["cut_off"],
            stored["prompt_tokens"],
            stored["completion_tokens"],
            stored["tail"],
        )


def escape_control_tokens(prompt: str, pattern: re.Pattern[str] = _CONTROL_TOKEN) -> str:
    """Insert a zero-width space into each control token, so that the tokenizer treats it as plain text."""
    return pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", prompt)


def get_open_reasoning_tag(rendered_prompt: str) -> str:
    """Return the opening tag in which a chat template's output ends, or an empty string.

    The model then reasons without emitting that tag, so an engine must prepend it to `Reply.text`.
    """
    ending = rendered_prompt.rstrip()
    return next((tag for tag in REASONING_TAGS if ending.endswith(tag)), "")
