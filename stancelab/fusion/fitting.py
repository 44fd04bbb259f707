"""Build a registered model, and train it or load its weights."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor

from stancelab.backend.device import get_device, get_half_dtype
from stancelab.data import Posts
from stancelab.fusion.checkpoint import delete_damaged_checkpoint
from stancelab.fusion.inference import report_broken_images
from stancelab.fusion.integrity import compute_encoder_checksums
from stancelab.fusion.model import StanceModel, get_image_files
from stancelab.fusion.records import DatasetInfo, EpochResult, TrainingCallback
from stancelab.fusion.registry import MODELS
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.scoring import Scores, score_dataset
from stancelab.fusion.settings import Settings
from stancelab.fusion.spec import ModelSpec
from stancelab.fusion.trainer import TrainingOptions
from stancelab.fusion.weights import load_tensors

TIMED_POST_COUNT = 4


@dataclass
class FitResult:
    model: StanceModel
    history: list[EpochResult]
    best_epoch: int
    dev_macro_f1: float
    test_scores: Scores | None = None
    initial_features: np.ndarray | None = None
    """The features of the first `feature_count` test rows before training."""
    seconds_per_post: float | None = None


def _get_model_class(model_name: str) -> type[StanceModel]:
    model_class = MODELS[model_name].model_class
    return resolve_name(model_class) if isinstance(model_class, str) else model_class


def describe_hardware(settings: Settings) -> tuple[str, str]:
    """Return the type of the device, and the dtype in which a model with `settings` multiplies on it."""
    dtype = (get_half_dtype() if settings.mixed_precision else None) or torch.float32
    return get_device().type, str(dtype).removeprefix("torch.")


def build_model(
    model_name: str, settings: Settings, info: DatasetInfo, resources: SharedResources, seed: int = 0
) -> StanceModel:
    """Return an untrained model on the device, in evaluation mode."""
    torch.manual_seed(seed)
    try:
        model = _get_model_class(model_name)(settings, info, resources).to(get_device())
    finally:
        resources.expected_images = ()
    resources.retained_models = [encoder.model for encoder in model.encoders if not encoder.is_trainable]
    return model.eval()


def load_model(
    model_name: str,
    settings: Settings,
    info: DatasetInfo,
    weights: Path | dict[str, Tensor],
    resources: SharedResources,
) -> StanceModel:
    """Return a trained model from its stored tensors, or from their file."""
    model = build_model(model_name, settings, info, resources)
    model.load_stored_tensors(load_tensors(weights) if isinstance(weights, Path) else weights)
    model.finalize()
    return model


def fit_model(
    model_name: str,
    settings: Settings,
    columns: Sequence[str],
    train: Posts,
    dev: Posts,
    resources: SharedResources,
    *,
    seed: int,
    test: Posts | None = None,
    feature_count: int = 0,
    checkpoint_path: Path | None = None,
    title: str = "Training",
    callback: TrainingCallback | None = None,
) -> FitResult:
    """Train one model with one seed and, if `test` is given, score it. `columns` are its extra text inputs."""
    parts = [posts for posts in (test, train, dev) if posts is not None]
    info = _get_model_class(model_name).describe_dataset(settings, train, columns)
    resources.expected_images = [image for posts in parts for image in get_image_files(posts) if image]
    model = build_model(model_name, settings, info, resources, seed)
    encoder_names = ModelSpec(model_name, (), settings).get_encoder_names(info.has_images)
    checksums = {role: compute_encoder_checksums(name) for role, name in encoder_names.items()}
    model.info = model.info.model_copy(update={"encoder_checksums": checksums})
    model.initialize()
    if checkpoint_path:
        delete_damaged_checkpoint(checkpoint_path)
    with report_broken_images(*parts):
        initial_features = None
        if test is not None:
            model.check_test_posts(test)
            if feature_count:
                dataset = model.create_dataset(model.read_posts(test)[:feature_count])
                initial_features = score_dataset(model, dataset, feature_count).features
        summary = model.fit(train, dev, TrainingOptions(seed, checkpoint_path, title, callback))
        result = FitResult(model, *summary, initial_features=initial_features)
        if test is not None:
            result.test_scores = score_dataset(model, model.create_dataset(model.read_posts(test)), feature_count)
            result.seconds_per_post = _measure_seconds_per_post(model, test)
    return result


def _measure_seconds_per_post(model: StanceModel, posts: Posts) -> float:
    """Time a few posts as if they were new, so that a frozen encoder counts even though its output is cached."""
    sample = model.read_posts(posts)[:TIMED_POST_COUNT]
    start_time = time.perf_counter()
    with model.resources.disable_caching():
        score_dataset(model, model.create_dataset(sample))
    return (time.perf_counter() - start_time) / len(sample)
