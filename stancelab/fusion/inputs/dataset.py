"""A model's inputs for many rows, and their division into batches."""

import random
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from stancelab.fusion.inputs.columns import InputColumn

BATCHES_PER_SORTED_POOL = 32

type Batch = dict[str, Any]
"""What each `InputColumn` collated, under its name."""


def _split[T](items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class Dataset:
    def __init__(self, columns: Mapping[str, InputColumn], row_count: int) -> None:
        self.columns = dict(columns)
        text_columns = [column.sequences for column in columns.values() if column.sequences]
        self.sequences = [tuple(filter(None, (column[row] for column in text_columns))) for row in range(row_count)]
        self.token_counts = [sum(len(sequence.ids) for sequence in sequences) for sequences in self.sequences]

    def __len__(self) -> int:
        return len(self.sequences)

    def collate(self, rows: Sequence[int]) -> Batch:
        return {name: column.collate(rows) for name, column in self.columns.items()}

    def create_training_batches(self, batch_size: int, rng: random.Random) -> list[list[int]]:
        """Return shuffled batches of rows of similar length, which need little padding.

        Rows with identical texts share a batch, up to a quarter of it, so that a CPU encodes them once.
        """
        duplicates: dict[Hashable, list[int]] = {}
        for row in rng.sample(range(len(self)), len(self)):
            duplicates.setdefault(self.sequences[row] or row, []).append(row)
        bundles = [bundle for rows in duplicates.values() for bundle in _split(rows, max(1, batch_size // 4))]
        order = [row for bundle in rng.sample(bundles, len(bundles)) for row in bundle]
        # A pool is at most a quarter of the rows, so that batches differ between epochs on a small table too.
        pool_size = batch_size * max(1, min(BATCHES_PER_SORTED_POOL, len(order) // (4 * batch_size)))
        pools = (sorted(pool, key=self.token_counts.__getitem__) for pool in _split(order, pool_size))
        batches = [batch for pool in pools for batch in _split(pool, batch_size)]
        rng.shuffle(batches)
        return batches

    def create_inference_batches(self, max_batch_size: int, max_token_count: int) -> list[list[int]]:
        """Return all rows from the shortest to the longest, in batches that keep within both limits."""
        batches: list[list[int]] = []
        for row in sorted(range(len(self)), key=self.token_counts.__getitem__):
            size_limit = min(max_batch_size, max_token_count // max(1, self.token_counts[row]))
            if not batches or len(batches[-1]) >= size_limit:
                batches.append([])
            batches[-1].append(row)
        return batches

    def split_batch(self, rows: list[int], max_token_count: int) -> list[list[int]]:
        """Return the micro-batches, of at most `max_token_count` tokens, in which a batch's gradient is accumulated."""
        return _split(rows, max(1, max_token_count // max(1, *(self.token_counts[row] for row in rows))))
