"""Process a job's requests, and recover from out-of-memory errors with smaller batches."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing

import torch

from stancelab.backend.memory import is_out_of_memory, release_memory
from stancelab.llm.engines.hf.decoding import ContinuousBatcher
from stancelab.llm.engines.hf.fallback import generate_static_batches
from stancelab.llm.engines.hf.limits import SINGLE_REQUEST_LIMITS, BatchLimits, compute_batch_limits
from stancelab.llm.engines.hf.model import ChatModel
from stancelab.llm.engines.hf.prompts import EncodedBatch, Prompt, PromptEncoder
from stancelab.llm.engines.hf.sampling import KeyedReply
from stancelab.llm.job import Job
from stancelab.llm.messages import Request
from stancelab.utils.errors import InputError

logger = logging.getLogger(__name__)

MAX_REQUESTS_PER_IMAGE = 32
"""The requests about an image are admitted together. Those about a stock image are split into groups of this size."""


def process_requests(model: ChatModel, requests: dict[str, Request], job: Job) -> None:
    """Record a reply or a failure in `job` for each request that its budget allows."""
    if not model.accepts_images and any(request.images for request in requests.values()):
        raise InputError(
            f"{model.llm.name} cannot see images. Choose a vision model, or give it text alone "
            "(--text-only, or --task-llm summary=...)."
        )
    _RequestProcessor(model, requests, job).run()


class _RequestProcessor:
    def __init__(self, model: ChatModel, requests: dict[str, Request], job: Job) -> None:
        self._model = model
        self._job = job
        self._encoder = PromptEncoder(model)
        self._remaining = dict(requests)
        self._started_keys: list[str] = []

    def run(self) -> None:
        limits = compute_batch_limits(self._model)
        while self._remaining:
            try:
                self._generate_replies(limits)
                return
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            release_memory()  # The traceback held the batch's tensors until here.
            limits = self._recover_from_memory_error(limits)

    def _recover_from_memory_error(self, limits: BatchLimits) -> BatchLimits:
        """Return halved limits or, if a single request did not fit, fail it and return the full limits."""
        if limits == SINGLE_REQUEST_LIMITS:
            key = next(key for key in self._started_keys if key in self._remaining)
            self._record_failure(key, "out of memory with a batch size of 1; reduce image_size or max_tokens")
            return compute_batch_limits(self._model)
        limits = limits.halve(len(self._remaining))
        logger.warning(f"{self._model.llm.name} ran out of memory; retrying with half the batch size.")
        return limits

    @torch.inference_mode()
    def _generate_replies(self, limits: BatchLimits) -> None:
        max_per_image = min(limits.row_count, MAX_REQUESTS_PER_IMAGE)
        self._started_keys = []
        with closing(self._encoder.encode_requests(dict(self._remaining), max_per_image)) as batches:
            for key, reply in self._start_batches(self._group_prompts(batches), limits):
                del self._remaining[key]
                self._job.record_reply(key, reply)

    def _start_batches(self, groups: Iterator[list[Prompt]], limits: BatchLimits) -> Iterable[KeyedReply]:
        if not self._model.uses_continuous_batching:
            return generate_static_batches(self._model, groups, limits)
        if limits == SINGLE_REQUEST_LIMITS:  # Without follow-ups, the request that does not fit is the first started.
            return ContinuousBatcher(self._model, groups, limits, lambda key: [])
        return ContinuousBatcher(self._model, groups, limits, self._create_follow_ups)

    def _create_follow_ups(self, key: str) -> list[Prompt]:
        requests = self._job.create_follow_ups(key)
        self._remaining |= requests
        return [prompt for group in self._group_prompts([self._encoder.encode_batch(requests)]) for prompt in group]

    def _group_prompts(self, batches: Iterable[EncodedBatch]) -> Iterator[list[Prompt]]:
        """Yield the prompts about an image together, and the others singly. Skip failures and those over budget."""
        for prompts, failures in batches:
            for key, reason in failures.items():
                self._record_failure(key, reason)
            for group in [prompts] if prompts and prompts[0].request.image else ([prompt] for prompt in prompts):
                if reserved_prompts := [prompt for prompt in group if self._reserve_budget(prompt.key)]:
                    self._started_keys += [prompt.key for prompt in reserved_prompts]
                    yield reserved_prompts

    def _reserve_budget(self, key: str) -> bool:
        if not self._job.reserve_budget(key):
            del self._remaining[key]
        return key in self._remaining

    def _record_failure(self, key: str, reason: str) -> None:
        del self._remaining[key]
        self._job.record_failure(key, reason)
