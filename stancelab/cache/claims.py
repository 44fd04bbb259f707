"""Prevent two processes that share a cache from requesting the same reply.

A claim is a `.keys` file whose process holds the matching `.lock` file. The operating system releases that lock when
the process exits, so a crash leaves no claim in force.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from stancelab.cache.store import Cache

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5


def _remove_claim(claim_path: Path) -> None:
    for suffix in (".keys", ".lock"):
        claim_path.with_suffix(suffix).unlink(missing_ok=True)


def _read_claimed_keys(claim_path: Path) -> list[str]:
    """Return the keys of an active claim. Remove a stale claim, and return no keys."""
    try:
        with FileLock(claim_path.with_suffix(".lock"), blocking=False):
            pass
    except Timeout:
        return claim_path.read_text().split()
    _remove_claim(claim_path)
    return []


@contextmanager
def _claim_available_keys(directory: Path, keys: Sequence[str]) -> Iterator[list[str]]:
    """Claim and yield those of `keys` that no running process has claimed."""
    claim_path = directory / f"{uuid4().hex}.keys"
    claim_lock, directory_lock = FileLock(claim_path.with_suffix(".lock")), FileLock(directory / "gate")
    try:
        with directory_lock:
            claimed_keys = {key for path in directory.glob("*.keys") for key in _read_claimed_keys(path)}
            available_keys = [key for key in keys if key not in claimed_keys]
            claim_lock.acquire()
            claim_path.write_text("\n".join(available_keys))
        yield available_keys
    finally:
        with directory_lock:
            claim_lock.release()
            _remove_claim(claim_path)


def process_with_claims(cache: Cache, keys: Sequence[str], process: Callable[[list[str]], None]) -> None:
    """Pass each of `keys` to `process` exactly once, while no other process has claimed it.

    Args:
        cache: The shared cache.
        keys: The cache keys to process.
        process: Called with the keys that are available now, and again as other processes release the rest.
    """
    directory = cache.directory / "claims"
    directory.mkdir(exist_ok=True)
    has_logged = False
    while keys:
        with _claim_available_keys(directory, keys) as available_keys:
            if available_keys:
                process(available_keys)
        processed_keys = set(available_keys)
        if keys := [key for key in keys if key not in processed_keys]:
            if not has_logged:
                logger.info(
                    f"Another process on this cache is requesting {len(keys):,} of these replies. Waiting for it."
                )
                has_logged = True
            time.sleep(POLL_INTERVAL_SECONDS)
