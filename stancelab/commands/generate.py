"""The `generate` command, which is stage 1: LLMs write columns about each post."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from stancelab.cache import Cache
from stancelab.commands.output_table import check_overwrite
from stancelab.data import Data, load
from stancelab.data.tables import check_output
from stancelab.llm.budget import CostLimit
from stancelab.llm.options import GenerationOptions, split_options
from stancelab.llm.settings import LLM
from stancelab.llm.template import Template
from stancelab.reasoning.annotator import Annotator
from stancelab.reasoning.assignments import assign_tasks
from stancelab.reasoning.columns import fill_columns
from stancelab.reasoning.customization import TaskOptions
from stancelab.reasoning.preview import PLACEHOLDER_LLM, PromptPreview, create_previews, serialize_previews
from stancelab.reasoning.stats import GenerationStats
from stancelab.utils.files import PathLike


@dataclass
class GenerateResult(GenerationStats):
    """The statistics of `generate`, and its table.

    Attributes:
        kept: The number of cells that were up to date or a person's, and were not overwritten.
        out: The file that was written, if any.
        table: The input with the new columns. It is empty after a dry run.
        prompts: The requests that `show_prompt` shows.
    """

    kept: int = 0
    out: Path | None = None
    table: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    prompts: list[PromptPreview] | None = None

    def to_dict(self) -> dict[str, Any]:
        if self.prompts is not None:
            return serialize_previews(self.prompts)
        return super().to_dict() | {"kept": self.kept, "out": str(self.out) if self.out else None}


def generate(
    data: Data,
    llm: str | LLM | None = None,
    *,
    tasks: str | Iterable[str] = "rationale",
    out: PathLike | None = None,
    task_llms: Mapping[str, str | LLM] | None = None,
    prompts: Mapping[str, PathLike | Template] | None = None,
    answers: Mapping[str, str | Iterable[str]] | None = None,
    question: str | None = None,
    text_only: bool = False,
    output_column: str | None = None,
    replace: bool = False,
    retry: str | Iterable[str] = (),
    max_cost: CostLimit = None,
    dry_run: bool = False,
    show_prompt: bool = False,
    skip_bad: bool = False,
    cache: PathLike | Cache = "cache",
    **options: Unpack[GenerationOptions],
) -> GenerateResult:
    """Have an LLM fill the empty cells of each task's column. To keep it loaded for several tables, use `Annotator`.

    A generated cell is regenerated if its post, prompt, codebook or LLM has changed. A cell that a person typed or
    corrected is kept. The column `NAME_provenance` records who wrote each cell of the column `NAME`.

    Args:
        data: A DataFrame, the path of a table, or the name of a benchmark.
        llm: The LLM, as `"ENGINE:MODEL"` or an `LLM`. It may be None if `task_llms` covers every task.
        tasks: The names of the tasks, as a list or separated by commas, such as `"rationale,summary,caption"`.
        out: The table to write. Failed cells are listed beside it, in `OUT.failed.csv`.
        task_llms: Another LLM for some of the tasks.
        prompts: Another template, or the path of one, for some of the tasks. It defines a task that is not registered.
        answers: The only allowed replies for some of the tasks, as a list or separated by commas.
        question: The question that steers the caption, or that fills `{question}` in a template.
        text_only: Whether to omit the images.
        output_column: The column to write, if there is one task. By default, it has the task's name.
        replace: Whether to also overwrite the cells of unknown origin. A corrected cell is still kept.
        retry: Which cached replies to request again: `"cut-off"`, `"unreadable"` or both.
        max_cost: The maximum cost of this call. It needs `price_in` and `price_out`.
        dry_run: Whether to only count the requests, tokens and cost, in `estimate`.
        show_prompt: Whether to only return the first post's request in `prompts`, or those of `limit` posts.
        skip_bad: Whether to drop unusable rows, such as those with a broken image, instead of raising an error.
        cache: The cache directory.
        **options: Options of `load`, such as `target`, and settings of `LLM`, such as `base_url`.

    Returns:
        The `table` with the new columns, the counts of `cached`, `generated` and `failed` requests, and the cost.

    Example:
        >>> result = stancelab.generate("posts.csv", "vllm:Qwen/Qwen2.5-VL-7B-Instruct", tasks="rationale,caption")
        >>> result.table[["text", "rationale", "caption"]].head()
    """
    output_path = Path(out) if out else None
    if output_path:
        check_output(output_path)
    data_options, llm_settings = split_options(options)
    posts = load(data, find_leaks=False, **data_options)
    check_overwrite(data, posts, output_path, skip_bad)
    task_options = TaskOptions(answers=answers, question=question, text_only=text_only, output_column=output_column)
    llm = llm or (PLACEHOLDER_LLM if show_prompt else None)
    assignments = assign_tasks(llm, tasks, task_llms or {}, prompts or {}, llm_settings, **task_options)
    if show_prompt:
        return GenerateResult(prompts=create_previews(posts, assignments, data_options.get("limit")))
    with Annotator.from_assignments(assignments, cache=cache) as annotator:
        row_masks = annotator.select_cells(posts, replace=replace, retry=retry)
        plan = annotator.create_plan(posts, row_masks, retry=retry, max_cost=max_cost, skip_bad=skip_bad)
        if dry_run:
            return GenerateResult(**vars(plan.estimate()))
        stats = annotator.run(plan, output_path)
    posts = fill_columns(plan)
    kept_count = sum(
        int((task.column.get_required_mask(posts.rows) & ~row_masks[task.name][posts.rows.index]).sum())
        for task, *_ in assignments
    )
    return GenerateResult(**vars(stats), kept=kept_count, out=output_path, table=posts.export(output_path))
