"""Static batches through transformers' `generate`, for architectures without continuous batching."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stancelab.backend.device import copy_to_device
from stancelab.llm.engines.hf.attention import to_device_indices
from stancelab.llm.engines.hf.limits import BatchLimits
from stancelab.llm.engines.hf.model import ChatModel
from stancelab.llm.engines.hf.prompts import Prompt
from stancelab.llm.engines.hf.sampling import Completion, KeyedReply, TokenSampler, select_choices

TOKEN_INPUT_NAMES = ("input_ids", "attention_mask", "cross_attention_mask")


def generate_static_batches(
    model: ChatModel, groups: Iterator[list[Prompt]], limits: BatchLimits
) -> Iterator[KeyedReply]:
    for prompts in _batch_similar_prompts((prompt for group in groups for prompt in group), limits):
        yield from _score_choices(model, prompts) if prompts[0].spellings else _generate_texts(model, prompts)


def _batch_similar_prompts(prompts: Iterable[Prompt], limits: BatchLimits) -> Iterator[list[Prompt]]:
    """Yield batches whose prompts have the same choices, token limit and input shapes."""
    batches: dict[object, list[Prompt]] = {}
    row_count = max_length = 0
    for prompt in prompts:
        new_row_count = len(_cover_continuations(prompt)) or 1
        if not limits.allows(row_count + new_row_count, max(max_length, prompt.max_length)):
            yield from batches.values()
            batches, row_count, max_length = {}, 0, 0
        batches.setdefault((prompt.request.choices, prompt.max_tokens, _get_input_shapes(prompt)), []).append(prompt)
        row_count, max_length = row_count + new_row_count, max(max_length, prompt.max_length)
    yield from batches.values()


def _has_token_axis(input_name: str) -> bool:
    return input_name.endswith("token_type_ids") or input_name in TOKEN_INPUT_NAMES


def _get_input_shapes(prompt: Prompt) -> tuple[tuple[str, torch.Size], ...]:
    """Return what must be equal for prompts to be collated: the shapes of their inputs, apart from their lengths."""
    inputs = prompt.tokens.processor_outputs.items()
    return tuple((name, value.shape[2:] if _has_token_axis(name) else value.shape[1:]) for name, value in inputs)


def _collate_prompts(prompts: Sequence[Prompt], pad_id: int) -> dict[str, Tensor]:
    def collate_input(name: str) -> Tensor:
        values = [prompt.tokens.processor_outputs[name] for prompt in prompts]
        if not _has_token_axis(name):
            return torch.cat(values)
        padding_value = pad_id if name == "input_ids" else 0
        return pad_sequence([value[0] for value in values], True, padding_value, padding_side="left")

    return {name: copy_to_device(collate_input(name)) for name in prompts[0].tokens.processor_outputs}


def _call_generate(
    model: ChatModel, prompts: Sequence[Prompt], step_count: int, select_tokens: Callable[[Tensor], Tensor]
) -> None:
    """Run `generate`, with `select_tokens` choosing each next token from the logits."""

    def force_tokens(input_ids: Any, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter_(1, select_tokens(logits)[:, None], 0)

    inputs = _collate_prompts(prompts, model.stop_ids[0])
    model.module.generate(**inputs, max_new_tokens=step_count, do_sample=False, logits_processor=[force_tokens])


def _generate_texts(model: ChatModel, prompts: list[Prompt]) -> Iterator[KeyedReply]:
    completions = [Completion(prompt) for prompt in prompts]
    sampler = TokenSampler(completions, prompts[0].max_tokens, model.stop_ids)
    _call_generate(model, prompts, prompts[0].max_tokens, sampler.sample_tokens)
    sampler.update_completions()
    return (completion.to_reply(model) for completion in completions)


def _find_covering_index(sequences: list[list[int]], token_ids: list[int]) -> int | None:
    """Return the index of the first sequence whose logits predict all of `token_ids`."""
    context = token_ids[:-1]
    return next((index for index, sequence in enumerate(sequences) if sequence[: len(context)] == context), None)


def _cover_continuations(prompt: Prompt) -> list[list[int]]:
    """Return the fewest continuations, longest first, whose logits predict every continuation of `prompt`."""
    sequences: list[list[int]] = []
    for token_ids in sorted(prompt.continuations, key=len, reverse=True):
        if _find_covering_index(sequences, token_ids) is None:
            sequences.append(token_ids)
    return sequences


def _score_choices(model: ChatModel, prompts: list[Prompt]) -> Iterator[KeyedReply]:
    """Force the continuations through `generate`, in one row each, and select a choice from the logits."""
    sequences = _cover_continuations(prompts[0])
    step_count = len(sequences[0])
    padded_sequences = [sequence + sequence[-1:] * (step_count - len(sequence)) for sequence in sequences]
    forced_ids = to_device_indices(padded_sequences * len(prompts))
    step_logits: list[Tensor] = []

    def record_logits(logits: Tensor) -> Tensor:
        step_logits.append(logits)
        return forced_ids[:, len(step_logits) - 1]

    _call_generate(model, [prompt for prompt in prompts for _ in sequences], step_count, record_logits)
    logit_rows = [
        step * len(forced_ids) + index * len(sequences) + (_find_covering_index(sequences, token_ids) or 0)
        for index, prompt in enumerate(prompts)
        for token_ids in prompt.continuations
        for step in range(len(token_ids))
    ]
    return select_choices(model, prompts, torch.cat(step_logits), logit_rows)
