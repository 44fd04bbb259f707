"""The ledger: an append-only file of one command's charges, which outlives the command only if it is interrupted.

The command holds the file's lock, which the operating system releases when the process exits. An unlocked ledger
therefore belongs to an interrupted command.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from heapq import nsmallest
from pathlib import Path
from typing import Any, NamedTuple, Self
from uuid import uuid4

import orjson
from filelock import FileLock

from stancelab.cache.store import Cache
from stancelab.utils.errors import StancelabError
from stancelab.utils.files import check_format

LEDGER_FORMAT = 1
KEY_SAMPLE_SIZE = 16


class Charge(NamedTuple):
    """The cost of one attempt or one batch. A confirmed charge supersedes the unconfirmed one with the same `id`.

    Attributes:
        cost: The cost of the reported tokens or, until the server reports them, the maximum cost.
    """

    id: str
    cost: float
    is_confirmed: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def to_dict(self) -> dict[str, Any]:
        tokens = [self.prompt_tokens, self.completion_tokens]
        return {"charge": self.id, "cost": self.cost, "confirmed": self.is_confirmed, "tokens": tokens}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["charge"], stored["cost"], stored["confirmed"], *stored["tokens"])


class Ledger:
    """A ledger file and its lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path.with_suffix(".lock"), blocking=False, thread_local=False)

    @classmethod
    def create(cls, cache: Cache) -> Self:
        """Return a new ledger, whose file is created and locked by the first write."""
        return cls(cache.directory / "ledgers" / f"{uuid4().hex}.jsonl")

    @classmethod
    def lock_interrupted(cls, cache: Cache, keys: Collection[str]) -> Iterator[Self]:
        """Lock and yield the ledger of each interrupted command that had a job whose requests are mostly in `keys`."""
        for ledger in map(cls, cache.directory.glob("ledgers/*.jsonl")):
            samples = (record["keys"] for record in ledger._read_records() if "keys" in record)
            if any(2 * sum(key in keys for key in sample) > len(sample) for sample in samples):
                with suppress(OSError):  # Its command is running, or the cache is read-only.
                    ledger._lock.acquire()
                    yield ledger

    @classmethod
    def replace_reservation(cls, cache: Cache, reservation_id: str, charges: Collection[Charge]) -> None:
        """Append `charges` to the ledger of each interrupted command that has the charge `reservation_id`."""
        for ledger in map(cls, cache.directory.glob("ledgers/*.jsonl")):
            if any(charge.id == reservation_id for charge in ledger.read_charges()):
                with suppress(OSError), ledger._lock:  # A running command that holds the lock counts them itself.
                    for charge in charges:
                        ledger.append_charge(charge)

    def append_key_sample(self, keys: Collection[str]) -> None:
        """Record a job by its smallest cache keys. Keys are hashes, so those are a uniform sample."""
        self._append_record({"keys": nsmallest(KEY_SAMPLE_SIZE, keys)})

    def append_charge(self, charge: Charge) -> None:
        self._append_record(charge.to_dict())

    def read_charges(self) -> Iterator[Charge]:
        return (Charge.from_dict(record) for record in self._read_records() if "charge" in record)

    def close(self, *, delete: bool) -> None:
        """Release the lock. Unless the file is deleted, the command that resumes this one counts its charges."""
        if delete and self._lock.is_locked:
            self.path.unlink(missing_ok=True)
            self.path.with_suffix(".lock").unlink(missing_ok=True)
        self._lock.release()

    def _append_record(self, record: dict[str, Any]) -> None:
        try:
            if not self._lock.is_locked:
                self._lock.acquire()
                self._append_record({"format": LEDGER_FORMAT})
            with self.path.open("ab") as file:
                file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
        except OSError as error:
            raise StancelabError(
                f"Cannot record the cost in {self.path.parent}: {error.strerror}. "
                "Free some disk space, or use a writable --cache."
            ) from None

    def _read_records(self) -> Iterator[dict[str, Any]]:
        """Yield the records. A line that a kill or a full disk truncated is skipped."""
        with suppress(FileNotFoundError), self.path.open("rb") as lines:
            for line in lines:
                with suppress(orjson.JSONDecodeError):
                    record = orjson.loads(line)
                    if "format" in record:
                        check_format(record["format"], LEDGER_FORMAT, self.path)
                    yield record
