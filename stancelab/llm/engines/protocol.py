"""Parse the responses of a server of the OpenAI protocol into replies, errors and billed usage."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import orjson

from stancelab.llm.cost import Usage
from stancelab.llm.engines.error_responses import parse_error_response
from stancelab.llm.engines.errors import RefusalError, TransientError
from stancelab.llm.engines.redaction import is_secret, redact_message
from stancelab.llm.messages import LOGPROB_TOKEN_COUNT, Reply, RequestError, TokenLogprobs, get_open_reasoning_tag

MIN_LOGPROB = -9999
MALFORMED_DATA_ERRORS = (KeyError, IndexError, TypeError, AttributeError, ValueError)
"""What reading JSON of an unexpected structure raises."""


class Response(NamedTuple):
    """An HTTP response. `body` is the parsed JSON, or the text if it is not JSON."""

    status: int
    body: Any
    headers: Mapping[str, str]


class Outcome(NamedTuple):
    """The meaning of one response.

    Attributes:
        result: The reply, or the error.
        usage: The billed tokens, or None if the server generated some and did not report them.
        has_reasoning: Whether the server reported reasoning apart from the reply's text.
    """

    result: Reply | Exception
    usage: Usage | None
    has_reasoning: bool = False


def load_json(content: bytes) -> Any:
    """Parse `content`, or raise a `ValueError`. orjson is faster, but rejects lone surrogates and `-Infinity`."""
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return json.loads(content)


def parse_response(response: Response, llm_name: str, api_key: str, prompt_texts: Iterable[str]) -> Outcome:
    """Return the outcome of a chat completion request with `prompt_texts`."""
    status, body, headers = response
    usage = _parse_usage(body)
    if status != 200:
        return Outcome(parse_error_response(status, body, headers, api_key, prompt_texts), usage or Usage())
    try:
        if error := body.get("error") or body["choices"][0].get("error"):  # A gateway sends its status before it fails.
            code = str(error.get("code")) if isinstance(error, dict) else ""
            status = int(code) if code.isdigit() and 400 <= int(code) < 600 else 502
            exception = parse_error_response(status, {"error": error}, headers, api_key, prompt_texts)
            return Outcome(exception, usage or Usage())
        return _parse_completion(body, usage, llm_name, api_key)
    except (RequestError, TransientError) as error:
        return Outcome(error, usage)
    except MALFORMED_DATA_ERRORS:
        return Outcome(TransientError("the server's response is not a chat completion"), usage)


def _parse_usage(body: Any) -> Usage | None:
    """Return the reported usage. Some providers count reasoning in `total_tokens` alone, and bill it as completion."""
    try:
        prompt_tokens, completion_tokens, total_tokens = (
            int(body["usage"].get(name) or 0) for name in ("prompt_tokens", "completion_tokens", "total_tokens")
        )
    except MALFORMED_DATA_ERRORS:
        return None
    usage = Usage(prompt_tokens, max(completion_tokens, total_tokens - prompt_tokens))
    return usage if usage.total else None


def _parse_completion(body: dict[str, Any], usage: Usage | None, llm_name: str, api_key: str) -> Outcome:
    """Return the outcome of a chat completion, or raise a `RequestError` or a `TransientError`."""
    choice = body["choices"][0]
    message, finish_reason = choice["message"], choice.get("finish_reason")
    if message.get("refusal"):
        raise RefusalError(redact_message(f"the model refused: {message['refusal']}", api_key))
    if finish_reason == "content_filter":
        raise RefusalError("the provider's content filter stopped the reply")
    if finish_reason in ("abort", "error"):
        raise TransientError(f"the server aborted the reply (finish_reason={finish_reason})")
    text, reasoning_field = _split_message(message)
    if not reasoning_field:  # A chat template may open the reasoning block in the prompt.
        text = get_open_reasoning_tag(body.get("prompt_text") or "") + text
    elif not text.strip() and finish_reason != "length":
        raise RequestError(
            f"the reply has no answer, only reasoning in `{reasoning_field}`; check the server's reasoning parser"
        )
    tokens = usage or Usage()
    reply = Reply(
        llm=llm_name,
        text=_replace_surrogates(text),
        is_truncated=finish_reason == "length",
        prompt_tokens=tokens.prompt_tokens,
        completion_tokens=tokens.completion_tokens,
        logprobs=_parse_logprobs(choice, api_key),
    )
    return Outcome(reply, usage, bool(reasoning_field) or (usage is not None and _counts_reasoning(body["usage"])))


def _split_message(message: dict[str, Any]) -> tuple[str, str]:
    """Return a message's text, and the name of the field that holds its reasoning, if one does."""
    content = message.get("content") or ""
    reasoning_field = "reasoning" if message.get("reasoning") else ""
    reasoning_field = "reasoning_content" if message.get("reasoning_content") else reasoning_field
    if isinstance(content, str):
        return content, reasoning_field
    has_thinking_part = any(part["type"] == "thinking" for part in content)
    text = "".join(part["text"] for part in content if part["type"] == "text")
    return text, "thinking" if has_thinking_part else reasoning_field


def _counts_reasoning(counts: dict[str, Any]) -> bool:
    listed_tokens = (counts.get("prompt_tokens") or 0) + (counts.get("completion_tokens") or 0)
    reasoning_tokens = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return bool(reasoning_tokens or (counts.get("total_tokens") or 0) > listed_tokens)


def _parse_logprobs(choice: dict[str, Any], api_key: str) -> TokenLogprobs:
    """Return the log-probabilities of the last tokens, or none if the reply's tokens spell out `api_key`."""
    positions = (choice.get("logprobs") or {}).get("content") or []
    if is_secret(api_key) and api_key in "".join(position["token"] for position in positions):
        return []
    logprobs = []
    for position in positions[-LOGPROB_TOKEN_COUNT:]:
        candidates = {
            _replace_surrogates(candidate["token"]): max(float(candidate["logprob"]), MIN_LOGPROB)
            for candidate in (*(position.get("top_logprobs") or []), position)
        }
        logprobs.append((_replace_surrogates(position["token"]), candidates))
    return logprobs


def _replace_surrogates(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()
