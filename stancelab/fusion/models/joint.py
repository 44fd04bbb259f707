"""Baselines in which one pretrained model encodes the text and the image together: ViLT and BLIP."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from stancelab.data.images import ImageFile
from stancelab.fusion.encoders.image import create_pixel_column, get_pixel_loader
from stancelab.fusion.encoders.text import get_model_inputs, get_sequence_builder
from stancelab.fusion.inputs.columns import InputColumn, TokenColumn
from stancelab.fusion.inputs.dataset import Batch
from stancelab.fusion.inputs.tokenization import TextInput
from stancelab.fusion.model import StanceModel, format_target_prompt
from stancelab.fusion.module import ModelOutput, Post
from stancelab.fusion.pretrained import Pretrained
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import Settings
from stancelab.utils.errors import InputError


class JointModel(StanceModel):
    """`tune_image` applies to the module at `vision_path`, and `tune_text` to all others."""

    stored_prefixes: ClassVar[Mapping[str, str]] = {
        "model": "model",
        "placeholder": "placeholder",
        "classifier": "classifier",
    }
    model_type: ClassVar[str]
    model_class_name: ClassVar[str]
    vision_path: ClassVar[str]

    def __init__(self, settings: Settings, info: DatasetInfo, resources: SharedResources) -> None:
        super().__init__(settings, info, resources)
        pretrained = Pretrained(settings.text_encoder, resources.cache)
        if pretrained.config.model_type != self.model_type:
            raise InputError(f"{pretrained.name} is not a {type(self).__name__} model.")
        self.text_config = getattr(pretrained.config, "text_config", pretrained.config)
        self.image_size = getattr(pretrained.config, "vision_config", pretrained.config).image_size
        self.loader = get_pixel_loader(pretrained, info, resources, square_size=self.image_size)
        self.prefetch_images(resources.expected_images)
        self.builder = get_sequence_builder(pretrained, self.text_config, settings.max_tokens, resources)
        self.model: Any = pretrained.load_model(getattr(transformers, self.model_class_name))
        self.model.requires_grad_(settings.tune_text).get_submodule(self.vision_path).requires_grad_(
            settings.tune_image
        )
        self.placeholder = nn.Parameter(torch.zeros(3, 1, 1))
        self.dropout = nn.Dropout(settings.dropout)
        self.classifier = nn.Linear(self.text_config.hidden_size, len(info.labels))

    @abstractmethod
    def encode(self, text_inputs: dict[str, Tensor], pixel_values: Tensor) -> Tensor: ...

    def prefetch_images(self, images: Sequence[ImageFile]) -> None:
        self.loader.prefetch(self.loader.find_missing(images))

    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        texts = [TextInput(format_target_prompt(post.target), post.text, post.extras) for post in posts]
        sequences = self.builder.build_sequences(texts)
        return {
            "text": TokenColumn(sequences, self.text_config.pad_token_id or 0),
            "image": create_pixel_column(self.loader, [post.image for post in posts]),
        }

    def get_learning_rates(self) -> list[tuple[nn.Module, float]]:
        return [
            (self.model.get_submodule(self.vision_path), self.settings.lr_image),
            (self.model, self.settings.lr_text),
            *super().get_learning_rates(),
        ]

    def forward(self, batch: Batch) -> ModelOutput:
        tokens, images = batch["text"], batch["image"]
        pixel_values = self.placeholder.expand(len(images.is_present), 3, self.image_size, self.image_size)
        if len(images.pixels):
            normalized = self.loader.normalize(images.pixels)[images.item_indices]
            pixel_values = torch.where(images.is_present[:, None, None, None], normalized, pixel_values)
        text_inputs = get_model_inputs(tokens, self.text_config)
        features = self.encode({name: value[tokens.item_indices] for name, value in text_inputs.items()}, pixel_values)
        return ModelOutput(self.classifier(self.dropout(features)), features)


class ViLT(JointModel):
    model_type, model_class_name, vision_path = "vilt", "ViltModel", "embeddings.patch_embeddings"

    def encode(self, text_inputs: dict[str, Tensor], pixel_values: Tensor) -> Tensor:
        return self.model(**text_inputs, pixel_values=pixel_values).last_hidden_state[:, 0]


class BLIP(JointModel):
    model_type, model_class_name, vision_path = "blip", "BlipForImageTextRetrieval", "vision_model"

    def encode(self, text_inputs: dict[str, Tensor], pixel_values: Tensor) -> Tensor:
        patches = self.model.vision_model(pixel_values=pixel_values).last_hidden_state
        return self.model.text_encoder(**text_inputs, encoder_hidden_states=patches).last_hidden_state[:, 0]
