"""The requests of one call on one table: their cache lookup, their follow-ups and their results."""

import logging
import time
from collections.abc import Iterable, Mapping

import pandas as pd

from stancelab.cache import Cache
from stancelab.data import Posts
from stancelab.data.verdicts import VerdictParser
from stancelab.llm.budget import CostLimit, Spending, resolve_budget
from stancelab.llm.cost import Usage
from stancelab.llm.loader import EngineLoader
from stancelab.llm.runner import OVER_BUDGET_REASON, RETRY_REASONS, CachedJob
from stancelab.llm.settings import LLM
from stancelab.reasoning.assignments import TaskAssignment
from stancelab.reasoning.stats import Estimate, Failure, GenerationStats
from stancelab.reasoning.task_requests import RowResults, TaskRequests
from stancelab.reasoning.validation import check_independence, check_task_inputs
from stancelab.utils.errors import EngineError, InputError, StancelabError, format_unknown_name, split_names

logger = logging.getLogger(__name__)


class GenerationPlan:
    """Looks up every request in the cache, and validates the posts of those that are missing. `run` sends them.

    Attributes:
        posts: The posts, without those that `skip_bad` dropped.
        jobs: The job of each LLM that has a row to write.
        results: The results by task name. They are set when `run` ends, even with an error.
        elapsed_seconds: The duration of `run`.
    """

    def __init__(
        self,
        posts: Posts,
        assignments: Iterable[TaskAssignment],
        row_masks: Mapping[str, pd.Series],
        cache: Cache,
        *,
        retry: str | Iterable[str] = (),
        max_cost: CostLimit = None,
        skip_bad: bool = False,
    ) -> None:
        self.assignments = {assignment.task.name: assignment for assignment in assignments}
        self.row_masks = row_masks
        self.parser = VerdictParser(posts.codebook)
        self.results: dict[str, RowResults] = {}
        self.elapsed_seconds = 0.0

        retry_reasons = parse_retry_reasons(retry)
        self._budget = resolve_budget(max_cost, (assignment.llm for assignment in self.assignments.values()))
        self._spending = Spending()
        self._has_prices = any(assignment.llm.has_prices for assignment in self.assignments.values())
        empty_posts = posts.where(pd.concat(list(row_masks.values()), axis=1).any(axis=1)).find_empty_posts()
        self._check_task_inputs(posts, empty_posts.index)
        active = {name: assignment for name, assignment in self.assignments.items() if row_masks[name].any()}
        llms = dict.fromkeys(assignment.llm for assignment in active.values())
        self.jobs = {llm: CachedJob(llm, cache, self._budget, retry_reasons) for llm in llms}
        self._tasks = {
            name: TaskRequests(assignment, posts.where(row_masks[name]), self.jobs[assignment.llm])
            for name, assignment in active.items()
        }
        self.posts = posts.drop_invalid(empty_posts, self._find_broken_images(posts), skip_bad=skip_bad)
        if len(self.posts) < len(posts) or any(task.has_superseded_replies for task in self._tasks.values()):
            keys = [key for task in self._tasks.values() for key in task.retain_rows(self.posts.rows.index)]
            for job in self.jobs.values():
                job.retain_requests(keys)

    @property
    def pending_count(self) -> int:
        """The number of distinct requests that the cache lacks."""
        return sum(len(job.pending) for job in self.jobs.values())

    def estimate(self) -> GenerationStats:
        """Return the counts and the maximum cost of `run`, without sending a request."""
        for job in self.jobs.values():
            job.calibrate_from_cache()
        requests = {job: job.get_unsubmitted_requests().values() for job in self.jobs.values()}
        follow_ups = [(task.job.llm, usage) for task in self._tasks.values() for usage in task.estimate_follow_ups()]
        usages = [(job.llm, job.estimate_reserved_usage(request)) for job in requests for request in requests[job]]
        cached_count = sum(job.cached_count for job in requests)
        estimate = Estimate(
            requests=cached_count + self.pending_count,
            to_generate=len(usages),
            submitted=self.pending_count - len(usages),
            tokens=sum((usage for _, usage in usages + follow_ups), Usage()),
            cost=self._compute_cost(usages + follow_ups),
            follow_ups=len(follow_ups),
            follow_up_cost=self._compute_cost(follow_ups),
        )
        return GenerationStats(cached=cached_count, estimate=estimate, skipped=list(self.posts.skipped))

    def run(self, loader: EngineLoader) -> None:
        """Run the job of each LLM in turn."""
        start_time = time.monotonic()
        try:
            with self._budget.track_spending() as self._spending:
                for job in self.jobs.values():
                    job.resume_spending()
                for job in self.jobs.values():
                    self._run_job(job, loader)
            self.elapsed_seconds = time.monotonic() - start_time
            if any(OVER_BUDGET_REASON in job.failures.values() for job in self.jobs.values()):
                logger.warning(f"{self._budget.describe_shortfall()} Raise the limit to continue.")
        except StancelabError as error:
            if reply_count := sum(job.generated_count for job in self.jobs.values()):
                error.add_note(f"New replies in the cache: {reply_count:,}. Run the same command to resume.")
            if cost := self._spending.cost:
                error.add_note(f"Spent so far: {cost:,.4f}. That counts toward --max-cost when the job resumes.")
            raise
        finally:
            self.results = {name: {} for name in self.assignments}
            self.results |= {name: task.collect_results() for name, task in self._tasks.items()}

    def compute_stats(self) -> GenerationStats:
        jobs, rows = self.jobs.values(), self.posts.rows
        stats = GenerationStats(
            cached=sum(job.cached_count for job in jobs),
            generated=sum(job.generated_count for job in jobs),
            follow_ups=sum(len(task.follow_up_keys & task.job.replies.keys()) for task in self._tasks.values()),
            tokens=self._spending.tokens,
            cost=self._spending.cost if self._has_prices else None,
            resumed_cost=self._spending.resumed_cost,
            unconfirmed_cost=self._spending.unconfirmed_cost,
            skipped=list(self.posts.skipped),
        )
        for name, task in self._tasks.items():
            for index, samples in self.results.get(name, {}).items():
                row_failure_reason = ""
                for sample in samples:
                    stats.cut_off += bool(sample.reply and sample.reply.is_truncated)
                    stats.unreadable += bool(sample.reply and task.has_verdicts and not sample.verdict)
                    row_failure_reason = row_failure_reason or sample.failure_reason
                if row_failure_reason:
                    stats.failures.append(
                        Failure(rows.at[index, "row"], rows.at[index, "id"], name, row_failure_reason)
                    )
        stats.failed = len(stats.failures)
        return stats

    def _run_job(self, job: CachedJob, loader: EngineLoader) -> None:
        """Send the job's requests, and then their follow-ups. A cached job succeeds even if its LLM is unavailable."""
        tasks = [task for task in self._tasks.values() if task.job is job]
        is_cached = job.pending.keys() <= {key for task in tasks for key in task.follow_up_keys}
        try:
            job.run(loader)
        except (EngineError, InputError) as error:
            if not is_cached or job.generated_count:
                raise
            logger.warning(
                f"{len(job.pending):,} cached reply(s) state no verdict and remain abstentions, because "
                f"{job.llm.name} is unavailable for their follow-up: {error}"
            )
            return
        if not is_cached:
            for task in tasks:
                task.add_follow_ups()
            job.run(loader)

    def _check_task_inputs(self, posts: Posts, empty_rows: pd.Index) -> None:
        check_independence([assignment.task for assignment in self.assignments.values()])
        for name, assignment in self.assignments.items():
            check_task_inputs(assignment.task, posts.where(self.row_masks[name] & ~posts.rows.index.isin(empty_rows)))

    def _find_broken_images(self, posts: Posts) -> pd.Series:
        """Return the errors of the images in pending requests. A cached reply needs no decoding."""
        requests = (request for job in self.jobs.values() for request in job.pending.values())
        paths = {image.path for request in requests for image in request.images}
        return posts.where(posts.rows["image"].isin(paths)).find_broken_images(skip_complete_jpegs=True)

    def _compute_cost(self, usages: Iterable[tuple[LLM, Usage]]) -> float | None:
        return sum((usage.compute_cost(llm) for llm, usage in usages), 0.0) if self._has_prices else None


def parse_retry_reasons(retry: str | Iterable[str]) -> list[str]:
    reasons = [reason.replace("_", "-") for reason in split_names(retry)]
    if unknown_reasons := [reason for reason in reasons if reason not in RETRY_REASONS]:
        raise InputError(format_unknown_name("value of --retry", unknown_reasons[0], RETRY_REASONS))
    return reasons
