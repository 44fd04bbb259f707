"""Select the rows on which `zeroshot` is scored, and save its run."""

import logging
from typing import Any

import pandas as pd

from stancelab.data import Posts
from stancelab.data.fields import read_field
from stancelab.reasoning.assignments import TaskAssignment
from stancelab.reasoning.plan import GenerationPlan
from stancelab.reasoning.stats import GenerationStats
from stancelab.reasoning.zeroshot import ZeroShotPredictions, get_system_name
from stancelab.runs.layout import get_probability_columns, get_run_directory
from stancelab.runs.run import Run
from stancelab.runs.store import count_labels_by_target, save_run
from stancelab.runs.systems import FailureRecord, TokenCounts, ZeroShotSystem
from stancelab.utils.errors import InputError, format_unknown_name
from stancelab.utils.files import PathLike, compute_digest

logger = logging.getLogger(__name__)

EVAL_SPLITS = ("test", "dev", "labelled")


def select_scored_posts(posts: Posts, eval_split: str) -> Posts:
    """Return the labelled posts of `eval_split`. `"labelled"` selects all but those that the table assigns to test."""
    if eval_split not in EVAL_SPLITS:
        raise InputError(format_unknown_name("value of --eval-split", eval_split, EVAL_SPLITS))
    posts = posts.select_labelled(None if eval_split == "labelled" else eval_split)
    if eval_split == "labelled" and posts.has_column("split") and posts.get_column("split").any():
        posts = posts.where(posts.rows["split"] != "test")
    posts.require_gold_labels()
    return posts


def format_run_name(assignment: TaskAssignment) -> str:
    """Return the default name of a run, such as `4-shot vllm:Qwen2.5-VL-7B-Instruct (cot)`."""
    examples = assignment.task.fewshot
    return f"{examples.count if examples else 'zero'}-shot {get_system_name(assignment)}"


def build_prediction_table(predictions: ZeroShotPredictions) -> pd.DataFrame:
    """Return the columns `prediction`, `p_LABEL` for each label, and `llm_reply`."""
    probabilities = predictions.probabilities.set_axis(get_probability_columns(list(predictions.probabilities)), axis=1)
    return pd.DataFrame(
        {"prediction": predictions.labels, **dict(probabilities.items()), "llm_reply": predictions.replies}
    )


def save_zeroshot_run(
    runs: PathLike,
    name: str | None,
    eval_split: str,
    plan: GenerationPlan,
    predictions: ZeroShotPredictions,
    stats: GenerationStats,
    all_posts: Posts,
) -> Run | None:
    """Save the run of a finished `plan`, unless no scored row has a reply. `all_posts` includes the train rows."""
    (assignment,) = plan.assignments.values()
    scored = select_scored_posts(plan.posts, eval_split)
    table = build_prediction_table(predictions).assign(tokens=predictions.token_counts).loc[scored.rows.index]
    if not any(sample.reply for index in table.index for sample in plan.results[assignment.task.name][index]):
        if len(scored):
            logger.warning("No run was saved, because the request of every scored row failed.")
        return None
    scored_row_numbers = set(scored.rows["row"])
    system = ZeroShotSystem(
        settings=_describe_assignment(assignment),
        prompt_text=assignment.task.template.text,
        tokens=TokenCounts(prompt_tokens=stats.tokens.prompt_tokens, completion_tokens=stats.tokens.completion_tokens),
        tokens_per_post=float(table["tokens"].mean()),
        seconds_per_post=None if stats.cached else plan.elapsed_seconds / len(plan.posts),
        train_label_counts=count_labels_by_target(all_posts.select_labelled("train")),
        failures=[
            FailureRecord(row=str(failure.row), id=failure.id, task=failure.task, reason=failure.reason)
            for failure in stats.failures
            if failure.row in scored_row_numbers
        ],
    )
    run_name = name or format_run_name(assignment)
    identity = [
        system.settings,
        plan.jobs[assignment.llm].identity,
        scored.compute_fingerprint(),
        scored.codebook.model_dump(),
    ]
    # Further inputs are added by name, and only if they are set, so that other runs keep their directories.
    named_inputs = {
        "name": name,
        "split": eval_split != "test" and eval_split,
        "columns": [
            read_field(scored.sort_by_key(), field).tolist() for field in assignment.task.template.column_fields
        ],
    }
    identity += [{key: value} for key, value in named_inputs.items() if value]
    return save_run(
        get_run_directory(runs, run_name, compute_digest(identity)),
        run_name,
        system,
        scored,
        table.assign(seed=0, key=scored.rows["key"]),
        has_custom_name=bool(name),
        split=eval_split,
    )


def _describe_assignment(assignment: TaskAssignment) -> dict[str, Any]:
    task, llm, sample_count, _ = assignment
    settings = llm.get_reply_settings() | {
        "prompt": task.template.version,
        "cot": task.verdict_format == "last",
        "text_only": not task.uses_image,
        "samples": sample_count,
    }
    if task.fewshot:
        settings |= {"fewshot": task.fewshot.count, "fewshot_examples": task.fewshot.digest[:8]}
    return settings
