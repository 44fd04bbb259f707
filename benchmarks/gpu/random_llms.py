"""Qwen2.5-VL-7B and Mistral-7B with random weights, built on the device with no download."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.gpu.fixtures import WORDS
from stancelab.backend.device import get_device

SPECIAL_TOKENS = {
    "pad_token": "<|endoftext|>",
    "eos_token": "<|im_end|>",
    "unk_token": "<|unknown|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}assistant\n"
)
SMALL_TEXT_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN_TEXT_CONFIG = {
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}


@dataclass
class RandomLLM:
    """A model in memory, whose configuration and processor are saved in `directory`."""

    model: Any
    processor: Any
    directory: Path

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @contextmanager
    def patch_loading(self) -> Iterator[None]:
        """Make `from_pretrained` return a copy of the model that shares its weights, and that may be modified."""

        def copy_model(*args: Any, **kwargs: Any) -> Any:
            return copy.deepcopy(self.model, {id(parameter): parameter for parameter in self.model.parameters()})

        with patch.object(type(self.model), "from_pretrained", copy_model):
            yield


def _create_tokenizer(vocabulary_size: int) -> Any:
    """Return a tokenizer with one token for each word. It decodes any token to text that encodes back to it."""
    tokens = [*SPECIAL_TOKENS.values(), *WORDS]
    tokens += [f"x{index}" for index in range(vocabulary_size - len(tokens))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.WordLevel(vocabulary, SPECIAL_TOKENS["unk_token"]))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.TokenizersBackend(
        tokenizer_object=backend, chat_template=CHAT_TEMPLATE, padding_side="left", **SPECIAL_TOKENS
    )


def _get_text_config(tokenizer: Any, small: bool) -> dict[str, Any]:
    return (SMALL_TEXT_CONFIG if small else {}) | {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "max_position_embeddings": 32_768,
    }


def _build_llm(auto_class: Any, config: Any, processor: Any, directory: Path) -> RandomLLM:
    torch.manual_seed(0)
    with get_device():
        model = auto_class.from_config(config, dtype=torch.bfloat16 if get_device().type == "cuda" else torch.float32)
    model.config.save_pretrained(directory)
    processor.save_pretrained(directory)
    return RandomLLM(model.eval(), processor, directory)


def build_mistral(directory: Path, small: bool) -> RandomLLM:
    tokenizer = _create_tokenizer(0 if small else 32_768)
    config = transformers.MistralConfig(**_get_text_config(tokenizer, small), sliding_window=None)
    return _build_llm(transformers.AutoModelForCausalLM, config, tokenizer, directory / "mistral")


def build_qwen(directory: Path, small: bool) -> RandomLLM:
    tokenizer = _create_tokenizer(0 if small else 152_064)
    text_config = QWEN_TEXT_CONFIG | _get_text_config(tokenizer, small)
    sections = [2, 3, 3] if small else [16, 24, 24]
    text_config["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    vision_config = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": text_config["hidden_size"]}
    if small:
        vision_config |= {"hidden_size": 128, "intermediate_size": 68, "depth": 2}
    token_ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS[f"{name}_token"])
        for name in ("image", "video", "vision_start", "vision_end")
    }
    config = transformers.Qwen2_5_VLConfig(text_config=text_config, vision_config=vision_config, **token_ids)
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor(), CHAT_TEMPLATE
    )
    return _build_llm(transformers.AutoModelForImageTextToText, config, processor, directory / "qwen")
