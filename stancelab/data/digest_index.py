"""Remember the digests of many files, so that a rerun reads only the files that changed.

As in Git's index, a file is unchanged if its size, inode and timestamps are. Unlike the modification time, the
status change time cannot be set by a program, so a copy that preserves timestamps is still detected.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from stancelab.utils.errors import InputError
from stancelab.utils.files import compute_digest, get_user_cache_directory, read_json, write_json

INDEX_FORMAT = 1
MIN_PATH_COUNT = 256
MIN_AGE_SECONDS = 3.0
"""A newer file is not indexed, because another edit might get the same timestamps. FAT rounds them to 2 seconds."""


def _get_signature(path: str, max_time: float) -> str:
    """Return text that any edit of the file changes, or an empty string if it is unreadable or after `max_time`."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening it refreshes a network file system's status.
    except OSError, ValueError:
        return ""
    status = os.fstat(descriptor)
    os.close(descriptor)
    if status.st_ctime > max_time:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path!a}"


def look_up_digests(
    paths: Sequence[str], compute_digests: Callable[[Sequence[str]], dict[str, str]], unreadable: str
) -> dict[str, str]:
    """Return `compute_digests(paths)`, calling it only for the files that the user's index lacks.

    The digest `unreadable` is not indexed. Nothing is on Windows, which has no status change time.
    """
    if len(paths) < MIN_PATH_COUNT or os.name == "nt":
        return compute_digests(paths)
    directory = os.path.dirname(os.path.commonprefix(paths))  # noqa: PTH120, RUF071 (commonpath is slow)
    index_path = get_user_cache_directory() / "digests" / f"{compute_digest(ascii(directory))}.json"
    index: dict[str, str] = {}
    with suppress(InputError):
        index = read_json(index_path, INDEX_FORMAT).get("digests", {})
    max_time = time.time() - MIN_AGE_SECONDS
    signatures = [_get_signature(path, max_time) for path in paths]  # First, in case a file changes meanwhile.
    digests = {path: index.get(signature, "") for path, signature in zip(paths, signatures, strict=True)}
    if new_paths := [path for path, digest in digests.items() if not digest]:
        digests |= compute_digests(new_paths)
        pairs = zip(signatures, digests.values(), strict=True)
        new_index = {signature: digest for signature, digest in pairs if signature and digest != unreadable}
        if not new_index.keys() <= index.keys():
            with suppress(OSError):
                write_json(index_path, {"format": INDEX_FORMAT, "digests": new_index})
    return digests
