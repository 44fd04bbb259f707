"""What text and image encoders share: their precision, and the cache of a frozen encoder's output."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from stancelab.backend.device import autocast, get_device, get_device_kind, get_half_dtype
from stancelab.backend.memory import load_onto_device
from stancelab.cache import CacheWriteError
from stancelab.fusion.inputs.columns import FeatureBatch, FeatureColumn, InputColumn, PixelBatch, TokenBatch
from stancelab.fusion.inputs.store import TensorStore
from stancelab.fusion.pretrained import Pretrained
from stancelab.fusion.resources import SharedResources
from stancelab.utils.errors import InputError
from stancelab.utils.files import compute_digest
from stancelab.utils.progress import track_progress

CACHE_READ_SIZE = 1024
CACHE_WRITE_SIZES = {"cpu": 1, "gpu": 4096}
"""The least number of features that are written together. On a GPU, each write waits for the device."""


class Encoder[Item: Hashable](nn.Module):
    """Maps items to vectors of `output_size`.

    Args:
        is_trainable: Whether training changes the pretrained weights.
        is_prompted: Whether the model inserts trained prompts, so that even a frozen encoder's output varies.
    """

    model: Any
    output_size: int

    def __init__(
        self,
        pretrained: Pretrained,
        resources: SharedResources,
        *,
        is_trainable: bool,
        is_prompted: bool,
        mixed_precision: bool,
    ) -> None:
        super().__init__()
        self.pretrained, self.resources = pretrained, resources
        self.is_trainable, self.is_prompted = is_trainable, is_prompted
        self.mixed_precision = mixed_precision and get_half_dtype() is not None

    @abstractmethod
    def encode(self, batch: Any) -> Tensor:
        """Return a vector for each item of a batch from `create_input_column`."""

    @abstractmethod
    def create_input_column(self, items: Sequence[Any]) -> InputColumn:
        """Return the pretrained model's inputs for each row."""

    @abstractmethod
    def compute_features(self, items: Sequence[Item]) -> Iterator[tuple[Sequence[Item], Tensor]]:
        """Yield batches of `items`, in any order, each with its vectors."""

    @abstractmethod
    def get_key_component(self, item: Item) -> Any:
        """Return the cache key component for `item`."""

    def load_model(self, load: Callable[[], Any], variant: Hashable = None) -> None:
        """Set `model` to the result of `load`. Frozen encoders with the same weights and `variant` share one."""

        def load_weights() -> Any:
            return load_onto_device(self.pretrained.name, load).requires_grad_(self.is_trainable)

        key = type(self).__name__, self.pretrained.digest, variant
        self.model = load_weights() if self.is_trainable else self.resources.get_frozen_model(key, load_weights)

    def check_modality(self, model: Any, main_input_name: str, modality: str) -> None:
        if model.main_input_name != main_input_name or model.config.is_encoder_decoder:
            raise InputError(f"{self.pretrained.name} is not {modality} encoder.")

    @property
    def is_cached(self) -> bool:
        return self.resources.is_caching and not self.is_trainable and not self.is_prompted

    @property
    def precision_key(self) -> str:
        """The device and precision, for cache keys. A bare device means mixed precision on CUDA, and else float32."""
        device_type = get_device().type
        if self.mixed_precision == (device_type == "cuda"):
            return device_type
        return f"{device_type} {'mixed' if self.mixed_precision else 'float32'}"

    def get_cache_key(self, item: Item) -> str:
        return compute_digest([self.pretrained.digest, self.precision_key, self.get_key_component(item)])

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.is_trainable)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):  # Batches are too small to estimate its statistics.
                module.eval()
        return self

    def autocast(self, enabled: bool = True) -> torch.autocast:
        """Return the context that sets the precision of `encode`."""
        return autocast(enabled and self.mixed_precision)

    def forward(self, batch: FeatureBatch | TokenBatch | PixelBatch) -> Tensor:
        """Return a vector for each row of a batch from `create_column`."""
        if isinstance(batch, FeatureBatch):
            return batch.features
        with self.autocast(torch.is_autocast_enabled(get_device().type)):
            return self.encode(batch).float().index_select(0, batch.item_indices)

    def create_item_column(self, items: Sequence[Item | None]) -> InputColumn:
        """Return each row's features if they are cacheable, and otherwise its input."""
        if not self.is_cached:
            return self.create_input_column(items)
        keys = {item: self.get_cache_key(item) for item in dict.fromkeys(items) if item}
        store = TensorStore[str](self.resources.cache.directory)
        self._read_features(list(dict.fromkeys(keys.values())), store)
        missing = list({key: item for item, key in keys.items() if key not in store}.values())
        pending: list[tuple[list[str], Tensor]] = []
        title = f"Encoding with {Path(self.pretrained.name).name}"
        with track_progress(title, len(missing)) as advance, torch.no_grad():
            for batch, features in self.compute_features(missing):
                pending.append(([keys[item] for item in batch], features.to(torch.float32, copy=True)))
                store.update(*pending[-1])
                if sum(len(batch_keys) for batch_keys, _ in pending) >= CACHE_WRITE_SIZES[get_device_kind()]:
                    self._write_features(pending)
                    pending = []
                advance(len(batch))
        self._write_features(pending)
        return FeatureColumn([keys[item] if item else None for item in items], store, self.output_size)

    def find_uncached(self, items: Iterable[Item]) -> list[Item]:
        store = self.resources.cache.features
        return [item for item in items if store.get(self.get_cache_key(item)) is None]

    def _read_features(self, keys: list[str], store: TensorStore[str]) -> None:
        for start in range(0, len(keys), CACHE_READ_SIZE):
            batch_keys = keys[start : start + CACHE_READ_SIZE]
            contents = zip(batch_keys, self.resources.cache.features.get_many(batch_keys), strict=True)
            if hits := {key: content for key, content in contents if content}:
                features = torch.frombuffer(bytearray().join(hits.values()), dtype=torch.float32)
                store.update(hits, features.view(len(hits), -1))

    def _write_features(self, batches: list[tuple[list[str], Tensor]]) -> None:
        if batches:
            keys = (key for batch_keys, _ in batches for key in batch_keys)
            vectors = torch.cat([features for _, features in batches]).cpu().numpy()
            contents = dict(zip(keys, (row.tobytes() for row in vectors), strict=True))
            with suppress(CacheWriteError):  # A read-only or full cache only makes the next command slower.
                self.resources.cache.features.put_many(contents)
