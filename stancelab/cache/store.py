"""Store checksummed bytes in SQLite. Entries are never evicted and never unpickled."""

import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, Self

import orjson

from stancelab.cache.database import (
    DATABASE_NAME,
    CacheDamageError,
    execute_statement,
    open_database,
    translate_errors,
)
from stancelab.cache.salvage import salvage_rows
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike, read_json, write_json

CACHE_FORMAT = 1
FORMAT_FILE_NAME = "format.json"
CHECKSUM_SIZE = 4
KEYS_PER_QUERY = 500
ROWS_PER_SCAN = 64


def _compute_checksum(key: bytes, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key)).to_bytes(CHECKSUM_SIZE)


def _extract_content(key: bytes, stored: Any) -> bytes | None:
    """Return the content that follows the checksum in `stored`, or None if they do not match."""
    if not isinstance(stored, bytes):
        return None
    content = stored[CHECKSUM_SIZE:]
    return content if stored.startswith(_compute_checksum(key, content)) else None


class KeyValueStore:
    """A persistent mapping of strings to bytes, which threads and processes can share.

    Each write commits before it returns. If the store is read-only or its volume is full, it can be read, and a write
    raises a `CacheWriteError`.

    Args:
        directory: The directory of the SQLite database, which is opened or created on first use.

    Example:
        >>> store = KeyValueStore(Path("cache/features"))
        >>> store.put_many({"a": b"1"})
        >>> store.get_many(["a", "b"])
        [b'1', None]
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return int(self._execute("SELECT count(*) FROM Cache")[0][0])

    def _execute(self, statement: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._lock, translate_errors(self.directory):
            self._connection = self._connection or open_database(self.directory)
            return execute_statement(self._connection, statement, parameters)

    def get(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if it is absent. A damaged entry raises a `CacheDamageError`."""
        return self.get_many([key])[0]

    def get_many(self, keys: Iterable[str]) -> list[bytes | None]:
        """Return the result of `get` for each of `keys`, in order."""
        contents: list[bytes | None] = []
        for batch in batched(keys, KEYS_PER_QUERY):  # noqa: B911 (the last batch is shorter)
            query = f"SELECT key, value FROM Cache WHERE raw = 1 AND key IN ({','.join('?' * len(batch))})"
            found = {key: _extract_content(key.encode(), value) for key, value in self._execute(query, batch)}
            if None in found.values():
                key = next(key for key, content in found.items() if content is None)
                raise CacheDamageError(f"Entry {key} in {self.directory} is damaged", self.directory.parent)
            contents += map(found.get, batch)
        return contents

    def get_json(self, key: str) -> Any:
        """Return the content of `key` parsed as JSON, or None if it is absent."""
        content = self.get(key)
        return None if content is None else orjson.loads(content)

    def put(self, key: str, content: bytes) -> None:
        """Store `content` under `key`."""
        self._execute(
            "INSERT INTO Cache (key, raw, mode, value) VALUES (?, 1, 1, ?) "
            "ON CONFLICT (key, raw) DO UPDATE SET mode = 1, value = excluded.value",
            (key, _compute_checksum(key.encode(), content) + content),
        )

    def put_many(self, entries: Mapping[str, bytes]) -> None:
        """Store all `entries` in one transaction."""
        with self.transaction():
            for key, content in entries.items():
                self.put(key, content)

    def rename_many(self, new_keys: Mapping[str, str]) -> None:
        """Move entries to the keys that `new_keys` maps them to, in one transaction. No entry is overwritten."""
        with self.transaction():
            for (key, new_key), content in zip(new_keys.items(), self.get_many(new_keys), strict=True):
                if content is not None:
                    value = _compute_checksum(new_key.encode(), content) + content
                    self._execute("UPDATE OR IGNORE Cache SET key = ?, value = ? WHERE key = ?", (new_key, value, key))

    def put_json(self, key: str, value: Any) -> None:
        """Store `value` under `key`, serialized as JSON."""
        self.put(key, orjson.dumps(value))

    def remove(self, key: str) -> None:
        """Remove `key`, if it is present."""
        self._execute("DELETE FROM Cache WHERE key = ?", (key,))

    def items(self) -> Iterator[tuple[str, bytes | None]]:
        """Yield every key with its content, which is None if the entry is damaged."""
        query = (
            f"SELECT rowid, CAST(key AS BLOB), value FROM Cache WHERE rowid > ? ORDER BY rowid LIMIT {ROWS_PER_SCAN}"
        )
        last_row_id = 0
        while rows := self._execute(query, (last_row_id,)):
            last_row_id = max(last_row_id + 1, rows[-1][0])
            for _, key, value in rows:
                yield (key or b"").decode(errors="replace"), _extract_content(key or b"", value)

    def is_database_intact(self) -> bool:
        """Return whether the database's pages and its index are consistent. This reads the whole file."""
        with suppress(CacheDamageError):
            return self._execute("PRAGMA integrity_check(1)") == [("ok",)]
        return False

    def salvage_items(self) -> Iterator[tuple[str, bytes]]:
        """Yield every intact entry once, however damaged the database is."""
        self.close()  # Closing another descriptor of the file would release this connection's locks.
        seen_keys = set()
        for key, value in salvage_rows(self.directory / DATABASE_NAME):
            if key not in seen_keys and (content := _extract_content(key, value)) is not None:
                seen_keys.add(key)
                yield key.decode(), content

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all writes in the block together, or none of them if it raises. A nested block joins the outer one."""
        with self._lock:
            if self._is_in_transaction:
                yield
                return
            try:
                self._execute("BEGIN IMMEDIATE")
                yield
                self._execute("COMMIT")
            finally:
                if self._is_in_transaction:
                    self._execute("ROLLBACK")

    @property
    def _is_in_transaction(self) -> bool:
        return self._connection is not None and self._connection.in_transaction

    def check_writable(self) -> None:
        """Raise a `CacheWriteError` unless a write succeeds, before the work whose result would be lost."""
        self._execute("PRAGMA user_version = 0")

    def compact(self) -> None:
        """Return the free space in the database's pages to the file system."""
        self._execute("VACUUM")

    def write_checkpoint(self) -> None:
        """Copy the write-ahead log into the database file. `close` does so too, but ignores a failure."""
        self._execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        """Close the connection. A later call opens it again."""
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None


def has_damaged_format_file(directory: Path) -> bool:
    """Return whether `directory` has a cache's stores, and a format file that is not JSON."""
    with suppress(OSError):
        try:
            orjson.loads((directory / FORMAT_FILE_NAME).read_bytes())
        except orjson.JSONDecodeError:
            return any(directory.glob(f"*/{DATABASE_NAME}"))
    return False


class Cache:
    """A cache directory, whose stores are opened on first use.

    Args:
        directory: The cache's directory.
        create: Whether to create the cache if it does not exist, instead of raising an `InputError`.

    Example:
        >>> with Cache("cache") as cache:
        ...     reply_count = len(cache.replies)
    """

    def __init__(self, directory: PathLike, *, create: bool = True) -> None:
        self.directory = Path(directory).expanduser().absolute()
        format_path = self.directory / FORMAT_FILE_NAME
        if format_path.exists():
            if has_damaged_format_file(self.directory):
                raise CacheDamageError(f"{format_path} is damaged", self.directory)
            read_json(format_path, CACHE_FORMAT)
        elif not create or self.directory.is_file():
            raise InputError(f"{directory} is not a stancelab cache.")
        else:
            write_json(format_path, {"format": CACHE_FORMAT})

    @cached_property
    def replies(self) -> KeyValueStore:
        """The replies of LLMs."""
        return KeyValueStore(self.directory / "replies")

    @cached_property
    def metadata(self) -> KeyValueStore:
        """Model identities, directory digests and open batches."""
        return KeyValueStore(self.directory / "notes")

    @cached_property
    def features(self) -> KeyValueStore:
        """The outputs of frozen encoders, which can be computed again."""
        return KeyValueStore(self.directory / "features")

    @property
    def stores(self) -> dict[str, KeyValueStore]:
        """Every store, by the name of its directory."""
        return {"replies": self.replies, "notes": self.metadata, "features": self.features}

    def close(self) -> None:
        """Close the stores that were opened."""
        for attribute in vars(self).values():
            if isinstance(attribute, KeyValueStore):
                attribute.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
