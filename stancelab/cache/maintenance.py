"""Count and verify the entries of a cache."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import orjson

from stancelab.cache.batches import load_open_batches
from stancelab.cache.database import DATABASE_NAME, CacheDamageError
from stancelab.cache.store import Cache, KeyValueStore
from stancelab.utils.errors import InputError, format_unknown_name
from stancelab.utils.files import PathLike
from stancelab.utils.progress import track_progress

logger = logging.getLogger(__name__)

IDENTITY_KEY_PREFIX = "identity:"
"""Starts the metadata key that maps an LLM's name to its weights, with which a study reruns without the LLM."""
PARAMETERS_KEY_PREFIX = "parameters:"
"""Starts the metadata key of the parameters that an LLM's server rejected."""
UNNAMED_PARAMETERS_KEY_PREFIX = "refuses:"
"""Starts such a key of earlier versions, which has only a digest in place of the LLM's name."""


def get_identity_key(llm_name: str, scope: str = "") -> str:
    """Return the metadata key of an LLM's identity. `scope` restricts it, for example to one server's address."""
    return IDENTITY_KEY_PREFIX + llm_name + (f"@{scope}" if scope else "")


def get_parameters_key(llm_name: str, scope: str) -> str:
    """Return the metadata key of the parameters that were rejected within `scope`, such as a provider."""
    return f"{PARAMETERS_KEY_PREFIX}{llm_name}@{scope}"


def scan_store(store: KeyValueStore) -> Iterator[tuple[str, bytes | None]]:
    """Yield every entry of `store`, with None for damaged content. A damaged database is such an entry itself."""
    if not store.is_database_intact():
        yield DATABASE_NAME, None
        yield from store.salvage_items()
        return
    with track_progress(f"Reading {store.directory.name}", len(store)) as advance:
        for entry in store.items():
            yield entry
            advance(1)


def iterate_replies(cache: Cache) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the key and the stored fields of each undamaged reply, and warn if there is damage."""
    has_damage = False
    for key, content in scan_store(cache.replies):
        has_damage |= content is None
        if content is not None:
            yield key, orjson.loads(content)
    if has_damage:
        logger.warning(CacheDamageError("Skipped the damaged replies", cache.directory))


def check_llm_name(llm: str | None, cached_llms: Collection[str]) -> None:
    """Raise an `InputError` if `llm` is set and is not among `cached_llms`."""
    if llm and llm not in cached_llms:
        raise InputError(format_unknown_name("LLM", llm, sorted(cached_llms)))


def stats(cache: PathLike = "cache") -> dict[str, Any]:
    """Count the contents of a cache.

    Args:
        cache: The cache directory.

    Returns:
        The counts of `replies`, `features` and `open_batches`, the size in `bytes`, and under `llms` each LLM's
        `replies`, `cut_off`, `prompt_tokens` and `completion_tokens`.

    Example:
        >>> reply_count = stancelab.cache.stats()["replies"]
    """
    with Cache(cache, create=False) as open_cache:
        counts_by_llm: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for _, reply in iterate_replies(open_cache):
            counts_by_llm[reply["llm"]].update(
                replies=1,
                cut_off=int(reply["cut_off"]),
                prompt_tokens=reply["prompt_tokens"],
                completion_tokens=reply["completion_tokens"],
            )
        return {
            "replies": sum(counts["replies"] for counts in counts_by_llm.values()),
            "features": len(open_cache.features),
            "open_batches": len(load_open_batches(open_cache)),
            "bytes": sum(path.stat().st_size for path in open_cache.directory.glob("*/cache.db*")),
            "llms": {name: dict(counts) for name, counts in counts_by_llm.items()},
        }


def verify(cache: PathLike = "cache") -> dict[str, Any]:
    """Check every entry of a cache against its checksum.

    Args:
        cache: The cache directory.

    Returns:
        The number of entries `checked`, and the list of `damaged` ones as `STORE/KEY`. It has `STORE/cache.db` if a
        database is damaged, so that the keys of its lost entries are unknown.

    Example:
        >>> stancelab.cache.verify()["damaged"]
        []
    """
    with Cache(cache, create=False) as open_cache:
        checked_count, damaged = 0, []
        for name, store in open_cache.stores.items():
            for key, content in scan_store(store):
                checked_count += key != DATABASE_NAME
                if content is None:
                    damaged.append(f"{name}/{key}")
        if damaged:
            logger.warning(CacheDamageError("The cache is damaged", open_cache.directory))
        return {"checked": checked_count, "damaged": damaged}
