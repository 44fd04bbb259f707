"""The record of each batch of the Batch API, from the upload of its file until its results are collected."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

import orjson

from stancelab.cache.store import Cache
from stancelab.utils.files import check_format

BATCH_FORMAT = 2
BATCH_KEY_PREFIX = "batch:"


class BatchState(StrEnum):
    """The states of a batch. A final state deletes the record."""

    PREPARED = "prepared"
    """Its file is uploaded, and the provider may or may not have created it."""
    RUNNING = "running"
    """The provider has created it."""
    CHARGED = "charged"
    """It has ended and its usage is in a ledger, but not all of its replies are stored."""
    MISSING = "missing"
    """The provider denied access to it, or does not have it. Only such a record can be pruned."""
    COLLECTED = "collected"
    """Final: its replies are stored."""
    DISCARDED = "discarded"
    """Final: the provider never created it."""


_TRANSITIONS = {
    BatchState.PREPARED: {BatchState.RUNNING, BatchState.MISSING, BatchState.DISCARDED},
    BatchState.RUNNING: {BatchState.CHARGED, BatchState.MISSING},
    BatchState.CHARGED: {BatchState.COLLECTED, BatchState.MISSING},
    BatchState.MISSING: {BatchState.RUNNING, BatchState.DISCARDED},
}


@dataclass
class BatchRecord:
    """A batch that is not collected yet.

    Attributes:
        file_id: The ID of its input file, which identifies it before it has an `id`.
        keys: The cache keys of its requests.
        parameters: The union of its requests' parameters.
        max_usage: The most prompt and completion tokens that it can consume, or None if they were not estimated.
        prices: The prices of those tokens when it was submitted, or None.
        id: The provider's ID, or an empty string.
    """

    file_id: str
    keys: list[str]
    parameters: dict[str, Any]
    max_usage: tuple[int, int] | None = None
    prices: tuple[float, float] | None = None
    id: str = ""
    state: BatchState = BatchState.PREPARED

    @property
    def metadata_key(self) -> str:
        return BATCH_KEY_PREFIX + self.file_id

    def save(self, cache: Cache) -> None:
        cache.metadata.put_json(self.metadata_key, self.to_dict())

    def load_state(self, cache: Cache) -> BatchState:
        """Return the stored state, which another process may have advanced."""
        stored = cache.metadata.get_json(self.metadata_key)
        return self.from_dict(stored).state if stored else BatchState.COLLECTED

    def set_state(self, cache: Cache, state: BatchState) -> None:
        """Move to `state`, and store that."""
        if state != self.state and state not in _TRANSITIONS[self.state]:
            raise ValueError(f"A batch cannot move from the state {self.state} to {state}.")
        self.state = state
        if state in _TRANSITIONS:
            self.save(cache)
        else:
            cache.metadata.remove(self.metadata_key)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": BATCH_FORMAT,
            "state": self.state,
            "id": self.id,
            "file": self.file_id,
            "keys": self.keys,
            "parameters": self.parameters,
            "max_usage": self.max_usage,
            "prices": self.prices,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Read a record. Format 1 has only `file`, `keys`, `parameters` and `id`."""
        check_format(stored.get("format", BATCH_FORMAT), BATCH_FORMAT, f"The record of batch {stored['id']}")
        state = BatchState(stored.get("state") or (BatchState.RUNNING if stored["id"] else BatchState.PREPARED))
        max_usage, prices = stored.get("max_usage"), stored.get("prices")
        return cls(stored["file"], stored["keys"], stored["parameters"], max_usage, prices, stored["id"], state)


def load_open_batches(cache: Cache) -> list[BatchRecord]:
    """Return the record of each batch that is not collected yet."""
    return [
        BatchRecord.from_dict(orjson.loads(content))
        for key, content in cache.metadata.items()
        if content and key.startswith(BATCH_KEY_PREFIX)
    ]
