"""Prepare new posts for a trained model: generate the columns that it reads, and validate the rows."""

from dataclasses import replace

from stancelab.commands.cascade import LLMOptions, find_stale_rows, require_columns, warn_about_other_sources
from stancelab.data import Posts
from stancelab.data.provenance import ColumnProvenance
from stancelab.fusion.predictor import Predictor
from stancelab.fusion.serialization import is_redacted
from stancelab.llm.options import get_llm_name
from stancelab.reasoning.columns import fill_columns, get_pending_mask
from stancelab.reasoning.stats import GenerationStats
from stancelab.utils.errors import InputError


def prepare_posts(
    predictor: Predictor, posts: Posts, options: LLMOptions, dry_run: bool = False
) -> tuple[Posts, GenerationStats]:
    """Return the valid posts with every column that `predictor` reads, and the statistics of generating them.

    No cell is used that was generated before its post changed. One from another LLM or prompt than the model learned
    from is regenerated if `options` names an LLM for it, and is otherwise used with a warning.

    In a dry run, the statistics are an estimate, and a placeholder fills each cell that would be generated.
    """
    posts = predictor.adapt_posts(posts)
    require_columns(posts, predictor.spec.use, predictor.provenance)
    recorded = {column: predictor.provenance[column] for column in predictor.spec.use if column in predictor.provenance}
    llm_names = options.recorded_llm_names | {entry.llm_name for entry in recorded.values()}
    options = replace(options, recorded_llm_names=llm_names)
    provenance = {column: _restore_llm_name(posts, column, entry, options) for column, entry in recorded.items()}
    assignments, row_masks = options.assign_columns(posts, provenance)
    stats = GenerationStats()
    if assignments:
        plan, stats = options.run_assignments(assignments, posts, row_masks, dry_run)
        posts = (
            plan.posts.with_columns(dict.fromkeys(row_masks, plan.posts.rows["key"])) if dry_run else fill_columns(plan)
        )
    if not (dry_run and assignments):
        warn_about_other_sources(posts, recorded)
    posts = posts.drop_invalid(find_stale_rows(posts, predictor.spec.use), skip_bad=options.skip_bad)
    posts = predictor.select_valid_posts(posts, options.skip_bad, check_images=True if dry_run else None)
    return posts, replace(stats, skipped=list(posts.skipped))


def _restore_llm_name(posts: Posts, column: str, provenance: ColumnProvenance, options: LLMOptions) -> ColumnProvenance:
    """Put the LLM that the user names in place of a local one, whose path an export omits."""
    if not is_redacted(provenance):
        return provenance
    engine = provenance.llm_name.partition(":")[0]
    if not (llm := options.task_llms.get(column, options.llm)):
        if posts.has_column(column) and not get_pending_mask(posts, column).any():
            return provenance
        raise InputError(
            f"The model's {column} came from an LLM in a local directory, which the export does not contain. "
            f"Name that LLM with --llm {engine}:MODEL, or add the column {column!r}."
        )
    if get_llm_name(llm).partition(":")[0] != engine:
        return provenance
    return replace(provenance, llm_settings=provenance.llm_settings | {"name": get_llm_name(llm)})
