"""The requests of one task, and the verdicts that their replies and follow-ups state."""

from collections.abc import Iterable, Sequence
from itertools import batched, chain
from typing import NamedTuple

import pandas as pd

from stancelab.data import Posts
from stancelab.llm.cost import Usage
from stancelab.llm.messages import Reply, Request
from stancelab.llm.runner import CachedJob
from stancelab.reasoning.assignments import TaskAssignment
from stancelab.reasoning.follow_up import FollowUpBuilder

REQUESTS_PER_LOOKUP = 500


class SampleResult(NamedTuple):
    """The result of one request. After a failed retry or follow-up, it has both a reply and a `failure_reason`.

    Attributes:
        reply: The reply, or None if the request failed.
        text: The reply's answer. If the task has verdicts, `VerdictParser.parse` returns `verdict` for this text.
        verdict: The label that the reply, or else its follow-up, states.
        follow_up: The reply to the follow-up.
        is_final: False if the reply needs a follow-up that has no reply yet.
        failure_reason: Why the request, its retry or its follow-up failed.
    """

    reply: Reply | None
    text: str = ""
    verdict: str | None = None
    follow_up: Reply | None = None
    is_final: bool = True
    failure_reason: str = ""

    @property
    def replies(self) -> list[Reply]:
        """The reply and the follow-up's reply, where they exist."""
        return [reply for reply in (self.reply, self.follow_up) if reply]


type RowResults = dict[int, list[SampleResult]]
"""The results of one task by row index, with one result for each sample."""


class TaskRequests:
    """Adds a task's requests for `posts` to `job`, with the follow-ups that their cached replies need.

    A request is kept only if it may still be sent, followed up or retried, so a rerun holds few prompts in memory.
    """

    def __init__(self, assignment: TaskAssignment, posts: Posts, job: CachedJob) -> None:
        task, llm, sample_count, logprobs = assignment
        self.job = job
        self._parser = task.create_parser(posts.codebook)
        self.has_verdicts = self._parser is not None
        self._builder = FollowUpBuilder(assignment, posts.codebook)
        self._verdict_by_reply_key: dict[str, str | None] = {}
        self._follow_up_key_by_key: dict[str, str] = {}
        self._requests: dict[str, Request] = {}

        requests = chain.from_iterable(task.create_requests(posts, llm, sample_count, logprobs))
        keys = [key for batch in batched(requests, REQUESTS_PER_LOOKUP) for key in self._add_requests(batch)]  # noqa: B911
        if self.has_verdicts:
            self.add_follow_ups()
            retry_keys = self._add_retries()
            keys = [retry_keys.get(key, key) for key in keys]
            job.follow_up_sources.append(lambda key: self.add_follow_ups([key] if key in self._requests else []))
        self.has_superseded_replies = bool(self._requests.keys() - keys)
        self._row_keys = dict(zip(posts.rows.index.tolist(), batched(keys, sample_count), strict=True))  # noqa: B911

    @property
    def follow_up_keys(self) -> set[str]:
        return set(self._follow_up_key_by_key.values())

    def _add_requests(self, requests: Sequence[Request]) -> list[str]:
        """Add `requests` to the job and return their keys. Keep those that lack a cached reply or its verdict."""
        keys = self.job.add_requests(requests)
        for key, request in zip(keys, requests, strict=True):
            if reply := self.job.replies.get(key):
                self._verdict_by_reply_key[key] = self._parse_verdict(request, reply)
            if not reply or (self.has_verdicts and not self._verdict_by_reply_key[key]):
                self._requests[key] = request
        return keys

    def add_follow_ups(self, keys: Iterable[str] | None = None) -> None:
        """Add the follow-up of each reply that needs one to the job, for `keys` or else for all requests."""
        if not self.has_verdicts:
            return
        follow_ups = {
            key: follow_up
            for key in (self._requests if keys is None else keys)
            if (reply := self.job.replies.get(key))
            and key not in self._follow_up_key_by_key
            and not self._get_verdict(key)
            and (follow_up := self._builder.create_request(self._requests[key], reply))
        }
        if follow_ups:
            follow_up_keys = self.job.add_requests(list(follow_ups.values()), allow_retry=False)
            self._follow_up_key_by_key.update(zip(follow_ups, follow_up_keys, strict=True))

    def _add_retries(self) -> dict[str, str]:
        """Look up the retries of the cached replies that have no verdict even after their follow-up.

        These lookups are made one at a time, so they are left to the few replies that need them.

        Returns:
            The key of the result for each such reply's key.
        """
        requests = {
            key: request
            for key, request in self._requests.items()
            if key in self.job.replies and not self._get_verdict(key)
        }
        keys = self.job.add_requests(list(requests.values()), self._find_cached_verdict)
        self._requests.update(zip(keys, requests.values(), strict=True))
        self.add_follow_ups(set(keys) - requests.keys())
        return dict(zip(requests, keys, strict=True))

    def estimate_follow_ups(self) -> list[Usage]:
        """Return the maximum usage of each follow-up that a pending request may need."""
        requests = (self.job.pending[key] for key in self._requests if key in self.job.pending)
        return [usage for request in requests if (usage := self._builder.estimate_max_usage(self.job, request)).total]

    def retain_rows(self, indices: pd.Index) -> list[str]:
        """Remove every row that is not in `indices`, and return the keys that the other rows need."""
        retained_indices = set(indices.tolist())
        self._row_keys = {index: keys for index, keys in self._row_keys.items() if index in retained_indices}
        keys = list(chain.from_iterable(self._row_keys.values()))
        self._requests = {key: self._requests[key] for key in keys if key in self._requests}
        self._follow_up_key_by_key = {
            key: follow_up_key for key, follow_up_key in self._follow_up_key_by_key.items() if key in self._requests
        }
        return [*keys, *self.follow_up_keys]

    def collect_results(self) -> RowResults:
        return {index: [self._get_result(key) for key in keys] for index, keys in self._row_keys.items()}

    def _get_result(self, key: str) -> SampleResult:
        reply, failure_reason = self.job.get_reply(key), self.job.failures.get(key, "")
        if not (reply and self._parser):
            return SampleResult(reply, reply.answer if reply else "", failure_reason=failure_reason)
        follow_up_key = self._follow_up_key_by_key.get(key, "")
        follow_up, verdict = self.job.get_reply(follow_up_key), self._get_verdict(key)
        if not follow_up and (follow_up_failure := self.job.failures.get(follow_up_key)):
            failure_reason = f"the reply states no verdict, and its follow-up failed: {follow_up_failure}"
        text = self._parser.append_verdict(reply.answer, verdict)
        return SampleResult(reply, text, verdict, follow_up, bool(follow_up or not follow_up_key), failure_reason)

    def _get_verdict(self, key: str) -> str | None:
        """Return the verdict of the follow-up of `key` if that has a reply, and otherwise of its own reply."""
        follow_up_key = self._follow_up_key_by_key.get(key, "")
        reply_key = follow_up_key if follow_up_key in self.job.replies else key
        if reply_key in self._verdict_by_reply_key:
            return self._verdict_by_reply_key[reply_key]
        verdict = self._parse_verdict(self._requests[key], self.job.get_reply(reply_key))
        if reply_key in self.job.replies:  # Otherwise, the reply is one that a pending retry will supersede.
            self._verdict_by_reply_key[reply_key] = verdict
        return verdict

    def _parse_verdict(self, request: Request, reply: Reply | None) -> str | None:
        if not (reply and self._parser):
            return None
        return self._parser.parse(reply.answer, request.prompt, cut_off=reply.is_truncated)

    def _find_cached_verdict(self, request: Request, reply: Reply) -> str | None:
        """Return the verdict of `reply` or of its cached follow-up. A reply that has one is not retried."""
        if verdict := self._parse_verdict(request, reply):
            return verdict
        follow_up = self._builder.create_request(request, reply)
        return self._parse_verdict(request, self.job.find_cached_reply(follow_up)) if follow_up else None
