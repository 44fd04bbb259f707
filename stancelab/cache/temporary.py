"""A cache for work that must leave no files behind."""

import tempfile
from collections.abc import Generator
from contextlib import contextmanager

from stancelab.cache.store import Cache


@contextmanager
def open_temporary_cache() -> Generator[Cache]:
    """Yield an empty cache, and delete its directory when the block ends."""
    with tempfile.TemporaryDirectory(prefix="stancelab-") as directory, Cache(directory) as cache:
        yield cache
