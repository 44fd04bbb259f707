"""Atomic writes, versioned JSON, and content digests."""

import hashlib
import os
import shutil
import stat
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import orjson

from stancelab.utils.errors import InputError

PathLike = str | os.PathLike[str]


def compute_digest(value: Any) -> str:
    """Return a 128-bit digest of JSON-like content. The order of a dict's keys has no effect."""
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def compute_file_digest(path: PathLike) -> str:
    checksum = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path per image costs as much as hashing it)
        while chunk := file.read(1 << 18):
            checksum.update(chunk)
    return checksum.hexdigest()[:32]


@contextmanager
def _lock_temporary_directory(directory: Path) -> Iterator[None]:
    """Hold the lock of `directory`, or raise a `TimeoutError`. Remove both when the block ends."""
    from filelock import FileLock

    lock = FileLock(lock_path := directory.with_suffix(".lock"), blocking=False)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        lock.release()
        lock_path.unlink(missing_ok=True)


def remove_stale_writes(directory: Path) -> None:
    """Remove what killed calls of `write_atomically` left in `directory`. A running call holds its lock."""
    for temporary_directory in directory.glob(".stancelab-*.tmp"):
        with suppress(OSError), _lock_temporary_directory(temporary_directory):
            pass


@contextmanager
def write_atomically(path: Path, *, remove_stale: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block succeeds.

    A replaced file keeps its mode and its group, and a symbolic link remains one. A new file gets the umask's mode,
    even from a writer that creates private files, as safetensors does. The temporary path has a directory of its own,
    because such a writer creates further files. `remove_stale` calls `remove_stale_writes`, which lists a directory.
    """
    destination = path.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    previous_status = destination.stat() if destination.exists() else None
    if previous_status and not stat.S_ISREG(previous_status.st_mode):
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    if remove_stale:
        remove_stale_writes(destination.parent)
    directory = destination.with_name(f".stancelab-{uuid4().hex[:12]}.tmp")
    with _lock_temporary_directory(directory):
        directory.mkdir()
        (temporary_path := directory / path.name).touch(0o600 if previous_status else 0o666)
        status = previous_status or temporary_path.stat()
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError, AttributeError):  # Some file systems have no groups or modes, and Windows has no chown.
            temporary_path.chmod(stat.S_IMODE(status.st_mode))
            os.chown(temporary_path, -1, status.st_gid)
        temporary_path.replace(destination)


def get_user_cache_directory() -> Path:
    """Return the directory of the files that all of a user's projects share, such as downloads."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "stancelab"


def check_writable(path: Path) -> None:
    """Raise an `InputError` if `path` cannot be written, before the work that produces it starts."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory.")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"Cannot write {path}: it is read-only.")
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write {path}: {directory} is not a writable directory.")


def write_json(path: Path, content: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(orjson.dumps(content, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY))


def check_format(version: object, supported: int, source: object) -> None:
    if version != supported:
        raise InputError(
            f"{source} has format {version}, and this stancelab reads format {supported}. Upgrade stancelab."
        )


def read_json(path: Path, supported: int, oldest: int | None = None) -> dict[str, Any]:
    """Return the JSON object in `path`, whose `format` must equal `supported`, or be from `oldest` up to it."""
    try:
        content: dict[str, Any] = orjson.loads(path.read_bytes())
        if content["format"] not in range(oldest or supported, supported):
            check_format(content["format"], supported, path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    return content


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
