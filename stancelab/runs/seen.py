"""Find a run's train, dev and test rows in a table."""

from dataclasses import replace

import pandas as pd

from stancelab.data.identity import compute_post_digests, find_leaked_rows
from stancelab.data.normalization import compute_row_keys
from stancelab.data.posts import Posts
from stancelab.runs.migrations import list_format_1_post_digests
from stancelab.runs.run import Run
from stancelab.runs.systems import ModelSystem


def find_seen_rows(run: Run, rows: pd.DataFrame) -> pd.Series:
    """Return which `rows` are copies of a post that `run` was trained or tuned on, with the same target."""
    seen_digests = set(run.seen_rows["post"])
    digest_lists = [compute_post_digests(rows), *list_format_1_post_digests(run.seen_rows, rows, _list_targets(run))]
    return pd.Series(
        [not seen_digests.isdisjoint(digests) for digests in zip(*digest_lists, strict=True)], rows.index, bool
    )


def get_seen_labels(run: Run, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the fraction of the train and dev copies of each of `rows` that have each label, or NaN if unknown."""
    seen_rows = run.seen_rows.dropna(subset="label")
    fractions = pd.get_dummies(seen_rows["label"], dtype=float).reindex(columns=run.labels, fill_value=0.0)
    return fractions.groupby(seen_rows["post"]).mean().reindex(compute_post_digests(rows)).set_axis(rows.index)


def restore_splits(run: Run, posts: Posts) -> Posts:
    """Give the rows that `run` was trained, tuned or tested on their keys and splits in that run.

    This replaces only splits that `load` assigned, which depend on the version, the seed and the other rows.

    Args:
        run: A trained or combined run.
        posts: All rows of a table.

    Returns:
        The same posts, with the splits of `run`.

    Example:
        >>> restore_splits(Run.open("runs/auto-0123456789"), stancelab.load("posts.csv")).export(Path("split.csv"))
    """
    rows = posts.rows.copy()
    targets = posts.match_targets(_list_targets(run))
    if (targets != rows["target"]).any():
        rows["key"] = compute_row_keys(rows.assign(target=targets).reset_index(drop=True))

    if run.is_cross_validated:  # It read no splits.
        return replace(posts, rows=rows)

    labelled_rows = rows[rows["label"] != ""]
    seen_splits = run.seen_rows.set_index("key")["split"]
    if not (seen_splits == "train").any():  # The run does not record which of its rows were dev rows.
        seen_splits[:] = "train"
    splits = labelled_rows["key"].map(seen_splits).dropna()
    splits = splits[find_seen_rows(run, rows.loc[splits.index])]
    test_digests = set(zip(run.rows["key"], compute_post_digests(run.rows), strict=True))
    test_rows = labelled_rows[labelled_rows["key"].isin(run.rows["key"])]
    is_test = [pair in test_digests for pair in zip(test_rows["key"], compute_post_digests(test_rows), strict=True)]
    splits = pd.concat([splits, pd.Series("test", test_rows.index[is_test])])
    if posts.has_column("split"):
        splits = splits[_find_assigned_rows(posts, splits)]
    rows.loc[splits.index, "split"] = splits
    return replace(posts, rows=rows.assign(is_leaked=find_leaked_rows(rows)))


def _find_assigned_rows(posts: Posts, splits: pd.Series) -> pd.Series:
    """Return which of `splits` the table leaves to `load`: blank cells, and train cells if it has no dev rows."""
    cells = posts.get_column("split").str.lower()
    is_train = cells.str.startswith("train")
    has_dev = ((posts.select_labelled("dev").rows["split"] == "dev") & (cells != "") & ~is_train).any()
    return (cells[splits.index] == "") | (is_train[splits.index] & (splits != "test") & (not has_dev))


def _list_targets(run: Run) -> list[str]:
    training_targets = run.system.targets if isinstance(run.system, ModelSystem) else set()
    return sorted(training_targets | set(run.rows["target"]))
