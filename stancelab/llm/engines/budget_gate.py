"""Admit concurrent requests in order, each once the budget covers its maximum cost."""

import asyncio

from stancelab.llm.cost import Usage
from stancelab.llm.job import Job


class BudgetExhaustedError(Exception):
    """No request is in flight, and the budget does not cover this one. It stays pending."""


class BudgetGate:
    """Reserves and charges a job's attempts.

    Under a cost limit, no more attempts are in flight than have calibrated the estimates. The concurrency thus starts
    at one, and doubles with each round of replies.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._lock = asyncio.Lock()
        self._charged = asyncio.Event()

    async def reserve_budget(self, key: str) -> None:
        """Wait until the pending request `key` may be sent, or raise a `BudgetExhaustedError`."""
        if not self._job.prices:
            return
        async with self._lock:
            while not (self._is_calibrated(key) and self._job.reserve_budget(key)):
                if not self._job.reservations:
                    raise BudgetExhaustedError
                self._charged.clear()
                await self._charged.wait()

    def charge_usage(self, key: str, usage: Usage | None) -> None:
        """End an attempt, whose `usage` is None if it is unknown."""
        self._job.charge_usage(key, usage)
        self._charged.set()

    def _is_calibrated(self, key: str) -> bool:
        job = self._job
        return not job.has_cost_limit or len(job.reservations) < max(1, job.get_sample_count(key))
