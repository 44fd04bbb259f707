"""The keys under which replies are cached. Their layout is a stored format."""

from typing import Any

from stancelab.data.images import ImageFile
from stancelab.llm.messages import Message, Request
from stancelab.utils.files import compute_digest

_POSITIONAL_FIELDS = ("messages", "max_tokens", "temperature", "sample_index", "choices", "logprobs")
"""The fields of `Request` that every key contains. Any other is added by name, and only if it is not at its default."""


def compute_cache_key(request: Request, identity: str, image_size: int) -> str:
    """Return the cache key of `request` for the engine whose identity has the digest `identity`."""
    chat: str | list[dict[str, Any]]
    match request.messages:
        case [("user", [str() as prompt])]:
            chat, image = prompt, None
        case [("user", [ImageFile(digest=digest), str() as prompt])]:
            chat, image = prompt, (digest, image_size)
        case messages:
            chat, image = [_describe_message(message, image_size) for message in messages], None
    parts: list[Any] = [identity, chat, image]
    parts += request.max_tokens, request.temperature, request.sample_index, request.choices, request.logprobs
    if request._fields != _POSITIONAL_FIELDS and (named_fields := _get_named_fields(request)):
        parts.append(named_fields)
    return compute_digest(parts)


def _get_named_fields(request: Request) -> dict[str, Any]:
    return {
        name: value
        for name, value in request._asdict().items()
        if name not in _POSITIONAL_FIELDS and value != request._field_defaults[name]
    }


def _describe_message(message: Message, image_size: int) -> dict[str, Any]:
    parts = [part if isinstance(part, str) else (part.digest, image_size) for part in message.content]
    return {"role": message.role, "content": parts}
