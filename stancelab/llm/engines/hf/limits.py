"""Batch sizes that fit in the device's free memory."""

from dataclasses import dataclass

from stancelab.backend.device import get_device_kind, get_free_memory
from stancelab.llm.engines.hf.model import ChatModel

CACHE_MEMORY_FRACTION = 0.6
PREFILL_MEMORY_FRACTION = 0.2
ACTIVATIONS_PER_HIDDEN_UNIT = 32
"""An estimate of the peak number of activations for one prompt token, divided by the hidden size."""


@dataclass(frozen=True)
class BatchLimits:
    """The limits on a batch. A single request is never refused for exceeding them.

    Attributes:
        row_count: The number of requests that are decoded together.
        cache_tokens: The number of rows times the length of the longest, including its reply.
        prefill_tokens: The number of prompt tokens in one forward pass.
    """

    row_count: int
    cache_tokens: int
    prefill_tokens: int

    def allows(self, row_count: int, max_length: int) -> bool:
        return row_count <= self.row_count and row_count * max_length <= self.cache_tokens

    def halve(self, request_count: int) -> BatchLimits:
        """Return the limits to retry with, after running out of memory with `request_count` requests remaining."""
        row_count = min(self.row_count, request_count) // 2
        if row_count <= 1:
            return SINGLE_REQUEST_LIMITS
        return BatchLimits(row_count, self.cache_tokens // 2, self.prefill_tokens // 2)


SINGLE_REQUEST_LIMITS = BatchLimits(1, 0, 0)
MAX_LIMITS = {"cpu": BatchLimits(64, 40_960, 1024), "gpu": BatchLimits(1024, 327_680, 8192)}
"""Larger batches use more memory without raising the throughput."""


def compute_batch_limits(model: ChatModel) -> BatchLimits:
    config = model.module.config.get_text_config()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)
    key_size = head_dim * (getattr(config, "num_key_value_heads", None) or config.hidden_size // head_dim)
    cache_bytes = 2 * config.num_hidden_layers * key_size * model.dtype.itemsize
    prefill_bytes = ACTIVATIONS_PER_HIDDEN_UNIT * config.hidden_size * model.dtype.itemsize
    if not model.uses_continuous_batching:  # `generate` prefills its whole batch in one pass.
        cache_bytes += prefill_bytes
    free_bytes, max_limits = get_free_memory(), MAX_LIMITS[get_device_kind()]
    return BatchLimits(
        row_count=model.llm.concurrency or max_limits.row_count,
        cache_tokens=min(max_limits.cache_tokens, int(free_bytes * CACHE_MEMORY_FRACTION / cache_bytes)),
        prefill_tokens=min(max_limits.prefill_tokens, int(free_bytes * PREFILL_MEMORY_FRACTION / prefill_bytes)),
    )
