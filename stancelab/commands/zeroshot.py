"""The `zeroshot` command: an LLM's own verdicts, as a baseline or as labels for a table."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from stancelab.cache import Cache
from stancelab.commands.output_table import check_overwrite
from stancelab.commands.zeroshot_run import (
    build_prediction_table,
    format_run_name,
    save_zeroshot_run,
    select_scored_posts,
)
from stancelab.data import Codebook, Data, DataOptions, Posts, load
from stancelab.data.codebook import DEFAULT_CODEBOOK_NAME
from stancelab.data.tables import check_output
from stancelab.llm.budget import CostLimit
from stancelab.llm.options import GenerationOptions, split_options
from stancelab.llm.settings import LLM
from stancelab.llm.template import Template
from stancelab.reasoning.annotator import Annotator
from stancelab.reasoning.columns import add_predictions
from stancelab.reasoning.preview import PromptPreview, create_previews, serialize_previews
from stancelab.reasoning.stats import GenerationStats
from stancelab.reasoning.zeroshot import (
    ZeroShotPredictions,
    add_fewshot_examples,
    collect_predictions,
    create_verdict_assignment,
)
from stancelab.runs.store import check_runs_directory
from stancelab.utils.errors import InputError, format_list
from stancelab.utils.files import PathLike

logger = logging.getLogger(__name__)

DEFAULT_LLM = "nli:MoritzLaurer/deberta-v3-large-zeroshot-v2.0"


@dataclass
class ZeroshotResult(GenerationStats):
    """The statistics of `zeroshot`, its run and its table.

    Attributes:
        run: The run's directory, or None if no scored row has a reply.
        name: The system's name.
        metrics: The metrics on the scored rows, if there is a run.
        out: The file that was written, if any.
        table: The rows that were labelled, with `prediction` and a probability for each label.
        prompts: The requests that `show_prompt` shows.
    """

    run: Path | None = None
    name: str = ""
    metrics: dict[str, float | None] = field(default_factory=dict)
    out: Path | None = None
    table: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    prompts: list[PromptPreview] | None = None

    def to_dict(self) -> dict[str, Any]:
        if self.prompts is not None:
            return serialize_previews(self.prompts)
        return super().to_dict() | {
            "run": str(self.run) if self.run else None,
            "name": self.name,
            "metrics": self.metrics,
            "out": str(self.out) if self.out else None,
        }


def zeroshot(
    data: Data,
    llm: str | LLM | None = None,
    *,
    cot: bool = False,
    text_only: bool = False,
    samples: int = 1,
    prompt: PathLike | Template | None = None,
    num_fewshot: int = 0,
    eval_split: str = "test",
    name: str | None = None,
    out: PathLike | None = None,
    all_rows: bool = False,
    retry: str | Iterable[str] = (),
    max_cost: CostLimit = None,
    dry_run: bool = False,
    show_prompt: bool = False,
    skip_bad: bool = False,
    cache: PathLike | Cache = "cache",
    runs: PathLike = "runs",
    **options: Unpack[GenerationOptions],
) -> ZeroshotResult:
    """Prompt an LLM for the stance of each test row, and save the result as a run.

    A table with neither labels nor a codebook gets the labels favor, against and neutral.

    Args:
        data: A DataFrame, the path of a table, or the name of a benchmark.
        llm: The LLM, as `"ENGINE:MODEL"` or an `LLM`. The default is an NLI model that runs on this machine.
        cot: Whether the LLM writes a rationale before its verdict (chain of thought).
        text_only: Whether to omit the images.
        samples: The number of sampled replies that vote on each row. The probabilities are then their vote shares.
        prompt: Another template, or the path of one.
        num_fewshot: The number of train rows that precede each post as examples, in total and balanced by label.
        eval_split: The rows to score: `"test"`, `"dev"`, or `"labelled"`, which is every labelled row that the
            table's own `split` column does not assign to test.
        name: The system's name in tables and reports.
        out: The table to write. It implies `all_rows`.
        all_rows: Whether to label every row, and not only the scored rows.
        retry: Which cached replies to request again: `"cut-off"`, `"unreadable"` or both.
        max_cost: The maximum cost of this call. It needs `price_in` and `price_out`.
        dry_run: Whether to only count the requests, tokens and cost, in `estimate`.
        show_prompt: Whether to only return the first post's request in `prompts`, or those of `limit` posts.
        skip_bad: Whether to drop unusable rows, such as those with a broken image, instead of raising an error.
        cache: The cache directory.
        runs: The directory in which the run is saved.
        **options: Options of `load`, such as `target`, and settings of `LLM`, such as `base_url`.

    Returns:
        The `run` and its `metrics`, the `table` with the predictions, and the counts and cost of the requests.

    Example:
        >>> result = stancelab.zeroshot("posts.csv", "vllm:Qwen/Qwen2.5-VL-7B-Instruct", cot=True)
        >>> result.metrics["macro_f1"]
    """
    output_path = Path(out) if out else None
    if output_path:
        check_output(output_path)
    check_runs_directory(runs)
    data_options, llm_settings = split_options(options)
    row_options = DataOptions(split=data_options.pop("split", None), limit=data_options.pop("limit", None))
    all_posts = fill_codebook(load(data, **data_options))
    all_posts.codebook.require_descriptions()
    posts = load(all_posts, **row_options)
    check_overwrite(data, posts, output_path, skip_bad)
    scored_posts = select_scored_posts(posts, eval_split)
    if not (output_path or all_rows or (show_prompt and not len(scored_posts))):
        posts = scored_posts
        if not len(posts):
            raise InputError(
                f"{posts.name} has no labelled row to score with --eval-split {eval_split}. "
                "To label every row, pass --out FILE."
            )
    assignment = create_verdict_assignment(
        llm or DEFAULT_LLM, llm_settings, cot=cot, text_only=text_only, samples=samples, prompt=prompt
    )
    assignment = add_fewshot_examples(assignment, all_posts, posts.rows.index, num_fewshot)
    if show_prompt:
        return ZeroshotResult(prompts=create_previews(posts, [assignment], row_options["limit"]))
    with Annotator.from_assignments([assignment], cache=cache) as annotator:
        plan = annotator.create_plan(posts, retry=retry, max_cost=max_cost, skip_bad=skip_bad)
        if dry_run:
            return ZeroshotResult(**vars(plan.estimate()))
        stats = annotator.run(plan, output_path)

    columns = build_prediction_table(predictions := collect_predictions(plan))
    _warn_about_missing_probabilities(predictions)
    table = add_predictions(plan, dict((columns if cot else columns.drop(columns="llm_reply")).items()))
    result = ZeroshotResult(
        **vars(stats), name=name or format_run_name(assignment), out=output_path, table=table.export(output_path)
    )
    if run := save_zeroshot_run(runs, name, eval_split, plan, predictions, stats, all_posts):
        result.run, result.name, result.metrics = run.directory, run.name, run.metrics
    return result


def _warn_about_missing_probabilities(predictions: ZeroShotPredictions) -> None:
    has_verdict = predictions.labels.notna()
    if count := int((has_verdict & predictions.probabilities.isna().any(axis=1)).sum()):
        logger.warning(
            f"{count:,} of {has_verdict.sum():,} verdicts have no probabilities, "
            "because the LLM returned no or too few log-probabilities."
        )


def fill_codebook(posts: Posts) -> Posts:
    """Return `posts` with the default labels if they have none. The output's sidecar then records those."""
    if posts.codebook.labels:
        return posts
    default = Codebook.read_bundled(DEFAULT_CODEBOOK_NAME)
    logger.info(
        f"{posts.name} has no labels, so the bundled codebook {DEFAULT_CODEBOOK_NAME!r} is used: "
        f"{format_list(default.names)}. To define your own, pass --codebook FILE."
    )
    return replace(posts, codebook=Codebook(labels=default.labels, domain=posts.codebook.domain))
