"""The `Annotator`, which has LLMs write columns about posts."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self, Unpack

import pandas as pd

from stancelab.cache import Cache
from stancelab.data import Data, DataOptions, Posts, load
from stancelab.data.tables import write_table
from stancelab.llm.budget import CostLimit
from stancelab.llm.loader import EngineLoader
from stancelab.llm.options import LLMSettingOptions
from stancelab.llm.settings import LLM
from stancelab.llm.template import Template
from stancelab.reasoning.assignments import TaskAssignment, assign_tasks
from stancelab.reasoning.columns import fill_columns, select_cells
from stancelab.reasoning.customization import TaskOptions
from stancelab.reasoning.plan import GenerationPlan, parse_retry_reasons
from stancelab.reasoning.stats import GenerationStats, get_failures_path
from stancelab.utils.files import PathLike

logger = logging.getLogger(__name__)


class Annotator:
    """Has LLMs write a column for each task, and caches every reply.

    An engine starts on the first request that the cache lacks. A local one (an `hf:` model, or a vLLM server that
    stancelab started) then stays loaded until `close` is called or another local engine is needed.

    Args:
        llm: The LLM, as `"ENGINE:MODEL"` or an `LLM`. It may be None if `task_llms` covers every task.
        tasks: The names of the tasks, as a list or separated by commas, such as `"rationale,caption"`.
        task_llms: Another LLM for some of the tasks.
        prompts: Another template, or the path of one, for some of the tasks. It defines a task that is not registered.
        answers: The only allowed replies for some of the tasks, as a list or separated by commas.
        question: The question that steers the caption, or that fills `{question}` in a template.
        text_only: Whether to omit the images.
        output_column: The column to write, if there is one task. By default, it has the task's name.
        cache: The cache directory.
        **llm_settings: Settings of `LLM`, such as `base_url` or `max_tokens`.

    Attributes:
        stats_: The counts, costs and failures of the latest call.

    Example:
        >>> with stancelab.Annotator("hf:HuggingFaceTB/SmolVLM-256M-Instruct", "rationale,caption") as annotator:
        ...     train_table = annotator.annotate("train.csv")
        ...     new_table = annotator.annotate("new.csv")
        >>> annotator.stats_.failed
        0
    """

    stats_: GenerationStats

    def __init__(
        self,
        llm: str | LLM | None = None,
        tasks: str | Iterable[str] = "rationale",
        *,
        task_llms: Mapping[str, str | LLM] | None = None,
        prompts: Mapping[str, PathLike | Template] | None = None,
        answers: Mapping[str, str | Iterable[str]] | None = None,
        question: str | None = None,
        text_only: bool = False,
        output_column: str | None = None,
        cache: PathLike | Cache = "cache",
        **llm_settings: Unpack[LLMSettingOptions],
    ) -> None:
        options = TaskOptions(answers=answers, question=question, text_only=text_only, output_column=output_column)
        self._initialize(assign_tasks(llm, tasks, task_llms or {}, prompts or {}, llm_settings, **options), cache)

    @classmethod
    def from_assignments(cls, assignments: Iterable[TaskAssignment], *, cache: PathLike | Cache = "cache") -> Self:
        """Create an annotator from resolved tasks and LLMs. The tasks must have distinct names."""
        annotator = cls.__new__(cls)
        annotator._initialize(assignments, cache)
        return annotator

    def _initialize(self, assignments: Iterable[TaskAssignment], cache: PathLike | Cache) -> None:
        self.assignments = list(assignments)
        self.cache = cache
        self._opened_cache: Cache | None = None
        self._loader = EngineLoader()

    def annotate(
        self,
        data: Data,
        *,
        replace: bool = False,
        retry: str | Iterable[str] = (),
        max_cost: CostLimit = None,
        skip_bad: bool = False,
        **data_options: Unpack[DataOptions],
    ) -> pd.DataFrame:
        """Fill the empty cells of each task's column, and regenerate those whose post, prompt or LLM has changed.

        A cell that a person typed or corrected is kept. The column `NAME_provenance` records who wrote each one.

        Args:
            data: A DataFrame, which is not modified, or the path of a table or the name of a benchmark.
            replace: Whether to also overwrite the cells of unknown origin. A corrected cell is still kept.
            retry: Which cached replies to request again: `"cut-off"`, `"unreadable"` or both.
            max_cost: The maximum cost of this call, or a shared `Budget`. It needs the LLM's prices.
            skip_bad: Whether to drop unusable rows, such as those with a broken image, instead of raising an error.
            **data_options: Options of `load`, such as `target` or `codebook`.

        Returns:
            The table with the new columns. A cell whose request failed is empty, and is listed in `stats_.failures`.

        Example:
            >>> table = annotator.annotate(pd.DataFrame({"text": ["More trams, please!"]}), target="trams")
            >>> list(table.columns)
            ['text', 'rationale', 'rationale_provenance', 'target']
        """
        posts = load(data, **data_options)
        row_masks = self.select_cells(posts, replace=replace, retry=retry)
        plan = self.create_plan(posts, row_masks, retry=retry, max_cost=max_cost, skip_bad=skip_bad)
        if failures := self.run(plan).failures:
            logger.warning(f"{len(failures):,} cell(s) failed, see stats_.failures. The first: {failures[0].reason}")
        return fill_columns(plan).export()

    def select_cells(
        self, posts: Posts, *, replace: bool = False, retry: str | Iterable[str] = ()
    ) -> dict[str, pd.Series]:
        """Return which rows' cells must be written, for each task. The arguments are those of `annotate`."""
        masks, retry_reasons = {}, parse_retry_reasons(retry)
        for assignment in self.assignments:
            column = assignment.task.column
            if column.required_inputs and not column.get_required_mask(posts.rows).any():
                logger.info(f"No post has any {' or '.join(column.required_inputs)}, so {column.name} stays empty.")
            masks[column.name] = select_cells(
                posts, assignment, self._open_cache(), replace=replace, retry_reasons=retry_reasons
            )
        return masks

    def create_plan(
        self,
        posts: Posts,
        row_masks: Mapping[str, pd.Series] | None = None,
        *,
        retry: str | Iterable[str] = (),
        max_cost: CostLimit = None,
        skip_bad: bool = False,
    ) -> GenerationPlan:
        """Look up each task's requests in the cache, for its `row_masks` or else every row. No engine is started."""
        if row_masks is None:
            row_masks = {task.name: task.column.get_required_mask(posts.rows) for task, *_ in self.assignments}
        return GenerationPlan(
            posts, self.assignments, row_masks, self._open_cache(), retry=retry, max_cost=max_cost, skip_bad=skip_bad
        )

    def run(self, plan: GenerationPlan, out: Path | None = None) -> GenerationStats:
        """Send a plan's requests. Even after an error, the failures are listed beside the output table `out`."""
        try:
            plan.run(self._loader)
        finally:
            self.stats_ = plan.compute_stats()
            if out and self.stats_.failures:
                failures = pd.DataFrame(failure.to_dict() for failure in self.stats_.failures)
                write_table(failures, get_failures_path(out))
        if out and not self.stats_.failures:
            get_failures_path(out).unlink(missing_ok=True)
        return self.stats_

    def close(self) -> None:
        """Unload the engine and close the cache. A later call opens them again."""
        self._loader.unload_engine()
        if self._opened_cache is not None:
            self._opened_cache.close()
            self._opened_cache = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_cache(self) -> Cache:
        if isinstance(self.cache, Cache):
            return self.cache
        if self._opened_cache is None:
            self._opened_cache = Cache(self.cache)
        return self._opened_cache
