"""One input of a model for many rows, from which batches are collated without waiting for the device.

A batch contains each distinct item once, so that duplicates are encoded once.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stancelab.backend.device import copy_to_device, get_device
from stancelab.fusion.inputs.store import TensorStore
from stancelab.fusion.inputs.tokenization import TokenSequence


def _to_device(values: Any) -> Tensor:
    return copy_to_device(torch.from_numpy(np.asarray(values)))


def _select_items(keys: Sequence[Hashable | None]) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the items to encode, and each position's index among them. None marks a missing item."""
    first_positions: dict[Hashable, int] = {}
    for position, key in enumerate(keys):
        if key is not None:
            first_positions.setdefault(key, position)
    indices = {key: index for index, key in enumerate(first_positions)}
    return np.fromiter(first_positions.values(), np.int64), np.array([indices.get(key, 0) for key in keys])


class InputColumn(ABC):
    sequences: Sequence[TokenSequence | None] = ()
    """Each row's tokens, if the input is a text. Rows are batched by their length."""

    @abstractmethod
    def collate(self, rows: Sequence[int]) -> Tensor | tuple[Tensor | None, ...]:
        """Return the tensors on the device for these rows."""


class ArrayColumn(InputColumn):
    """A number or a fixed-size array for each row, such as the index of its target."""

    def __init__(self, values: Any) -> None:
        self._values = np.asarray(values)

    def collate(self, rows: Sequence[int]) -> Tensor:
        return _to_device(self._values[list(rows)])


class TokenBatch(NamedTuple):
    input_ids: Tensor
    """Shaped [items, tokens], and padded on the right."""
    lengths: Tensor
    first_segment_lengths: Tensor
    positions: Tensor
    """Each item's first row in the batch."""
    item_indices: Tensor
    """Each row's item."""
    hidden_states: Tensor | None = None
    """The output of the encoder's frozen lower layers, if it was computed in advance."""

    def get_mask(self, lengths: Tensor) -> Tensor:
        """Return True for the first `lengths` tokens of each item."""
        return torch.arange(self.input_ids.shape[1], device=lengths.device) < lengths[:, None]


class TokenColumn(InputColumn):
    sequences: Sequence[TokenSequence]

    def __init__(self, sequences: Sequence[TokenSequence], pad_token_id: int) -> None:
        self.sequences = sequences
        self._pad_token_id = pad_token_id

    def collate(self, rows: Sequence[int]) -> TokenBatch:
        return self.collate_sequences([self.sequences[row] for row in rows])[0]

    def collate_sequences(self, sequences: Sequence[TokenSequence]) -> tuple[TokenBatch, list[TokenSequence]]:
        """Return the batch, and the sequence of each of its items."""
        positions, item_indices = _select_items(sequences)
        items = [sequences[position] for position in positions]
        lengths = [len(item.ids) for item in items]
        input_ids = np.full((len(items), max(lengths)), self._pad_token_id)
        for padded_ids, item in zip(input_ids, items, strict=True):
            padded_ids[: len(item.ids)] = item.ids
        arrays = input_ids, lengths, [item.first_segment_length for item in items], positions, item_indices
        return TokenBatch(*map(_to_device, arrays)), items


class PixelBatch(NamedTuple):
    pixels: Tensor
    """uint8, shaped [items, height, width, 3]."""
    positions: Tensor
    item_indices: Tensor
    is_present: Tensor
    """For each row, whether it has an image. The item of a row without one is arbitrary."""


class PixelColumn(InputColumn):
    """`digests` has each row's key in `store`, or None."""

    def __init__(self, digests: Sequence[str | None], store: TensorStore[str]) -> None:
        self._digests, self._store = digests, store

    def collate(self, rows: Sequence[int]) -> PixelBatch:
        keys = [row if self._digests[row] else None for row in rows]
        positions, item_indices = _select_items(keys)
        images = [self._store[digest] for position in positions if (digest := self._digests[rows[position]])]
        pixels = torch.stack(images) if images else _to_device(np.empty(0, np.uint8))
        return PixelBatch(pixels, *map(_to_device, (positions, item_indices, [key is not None for key in keys])))


class FeatureBatch(NamedTuple):
    features: Tensor
    """Shaped [rows, size], and zero where `is_present` is False."""
    is_present: Tensor


class FeatureColumn(InputColumn):
    """A frozen encoder's output. `keys` has each row's key in `store`, or None."""

    def __init__(self, keys: Sequence[str | None], store: TensorStore[str], size: int) -> None:
        self._keys, self._store = keys, store
        self._zeros = torch.zeros(size, device=get_device())

    def collate(self, rows: Sequence[int]) -> FeatureBatch:
        keys = [self._keys[row] for row in rows]
        features = torch.stack([self._store[key] if key else self._zeros for key in keys])
        return FeatureBatch(features, _to_device([key is not None for key in keys]))
