"""Remove API keys from what a server sends, before it is parsed, stored or shown."""

import re
from functools import lru_cache

REDACTED = "[key]"
MIN_KEY_LENGTH = 6
MAX_PLACEHOLDER_LENGTH = 11
_OPENAI_KEY = re.compile(r"\bsk-[\w*.-]+")


def is_secret(api_key: str) -> bool:
    """Return False for a placeholder such as `EMPTY` or `ollama`, which a reply may contain as an ordinary word."""
    is_word = (api_key.isalpha() or api_key.isdigit()) and len(api_key) <= MAX_PLACEHOLDER_LENGTH
    return len(api_key) >= MIN_KEY_LENGTH and not is_word


@lru_cache
def _compile_key_pattern(api_key: str) -> re.Pattern[bytes]:
    """Return a pattern that matches each character of `api_key` as it is, JSON-escaped or percent-encoded."""
    characters = (rf"(?:\\*{re.escape(character)}|(?:\\+u00|%)(?i:{ord(character):02x}))" for character in api_key[1:])
    first = rf"(?:{re.escape(api_key[0])}|(?:\\u00|%)(?i:{ord(api_key[0]):02x}))"
    return re.compile((first + "".join(characters)).encode())


def redact_content(content: bytes, api_key: str) -> bytes:
    """Return a response body or a log without `api_key`."""
    return _compile_key_pattern(api_key).sub(REDACTED.encode(), content) if is_secret(api_key) else content


def redact_message(message: str, api_key: str) -> str:
    """Return an error message without `api_key`, even if that is a word, and without any key in OpenAI's format."""
    message = redact_content(message.encode(errors="replace"), api_key).decode()
    return _OPENAI_KEY.sub(REDACTED, message.replace(api_key, REDACTED) if len(api_key) >= MIN_KEY_LENGTH else message)
