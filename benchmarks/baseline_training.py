"""The training loop of a typical research script: fixed padding, no caching, float32, and evaluation every epoch.

It runs stancelab's own model classes, so the mathematics is the same and only the input pipeline differs.
"""

import os
import random
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

from stancelab.backend.device import get_device
from stancelab.cache import Cache
from stancelab.data import Posts
from stancelab.data.images import ImageFile, load_image
from stancelab.fusion.encoders import ImageEncoder
from stancelab.fusion.fitting import build_model
from stancelab.fusion.inputs.columns import InputColumn, PixelBatch, TokenBatch
from stancelab.fusion.model import StanceModel
from stancelab.fusion.module import ModelOutput, Post
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.spec import ModelSpec


class UncachedPixelColumn(InputColumn):
    """Decodes and resizes the images of each batch on the training thread. Every row must have an image."""

    def __init__(self, processor: Any, images: Sequence[ImageFile]) -> None:
        self.processor, self.images = processor, images

    def collate(self, rows: Sequence[int]) -> PixelBatch:
        images = [load_image(self.images[row].path) for row in rows]
        pixels = self.processor(images, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"]
        indices = torch.arange(len(rows), device=get_device())
        is_present = torch.ones_like(indices, dtype=torch.bool)
        return PixelBatch(pixels.permute(0, 2, 3, 1).to(get_device()), indices, indices, is_present)


def pad_token_batch(batch: TokenBatch, length: int) -> TokenBatch:
    """Return `batch` with one sequence of `length` tokens for each row, including duplicates."""
    input_ids = functional.pad(batch.input_ids[batch.item_indices], (0, length - batch.input_ids.shape[1]))
    lengths, first_segment_lengths = batch.lengths[batch.item_indices], batch.first_segment_lengths[batch.item_indices]
    indices = torch.arange(len(input_ids), device=input_ids.device)
    return TokenBatch(input_ids, lengths, first_segment_lengths, indices, indices)


def build_baseline_model(spec: ModelSpec, train: Posts, cache: Cache) -> StanceModel:
    """Build the model of `spec` in float32, with PyTorch's own layers and with no cache of features or pixels."""
    resources = SharedResources(cache)
    resources.is_caching = False
    targets = sorted(set(train.rows["target"]))
    info = DatasetInfo(labels=train.codebook.names, targets=targets, has_images=True, columns=list(spec.use))
    with patch.dict(os.environ, STANCELAB_OPTIMIZATIONS="0"):
        model = build_model(spec.model, spec.settings.model_copy(update={"mixed_precision": False}), info, resources)
    model.initialize()
    for encoder in model.encoders:
        if isinstance(encoder, ImageEncoder):
            encoder.create_input_column = partial(UncachedPixelColumn, encoder.loader.processor)
    return model


def run_padded_batch(model: StanceModel, posts: Sequence[Post]) -> ModelOutput:
    """Run the model on `posts`, with every text padded to the setting `max_tokens`."""
    batch = model.create_dataset(posts).collate(range(len(posts)))
    length = model.settings.max_tokens
    return model(
        {
            name: pad_token_batch(value, length) if isinstance(value, TokenBatch) else value
            for name, value in batch.items()
        }
    )


def estimate_baseline_seconds(spec: ModelSpec, train: Posts, evaluation_row_count: int, cache: Cache) -> float:
    """Estimate the loop's duration. Its batches all have one shape, so the fastest of a few steps is extrapolated."""
    model = build_baseline_model(spec, train, cache)
    posts = model.read_posts(train)
    batch_size, epoch_count = spec.settings.get_schedule(len(posts))
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=5e-5)

    def train_batch(batch: list[Post]) -> None:
        output = run_padded_batch(model.train(), batch)
        gold = torch.zeros(len(batch), dtype=torch.long, device=output.logits.device)
        loss = sum(output.losses.values(), functional.cross_entropy(output.logits, gold))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    @torch.no_grad()
    def score_batch(batch: list[Post]) -> None:
        run_padded_batch(model.eval(), batch).logits.cpu()

    def measure_seconds_per_post(run_step: Callable[[list[Post]], None]) -> float:
        return min(timeit.repeat(lambda: run_step(random.sample(posts, batch_size)), number=1, repeat=2)) / batch_size

    training_seconds = len(posts) * measure_seconds_per_post(train_batch)
    return epoch_count * (training_seconds + evaluation_row_count * measure_seconds_per_post(score_batch))
