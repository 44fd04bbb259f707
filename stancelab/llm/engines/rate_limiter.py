"""Client-side flow control: pauses, adaptive concurrency, and limits on requests and tokens per minute."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

logger = logging.getLogger(__name__)

MIN_LOGGED_PAUSE_SECONDS = 5


class RateLimiter:
    """Halves the concurrency when the server throttles, and raises it by one for each round of successes (AIMD)."""

    def __init__(self, max_concurrency: int, rpm: float | None = None, tpm: float | None = None) -> None:
        self.max_concurrency = max_concurrency
        self.concurrency = float(max_concurrency)
        self._seconds_per_request = 60 / rpm if rpm else 0.0
        self._seconds_per_token = 60 / tpm if tpm else 0.0
        self._active_count = 0
        self._pause_end_time = self._next_start_time = self._last_decrease_time = 0.0
        self._lock = asyncio.Lock()
        self._slot_released = asyncio.Event()

    @asynccontextmanager
    async def acquire_slot(self, token_count: int = 0) -> AsyncIterator[float]:
        """Wait until a request of `token_count` tokens may be sent, and yield its start time."""
        async with self._lock:
            while True:
                if (delay := max(self._pause_end_time, self._next_start_time) - time.monotonic()) > 0:
                    await asyncio.sleep(delay)
                elif self._active_count >= int(self.concurrency):
                    self._slot_released.clear()
                    await self._slot_released.wait()
                else:
                    break
            start_time = time.monotonic()
            self._next_start_time = start_time + max(self._seconds_per_request, token_count * self._seconds_per_token)
            self._active_count += 1
        try:
            yield start_time
        finally:
            self._active_count -= 1
            self._slot_released.set()

    def record_success(self, excess_token_count: int = 0) -> None:
        """Raise the concurrency, and delay the next request for any tokens in excess of the estimate."""
        self.concurrency = min(self.max_concurrency, self.concurrency + 1 / self.concurrency)
        self._next_start_time += max(0, excess_token_count) * self._seconds_per_token

    def record_throttling(self, start_time: float, pause_seconds: float) -> None:
        """Pause all requests. One that started before the last decrease does not halve the concurrency again."""
        now = time.monotonic()
        if pause_seconds > MIN_LOGGED_PAUSE_SECONDS and now > self._pause_end_time:
            logger.info(f"The server is rate limiting; pausing for {pause_seconds:.0f} seconds.")
        self._pause_end_time = max(self._pause_end_time, now + pause_seconds)
        if start_time >= self._last_decrease_time:
            self._last_decrease_time = now
            self.concurrency = max(1.0, self.concurrency / 2)
