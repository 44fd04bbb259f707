"""One linear layer on the text encoder, the image encoder, or both."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import nn

from stancelab.fusion.encoders import ImageBranch, TextEncoder
from stancelab.fusion.inputs.columns import InputColumn
from stancelab.fusion.inputs.dataset import Batch
from stancelab.fusion.inputs.tokenization import TextInput
from stancelab.fusion.model import StanceModel, format_target_prompt
from stancelab.fusion.module import ModelOutput, Post
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import Settings

BRANCH_PREFIXES = {"text_encoder": "text", "image_branch": "sight", "image_branch.encoder": "sight.tower"}
"""The stored prefixes of the two branches, in every model that has them."""


class Concat(StanceModel):
    stored_prefixes: ClassVar[Mapping[str, str]] = BRANCH_PREFIXES | {"classifier": "classifier"}
    reads_text = reads_image = True

    def __init__(self, settings: Settings, info: DatasetInfo, resources: SharedResources) -> None:
        super().__init__(settings, info, resources)
        self.image_branch = ImageBranch(settings, info, resources) if self.reads_image else None
        self.text_encoder = TextEncoder(settings, resources) if self.reads_text else None
        feature_size = sum(branch.output_size for branch in (self.text_encoder, self.image_branch) if branch)
        self.dropout = nn.Dropout(settings.dropout)
        self.classifier = nn.Linear(feature_size, len(info.labels))

    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        inputs = {}
        if self.text_encoder:
            texts = [TextInput(format_target_prompt(post.target), post.text, post.extras) for post in posts]
            inputs["text"] = self.text_encoder.create_column(texts)
        if self.image_branch:
            inputs["image"] = self.image_branch.create_column([post.image for post in posts])
        return inputs

    def forward(self, batch: Batch) -> ModelOutput:
        branches = {"text": self.text_encoder, "image": self.image_branch}
        features = torch.cat([branch(batch[name]) for name, branch in branches.items() if branch], -1)
        return ModelOutput(self.classifier(self.dropout(features)), features)


class TextOnly(Concat):
    reads_image = False


class ImageOnly(Concat):
    reads_text = False
