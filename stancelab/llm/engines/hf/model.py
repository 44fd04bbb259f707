"""Load a chat model and its processor."""

import gc
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from stancelab.backend.device import get_device, log_device
from stancelab.backend.loading import load_quietly
from stancelab.backend.memory import load_onto_device, release_memory
from stancelab.cache.weights import find_model_directory
from stancelab.llm.engines.hf.attention import Attention, delegate_attention
from stancelab.llm.engines.hf.settings import HFSettings
from stancelab.llm.messages import REASONING_TAGS
from stancelab.utils.errors import EngineError

TEXT_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
VISION_MODEL_TYPES = {"idefics3", "smolvlm", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"}
LLAVA_ENCODER_TYPES = {"clip_vision_model"}
"""The architectures on which continuous batching is tested against `generate`."""


def supports_continuous_batching(config: Any) -> bool:
    """Return whether the architecture is a tested one, with full attention and fixed rotary frequencies."""
    text_config = config.get_text_config()
    return (
        config.model_type in TEXT_MODEL_TYPES | VISION_MODEL_TYPES
        and text_config.model_type in TEXT_MODEL_TYPES
        and (config.model_type != "llava" or config.vision_config.model_type in LLAVA_ENCODER_TYPES)
        and not getattr(text_config, "sliding_window", None)
        and text_config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
    )


class ChatModel:
    """A model on the device, with its processor.

    Attributes:
        module: The transformers model.
        context_length: The maximum number of tokens in a prompt and its reply.
        stop_ids: The tokens that end a reply.
        hidden_token_ids: The special tokens that a reply's text omits: all but those that delimit reasoning.
        has_thinking_switch: Whether the chat template takes `enable_thinking`.
    """

    def __init__(self, llm: HFSettings, revision: str | None) -> None:
        self.llm = llm
        source = str(find_model_directory(llm.model) or llm.model)
        with load_quietly(source, EngineError):
            config = transformers.AutoConfig.from_pretrained(source, revision=revision)
            self.accepts_images = hasattr(config, "vision_config")
            self.processor = self._load_processor(source, revision, config)
            self.module = self._load_module(source, revision)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.dtype: torch.dtype = self.module.dtype
        self.context_length: int = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
        eos_ids = self.module.generation_config.eos_token_id
        eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
        self.stop_ids: list[int] = sorted({self.tokenizer.eos_token_id, *eos_ids} - {None})
        reasoning_tags = {*REASONING_TAGS, *REASONING_TAGS.values()}
        self.hidden_token_ids = {
            token_id
            for token_id, token in self.tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in reasoning_tags
        }
        self.has_thinking_switch = "enable_thinking" in str(self.processor.chat_template)
        # A checkpoint's own sampling defaults, such as a repetition penalty, are not part of a request.
        self.module.generation_config = transformers.GenerationConfig(
            eos_token_id=self.stop_ids, pad_token_id=self.stop_ids[0]
        )
        self.uses_continuous_batching = supports_continuous_batching(config)
        if self.uses_continuous_batching:
            delegate_attention(self.module)
        log_device(llm.name, self.dtype)

    def _load_processor(self, source: str, revision: str | None, config: Any) -> Any:
        # vLLM installs mistral-common, whose tokenizer would replace the checkpoint's own and its chat template.
        processor = transformers.AutoProcessor.from_pretrained(source, revision=revision, mistral_format=False)
        if not processor.chat_template:
            raise EngineError(f"{self.llm.model} has no chat template. Choose an instruction-tuned model.")
        if self.accepts_images:
            # The default backend depends on whether torchvision is installed, and the two resize differently.
            image_processor = transformers.AutoImageProcessor.from_pretrained(source, revision=revision, backend="pil")
            processor.image_processor = image_processor
            if hasattr(image_processor, "max_image_size") and not self.llm.tiles:
                _use_single_tile(processor, config, self.llm.image_size)
        return processor

    def _load_module(self, source: str, revision: str | None) -> Any:
        dtype = "float32" if self.llm.dtype == "auto" and get_device().type != "cuda" else self.llm.dtype
        loader = transformers.AutoModelForImageTextToText if self.accepts_images else transformers.AutoModelForCausalLM
        # Hub kernels would download native code on a GPU.
        load = partial(loader.from_pretrained, source, revision=revision, dtype=dtype, use_kernels=False)
        return load_onto_device(f"{self.llm.model} with dtype={dtype}", load).eval()

    def compute_logits(self, attention: Attention, **inputs: Any) -> Tensor:
        """Run a forward pass in which `attention` holds the mask and the KV cache. Return [tokens, vocabulary]."""
        logits: Tensor = self.module(**inputs, attention=attention, use_cache=False).logits
        return logits.flatten(0, 1)

    def close(self) -> None:
        """Free the weights, even if a responder still refers to this object."""
        del self.module
        gc.collect()
        release_memory()


def _use_single_tile(processor: Any, config: Any, image_size: int) -> None:
    """Make an Idefics-style processor produce one tile of at most `image_size`, instead of upscaling and splitting."""
    image_processor = processor.image_processor
    image_processor.do_image_splitting = False
    if image_size < image_processor.max_image_size["longest_edge"]:
        pixels_per_token = config.vision_config.patch_size * config.scale_factor
        tokens_per_side = max(1, image_size // pixels_per_token)
        image_processor.max_image_size = image_processor.size = {"longest_edge": tokens_per_side * pixels_per_token}
        processor.image_seq_len = tokens_per_side**2
