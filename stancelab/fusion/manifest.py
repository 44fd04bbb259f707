"""`stancelab.json`, the versioned file that describes the trained models in a directory."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from stancelab.data import Codebook
from stancelab.data.provenance import parse_provenance, serialize_provenance
from stancelab.fusion.member import Member
from stancelab.fusion.predictor import ClassValue, Predictor
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.spec import ModelSpec
from stancelab.utils.errors import validate_fields
from stancelab.utils.files import read_json, write_json
from stancelab.utils.version import __version__

MANIFEST_FILE = "stancelab.json"
MANIFEST_FORMAT = 1


def _check_relative(path: str) -> str:
    if Path(path).anchor or ".." in Path(path).parts:
        raise ValueError(f"{path!r} is not inside the model's directory")
    return path


type _RelativePath = Annotated[str, AfterValidator(_check_relative)]


class _Entry(BaseModel):
    """The aliases are the stored keys."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class _MemberEntry(_Entry):
    target: str = Field(alias="target")
    seed: int = Field(alias="seed")
    info: DatasetInfo = Field(alias="dataset_info")
    weights: _RelativePath = Field(alias="weights")
    dev_macro_f1: float = Field(alias="dev_macro_f1")
    weights_checksum: str | None = Field(default=None, alias="weights_checksum")
    fold_settings: dict[str, Any] = Field(default={}, alias="fold_settings")
    fold_encoder_digests: dict[str, str] = Field(default={}, alias="fold_encoder_digests")


class _Manifest(_Entry):
    format: int = Field(alias="format")
    version: str = Field(alias="stancelab_version")
    name: str = Field(alias="name")
    model: str = Field(alias="model")
    use: list[str] = Field(alias="use")
    protocol: str = Field(alias="protocol")
    settings: dict[str, Any] = Field(alias="settings")
    codebook: Codebook = Field(alias="codebook")
    classes: dict[str, ClassValue] = Field(alias="classes")
    has_text: bool = Field(alias="has_text")
    encoder_digests: dict[str, str] = Field(alias="encoder_digests")
    bundled_encoders: list[_RelativePath] = Field(alias="bundled_encoders")
    provenance: dict[str, Any] = Field(alias="provenance")
    members: list[_MemberEntry] = Field(alias="members", min_length=1)
    test_metrics: dict[str, float | None] = Field(alias="test_metrics")
    test_row_count: int = Field(alias="test_row_count")


def write_manifest(predictor: Predictor, directory: Path, bundled_encoders: Iterable[str] = ()) -> None:
    """Describe a predictor whose members' weights are files inside `directory`.

    `bundled_encoders` are the encoder names in the settings that are paths relative to `directory`.
    """
    members = []
    for member in predictor.members:
        assert isinstance(member.weights, Path)
        members.append(
            _MemberEntry(
                target=member.target,
                seed=member.seed,
                info=member.info,
                weights=str(PurePosixPath(member.weights.relative_to(directory))),
                dev_macro_f1=member.dev_macro_f1,
                weights_checksum=member.weights_checksum,
                fold_settings=member.fold_settings,
                fold_encoder_digests=member.fold_encoder_digests,
            )
        )
    manifest = _Manifest(
        format=MANIFEST_FORMAT,
        version=__version__,
        name=predictor.name,
        model=predictor.spec.model,
        use=list(predictor.spec.use),
        protocol=predictor.spec.protocol,
        settings=predictor.spec.settings.model_dump(),
        codebook=predictor.codebook,
        classes=predictor.classes,
        has_text=predictor.has_text,
        encoder_digests=predictor.encoder_digests,
        bundled_encoders=list(bundled_encoders),
        provenance=serialize_provenance(predictor.provenance),
        members=members,
        test_metrics=predictor.test_metrics,
        test_row_count=predictor.test_row_count,
    )
    write_json(directory / MANIFEST_FILE, manifest.model_dump())


def read_manifest(directory: Path) -> Predictor:
    """Return the predictor that `write_manifest` described in `directory`. Its weights are not loaded yet."""
    directory = directory.absolute()
    path = directory / MANIFEST_FILE
    manifest = validate_fields(_Manifest, read_json(path, MANIFEST_FORMAT), f"Cannot read {path}")

    def resolve_encoder_paths(settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {
            role: str(directory / name) for role, name in settings.items() if name in manifest.bundled_encoders
        }

    return Predictor(
        name=manifest.name,
        spec=ModelSpec.create(
            manifest.model, manifest.use, resolve_encoder_paths(manifest.settings), manifest.protocol
        ),
        codebook=manifest.codebook,
        members=[
            Member(
                entry.target,
                entry.seed,
                entry.info,
                directory / entry.weights,
                entry.dev_macro_f1,
                entry.weights_checksum,
                resolve_encoder_paths(entry.fold_settings),
                entry.fold_encoder_digests,
            )
            for entry in manifest.members
        ],
        encoder_digests=manifest.encoder_digests,
        provenance=parse_provenance(manifest.provenance, path),
        has_text=manifest.has_text,
        classes=manifest.classes,
        test_metrics=manifest.test_metrics,
        test_row_count=manifest.test_row_count,
    )
