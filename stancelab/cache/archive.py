"""Export a cache's replies to a gzipped JSON Lines file, and import such a file."""

import gzip
import logging
import zlib
from collections import Counter
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

import orjson

from stancelab.cache.maintenance import (
    IDENTITY_KEY_PREFIX,
    check_llm_name,
    get_identity_key,
    iterate_replies,
    scan_store,
)
from stancelab.cache.store import Cache
from stancelab.data.tables import check_report_output
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike, check_format, write_atomically
from stancelab.utils.progress import track_progress

logger = logging.getLogger(__name__)

ARCHIVE_FORMAT = 1
REPLY_FIELD_TYPES = {
    "llm": str,
    "text": str,
    "cut_off": bool,
    "prompt_tokens": int,
    "completion_tokens": int,
    "tail": list,
}


def _is_identity_key(key: str, identity_keys: Set[str]) -> bool:
    """Return whether `key` is one of `identity_keys`, with or without a scope."""
    return key in identity_keys or key.rpartition("@")[0] in identity_keys


def export_cache(file: PathLike, cache: PathLike = "cache", *, llm: str | None = None) -> dict[str, int]:
    """Write a cache's replies to a portable file, which contains no prompt, image or API key.

    Args:
        file: The gzipped JSON Lines file to write.
        cache: The cache directory.
        llm: Export only the replies of this LLM, named as `ENGINE:MODEL`.

    Returns:
        The number of `exported` replies.

    Example:
        >>> counts = stancelab.cache.export_cache("replies.jsonl.gz")
    """
    check_report_output(Path(file))
    with (
        Cache(cache, create=False) as open_cache,
        write_atomically(Path(file)) as temporary_path,
        gzip.open(temporary_path, "wb", compresslevel=6) as archive,
    ):

        def write_record(record: dict[str, Any]) -> None:
            archive.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))

        write_record({"stancelab": "cache", "format": ARCHIVE_FORMAT})
        cached_counts, exported_counts = Counter[str](), Counter[str]()
        for key, reply in iterate_replies(open_cache):
            cached_counts[reply["llm"]] += 1
            if llm in (None, reply["llm"]):
                exported_counts[reply["llm"]] += 1
                write_record({"key": key, "reply": reply})
        check_llm_name(llm, cached_counts)
        identity_keys = {get_identity_key(name) for name in exported_counts}
        for key, content in scan_store(open_cache.metadata):
            if content and _is_identity_key(key, identity_keys):
                write_record({"key": key, "note": orjson.loads(content)})
    return {"exported": exported_counts.total()}


def _is_valid_record(record: dict[str, Any]) -> bool:
    if not isinstance(record["key"], str):
        return False
    if "reply" in record:
        return {name: type(value) for name, value in record["reply"].items()} == REPLY_FIELD_TYPES
    return record["key"].startswith(IDENTITY_KEY_PREFIX) and isinstance(record["note"], dict)


def _read_records(file: PathLike) -> Iterator[dict[str, Any]]:
    """Yield the records after the header, or raise an `InputError` at the first invalid one."""
    try:
        with gzip.open(file) as lines:
            header = orjson.loads(lines.readline())
            if header["stancelab"] == "cache":
                check_format(header["format"], ARCHIVE_FORMAT, file)
            for line_number, record in enumerate(map(orjson.loads, lines), 2):
                if not _is_valid_record(record):
                    raise ValueError(f"line {line_number} is not a reply")
                yield record
    except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
        raise InputError(f"{file} is not a complete export of a stancelab cache: {error}") from None


def import_cache(file: PathLike, cache: PathLike = "cache") -> dict[str, int]:
    """Add the replies in an exported file to a cache, all of them or none. Existing replies are kept.

    Args:
        file: A file that `export_cache` wrote.
        cache: The cache directory, which is created if necessary.

    Returns:
        The number of replies `imported`, and of those `kept` because the cache had them already.

    Example:
        >>> counts = stancelab.cache.import_cache("replies.jsonl.gz")
    """
    record_count = sum(1 for _ in _read_records(file))  # This validates the whole file before the first write.
    counts = {"imported": 0, "kept": 0}
    with Cache(cache) as open_cache:
        cached_identity_keys = {get_identity_key(reply["llm"]) for _, reply in iterate_replies(open_cache)}
    with open_cache, open_cache.replies.transaction(), track_progress("Importing", record_count) as advance:
        for record in _read_records(file):
            is_reply = "reply" in record
            store = open_cache.replies if is_reply else open_cache.metadata
            is_new = store.get(record["key"]) is None
            # An identity without replies is obsolete, and would hide the imported replies from an offline command.
            if is_new or not (is_reply or _is_identity_key(record["key"], cached_identity_keys)):
                store.put_json(record["key"], record["reply" if is_reply else "note"])
            if is_reply:
                counts["imported" if is_new else "kept"] += 1
            advance(1)
    return counts
