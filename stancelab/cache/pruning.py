"""Remove entries from a cache, even if it is damaged or its volume is full."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Set
from contextlib import closing, suppress
from pathlib import Path

from stancelab.cache.batches import BatchState, load_open_batches
from stancelab.cache.database import DATABASE_NAME, CacheDamageError, CacheWriteError, check_unused
from stancelab.cache.maintenance import (
    UNNAMED_PARAMETERS_KEY_PREFIX,
    check_llm_name,
    get_identity_key,
    get_parameters_key,
    iterate_replies,
)
from stancelab.cache.store import CACHE_FORMAT, FORMAT_FILE_NAME, Cache, KeyValueStore, has_damaged_format_file
from stancelab.utils.errors import StancelabError
from stancelab.utils.files import PathLike, check_writable, write_atomically, write_json

logger = logging.getLogger(__name__)


def _find_llm_keys(cache: Cache, llm: str) -> dict[str, list[str]]:
    """Return the keys, by store, of an LLM's replies, its identities and its rejected parameters."""
    prefixes = [get_identity_key(llm) + "@", get_parameters_key(llm, "")]
    prefixes += [UNNAMED_PARAMETERS_KEY_PREFIX] if llm.startswith("openai:") else []
    note_keys = [key for key, _ in cache.metadata.items() if f"{key}@".startswith(tuple(prefixes))]
    llm_by_key = {key: reply["llm"] for key, reply in iterate_replies(cache)}
    if not note_keys:
        check_llm_name(llm, set(llm_by_key.values()))
    return {"replies": [key for key, name in llm_by_key.items() if name == llm], "notes": note_keys}


def _find_missing_batch_keys(cache: Cache) -> list[str]:
    """Return the keys of the batches that their provider does not have. Any other may be running, and is billed."""
    batches = load_open_batches(cache)
    keys = [batch.metadata_key for batch in batches if batch.state == BatchState.MISSING]
    if kept_count := len(batches) - len(keys):
        logger.info(f"Kept {kept_count:,} batch(es) that may be running. Repeat their command to collect them.")
    return keys


def _count_entries(store: KeyValueStore) -> int:
    """Return the number of entries, or 0 if damage prevents counting them."""
    with suppress(CacheDamageError):
        return len(store)
    return 0


def _delete_database(store: KeyValueStore, suffixes: Iterable[str] = ("-shm", "-wal", "")) -> None:
    """Delete the files of `store`. Unlike deleting its rows, this needs no free space."""
    store.close()
    check_writable(store.directory / DATABASE_NAME)
    for suffix in suffixes:
        (store.directory / f"{DATABASE_NAME}{suffix}").unlink(missing_ok=True)


def _replace_database(store: KeyValueStore, new_path: Path) -> None:
    """Replace the database of `store` with a copy of `new_path`: atomically, unless there is no space for both."""
    path = store.directory / DATABASE_NAME
    try:
        with write_atomically(path) as temporary_path:
            shutil.copyfile(new_path, temporary_path)
            _delete_database(store, ("-shm", "-wal"))  # SQLite would apply the old log to the new database.
    except OSError:
        _delete_database(store)
        try:
            shutil.copyfile(new_path, path)
        except BaseException as error:
            error.add_note(f"The entries are in {new_path}. Copy that file to {path}.")
            raise


def _rebuild_store(store: KeyValueStore, entries: Iterable[tuple[str, bytes | None]]) -> int:
    """Replace the content of `store` with the intact `entries`, through the temporary directory. Return their count."""
    store.close()
    check_writable(store.directory / DATABASE_NAME)
    check_unused(store.directory)
    directory = Path(tempfile.mkdtemp(prefix="stancelab-"))
    try:
        with closing(KeyValueStore(directory)) as new_store:
            with new_store.transaction():
                for key, content in entries:
                    if content is not None:
                        new_store.put(key, content)
            new_store.write_checkpoint()
            entry_count = len(new_store)
    except BaseException as error:
        shutil.rmtree(directory)
        if isinstance(error, CacheWriteError):
            raise StancelabError(
                f"There is no space for a copy of {store.directory}. Set TMPDIR to another volume."
            ) from None
        raise
    _replace_database(store, directory / DATABASE_NAME)
    shutil.rmtree(directory)
    return entry_count


def _remove_entries(store: KeyValueStore, keys: Set[str]) -> None:
    if not keys:
        return
    try:
        with store.transaction():
            for key in keys:
                store.remove(key)
    except CacheWriteError:  # A deletion needs space for the write-ahead log.
        _rebuild_store(store, (entry for entry in store.items() if entry[0] not in keys))
    with suppress(CacheWriteError):
        store.compact()


def _repair_store(store: KeyValueStore) -> int:
    """Remove any damage from `store`, and return the number of entries that are known to be lost."""
    previous_count = _count_entries(store)
    if not store.is_database_intact():
        entry_count = _rebuild_store(store, store.salvage_items())
        logger.info(f"Rebuilt {store.directory / DATABASE_NAME} from its {entry_count:,} intact entries.")
    elif any(content is None for _, content in store.items()):
        entry_count = _rebuild_store(store, store.items())
    else:
        return 0
    return max(0, previous_count - entry_count)


def prune(
    cache: PathLike = "cache", *, llm: str | None = None, damaged: bool = False, batches: bool = False
) -> dict[str, int]:
    """Remove the encoder features from a cache or, if any keyword is set, only the entries that it selects.

    Args:
        cache: The cache directory.
        llm: Remove the replies, the identity and the rejected parameters of this LLM, named as `ENGINE:MODEL`.
        damaged: Remove the entries that fail their checksum, and rebuild a damaged database from its intact entries.
        batches: Remove the records of batches that the provider did not find, so that their requests are sent again.

    Returns:
        The number of removed `replies`, `notes` (metadata) and `features`.

    Example:
        >>> removed_counts = stancelab.cache.prune(damaged=True)
    """
    directory = Path(cache).expanduser()
    if damaged and has_damaged_format_file(directory):
        write_json(directory / FORMAT_FILE_NAME, {"format": CACHE_FORMAT})
    with Cache(cache, create=False) as open_cache:
        stores = open_cache.stores
        removed_counts = {name: _repair_store(store) if damaged else 0 for name, store in stores.items()}
        keys_by_store = _find_llm_keys(open_cache, llm) if llm else {}
        if batches:
            keys_by_store.setdefault("notes", []).extend(_find_missing_batch_keys(open_cache))
        for name, keys in keys_by_store.items():
            _remove_entries(stores[name], set(keys))
            removed_counts[name] += len(keys)
        if not (llm or damaged or batches):
            removed_counts["features"] = _count_entries(open_cache.features)
            _delete_database(open_cache.features)
        return removed_counts
