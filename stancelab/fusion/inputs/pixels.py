"""Decode images in threads, ahead of the device, at the size that an encoder reads."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stancelab.backend.device import copy_to_device, get_device, get_device_kind
from stancelab.data.images import DEFAULT_MAX_SIZE, ImageFile, decode_image, downscale_image, load_image
from stancelab.fusion.inputs.store import TensorStore
from stancelab.utils.parallel import get_worker_count
from stancelab.utils.progress import track_progress

IMAGE_BATCH_SIZES = {"cpu": 16, "gpu": 256}
MAX_PREFETCH_COUNTS = {"cpu": 32, "gpu": 6144}
OVERSAMPLING = 1.5
"""A JPEG is decoded at a reduced scale, but at least this many times as large as the encoder's input."""


class PixelLoader:
    """Produces uint8 tensors shaped [images, height, width, 3], as an image processor would resize and crop them.

    Args:
        processor: The encoder's image processor.
        directory: Where kept images are stored if they do not fit on the device.
        max_image_size: If set, an image is first downscaled to this longest side.
        square_size: If set, an image is then stretched to a square of this side.
    """

    def __init__(
        self, processor: Any, directory: Path, max_image_size: int | None = None, square_size: int | None = None
    ) -> None:
        self.processor, self._directory = processor, directory
        self._max_image_size, self._square_size = max_image_size, square_size
        size = {name: side for name, side in dict(processor.size).items() if side}
        self._min_size = round(OVERSAMPLING * (square_size or max(size.values())))
        only_resizes = processor.do_resize and not processor.do_center_crop and size.keys() == {"height", "width"}
        self._fixed_size = (size["width"], size["height"]) if only_resizes and not square_size else None
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self._scale = processor.rescale_factor if processor.do_rescale else 1.0
        self._mean, self._deviation = (copy_to_device(torch.tensor(values).float()) for values in (mean, deviation))
        self._executor = ThreadPoolExecutor(get_worker_count())
        self._queue: dict[str, ImageFile] = {}
        self._futures: dict[str, Future[np.ndarray]] = {}
        self.clear()

    def clear(self) -> None:
        self.store = TensorStore[str](self._directory)
        """The images that `load` has kept, by digest."""

    def decode(self, image_file: ImageFile) -> np.ndarray:
        if self._max_image_size:
            image = load_image(image_file.path, self._max_image_size)
        else:
            image = decode_image(image_file.path, self._min_size)
        if self._fixed_size:
            return np.asarray(image.resize(self._fixed_size, Image.Resampling(self.processor.resample)))
        image = downscale_image(image, DEFAULT_MAX_SIZE)
        if self._square_size:
            image = image.resize((self._square_size, self._square_size))
        pixels = np.asarray(self.processor(image, do_rescale=False, do_normalize=False)["pixel_values"][0])
        return pixels.round().clip(0, 255).astype(np.uint8).transpose(1, 2, 0)

    def prefetch(self, images: Iterable[ImageFile]) -> None:
        """Start to decode images that `iter_batches` or `load` will be asked for, in this order."""
        self._queue |= {image.digest: image for image in images if image.digest not in self._futures}
        free_slot_count = max(0, MAX_PREFETCH_COUNTS[get_device_kind()] - len(self._futures))
        self._submit(list(islice(self._queue.values(), free_slot_count)))

    def cancel(self) -> None:
        """Discard the images that were prefetched."""
        for future in self._futures.values():
            future.cancel()
        self._queue, self._futures = {}, {}

    def _submit(self, images: Sequence[ImageFile]) -> None:
        for image in images:
            self._queue.pop(image.digest, None)
            if image.digest not in self._futures:
                self._futures[image.digest] = self._executor.submit(self.decode, image)

    def iter_batches(self, images: Sequence[ImageFile]) -> Iterator[tuple[Sequence[ImageFile], Tensor]]:
        """Yield batches of `images`, whose digests must be distinct, each with its pixels on the host."""
        batch_size, pins_memory = IMAGE_BATCH_SIZES[get_device_kind()], get_device().type == "cuda"
        self.prefetch(images)
        try:
            for start in range(0, len(images), batch_size):
                batch = images[start : start + batch_size]
                self._submit(batch)
                futures = [self._futures.pop(image.digest) for image in batch]
                self.prefetch(())
                arrays = [future.result() for future in futures]
                pixels = torch.empty(len(arrays), *arrays[0].shape, dtype=torch.uint8, pin_memory=pins_memory)
                np.stack(arrays, out=pixels.numpy())
                yield batch, pixels
        except BaseException:
            self.cancel()
            raise

    def find_missing(self, images: Iterable[ImageFile | None]) -> list[ImageFile]:
        """Return the distinct images that `store` lacks."""
        return list({image.digest: image for image in images if image and image.digest not in self.store}.values())

    def load(self, images: Iterable[ImageFile | None]) -> None:
        """Decode the images that `store` lacks, and keep them there."""
        missing = self.find_missing(images)
        with track_progress("Decoding images", len(missing)) as advance:
            for batch, pixels in self.iter_batches(missing):
                self.store.update((image.digest for image in batch), pixels)
                advance(len(batch))

    def normalize(self, pixels: Tensor) -> Tensor:
        """Return the encoder's float input, shaped [images, 3, height, width]."""
        return ((pixels * self._scale - self._mean) / self._deviation).permute(0, 3, 1, 2).contiguous()
