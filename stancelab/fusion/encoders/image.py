"""Image encoders: ViT, DINOv2, CLIP, SigLIP, and any other transformers model that pools an image."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from stancelab.backend.device import copy_to_device
from stancelab.backend.memory import run_in_parts
from stancelab.data.images import ImageFile
from stancelab.fusion.encoders.base import Encoder
from stancelab.fusion.inputs.columns import ArrayColumn, FeatureBatch, InputColumn, PixelBatch, PixelColumn
from stancelab.fusion.inputs.pixels import PixelLoader
from stancelab.fusion.pretrained import Pretrained
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import Settings

PLACEHOLDER_SIZE = 64


def get_pixel_loader(
    pretrained: Pretrained, info: DatasetInfo, resources: SharedResources, square_size: int | None = None
) -> PixelLoader:
    def create_loader() -> PixelLoader:
        processor = pretrained.load(transformers.AutoImageProcessor, backend="pil")
        return PixelLoader(processor, resources.cache.directory, info.max_image_size, square_size)

    return resources.get_preprocessor((PixelLoader, pretrained.digest, info.max_image_size, square_size), create_loader)


def create_pixel_column(loader: PixelLoader, images: Sequence[ImageFile | None]) -> PixelColumn:
    loader.load(images)
    return PixelColumn([image.digest if image else None for image in images], loader.store)


def _make_patches_outermost(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Lay out the input of SigLIP's pooling head as it multiplies it, which avoids a slow batched product."""
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1)


class ImageEncoder(Encoder[ImageFile]):
    """Encodes an image as its [CLS] state, as CLIP's projection of that, or as the model's pooled output."""

    def __init__(
        self, settings: Settings, info: DatasetInfo, resources: SharedResources, *, is_prompted: bool = False
    ) -> None:
        pretrained = Pretrained(settings.image_encoder, resources.cache)
        super().__init__(
            pretrained,
            resources,
            is_trainable=settings.tune_image,
            is_prompted=is_prompted,
            mixed_precision=settings.mixed_precision,
        )
        self._max_image_size = info.max_image_size
        try:
            self.loader = get_pixel_loader(pretrained, info, resources)
            self.prefetch(resources.expected_images)
        finally:  # If the checkpoint is of another modality, this error names that cause.
            self.load_model(self._load_pretrained_model)
        self.has_cls_token = _has_cls_token(self.model)
        config = self.model.config
        if pretrained.config.model_type == "clip":
            self.output_size = config.projection_dim
        else:
            self.output_size = (getattr(config, "hidden_sizes", None) or [config.hidden_size])[-1]

    def _load_pretrained_model(self) -> Any:
        config = self.pretrained.config
        if config.model_type == "clip":
            config.vision_config.projection_dim = config.projection_dim
            model = self.pretrained.load_model(transformers.CLIPVisionModelWithProjection, config=config.vision_config)
        elif config.model_type == "siglip":
            model = self.pretrained.load_model(transformers.SiglipVisionModel)
            model.head.register_forward_pre_hook(_make_patches_outermost)
        else:
            model = self.pretrained.load_model(transformers.AutoModel)
            self.check_modality(model, "pixel_values", "an image")
            if _has_cls_token(model) and hasattr(model, "pooler"):
                model.pooler = None
        return model

    def prefetch(self, images: Iterable[ImageFile]) -> None:
        """Start to decode those of `images` that `create_column` will need."""
        self.loader.prefetch(self.find_uncached(images) if self.is_cached else self.loader.find_missing(images))

    def create_column(self, images: Sequence[ImageFile | None]) -> InputColumn:
        """Return the column whose batches `forward` takes."""
        return self.create_item_column(images)

    def create_input_column(self, items: Sequence[ImageFile | None]) -> PixelColumn:
        return create_pixel_column(self.loader, items)

    def get_key_component(self, item: ImageFile) -> Any:
        # Features that were cached without a size are those of images downscaled to 1,024 pixels.
        return item.digest if self._max_image_size == 1024 else [item.digest, self._max_image_size]

    def compute_features(self, items: Sequence[ImageFile]) -> Iterator[tuple[Sequence[ImageFile], Tensor]]:
        for images, pixels in self.loader.iter_batches(items):
            with self.autocast():
                features = torch.cat(run_in_parts(lambda part: self.encode_pixels(copy_to_device(part)), pixels))
            yield images, features

    def encode(self, batch: PixelBatch) -> Tensor:
        return self.encode_pixels(batch.pixels)

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        output = self.model(pixel_values=self.loader.normalize(pixels))
        if "image_embeds" in output:
            return output.image_embeds
        return output.last_hidden_state[:, 0] if self.has_cls_token else output.pooler_output.flatten(1)

    def forward(self, batch: Any) -> Tensor:
        """Return a vector for each row, which is arbitrary where `batch.is_present` is False."""
        if isinstance(batch, PixelBatch) and not len(batch.pixels):
            return torch.zeros(len(batch.is_present), self.output_size, device=batch.pixels.device)
        return super().forward(batch)


def _has_cls_token(model: nn.Module) -> bool:
    return any(name.endswith(("cls_token", "class_embedding")) for name, _ in model.named_parameters())


class ImageBranch(nn.Module):
    """An image encoder, with a learned vector for posts without an image. If no training post has one, no encoder."""

    def __init__(
        self, settings: Settings, info: DatasetInfo, resources: SharedResources, *, is_prompted: bool = False
    ) -> None:
        super().__init__()
        self.encoder = ImageEncoder(settings, info, resources, is_prompted=is_prompted) if info.has_images else None
        self.output_size = self.encoder.output_size if self.encoder else PLACEHOLDER_SIZE
        self.placeholder = nn.Parameter(torch.randn(self.output_size) * 0.02)

    def create_column(self, images: Sequence[ImageFile | None]) -> InputColumn:
        return self.encoder.create_column(images) if self.encoder else ArrayColumn([False] * len(images))

    def forward(self, batch: FeatureBatch | PixelBatch | Tensor) -> Tensor:
        if isinstance(batch, Tensor) or self.encoder is None:
            return self.placeholder.expand(len(batch), -1)
        return torch.where(batch.is_present[:, None], self.encoder(batch), self.placeholder)
