"""JTMo: joint text modelling of a post and its image's caption. Equation numbers are the paper's."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import nn

from stancelab.fusion.encoders import ImageBranch, TextEncoder
from stancelab.fusion.inputs.columns import InputColumn
from stancelab.fusion.inputs.dataset import Batch
from stancelab.fusion.inputs.tokenization import TextInput
from stancelab.fusion.model import StanceModel, format_target_prompt
from stancelab.fusion.models.baselines import BRANCH_PREFIXES
from stancelab.fusion.module import ModelOutput, Post
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import JTMoSettings

PROJECTION_SIZE = 512


class JTMo(StanceModel):
    settings: JTMoSettings
    stored_prefixes: ClassVar[Mapping[str, str]] = BRANCH_PREFIXES | {
        "projections": "projections",
        "classifier": "classifier",
    }

    def __init__(self, settings: JTMoSettings, info: DatasetInfo, resources: SharedResources) -> None:
        super().__init__(settings, info, resources)
        self.image_branch = ImageBranch(settings, info, resources)
        self.text_encoder = TextEncoder(settings, resources)
        sizes = [self.text_encoder.output_size, self.image_branch.output_size]
        if settings.joint:
            sizes.append(self.text_encoder.output_size)
        self.projections = nn.ModuleList(
            nn.Linear(size, PROJECTION_SIZE) if settings.fusion else nn.Identity() for size in sizes
        )
        self.dropout = nn.Dropout(settings.dropout)
        self.classifier = nn.Linear(PROJECTION_SIZE * len(sizes) if settings.fusion else sum(sizes), len(info.labels))

    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        """Pair the post with its summary, and with its caption (1). Without the joint module, one input has both."""
        other_captions = [name for name, task_name in self.info.column_tasks.items() if task_name == "caption"]
        caption_column = other_captions[0] if other_captions and "caption" not in self.info.columns else "caption"
        texts, joint_texts = [], []
        for post in posts:
            extras = dict(post.extras)
            if self.settings.joint:
                joint_texts.append(TextInput("", post.text, {"caption": extras.pop(caption_column, "")}))
            texts.append(TextInput(format_target_prompt(post.target), post.text, extras))
        inputs = {"text": self.text_encoder.create_column(texts)}
        if self.settings.joint:
            inputs["joint"] = self.text_encoder.create_column(joint_texts)
        return inputs | {"image": self.image_branch.create_column([post.image for post in posts])}

    def forward(self, batch: Batch) -> ModelOutput:
        vectors = [self.text_encoder(batch["text"]), self.image_branch(batch["image"])]  # (2 to 6)
        if self.settings.joint:
            vectors.append(self.text_encoder(batch["joint"]))
        projected = [projection(vector) for projection, vector in zip(self.projections, vectors, strict=True)]
        features = torch.cat(projected, -1)  # (7 to 10)
        return ModelOutput(self.classifier(self.dropout(features)), features)
