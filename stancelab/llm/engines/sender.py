"""Send chat completion requests concurrently, with bounded retries."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import cycle
from typing import Any, NamedTuple

import aiohttp
import orjson

from stancelab.data.images import ImageFile
from stancelab.llm.cost import Usage, estimate_usage
from stancelab.llm.engines.budget_gate import BudgetExhaustedError, BudgetGate
from stancelab.llm.engines.client import (
    compute_delay,
    fetch_response,
    get_proxy,
    open_session,
    raise_socket_limit,
    run_coroutine,
)
from stancelab.llm.engines.errors import BadRequestError, ConnectError, ForbiddenError, RateLimitError, TransientError
from stancelab.llm.engines.http_engine import IMAGE_CACHE_SIZE, HTTPEngine
from stancelab.llm.engines.protocol import Outcome, parse_response
from stancelab.llm.engines.rate_limiter import RateLimiter
from stancelab.llm.job import Job, describe_empty_reply
from stancelab.llm.messages import Reply, Request, RequestError
from stancelab.utils.errors import EngineError
from stancelab.utils.parallel import get_worker_count

RATE_LIMIT_ATTEMPTS_FACTOR = 4
MAX_PARAMETER_CHANGES = 10
MAX_CONSECUTIVE_FAILURES = 100
MAX_INITIAL_TRUNCATIONS = 10
MAX_PROBE_REQUESTS = 3
SHUTDOWN_TIMEOUT_SECONDS = 60

type _ImageUrls = Mapping[ImageFile, str]


class _Endpoint(NamedTuple):
    url: str
    proxy: str | None


class _ParametersChangedError(TransientError):
    """The engine has adapted its parameters, so the request is sent again without a delay."""

    def __init__(self, result: Reply | Exception) -> None:
        super().__init__("the reply contained only reasoning" if isinstance(result, Reply) else str(result), 0)


class _TruncatedReasoningError(RequestError):
    """The reply reached its token limit before its answer, so it was billed at its maximum cost."""


class _Sender:
    max_initial_truncations = MAX_INITIAL_TRUNCATIONS

    def __init__(
        self, engine: HTTPEngine[Any], urls: Sequence[str], job: Job, session: aiohttp.ClientSession, executor: Executor
    ) -> None:
        self.engine = engine
        self.llm = engine.llm
        self.api_key = engine.api_key
        self.job = job
        self.session = session
        self.limiter = RateLimiter(self.llm.concurrency or engine.default_concurrency, self.llm.rpm, self.llm.tpm)
        self.endpoints = deque(_Endpoint(f"{url}/chat/completions", get_proxy(url)) for url in urls)
        loop = asyncio.get_running_loop()
        # Images are encoded in threads, and concurrent requests with the same image await the same future.
        self.submit_image = lru_cache(IMAGE_CACHE_SIZE)(
            lambda image: loop.run_in_executor(executor, engine.encode_image, image)
        )
        self.workers: list[asyncio.Task[None]] = []
        self.in_flight_workers: set[asyncio.Task[Any] | None] = set()
        self.budget_gate = BudgetGate(job)
        self.shutdown_timeout = asyncio.timeout(None)
        self.fatal_error: Exception | None = None
        self.consecutive_failure_count = self.truncation_count = 0
        self.last_response_time = 0.0

    async def send_all(self, requests: dict[str, Request]) -> None:
        queue = iter(requests.items())
        worker_count = min(self.limiter.max_concurrency, len(requests))
        raise_socket_limit(worker_count * len(self.endpoints))
        with suppress(TimeoutError):
            async with self.shutdown_timeout, asyncio.TaskGroup() as group:
                self.workers = [group.create_task(self._run_worker(queue)) for _ in range(worker_count)]
        if self.fatal_error:
            raise self.fatal_error

    async def _run_worker(self, queue: Iterator[tuple[str, Request]]) -> None:
        try:
            while not self.fatal_error and (item := next(queue, None)):
                await self._process_request(*item, {})
        except Exception as error:
            self._shut_down(error)

    def _shut_down(self, error: Exception) -> None:
        """Stop sending. After an `EngineError`, the requests in flight may finish, because they are billed anyway."""
        if self.fatal_error:
            return
        self.fatal_error = error
        for worker in self.workers:
            if worker not in self.in_flight_workers or not isinstance(error, EngineError):
                worker.cancel()
        self.shutdown_timeout.reschedule(asyncio.get_running_loop().time() + SHUTDOWN_TIMEOUT_SECONDS)

    async def _process_request(self, key: str, request: Request, image_urls: dict[ImageFile, str]) -> None:
        """Record the result of a request, and then send its follow-ups while the server has their prefix cached."""
        try:
            self.job.store_reply(key, await self._fetch_reply(key, request, image_urls))
        except BudgetExhaustedError:
            return
        except (RequestError, TransientError) as error:
            self._record_failure(key, error)
            return
        self.consecutive_failure_count = 0
        if not self.fatal_error:
            for follow_up_key, follow_up in self.job.create_follow_ups(key).items():
                await self._process_request(follow_up_key, follow_up, image_urls)

    def _record_failure(self, key: str, error: Exception) -> None:
        if isinstance(error, ForbiddenError) and not self.job.has_replies:
            raise EngineError(f"The server denied access; check {self.engine.api_key_variable} ({error})")
        self._store_failure(key, error)
        if isinstance(error, TransientError) or not self.job.is_mostly_cached:
            self.consecutive_failure_count += 1
        if self.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES and self.job.pending:
            raise EngineError(f"{MAX_CONSECUTIVE_FAILURES} consecutive requests failed: {error}")

    def _store_failure(self, key: str, error: Exception) -> None:
        """Fail the request, and stop a job that has paid for several truncated replies but has no answer yet."""
        self.job.store_failure(key, str(error))
        self.truncation_count += isinstance(error, _TruncatedReasoningError)
        if self.truncation_count >= self.max_initial_truncations and self.job.pending and not self.job.has_replies:
            raise EngineError(
                f"{self.truncation_count} replies of {self.llm.name} were cut off before their answer, and none was "
                "complete. Raise --max-tokens, or use a model that reasons less."
            )

    async def _fetch_reply(self, key: str, request: Request, image_urls: dict[ImageFile, str]) -> Reply:
        """Add the request's images to `image_urls`, and attempt it until it succeeds or its attempts run out."""
        start_time = time.monotonic()
        self.endpoints.rotate()
        endpoints = cycle(list(self.endpoints))
        for image in request.images:
            image_urls[image] = image_urls.get(image) or await self.submit_image(image)
        failure_counts = Counter[type[TransientError]]()
        while True:
            try:
                return await self._attempt_request(key, request, image_urls, next(endpoints))
            except TransientError as error:
                kind = type(error) if isinstance(error, RateLimitError | _ParametersChangedError) else TransientError
                failure_counts[kind] += 1
                if self._can_retry(error, failure_counts[kind]):
                    await asyncio.sleep(compute_delay(failure_counts[kind], error))
                    continue
                # The server is down if no request got a response during the second half of these attempts.
                if isinstance(error, ConnectError) and self.last_response_time < (start_time + time.monotonic()) / 2:
                    raise EngineError(str(error)) from None
                raise

    def _can_retry(self, error: TransientError, failure_count: int) -> bool:
        never_connected = isinstance(error, ConnectError) and not self.last_response_time and len(self.endpoints) == 1
        if self.fatal_error or never_connected:
            return False
        if isinstance(error, _ParametersChangedError):
            return failure_count <= MAX_PARAMETER_CHANGES
        factor = RATE_LIMIT_ATTEMPTS_FACTOR if isinstance(error, RateLimitError) else 1
        return bool(failure_count < self.llm.attempts * factor)

    async def _attempt_request(self, key: str, request: Request, image_urls: _ImageUrls, endpoint: _Endpoint) -> Reply:
        """Make one attempt. Each has its own reservation, because adapted parameters can raise the cost."""
        await self.budget_gate.reserve_budget(key)
        body = self.engine.create_body(request, image_urls)
        outcome = await self._post_body(key, request, body, endpoint)
        result = outcome.result
        if not isinstance(result, TransientError | EngineError):
            self.last_response_time = time.monotonic()
            if self.engine.adapt_parameters(outcome, body):
                raise _ParametersChangedError(result)
        if isinstance(result, Exception):
            raise result
        if not result.answer:
            raise (_TruncatedReasoningError if result.is_truncated else RequestError)(describe_empty_reply(result))
        return result

    async def _post_body(self, key: str, request: Request, body: dict[str, Any], endpoint: _Endpoint) -> Outcome:
        """Send `body` and charge its usage, which is unknown from when it is sent until its response is parsed."""
        estimated_tokens = estimate_usage(request, self.llm).total if self.llm.tpm else 0
        usage: Usage | None = Usage()
        worker = asyncio.current_task()
        try:
            async with self.limiter.acquire_slot(estimated_tokens) as start_time:
                self.in_flight_workers.add(worker)
                usage = None
                response = await fetch_response(self.session, *endpoint, self.api_key, orjson.dumps(body))
                outcome = parse_response(response, self.llm.name, self.api_key, request.texts)
                usage = outcome.usage
                if isinstance(outcome.result, Reply):
                    self.limiter.record_success(outcome.result.total_tokens - estimated_tokens)
                elif isinstance(outcome.result, RateLimitError):
                    self.limiter.record_throttling(start_time, outcome.result.retry_after or 1)
                elif response.status == 503:
                    self.limiter.record_throttling(start_time, 1)
                return outcome
        except ConnectError:
            usage = Usage()
            raise
        finally:
            self.in_flight_workers.discard(worker)
            self.budget_gate.charge_usage(key, usage)


class _Prober(_Sender):
    """Sends requests one at a time, until one gets a reply. One that the server rejects stays pending."""

    max_initial_truncations = MAX_PROBE_REQUESTS

    async def send_all(self, requests: dict[str, Request]) -> None:
        for key, request in requests.items():
            try:
                self.job.store_reply(key, await self._fetch_reply(key, request, {}))
                return
            except BudgetExhaustedError, BadRequestError:  # A deployment may accept only batches.
                continue
            except (RequestError, TransientError) as error:
                self._store_failure(key, error)


def send_requests(
    engine: HTTPEngine[Any], urls: Sequence[str], requests: dict[str, Request], job: Job, *, as_probe: bool = False
) -> None:
    """Send `requests` to the replicas at `urls` in turn, and record each result in `job`.

    With `as_probe`, they are sent one at a time until one gets a reply, and the rest stay pending.
    """

    async def run_sender(executor: Executor) -> None:
        async with open_session(engine.api_key, engine.extra_headers, engine.llm.timeout) as session:
            await (_Prober if as_probe else _Sender)(engine, urls, job, session, executor).send_all(requests)

    with ThreadPoolExecutor(get_worker_count()) as image_executor:
        run_coroutine(run_sender(image_executor))
