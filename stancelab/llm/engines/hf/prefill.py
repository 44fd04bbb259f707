"""Run batches of prompts through the model, computing each shared prefix once.

A forward pass runs the new nodes of several prefix trees, and scores choices as their branches. A tree starts from the
keys and values of the last prompt of the previous pass, which covers few-shot examples and an image with many requests.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stancelab.backend.device import copy_to_device
from stancelab.llm.engines.hf.attention import Indices, KVCache, TreeAttention, TreeLayout, to_device_indices
from stancelab.llm.engines.hf.model import ChatModel
from stancelab.llm.engines.hf.prefix_tree import CachedPrompt, PrefixTree
from stancelab.llm.engines.hf.prompts import Prompt
from stancelab.llm.engines.hf.sampling import KeyedReply, select_choices
from stancelab.llm.messages import Message


class PrefillResult(NamedTuple):
    """The replies to the prompts with choices, and the cache slots of each other prompt."""

    replies: list[KeyedReply]
    slots: dict[Prompt, Indices]


class Prefiller:
    """Appends to `cache` the tokens that decoding will need. A pass has about `max_tokens` tokens, with padding."""

    def __init__(self, model: ChatModel, cache: KVCache, max_tokens: int) -> None:
        self._model = model
        self._cache = cache
        self._max_tokens = max_tokens
        self._last_prompt = CachedPrompt(np.zeros(0, np.int64), [])
        self._last_history: tuple[Message, ...] = ()

    def prefill_prompts(self, prompts: Iterable[tuple[Prompt, CachedPrompt | None]]) -> Iterator[PrefillResult]:
        """Yield the result of each pass. A follow-up comes with the prompt that it extends, any other with None."""
        trees: list[PrefixTree] = []
        for prompt, parent in prompts:
            tree = PrefixTree(prompt, parent or self._last_prompt)
            if trees and trees[-1].merge_tree(tree, self._max_tokens // len(trees)):
                continue
            if trees and (len(trees) + 1) * max(other.memory_tokens for other in (*trees, tree)) > self._max_tokens:
                yield self._run_pass(trees)
                trees, tree = [], PrefixTree(prompt, parent or self._last_prompt)
            trees.append(tree)
            if prompt.history != self._last_history:  # The next prompts need its few-shot examples.
                yield self._run_pass(trees)
                trees = []
        if trees:
            yield self._run_pass(trees)

    def _run_pass(self, trees: list[PrefixTree]) -> PrefillResult:
        cached_prompts = list(dict.fromkeys(tree.cached_prompt for tree in trees if tree.cached_count))
        layouts = _lay_out_trees(trees, cached_prompts)
        prompt_sources: dict[Prompt, Indices] = {}
        scoring_sources: dict[Prompt, Indices] = {}
        for tree, layout in zip(trees, layouts, strict=True):
            prompt_sources |= {prompt: layout.sources[nodes] for prompt, nodes in tree.prompt_nodes.items()}
            scoring_sources |= {prompt: layout.sources[nodes] for prompt, nodes in tree.scoring_nodes.items()}
        row_sources = {prompt: sources for prompt, sources in prompt_sources.items() if not prompt.spellings}
        # Token 0 keeps these selections from being empty.
        stored_sources = np.unique(np.concatenate([[0], *row_sources.values()]))
        logit_tokens, logit_rows = np.unique(np.concatenate([[0], *scoring_sources.values()]), return_inverse=True)
        last_prompt, last_sources = prompt_sources.popitem()

        inputs = [cached_prompt.key_values for cached_prompt in cached_prompts]
        attention = TreeAttention(layouts, inputs, [stored_sources, last_sources], self._model.dtype)
        logits = self._model.compute_logits(
            attention, logits_to_keep=to_device_indices(logit_tokens), **_collate_trees(trees)
        )
        stored_key_values, last_key_values = attention.outputs
        slots = self._cache.append_block(stored_key_values)
        self._last_prompt = CachedPrompt(last_prompt.tokens.content_ids[:-1], last_key_values)
        self._last_history = last_prompt.history
        return PrefillResult(
            list(select_choices(self._model, list(scoring_sources), logits, logit_rows[1:].tolist())),
            {prompt: slots[np.searchsorted(stored_sources, sources)] for prompt, sources in row_sources.items()},
        )


def _lay_out_trees(trees: list[PrefixTree], cached_prompts: list[CachedPrompt]) -> list[TreeLayout]:
    """Number the new tokens of `trees` first, and then those of `cached_prompts`."""
    lengths = [tree.new_count for tree in trees] + [len(prompt.content_ids) for prompt in cached_prompts]
    offsets = dict(zip([*trees, *cached_prompts], np.cumsum([0, *lengths]), strict=False))
    layouts = []
    for tree in trees:
        cached_sources = offsets.get(tree.cached_prompt, 0) + np.arange(tree.cached_count)
        sources = np.concatenate([cached_sources, offsets[tree] + np.arange(tree.new_count)])
        layouts.append(TreeLayout(sources, tree.subtree_ends, tree.cached_count))
    return layouts


def _collate_trees(trees: list[PrefixTree]) -> dict[str, Tensor]:
    """Return the model's inputs for the new nodes, as one sequence."""
    pixel_inputs = [image.pixel_inputs for tree in trees for image in tree.images]
    pixel_names = pixel_inputs[0] if pixel_inputs else ()
    position_ids = np.concatenate([part for tree in trees for part in tree.position_ids], axis=1)
    return {
        "input_ids": to_device_indices(np.concatenate([part for tree in trees for part in tree.token_ids]))[None],
        "position_ids": to_device_indices(position_ids[:, None] if len(position_ids) > 1 else position_ids),
        **{name: torch.cat([copy_to_device(inputs[name]) for inputs in pixel_inputs]) for name in pixel_names},
    }
