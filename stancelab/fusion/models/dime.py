"""DiME: disentangled multi-modal experts, mixed by a gate. Section numbers and symbols are the paper's."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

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
from stancelab.fusion.settings import DiMESettings

FEATURE_SIZE = 512
FUSE_SIZE = 256
EXPERT_OUTPUTS = {"textual": "textual", "visual": "visual", "alignment": "both"}
"""For each expert, the Fuse block whose output is classified. Its other two blocks serve only its loss."""


class Fuse(nn.Module):
    """Runs two vectors as two tokens through a small Transformer, and averages them (3.2)."""

    def __init__(self, settings: DiMESettings) -> None:
        super().__init__()
        self.embed = nn.Linear(FEATURE_SIZE, FUSE_SIZE)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(FUSE_SIZE, 4, 512, settings.dropout, "gelu", batch_first=True)
                for _ in range(settings.fuse_layers)
            )
        )

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        # Unit vectors are scaled to the norm that the layers' initialization assumes.
        return self.layers(self.embed(torch.stack([first, second], 1) * FEATURE_SIZE**0.5)).mean(1)


class DiME(StanceModel):
    settings: DiMESettings
    stored_prefixes: ClassVar[Mapping[str, str]] = BRANCH_PREFIXES | {
        "text_projection": "project_text",
        "image_projection": "project_image",
        "experts": "experts",
        "gate": "gate",
        "classifier": "classifier",
    }

    def __init__(self, settings: DiMESettings, info: DatasetInfo, resources: SharedResources) -> None:
        super().__init__(settings, info, resources)
        self.image_branch = ImageBranch(settings, info, resources)
        self.text_encoder = TextEncoder(settings, resources)
        self.text_projection = nn.Linear(self.text_encoder.output_size, FEATURE_SIZE)
        self.image_projection = nn.Linear(self.image_branch.output_size, FEATURE_SIZE)
        # Each expert has its own Fuse blocks. On shared ones, the two triplet losses would sum to a constant.
        self.experts: Any = nn.ModuleDict(
            {
                name: nn.ModuleDict({block: Fuse(settings) for block in ("textual", "visual", "both")})
                for name in EXPERT_OUTPUTS
                if name != "alignment" or settings.alignment
            }
        )
        self.gate = nn.Sequential(
            nn.Linear(2 * FEATURE_SIZE, FUSE_SIZE), nn.ReLU(), nn.Linear(FUSE_SIZE, len(self.experts))
        )
        self.classifier = nn.Linear(FUSE_SIZE, len(info.labels))
        self.random_vector = nn.Buffer(torch.randn(1, FEATURE_SIZE, generator=torch.Generator().manual_seed(0)))

    def get_trainable_state_dict(self) -> dict[str, Tensor]:
        return super().get_trainable_state_dict() | {"random_vector": self.random_vector}

    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        return {
            "prompt": self.text_encoder.create_column([TextInput(format_target_prompt(post.target)) for post in posts]),
            "text": self.text_encoder.create_column([TextInput(post.target, post.text, post.extras) for post in posts]),
            "image": self.image_branch.create_column([post.image for post in posts]),
        }

    def encode(self, batch: Batch) -> list[Tensor]:
        """Return e_p, e_t, e_r and e_v, each of unit length (2.4)."""
        e_p, e_t = (self.text_projection(self.text_encoder(batch[name])) for name in ("prompt", "text"))
        e_r = torch.randn_like(e_t) if self.training else self.random_vector.expand_as(e_t)
        e_v = self.image_projection(self.image_branch(batch["image"]))
        return [functional.normalize(vector.float(), dim=-1) for vector in (e_p, e_t, e_r, e_v)]

    def _compute_expert_loss(self, name: str, textual: Tensor, visual: Tensor, both: Tensor) -> Tensor:
        if name == "alignment":
            return (2 - functional.cosine_similarity(both, textual) - functional.cosine_similarity(both, visual)).mean()
        positive, negative = (textual, visual) if name == "textual" else (visual, textual)
        return functional.triplet_margin_loss(both, positive, negative, self.settings.margin)

    def forward(self, batch: Batch) -> ModelOutput:
        e_p, e_t, e_r, e_v = self.encode(batch)
        block_inputs = {"textual": (e_p, e_t), "visual": (e_r, e_v), "both": (e_t, e_v)}  # E_t, E_v and E_t,v
        computes_losses = torch.is_grad_enabled()
        expert_outputs, losses = [], {}
        for name, expert in self.experts.items():
            blocks = block_inputs if computes_losses else [EXPERT_OUTPUTS[name]]
            fused = {block: expert[block](*block_inputs[block]) for block in blocks}
            expert_outputs.append(fused[EXPERT_OUTPUTS[name]])
            if computes_losses:
                losses[name] = self._compute_expert_loss(name, **fused)

        gates = (self.gate(torch.cat([e_t, e_v], -1)) / self.settings.temperature).softmax(-1)
        features = (gates[..., None] * torch.stack(expert_outputs, 1)).sum(1)
        details = {f"gate_{name}": gate for name, gate in zip(self.experts, gates.T, strict=True)}
        return ModelOutput(self.classifier(features), features, losses, details)
