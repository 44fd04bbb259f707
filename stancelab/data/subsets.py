"""Select cross-validation folds and subsets of the train rows. Neither depends on the order of the table."""

import heapq

import numpy as np
import pandas as pd

from stancelab.data.identity import get_group_ids
from stancelab.data.splits import TRAIN_DEV_FRACTIONS, partition_rows
from stancelab.utils.errors import InputError
from stancelab.utils.files import compute_digest

MIN_TRAINING_GROUP_COUNT = 2
"""Each fold's model needs one group to train on, and one to select its epoch."""


def assign_cv_folds(rows: pd.DataFrame, fold_count: int) -> pd.Series:
    """Return the index of each identified row's fold. Groups stay intact, and sizes and targets are balanced.

    No label is read, so a row's out-of-fold prediction is independent of its label, and a correction moves no row.
    """
    group_ids = get_group_ids(rows)
    groups = rows["target"].groupby(group_ids).agg(["size", "min"])
    if len(groups) < max(fold_count, MIN_TRAINING_GROUP_COUNT * fold_count / (fold_count - 1)):
        raise InputError(
            f"--cv-folds {fold_count} needs more labelled groups of posts than the {len(groups)} that the table has. "
            "Rows that share a group, a text or an image stay in one fold."
        )
    groups["digest"] = groups.index.map(compute_digest)
    folds, fold_indices = [(0, index) for index in range(fold_count)], {}
    for group_id, size in groups.sort_values(["size", "min", "digest"], ascending=False)["size"].items():
        row_count, fold_indices[group_id] = folds[0]
        heapq.heapreplace(folds, (row_count + size, fold_indices[group_id]))
    return group_ids.map(fold_indices)


def assign_fold_splits(rows: pd.DataFrame, is_held_out: pd.Series) -> pd.Series:
    """Return `test` for the held-out `rows`, and divide the others into `train` and `dev`."""
    return partition_rows(rows[~is_held_out], TRAIN_DEV_FRACTIONS, seed=0).reindex(rows.index, fill_value="test")


def select_fraction(rows: pd.DataFrame, fraction: float) -> pd.Index:
    """Return the index of `fraction` of each label's `rows`, rounded up, and spread proportionally over targets.

    The rows of a larger fraction include those of every smaller one.
    """
    offsets = pd.Series([int(compute_digest(["fraction", key])[:12], 16) / 16**12 for key in rows["key"]], rows.index)
    strata = offsets.groupby([rows["label"], rows["target"]])
    quantiles = (strata.rank(method="first") - offsets) / strata.transform("size")
    by_label = quantiles.groupby(rows["label"])
    return rows.index[np.less((by_label.rank(method="first") - 1) / by_label.transform("size"), fraction)]
