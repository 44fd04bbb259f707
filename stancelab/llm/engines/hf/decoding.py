"""Continuous batching: decode many replies together, and admit new prompts as replies finish."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from stancelab.llm.engines.hf.attention import DecodeAttention, Indices, KVCache, to_device_indices
from stancelab.llm.engines.hf.limits import BatchLimits
from stancelab.llm.engines.hf.model import ChatModel
from stancelab.llm.engines.hf.prefill import Prefiller
from stancelab.llm.engines.hf.prefix_tree import CachedPrompt
from stancelab.llm.engines.hf.prompts import Prompt
from stancelab.llm.engines.hf.sampling import Completion, KeyedReply, TokenSampler

MAX_STEP_COUNT = 128
"""The number of tokens for which each row has spare slots. After that many, the cache is rearranged."""
SYNC_INTERVAL = 4
"""The number of steps between checks for finished rows."""
MAX_FINISHED_FRACTION = 0.25
"""The fraction of finished rows at which they are removed from the batch."""


class ContinuousBatcher:
    """Generates the replies to `groups`. The prompts of a group share an image, so they are admitted together.

    Args:
        create_follow_ups: Returns the prompts that follow from a reply, given its key. They are run at once, from the
            keys and values of the prompt that they extend.
    """

    def __init__(
        self,
        model: ChatModel,
        groups: Iterator[list[Prompt]],
        limits: BatchLimits,
        create_follow_ups: Callable[[str], list[Prompt]],
    ) -> None:
        self._model = model
        self._groups = groups
        self._limits = limits
        self._create_follow_ups = create_follow_ups
        self._next_group = next(groups, None)
        self._cache = KVCache()
        self._prefiller = Prefiller(model, self._cache, limits.prefill_tokens)
        self._slots: dict[Completion, Indices] = {}

    def __iter__(self) -> Iterator[KeyedReply]:
        while self._slots or self._next_group:
            yield from self._prefill_prompts((prompt, None) for prompt in self._admit_prompts())
            if self._slots:
                yield from self._decode_batch()
            if self._next_group:
                self._free_unused_slots()

    def _admit_prompts(self) -> Iterator[Prompt]:
        """Yield prompts until the batch is full. A prompt with choices needs no row, as prefill answers it."""
        row_count = len(self._slots)
        max_length = max((completion.prompt.max_length for completion in self._slots), default=0)
        while self._next_group and row_count < self._limits.row_count:
            lengths = [prompt.max_length for prompt in self._next_group if not prompt.spellings]
            max_length = max([max_length, *lengths])
            if row_count and not self._limits.allows(row_count + len(lengths), max_length):
                return
            row_count += len(lengths)
            yield from self._next_group
            self._next_group = next(self._groups, None)

    def _prefill_prompts(self, prompts: Iterable[tuple[Prompt, CachedPrompt | None]]) -> Iterator[KeyedReply]:
        for result in self._prefiller.prefill_prompts(prompts):
            self._slots |= {Completion(prompt): slots for prompt, slots in result.slots.items()}
            yield from result.replies

    def _decode_batch(self) -> Iterator[KeyedReply]:
        """Generate until enough rows have finished. Remove those rows, and yield their replies and follow-ups'."""
        completions = list(self._slots)
        step_count = min(MAX_STEP_COUNT, max(completion.remaining_tokens for completion in completions))
        attention = DecodeAttention(list(self._slots.values()), step_count, self._cache, self._model.dtype)
        step_count = self._run_steps(attention, step_count)
        follow_ups = []
        for row, completion in enumerate(completions):
            if completion.remaining_tokens:
                self._slots[completion] = attention.get_slots(row, len(self._slots[completion]) + step_count)
                continue
            del self._slots[completion]
            yield completion.to_reply(self._model)
            for prompt in self._create_follow_ups(completion.prompt.key):
                content_ids = completion.prompt.tokens.content_ids
                follow_ups.append((prompt, CachedPrompt(content_ids, attention.get_key_values(row, len(content_ids)))))
        yield from self._prefill_prompts(follow_ups)

    def _run_steps(self, attention: DecodeAttention, max_step_count: int) -> int:
        """Extend the completions, and return the number of steps."""
        completions = list(self._slots)
        sampler = TokenSampler(completions, max_step_count, self._model.stop_ids)
        last_ids = [(completion.token_ids or completion.prompt.tokens.ids)[-1] for completion in completions]
        positions = [
            completion.prompt.tokens.get_position_ids(np.array([len(slots)]))[0, 0]
            for completion, slots in self._slots.items()
        ]
        input_ids, position_ids = to_device_indices([last_ids]), to_device_indices([positions])
        for step in range(1, max_step_count + 1):
            logits = self._model.compute_logits(attention, input_ids=input_ids, position_ids=position_ids)
            input_ids = sampler.sample_tokens(logits)[None]
            if step == max_step_count or (
                step % SYNC_INTERVAL == 0 and sampler.count_finished_rows() >= MAX_FINISHED_FRACTION * len(completions)
            ):
                break
            position_ids += 1
            attention.advance_step()
        sampler.update_completions()
        return step

    def _free_unused_slots(self) -> None:
        """Drop finished rows and padding from the cache, to make memory available for new prompts."""
        lengths = [len(slots) for slots in self._slots.values()]
        used_slots = np.concatenate([np.zeros(0, np.int64), *self._slots.values()])
        self._cache.gather_slots(used_slots)
        self._slots = dict(zip(self._slots, np.split(np.arange(len(used_slots)), np.cumsum(lengths)), strict=False))
