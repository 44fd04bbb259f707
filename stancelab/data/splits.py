"""Assign train, dev and test splits that keep groups intact, and are stable when rows are added, edited or reordered.

A hash of its ID decides each group's split. Groups are then moved only where a split would have too few rows of a
small class, or a small table's proportions would be far off.
"""

from collections.abc import Iterator, Mapping
from hashlib import blake2b

import numpy as np
import pandas as pd

from stancelab.data.identity import find_leaked_rows, get_group_ids, identify_posts
from stancelab.utils.files import compute_digest

SPLITS = ("train", "dev", "test")
SPLIT_SPELLINGS = {
    **{name: name for name in SPLITS},
    **dict.fromkeys(("valid", "val", "validation", "development"), "dev"),
    "training": "train",
    "testing": "test",
}
SPLIT_FRACTIONS = {"train": 0.7, "test": 0.2, "dev": 0.1}
"""In the order in which the splits get the groups of a class that has too few for all."""
TRAIN_DEV_FRACTIONS = {"train": 0.875, "dev": 0.125}
"""How the train rows of a table without dev rows are divided."""
FRACTION_TOLERANCE = 0.35
"""The maximum relative deviation of the dev and test sizes from their fractions."""
MIN_STRATUM_RATIO = 0.5
"""Each split gets at least this multiple of its fraction of a stratum's groups, and at least one group."""
MIN_TARGET_GROUP_COUNT = 10
"""A target with fewer groups is not a stratum."""
_TRAIN = 0


class _Partition:
    """The splits of groups, as indices into `fractions`. The strata are the table, each class and each large target."""

    def __init__(self, rows: pd.DataFrame, fractions: Mapping[str, float], seed: int) -> None:
        self.group_codes, group_ids = pd.factorize(get_group_ids(rows))
        self.fractions, self.sizes = np.array(list(fractions.values())), np.bincount(self.group_codes)
        digests = b"".join(blake2b(f"{seed} {name}".encode(), digest_size=8).digest() for name in group_ids.tolist())
        positions = np.frombuffer(digests, "<u8") / 2.0**64
        # Test is at one end of the unit interval and dev at the other, so each grows or shrinks without the other.
        self.distances = [abs(positions - 0.5), *{2: [1 - positions], 3: [positions, 1 - positions]}[len(fractions)]]
        self.splits = np.full(len(group_ids), _TRAIN)
        self.is_oversized = self.sizes > max(1, self.fractions[1:].max() * len(rows))
        for split in range(1, len(fractions)):
            self.splits[(self.distances[split] < self.fractions[split]) & ~self.is_oversized] = split
        self.memberships = self._list_memberships(rows)
        self.counts = np.zeros((self.memberships[:, 1].max() + 1, len(fractions)), int)
        np.add.at(self.counts, (self.memberships[:, 1], self.splits[self.memberships[:, 0]]), 1)
        group_counts = self.counts.sum(1, keepdims=True)
        minimums = (MIN_STRATUM_RATIO * self.fractions * group_counts).astype(int).clip(min=1)
        self.minimums = np.where(group_counts > np.arange(len(fractions)), minimums, 0)

    def _list_memberships(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the distinct pairs of a group and a stratum, sorted. The whole table is the last stratum."""
        pairs, offset = [], 0
        for column, min_group_count in (("label", 1), ("target", MIN_TARGET_GROUP_COUNT)):
            codes, values = pd.factorize(rows[column])
            groups, strata = np.divmod(np.unique(self.group_codes * len(values) + codes), len(values))
            group_counts = np.bincount(strata)
            ranks = np.lexsort((np.bincount(strata, self.distances[1][groups]), group_counts)).argsort()
            pairs.append(np.c_[groups, offset + ranks[strata]][group_counts[strata] >= min_group_count])
            offset += len(values)
        memberships = np.vstack([*pairs, np.c_[np.arange(len(self.sizes)), np.full(len(self.sizes), offset)]])
        return memberships[memberships[:, 0].argsort(kind="stable")]

    def fill_strata(self) -> None:
        """Give each split its minimum of each stratum. No split stays empty if there are enough groups."""
        for stratum, split in np.argwhere(self.counts < self.minimums).tolist():
            groups = self.memberships[self.memberships[:, 1] == stratum, 0]
            for group in self._rank_candidates(groups[self.splits[groups] != split], split):
                if self.counts[stratum, split] >= self.minimums[stratum, split]:
                    break
                self._move_group(group, split)
        for split in np.flatnonzero((self.counts[-1] == 0) & (self.minimums[-1] > 0)).tolist():
            group = next(self._rank_candidates(np.flatnonzero(self.counts[-1, self.splits] > 1), split))
            self._move_group(group, split, force=True)

    def balance_sizes(self) -> None:
        """Exchange groups with train until dev and test are within `FRACTION_TOLERANCE`, as far as the groups allow."""
        sizes = np.where(self.is_oversized, 0, self.sizes)
        for split in range(1, len(self.fractions)):
            expected_size = self.fractions[split] * sizes.sum()
            excess = sizes[self.splits == split].sum() - expected_size
            source, destination = (split, _TRAIN) if excess > 0 else (_TRAIN, split)
            groups = np.flatnonzero((self.splits == source) & ~self.is_oversized)
            deviation = abs(excess)
            for group in groups[np.argsort(-np.sign(excess) * self.distances[split][groups])]:
                if deviation <= FRACTION_TOLERANCE * expected_size:
                    break
                if sizes[group] < 2 * deviation and self._move_group(group, destination):
                    deviation -= sizes[group]

    def _rank_candidates(self, groups: np.ndarray, split: int) -> Iterator[int]:
        """Order `groups` by how suitable they are to move to `split`: those of train first, and those of test last."""
        sources = -self.splits[groups] % len(self.fractions)
        return iter(groups[np.lexsort((self.distances[split][groups], sources, self.is_oversized[groups]))])

    def _move_group(self, group: int, split: int, force: bool = False) -> bool:
        """Move `group` to `split` and return True, unless its present split needs it for a stratum's minimum."""
        start, stop = np.searchsorted(self.memberships[:, 0], [group, group + 1])
        strata, source = self.memberships[start:stop, 1], self.splits[group]
        if not force and (self.counts[strata, source] <= self.minimums[strata, source]).any():
            return False
        self.counts[strata, source] -= 1
        self.counts[strata, split] += 1
        self.splits[group] = split
        return True


def partition_rows(rows: pd.DataFrame, fractions: Mapping[str, float], seed: int) -> pd.Series:
    """Return a split among `fractions` for each of the labelled and identified `rows`."""
    partition = _Partition(rows, fractions, seed)
    partition.fill_strata()
    partition.balance_sizes()
    return pd.Series(np.array(list(fractions), object)[partition.splits[partition.group_codes]], rows.index, object)


def has_complete_splits(rows: pd.DataFrame) -> bool:
    """Return whether every labelled row has a split and some are dev rows, so that `assign_splits` changes none."""
    splits = set(rows.loc[rows["label"] != "", "split"].tolist())
    return "dev" in splits and "" not in splits


def assign_splits(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return `rows` with a `split` for every labelled row, the columns of `identify_posts`, and `is_leaked`.

    Splits that the table specifies are kept, except that dev rows are taken from train if there are none. In a
    partly split table, a row without a split joins its group, or else train. Unlabelled rows have no effect.
    """
    is_labelled = rows["label"] != ""
    rows = rows.assign(**identify_posts(rows[is_labelled]).reindex(rows.index, fill_value=""))
    labelled_rows = rows[is_labelled]
    splits = labelled_rows["split"].copy()
    is_unassigned = splits == ""
    if len(splits) and is_unassigned.all():
        rows.loc[is_labelled, "split"] = partition_rows(labelled_rows, SPLIT_FRACTIONS, seed)
        return rows.assign(is_leaked=False)
    if is_unassigned.any():
        group_ids = get_group_ids(labelled_rows)
        assigned_splits = splits[~is_unassigned].sort_values()
        group_splits = dict(zip(group_ids[assigned_splits.index], assigned_splits, strict=True))
        splits[is_unassigned] = [group_splits.get(group_id, "train") for group_id in group_ids[is_unassigned]]
    if not (splits == "dev").any() and (is_train := splits == "train").any():
        splits[is_train] = partition_rows(labelled_rows[is_train], TRAIN_DEV_FRACTIONS, seed)
    rows.loc[is_labelled, "split"] = splits
    return rows.assign(is_leaked=find_leaked_rows(rows))


def sample_rows(rows: pd.DataFrame, size: int) -> pd.DataFrame:
    """Return `size` rows in the table's order, stratified by split. A larger sample contains every smaller one."""
    shuffled_rows = rows.assign(sort_key=[compute_digest(key) for key in rows["key"]]).sort_values("sort_key")
    keys_by_split = shuffled_rows.groupby("split")["sort_key"]
    quantiles = keys_by_split.cumcount() / keys_by_split.transform("size")
    return rows.loc[quantiles.sort_values(kind="stable").index[:size].sort_values()]
