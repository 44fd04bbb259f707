"""Apply a model's chat template, tokenizer and image processor to a chat."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stancelab.data.images import ImageError, ImageFile, load_image
from stancelab.llm.engines.hf.attention import Indices
from stancelab.llm.engines.hf.model import ChatModel
from stancelab.llm.messages import Message, escape_control_tokens


@dataclass(eq=False)
class EncodedImage:
    """A preprocessed image.

    Attributes:
        text: The tokens that replace the image's placeholder in a rendered chat.
        token_count: The number of those that the image's features replace.
        pixel_inputs: The inputs of the vision encoder, which can be concatenated with those of any other image.
    """

    digest: str
    text: str
    token_count: int
    pixel_inputs: dict[str, Tensor]


@dataclass(eq=False)
class Tokens:
    """A tokenized chat.

    Attributes:
        position_ids: [axes, tokens]. Qwen-VL has three axes, and other models have one.
        images: Each image, by the indices from its first token to its last.
        processor_outputs: All the inputs of `generate`. Only a model without continuous batching has them.
    """

    ids: Indices
    position_ids: Indices
    images: dict[range, EncodedImage] = field(default_factory=dict)
    processor_outputs: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def content_ids(self) -> Indices:
        """`ids`, in which each image has its own negative id. Equal prefixes of these have equal keys and values."""
        content_ids = self.ids.copy()
        for span, image in self.images.items():
            content_ids[span.start : span.stop] = -1 - abs(hash(image.digest))
        return content_ids

    def get_position_ids(self, indices: Indices) -> Indices:
        """Return [axes, indices]. An index past the end is that of a token of the reply."""
        last_index = len(self) - 1
        position_ids: Indices = self.position_ids[:, indices.clip(max=last_index)] + (indices - last_index).clip(min=0)
        return position_ids


class ChatTokenizer:
    """Its methods may be called from several threads."""

    def __init__(self, model: ChatModel) -> None:
        self._model = model
        special_tokens = [token.content for token in model.tokenizer.added_tokens_decoder.values() if token.special]
        self._control_token_pattern = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")
        self._images: WeakValueDictionary[str, EncodedImage] = WeakValueDictionary()

    def render_chat(self, messages: Sequence[Message]) -> str:
        """Return the template's text, up to the start of the reply. Thinking is disabled if the template allows."""
        chat = [{"role": role, "content": self._format_content(content)} for role, content in messages]
        options = {"enable_thinking": False} if self._model.has_thinking_switch else {}
        text: str = self._model.processor.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, **options
        )
        return text

    def _format_content(self, parts: Sequence[str | ImageFile]) -> str | list[dict[str, str]]:
        content = [
            {"type": "text", "text": escape_control_tokens(part, self._control_token_pattern)}
            if isinstance(part, str)
            else {"type": "image"}
            for part in parts
        ]
        return content if self._model.accepts_images else "\n".join(part["text"] for part in content)

    def tokenize_chat(self, text: str, image_files: Sequence[ImageFile]) -> Tokens:
        """Tokenize the result of `render_chat`. An image is preprocessed once, while any `Tokens` refer to it."""
        model = self._model
        # As in `apply_chat_template`, only a multimodal processor adds a BOS token, and only if the template lacks it.
        bos_token = model.tokenizer.bos_token
        adds_special_tokens = model.accepts_images and not (bos_token and text.startswith(bos_token))
        if not model.uses_continuous_batching:
            outputs = self._call_processor(text, image_files, add_special_tokens=adds_special_tokens)
            ids = outputs["input_ids"][0].numpy()
            return Tokens(ids, np.arange(len(ids))[None], processor_outputs=outputs)
        images = [self._encode_image(image_file) for image_file in image_files]
        if images:
            *texts_before, last_text = text.split(model.processor.image_token)
            text = "".join(before + image.text for before, image in zip(texts_before, images, strict=True)) + last_text
        ids = np.array(model.tokenizer(text, add_special_tokens=adds_special_tokens, verbose=False)["input_ids"])
        return Tokens(ids, self._compute_position_ids(ids, images), self._locate_images(ids, images))

    def _call_processor(self, text: str, image_files: Sequence[ImageFile], **options: Any) -> dict[str, Any]:
        if image_files:
            options["images"] = [[self._load_image(image_file) for image_file in image_files]]
        outputs = self._model.processor(text=[text], return_tensors="pt", **options)
        return {
            name: value.to(self._model.dtype) if torch.is_tensor(value) and value.is_floating_point() else value
            for name, value in outputs.items()
        }

    def _load_image(self, image_file: ImageFile) -> Image.Image:
        try:
            return load_image(image_file.path, self._model.llm.image_size)
        except ImageError as error:
            raise ValueError(f"image {image_file.path}: {error}") from None

    def _encode_image(self, image_file: ImageFile) -> EncodedImage:
        if image := self._images.get(image_file.digest):
            return image
        model = self._model
        outputs = self._call_processor(model.processor.image_token, [image_file], return_text_replacement_offsets=True)
        # Idefics' tiles become a batch, since their number differs between images.
        has_tiles = outputs["pixel_values"].dim() == 5
        image = self._images[image_file.digest] = EncodedImage(
            digest=image_file.digest,
            text=outputs["text_replacement_offsets"][0][0]["replacement"],
            token_count=int((outputs["input_ids"].numpy() == model.module.config.image_token_id).sum()),
            pixel_inputs={
                name: value.transpose(0, 1) if has_tiles else value
                for name, value in outputs.items()
                if name.startswith(("pixel_", "image_"))
            },
        )
        return image

    def _locate_images(self, ids: Indices, images: Sequence[EncodedImage]) -> dict[range, EncodedImage]:
        if not images:
            return {}
        indices = np.flatnonzero(ids == self._model.module.config.image_token_id)
        parts = np.split(indices, np.cumsum([image.token_count for image in images])[:-1])
        return {range(part[0], part[-1] + 1): image for part, image in zip(parts, images, strict=True)}

    def _compute_position_ids(self, ids: Indices, images: Sequence[EncodedImage]) -> Indices:
        module = self._model.module
        if not hasattr(module.model, "get_rope_index"):
            return np.arange(len(ids))[None]
        if not images:
            return np.tile(np.arange(len(ids)), (3, 1))
        input_ids = torch.from_numpy(ids)[None]
        position_ids: Indices = module.model.get_rope_index(
            input_ids,
            mm_token_type_ids=(input_ids == module.config.image_token_id).int(),
            image_grid_thw=torch.cat([image.pixel_inputs["image_grid_thw"] for image in images]),
        )[0][:, 0].numpy()
        return position_ids
