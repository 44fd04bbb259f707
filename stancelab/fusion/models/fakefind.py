"""Fakefind, a rumour detector that JTMo compares with. The target and the post take the roles of its post and reply."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from stancelab.fusion.encoders import ImageBranch, TextEncoder
from stancelab.fusion.encoders.text import get_model_inputs
from stancelab.fusion.inputs.columns import InputColumn, TokenBatch
from stancelab.fusion.inputs.dataset import Batch
from stancelab.fusion.inputs.tokenization import TextInput
from stancelab.fusion.model import StanceModel, format_target_prompt
from stancelab.fusion.models.baselines import BRANCH_PREFIXES
from stancelab.fusion.module import ModelOutput, Post
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import FakefindSettings

FILTER_WIDTHS = (2, 3, 4)
MLP_SIZE = 450


class TokenStateEncoder(TextEncoder):
    """Encodes a text as the states of all its tokens, shaped [rows, tokens, size]."""

    def encode(self, batch: TokenBatch) -> Tensor:
        states: Tensor = self.model(**get_model_inputs(batch, self.model.config)).last_hidden_state
        return states


def _get_mask(sequences: Tensor, lengths: Tensor) -> Tensor:
    """Return True for the first `lengths` tokens of `sequences`, shaped [rows, tokens, 1]."""
    return (torch.arange(sequences.shape[1], device=lengths.device) < lengths[:, None])[..., None]


def _select_tokens(sequences: Tensor, starts: Tensor, step: int = 1) -> Tensor:
    """Return each row's tokens from `starts` on, backwards if `step` is -1. The rest of the row is arbitrary."""
    token_count = sequences.shape[1]
    indices = starts[:, None] + step * torch.arange(token_count, device=starts.device)
    return sequences.take_along_dim(indices.clamp(0, token_count - 1)[..., None], 1)


class SequenceBranch(nn.Module):
    """Convolution, attention over tokens, and a bidirectional GRU.

    It runs two GRUs on padded rows, because packing the rows for one would make the host wait for the device.
    """

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(input_size, size, 3, padding=1)
        self.attention = nn.Linear(size, 1)
        self.forward_gru = nn.GRU(size, size // 2, batch_first=True)
        self.backward_gru = nn.GRU(size, size // 2, batch_first=True)

    def forward(self, embeddings: Tensor, lengths: Tensor) -> Tensor:
        mask, last_indices = _get_mask(embeddings, lengths), (lengths - 1).clamp(min=0)
        states = functional.relu(self.convolution((embeddings * mask).mT)).mT
        weights = self.attention(states).float().masked_fill(~mask, -1e9).softmax(1)
        states = states * weights * lengths[:, None, None]  # Uniform attention leaves the states unchanged.
        outputs = self.forward_gru(states)[0], self.backward_gru(_select_tokens(states, last_indices, -1))[0]
        return torch.cat(outputs, -1).take_along_dim(last_indices[:, None, None], 1)[:, 0]


class StanceBranch(nn.Module):
    """A max-pooled CNN for each label. Their filters of one width form one convolution."""

    def __init__(self, input_size: int, filter_count: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv1d(input_size, filter_count, width) for width in FILTER_WIDTHS)
        self.output_size = filter_count * len(FILTER_WIDTHS)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        mask = _get_mask(states, lengths)
        maps = (
            functional.relu(convolution(functional.pad((states * mask).mT, (0, width - 1)))).mT
            for convolution, width in zip(self.convolutions, FILTER_WIDTHS, strict=True)
        )
        return torch.cat([(values * mask).amax(1) for values in maps], -1)


class Fakefind(StanceModel):
    settings: FakefindSettings
    stored_prefixes: ClassVar[Mapping[str, str]] = BRANCH_PREFIXES | {
        "target_branch": "target_branch",
        "post_branch": "post_branch",
        "stance_branch": "stance_branch",
        "projections": "projections",
        "attention": "attention",
        "mlp": "mlp",
        "classifier": "classifier",
    }

    def __init__(self, settings: FakefindSettings, info: DatasetInfo, resources: SharedResources) -> None:
        super().__init__(settings, info, resources)
        self.image_branch = ImageBranch(settings, info, resources)
        self.text_encoder = TokenStateEncoder(settings, resources, is_prompted=True)  # Its output is never cached.
        size, embedding_size = settings.hidden, self.text_encoder.model.get_input_embeddings().embedding_dim
        self.target_branch = SequenceBranch(embedding_size, size)
        self.post_branch = SequenceBranch(embedding_size, size)
        self.stance_branch = StanceBranch(self.text_encoder.output_size, settings.filters * len(info.labels))
        part_sizes = size, size, self.stance_branch.output_size, self.image_branch.output_size
        self.projections = nn.ModuleList(nn.Linear(part_size, size) for part_size in part_sizes)
        self.attention = nn.Sequential(nn.Tanh(), nn.Linear(size, 1))
        self.mlp = nn.Sequential(nn.Linear(size * len(part_sizes), MLP_SIZE), nn.ReLU(), nn.Dropout(settings.dropout))
        self.classifier = nn.Linear(MLP_SIZE, len(info.labels))

    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        texts = [TextInput(format_target_prompt(post.target), post.text, post.extras) for post in posts]
        images = [post.image for post in posts]
        return {"text": self.text_encoder.create_column(texts), "image": self.image_branch.create_column(images)}

    def forward(self, batch: Batch) -> ModelOutput:
        tokens: TokenBatch = batch["text"]
        lengths = tokens.lengths.index_select(0, tokens.item_indices)
        target_lengths = tokens.first_segment_lengths.index_select(0, tokens.item_indices)
        embeddings = self.text_encoder.model.get_input_embeddings()(
            tokens.input_ids.index_select(0, tokens.item_indices)
        )
        vectors = (
            self.target_branch(embeddings, target_lengths.minimum(lengths)),
            self.post_branch(_select_tokens(embeddings, target_lengths), (lengths - target_lengths).clamp(min=0)),
            self.stance_branch(self.text_encoder(tokens), lengths),
            self.image_branch(batch["image"]),
        )
        parts = torch.stack([project(vector) for project, vector in zip(self.projections, vectors, strict=True)], 1)
        features = self.mlp((self.attention(parts).softmax(1) * parts).flatten(1))
        return ModelOutput(self.classifier(features), features)
