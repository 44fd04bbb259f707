"""The part of `auto` that gradient descent trains: the text encoder's upper layers and a classifier."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import ClassVar

import numpy as np
from safetensors.torch import load, save
from torch import nn

from stancelab.cache import CacheWriteError
from stancelab.fusion.inputs.columns import InputColumn
from stancelab.fusion.inputs.dataset import Batch
from stancelab.fusion.inputs.tokenization import TokenSequence
from stancelab.fusion.models.auto.pooling import MeanPoolingEncoder
from stancelab.fusion.models.auto.views import create_nli_input
from stancelab.fusion.module import ModelOutput, Post, StanceModule
from stancelab.fusion.records import DatasetInfo, EpochResult
from stancelab.fusion.settings import Settings
from stancelab.fusion.trainer import Trainer, TrainingOptions
from stancelab.utils.files import compute_digest


class TunedClassifier(StanceModule):
    stored_prefixes: ClassVar[Mapping[str, str]] = {"encoder": "text", "classifier": "classifier"}

    def __init__(self, settings: Settings, info: DatasetInfo, frozen_encoder: MeanPoolingEncoder) -> None:
        super().__init__(settings, info, frozen_encoder.resources)
        self.encoder = frozen_encoder.create_trainable_copy()
        self.classifier = nn.Linear(self.encoder.output_size, len(info.labels))
        for parameter in self.classifier.parameters():
            nn.init.zeros_(parameter)

    def _tokenize(self, posts: Sequence[Post]) -> list[TokenSequence]:
        return self.encoder.builder.build_sequences([create_nli_input(post, post.text) for post in posts])

    def create_inputs(self, posts: Sequence[Post]) -> dict[str, InputColumn]:
        return {"tuned": self.encoder.create_item_column(self._tokenize(posts))}

    def train(self, mode: bool = True) -> TunedClassifier:
        return super().train(False)  # It is trained without dropout.

    def forward(self, batch: Batch) -> ModelOutput:
        features = self.encoder(batch["tuned"])
        return ModelOutput(self.classifier(features), features)

    def fit(
        self,
        train: Sequence[Post],
        labels: np.ndarray,
        groups: np.ndarray,
        dev: Sequence[Post],
        dev_labels: np.ndarray,
        options: TrainingOptions,
    ) -> list[EpochResult]:
        """Train, or read the weights from the cache, through which runs that differ only in other views share them.

        A text that repeats within a group, with one target and label, counts once.
        """
        first_rows: dict[object, int] = {}
        for row, sequence in enumerate(self._tokenize(train)):
            first_rows.setdefault((sequence, train[row].target, groups[row], labels[row]), row)
        rows = list(first_rows.values())
        train, labels = [train[row] for row in rows], labels[rows]
        key, store = (
            self._get_cache_key([*train, *dev], labels, dev_labels, options.seed),
            self.resources.cache.features,
        )
        contents = {name: store.get(f"{key}/{name}") for name in self.get_trainable_state_dict()}
        if all(contents.values()) and (epochs := store.get_json(key)):
            self.load_stored_tensors({name: load(content)[name] for name, content in contents.items() if content})
            return [EpochResult.model_validate(epoch) for epoch in epochs]
        summary = Trainer(self, options).fit(self.create_dataset(train), labels, self.create_dataset(dev), dev_labels)
        with suppress(CacheWriteError):
            for name, tensor in self.get_stored_tensors().items():
                store.put(f"{key}/{name}", save({name: tensor}))
            store.put_json(key, [epoch.model_dump() for epoch in summary.history])
        return summary.history

    def _get_cache_key(self, posts: Sequence[Post], labels: np.ndarray, dev_labels: np.ndarray, seed: int) -> str:
        settings = self.settings.model_dump(include=set(Settings.model_fields)) | {"image_encoder": None}
        token_ids = [sequence.ids for sequence in self._tokenize(posts)]
        data = token_ids, labels.tolist(), dev_labels.tolist(), len(self.info.labels)
        return compute_digest([self.encoder.pretrained.digest, self.encoder.precision_key, settings, seed, data])
