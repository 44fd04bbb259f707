"""The model `auto`, and the stacking of its parts."""

import logging
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from torch import nn

from stancelab.backend.device import get_total_memory
from stancelab.data import Posts
from stancelab.data.identity import get_group_ids
from stancelab.data.images import ImageError, ImageFile
from stancelab.evaluation.stacking import LogitStacker
from stancelab.fusion.derived_inputs import derive_verdicts, list_verdict_sources
from stancelab.fusion.encoders import ImageEncoder
from stancelab.fusion.inputs.columns import InputColumn
from stancelab.fusion.inputs.dataset import Batch
from stancelab.fusion.model import StanceModel, get_label_indices
from stancelab.fusion.models.auto.pooling import MeanPoolingEncoder
from stancelab.fusion.models.auto.selection import ViewSelector
from stancelab.fusion.models.auto.tuned import TunedClassifier
from stancelab.fusion.models.auto.views import ColumnView, ImageView, SentenceView, TextView, View
from stancelab.fusion.module import ModelOutput, Post
from stancelab.fusion.records import DatasetInfo, EpochResult
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.scoring import compute_macro_f1, score_dataset
from stancelab.fusion.settings import AutoSettings
from stancelab.fusion.trainer import TrainingOptions, TrainingSummary, select_best_epoch

logger = logging.getLogger(__name__)

NLI_DEPTHS, SENTENCE_DEPTHS = (2 / 3, 5 / 6), (2 / 3, 1)
"""The pooled layers. An NLI model's top layers contain little besides its own prediction."""
VERDICT_PREFIX = "verdict in the "
"""Starts the name of an input that is the verdict of a rationale, without its reasoning."""
MIN_ROWS_PER_TARGET_PROBE = 50
LARGE_ENCODER_MIN_BYTES = 15e9
PRIOR_WEIGHTS = {"core": 0.5, "optional": 1.0, "tuned": 0.4}
"""The stacking weights, if dev is too small to change them."""


class Auto(StanceModel):
    settings: AutoSettings
    stored_prefixes: ClassVar[Mapping[str, str]] = {
        "tuned.encoder": "tuned.text",
        "tuned.classifier": "tuned.classifier",
        "core_views": "core",
        "optional_views": "optional",
        "tuned_weight": "trust",
        "bias": "bias",
    }

    def __init__(self, settings: AutoSettings, info: DatasetInfo, resources: SharedResources) -> None:
        super().__init__(settings, info, resources)
        has_image_view = info.has_images and settings.images
        image_views = [ImageView(ImageEncoder(settings, info, resources), info)] if has_image_view else []
        self.nli_encoder = MeanPoolingEncoder(settings, resources, NLI_DEPTHS)
        self.tuned = TunedClassifier(settings, info, self.nli_encoder) if settings.tune_text else None
        self.core_views = nn.ModuleList([TextView("text", self.nli_encoder, info)])
        if settings.sentences:
            sentence_settings = settings.model_copy(update={"text_encoder": settings.sentence_encoder})
            sentence_encoder = MeanPoolingEncoder(sentence_settings, resources, SENTENCE_DEPTHS)
            self.core_views.append(SentenceView("sentence", sentence_encoder, info))
        column_views = [ColumnView(column, self.nli_encoder, info) for column in info.columns]
        self.optional_views = nn.ModuleList([*column_views, *image_views])
        self.tuned_weight = nn.Parameter(torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(len(info.labels)))

    @classmethod
    def describe_dataset(cls, settings: AutoSettings, train: Posts, columns: Sequence[str]) -> DatasetInfo:
        rationales = list_verdict_sources(train, columns)
        info = super().describe_dataset(settings, train, [*(VERDICT_PREFIX + name for name in rationales), *columns])
        counts = train.rows["target"].value_counts()
        if not settings.per_target or len(counts) == 1:
            return info
        return info.model_copy(update={"probed_targets": sorted(counts.index[counts >= MIN_ROWS_PER_TARGET_PROBE])})

    @property
    def views(self) -> list[View]:
        return [view for view in (*self.core_views, *self.optional_views) if isinstance(view, View)]

    @property
    def required_columns(self) -> list[str]:
        return list(dict.fromkeys(name.removeprefix(VERDICT_PREFIX) for name in reversed(self.info.columns)))[::-1]

    def read_column(self, posts: Posts, name: str) -> list[str]:
        if name.startswith(VERDICT_PREFIX):
            return derive_verdicts(posts, name.removeprefix(VERDICT_PREFIX))
        return super().read_column(posts, name)

    def prefetch_images(self, images: Sequence[ImageFile]) -> None:
        if any(isinstance(view, ImageView) and view.is_active for view in self.views):
            super().prefetch_images(images)

    def check_test_posts(self, posts: Posts) -> None:
        """Check the images without encoding them, since the image view may be excluded."""
        if any(isinstance(view, ImageView) for view in self.views) and len(posts.find_broken_images()):
            raise ImageError("a test image is broken")

    def finalize(self) -> None:
        if self.tuned:
            self.tuned.encoder.freeze()

    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        inputs = self.tuned.create_inputs(posts) if self.tuned else {}
        for index, view in enumerate(self.views):
            if view.is_active or (index == 0 and not self.tuned):
                inputs |= view.create_inputs(posts, f"view{index}")
        return inputs

    def forward(self, batch: Batch) -> ModelOutput:
        view_logits = (view(batch, f"view{index}") for index, view in enumerate(self.views) if f"view{index}" in batch)
        logits = sum(view_logits, self.bias)
        if not self.tuned:
            return ModelOutput(logits, self.nli_encoder(batch["view0"]))
        tuned_output = self.tuned(batch)
        return ModelOutput(logits + self.tuned_weight * tuned_output.logits, tuned_output.features)

    def fit(self, train: Posts, dev: Posts, options: TrainingOptions) -> TrainingSummary:
        """Tune the encoder, fit and select the probes, and weight those parts on `dev`."""
        if self.settings.text_encoder == "deberta-large" and (memory := get_total_memory()) < LARGE_ENCODER_MIN_BYTES:
            logger.warning(
                f"The device has {memory / 1e9:.0f} GB of memory, and text_encoder=deberta-large can need "
                f"{LARGE_ENCODER_MIN_BYTES / 1e9:.0f} GB. If training is slow or runs out of memory, "
                "pass --set text_encoder=deberta --set lr_text=1e-4."
            )
        train_posts, dev_posts = self.read_posts(train), self.read_posts(dev)
        labels, dev_labels = get_label_indices(train), get_label_indices(dev)
        groups = pd.factorize(pd.concat([get_group_ids(train.rows), get_group_ids(dev.rows)]))[0]
        for view in self.views:
            if isinstance(view, ImageView):  # A broken image is found before the encoder is tuned.
                view.create_inputs([*train_posts, *dev_posts], view.name)
        history: list[EpochResult] = []
        tuned_scores = {}
        if self.tuned:
            history = self.tuned.fit(train_posts, labels, groups, dev_posts, dev_labels, options)
            self.finalize()
            probabilities = score_dataset(self.tuned, self.tuned.create_dataset(dev_posts)).probabilities
            tuned_scores["tuned"] = np.log(probabilities + 1e-30)
        selector = ViewSelector(
            [*train_posts, *dev_posts], np.r_[labels, dev_labels], len(self.bias), groups, len(train)
        )
        probe_scores, probe_bias = self._fit_probes(selector, len(train), options.title)
        dev_group_count = len(set(groups[len(train) :]))
        probabilities = self._fit_stacking(probe_scores | tuned_scores, probe_bias, dev_labels, dev_group_count)
        dev_macro_f1 = compute_macro_f1(probabilities, dev_labels)
        logger.info(f"{options.title}, all parts together: dev macro F1 {dev_macro_f1:.3f}")
        return TrainingSummary(history, select_best_epoch(history).epoch if history else 0, dev_macro_f1)

    @torch.no_grad()
    def _fit_probes(
        self, selector: ViewSelector, train_count: int, title: str
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Set the views' weights, and drop the useless views. Return the summed dev scores by part, and their bias."""
        core_views, optional_views = self.views[: len(self.core_views)], self.views[len(self.core_views) :]
        candidates, stacker = selector.select(core_views, optional_views, title)
        optional_views = [view for view in optional_views if any(candidate.view is view for candidate in candidates)]
        self.optional_views = nn.ModuleList(optional_views)
        columns = [view.column for view in optional_views if view.column]
        self.info = self.info.model_copy(update={"columns": columns, "has_images": len(columns) < len(optional_views)})
        bias, zeros = np.array(stacker.bias), np.zeros_like(candidates[0].held_out_scores[train_count:])
        scores = {"core": zeros + bias, "optional": zeros}
        for (view, weight, view_bias, held_out_scores), factor in zip(candidates, stacker.weights, strict=True):
            view.weight.add_(view.weight.new_tensor(factor * weight))
            view.bias.add_(view.bias.new_tensor(factor * view_bias))
            scores["core" if view in core_views else "optional"] += factor * held_out_scores[train_count:]
        return scores, bias

    @torch.no_grad()
    def _fit_stacking(
        self, scores: dict[str, np.ndarray], probe_bias: np.ndarray, labels: np.ndarray, group_count: int
    ) -> np.ndarray:
        """Weight the parts by their dev `scores`, and return the resulting dev probabilities."""
        stacked = np.stack(list(scores.values()))
        priors = [PRIOR_WEIGHTS[part] if self.tuned else 1.0 for part in scores]
        stacker = LogitStacker.fit(stacked, labels, group_count, priors)
        weights, log_probabilities = dict(zip(scores, stacker.weights, strict=True)), stacker.predict_log_proba(stacked)
        # The predicted frequencies, not the labels': a small dev set gives a very rare label far more probability.
        log_priors = np.log(np.exp(log_probabilities).mean(0)) if self.settings.class_weights else 0.0
        for view in self.views:
            for parameter in view.weight, view.bias:
                parameter.mul_(weights["core" if view in self.core_views else "optional"])
        self.tuned_weight.fill_(weights.get("tuned", 0))
        self.bias.copy_(torch.tensor(weights["core"] * probe_bias + stacker.bias - log_priors).float())
        probabilities: np.ndarray = softmax(log_probabilities - log_priors, 1)
        return probabilities
