"""Derive a vLLM server's memory options from its requests, its model and the GPUs.

By default, vLLM reserves memory for the model's longest context, its largest images and for video. None of the options
in this module changes a reply, so none is part of the engine's identity.
"""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

from stancelab.cache.weights import find_model_directory
from stancelab.llm.engines.vllm.gpus import GIB, GPU, list_gpus, select_gpus
from stancelab.llm.engines.vllm.settings import DEFAULT_CONCURRENCY, VLLMSettings
from stancelab.llm.messages import Request

CONTEXT_OPTION = "max-model-len"
AUTOMATIC_CONTEXT = "auto"
"""The value of `--max-model-len` that selects the longest context that the model and the memory allow."""

MIN_CONTEXT_LENGTH = 8192
MAX_CONTEXT_LENGTH = 32768
CONTEXT_LENGTH_STEP = 4096
FOLLOW_UP_TOKENS = 2048
"""Added to the context length, so that the follow-ups of a job do not restart its server."""

MIN_IMAGE_TOKENS = 2048
IMAGE_TOKEN_SIZE = 16
"""The side, in pixels, of the smallest area that a model encodes as one token. Pixtral's is 16, and Qwen2.5-VL's 28."""

QWEN_MIN_IMAGE_SIZE = 1024
QWEN_ROUNDING_PIXELS = 32
MAX_SEQUENCE_COUNT = 1024
MAX_MEMORY_UTILIZATION = 0.92
CUDA_CONTEXT_BYTES = GIB
PLACEMENT_OPTIONS = {
    *("tensor-parallel-size", "tp", "pipeline-parallel-size", "pp", "data-parallel-size", "dp"),
    *("quantization", "q", "cpu-offload-gb", "device-ids"),
}
"""The options after which the size of the checkpoint no longer determines the GPUs, so that vLLM selects them."""


class Capacity(NamedTuple):
    """The largest request that a server accepts: its tokens, with those of the reply, and its images."""

    context_length: int = MIN_CONTEXT_LENGTH
    image_count: int = 1

    @classmethod
    def from_requests(cls, requests: Iterable[Request], image_size: int, reasoning_tokens: int = 0) -> Self:
        """Return an upper bound for `requests`, without a tokenizer: a token has at least one byte."""
        image_tokens = max(MIN_IMAGE_TOKENS, math.ceil(image_size / IMAGE_TOKEN_SIZE) ** 2)
        context_length = image_count = 0
        for request in requests:
            prompt_tokens = sum(len(text.encode()) for text in request.texts) + image_tokens * len(request.images)
            context_length = max(context_length, prompt_tokens + request.max_tokens + reasoning_tokens)
            image_count = max(image_count, len(request.images))
        return cls(context_length, image_count)

    def covers(self, other: Capacity) -> bool:
        """Return whether a server of this capacity needs no restart for `other`. An automatic context cannot grow."""
        has_context = self.context_length >= other.context_length or self.context_length > MAX_CONTEXT_LENGTH
        return has_context and self.image_count >= other.image_count

    def extend_to(self, other: Capacity) -> Capacity:
        """Return a capacity that covers both this one, and `other` with its follow-ups."""
        step_count = math.ceil((other.context_length + FOLLOW_UP_TOKENS) / CONTEXT_LENGTH_STEP)
        context_length = max(self.context_length, step_count * CONTEXT_LENGTH_STEP)
        return Capacity(context_length, max(self.image_count, other.image_count))


class LaunchPlan(NamedTuple):
    """The options that stancelab adds to a server's command line, by name, and the GPUs that the server sees."""

    options: dict[str, str]
    gpus: list[GPU]


def plan_launch(llm: VLLMSettings, capacity: Capacity) -> LaunchPlan:
    """Return the options for a server of this `capacity`, except those that the user has set."""
    user_names = llm.get_option_names()
    if "config" in user_names:  # The command line would override the options in that file.
        return LaunchPlan({}, [])
    image_limits = {"count": capacity.image_count, "width": llm.image_size, "height": llm.image_size}
    options: dict[str, Any] = {
        CONTEXT_OPTION: capacity.context_length if capacity.context_length <= MAX_CONTEXT_LENGTH else AUTOMATIC_CONTEXT,
        "max-num-seqs": min(llm.concurrency or DEFAULT_CONCURRENCY, MAX_SEQUENCE_COUNT),
        "limit-mm-per-prompt": json.dumps({"image": image_limits, "video": 0, "audio": 0}),
    }
    if max_pixels := _compute_max_pixels(llm):
        options["mm-processor-kwargs"] = json.dumps({"max_pixels": max_pixels})
    if gpus := select_model_gpus(llm):
        free_share = min((gpu.free_bytes - CUDA_CONTEXT_BYTES) / gpu.total_bytes for gpu in gpus)
        options["tensor-parallel-size"] = len(gpus)
        options["gpu-memory-utilization"] = f"{min(MAX_MEMORY_UTILIZATION, max(free_share, 0.01)):.2f}"
    return LaunchPlan({name: str(value) for name, value in options.items() if name not in user_names}, gpus)


def select_model_gpus(llm: VLLMSettings) -> list[GPU]:
    """Return the GPUs for the model, or none if vLLM selects the device."""
    if llm.get_option_names() & PLACEMENT_OPTIONS:
        return []
    gpus = list_gpus()
    if len(gpus) <= 1 or llm.ray:  # Ray shows a replica only its own GPUs.
        return gpus
    index = _read_model_file(llm.model, "model.safetensors.index.json")  # A checkpoint of one file has none.
    return select_gpus(gpus, int(index.get("metadata", {}).get("total_size", 0)))


def _compute_max_pixels(llm: VLLMSettings) -> int | None:
    """Return a `max_pixels` for Qwen-VL's image processor that is lower than its own, but resizes no request's image.

    vLLM reserves the vision encoder's memory for one image of that area, which is 12.8 megapixels for Qwen2.5-VL.
    """
    config = _read_model_file(llm.model, "preprocessor_config.json")
    if not str(config.get("image_processor_type")).startswith("Qwen2"):
        return None
    default_max_pixels = config.get("max_pixels") or (config.get("size") or {}).get("longest_edge") or 0
    max_pixels = (max(llm.image_size, QWEN_MIN_IMAGE_SIZE) + QWEN_ROUNDING_PIXELS) ** 2
    return max_pixels if max_pixels < default_max_pixels else None


def _read_model_file(model: str, filename: str) -> dict[str, Any]:
    """Return a JSON file of `model`, a directory or an `OWNER/NAME` on the hub. It is empty if it cannot be read."""
    try:
        if directory := find_model_directory(model):
            return dict(json.loads((directory / filename).read_bytes()))
        if "/" not in model:
            return {}
        from huggingface_hub import hf_hub_download

        return dict(json.loads(Path(hf_hub_download(model, filename)).read_bytes()))
    except Exception:  # The file is optional, and vLLM itself reports a model that cannot be downloaded.
        return {}
