"""Decode a text file whose encoding may be unknown."""

import logging
from pathlib import Path

from stancelab.utils.errors import InputError

logger = logging.getLogger(__name__)


def _decode_strictly(content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line_number = len(f"{error.object[: error.start].decode(encoding, 'replace')}.".splitlines())
        raise InputError(
            f"line {line_number} has the byte {error.object[error.start]:#04x}, which is not valid {encoding}. "
            "Correct that line or, if the file has another encoding, name it with --encoding."
        ) from None


def decode_file(path: Path, encoding: str | None) -> str:
    """Return the text of `path`, which is in `encoding` or, if that is None, in UTF-8, UTF-16 or Windows-1252."""
    from bs4 import UnicodeDammit

    content = path.read_bytes()
    if encoding:
        return _decode_strictly(content, encoding)
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"])
    text = decoded.unicode_markup or ""
    if decoded.original_encoding in ("cp1252", "latin-1"):
        # UTF-8 with a stray byte would be read as mojibake. In such a file, most non-ASCII bytes are valid UTF-8.
        valid_bytes = content.decode(errors="ignore").encode()
        if len(valid_bytes) - len(content.decode("ascii", "ignore")) > len(content) - len(valid_bytes):
            return _decode_strictly(content, "UTF-8")
        logger.warning(f"{path} is not UTF-8; reading it as {decoded.original_encoding}. --encoding overrides that.")
    return text
