"""What the training loop and inference require of a network."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from stancelab.backend.device import get_half_dtype, log_device
from stancelab.data.images import ImageFile
from stancelab.fusion.encoders import Encoder, ImageEncoder, TextEncoder
from stancelab.fusion.inputs.columns import InputColumn
from stancelab.fusion.inputs.dataset import Batch, Dataset
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import Settings
from stancelab.utils.errors import InputError


class Post(NamedTuple):
    text: str
    target: str
    image: ImageFile | None
    extras: dict[str, str]
    """The cells of the other columns that the model reads."""


@dataclass
class ModelOutput:
    logits: Tensor
    features: Tensor
    """The classifier's input, shaped [rows, any size]."""
    losses: dict[str, Tensor] = field(default_factory=dict)
    """Means over the batch, which are added to the cross-entropy."""
    details: dict[str, Tensor] = field(default_factory=dict)
    """One number for each row, which is saved with its prediction."""


class StanceModule(nn.Module):
    """A network that turns posts into input columns, and a batch of those into logits."""

    stored_prefixes: ClassVar[Mapping[str, str]] = {}
    """For each attribute path that holds trained tensors, their stored prefix. The default is the path itself."""

    def __init__(self, settings: Settings, info: DatasetInfo, resources: SharedResources) -> None:
        super().__init__()
        self.settings, self.info, self.resources = settings, info, resources
        if not resources.has_logged_device:
            log_device("the classifier", get_half_dtype() if settings.mixed_precision else None)
            resources.has_logged_device = True

    @abstractmethod
    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        """Return the model's inputs by name. `forward` gets a batch of each under the same name."""

    @abstractmethod
    def forward(self, batch: Batch) -> ModelOutput: ...

    def create_dataset(self, posts: Sequence[Post]) -> Dataset:
        return Dataset(self.create_inputs(posts), len(posts))

    @property
    def encoders(self) -> list[Encoder]:
        return [module for module in self.modules() if isinstance(module, Encoder)]

    def get_learning_rates(self) -> list[tuple[nn.Module, float]]:
        """Return modules with their peak learning rates. A parameter gets that of the first module that contains it."""
        return [
            *((encoder, self.settings.lr_text) for encoder in self.encoders if isinstance(encoder, TextEncoder)),
            *((encoder, self.settings.lr_image) for encoder in self.encoders if isinstance(encoder, ImageEncoder)),
            (self, self.settings.lr_head),
        ]

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def _get_stored_name(self, name: str) -> str:
        paths = (path for path in self.stored_prefixes if f"{name}.".startswith(f"{path}."))
        path = max(paths, key=len, default="")
        return self.stored_prefixes.get(path, "") + name.removeprefix(path)

    def get_trainable_state_dict(self) -> dict[str, Tensor]:
        """Return the tensors that are stored, under their stored names. Frozen weights are not among them."""
        return {
            self._get_stored_name(name): parameter.detach()
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return `get_trainable_state_dict()` on the CPU."""
        return {name: tensor.cpu() for name, tensor in self.get_trainable_state_dict().items()}

    @torch.no_grad()
    def load_stored_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        own_tensors = self.get_trainable_state_dict()
        own_shapes, shapes = ({(name, value.shape) for name, value in part.items()} for part in (own_tensors, tensors))
        if mismatches := own_shapes ^ shapes:
            raise InputError(
                f"The saved weights do not fit the model: {min(mismatches)[0]} is missing or has another shape. "
                "Check that no encoder was replaced."
            )
        for name, tensor in tensors.items():
            own_tensors[name].copy_(tensor)
