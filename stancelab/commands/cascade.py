"""The LLM work that a saved run needs on new posts: regenerating its input columns, and collecting verdicts."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stancelab.cache import Cache
from stancelab.data import Posts
from stancelab.data.authorship import count_cell_sources, find_stale_cells, list_provenance_warnings
from stancelab.data.provenance import ColumnProvenance
from stancelab.data.verdicts import VerdictParser
from stancelab.llm.budget import CostLimit
from stancelab.llm.options import get_llm_name
from stancelab.llm.registry import ENGINES
from stancelab.llm.runner import CachedJob
from stancelab.llm.settings import LLM, get_settings_class
from stancelab.llm.template import Template
from stancelab.reasoning.annotator import Annotator
from stancelab.reasoning.assignments import TaskAssignment, can_recreate_task, recreate_assignment
from stancelab.reasoning.columns import fill_columns, get_pending_mask, select_cells
from stancelab.reasoning.follow_up import FollowUpBuilder
from stancelab.reasoning.plan import GenerationPlan
from stancelab.reasoning.registry import TASKS
from stancelab.reasoning.stats import GenerationStats
from stancelab.reasoning.tasks import VERDICT
from stancelab.reasoning.zeroshot import collect_predictions, create_verdict_assignment
from stancelab.runs.systems import ColumnVoterSpec, VoterSpec
from stancelab.utils.errors import InputError, format_list, format_option, format_unknown_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LLMOptions:
    """The LLMs, the settings and the cost that the user allows for the current command."""

    cache: Cache
    llm: str | LLM | None
    task_llms: Mapping[str, str | LLM]
    settings: Mapping[str, Any]
    max_cost: CostLimit = None
    skip_bad: bool = False
    out: Path | None = None
    recorded_llm_names: frozenset[str] = frozenset()
    """The LLMs that the run records, for its columns and its verdicts."""

    def select_llm(self, task_name: str, recorded: Mapping[str, Any]) -> tuple[str | LLM, dict[str, Any]]:
        """Return the LLM and the settings for a task, given the LLM settings that a run `recorded` for it.

        A run may come from someone else, so only its in-process LLMs and its settings that affect replies are used.
        """
        recorded_name, llm = recorded["name"], self.task_llms.get(task_name, self.llm)
        engine = recorded_name.partition(":")[0]
        if llm is None and not (engine in ENGINES and ENGINES[engine].runs_in_process):
            raise InputError(
                f"The model's {task_name} came from {recorded_name}. "
                f"To send these posts to it too, pass {format_option('--llm', recorded_name)}."
            )
        llm = llm or recorded_name
        is_recorded_llm = get_llm_name(llm) == get_llm_name(recorded_name)
        if not is_recorded_llm:
            logger.warning(
                f"The run was fitted to the {task_name} of {recorded_name}, and now gets that of {get_llm_name(llm)}."
            )
        reusable_names = get_settings_class(recorded_name).get_reply_setting_names() - {"name"}
        settings = {name: value for name, value in recorded.items() if name in reusable_names and is_recorded_llm}
        return llm, settings | {name: value for name, value in self.settings.items() if value is not None}

    def assign_columns(
        self, posts: Posts, provenance: Mapping[str, ColumnProvenance]
    ) -> tuple[list[TaskAssignment], dict[str, pd.Series]]:
        """Assign the recorded task, prompt and LLM to each column that has cells to write, and return their masks.

        Those are the empty and the stale cells and, if the user names the column's LLM, those of any other source.
        """
        assignments, row_masks = [], {}
        for name, entry in provenance.items():
            is_incomplete = not posts.has_column(name) or get_pending_mask(posts, name).any()
            has_named_llm = bool(entry.prompt_text) and self._names_llm(name, entry)
            may_change = is_incomplete or (has_named_llm and posts.get_stamps(name).any())
            if not (may_change and can_recreate_task(name, entry)):
                continue
            try:
                assignment = self._assign_column(name, entry)
            except InputError as error:
                if messages := list_provenance_warnings(posts, [name]):
                    error.add_note(f"{messages[0]}.")
                raise
            mask = select_cells(posts, assignment, self.cache, keep_other_sources=not has_named_llm)
            if is_incomplete or mask.any():
                assignments.append(assignment)
                row_masks[name] = mask
        return assignments, row_masks

    def run_assignments(
        self, assignments: list[TaskAssignment], posts: Posts, row_masks: Mapping[str, pd.Series], dry_run: bool = False
    ) -> tuple[GenerationPlan, GenerationStats]:
        """Run or estimate the assignments. The LLM is unloaded afterwards, to free its memory for the trained model."""
        with Annotator.from_assignments(assignments, cache=self.cache) as annotator:
            plan = annotator.create_plan(posts, row_masks, max_cost=self.max_cost, skip_bad=self.skip_bad)
            return plan, plan.estimate() if dry_run else annotator.run(plan, self.out)

    def _names_llm(self, column: str, provenance: ColumnProvenance) -> bool:
        """Return whether the user names an LLM for `column`. `llm` may instead be the run's LLM for something else."""
        if column in self.task_llms or self.llm is None:
            return column in self.task_llms
        return get_llm_name(self.llm) not in self.recorded_llm_names - {provenance.llm_name}

    def _assign_column(self, column: str, provenance: ColumnProvenance) -> TaskAssignment:
        if not (provenance.prompt_text or self.llm or column in self.task_llms):
            raise InputError(
                f"The model's {column} came from {provenance.llm_name}, in a table without its sidecar file, so its "
                "prompt is unknown. To use the default prompt, name that LLM with --llm; or run `stancelab generate`."
            )
        llm, settings = self.select_llm(column, provenance.llm_settings)
        return recreate_assignment(column, provenance, llm, settings)


def require_columns(posts: Posts, columns: Iterable[str], provenance: Mapping[str, ColumnProvenance]) -> None:
    """Raise an `InputError` if one of `columns` is absent and has no provenance and task to generate it with."""
    absent_columns = [name for name in columns if not posts.has_column(name)]
    if missing_columns := [name for name in absent_columns if name not in provenance]:
        raise InputError(
            f"The run reads {format_list(missing_columns)}, which {posts.name} lacks. The training table already had "
            "that column, so the run records no prompt to generate it. Add the column, written as it was for training."
        )
    if missing_columns := [name for name in absent_columns if not can_recreate_task(name, provenance[name])]:
        raise InputError(
            f"The run reads {missing_columns[0]}, which {posts.name} lacks. Add the column, or register its task. "
            + format_unknown_name("task", missing_columns[0], TASKS)
        )


def find_stale_rows(posts: Posts, columns: Iterable[str]) -> pd.Series:
    """Return an error message for each row with a cell in `columns` that was generated before its post changed."""
    errors = pd.Series(None, posts.rows.index, dtype=object)
    for name in columns:
        message = f"its {name} was generated before the post changed; `stancelab generate` updates it"
        errors[find_stale_cells(posts, name)] = message
    return errors.dropna()


def warn_about_other_sources(posts: Posts, provenance: Mapping[str, ColumnProvenance]) -> None:
    """Log a warning for each source of a column of `posts` that differs from the one that a run recorded for it."""
    for name, recorded in provenance.items():
        for actual, cell_count in count_cell_sources(posts, name):
            if difference := actual.describe_difference(recorded):
                logger.warning(
                    f"{cell_count:,} {name} cell(s) come from {difference} than the run learned from: "
                    f"{actual.describe()}, instead of {recorded.describe()}. Its accuracy may differ."
                )


class LLMVoter:
    """Collects votes on posts, either from an LLM or from columns that hold its replies."""

    def __init__(self, spec: VoterSpec, posts: Posts, options: LLMOptions) -> None:
        posts.codebook.require_descriptions()
        self.posts = posts
        self.options = options
        self.columns: list[str] = []
        self.provenance: Mapping[str, ColumnProvenance] = {}
        if isinstance(spec, ColumnVoterSpec):
            require_columns(posts, spec.columns, spec.provenance)
            self.columns, self.provenance = spec.columns, spec.provenance
            self.assignments, self.row_masks = options.assign_columns(posts, spec.provenance)
            posts.drop_invalid(find_stale_rows(posts, set(spec.columns) - set(self.row_masks)), skip_bad=False)
        else:
            llm, settings = options.select_llm(VERDICT.name, spec.llm_settings)
            prompt = Template(spec.prompt.name, spec.prompt.text) if spec.prompt else None
            self.assignments = [
                create_verdict_assignment(
                    llm, settings, cot=spec.cot, text_only=spec.text_only, samples=spec.sample_count, prompt=prompt
                )
            ]
            self.row_masks = {task.name: posts.get_required_mask(task.name) for task, *_ in self.assignments}

    @property
    def identity(self) -> list[Any]:
        """The cells that the votes are read from, and the identity of each LLM that is asked."""
        cells = [self.posts.get_column(name).tolist() for name in self.columns if self.posts.has_column(name)]
        return [*cells, *(CachedJob(assignment.llm, self.options.cache).identity for assignment in self.assignments)]

    def select_within_budget(self, rows: pd.Index, budget: float) -> pd.Index:
        """Return the longest prefix of `rows` within `budget`. Cached replies count, so a rerun sends nothing new."""
        costs = pd.Series(0.0, rows)
        for assignment in self.assignments:
            task, llm, sample_count, _ = assignment
            if not llm.has_prices:
                raise InputError("--llm-budget needs prices. Pass --price-in and --price-out, each per million tokens.")
            posts, job = self.posts.where(self.row_masks[task.name]), CachedJob(llm, self.options.cache)
            follow_ups = FollowUpBuilder(assignment, posts.codebook)
            usages = [
                job.estimate_max_usage(request) + follow_ups.estimate_max_usage(job, request)
                for (request,) in task.create_requests(posts, llm)
            ]
            request_costs = pd.Series([usage.compute_cost(llm) for usage in usages], posts.rows.index)
            costs += sample_count * request_costs.reindex(rows, fill_value=0)
        return rows[costs.cumsum() <= budget]

    def estimate(self, rows: pd.Index) -> GenerationStats:
        """Return the dry run of `vote`. Its `estimate` is None if the votes need no request."""
        return self._run_assignments(rows, dry_run=True)[1]

    def vote(self, rows: pd.Index) -> tuple[np.ndarray, Posts, GenerationStats]:
        """Return the vote shares, the posts with any cells that were generated, and the statistics.

        The shares have the shape [posts, labels]. They are zero outside `rows`, and for a post without a verdict.
        """
        plan, stats = self._run_assignments(rows, dry_run=False)
        posts = self.posts
        votes = pd.DataFrame(0.0, posts.rows.index, posts.codebook.names)
        if self.columns:
            posts = fill_columns(plan) if plan else posts
            warn_about_other_sources(posts.where(posts.rows.index.isin(rows)), self.provenance)
            parser = VerdictParser(posts.codebook)
            for name in filter(posts.has_column, self.columns):
                cells = posts.get_column(name)
                votes += _encode_one_hot(cells[cells.index.isin(rows)].map(parser.parse), votes)
        elif plan:
            predictions = collect_predictions(plan)
            votes = predictions.probabilities.reindex(votes.index).fillna(_encode_one_hot(predictions.labels, votes))
        counts = votes.to_numpy(float)
        return counts / np.maximum(counts.sum(1, keepdims=True), 1), posts, stats

    def _run_assignments(self, rows: pd.Index, dry_run: bool) -> tuple[GenerationPlan | None, GenerationStats]:
        row_masks = {name: mask & mask.index.isin(rows) for name, mask in self.row_masks.items()}
        assignments = [assignment for assignment in self.assignments if row_masks[assignment.task.name].any()]
        if not assignments:
            return None, GenerationStats()
        return self.options.run_assignments(assignments, self.posts, row_masks, dry_run)


def _encode_one_hot(verdicts: pd.Series, like: pd.DataFrame) -> pd.DataFrame:
    return pd.get_dummies(verdicts, dtype=float).reindex(index=like.index, columns=like.columns, fill_value=0.0)
