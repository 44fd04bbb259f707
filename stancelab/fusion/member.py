"""One trained model of a predictor, and the checks of the files that it is loaded from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stancelab.cache import Cache
from stancelab.cache.weights import compute_model_digest
from stancelab.fusion.integrity import check_weights, find_changed_encoder_files
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.spec import ModelSpec
from stancelab.utils.errors import InputError, format_list

if TYPE_CHECKING:
    from torch import Tensor

    from stancelab.fusion.model import StanceModel


@dataclass(frozen=True, eq=False)
class Member:
    """One trained model: a fold with one seed. Its methods take the `spec` and `encoder_digests` of its predictor."""

    target: str
    """The target that the model was tested on, or empty if it serves all targets."""
    seed: int
    info: DatasetInfo
    weights: Path | dict[str, Tensor] = field(repr=False)
    dev_macro_f1: float
    weights_checksum: str | None = None
    fold_settings: dict[str, Any] = field(default_factory=dict)
    """The settings that a grid search selected differently for different folds."""
    fold_encoder_digests: dict[str, str] = field(default_factory=dict)
    """The digests of the encoders that differ between folds."""
    held_out_posts: frozenset[str] = field(default=frozenset(), repr=False)
    """The digests of the posts in the model's cross-validation fold, which the other folds' models were trained on."""

    def check_weights(self) -> None:
        """Raise an `InputError` if the weights are in a file that is damaged."""
        if isinstance(self.weights, Path):
            if not self.weights_checksum and not self.weights.exists():
                raise InputError(
                    f"There is no file {self.weights}. "
                    "Repeat the command that trained the model, without --no-save-weights."
                )
            try:
                check_weights(self.weights, self.weights_checksum)
            except InputError as error:
                raise InputError(f"{error} Repeat the command that trained or exported the model.") from None

    def resolve_encoders(self, spec: ModelSpec, encoder_digests: dict[str, str], cache: Cache) -> dict[str, str]:
        """Return the `ID@REVISION` or the directory of each encoder that the model loads, by its setting.

        Raises:
            InputError: If a directory is missing, or a vocabulary, a config or frozen weights have changed.
        """
        spec, digests, sources = spec.with_settings(self.fold_settings), encoder_digests | self.fold_encoder_digests, {}
        for role, name in spec.get_encoder_names(self.info.has_images).items():
            digest, checksums = digests.get(role, ""), self.info.encoder_checksums.get(role)
            is_local = "@" not in digest
            source = sources[role] = name if is_local else digest
            if is_local and not Path(name).is_dir():
                raise InputError(f"{spec.name} was trained with a local {role}, but {name} is not a directory.")
            message = f"The {role} in {source} has changed since {spec.name} was trained on it"
            if checksums and (changed_files := find_changed_encoder_files(source, checksums)):
                raise InputError(f"{message}. Restore its {format_list(changed_files)}, or train the model again.")
            # Only `checksums` can show that a change is confined to pretrained weights that tuning has replaced.
            needs_digest = is_local and not (checksums and spec.settings.stores_encoder(role))
            if needs_digest and compute_model_digest(name, cache) != digest:
                raise InputError(f"{message}. Restore its files, or train the model again.")
        return sources

    def load_model(self, spec: ModelSpec, encoder_digests: dict[str, str], resources: SharedResources) -> StanceModel:
        """Check the weights and the encoders, and return the trained model."""
        self.check_weights()
        sources = self.resolve_encoders(spec, encoder_digests, resources.cache)

        from stancelab.fusion.fitting import load_model

        settings = spec.with_settings(self.fold_settings).settings.model_copy(update=sources)
        return load_model(spec.model, settings, self.info, self.weights, resources)
