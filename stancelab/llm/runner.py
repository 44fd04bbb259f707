"""The cached runner: it sends each request that the cache lacks once, and stores each reply as it arrives."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import orjson

from stancelab.cache import Cache, CacheWriteError
from stancelab.cache.batches import load_open_batches
from stancelab.llm.budget import Budget
from stancelab.llm.cache_keys import compute_cache_key
from stancelab.llm.cost import Usage, estimate_usage
from stancelab.llm.engine import create_engine
from stancelab.llm.identities import resolve_identity_digests
from stancelab.llm.job import Job, describe_empty_reply
from stancelab.llm.loader import EngineLoader
from stancelab.llm.messages import Reply, Request
from stancelab.llm.settings import LLM
from stancelab.utils.errors import InputError
from stancelab.utils.progress import track_progress

TRUNCATED = "cut-off"
UNPARSABLE = "unreadable"
RETRY_REASONS = (TRUNCATED, UNPARSABLE)
RETRY_TEMPERATURE = 0.7
RETRY_SAMPLE_OFFSET = 1000
CACHED_SAMPLE_SIZE = 64
MAX_PENDING_SHARE_OF_RERUN = 0.1
OVER_BUDGET_REASON = "not sent, because it could exceed the cost limit"

type ReplyParser = Callable[[Request, Reply], object]
"""Returns a false value if the reply to a request cannot be parsed."""


def _list_defects(request: Request, reply: Reply, parse: ReplyParser | None) -> list[str]:
    """Return those of `RETRY_REASONS` that apply to `reply`."""
    defects = [TRUNCATED] if reply.is_truncated else []
    if parse is not None and not parse(request, reply):
        defects.append(UNPARSABLE)
    return defects


def _create_retry_request(request: Request, reply: Reply) -> Request:
    """Return the request that replaces one with a defective reply. An identical request would be a cache hit."""
    if reply.is_truncated:
        return request._replace(max_tokens=2 * request.max_tokens)
    return request._replace(
        temperature=request.temperature or RETRY_TEMPERATURE, sample_index=request.sample_index + RETRY_SAMPLE_OFFSET
    )


class CachedJob(Job):
    """A job that is backed by the cache. Call `add_requests`, then `run`, then read the results by cache key.

    Args:
        llm: The LLM that answers the requests.
        cache: Where replies are looked up and stored.
        budget: The cost limit, which other jobs may share.
        retry_reasons: Those of `RETRY_REASONS` for which a cached reply is requested again.

    Attributes:
        follow_up_sources: Functions that add the follow-ups of the reply to a key, with `add_requests`.
    """

    def __init__(
        self, llm: LLM, cache: Cache, budget: Budget | None = None, retry_reasons: Collection[str] = ()
    ) -> None:
        super().__init__(llm, budget)
        self.engine = create_engine(llm, cache)
        self.identity, self._former_identity = resolve_identity_digests(self.engine)
        self._renamed_keys: dict[str, str] = {}
        self.replies: dict[str, Reply] = {}
        self.failures: dict[str, str] = {}
        self.generated_count = 0
        self.follow_up_sources: list[Callable[[str], None]] = []
        self._cache = cache
        self._cached_samples: list[tuple[Request, Reply]] = []
        self._inline_follow_up_keys: set[str] = set()
        self._retry_reasons = set(retry_reasons)
        self._superseded_replies: dict[str, Reply] = {}
        self._advance_progress: Callable[[int], None] = lambda step_count: None

    @property
    def cached_count(self) -> int:
        return len(self.replies) - self.generated_count

    @property
    def has_replies(self) -> bool:
        return bool(self.replies)

    @property
    def is_mostly_cached(self) -> bool:
        uncached_count = len(self.pending) + len(self.failures) + self.generated_count
        return uncached_count <= MAX_PENDING_SHARE_OF_RERUN * self.cached_count

    @property
    def _all_keys(self) -> Collection[str]:
        return ChainMap[str, Any](self.replies, self.pending)

    def add_requests(
        self, requests: Sequence[Request], parse: ReplyParser | None = None, allow_retry: bool = True
    ) -> list[str]:
        """Look up `requests`, and return the key of each one's result. A retry's reply supersedes a defective one."""
        keys = []
        for request, (key, reply) in zip(requests, self._look_up_replies(requests), strict=True):
            attempt = request
            while reply and allow_retry and (defects := _list_defects(request, reply, parse)):
                attempt = _create_retry_request(attempt, reply)
                ((retry_key, retry_reply),) = self._look_up_replies([attempt])
                if not retry_reply and self._retry_reasons.isdisjoint(defects):
                    break
                self._superseded_replies[retry_key] = reply
                key, reply = retry_key, retry_reply
            if reply:
                self.replies[key] = reply
                if len(self._cached_samples) < CACHED_SAMPLE_SIZE:
                    self._cached_samples.append((attempt, reply))
            elif key not in self.failures:
                self.pending[key] = attempt
            keys.append(key)
        return keys

    def add_request(self, request: Request) -> str:
        """Look up one request, and return the key of its result."""
        return self.add_requests([request])[0]

    def find_cached_reply(self, request: Request) -> Reply | None:
        """Return the cached reply to `request`, without adding the request to the job."""
        return self._look_up_replies([request])[0][1]

    def retain_requests(self, keys: Iterable[str]) -> None:
        """Remove every request whose key is not in `keys`."""
        retained_keys = set(keys)
        self.pending = {key: request for key, request in self.pending.items() if key in retained_keys}
        self.replies = {key: reply for key, reply in self.replies.items() if key in retained_keys}

    def get_reply(self, key: str) -> Reply | None:
        """Return the reply for `key` or, if that is a retry that failed, the defective reply before it."""
        return self.replies.get(key) or self._superseded_replies.get(key)

    def get_unsubmitted_requests(self) -> dict[str, Request]:
        """Return the pending requests, by key, that are not in an open batch of the Batch API."""
        submitted_keys = {key for batch in load_open_batches(self._cache) if batch.id for key in batch.keys}
        if submitted_keys:
            submitted_keys |= {key for former, key in self.get_former_keys().items() if former in submitted_keys}
        return {key: request for key, request in self.pending.items() if key not in submitted_keys}

    def get_former_keys(self) -> dict[str, str]:
        if not self._former_identity:
            return {}
        identity, image_size = self._former_identity, self.llm.image_size
        return {compute_cache_key(request, identity, image_size): key for key, request in self.pending.items()}

    def create_follow_ups(self, key: str) -> dict[str, Request]:
        pending_count = len(self.pending)
        for add_follow_up in self.follow_up_sources:
            add_follow_up(key)
        follow_ups = dict(islice(reversed(self.pending.items()), len(self.pending) - pending_count))
        self._inline_follow_up_keys.update(follow_ups)
        return follow_ups

    def estimate_max_usage(self, request: Request) -> Usage:
        return estimate_usage(request, self.llm, self.engine.reasoning_tokens)

    def calibrate_from_cache(self) -> None:
        """Raise the estimates by as much as the cached replies exceeded theirs."""
        for request, reply in self._cached_samples:
            with suppress(OSError):  # The image of a cached reply was not validated.
                estimate = self.estimate_max_usage(request)
                self.calibration.add_sample(request, estimate, Usage.from_reply(reply), is_cached=True)

    def run(self, loader: EngineLoader) -> None:
        """Send the pending requests. The engine is started only if there are any."""
        if self._renamed_keys and self.engine.is_reachable:  # A mistyped address must not take a server's replies.
            with suppress(CacheWriteError):
                self._cache.replies.rename_many(self._renamed_keys)
            self._renamed_keys = {}
        with self.budget.track_spending():
            self.resume_spending()
            if self.pending:
                self._process_pending(loader)
        for key in list(self.pending):
            self.store_failure(key, OVER_BUDGET_REASON)

    def resume_spending(self) -> None:
        """Count what an interrupted run of this job spent. Call it within `Budget.track_spending`."""
        self.budget.resume_spending(self._cache, self._all_keys)

    def store_reply(self, key: str, reply: Reply) -> None:
        if not reply.answer:
            self.store_failure(key, describe_empty_reply(reply))
            return
        self._cache.replies.put_json(key, reply.to_dict())
        if key in self.pending:
            self.replies[key] = reply
            self.generated_count += 1
            self._complete_request(key)

    def store_failure(self, key: str, reason: str) -> None:
        if key in self.pending:
            self.failures[key] = reason
            self._complete_request(key)

    def _process_pending(self, loader: EngineLoader) -> None:
        from stancelab.cache.claims import process_with_claims

        if self.budget.cache_only:
            raise InputError(
                f"The cache lacks {len(self.pending):,} replies of {self.llm.name}, and none may be requested."
            )
        self._cache.replies.check_writable()
        if self.prices:
            self.budget.open_ledger(self._cache, self._all_keys)
            self.calibrate_from_cache()
        with track_progress(self.llm.name, len(self.pending)) as self._advance_progress:
            process_with_claims(self._cache, self._sort_pending_keys(), partial(self._send_requests, loader))

    def _look_up_replies(self, requests: Sequence[Request]) -> list[tuple[str, Reply | None]]:
        """Return each request's key and its cached reply, which may be stored under the engine's former identity."""
        keys = [compute_cache_key(request, self.identity, self.llm.image_size) for request in requests]
        replies = self._load_replies(keys)
        if self._former_identity:
            former_keys = {
                compute_cache_key(request, self._former_identity, self.llm.image_size): key
                for request, key in zip(requests, keys, strict=True)
                if key not in replies
            }
            for former_key, reply in self._load_replies(list(former_keys)).items():
                self._renamed_keys[former_key] = former_keys[former_key]
                replies[former_keys[former_key]] = reply
        return [(key, replies.get(key)) for key in keys]

    def _load_replies(self, keys: list[str]) -> dict[str, Reply]:
        contents = zip(keys, self._cache.replies.get_many(keys), strict=True)
        return {key: Reply.from_dict(orjson.loads(content)) for key, content in contents if content}

    def _sort_pending_keys(self) -> list[str]:
        """Group the requests by image and sort each group by prompt, so that engines can reuse shared prefixes."""
        groups: dict[str, list[str]] = {}
        for key, request in self.pending.items():
            image = request.image
            groups.setdefault(image.digest if image else key, []).append(key)
        return [key for keys in groups.values() for key in sorted(keys, key=lambda key: self.pending[key].prompt)]

    def _send_requests(self, loader: EngineLoader, keys: list[str]) -> None:
        for key, reply in self._load_replies(keys).items():  # Another process may have stored them since the lookup.
            if key in self.pending:
                self.replies[key] = reply
                self._complete_request(key)
        if requests := {key: self.pending[key] for key in keys if key in self.pending}:
            with loader.acquire_responder(self.engine, self.identity) as respond:
                self._advance_progress(0)
                respond(requests, self)

    def _complete_request(self, key: str) -> None:
        del self.pending[key]
        if key not in self._inline_follow_up_keys:
            self._advance_progress(1)
