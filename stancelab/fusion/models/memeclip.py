"""MemeCLIP (Shah et al., 2024): adapters on a frozen CLIP, an elementwise product, and a cosine classifier."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from stancelab.fusion.encoders import ImageBranch, TextEncoder
from stancelab.fusion.inputs.columns import InputColumn
from stancelab.fusion.inputs.dataset import Batch
from stancelab.fusion.inputs.tokenization import TextInput
from stancelab.fusion.model import StanceModel, format_target_prompt
from stancelab.fusion.models.baselines import BRANCH_PREFIXES
from stancelab.fusion.module import ModelOutput, Post
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import MemeCLIPSettings

ADAPTER_REDUCTION = 4
FUSION_DROPOUT, CLASSIFIER_DROPOUT = 0.4, 0.2
COSINE_SCALE = 30


class AdaptedProjection(nn.Module):
    """Projects one modality's vector, mixes it with an adapter's output, and normalizes it."""

    def __init__(self, input_size: int, settings: MemeCLIPSettings) -> None:
        super().__init__()
        size, bottleneck_size = settings.hidden, settings.hidden // ADAPTER_REDUCTION
        self.adapter_ratio = settings.adapter_ratio
        self.linear = nn.Linear(input_size, size)
        self.dropout = nn.Dropout(settings.dropout)
        self.adapter = nn.Sequential(
            nn.Linear(size, bottleneck_size, bias=False),
            nn.ReLU(),
            nn.Linear(bottleneck_size, size, bias=False),
            nn.ReLU(),
        )

    def forward(self, vectors: Tensor) -> Tensor:
        projected = self.dropout(self.linear(vectors))
        mixed = self.adapter_ratio * self.adapter(projected) + (1 - self.adapter_ratio) * projected
        return functional.normalize(mixed, dim=-1)


class MemeCLIP(StanceModel):
    settings: MemeCLIPSettings
    stored_prefixes: ClassVar[Mapping[str, str]] = BRANCH_PREFIXES | {
        "text_projection": "text_projection",
        "image_projection": "image_projection",
        "head": "head",
        "classifier": "classifier",
    }

    def __init__(self, settings: MemeCLIPSettings, info: DatasetInfo, resources: SharedResources) -> None:
        super().__init__(settings, info, resources)
        self.image_branch = ImageBranch(settings, info, resources)
        self.text_encoder = TextEncoder(settings, resources)
        self.text_projection = AdaptedProjection(self.text_encoder.output_size, settings)
        self.image_projection = AdaptedProjection(self.image_branch.output_size, settings)
        self.head = nn.Sequential(
            nn.Dropout(FUSION_DROPOUT),
            nn.Linear(settings.hidden, settings.hidden),
            nn.ReLU(),
            nn.Dropout(CLASSIFIER_DROPOUT),
        )
        self.classifier = nn.Linear(settings.hidden, len(info.labels), bias=False)

    @torch.no_grad()
    def initialize(self) -> None:
        """Start each label's weights from the embedding of its name, projected to the classifier's width."""
        if self.settings.label_init:
            column = self.text_encoder.create_column([TextInput(text=label) for label in self.info.labels])
            embeddings = self.text_encoder(column.collate(range(len(self.info.labels))))
            self.classifier.weight.copy_(functional.normalize(self.text_projection.linear(embeddings), dim=-1))

    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        texts = [TextInput(format_target_prompt(post.target), post.text, post.extras) for post in posts]
        images = [post.image for post in posts]
        return {"text": self.text_encoder.create_column(texts), "image": self.image_branch.create_column(images)}

    def forward(self, batch: Batch) -> ModelOutput:
        text = self.text_projection(self.text_encoder(batch["text"]))
        image = self.image_projection(self.image_branch(batch["image"]))
        features = self.head(text * image)
        weights = functional.normalize(self.classifier.weight, dim=-1)
        return ModelOutput(COSINE_SCALE * functional.linear(functional.normalize(features, dim=-1), weights), features)
