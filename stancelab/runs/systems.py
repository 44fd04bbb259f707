"""The part of a run record that describes the evaluated system. The aliases are the stored keys."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from stancelab.data.provenance import ColumnProvenance
from stancelab.evaluation.cascade import CascadeCurve
from stancelab.evaluation.ensemble import EnsembleRule
from stancelab.fusion.records import DatasetInfo, EpochResult


class Record(BaseModel):
    """The base class of everything that is stored in a run's JSON files."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


def _parse_provenance(value: Any) -> ColumnProvenance:
    try:
        return value if isinstance(value, ColumnProvenance) else ColumnProvenance.from_dict(value)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"invalid provenance: {error!r}") from None


type StoredProvenance = Annotated[
    ColumnProvenance, BeforeValidator(_parse_provenance), PlainSerializer(ColumnProvenance.to_dict)
]


def format_fold_name(target: str, fold_index: int | None) -> str:
    """Return a name such as `Atheism`, `fold 2` or `Atheism, fold 2`, or "" for a run's only fold."""
    return ", ".join(filter(None, [target, "" if fold_index is None else f"fold {fold_index + 1}"]))


class UnitResult(Record):
    """The result of a unit, which is one fold trained with one seed."""

    directory_name: str = Field(alias="folder")
    """The name of the unit's directory, which is the same in every run that contains the unit."""
    target: str = Field(alias="target")
    """The fold's test target, or "" if one model serves all targets."""
    fold_index: int | None = Field(default=None, alias="cv_fold")
    """The index, from 0, of the cross-validation fold that the unit was tested on."""
    seed: int = Field(alias="seed")
    dataset_info: DatasetInfo = Field(alias="shape")
    required_columns: list[str] = Field(alias="reads")
    best_epoch: int = Field(alias="epoch")
    dev_macro_f1: float = Field(alias="dev_macro_f1")
    history: list[EpochResult] = Field(alias="history")
    parameter_count: int = Field(alias="parameters")
    seconds_per_post: float = Field(alias="seconds_per_post")
    device: str | None = Field(default=None, alias="device")
    precision: str | None = Field(default=None, alias="precision")
    checksums: dict[str, str] = Field(default={}, alias="checksums")
    """The checksum of each other file of the unit, by its name."""
    fold_settings: dict[str, Any] = Field(default={}, alias="fold_settings")
    """The settings that a grid search selected differently for different folds. The run's `settings` omit them."""
    fold_encoder_digests: dict[str, str] = Field(default={}, alias="fold_encoders")
    """The digests of the encoders that differ between folds. The run's `encoder_digests` omit them."""

    @property
    def fold_name(self) -> str:
        return format_fold_name(self.target, self.fold_index)


class GridTrial(Record):
    """One point of a grid search in one fold, trained with the run's first seed."""

    settings: dict[str, Any] = Field(alias="settings")
    """The settings that differ between the points of the grid."""
    fold_name: str = Field(alias="fold")
    dev_macro_f1: float = Field(alias="dev_macro_f1")
    is_selected: bool = Field(alias="selected")


class PromptRecord(Record):
    """A prompt template."""

    name: str = Field(alias="name")
    text: str = Field(alias="text")


class LLMVoterSpec(Record):
    """An LLM that is prompted for verdicts, with the options of `zeroshot`."""

    llm_settings: dict[str, Any] = Field(alias="llm")
    """The LLM's `name`, and those of its settings that affect replies."""
    prompt: PromptRecord | None = Field(default=None, alias="prompt")
    """None selects the task's default prompt."""
    cot: bool = Field(default=False, alias="cot")
    text_only: bool = Field(default=False, alias="text_only")
    sample_count: int = Field(default=1, alias="samples")


class ColumnVoterSpec(Record):
    """Columns of the table that hold verdicts, one vote each."""

    columns: list[str] = Field(alias="columns")
    provenance: dict[str, StoredProvenance] = Field(default={}, alias="origins")
    """How to generate those of `columns` that stancelab generated."""


type VoterSpec = LLMVoterSpec | ColumnVoterSpec


class TokenCounts(Record):
    """The tokens of all of a run's requests."""

    prompt_tokens: int = Field(alias="prompt_tokens")
    completion_tokens: int = Field(alias="completion_tokens")


class FailureRecord(Record):
    """A request that got no reply."""

    row: str = Field(alias="row")
    id: str = Field(alias="id")
    task: str = Field(alias="task")
    reason: str = Field(alias="reason")


class BaseSystem(Record):
    """The fields that every kind of system has. A cost is None if it was not measured."""

    settings: dict[str, Any] = Field(default={}, alias="settings")
    """The settings by name. Their schema belongs to the model or the engine, which need not be installed."""
    seeds: list[int] = Field(default=[], alias="seeds")
    parameter_count: int | None = Field(default=None, alias="parameters")
    seconds_per_post: float | None = Field(default=None, alias="seconds_per_post")
    tokens_per_post: float | None = Field(default=None, alias="tokens_per_post")
    train_label_counts: dict[str, dict[str, int]] = Field(default={}, alias="train_label_counts")
    """The number of train rows of each target and label; under cross-validation, of all rows. Empty if unknown."""


class ScoredSystem(BaseSystem):
    """Predictions that were made outside stancelab."""

    kind: Literal["scored"] = Field(default="scored", alias="kind")


class ZeroShotSystem(BaseSystem):
    """An LLM that was prompted for verdicts."""

    kind: Literal["zeroshot"] = Field(default="zeroshot", alias="kind")
    prompt_text: str = Field(alias="prompt")
    tokens: TokenCounts = Field(alias="tokens")
    failures: list[FailureRecord] = Field(default=[], alias="failures")

    @property
    def uses_cot(self) -> bool:
        return bool(self.settings["cot"])


class ModelSystem(BaseSystem):
    """The base class of the systems that contain trained models."""

    model: str = Field(alias="model")
    use: list[str] = Field(alias="use")
    """The columns that were offered to the model, besides the post itself."""
    protocol: str = Field(alias="protocol")
    encoder_digests: dict[str, str] = Field(alias="encoders")
    """The identity of each encoder's pretrained weights, by the setting that names the encoder."""
    provenance: dict[str, StoredProvenance] = Field(alias="origins")
    """How to generate those of `use` that stancelab generated."""
    units: list[UnitResult] = Field(alias="units", min_length=1)
    train_fraction: float = Field(default=1.0, alias="train_fraction")
    train_row_count: int | None = Field(default=None, alias="train_rows")
    """The number of train rows that were used. Under cross-validation, the mean over folds."""
    grid_trials: list[GridTrial] = Field(default=[], alias="grid_trials")

    @property
    def cv_fold_count(self) -> int | None:
        """The number of cross-validation folds, or None if the run used the table's own splits."""
        return len({unit.fold_index for unit in self.units} - {None}) or None

    @property
    def targets(self) -> set[str]:
        """The targets of the training rows."""
        return {target for unit in self.units for target in unit.dataset_info.targets}

    @property
    def required_columns(self) -> list[str]:
        """The columns of `use` that at least one unit kept as an input."""
        return [column for column in self.use if any(column in unit.required_columns for unit in self.units)]

    @property
    def has_images(self) -> bool:
        """Whether at least one unit was trained with images and kept them as an input."""
        return any(unit.dataset_info.has_images for unit in self.units)

    @property
    def unused_inputs(self) -> list[str]:
        """The columns of `use`, and "image", that were offered to the model and that no unit kept."""
        unused = [column for column in self.use if column not in self.required_columns]
        return [*unused, "image"] if "image_encoder" in self.encoder_digests and not self.has_images else unused


class TrainedSystem(ModelSystem):
    """One model, trained with each seed on each fold."""

    kind: Literal["trained"] = Field(default="trained", alias="kind")
    training_fingerprint: str = Field(alias="training_fingerprint")
    """A digest of all inputs of the training except the seeds and the pretrained weights."""

    def includes(self, other: BaseSystem) -> bool:
        """Return whether this is the same training as `other`, with the same or additional seeds."""
        return (
            isinstance(other, TrainedSystem)
            and self.training_fingerprint == other.training_fingerprint
            and self.encoder_digests == other.encoder_digests
            and set(other.seeds) <= set(self.seeds)
        )


class CombinedSystem(ModelSystem):
    """A trained model whose probabilities are combined with an LLM's votes."""

    kind: Literal["combined"] = Field(default="combined", alias="kind")
    voter: VoterSpec = Field(alias="adviser")
    ensemble_rule: EnsembleRule = Field(alias="partnership")
    dev_cascade: CascadeCurve | None = Field(default=None, alias="dev_cascade")
    """The cascade's metrics on the dev rows. None unless the rule is `weighted`, since no other rule reads dev rows."""
    dev_fingerprint: str | None = Field(default=None, alias="dev_fingerprint")
    """A digest of the dev rows' votes and inputs, from which `ensemble_rule` and `dev_cascade` were computed."""


type System = Annotated[TrainedSystem | CombinedSystem | ZeroShotSystem | ScoredSystem, Field(discriminator="kind")]
