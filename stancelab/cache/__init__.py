"""The content-addressed store of LLM replies and encoder features."""

from stancelab.cache.archive import export_cache, import_cache
from stancelab.cache.database import CacheWriteError
from stancelab.cache.maintenance import stats, verify
from stancelab.cache.pruning import prune
from stancelab.cache.store import Cache, KeyValueStore

__all__ = ["Cache", "CacheWriteError", "KeyValueStore", "export_cache", "import_cache", "prune", "stats", "verify"]
