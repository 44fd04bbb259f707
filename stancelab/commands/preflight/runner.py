"""The preflight of `check --llm`: it runs each task on two posts, through the cache that the whole job will use."""

from collections.abc import Iterable
from contextlib import closing, suppress

import pandas as pd

from stancelab.cache import Cache
from stancelab.commands.preflight.results import Preflight, TaskPreflight
from stancelab.commands.preflight.trials import Trial, observe_features, project_job
from stancelab.commands.zeroshot import fill_codebook
from stancelab.data import Posts
from stancelab.llm.budget import Budget
from stancelab.llm.engine import adapt_task
from stancelab.llm.engines.openai import OpenAIEngine, OpenAISettings
from stancelab.llm.loader import EngineLoader
from stancelab.llm.options import PRICE_SETTINGS
from stancelab.llm.settings import LLM
from stancelab.reasoning.assignments import TaskAssignment
from stancelab.reasoning.columns import select_cells
from stancelab.reasoning.plan import GenerationPlan
from stancelab.reasoning.tasks import RATIONALE, VERDICT
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike


def list_default_tasks(posts: Posts, llm: LLM) -> list[str]:
    """Return those of the default tasks of `generate` and `zeroshot` that `llm` and the labels allow."""
    has_verdicts = posts.codebook.is_self_describing or not posts.codebook.labels
    names = []
    for task in (RATIONALE, VERDICT) if has_verdicts else (RATIONALE,):
        with suppress(InputError):
            names.append(adapt_task(task, llm).name)
    return names or [VERDICT.name]


def run_preflight(
    posts: Posts, assignments: Iterable[TaskAssignment], cache_directory: PathLike, budget: Budget
) -> list[Preflight]:
    """Return the results of each LLM that has a post to send."""
    assignments_by_llm: dict[LLM, list[TaskAssignment]] = {}
    for assignment in assignments:
        if assignment.task.column.get_required_mask(posts.rows).any():
            assignments_by_llm.setdefault(assignment.llm, []).append(assignment)
    with Cache(cache_directory) as cache, closing(_PreflightRunner(posts, cache, budget)) as runner:
        return [runner.check_llm(llm, own_assignments) for llm, own_assignments in assignments_by_llm.items()]


class _PreflightRunner:
    """Sends one post at a time, so that each is timed alone, and keeps the engine loaded between them."""

    def __init__(self, posts: Posts, cache: Cache, budget: Budget) -> None:
        self._posts = posts
        self._cache = cache
        self._budget = budget
        self._loader = EngineLoader()

    def check_llm(self, llm: LLM, assignments: list[TaskAssignment]) -> Preflight:
        trials_by_task, tasks = zip(*map(self._check_task, assignments), strict=True)
        trials = [trial for task_trials in trials_by_task for trial in task_trials]
        return Preflight(
            llm=llm.name,
            device="a Ray cluster" if getattr(llm, "ray", None) else trials[0].job.engine.describe_device(),
            features=observe_features(trials),
            startup_seconds=_estimate_startup_seconds(trials_by_task[0]),
            generated=sum(trial.job.generated_count for trial in trials),
            cost=sum(trial.job.usage.compute_cost(trial.job.llm) for trial in trials) if llm.has_prices else None,
            tasks=list(tasks),
        )

    def close(self) -> None:
        self._loader.unload_engine()

    def _check_task(self, assignment: TaskAssignment) -> tuple[list[Trial], TaskPreflight]:
        task = assignment.task
        posts = fill_codebook(self._posts) if task.verdict_format == "only" else self._posts
        row_indices = _select_rows(posts.where(task.column.get_required_mask(posts.rows)))
        trials = [self._run_trial(assignment, posts, row_index) for row_index in row_indices]
        row_mask = select_cells(posts, assignment, self._cache, replace=False, retry_reasons=())
        projection = project_job(trials, GenerationPlan(posts, [assignment], {task.name: row_mask}, self._cache))
        return trials, TaskPreflight(task.name, [trial.exchange for trial in trials], projection)

    def _run_trial(self, assignment: TaskAssignment, posts: Posts, row_index: int) -> Trial:
        post = posts.where(posts.rows.index.to_series() == row_index)
        row_masks = {assignment.task.name: pd.Series(True, post.rows.index)}
        assignment = assignment._replace(llm=_disable_batch_api(assignment.llm, self._cache))
        plan = GenerationPlan(post, [assignment], row_masks, self._cache, max_cost=self._budget)
        plan.run(self._loader)
        return Trial.from_plan(plan)


def _select_rows(posts: Posts) -> list[int]:
    """Return the indices of two posts of typical length, with distinct images if the table has them."""
    rows = posts.rows.drop_duplicates(["text", "context", "target", "image_digest"])
    image_rows = rows[rows["image"] != ""]
    candidates = next(
        (part for part in (image_rows.drop_duplicates("image_digest"), image_rows) if len(part) > 1), rows
    )
    ordered = (candidates["text"] + candidates["context"]).str.len().sort_values(kind="stable").index.tolist()
    return list(dict.fromkeys(ordered[third * len(ordered) // 3] for third in (1, 2)))


def _estimate_startup_seconds(trials: list[Trial]) -> float | None:
    match [trial.seconds for trial in trials]:
        case [float(first_seconds), float(second_seconds)]:
            return max(0.0, first_seconds - second_seconds)
    return None


def _disable_batch_api(llm: LLM, cache: Cache) -> LLM:
    """A batch can take a day, so send direct requests, which have the same cache keys and no discount."""
    if not (isinstance(llm, OpenAISettings) and llm.batch):
        return llm
    factor = OpenAIEngine(llm, cache).direct_price_factor
    prices = {name: factor * price for name in PRICE_SETTINGS if (price := getattr(llm, name))}
    return llm.model_copy(update={"batch": False, **prices})
