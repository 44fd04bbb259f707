"""Merge prompts into a tree of tokens, in which a prefix that they share occurs once."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from stancelab.llm.engines.hf.attention import Indices
from stancelab.llm.engines.hf.prompts import Prompt
from stancelab.llm.engines.hf.tokenization import EncodedImage, Tokens

TREE_TOKENS_PER_SAVED_TOKEN = 8
"""Attention is quadratic in a tree's size, so a prompt joins a large tree only if that saves many tokens."""
CACHED_TOKENS_PER_NEW_TOKEN = 8
"""The number of cached tokens that need as much memory in a forward pass as one new token."""


@dataclass(eq=False)
class CachedPrompt:
    """The keys and values of an earlier prompt, from which a later one takes the prefix that they share.

    Attributes:
        key_values: For each layer, [2, heads, len(content_ids), head_dim].
    """

    content_ids: Indices
    key_values: list[Tensor]


def count_shared_tokens(content_ids: Indices, tokens: Tokens) -> int:
    """Return the length of the prefix of `tokens` that need not be computed again after `content_ids`.

    It excludes the last two tokens, so that every prompt adds a node, and it never ends inside an image.
    """
    length = max(0, min(len(content_ids), len(tokens) - 2))
    mismatches = np.flatnonzero(content_ids[:length] != tokens.content_ids[:length])
    count = int(mismatches[0]) if len(mismatches) else length
    return next((span.start for span in tokens.images if count in span), count)


class PrefixTree:
    """Nodes are tokens, numbered in depth-first order. The first `cached_count` are those of `cached_prompt`.

    Attributes:
        token_ids: The tokens of the new nodes, in several arrays. `position_ids` and `images` are theirs too.
        subtree_ends: For each node, the number after that of its last descendant.
        prompt_nodes: The nodes of each prompt, except its last token, which is the input of the first decode step.
        scoring_nodes: For each prompt with choices, the node that predicts each token of its `continuations`.
    """

    def __init__(self, prompt: Prompt, cached_prompt: CachedPrompt) -> None:
        self.cached_prompt = cached_prompt
        self.cached_count = count_shared_tokens(cached_prompt.content_ids, prompt.tokens)
        self.token_ids: list[Indices] = []
        self.position_ids: list[Indices] = []
        self.images: list[EncodedImage] = []
        self.subtree_ends = np.zeros(self.cached_count, np.int64)
        self.prompt_nodes: dict[Prompt, Indices] = {}
        self.scoring_nodes: dict[Prompt, Indices] = {}
        self._last_content_ids = cached_prompt.content_ids[: self.cached_count]
        self._last_nodes = np.arange(self.cached_count)
        self._add_prompt(prompt)

    def __len__(self) -> int:
        return len(self.subtree_ends)

    @property
    def new_count(self) -> int:
        return len(self) - self.cached_count

    @property
    def memory_tokens(self) -> int:
        """The number of new tokens that need as much memory in a forward pass as this tree."""
        return self.new_count + self.cached_count // CACHED_TOKENS_PER_NEW_TOKEN

    def merge_tree(self, other: PrefixTree, max_tokens: int) -> bool:
        """Add the only prompt of `other` if that saves work and keeps within `max_tokens`. Return whether it did."""
        (prompt,) = other.prompt_nodes
        shared_count = count_shared_tokens(self._last_content_ids, prompt.tokens)
        saved_count = shared_count - other.cached_count
        merged_count = self.new_count + other.new_count - saved_count
        max_count = min(max_tokens, TREE_TOKENS_PER_SAVED_TOKEN * saved_count)
        if shared_count < self.cached_count or merged_count > max_count:
            return False
        self._add_prompt(prompt)
        return True

    def _add_prompt(self, prompt: Prompt) -> None:
        tokens = prompt.tokens
        shared_count = count_shared_tokens(self._last_content_ids, tokens)
        self.images += [image for span, image in tokens.images.items() if span.start >= shared_count]
        self.prompt_nodes[prompt] = self._add_branch(tokens, shared_count, tokens.ids[shared_count:-1])
        self._last_content_ids = tokens.content_ids[:-1]
        if prompt.spellings:
            self._add_branch(tokens, len(tokens) - 1, tokens.ids[-1:])
            branches = [self._add_branch(tokens, len(tokens), np.array(ids)[:-1]) for ids in prompt.continuations]
            self.scoring_nodes[prompt] = np.concatenate([nodes[len(tokens) - 1 :] for nodes in branches])

    def _add_branch(self, tokens: Tokens, depth: int, token_ids: Indices) -> Indices:
        """Add `token_ids` after `depth` nodes of the last branch, which preserves the order. Return all its nodes."""
        new_nodes = np.arange(len(self), len(self) + len(token_ids))
        self._last_nodes = np.concatenate([self._last_nodes[:depth], new_nodes])
        self.token_ids.append(token_ids)
        self.position_ids.append(tokens.get_position_ids(np.arange(depth, len(self._last_nodes))))
        self.subtree_ends = np.concatenate([self.subtree_ends, new_nodes])
        self.subtree_ends[self._last_nodes] = len(self)
        return self._last_nodes
