"""TMPT: targeted multi-modal prompt tuning (Liang et al., 2024). Equation numbers are the paper's."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from stancelab.data import Posts
from stancelab.data.images import ImageError, ImageFile, compute_image_digests, encode_jpeg_url
from stancelab.fusion.attention import get_patch_weights, get_word_weights, record_last_attention
from stancelab.fusion.encoders import ImageBranch, ImageEncoder, TextEncoder
from stancelab.fusion.inputs.columns import ArrayColumn, InputColumn
from stancelab.fusion.inputs.dataset import Batch
from stancelab.fusion.inputs.tokenization import TextInput
from stancelab.fusion.model import StanceModel, format_target_prompt
from stancelab.fusion.models.baselines import BRANCH_PREFIXES
from stancelab.fusion.module import ModelOutput, Post
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import TMPTSettings
from stancelab.utils.errors import InputError


class TargetPrompts(nn.Module):
    """A tensor for each training target. The index after the last, for any other target, selects their mean."""

    def __init__(self, target_count: int, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(target_count, *shape))

    def forward(self, target_indices: Tensor) -> Tensor:
        table = torch.cat([self.weight, self.weight.mean(0, keepdim=True)])
        return functional.embedding(target_indices, table.flatten(1)).unflatten(1, table.shape[1:])


class CrossAttention(nn.Module):
    """Each modality attends to both."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(size, 4, batch_first=True)

    def forward(self, nodes: Tensor) -> Tensor:
        return nodes + self.attention(nodes, nodes, nodes, need_weights=False)[0]


class GraphAttention(nn.Module):
    """One GAT layer (Velickovic et al., 2018) on the graph of the two modalities, with a skip connection."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.project = nn.Linear(size, size, bias=False)
        self.score = nn.Linear(size, 2, bias=False)

    def forward(self, nodes: Tensor) -> Tensor:
        projected = self.project(nodes)
        source_scores, neighbor_scores = self.score(projected).unbind(-1)
        weights = functional.leaky_relu(source_scores[:, :, None] + neighbor_scores[:, None, :], 0.2).softmax(-1)
        return nodes + functional.elu(weights @ projected)


FUSION_CLASSES = {"concat": nn.Identity, "attention": CrossAttention, "gat": GraphAttention}


def _get_layers(encoder: ImageEncoder) -> nn.ModuleList:
    if not encoder.has_cls_token:
        raise InputError(
            f"Visual prompts need an image_encoder with a [CLS] token (ViT, DINOv2, CLIP), and "
            f"{encoder.pretrained.name} has none. Use another encoder, or --set visual_prompt=false."
        )
    return next(module for module in encoder.modules() if isinstance(module, nn.ModuleList))


def _insert_prompt(prompt: Tensor, replaced_count: int, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Insert the prompt after [CLS], where it replaces `replaced_count` tokens (7)."""
    states, *other_inputs = inputs
    return torch.cat([states[:, :1], prompt.to(states.dtype), states[:, 1 + replaced_count :]], 1), *other_inputs


class TMPT(StanceModel):
    settings: TMPTSettings
    stored_prefixes: ClassVar[Mapping[str, str]] = BRANCH_PREFIXES | {
        "prompts": "prompts",
        "text_dense": "text_dense",
        "image_dense": "image_dense",
        "fusion": "fuse",
        "classifier": "classifier",
    }

    def __init__(self, settings: TMPTSettings, info: DatasetInfo, resources: SharedResources) -> None:
        super().__init__(settings, info, resources)
        self.image_branch = ImageBranch(settings, info, resources, is_prompted=settings.visual_prompt)
        self.text_encoder = TextEncoder(settings, resources, is_prompted=settings.text_prompt and settings.soft_prompt)
        self.target_indices = {target: index for index, target in enumerate(info.targets)}
        self.prompts = nn.ModuleDict()
        if settings.visual_prompt and (encoder := self.image_branch.encoder):
            layer_count, size = len(_get_layers(encoder)), encoder.model.config.hidden_size
            depth = layer_count if settings.visual_depth == "deep" else 1
            self.prompts["visual"] = TargetPrompts(len(info.targets), depth, settings.visual_tokens, size)
        if self.text_encoder.is_prompted:
            length = max(len(self.text_encoder.builder.tokenize(self._format_prompt(name))) for name in info.targets)
            size = self.text_encoder.model.get_input_embeddings().embedding_dim
            self.prompts["text"] = TargetPrompts(len(info.targets), length, size)
        self.text_dense = nn.Linear(self.text_encoder.output_size, settings.hidden)
        self.image_dense = nn.Linear(self.image_branch.output_size, settings.hidden)
        self.fusion = FUSION_CLASSES[settings.fusion](settings.hidden)
        self.dropout = nn.Dropout(settings.dropout)
        self.classifier = nn.Linear(2 * settings.hidden, len(info.labels))

    @torch.no_grad()
    def initialize(self) -> None:
        """Initialize each visual prompt at random or, given an image of its target, to the means of its patches."""
        if "visual" not in self.prompts or not (encoder := self.image_branch.encoder):
            return
        weight = self.prompts["visual"].get_parameter("weight")
        bound = (3 / weight.shape[-1]) ** 0.5
        weight.copy_(torch.empty(weight.shape).uniform_(-bound, bound))
        for target, path in self.settings.target_pictures.items():
            if target in self.target_indices:
                try:
                    patches = self._embed_patches(encoder, ImageFile(path, compute_image_digests([path])[path]))
                except ImageError as error:
                    raise InputError(f"target_pictures of {target!r}, {path}: {error}.") from None
                tokens = functional.adaptive_avg_pool1d(patches.T.cpu(), weight.shape[2])  # MPS lacks most sizes.
                weight[self.target_indices[target], 0] = tokens.T.to(weight.device)

    @staticmethod
    def _embed_patches(encoder: ImageEncoder, image: ImageFile) -> Tensor:
        layer_inputs: list[Tensor] = []
        with _get_layers(encoder)[0].register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0])):
            encoder(encoder.create_input_column([image]).collate([0]))
        return layer_inputs[0][0, 1:].float()

    def _format_prompt(self, target: str) -> str:
        return format_target_prompt(target, self.settings.wording) if self.settings.text_prompt else ""

    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        texts = [TextInput(self._format_prompt(post.target), post.text, post.extras) for post in posts]  # (1), (2)
        return {
            "text": self.text_encoder.create_column(texts),
            "image": self.image_branch.create_column([post.image for post in posts]),
            "target": ArrayColumn([self.target_indices.get(post.target, len(self.target_indices)) for post in posts]),
        }

    def get_learning_rates(self) -> list[tuple[nn.Module, float]]:
        return [(self.prompts, self.settings.lr_prompt), *super().get_learning_rates()]

    def encode_text(self, batch: Batch) -> Tensor:
        """Return the [CLS] state (3). A soft prompt is a learned offset to the embeddings of the prompt's tokens."""
        tokens, builder = batch["text"], self.text_encoder.builder
        if "text" not in self.prompts:
            return self.text_encoder(tokens)
        offsets = self.prompts["text"](batch["target"][tokens.positions])
        is_prompt = tokens.get_mask(tokens.first_segment_lengths - len(builder.separator))

        def add_offsets(module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
            length = embeddings.shape[1]
            aligned = functional.pad(offsets, (0, 0, len(builder.prefix), length))[:, :length]
            return embeddings + aligned * is_prompt[..., None]

        with self.text_encoder.model.get_input_embeddings().register_forward_hook(add_offsets):
            return self.text_encoder(tokens)

    def encode_image(self, batch: Batch) -> Tensor:
        """Return the [CLS] state, with the target's prompt inserted before the patches (6 to 8)."""
        with ExitStack() as hooks:
            if "visual" in self.prompts and (encoder := self.image_branch.encoder):
                prompts = self.prompts["visual"](batch["target"][batch["image"].positions])
                prompts = functional.dropout(prompts, self.settings.prompt_dropout, self.training)
                for depth, (layer, prompt) in enumerate(zip(_get_layers(encoder), prompts.unbind(1), strict=False)):
                    insert = partial(_insert_prompt, prompt, prompt.shape[1] if depth else 0)
                    hooks.enter_context(layer.register_forward_pre_hook(insert))
            return self.image_branch(batch["image"])

    def forward(self, batch: Batch) -> ModelOutput:
        text = functional.leaky_relu(self.text_dense(self.encode_text(batch)))  # (9)
        image = functional.leaky_relu(self.image_dense(self.encode_image(batch)))  # (10)
        features = self.fusion(torch.stack([text, image], 1)).flatten(1)  # (11)
        return ModelOutput(self.classifier(self.dropout(features)), features)  # (12)

    @torch.no_grad()
    def explain(self, posts: Posts) -> list[dict[str, Any]]:
        """Return where the prompts attend in each encoder's last layer (section 6.5), or else where [CLS] does."""
        with self.resources.disable_caching():
            return [self._explain_post(post) for post in self.read_posts(posts)]

    def _explain_post(self, post: Post) -> dict[str, Any]:
        dataset = self.create_dataset([post])
        batch = dataset.collate([0])
        weights = record_last_attention(self.text_encoder, partial(self.encode_text, batch))
        words = get_word_weights(weights, dataset.sequences[0][0], self.text_encoder.builder, self.settings.text_prompt)
        explanation: dict[str, Any] = {"words": words, "patches": []}
        if (encoder := self.image_branch.encoder) and encoder.has_cls_token and post.image:
            weights = record_last_attention(encoder, partial(self.encode_image, batch))
            prompt_length = self.settings.visual_tokens if "visual" in self.prompts else 0
            explanation["patches"] = get_patch_weights(weights, prompt_length)
            explanation["picture"] = encode_jpeg_url(Image.fromarray(encoder.loader.decode(post.image)))
        return explanation
