"""Detect what would stop a command or bias its scores: invalid rows, leakage, label conflicts and truncation."""

import pandas as pd

from stancelab.data.authorship import list_provenance_warnings
from stancelab.data.identity import find_leaked_rows, get_group_ids, get_post_ids
from stancelab.data.normalization import STANDARD_COLUMNS
from stancelab.data.posts import Posts
from stancelab.data.validation import list_table_warnings
from stancelab.utils.errors import format_list

DEFAULT_TOKEN_BUDGET = 256
CHARACTERS_PER_TOKEN = 4
MIN_TEST_FRACTION = 0.1


def list_problems(posts: Posts) -> list[str]:
    """Return a message for each row that cannot be used. This decodes every image."""
    problems = posts.format_row_errors(pd.concat([posts.find_empty_posts(), posts.find_broken_images()]).sort_index())
    if row_numbers := posts.rows.loc[posts.rows["target"] == "", "row"].tolist():
        problems.append(f"row {format_list(row_numbers)}: no target; fill a `target` column, or set --target")
    return problems


def list_warnings(posts: Posts) -> list[str]:
    """Return every warning about `posts`, including those that `load` logs."""
    labelled_rows = posts.select_labelled().rows
    return [
        *list_table_warnings(posts),
        *_list_label_column_warnings(posts),
        *posts.list_generated_label_errors(),
        *list_provenance_warnings(posts, posts.headers),
        *_list_leakage_warnings(labelled_rows),
        *_list_large_group_warnings(posts),
        *_list_label_conflict_warnings(labelled_rows),
        *_list_missing_class_warnings(labelled_rows),
        *_list_truncation_warnings(posts.rows, DEFAULT_TOKEN_BUDGET),
    ]


def list_training_warnings(posts: Posts, token_budget: int) -> list[str]:
    """Return the warnings that would explain the scores of a model that reads `token_budget` tokens of each post."""
    return [
        *_list_leakage_warnings(posts.select_labelled().rows),
        *_list_large_group_warnings(posts),
        *_list_missing_class_warnings(posts.rows),
        *_list_truncation_warnings(posts.rows, token_budget),
    ]


def format_leakage(leaked_row_count: int, test_row_count: int) -> str:
    """Return the sentence that precedes a score without the leaked rows."""
    return (
        f"The split leaks: {leaked_row_count:,} of {test_row_count:,} test rows share a post, an image or a group, "
        "and a target, with a train or dev row."
    )


def _list_label_column_warnings(posts: Posts) -> list[str]:
    other_headers = [header for name, header in posts.headers.items() if name not in STANDARD_COLUMNS]
    if posts.has_column("label") or not other_headers:
        return []
    return [f"there is no `label` column; if it is among {format_list(other_headers)}, pass --column label=NAME"]


def _list_leakage_warnings(rows: pd.DataFrame) -> list[str]:
    """Detect the posts, images and groups that test shares with train or dev, for the same target."""
    if not rows["is_leaked"].any():
        return []
    is_copy = find_leaked_rows(rows, ["text_id"])
    masks = {
        "repeat a train or dev post and its target": is_copy,
        "share an image and a target with a train or dev post": find_leaked_rows(rows, ["image_id"]) & ~is_copy,
    }
    warnings = [
        f"{mask.sum():,} test row(s) {description}: row {format_list(rows.loc[mask, 'row'].tolist())}"
        for description, mask in masks.items()
        if mask.any()
    ]
    if len(groups := rows.loc[find_leaked_rows(rows, ["group"]), "group"]):
        warnings.append(
            f"{len(groups):,} test row(s) are in {groups.nunique():,} group(s) that are also in train or dev: "
            f"{format_list(sorted(set(groups)))}"
        )
    return warnings


def _list_large_group_warnings(posts: Posts) -> list[str]:
    """Detect a group that takes most rows, and so leaves few for the dev and test splits that `load` assigns."""
    rows = posts.select_labelled().rows
    test_row_count = (rows["split"] == "test").sum()
    if test_row_count >= MIN_TEST_FRACTION * len(rows):
        return []
    if posts.has_column("split") and posts.get_column("split").any():
        return []
    group_ids = get_group_ids(rows)
    row_numbers = rows.loc[group_ids == group_ids.mode()[0], "row"].tolist()
    if len(row_numbers) == 1:
        return []
    return [
        f"test has only {test_row_count:,} of {len(rows):,} labelled rows, because {len(row_numbers):,} rows that are "
        f"connected by a group, a text or an image stay in one split: row {format_list(row_numbers)}"
    ]


def _list_label_conflict_warnings(rows: pd.DataFrame) -> list[str]:
    has_conflict = rows["label"].groupby(get_post_ids(rows)).transform("nunique") > 1
    if not (row_numbers := rows.loc[has_conflict, "row"].tolist()):
        return []
    return [
        f"{len(row_numbers):,} rows repeat a post and target with conflicting labels: row {format_list(row_numbers)}"
    ]


def _list_missing_class_warnings(rows: pd.DataFrame) -> list[str]:
    all_labels = set(rows["label"])
    return [
        f"{split} has no row labelled {format_list(sorted(missing_labels))}"
        for split, labels in rows.groupby("split")["label"]
        if (missing_labels := all_labels - set(labels))
    ]


def _list_truncation_warnings(rows: pd.DataFrame, token_budget: int) -> list[str]:
    lengths = rows["text"].map(len)
    excess_lengths = (lengths - token_budget * CHARACTERS_PER_TOKEN).clip(lower=0)
    if not excess_lengths.any():
        return []
    return [
        f"the training budget of {token_budget} tokens would truncate about {(excess_lengths > 0).sum():,} post(s) and "
        f"{excess_lengths.sum() / lengths.sum():.0%} of all text, at {CHARACTERS_PER_TOKEN} characters per token; "
        "raise it with --set max_tokens=N"
    ]
