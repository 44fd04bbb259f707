"""Zero-shot classification: the task that requests a verdict, and the vote among its samples."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from stancelab.data import Posts
from stancelab.data.verdicts import VerdictParser
from stancelab.llm.engine import adapt_task
from stancelab.llm.options import resolve_llm
from stancelab.llm.settings import LLM
from stancelab.llm.template import Template
from stancelab.reasoning.assignments import TaskAssignment
from stancelab.reasoning.fewshot import select_examples
from stancelab.reasoning.plan import GenerationPlan
from stancelab.reasoning.probabilities import compute_label_probabilities
from stancelab.reasoning.task_requests import SampleResult
from stancelab.reasoning.tasks import RATIONALE, VERDICT
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike

MAX_SAMPLE_COUNT = 100


class ZeroShotPredictions(NamedTuple):
    """An LLM's predictions, indexed like the rows of the posts.

    Attributes:
        labels: The verdict, or null for an abstention.
        probabilities: A column for each label. A row is NaN if the LLM gave no probabilities.
        replies: The text of a reply with that verdict.
        token_counts: The prompt and completion tokens of all of the row's samples.
    """

    labels: pd.Series
    probabilities: pd.DataFrame
    replies: pd.Series
    token_counts: pd.Series


def create_verdict_assignment(
    llm: str | LLM,
    llm_settings: Mapping[str, Any],
    *,
    cot: bool = False,
    text_only: bool = False,
    samples: int = 1,
    prompt: PathLike | Template | None = None,
) -> TaskAssignment:
    """Assign the task that yields a verdict to `llm`. The arguments are those of `zeroshot`."""
    if not 1 <= samples <= MAX_SAMPLE_COUNT:
        raise InputError(f"--samples must be from 1 to {MAX_SAMPLE_COUNT}, not {samples}.")
    task = replace((RATIONALE if cot else VERDICT).with_prompt(prompt), uses_image=not text_only)
    llm = resolve_llm(llm, llm_settings)
    return TaskAssignment(adapt_task(task, llm), llm, sample_count=samples, logprobs=samples == 1)


def add_fewshot_examples(assignment: TaskAssignment, posts: Posts, rows: pd.Index, count: int) -> TaskAssignment:
    """Return `assignment` with `count` examples from the train rows of `posts`, for the prompts of `rows`.

    A train row has a label but no rationale, so the examples of a chain-of-thought task are requests for a verdict.
    """
    if count < 0:
        raise InputError(f"--num-fewshot must be at least 0, not {count}.")
    if not count:
        return assignment
    task = assignment.task
    example_task = task if task.verdict_format == "only" else replace(VERDICT, uses_image=task.uses_image)
    task = replace(task, fewshot=select_examples(posts, rows, example_task, count))
    return assignment._replace(task=adapt_task(task, assignment.llm))


def get_system_name(assignment: TaskAssignment) -> str:
    """Return a name such as `vllm:Qwen2.5-VL-7B-Instruct (cot, 5 samples)`."""
    task, llm, sample_count, _ = assignment
    variants = {
        "cot": task.verdict_format == "last",
        "text only": not task.uses_image and adapt_task(VERDICT, llm).uses_image,
        f"{sample_count} samples": sample_count > 1,
    }
    suffix = ", ".join(variant for variant, applies in variants.items() if applies)
    name = f"{llm.engine}:{Path(llm.model).name}"
    return f"{name} ({suffix})" if suffix else name


def collect_predictions(plan: GenerationPlan) -> ZeroShotPredictions:
    """Return the predictions of a plan that has run one verdict assignment."""
    (results,) = plan.results.values()
    table = pd.DataFrame(
        [_aggregate_samples(samples, plan.parser) for samples in results.values()],
        list(results),
        ["label", "probabilities", "reply", "token_count"],
    )
    probabilities = pd.DataFrame(table["probabilities"].tolist(), table.index, plan.parser.codebook.names, dtype=float)
    return ZeroShotPredictions(table["label"], probabilities, table["reply"], table["token_count"])


def _aggregate_samples(
    samples: list[SampleResult], parser: VerdictParser
) -> tuple[str | None, dict[str, float], str | None, int]:
    """Return a row's verdict, probabilities, reply and token count. A tie goes to the label of the earliest sample."""
    votes = Counter(sample.verdict for sample in samples if sample.verdict)
    verdict = votes.most_common(1)[0][0] if votes else None
    probabilities = None
    if verdict and len(samples) > 1:
        probabilities = {label: votes[label] / votes.total() for label in parser.codebook.names}
    elif verdict:
        probabilities = compute_label_probabilities(samples[0].replies[-1].logprobs, verdict, parser.forms)
    text = next((sample.text for sample in samples if sample.reply and sample.verdict == verdict), None)
    return verdict, probabilities or {}, text, sum(reply.total_tokens for sample in samples for reply in sample.replies)
