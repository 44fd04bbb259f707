"""The base class of every stance model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from stancelab.data import Posts
from stancelab.data.columns import StartKeptText, get_column_spec
from stancelab.data.images import ImageFile
from stancelab.data.provenance import get_task_name
from stancelab.fusion.encoders import ImageEncoder
from stancelab.fusion.module import Post, StanceModule
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.settings import TARGET_PROMPTS
from stancelab.fusion.trainer import Trainer, TrainingOptions, TrainingSummary


def format_target_prompt(target: str, wording: int = len(TARGET_PROMPTS)) -> str:
    """Return TMPT's prompt number `wording`, from 1, for `target`."""
    target = target.rstrip(".")
    return TARGET_PROMPTS[wording - 1].format(target=target, last_word=target.rpartition(" ")[2])


def get_label_indices(posts: Posts) -> np.ndarray:
    return pd.Index(posts.codebook.names).get_indexer(posts.rows["label"])


def get_image_files(posts: Posts) -> list[ImageFile | None]:
    cells = zip(posts.rows["image"].tolist(), posts.rows["image_digest"].tolist(), strict=True)
    return [ImageFile(path, digest) if path else None for path, digest in cells]


class StanceModel(StanceModule):
    """A subclass takes `(settings, info, resources)`, and implements `create_inputs` and `forward`."""

    @classmethod
    def describe_dataset(cls, settings: Any, train: Posts, columns: Sequence[str]) -> DatasetInfo:
        """Return the `info` with which the model is built for these training posts and extra `columns`."""
        return DatasetInfo(
            labels=train.codebook.names,
            targets=sorted(set(train.rows["target"])),
            has_images=bool(train.rows["image"].any()),
            columns=list(columns),
            column_tasks={name: task for name in columns if (task := get_task_name(name, train.provenance)) != name},
        )

    @property
    def required_columns(self) -> list[str]:
        """The extra columns that a table needs for prediction."""
        return self.info.columns

    def read_column(self, posts: Posts, name: str) -> list[str]:
        """Return the cells of one of `info.columns`."""
        return posts.get_column(name).tolist()

    def read_posts(self, posts: Posts) -> list[Post]:
        extras = {name: self.read_column(posts, name) for name in self.info.columns}
        for name in extras.keys() & self.info.column_tasks.keys():
            if not get_column_spec(self.info.column_tasks[name]).keeps_end:
                extras[name] = list(map(StartKeptText, extras[name]))
        rows = zip(posts.rows["text"].tolist(), posts.rows["target"].tolist(), get_image_files(posts), strict=True)
        return [Post(*row, {name: cells[index] for name, cells in extras.items()}) for index, row in enumerate(rows)]

    def prefetch_images(self, images: Sequence[ImageFile]) -> None:
        """Start to decode images that `create_inputs` will be given."""
        for encoder in self.encoders:
            if isinstance(encoder, ImageEncoder):
                encoder.prefetch(images)

    def check_test_posts(self, posts: Posts) -> None:
        """Raise an `ImageError` before training if an image of `posts`, which are scored after it, is broken."""
        self.create_inputs(self.read_posts(posts))

    def initialize(self) -> None:
        """Set the initial weights in ways that a saved model need not repeat."""

    def fit(self, train: Posts, dev: Posts, options: TrainingOptions) -> TrainingSummary:
        """Train the model. By default, that is gradient descent, with the epoch selected on `dev`."""
        train_dataset, dev_dataset = (self.create_dataset(self.read_posts(posts)) for posts in (train, dev))
        return Trainer(self, options).fit(train_dataset, get_label_indices(train), dev_dataset, get_label_indices(dev))

    def finalize(self) -> None:
        """Prepare for inference. It is called after the weights are loaded."""

    def explain(self, posts: Posts) -> list[dict[str, Any]] | None:
        """Return each post's attention weights for the report, if the model has any."""
        return None
