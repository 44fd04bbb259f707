"""The rows and folds of a training, validated before a model is loaded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import pandas as pd

from stancelab.data import Posts
from stancelab.data.columns import BUILTIN_COLUMN_SPECS, get_column_spec
from stancelab.data.identity import get_group_ids
from stancelab.data.images import compute_image_digests
from stancelab.data.provenance import get_task_name
from stancelab.data.subsets import assign_cv_folds, assign_fold_splits, select_fraction
from stancelab.fusion.spec import ModelSpec, require_labelled
from stancelab.runs.systems import format_fold_name
from stancelab.utils.errors import InputError
from stancelab.utils.files import compute_digest


class Splits(NamedTuple):
    train: Posts
    dev: Posts
    test: Posts


@dataclass(frozen=True)
class Fold:
    """The rows of one model. They are selected on demand, because a table may have hundreds of targets."""

    splits: Splits
    """The rows of all targets."""
    protocol: str
    target: str
    """The target that the model is tested on, or empty if it serves all targets."""
    index: int | None
    """The index of the cross-validation fold that the model is tested on."""

    @property
    def name(self) -> str:
        return format_fold_name(self.target, self.index)

    def select_splits(self) -> Splits:
        """Return the rows that the model is trained, tuned and tested on."""
        if not self.target:
            return self.splits
        is_per_target = self.protocol == "per-target"
        train, dev = (posts.where((posts.rows["target"] == self.target) == is_per_target) for posts in self.splits[:2])
        return Splits(train, dev, self.splits.test.where(self.splits.test.rows["target"] == self.target))


@dataclass(frozen=True)
class Sampling:
    """How the labelled rows are used. The fields are the `cv_folds` and the `train_fraction` of `train`."""

    cv_fold_count: int | None = None
    train_fraction: float = 1.0

    def __post_init__(self) -> None:
        if self.cv_fold_count is not None and not (isinstance(self.cv_fold_count, int) and self.cv_fold_count >= 2):
            raise InputError(f"--cv-folds must be an integer of at least 2; got {self.cv_fold_count!r}.")
        if not 0 < self.train_fraction <= 1:
            raise InputError(f"--train-fraction must be above 0 and at most 1; got {self.train_fraction!r}.")

    @property
    def name_suffix(self) -> str:
        """The end of a run's default name, such as ` (5-fold CV)`."""
        suffix = f" ({self.cv_fold_count}-fold CV)" if self.cv_fold_count else ""
        return suffix + (f" ({100 * self.train_fraction:g}% of train)" if self.train_fraction < 1 else "")


@dataclass(frozen=True)
class TrainingPlan:
    """A model specification with the posts that it is trained and tested on."""

    spec: ModelSpec
    posts: Posts
    """The labelled rows, sorted by key, so that the table's row order has no effect. Cross-validation tests on all."""
    sampling: Sampling = Sampling()

    @classmethod
    def create(
        cls,
        spec: ModelSpec,
        posts: Posts,
        skip_bad: bool = False,
        check_images: bool | None = None,
        sampling: Sampling = sampling,
    ) -> Self:
        """Select the labelled rows that the model can read, and validate every fold.

        `skip_bad` and `check_images` are those of `ModelSpec.select_valid_posts`.
        """
        posts = require_labelled(posts)
        spec = spec.resolve_columns(posts)
        posts = spec.select_valid_posts(posts, skip_bad, check_images).sort_by_key()
        if sampling.cv_fold_count:
            posts = replace(posts, rows=posts.rows.assign(split="test", is_leaked=False))
        plan = cls(spec, posts, sampling)
        plan._check_folds()
        return plan

    @cached_property
    def partitions(self) -> list[Posts]:
        """The rows in use with their splits: once for each cross-validation fold, or else once."""
        partitions, rows = [self.posts], self.posts.rows
        if fold_count := self.sampling.cv_fold_count:
            fold_indices = assign_cv_folds(rows, fold_count)
            splits = (assign_fold_splits(rows, fold_indices == index) for index in range(fold_count))
            partitions = [replace(self.posts, rows=rows.assign(split=split)) for split in splits]
        return list(map(self._reduce_train_rows, partitions))

    @cached_property
    def folds(self) -> list[Fold]:
        return list(self._create_folds(self.partitions))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that training reads, except the seed and the pretrained weights."""
        posts, spec = self.posts, self.spec
        columns = [posts.rows["split"].tolist(), *(posts.get_column(name).tolist() for name in spec.use)]
        file_digests = compute_image_digests(spec.settings.input_files)
        components = [
            spec.to_dict(),
            posts.compute_fingerprint(),
            posts.rows["label"].tolist(),
            posts.codebook.names,
            columns,
            [file_digests[path] for path in sorted(file_digests)],
        ]
        named_inputs = self._describe_named_inputs()
        return compute_digest([*components, named_inputs] if named_inputs else components)

    def _describe_named_inputs(self) -> dict[str, Any]:
        """Return the further inputs that have an effect, by name, so that other trainings keep their keys."""
        posts, spec = self.posts, self.spec
        inputs = spec.definition.describe_inputs(posts, spec.use) if spec.definition.describe_inputs else {}
        for name in spec.use:
            if name not in BUILTIN_COLUMN_SPECS and not get_column_spec(name).keeps_end:
                inputs[f"truncation of {name}"] = "end"
            if (task_name := get_task_name(name, posts.provenance)) != name:
                inputs[f"task of {name}"] = task_name
        if self.sampling.cv_fold_count:
            inputs["groups"] = pd.factorize(get_group_ids(posts.rows))[0].tolist()
        if self.sampling != Sampling():
            inputs["partitions"] = [partition.rows[["key", "split"]].values.tolist() for partition in self.partitions]
        return inputs

    def _reduce_train_rows(self, posts: Posts) -> Posts:
        if self.sampling.train_fraction == 1:
            return posts
        is_train = posts.rows["split"] == "train"
        selected = select_fraction(posts.rows[is_train], self.sampling.train_fraction)
        return posts.where(~is_train | posts.rows.index.isin(selected))

    def _create_folds(self, partitions: list[Posts]) -> Iterator[Fold]:
        protocol = self.spec.protocol
        for index, posts in enumerate(partitions):
            splits = Splits(*map(posts.require_split, Splits._fields))
            for target in [""] if protocol == "pooled" else sorted(set(splits.test.rows["target"])):
                yield Fold(splits, protocol, target, index if self.sampling.cv_fold_count else None)

    def _check_folds(self) -> None:
        """Raise an `InputError` if a fold cannot be trained. One row of each kind is enough to find that out."""
        self.posts.require_split("test")
        samples = [
            posts.where(~posts.rows[["target", "split", "label"]].assign(image=posts.rows["image"] != "").duplicated())
            for posts in self.partitions
        ]
        for fold in self._create_folds(samples):
            train, dev, _ = fold.select_splits()
            if not len(train) or not len(dev):
                source = "that target" if fold.protocol == "per-target" else "other targets"
                raise InputError(
                    f"To test on {fold.name!r}, the protocol {fold.protocol} needs train and dev rows of {source}."
                )
            self.spec.check_training_posts(train, fold.name)
