"""A view is one input of a post, a frozen encoder for it, and a linear probe on that encoder's features."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stancelab.fusion.encoders import Encoder, ImageEncoder
from stancelab.fusion.inputs.columns import ArrayColumn, InputColumn
from stancelab.fusion.inputs.dataset import Batch
from stancelab.fusion.inputs.tokenization import TextInput, TokenSequence
from stancelab.fusion.models.auto.pooling import MeanPoolingEncoder
from stancelab.fusion.module import Post
from stancelab.fusion.records import DatasetInfo


def create_nli_input(post: Post, text: str, extras: dict[str, str] | None = None) -> TextInput:
    """Return a premise, followed by the hypothesis that an NLI model compares it with."""
    return TextInput("", text, (extras or {}) | {"claim": f"The author is in favor of {post.target.rstrip('.')}."})


class View(nn.Module):
    """Has a probe for each of `probed_targets`, and a last one for any other target. A missing input scores zero."""

    column = ""
    """The extra column that the view reads, if any."""

    def __init__(self, name: str, encoder: Encoder, info: DatasetInfo, probed_targets: Sequence[str] = ()) -> None:
        super().__init__()
        self.name, self.encoder = name, encoder
        self.probe_indices = {target: index for index, target in enumerate(probed_targets)}
        shape = len(probed_targets) + 1, len(info.labels)
        self.weight = nn.Parameter(torch.zeros(*shape, encoder.output_size))
        self.bias = nn.Parameter(torch.zeros(shape))

    @abstractmethod
    def get_items(self, posts: Sequence[Post]) -> list[Any]:
        """Return each post's input to the encoder, or None."""

    @property
    def is_active(self) -> bool:
        return bool(self.weight.any() or self.bias.any())

    def get_probe_indices(self, posts: Sequence[Post]) -> list[int]:
        return [self.probe_indices.get(post.target, len(self.probe_indices)) for post in posts]

    def create_inputs(self, posts: Sequence[Post], key: str) -> dict[str, InputColumn]:
        items = self.get_items(posts)
        return {
            key: self.create_column(items),
            f"{key}.probe": ArrayColumn(self.get_probe_indices(posts)),
            f"{key}.is_present": ArrayColumn([item is not None for item in items]),
        }

    def create_column(self, items: list[Any]) -> InputColumn:
        return self.encoder.create_item_column(items)

    def forward(self, batch: Batch, key: str) -> Tensor:
        probe_indices = batch[f"{key}.probe"]
        scores = (self.weight[probe_indices] * self.encoder(batch[key])[:, None]).sum(-1) + self.bias[probe_indices]
        return torch.where(batch[f"{key}.is_present"][:, None], scores, 0)


class TextView(View):
    encoder: MeanPoolingEncoder

    def create_text_input(self, post: Post) -> TextInput | None:
        return create_nli_input(post, post.text)

    def get_items(self, posts: Sequence[Post]) -> list[TokenSequence | None]:
        inputs = [self.create_text_input(post) for post in posts]
        sequences = iter(self.encoder.builder.build_sequences([text_input for text_input in inputs if text_input]))
        return [next(sequences) if text_input else None for text_input in inputs]

    def create_column(self, items: list[Any]) -> InputColumn:
        if not self.encoder.is_cached:  # Tokens have no missing value, and `forward` masks these rows.
            items = [item or self.encoder.builder.build_sequences([TextInput()])[0] for item in items]
        return super().create_column(items)


class SentenceView(TextView):
    def create_text_input(self, post: Post) -> TextInput:
        return TextInput("", post.text)


class ColumnView(TextView):
    def __init__(self, column: str, encoder: MeanPoolingEncoder, info: DatasetInfo) -> None:
        super().__init__(column, encoder, info)
        self.column = column

    def create_text_input(self, post: Post) -> TextInput | None:
        if not (cell := post.extras[self.column]):
            return None
        return create_nli_input(post, post.text if self.column == "context" else "", {self.column: cell})


class ImageView(View):
    """An image is encoded without its target, so only a probe for each target lets its meaning depend on that."""

    def __init__(self, encoder: ImageEncoder, info: DatasetInfo) -> None:
        super().__init__("image", encoder, info, info.probed_targets)

    def get_items(self, posts: Sequence[Post]) -> list[Any]:
        return [post.image for post in posts]
