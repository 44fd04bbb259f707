"""The attention of an encoder's last layer, as a weight from 0 to 1 for each word piece or patch."""

import math
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

from stancelab.fusion.encoders import Encoder
from stancelab.fusion.inputs.tokenization import SequenceBuilder, TokenSequence


def record_last_attention(encoder: Encoder, encode: Callable[[], object]) -> Tensor:
    """Return the mean over heads while `encode` runs the encoder on one item, shaped [queries, keys]."""
    model, attentions = encoder.model, []
    implementation = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        with (
            model.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"output_attentions": True}), with_kwargs=True
            ),
            model.register_forward_hook(lambda _, args, output: attentions.append(output.attentions[-1])),
        ):
            encode()
    finally:
        model.set_attn_implementation(implementation)
    return attentions[0][0].float().mean(0).cpu()


def _normalize_weights(weights: Tensor) -> list[float]:
    return [round(value, 2) for value in (weights / weights.max()).tolist()]


def get_word_weights(
    attention: Tensor, sequence: TokenSequence, builder: SequenceBuilder, has_prompt: bool
) -> list[tuple[str, float]]:
    """Return each word piece after the prompt with the attention that the prompt, or else [CLS], gives it."""
    start = sequence.first_segment_length if has_prompt else len(builder.prefix)
    queries = slice(len(builder.prefix), start - len(builder.separator)) if has_prompt else slice(1)
    special_ids = builder.separator + builder.suffix
    indices = [index for index in range(start, len(sequence.ids)) if sequence.ids[index] not in special_ids]
    if not indices:
        return []
    ids = [sequence.ids[index] for index in indices]
    prefixes = (builder.tokenizer.decode(ids[:length]) for length in range(len(ids) + 1))
    pieces = [longer[len(shorter) :] for shorter, longer in pairwise(prefixes)]
    return list(zip(pieces, _normalize_weights(attention[queries].mean(0)[indices]), strict=True))


def get_patch_weights(attention: Tensor, prompt_length: int) -> list[float]:
    """Return the attention that the `prompt_length` tokens after [CLS], or else [CLS], give each patch."""
    grid_size = math.isqrt(len(attention) - 1 - prompt_length)
    queries = slice(1, 1 + prompt_length) if prompt_length else slice(1)
    return _normalize_weights(attention[queries].mean(0)[-(grid_size**2) :])
