"""Select the cells that an LLM must write, and store its replies in the table with their stamps."""

import logging
from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from stancelab.cache import Cache
from stancelab.data import Codebook, Posts
from stancelab.data.authorship import (
    add_results,
    check_stamp_column,
    find_corrected_cells,
    find_stale_cells,
    flag_label_matches,
    update_provenance,
    write_generated_cells,
)
from stancelab.data.fields import read_field
from stancelab.data.stamps import (
    STAMP_SUFFIX,
    CellSource,
    Flag,
    count_sources,
    create_stamps,
    find_stamps,
)
from stancelab.llm.runner import TRUNCATED, UNPARSABLE, CachedJob
from stancelab.llm.task import Task
from stancelab.reasoning.assignments import TaskAssignment
from stancelab.reasoning.cell_sources import create_cell_source, create_provenance, get_input_flags
from stancelab.reasoning.plan import GenerationPlan
from stancelab.reasoning.task_requests import SampleResult
from stancelab.utils.errors import StancelabError

logger = logging.getLogger(__name__)

_RETRY_FLAGS = {TRUNCATED: Flag.TRUNCATED, UNPARSABLE: Flag.UNPARSABLE}


# Selecting cells


def get_pending_mask(posts: Posts, column: str, is_required: pd.Series | None = None) -> pd.Series:
    """Return which rows need `column`, and have a cell that is empty or was generated for another post."""
    is_required = posts.get_required_mask(column) if is_required is None else is_required
    if not posts.has_column(column):
        return is_required
    return is_required & ((posts.get_column(column) == "") | find_stale_cells(posts, column))


def select_cells(
    posts: Posts,
    assignment: TaskAssignment,
    cache: Cache,
    *,
    replace: bool = False,
    retry_reasons: Collection[str] = (),
    keep_other_sources: bool = False,
) -> pd.Series:
    """Return which rows' cells `assignment` must write.

    Args:
        posts: The posts.
        assignment: The task, whose column is examined, and its LLM.
        cache: Where the identity of an unreachable engine is looked up.
        replace: Whether to select every cell but those that a person corrected.
        retry_reasons: The defects for which a generated cell is selected.
        keep_other_sources: Whether to leave out the cells that differ only in their LLM, prompt or codebook.
    """
    column, is_required = assignment.task.name, assignment.task.column.get_required_mask(posts.rows)
    check_stamp_column(posts, column)
    if replace:
        if (is_corrected := find_corrected_cells(posts, column)).any():
            logger.warning(f"Keeping {is_corrected.sum():,} corrected {column} cell(s). To replace one, clear it.")
        return is_required & ~is_corrected
    is_pending, stamps = get_pending_mask(posts, column, is_required), posts.get_stamps(column)
    if not keep_other_sources:
        _warn_about_unstamped_cells(posts, assignment, bool(retry_reasons))
    if keep_other_sources or not stamps[~is_pending].any():
        return is_pending
    identity = _find_identity(assignment, cache)
    expected = create_cell_source(assignment, posts.codebook, identity)
    retry_flags = Flag.PROVISIONAL | sum(flag for reason, flag in _RETRY_FLAGS.items() if reason in retry_reasons)

    def is_outdated(source: CellSource, flags: Flag) -> bool:
        has_other_llm = source.weights != expected.weights if identity else source.name != expected.name
        # Filtering rows or losing the sidecar leaves a less complete codebook, which is not a change to it.
        has_other_codebook = source.codebook != expected.codebook and source.codebook_rank <= expected.codebook_rank
        return has_other_llm or source.request != expected.request or has_other_codebook or bool(flags & retry_flags)

    return is_pending | (is_required & find_stamps(stamps, is_outdated))


def _warn_about_unstamped_cells(posts: Posts, assignment: TaskAssignment, is_retry: bool) -> None:
    """Say why the cells of a table that has only a sidecar are kept, although the command asks for others."""
    column = assignment.task.name
    if (recorded := posts.provenance.get(column)) and not recorded.signature:
        requested = create_provenance(assignment, CellSource(""))
        if is_retry or recorded.describe_difference(requested):
            logger.warning(
                f"The {column} cells by {recorded.describe()} are kept: without the column {column}{STAMP_SUFFIX}, "
                "they cannot be told from a person's. --replace overwrites them."
            )


def _find_identity(assignment: TaskAssignment, cache: Cache) -> str:
    """Return the digest of the engine's identity, or an empty string if it is unreachable and not cached."""
    try:
        return CachedJob(assignment.llm, cache).identity
    except StancelabError as error:
        logger.info(f"The weights of {assignment.llm.name} are unknown, so only its name is compared: {error}")
        return ""


# Storing replies


def fill_columns(plan: GenerationPlan) -> Posts:
    """Return the posts of a finished `plan` with each task's replies, stamps and provenance.

    A cell is emptied if its request failed, if its reply states none of the task's answers, or if it was generated and
    its row no longer has the task's inputs.
    """
    posts = plan.posts
    for name, assignment in plan.assignments.items():
        task = assignment.task
        replies = {index: result for index, (result,) in plan.results[name].items() if _format_cell(result, task)}
        cells = pd.Series([_format_cell(result, task) for result in replies.values()], list(replies), object)
        stamps = pd.Series(dtype=object)
        if replies:
            has_verdicts = task.verdict_format != "none" and posts.codebook.is_self_describing
            flags = [_get_reply_flags(result, has_verdicts) for result in replies.values()]
            posts, stamps = _stamp_cells(plan, posts, name, cells, flags)
        is_obsolete = ~task.column.get_required_mask(posts.rows) & (posts.get_stamps(name) != "")
        rows = posts.rows.index[is_obsolete | posts.rows.index.isin(list(plan.results[name]))]
        posts = _restore_provenance(write_generated_cells(posts, name, rows, cells, stamps), assignment)
    return posts


def add_predictions(plan: GenerationPlan, columns: dict[str, pd.Series]) -> Posts:
    """Return the posts of a finished `plan` of one task with its output `columns`, and the stamps of `prediction`."""
    (task_name,) = plan.assignments
    labels = columns["prediction"].dropna()
    posts, stamps = _stamp_cells(plan, plan.posts, task_name, labels, [0] * len(labels))
    # No task writes predictions, so their source has one only if it also wrote a task's column.
    sources = {
        key: replace(record, task=plan.posts.sources[key].task if key in plan.posts.sources else None)
        for key, record in posts.sources.items()
    }
    return add_results(replace(posts, sources=sources), columns, stamps)


def _stamp_cells(
    plan: GenerationPlan, posts: Posts, task_name: str, cells: pd.Series, flags: list[int]
) -> tuple[Posts, pd.Series]:
    """Return `posts` with the record of the source that wrote `cells` in `plan`, and the stamps of those cells."""
    assignment = plan.assignments[task_name]
    source = create_cell_source(assignment, posts.codebook, plan.jobs[assignment.llm].identity)
    if assignment.task.verdict_format != "none":
        flags = flag_label_matches(posts, cells, flags)
    inputs = get_input_flags(assignment.task)
    columns = [read_field(posts, field) for field in source.columns]
    stamps = create_stamps(source, inputs, posts.rows.loc[cells.index], cells.tolist(), flags, columns)

    replies = [reply for results in plan.results[task_name].values() for result in results for reply in result.replies]
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    completion_tokens = sum(reply.completion_tokens for reply in replies)
    cell_count = len(cells)
    if (previous := posts.sources.get(source.key)) and previous.tokens_per_post:
        is_kept = find_stamps(posts.get_stamps(task_name), lambda other, _: other.key == source.key)
        kept_count = int(is_kept.drop(cells.index).sum())
        kept_share = kept_count * previous.tokens_per_post / (previous.prompt_tokens + previous.completion_tokens)
        prompt_tokens += round(kept_share * previous.prompt_tokens)
        completion_tokens += round(kept_share * previous.completion_tokens)
        cell_count += kept_count
    record = replace(
        create_provenance(assignment, source),
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        tokens_per_post=(prompt_tokens + completion_tokens) / max(cell_count, 1),
    )
    return replace(posts, sources=posts.sources | {source.key: record}), stamps


def _format_cell(result: SampleResult, task: Task) -> str:
    if task.answers:
        return result.verdict or ""
    return result.verdict if result.verdict and task.verdict_format == "only" else result.text


def _get_reply_flags(result: SampleResult, has_verdicts: bool) -> int:
    flags = Flag.TRUNCATED.value if result.reply and result.reply.is_truncated else 0
    if not result.is_final:
        flags |= Flag.PROVISIONAL.value
    if has_verdicts and not result.verdict:
        flags |= Flag.UNPARSABLE.value
    return flags


def _restore_provenance(posts: Posts, assignment: TaskAssignment) -> Posts:
    """Record the settings and the prompt of a column that `assignment` wrote before its table lost its sidecar."""
    name = assignment.task.name
    if name not in posts.provenance or posts.provenance[name].prompt_text:
        return posts
    source, expected = next(iter(count_sources(posts.get_stamps(name)))), create_cell_source(assignment, Codebook(), "")
    if (source.name, source.request) != (expected.name, expected.request):
        return posts
    sources = posts.sources | {source.key: create_provenance(assignment, source)}
    return update_provenance(replace(posts, sources=sources), name)
