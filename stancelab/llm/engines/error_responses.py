"""Classify a server's error response by what it means for the request and for the job.

An error may quote the prompt, which is a user's text. Quoted words are removed before any phrase is matched.
"""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from stancelab.llm.engines.errors import BadRequestError, ForbiddenError, RateLimitError, RefusalError, TransientError
from stancelab.llm.engines.redaction import redact_message
from stancelab.utils.errors import EngineError

MAX_RETRY_AFTER_SECONDS = 3600
MAX_MESSAGE_LENGTH = 500
TOKEN_LIMIT_PARAMETERS = ("max_tokens", "max_completion_tokens")

_ESCAPE_SEQUENCE = re.compile(r"\\+(?:u[0-9a-f]{4}|x[0-9a-f]{2}|[nrt])")
_WORD = re.compile(r"[a-z_]+")
_QUOTA_CODE = re.compile(r"insufficient_quota|credit_balance|billing|spend_limit|usage_limit")
_MODERATION_CODE = re.compile(r"content_(?:policy|filter)|moderation|invalid_prompt|data_inspection")
_MODERATION_PHRASE = re.compile(r"\b(?:flagged|moderation|content (?:management )?policy|usage guidelines)\b")
_INVALID_KEY_PHRASE = re.compile(
    r"\b(?:(?:invalid|incorrect) api[ _]key|api[ _]key (?:is )?(?:not valid|invalid|expired))"
)
_CREDENTIAL_PHRASE = re.compile(r"\b(?:api[ _]key|key limit|credentials?|authenticat|unauthori[sz]ed)")
_VALIDATION_LOCATION = re.compile(r"\bloc body (\w+)")
_PARAMETER_NAME = re.compile(
    r"\b(?:reasoning[_ ]effort|reasoning(?= is mandatory)|temperature|(?:top_)?logprobs|seed|structured_outputs"
    r"|return_prompt_text|chat_template(?:_kwargs)?|max_(?:completion_)?tokens)\b"
)
_REJECTION_PHRASE = re.compile(
    r"support|unrecognized|unknown|unexpected|invalid|illegal|deprecated|mandatory|disabled|\b(?:only|must|should)\b"
    r"|not (?:permitted|allowed|enabled|available|accept)"
)
_UNKNOWN_NAME_PHRASE = re.compile(
    r"unsupported[ _]parameter|unrecognized|unknown[ _](?:name|field|parameter)|unexpected keyword|not permitted"
    r"|extra_forbidden|tokens is not supported"
)


def parse_error_response(
    status: int, body: Any, headers: Mapping[str, str], api_key: str, prompt_texts: Iterable[str] = ()
) -> Exception:
    """Return the exception for an error response to a request with `prompt_texts`. API keys are redacted from it."""
    error = _get_error_object(body)
    metadata = error["metadata"] if isinstance(error.get("metadata"), dict) else {}
    parts = error.get("message") or error.get("detail") or "no message", metadata.get("raw")
    detail = redact_message(" ".join(map(str, filter(None, parts))), api_key)
    message = f"HTTP {status}: {' '.join(detail.split())[:MAX_MESSAGE_LENGTH]}"
    codes, words = f"{error.get('type')} {error.get('code')}", _remove_quotations(detail, prompt_texts)
    if status == 402 or _QUOTA_CODE.search(codes):
        return EngineError(f"The account's quota is exhausted ({message})")
    if status == 404 or error.get("code") == "model_not_found":
        return EngineError(f"The server does not have the model, or base_url is wrong ({message})")
    if 300 <= status < 400 or status in (405, 407):
        return EngineError(f"base_url is not the address of a chat completions server ({message})")
    if status in (429, 503) and "request too large" not in words:
        return _parse_throttling(status, headers, message)
    if status in (408, 409) or status >= 500:
        return TransientError(message)
    if status == 401 or (_CREDENTIAL_PHRASE if status == 403 else _INVALID_KEY_PHRASE).search(words):
        return EngineError(f"The server rejected the API key ({message})")
    if "flagged_input" in metadata or _MODERATION_CODE.search(codes) or _MODERATION_PHRASE.search(words):
        return RefusalError(f"the provider's moderation rejected the post ({message})")
    parameters = _find_rejected_parameters(str(error.get("param") or ""), f"{codes} {words}")
    return (ForbiddenError if status == 403 else BadRequestError)(message, parameters)


def _get_error_object(body: Any) -> dict[str, Any]:
    """Return the object that describes the error. Gemini wraps its body in a list."""
    body = body[0] if isinstance(body, list) and body else body
    error = (body.get("error") or body) if isinstance(body, dict) else body
    return error if isinstance(error, dict) else {"message": error}


def _split_words(text: str) -> list[str]:
    """Return the ASCII words of `text`, which are the same whether or not it is escaped as JSON."""
    return _WORD.findall(_ESCAPE_SEQUENCE.sub(" ", text.lower()))


def _remove_quotations(detail: str, prompt_texts: Iterable[str]) -> str:
    """Return the words of `detail`, without each sequence of three that is also in the prompt."""
    words, prompt_words = _split_words(detail), _split_words(" ".join(prompt_texts))
    prompt_trigrams = set(zip(prompt_words, prompt_words[1:], prompt_words[2:], strict=False))
    starts = [index for index in range(len(words)) if tuple(words[index : index + 3]) in prompt_trigrams]
    quoted_indices = {start + offset for start in starts for offset in range(3)}
    return " ".join(word for index, word in enumerate(words) if index not in quoted_indices)


def _find_rejected_parameters(param: str, words: str) -> tuple[str, ...]:
    """Return the parameters that `param` names, or else pydantic's `loc` fields, or else a sentence that rejects them.

    A token limit counts only if its name is rejected. An error about its value means that one prompt is too long.
    """
    names = _VALIDATION_LOCATION.findall(words)
    if param:
        names = [param.replace(".", "_")]
    elif not names and _REJECTION_PHRASE.search(words):
        names = ["reasoning_effort" if "reasoning" in name else name for name in _PARAMETER_NAME.findall(words)]
    return tuple(name for name in names if name not in TOKEN_LIMIT_PARAMETERS or _UNKNOWN_NAME_PHRASE.search(words))


def _parse_throttling(status: int, headers: Mapping[str, str], message: str) -> Exception:
    retry_after = _parse_retry_after(headers)
    if retry_after and retry_after > MAX_RETRY_AFTER_SECONDS:
        return EngineError(f"The server's Retry-After is {retry_after / 3600:.1f} hours ({message})")
    return RateLimitError(message, retry_after) if status == 429 or retry_after else TransientError(message)


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
