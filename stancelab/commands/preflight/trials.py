"""One post's request in a preflight: what it shows about the engine, and what it implies for the whole table."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from stancelab.commands.preflight.results import Exchange, Projection, Support
from stancelab.llm.cost import Usage
from stancelab.llm.engines.parameters import MIN_COMPLETION_TOKENS
from stancelab.llm.messages import Request
from stancelab.llm.runner import CachedJob
from stancelab.llm.settings import LLM
from stancelab.reasoning.plan import GenerationPlan
from stancelab.reasoning.probabilities import compute_label_probabilities
from stancelab.reasoning.task_requests import SampleResult


@dataclass
class Trial:
    """A request that has run. `seconds` is None if its reply was cached, or if it failed."""

    job: CachedJob
    request: Request
    result: SampleResult
    exchange: Exchange
    seconds: float | None

    @classmethod
    def from_plan(cls, plan: GenerationPlan) -> Self:
        """Read the result of a `plan` that has run one task on one post."""
        ((task, llm, sample_count, logprobs),) = plan.assignments.values()
        ((request,),) = task.create_requests(plan.posts, llm, sample_count, logprobs)
        ((result,),) = plan.results[task.name].values()
        probabilities = None
        if result.verdict and request.logprobs:
            probabilities = compute_label_probabilities(result.replies[-1].logprobs, result.verdict, plan.parser.forms)
        exchange = Exchange(
            row=plan.posts.rows["row"].tolist()[0],
            prompt=task.format_request(request),
            reply=result.reply.answer if result.reply else None,
            is_truncated=bool(result.reply and result.reply.is_truncated),
            verdict=result.verdict,
            probabilities=probabilities,
            failure=result.failure_reason,
        )
        job = plan.jobs[llm]
        is_timed = job.generated_count and not job.cached_count
        return cls(job, request, result, exchange, plan.elapsed_seconds if is_timed else None)


def observe_features(trials: Sequence[Trial]) -> dict[str, Support]:
    """Return what the trials show of each feature. One that no trial exercised is not tested."""
    answered = [trial for trial in trials if trial.result.reply]
    return {
        "token_limit": _summarize(map(_obeys_token_limit, answered)),
        "images": _summarize(_accepts_image(trial, answered) for trial in trials if trial.request.images),
        "constrained_labels": _summarize(_is_constrained(trial) for trial in answered if trial.request.choices),
        "probabilities": _summarize(_has_probabilities(trial) for trial in answered if trial.request.logprobs),
    }


def project_job(trials: Sequence[Trial], plan: GenerationPlan) -> Projection:
    """Scale a task's `trials` to the requests that `plan`, which has that task alone, would send."""
    estimate = plan.estimate().estimate
    assert estimate
    projection = Projection(estimate.to_generate, max_cost=estimate.cost)
    if not (answered := [trial for trial in trials if trial.result.reply]):
        return projection
    ((_, llm, *_),) = plan.assignments.values()
    if tokens := _project_tokens(answered, plan):
        projection.tokens = tokens
        projection.cost = tokens.compute_cost(llm) if llm.has_prices else None
    job, seconds = trials[-1].job, trials[-1].seconds  # The first trial includes the engine's start.
    if len(trials) > 1 and seconds is not None and job.llm == llm:  # A direct request does not time the Batch API.
        concurrency = llm.concurrency or job.engine.default_concurrency
        rate_limited_seconds = _compute_rate_limited_seconds(llm, projection)
        projection.min_seconds = max(seconds * math.ceil(projection.request_count / concurrency), rate_limited_seconds)
        projection.max_seconds = max(seconds * projection.request_count, rate_limited_seconds)
    return projection


def _summarize(observations: Iterable[bool | None]) -> Support:
    """Combine the trials' observations of one feature, of which None is inconclusive."""
    conclusive = [observation for observation in observations if observation is not None]
    if not conclusive:
        return "not tested"
    return "works" if all(conclusive) else "absent"


def _obeys_token_limit(trial: Trial) -> bool | None:
    reply = trial.job.find_cached_reply(trial.request)  # The trial's own reply may be a retry's, with a higher limit.
    token_limit = max(trial.request.max_tokens, MIN_COMPLETION_TOKENS) + trial.job.engine.reasoning_tokens
    if reply and reply.completion_tokens > token_limit:
        return False
    return True if reply and reply.is_truncated else None


def _accepts_image(trial: Trial, answered: Sequence[Trial]) -> bool | None:
    """A failure counts against images only if its reason names them, or a request without one succeeded."""
    if trial.result.reply:
        return True
    is_cause = "image" in trial.result.failure_reason or any(not other.request.images for other in answered)
    return False if is_cause else None


def _is_constrained(trial: Trial) -> bool:
    engine = trial.job.engine
    return engine.supports_choices and not engine.reasoning_tokens and trial.exchange.reply in trial.request.choices


def _has_probabilities(trial: Trial) -> bool | None:
    if trial.exchange.verdict:
        return trial.exchange.probabilities is not None
    return None if trial.result.replies[-1].logprobs else False


def _project_tokens(trials: Sequence[Trial], plan: GenerationPlan) -> Usage | None:
    """Return the likely usage of `plan`: its estimated prompts, calibrated by the trials, and their mean reply."""
    observed = sum((Usage.from_reply(reply) for trial in trials for reply in trial.result.replies), Usage())
    if not observed.total:
        return None
    estimated_tokens = sum(trial.job.estimate_max_usage(trial.request).prompt_tokens for trial in trials)
    prompt_tokens = [
        job.estimate_max_usage(request).prompt_tokens
        for job in plan.jobs.values()
        for request in job.get_unsubmitted_requests().values()
    ]
    return Usage(
        round(sum(prompt_tokens) * observed.prompt_tokens / estimated_tokens),
        round(len(prompt_tokens) * observed.completion_tokens / len(trials)),
    )


def _compute_rate_limited_seconds(llm: LLM, projection: Projection) -> float:
    """Return the least duration that the LLM's `rpm` and `tpm` allow, if it has those settings."""
    amounts = {"rpm": projection.request_count, "tpm": projection.tokens.total if projection.tokens else 0}
    minutes = [amount / limit for name, amount in amounts.items() if (limit := getattr(llm, name, None))]
    return 60 * max(minutes, default=0.0)
