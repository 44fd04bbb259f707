"""The digests of an engine's identity, which are part of its cache keys. A cache can pin them for a replication."""

from typing import Any, NamedTuple

from stancelab.cache import Cache
from stancelab.llm.engine import Engine
from stancelab.llm.settings import LLM
from stancelab.utils.files import compute_digest


class IdentityDigests(NamedTuple):
    current: str
    former: str | None
    """The digest under which an earlier version cached the engine's replies, if it differs."""


def resolve_identity_digests(engine: Engine[Any]) -> IdentityDigests:
    """Return the digests that the engine's cache pins, or else those that the engine determines."""
    if pinned := engine.cache.metadata.get_json(_get_pin_key(engine.llm)):
        return IdentityDigests(*pinned)
    identity = engine.get_identity()
    former_identity = engine.get_former_identity(identity)
    return IdentityDigests(compute_digest(identity), compute_digest(former_identity) if former_identity else None)


def pin_identity_digests(cache: Cache, llm: LLM, digests: IdentityDigests) -> None:
    """Make `llm` find the replies that were cached under `digests`, without its server, its weights or its device.

    Only a cache that receives no new replies may have pins, since those could come from another model.
    """
    cache.metadata.put_json(_get_pin_key(llm), list(digests))


def _get_pin_key(llm: LLM) -> str:
    return f"pinned identity:{compute_digest(llm.get_reply_settings())}"
