"""Token usage, its cost, and estimates of it."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from PIL import Image

from stancelab.data.images import FORMATS
from stancelab.llm.messages import Reply, Request
from stancelab.llm.settings import LLM

BYTES_PER_TOKEN = 4
TOKENS_PER_PATCH = 1.2
PATCH_SIZE = 32
TOKENS_PER_MESSAGE = 8
PROMPT_MARGIN = 1.1
EXCESS_MARGIN = 3

type Prices = tuple[float, float]
"""The prices of a million prompt tokens and of a million completion tokens."""


def get_prices(llm: LLM) -> Prices | None:
    return (llm.price_in or 0, llm.price_out or 0) if llm.has_prices else None


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @classmethod
    def from_reply(cls, reply: Reply) -> Self:
        return cls(reply.prompt_tokens, reply.completion_tokens)

    def __add__(self, other: Usage) -> Usage:
        return Usage(self.prompt_tokens + other.prompt_tokens, self.completion_tokens + other.completion_tokens)

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def compute_cost(self, llm: LLM) -> float:
        return self.apply_prices(get_prices(llm))

    def apply_prices(self, prices: Prices | None) -> float:
        """Return the cost, which is 0 without prices."""
        return (self.prompt_tokens * prices[0] + self.completion_tokens * prices[1]) / 1e6 if prices else 0.0

    def to_dict(self) -> dict[str, int]:
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}


@lru_cache(maxsize=64)
def _estimate_image_tokens(path: str, max_size: int) -> int:
    with Image.open(path, formats=FORMATS) as image:
        scale = min(1, max_size / max(image.size))
        return round(TOKENS_PER_PATCH * math.prod(math.ceil(side * scale / PATCH_SIZE) for side in image.size))


def estimate_usage(request: Request, llm: LLM, reasoning_tokens: int = 0) -> Usage:
    """Return the expected length of the prompt and the maximum length of the completion."""
    image_tokens = sum(_estimate_image_tokens(image.path, llm.image_size) for image in request.images)
    text_tokens = sum(math.ceil(len(text.encode()) / BYTES_PER_TOKEN) for text in request.texts)
    prompt_tokens = TOKENS_PER_MESSAGE * len(request.messages) + text_tokens + image_tokens
    return Usage(prompt_tokens, request.max_tokens + reasoning_tokens)


class Calibration:
    """How far one server's usage has exceeded `estimate_usage`. Prompts with and without images are kept apart."""

    def __init__(self) -> None:
        self._prompt_ratios = {False: 1.0, True: 1.0}
        self._sample_counts = Counter[bool]()
        self._excess_tokens = 0

    def get_sample_count(self, request: Request) -> int:
        """Return the number of attempts like `request` that the server has billed in this job."""
        return self._sample_counts[bool(request.images)]

    def add_sample(self, request: Request, estimate: Usage, usage: Usage, *, is_cached: bool = False) -> None:
        """Record the `usage` of `request`. That of a cached reply can raise the estimates, but cannot confirm them."""
        has_images = bool(request.images)
        prompt_ratio = PROMPT_MARGIN * usage.prompt_tokens / estimate.prompt_tokens
        self._prompt_ratios[has_images] = max(self._prompt_ratios[has_images], prompt_ratio)
        self._excess_tokens = max(self._excess_tokens, usage.completion_tokens - estimate.completion_tokens)
        self._sample_counts[has_images] += not is_cached

    def adjust_estimate(self, request: Request, estimate: Usage) -> Usage:
        """Return the usage to reserve. Tokens beyond the limit, such as hidden reasoning, vary widely."""
        prompt_tokens = math.ceil(estimate.prompt_tokens * self._prompt_ratios[bool(request.images)])
        return Usage(prompt_tokens, estimate.completion_tokens + EXCESS_MARGIN * self._excess_tokens)
