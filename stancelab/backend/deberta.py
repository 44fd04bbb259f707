"""Optimizations that use DeBERTa's internals and leave its output unchanged."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers.models.deberta_v2.modeling_deberta_v2 import build_relative_position

from stancelab.backend.switch import are_optimizations_enabled


def _is_optimizable(model: Any) -> bool:
    return are_optimizations_enabled() and model.config.model_type == "deberta-v2"


def _slice_relative_embeddings(
    attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    middle = len(kwargs["rel_embeddings"]) // 2
    attention.pos_ebd_size = span = min(args[0].shape[1], middle)
    return args, kwargs | {"rel_embeddings": kwargs["rel_embeddings"][middle - span : middle + span]}


def limit_relative_positions(model: Any) -> None:
    """Make a DeBERTa score each token against the relative positions that occur, instead of all 512."""
    if _is_optimizable(model) and model.encoder.relative_attention:
        for layer in model.encoder.layer:
            layer.attention.self.register_forward_pre_hook(_slice_relative_embeddings, with_kwargs=True)


def can_run_layers(model: Any) -> bool:
    """Return whether `run_layers` supports the model. The largest DeBERTa-v2 has a convolution between its layers."""
    return _is_optimizable(model) and model.encoder.conv is None


def _build_relative_positions(length: int, bucket_count: int, max_position: int, device: torch.device) -> Tensor:
    states = torch.empty(length, 0)
    positions: Tensor = build_relative_position(states, states, bucket_count, max_position)
    return positions.to(device)


_get_relative_positions = lru_cache(maxsize=256)(_build_relative_positions)
"""They are cached, since building them would wait for the device at every step."""


def run_layers(model: Any, layers: slice, states: Tensor, mask: Tensor) -> list[Tensor]:
    """Return the output of each of `layers`, given the input of the first."""
    encoder, outputs, relative_positions = model.encoder, [], None
    if encoder.relative_attention:
        limits = encoder.position_buckets, encoder.max_relative_positions
        relative_positions = _get_relative_positions(states.shape[1], *limits, states.device)
    embeddings, pair_mask = encoder.get_rel_embedding(), encoder.get_attention_mask(mask)
    for layer in encoder.layer[layers]:
        states, _ = layer(states, pair_mask, relative_pos=relative_positions, rel_embeddings=embeddings)
        outputs.append(states)
    return outputs
