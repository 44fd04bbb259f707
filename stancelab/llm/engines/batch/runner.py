"""Run a job through OpenAI's Batch API: probe the model, pack the requests into batches, and wait for those."""

import logging
import math
import tempfile
from collections import defaultdict, deque
from collections.abc import Collection
from functools import lru_cache
from itertools import islice
from time import sleep
from typing import IO, Any

import orjson

from stancelab.cache.batches import BatchRecord, load_open_batches
from stancelab.llm.cost import Usage
from stancelab.llm.engines.batch.client import ENDPOINT
from stancelab.llm.engines.batch.lifecycle import BatchLifecycle
from stancelab.llm.engines.batch.output import BatchOutput
from stancelab.llm.engines.client import compute_delay
from stancelab.llm.engines.http_engine import IMAGE_CACHE_SIZE, HTTPEngine
from stancelab.llm.engines.sender import MAX_CONSECUTIVE_FAILURES, MAX_PROBE_REQUESTS, send_requests
from stancelab.llm.job import Job
from stancelab.llm.messages import Reply, RequestError
from stancelab.utils.errors import EngineError

logger = logging.getLogger(__name__)

MAX_REQUESTS = 50_000
MAX_BYTES = 190_000_000
MAX_POLL_INTERVAL_SECONDS = 60
MAX_UNPROBED_REQUESTS = 10


class BatchRunner:
    """Runs the batches of one job.

    Args:
        engine: The engine, whose provider has the Batch API.
        job: The job, whose prices are the batch prices.
        probe_price_factor: The ratio of the provider's ordinary prices to its batch prices.
    """

    def __init__(self, engine: HTTPEngine[Any], job: Job, probe_price_factor: float) -> None:
        self.engine = engine
        self.job = job
        self.probe_price_factor = probe_price_factor
        self.lifecycle = BatchLifecycle(engine, job)
        self.running_batches: list[BatchRecord] = []
        self.max_batch_size = MAX_REQUESTS
        self.max_running_count = math.inf
        self.queue_full_count = self.consecutive_failure_count = 0
        self._encode_image = lru_cache(IMAGE_CACHE_SIZE)(engine.encode_image)

    def resume_batches(self, keys: Collection[str]) -> None:
        """Resume the open batches of earlier commands that contain any of `keys`."""
        if batches := load_open_batches(self.engine.cache):
            self.lifecycle.current_keys = self.job.get_former_keys()
            overlapping = [batch for batch in batches if any(key in keys for key in self.lifecycle.get_keys(batch))]
            self.running_batches += filter(self.lifecycle.resume_batch, overlapping)

    def run(self, keys: Collection[str]) -> None:
        """Submit batches and collect their results, until no request is pending that the budget covers."""
        self._probe_model(self._select_unsubmitted(keys))
        self._warn_about_cost_limit(self._select_unsubmitted(keys))
        while True:
            queue = deque(self._select_unsubmitted(keys))
            if queue and self.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
                raise EngineError(f"{self.consecutive_failure_count:,} consecutive requests in batches failed.")
            while queue and len(self.running_batches) < self.max_running_count:
                self._submit_batch(queue)
            if not self.running_batches:
                return
            self._wait_for_one_batch()

    def wait_for_all_batches(self) -> None:
        while self.running_batches:
            self._wait_for_one_batch()

    def _select_unsubmitted(self, keys: Collection[str]) -> list[str]:
        running_keys = {key for batch in self.running_batches for key in self.lifecycle.get_keys(batch)}
        return [key for key in keys if key in self.job.pending and key not in running_keys]

    def _probe_model(self, keys: list[str]) -> None:
        """Send one request of each kind directly. That reveals rejected parameters, reasoning and the real usage."""
        job = self.job
        keys_by_kind = defaultdict(list)
        for key in keys:
            request = job.pending[key]
            keys_by_kind[bool(request.images), request.max_tokens, request.temperature, request.logprobs].append(key)
        with job.scale_prices(self.probe_price_factor):
            for kind_keys in keys_by_kind.values():
                needs_calibration = job.has_cost_limit and not job.get_sample_count(kind_keys[0])
                if needs_calibration or len(kind_keys) > MAX_UNPROBED_REQUESTS:
                    probe_keys = islice(filter(job.can_afford, kind_keys), MAX_PROBE_REQUESTS)
                    probes = {key: job.pending[key] for key in probe_keys}
                    send_requests(self.engine, self.engine.urls, probes, job, as_probe=True)

    def _warn_about_cost_limit(self, keys: list[str]) -> None:
        job = self.job
        if not job.has_cost_limit or not any(map(job.can_afford, keys)):
            return
        max_cost = sum(map(job.estimate_calibrated_usage, keys), Usage()).apply_prices(job.prices)
        if not job.budget.can_afford(max_cost):
            logger.warning(
                f"--max-cost does not cover the maximum cost of all {len(keys):,} requests, {max_cost:,.4f}. They are "
                "submitted in consecutive batches, each of which can take a day."
            )

    def _submit_batch(self, queue: deque[str]) -> None:
        """Submit one batch with as many of the requests in `queue` as fit, if the budget covers any."""
        with tempfile.TemporaryFile(dir=self.engine.cache.directory) as file:
            keys, max_usage = self._write_requests(queue, file)
            if not keys:
                return
            file_id = self.lifecycle.client.upload_file(file)
        parameters: dict[str, Any] = {}
        for key in keys:
            parameters |= self.engine.get_parameters(self.job.pending[key])
        token_counts = max_usage.prompt_tokens, max_usage.completion_tokens
        batch = BatchRecord(file_id, keys, parameters, token_counts, self.job.prices)
        self.lifecycle.submit_batch(batch)
        self.running_batches.append(batch)

    def _write_requests(self, queue: deque[str], file: IO[bytes]) -> tuple[list[str], Usage]:
        """Move requests from `queue` to `file`, and return their keys and maximum usage. Skip those over budget."""
        keys: list[str] = []
        max_usage = Usage()
        while queue and len(keys) < self.max_batch_size:
            key = queue.popleft()
            extended_usage = max_usage + self.job.estimate_calibrated_usage(key)
            if not self.job.budget.can_afford(extended_usage.apply_prices(self.job.prices)):
                continue
            try:
                line = self._serialize_request(key)
            except RequestError as error:
                self.job.store_failure(key, str(error))
                continue
            if keys and file.tell() + len(line) > MAX_BYTES:
                queue.appendleft(key)
                break
            file.write(line)
            keys.append(key)
            max_usage = extended_usage
        return keys, max_usage

    def _serialize_request(self, key: str) -> bytes:
        request = self.job.pending[key]
        body = self.engine.create_body(request, {image: self._encode_image(image) for image in request.images})
        line = {"custom_id": key, "method": "POST", "url": ENDPOINT, "body": body}
        return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)

    def _wait_for_one_batch(self) -> None:
        poll_interval = 0.5
        while True:
            for batch in self.running_batches:
                if output := self.lifecycle.download_output(batch):
                    self.running_batches.remove(batch)
                    self._collect_batch(batch, output)
                    return
            sleep(poll_interval)
            poll_interval = min(MAX_POLL_INTERVAL_SECONDS, poll_interval * 1.5)

    def _collect_batch(self, batch: BatchRecord, output: BatchOutput) -> None:
        pending_count = len(self.job.pending)
        self.lifecycle.collect_batch(batch, output)
        if output.is_queue_full:
            self._decrease_load(batch, output)
            return
        self._increase_load(batch)
        if self.job.is_mostly_cached or any(isinstance(item.result, Reply) for item in output.outcomes.values()):
            self.consecutive_failure_count = 0
        else:
            self.consecutive_failure_count += pending_count - len(self.job.pending)

    def _decrease_load(self, batch: BatchRecord, output: BatchOutput) -> None:
        """After the account's queue was full, run fewer batches at once, or else smaller ones, or else wait."""
        self.max_running_count = max(1, len(self.running_batches))
        if self.running_batches:
            return
        self.max_batch_size = max(1, len(batch.keys) // 2)
        if len(batch.keys) == 1:
            self.queue_full_count += 1
            if self.queue_full_count >= 2 * self.engine.llm.attempts:
                raise EngineError(f"The account's batch queue is full ({output.describe_errors()})")
            sleep(compute_delay(self.queue_full_count))

    def _increase_load(self, batch: BatchRecord) -> None:
        """Raise the limit that bound an accepted batch, because the queue may have been full only for a while."""
        self.queue_full_count = 0
        if self.max_batch_size <= len(batch.keys) < MAX_REQUESTS:
            self.max_batch_size = min(MAX_REQUESTS, 2 * len(batch.keys))
        else:
            self.max_running_count += 1
