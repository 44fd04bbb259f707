"""The specification of a model, and the checks of posts against it. Importing this module does not import torch."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from stancelab.cache import Cache
from stancelab.cache.weights import compute_model_digest
from stancelab.data import Posts
from stancelab.data.authorship import list_provenance_warnings
from stancelab.data.columns import sort_columns
from stancelab.data.images import UNREADABLE
from stancelab.data.label_copies import is_label_copy
from stancelab.fusion.registry import MODELS, ModelDefinition
from stancelab.fusion.settings import ENCODERS, Settings
from stancelab.utils.errors import (
    InputError,
    format_list,
    format_unknown_name,
    get_by_name,
    split_names,
    validate_fields,
)

logger = logging.getLogger(__name__)

PROTOCOLS = ("pooled", "per-target", "unseen-target")
MAX_SEED = 2**32 - 1

type Seeds = int | str | Iterable[int]


def parse_seeds(seeds: Seeds) -> list[int]:
    """Return one seed, a comma-separated string or an iterable of seeds as a sorted list without duplicates."""
    values = split_names(seeds if isinstance(seeds, Iterable) else [seeds])
    if not values or not all(value.isdecimal() and int(value) <= MAX_SEED for value in values):
        raise InputError(f"seeds must be integers from 0 to {MAX_SEED}, such as 1,2,3; got {seeds!r}.")
    return sorted(set(map(int, values)))


@dataclass(frozen=True)
class ModelSpec:
    """A model's name, its settings, the columns that it reads besides the post, and its evaluation protocol."""

    model: str
    use: tuple[str, ...]
    settings: Settings
    protocol: str = "pooled"
    has_unresolved_columns: bool = False
    """Whether `use` lists candidates, of which `resolve_columns` keeps those that a table has."""

    @classmethod
    def create(
        cls,
        model: str,
        use: str | Iterable[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        protocol: str = "pooled",
    ) -> Self:
        """Validate the arguments of `train` or `StanceClassifier`, and fill in the model's defaults."""
        definition = MODELS[model]
        get_by_name("protocol", protocol, dict.fromkeys(PROTOCOLS))
        columns = list(definition.default_columns)
        if use is not None:
            columns = [name.casefold() for name in split_names(use) if name != "none"]
        if "image" in columns:
            raise InputError("--use takes text columns, not 'image'. A multimodal model reads the image by default.")
        if columns and not definition.reads_text:
            raise InputError(f"The model {model} reads no text, so it cannot use {format_list(columns)}.")
        validated = validate_fields(definition.settings_class, settings or {}, f"Settings of {model}")
        directories = {
            role: str(Path(name).expanduser().resolve())
            for role, name in validated.encoders.items()
            if name not in ENCODERS and Path(name).expanduser().is_dir()
        }
        return cls(
            model,
            tuple(sort_columns(columns)),
            validated.model_copy(update=directories),
            protocol,
            has_unresolved_columns=definition.has_optional_columns and use is None,
        )

    @property
    def definition(self) -> ModelDefinition:
        return MODELS[self.model]

    @property
    def name(self) -> str:
        """The name of the system in results, such as `tmpt+rationale (fusion=gat)`."""
        overrides = self.settings.model_dump(
            exclude_defaults=True, exclude={*Settings.model_fields, "sentence_encoder"}
        )
        details = [
            f"{key}={'given' if isinstance(value, dict) else str(value).lower()}" for key, value in overrides.items()
        ]
        if self.protocol != "pooled":
            details.append(self.protocol)
        return "+".join([self.model, *self.use]) + (f" ({', '.join(details)})" if details else "")

    @property
    def reads_image(self) -> bool:
        return self.definition.reads_image and "image_encoder" in self.settings.encoders

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which is part of a run's identity."""
        return {
            "model": self.model,
            "use": list(self.use),
            "protocol": self.protocol,
            "settings": self.settings.model_dump(),
        }

    def with_settings(self, overrides: Mapping[str, Any]) -> Self:
        """Return this specification with some settings replaced by `overrides`, which are validated."""
        if not overrides:
            return self
        return replace(
            self, settings=self.create(self.model, (), self.settings.model_dump() | dict(overrides)).settings
        )

    def resolve_columns(self, posts: Posts) -> Self:
        """Return this specification without the candidate columns that are absent, empty or copies of the label.

        Raises:
            InputError: If the model selects its own inputs, and `use` explicitly names a copy of the label.
        """
        columns = [name for name in self.use if posts.has_column(name) and (posts.get_column(name) != "").any()]
        copies = [name for name in columns if is_label_copy(posts, name)]
        if not self.has_unresolved_columns:
            for name in copies:
                posts.check_input_column(name)
                if self.definition.has_optional_columns:
                    raise InputError(f"The column {name!r} is a copy of the gold label. Remove it from --use.")
                logger.warning(f"The column {name!r} is a copy of the gold label, so the scores are meaningless.")
            return self
        for name in copies:
            logger.warning(f"The column {name!r} is a copy of the gold label, so {self.model} does not read it.")
        return replace(self, use=tuple(name for name in columns if name not in copies), has_unresolved_columns=False)

    def get_encoder_names(self, has_images: bool) -> dict[str, str]:
        """Return the hub ID or the directory of each encoder that the model loads, by its setting."""
        definition = self.definition
        is_loaded = {
            "text_encoder": definition.reads_text,
            "image_encoder": definition.reads_image and has_images and not definition.is_joint,
        }
        return {
            role: ENCODERS.get(name, name) for role, name in self.settings.encoders.items() if is_loaded.get(role, True)
        }

    def compute_encoder_digests(self, has_images: bool, cache: Cache) -> dict[str, str]:
        """Return the digest of each encoder's current pretrained weights, by its setting."""
        digests = {}
        for role, name in self.get_encoder_names(has_images).items():
            try:
                digests[role] = compute_model_digest(name, cache)
            except InputError as error:
                if "/" not in name:
                    error.add_note(format_unknown_name("short name", name, ENCODERS))
                raise
        return digests

    def select_valid_posts(self, posts: Posts, skip_bad: bool, check_images: bool | None = None) -> Posts:
        """Return the posts that the model can read. Any other is an error unless `skip_bad`.

        By default, images are decoded only if `should_check_images`; training and scoring report the others.
        """
        for column in self.use:
            self._check_column(posts, column)
        row_errors = [posts.find_empty_posts()]
        if not self.definition.has_optional_columns:
            row_errors += [
                pd.Series(f"its {column} is empty", rows, dtype=object)
                for column, rows in self._find_empty_cells(posts).items()
            ]
        if self.reads_image and (should_check_images(posts, skip_bad) if check_images is None else check_images):
            row_errors.append(posts.find_broken_images())
        posts = posts.drop_invalid(*row_errors, skip_bad=skip_bad)
        if self.definition.reads_text:
            posts.require_targets()
        return posts

    def check_training_posts(self, train: Posts, target: str = "") -> None:
        """Raise an `InputError` if the model cannot learn from `train`. `target` names its fold, if any."""
        if train.rows["label"].nunique() < 2:
            fold = f" for {target!r}" if target else ""
            raise InputError(f"Training needs two labels or more, and the training rows{fold} have one.")
        if not self.definition.reads_text and not train.rows["image"].any():
            raise InputError(f"The model {self.model} reads only images, and no training row has one.")

    def list_warnings(self, posts: Posts, has_images: bool = True) -> list[str]:
        """Return warnings about valid posts that lack some of the model's inputs.

        `has_images` is false for a trained model that does not use images although its specification allows them.
        """
        warnings = [
            f"{len(rows):,} row(s) have no {column}, and are classified without it"
            for column, rows in self._find_empty_cells(posts).items()
        ]
        warnings += list_provenance_warnings(posts, self.use)
        is_input = {"text": self.definition.reads_text, "image": self.reads_image and has_images}
        inputs = posts.rows[[column for column in is_input if is_input[column]]]
        cells = pd.concat([inputs, *map(posts.get_column, self.use)], axis=1)
        if rows := posts.rows.loc[(cells == "").all(axis=1), "row"].tolist():
            warnings.append(
                f"{len(rows):,} row(s) have none of the inputs of the model {self.name!r}, so their predictions are "
                f"uninformed: row {format_list(rows)}"
            )
        return warnings

    def _check_column(self, posts: Posts, column: str) -> None:
        if not posts.has_column(column):
            is_default = column in self.definition.default_columns and not self.definition.has_optional_columns
            hint = " To train without it, pass --use none." if is_default else ""
            raise InputError(
                f"{self.name} reads the column {column!r}, which {posts.name} lacks. "
                f"It has {format_list(list(posts.headers), 20)}. "
                f"`stancelab generate` writes rationale, summary and caption.{hint}"
            )
        posts.check_input_column(column)

    def _find_empty_cells(self, posts: Posts) -> dict[str, pd.Index]:
        """Return the rows that need a value in a column of `use` and have none, for each column with such rows."""
        masks = {
            column: posts.get_required_mask(column) & (posts.get_column(column) == "")
            for column in self.use
            if column != "context"
        }
        return {column: posts.rows.index[mask] for column, mask in masks.items() if mask.any()}


def should_check_images(posts: Posts, skip_bad: bool) -> bool:
    """Return whether to decode the images in advance: to skip the broken ones, or because a file is unreadable."""
    return skip_bad or bool((posts.rows["image_digest"] == UNREADABLE).any())


def require_labelled(posts: Posts) -> Posts:
    """Return the labelled rows of `posts`, of which there must be at least one."""
    if not len(labelled := posts.select_labelled()):
        raise InputError(f"{posts.name} has no labelled row. Name its label column with --column label=NAME.")
    return labelled
