"""The KV cache, and the attention of the prefill and decode passes.

The language model delegates its attention to an object that is passed to each forward call. That object holds the
mask and stores the keys and values, so the model's other layers see a flat list of tokens without padding.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from stancelab.backend.device import copy_to_device

type Indices = NDArray[np.int64]

IMPLEMENTATION_NAME = "stancelab_delegated"
WIDTH_MULTIPLE = 16
"""CUDA's attention kernels copy a mask whose width is not a multiple of this."""


class Attention(Protocol):
    def attend(self, layer_index: int, query: Tensor, key_value: Tensor, scale: float) -> Tensor:
        """`query` and the result are [tokens, heads, head_dim]. `key_value` is [2, key heads, tokens, head_dim]."""


def _call_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, attention: Attention, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    return attention.attend(module.layer_idx, query[0].transpose(0, 1), torch.cat([key, value]), scaling)[None], None


def delegate_attention(module: Any) -> None:
    """Make the language model of `module` call the `Attention` that is passed to `forward` as `attention`."""
    AttentionInterface.register(IMPLEMENTATION_NAME, _call_attention)
    module.set_attn_implementation(
        {"text_config" if hasattr(module.config, "text_config") else "": IMPLEMENTATION_NAME}
    )


def to_device_indices(values: ArrayLike) -> Tensor:
    return copy_to_device(torch.from_numpy(np.asarray(values, np.int64)))


def pad_rows(rows: Sequence[Indices], spare_count: int = 0) -> Indices:
    """Stack `rows` into a matrix, with at least `spare_count` zeros on the right of each."""
    min_width = max(map(len, rows)) + spare_count
    matrix = np.zeros((len(rows), min_width + -min_width % WIDTH_MULTIPLE), np.int64)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row
    return matrix


def _to_additive_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(is_visible, -torch.inf, dtype=dtype).masked_fill_(is_visible, 0)


class KVCache:
    """The keys and values of the running requests. Each token occupies a numbered slot.

    Attributes:
        blocks: For each layer, tensors of [2, heads, slots, head_dim], in the order of their slots.
    """

    def __init__(self) -> None:
        self.blocks: dict[int, list[Tensor]] = defaultdict(list)
        self.slot_count = 0

    def append_block(self, key_values: Sequence[Tensor]) -> Indices:
        """Append a tensor to each layer, and return the slots of its tokens."""
        for layer_index, block in enumerate(key_values):
            self.blocks[layer_index].append(block)
        count = key_values[0].shape[2]
        self.slot_count += count
        return np.arange(self.slot_count - count, self.slot_count)

    def gather_slots(self, slots: Indices) -> None:
        """Replace the contents with one block that holds `slots` in order. Only one layer is duplicated at a time."""
        device_slots = to_device_indices(slots)
        for blocks in self.blocks.values():
            blocks[:] = [_select_slots(torch.cat(blocks, dim=2) if len(blocks) > 1 else blocks[0], device_slots)]
        self.slot_count = len(slots)


def _select_slots(block: Tensor, slots: Tensor) -> Tensor:
    """Return `block[:, :, slots]`, through a gather along the first dimension, which is several times faster."""
    _, head_count, slot_count, head_dim = block.shape
    offsets = torch.arange(2 * head_count, device=block.device)[:, None] * slot_count
    selected = block.reshape(-1, head_dim).index_select(0, (offsets + slots).flatten())
    return selected.view(2, head_count, len(slots), head_dim)


class TreeLayout(NamedTuple):
    """The nodes of a prefix tree, in depth-first order.

    Attributes:
        sources: The index of each node among the pass's new tokens, which are followed by its cached tokens.
        subtree_ends: For each node, the index after its last descendant.
        cached_count: The number of leading nodes whose keys and values are cached.
    """

    sources: Indices
    subtree_ends: Indices
    cached_count: int


class TreeAttention:
    """Attention within prefix trees, whose new nodes are concatenated. A node sees itself and its ancestors.

    Args:
        inputs: For each cached prompt, the keys and values of each layer.
        output_sources: Sequences of sources, whose keys and values `outputs` then has for each layer.
    """

    def __init__(
        self,
        trees: Sequence[TreeLayout],
        inputs: Sequence[list[Tensor]],
        output_sources: Sequence[Indices],
        dtype: torch.dtype,
    ) -> None:
        self._inputs = inputs
        self._output_sources = [to_device_indices(sources) for sources in output_sources]
        self.outputs: list[list[Tensor]] = [[] for _ in output_sources]
        self._key_sources = to_device_indices(pad_rows([tree.sources for tree in trees]))
        self._query_sources = to_device_indices(pad_rows([tree.sources[tree.cached_count :] for tree in trees]))
        # Numbered from 1, so that padding is 0. A padding query is node 0, which sees one key.
        query_numbers = pad_rows([np.arange(tree.cached_count, len(tree.sources)) + 1 for tree in trees])
        self._query_cells = to_device_indices(np.flatnonzero(query_numbers))
        query_nodes = to_device_indices((query_numbers - 1).clip(min=0))[:, None, :, None]
        subtree_ends = to_device_indices(pad_rows([tree.subtree_ends for tree in trees]))[:, None, None]
        key_nodes = to_device_indices(np.arange(subtree_ends.shape[-1]))
        self._mask = _to_additive_mask((key_nodes <= query_nodes) & (query_nodes < subtree_ends), dtype)

    def attend(self, layer_index: int, query: Tensor, key_value: Tensor, scale: float) -> Tensor:
        key_value = torch.cat([key_value, *(key_values[layer_index] for key_values in self._inputs)], dim=2)
        for output, sources in zip(self.outputs, self._output_sources, strict=True):
            output.append(_select_slots(key_value, sources))
        key_value = _select_slots(key_value, self._key_sources.flatten()).unflatten(2, self._key_sources.shape)
        key, value = key_value.repeat_interleave(query.shape[1] // key_value.shape[1], dim=1).transpose(1, 2)
        query = query[self._query_sources].transpose(1, 2)
        attended = scaled_dot_product_attention(query, key, value, self._mask, scale=scale)
        return attended.transpose(1, 2).flatten(0, 1)[self._query_cells]


class DecodeAttention:
    """Attention for one new token in each row. The cache is rearranged as [rows, width], with each row left-aligned.

    Args:
        slots: For each row, the slots of its tokens in `cache`.
        step_count: The maximum number of tokens that will be appended to each row.
    """

    def __init__(self, slots: Sequence[Indices], step_count: int, cache: KVCache, dtype: torch.dtype) -> None:
        max_length = max(map(len, slots))
        slot_matrix = pad_rows(slots, step_count)
        cache.gather_slots(slot_matrix.ravel())
        self._cache = cache
        self._row_count, self._width = slot_matrix.shape
        self._visible_width = max_length + 1
        lengths = to_device_indices([len(row) for row in slots])
        self._new_slots = to_device_indices(np.arange(self._row_count) * self._width) + lengths
        self._mask = _to_additive_mask(to_device_indices(np.arange(self._width)) <= lengths[:, None], dtype)

    def get_slots(self, row: int, length: int) -> Indices:
        return row * self._width + np.arange(length)

    def get_key_values(self, row: int, length: int) -> list[Tensor]:
        """Return a view of the first `length` tokens of `row`, for each layer."""
        return [blocks[0].narrow(2, row * self._width, length) for blocks in self._cache.blocks.values()]

    def advance_step(self) -> None:
        """Extend each row by one token, in place."""
        self._new_slots += 1
        self._mask.view(-1).index_fill_(0, self._new_slots, 0)
        self._visible_width += 1

    def attend(self, layer_index: int, query: Tensor, key_value: Tensor, scale: float) -> Tensor:
        (block,) = self._cache.blocks[layer_index]
        block.index_copy_(2, self._new_slots, key_value)
        key, value = block.unflatten(2, (self._row_count, self._width))[..., : self._visible_width, :].transpose(1, 2)
        # The query heads that share a key head form one sequence, so the keys are not repeated.
        grouped_query = query.unflatten(1, (key.shape[1], -1)).contiguous()
        mask = self._mask[:, None, None, : self._visible_width]
        return scaled_dot_product_attention(grouped_query, key, value, mask, scale=scale).flatten(1, 2)
