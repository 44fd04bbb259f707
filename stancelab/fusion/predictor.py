"""The trained models of a run or a classifier, used as one. torch is imported only when a model is loaded."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from stancelab.data import Codebook, Posts
from stancelab.data.identity import compute_post_digests
from stancelab.data.provenance import ColumnProvenance
from stancelab.fusion.member import Member
from stancelab.fusion.records import TrainingCallback
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.spec import ModelSpec
from stancelab.utils.errors import InputError, format_list, format_option

if TYPE_CHECKING:
    from stancelab.fusion.model import StanceModel

logger = logging.getLogger(__name__)

type ClassValue = bool | int | float | str


@dataclass(kw_only=True)
class Predictor:
    """Routes each post to the members for its target, and averages their probabilities."""

    name: str
    spec: ModelSpec
    """Its `use` has only the columns that a member still reads."""
    codebook: Codebook
    members: list[Member]
    encoder_digests: dict[str, str]
    """The pretrained weights that the members were trained on, by setting. A hub model's is `ID@REVISION`."""
    provenance: dict[str, ColumnProvenance] = field(default_factory=dict)
    has_text: bool = True
    """Whether any of the posts had text."""
    classes: dict[str, ClassValue] = field(default_factory=dict)
    """The value that stands for each label in a classifier's `y`. If empty, the labels stand for themselves."""
    test_metrics: dict[str, float | None] = field(default_factory=dict)
    test_row_count: int = 0
    loaded_models: dict[Member, StanceModel] = field(default_factory=dict, repr=False)
    """The members that stay in memory. Any other is loaded for one call, together with the rest of its fold."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaded_models": {}}

    @property
    def labels(self) -> list[str]:
        return self.codebook.names

    @property
    def targets(self) -> set[str]:
        """The targets of the training rows."""
        return {target for member in self.members for target in member.info.targets}

    @property
    def seeds(self) -> list[int]:
        return sorted({member.seed for member in self.members})

    @property
    def reads_image(self) -> bool:
        return self.spec.definition.reads_image and any(member.info.has_images for member in self.members)

    def adapt_posts(self, posts: Posts) -> Posts:
        """Return `posts` with the model's codebook and default target, after checking their targets and columns."""
        posts = posts.with_model_codebook(self.codebook, self.targets)
        if self.spec.protocol == "per-target":
            targets = self._respell_targets(posts).rows["target"]
            unknown_targets = sorted(set(targets) - {member.target for member in self.members})
            if unknown_targets:
                raise InputError(
                    f"{self.name} has a model for each target that it was trained on, "
                    f"and none for {format_list(unknown_targets)}."
                )
        is_input = {"text": self.spec.definition.reads_text and self.has_text, "image": self.reads_image}
        inputs = [column for column in is_input if is_input[column]]
        for column in inputs:
            if posts.has_column(column):
                continue
            message = (
                f"{self.name} reads each post's {column}, and {posts.name} has no such column "
                f"({format_option('--column', f'{column}=NAME')})."
            )
            if column == inputs[0]:
                raise InputError(f"{message} If these posts have none, add an empty column `{column}`.")
            logger.warning(f"{message} It predicts from the other inputs.")
        return posts

    def select_valid_posts(self, posts: Posts, skip_bad: bool = False, check_images: bool | None = None) -> Posts:
        """Return `ModelSpec.select_valid_posts` of `posts`, and log a warning about any that lack some inputs."""
        posts = self.spec.select_valid_posts(posts, skip_bad, check_images if self.reads_image else False)
        for warning in self.spec.list_warnings(posts, self.reads_image):
            logger.warning(f"{warning}.")
        return posts

    def predict_proba(self, posts: Posts, resources: SharedResources) -> pd.DataFrame:
        """Return the mean of the members' probabilities, indexed like `posts.rows`, with a column for each label."""
        from stancelab.fusion.inference import score_posts

        posts = self._respell_targets(posts)
        totals, member_counts = np.zeros((len(posts), len(self.labels))), np.zeros((len(posts), 1))
        for members, mask in self._route_posts(posts):
            for scores in score_posts([self._get_model(member, resources) for member in members], posts.where(mask)):
                totals[mask] += scores.probabilities
                member_counts[mask] += 1
        return pd.DataFrame(totals / member_counts, posts.rows.index, self.labels)

    def explain(self, posts: Posts, resources: SharedResources) -> dict[int, dict[str, Any]]:
        """Return the first seed's explanation of each post, by its index in `posts.rows`, if the model gives any."""
        posts = self._respell_targets(posts)
        explanations: dict[int, dict[str, Any]] = {}
        for members, mask in self._route_posts(posts):
            fold_posts = posts.where(mask)
            if fold_explanations := self._get_model(members[0], resources).explain(fold_posts):
                explanations = dict(zip(fold_posts.rows.index, fold_explanations, strict=True)) | explanations
        return explanations

    def load_models(self, resources: SharedResources) -> None:
        """Load every member that is not in memory yet, and keep it there."""
        for member in self.members:
            self.loaded_models[member] = self._get_model(member, resources)

    def _respell_targets(self, posts: Posts) -> Posts:
        """Return `posts` with each target that the members know in the spelling that they were trained or tested on."""
        known_targets = sorted((self.targets | {member.target for member in self.members}) - {""})
        return replace(posts, rows=posts.rows.assign(target=posts.match_targets(known_targets)))

    def _route_posts(self, posts: Posts) -> Iterator[tuple[list[Member], pd.Series]]:
        """Yield each fold's members with the mask of their posts.

        A post of no fold's target goes to every fold. A post that cross-validation held out goes only to its own fold.
        """
        folds: dict[tuple[str, frozenset[str]], list[Member]] = {}
        for member in self.members:
            folds.setdefault((member.target, member.held_out_posts), []).append(member)
        targets = posts.rows["target"]
        has_no_fold = ~targets.isin({target for target, _ in folds} - {""})
        known_posts = frozenset[str]().union(*(held_out_posts for _, held_out_posts in folds))
        digests = pd.Series(compute_post_digests(posts.rows) if known_posts else "", posts.rows.index)
        is_new = ~digests.isin(known_posts)
        for (target, held_out_posts), members in folds.items():
            if (mask := ((targets == target) | has_no_fold) & (is_new | digests.isin(held_out_posts))).any():
                yield members, mask

    def _get_model(self, member: Member, resources: SharedResources) -> StanceModel:
        if member in self.loaded_models:
            return self.loaded_models[member]
        return member.load_model(self.spec, self.encoder_digests, resources)


def fit_predictor(
    spec: ModelSpec, posts: Posts, seeds: list[int], resources: SharedResources, callback: TrainingCallback | None
) -> Predictor:
    """Train a model with each seed on the train and dev rows of valid `posts`. The models stay in memory."""
    train, dev = posts.require_split("train"), posts.require_split("dev")
    spec.check_training_posts(train)
    for warning in spec.list_warnings(posts):
        logger.warning(f"{warning}.")
    encoder_digests = spec.compute_encoder_digests(bool(train.rows["image"].any()), resources.cache)

    from stancelab.fusion.fitting import fit_model

    models = {}
    for seed in seeds:
        title = f"{spec.name}, seed {seed}"
        fit = fit_model(
            spec.model, spec.settings, spec.use, train, dev, resources, seed=seed, title=title, callback=callback
        )
        models[Member("", seed, fit.model.info, fit.model.get_stored_tensors(), fit.dev_macro_f1)] = fit.model
    columns = tuple(name for name in spec.use if any(name in model.required_columns for model in models.values()))
    return Predictor(
        name=spec.name,
        spec=replace(spec, use=columns),
        codebook=posts.codebook,
        members=list(models),
        encoder_digests=encoder_digests,
        provenance=posts.provenance,
        has_text=bool(posts.rows["text"].any()),
        loaded_models=models,
    )
