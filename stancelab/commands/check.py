"""`check`: count a table's posts, list its problems, and try an LLM on two of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Unpack

import pandas as pd

from stancelab.commands.preflight.results import Preflight
from stancelab.commands.preflight.runner import list_default_tasks, run_preflight
from stancelab.data import Data, Posts, load
from stancelab.data.checks import list_problems, list_warnings
from stancelab.data.splits import SPLITS
from stancelab.llm.budget import CostLimit, resolve_budget
from stancelab.llm.options import GenerationOptions, resolve_llms, split_options
from stancelab.llm.settings import LLM
from stancelab.llm.template import Template
from stancelab.reasoning.assignments import assign_tasks
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike


@dataclass
class CheckResult:
    """The counts and the problems of a table.

    Attributes:
        posts: The number of rows.
        labels: The number of rows with each label.
        splits: The number of labelled rows in each split.
        targets: The number of rows with each target.
        images: The number of rows with an image.
        unlabelled: The number of rows without a label.
        problems: What stops a command, unless it skips bad rows.
        warnings: What may bias a command's results.
        preflights: What two posts showed about each LLM, if one was named.
    """

    posts: int
    labels: dict[str, int]
    splits: dict[str, int]
    targets: dict[str, int]
    images: int
    unlabelled: int
    problems: list[str]
    warnings: list[str] = field(default_factory=list)
    preflights: list[Preflight] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "posts": self.posts,
            "labels": self.labels,
            "splits": self.splits,
            "targets": self.targets,
            "images": self.images,
            "unlabelled": self.unlabelled,
            "problems": self.problems,
            "warnings": self.warnings,
            "preflights": [preflight.to_dict() for preflight in self.preflights],
        }


def check(
    data: Data,
    llm: str | LLM | None = None,
    *,
    tasks: str | Iterable[str] | None = None,
    task_llms: Mapping[str, str | LLM] | None = None,
    prompts: Mapping[str, PathLike | Template] | None = None,
    text_only: bool = False,
    max_cost: CostLimit = None,
    cache: PathLike = "cache",
    **options: Unpack[GenerationOptions],
) -> CheckResult:
    """Count a table's posts, labels, splits and targets, and list its problems.

    With `llm`, also run each task on two posts. The replies are cached, so `generate` and `zeroshot` reuse them.

    Args:
        data: A table file, a benchmark, a DataFrame, or loaded posts.
        llm: The LLM to try, as `"ENGINE:MODEL"` or an `LLM`.
        tasks: The tasks to try. The default is `rationale` and `verdict`, as far as the engine performs them, and those
            in `task_llms` and `prompts`.
        task_llms: Another LLM for some of the tasks.
        prompts: Another template, or the path of one, for some of the tasks.
        text_only: Whether to omit the images.
        max_cost: The maximum cost of this call. It needs `price_in` and `price_out`.
        cache: The cache directory.
        **options: Options of `load`, such as `target`, and settings of `LLM`, such as `base_url`.

    Returns:
        The counts, the `problems` of rows that cannot be used, and `warnings` about leakage and likely mistakes.
        Each of `preflights` has an LLM's replies, device and features, and the whole table's likely time and cost.

    Example:
        >>> result = stancelab.check("posts.csv", target="trams")
        >>> result.problems
        []
        >>> (preflight,) = stancelab.check("posts.csv", "vllm:Qwen/Qwen2.5-VL-7B-Instruct").preflights
        >>> preflight.features["images"]
        'works'
    """
    data_options, llm_settings = split_options(options)
    posts = load(data, warn=False, **data_options)
    result = _check_table(posts)
    if not (llm or task_llms):
        given = {"tasks": tasks, "prompts": prompts, "text_only": text_only, "max_cost": max_cost, **llm_settings}
        if names := [name for name, value in given.items() if value]:
            raise InputError(f"{names[0]} is not an option for the table. To try an LLM, pass --llm ENGINE:MODEL.")
        return result
    task_llms, prompts = task_llms or {}, prompts or {}
    if tasks is None:
        default_tasks = list_default_tasks(posts, resolve_llms({"": llm, **task_llms}, llm_settings)[""]) if llm else []
        tasks = [*default_tasks, *task_llms, *prompts]
    assignments = assign_tasks(llm, tasks, task_llms, prompts, llm_settings, text_only=text_only)
    usable_posts = _drop_unusable_rows(posts) if result.problems else posts
    budget = resolve_budget(max_cost, (assignment.llm for assignment in assignments))
    with budget.track_spending():
        result.preflights = run_preflight(usable_posts, assignments, cache, budget)
    return result


def _drop_unusable_rows(posts: Posts) -> Posts:
    invalid_indices = posts.find_empty_posts().index.union(posts.find_broken_images().index)
    return posts.where((posts.rows["target"] != "") & ~posts.rows.index.isin(invalid_indices))


def _check_table(posts: Posts) -> CheckResult:
    rows, labelled_rows = posts.rows, posts.select_labelled().rows
    return CheckResult(
        posts=len(posts),
        labels=_count_values(labelled_rows["label"], posts.codebook.names),
        splits=_count_values(labelled_rows["split"], SPLITS),
        targets=_count_values(rows["target"], sorted(set(rows["target"]) - {""})),
        images=int((rows["image"] != "").sum()),
        unlabelled=len(rows) - len(labelled_rows),
        problems=list_problems(posts),
        warnings=list_warnings(posts),
    )


def _count_values(column: pd.Series, values: Iterable[str]) -> dict[str, int]:
    """Return the count of each of `values` that occurs in `column`, in the order of `values`."""
    counts = column.value_counts().to_dict()
    return {value: int(counts[value]) for value in values if value in counts}
