"""Open a store's SQLite database, read-only if its volume does not allow more, and explain its errors."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from stancelab.utils.errors import StancelabError, format_option

DATABASE_NAME = "cache.db"
PAGE_SIZE = 4096
BUSY_TIMEOUT_SECONDS = 1
"""How long SQLite waits for a lock before the statement is retried, which lets Ctrl-C interrupt the wait."""

_SETUP_STATEMENTS = (
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = NORMAL",
    # This is the table of diskcache, which wrote the first caches. Only `key`, `raw`, `mode` and `value` are used.
    """CREATE TABLE IF NOT EXISTS Cache (
        rowid INTEGER PRIMARY KEY, key BLOB, raw INTEGER, store_time REAL, expire_time REAL, access_time REAL,
        access_count INTEGER DEFAULT 0, tag BLOB, size INTEGER DEFAULT 0, mode INTEGER DEFAULT 0, filename TEXT,
        value BLOB
    )""",
    "CREATE UNIQUE INDEX IF NOT EXISTS Cache_key_raw ON Cache(key, raw)",
)
_WRITE_ERROR_CODES = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


class CacheWriteError(StancelabError):
    """A cache cannot be written, because it is read-only or its volume is full. It can still be read."""


class CacheDamageError(StancelabError):
    """A part of a cache is damaged."""

    def __init__(self, description: str, cache_directory: Path | None = None) -> None:
        if cache_directory:
            command = f"stancelab cache prune --damaged {format_option('--cache', cache_directory)}"
            description = f"{description}. `{command}` removes the damage and keeps every intact entry."
        super().__init__(description)


def _get_error_code(error: Exception) -> int:
    """Return the primary result code of SQLite, or 0 for another error."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_write_error(error: Exception) -> bool:
    return isinstance(error, OSError) or _get_error_code(error) in _WRITE_ERROR_CODES


@contextmanager
def translate_errors(directory: Path) -> Iterator[None]:
    """Raise a `CacheWriteError` or a `CacheDamageError` for an error of the store in `directory`."""
    try:
        yield
    except (sqlite3.Error, OSError, UnicodeDecodeError) as error:  # A message may quote a damaged schema.
        if isinstance(error, sqlite3.ProgrammingError):
            raise
        if not _is_write_error(error):
            raise CacheDamageError(f"{directory / DATABASE_NAME} is damaged ({error})", directory.parent) from None
        raise CacheWriteError(
            f"Cannot write to the cache in {directory}: it is read-only, or its volume is full ({error}). "
            "Free some space, as `stancelab cache prune` does, or copy the cache and set --cache to the copy."
        ) from None


def execute_statement(connection: sqlite3.Connection, statement: str, parameters: Sequence[Any] = ()) -> list[Any]:
    """Return the rows of `statement`, after waiting for any other process's transaction."""
    while True:
        try:
            return connection.execute(statement, parameters).fetchall()
        except sqlite3.OperationalError as error:
            if _get_error_code(error) != sqlite3.SQLITE_BUSY:
                raise


def _connect(uri: str, *statements: str) -> sqlite3.Connection:
    with ExitStack() as stack:
        connection = sqlite3.connect(
            uri, timeout=BUSY_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False, uri=True
        )
        stack.callback(connection.close)
        for statement in ("PRAGMA trusted_schema = OFF", *statements, "PRAGMA cache_size = -32768"):
            execute_statement(connection, statement)
        stack.pop_all()
    return connection


def open_database(directory: Path) -> sqlite3.Connection:
    """Open or create the database in `directory`. If that needs a write which fails, open it read-only."""
    path = directory.absolute() / DATABASE_NAME
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Setting auto_vacuum is a write, and has an effect only on a new database.
        creation = () if _has_content(path) else (f"PRAGMA page_size = {PAGE_SIZE}", "PRAGMA auto_vacuum = FULL")
        return _connect(path.as_uri(), *creation, *_SETUP_STATEMENTS)
    except (sqlite3.Error, OSError) as error:
        if not _is_write_error(error):
            raise
    return _open_read_only(path)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _open_read_only(path: Path) -> sqlite3.Connection:
    """Open `path` without the shared-memory file that SQLite otherwise creates, even to read."""
    if _has_content(get_log_path(path)):  # In exclusive mode, the write-ahead log's index is kept in memory.
        vfs = "win32-none" if os.name == "nt" else "unix-none"
        return _connect(f"{path.as_uri()}?mode=ro&vfs={vfs}", "PRAGMA locking_mode = EXCLUSIVE")
    if path.is_file() and path.stat().st_size > PAGE_SIZE:  # A single page has no table yet.
        return _connect(f"{path.as_uri()}?immutable=1")
    return _connect(":memory:", *_SETUP_STATEMENTS, "PRAGMA query_only = ON")


def get_log_path(path: Path) -> Path:
    """Return the path of the write-ahead log of the database `path`, which has its latest commits."""
    return path.with_name(f"{path.name}-wal")


def check_unused(directory: Path) -> None:
    """Raise a `StancelabError` if a connection has the database in `directory` open."""
    try:
        with closing(
            sqlite3.connect(directory / DATABASE_NAME, timeout=BUSY_TIMEOUT_SECONDS, autocommit=True)
        ) as connection:
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if _get_error_code(error) == sqlite3.SQLITE_BUSY:
            raise StancelabError(f"Another process is using {directory}. Repeat this command after it ends.") from None
