"""Save a predictor as a directory that can be shared, and load it again. Loading executes no code.

The directory has `stancelab.json`, a model card, `weights/` and, if any encoder is a local directory, `encoders/`.
It has no post, no path and no API key.
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson

from stancelab.cache import Cache
from stancelab.cache.temporary import open_temporary_cache
from stancelab.cache.weights import compute_model_digest
from stancelab.data.provenance import ColumnProvenance
from stancelab.fusion import hub
from stancelab.fusion.integrity import ENCODER_FILE_PATTERNS, compute_file_checksum
from stancelab.fusion.manifest import MANIFEST_FILE, read_manifest, write_manifest
from stancelab.fusion.member import Member
from stancelab.fusion.model_card import BaseModelInfo, format_model_card
from stancelab.fusion.predictor import Predictor
from stancelab.fusion.settings import ENCODERS, Settings
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike, check_writable

MODEL_CARD_FILE = "README.md"
WEIGHTS_DIRECTORY = "weights"
ENCODERS_DIRECTORY = "encoders"
EXPORT_ENTRIES = (WEIGHTS_DIRECTORY, ENCODERS_DIRECTORY, MODEL_CARD_FILE, MANIFEST_FILE)
REDACTED_MODEL = "<local directory>"


def load_predictor(source: PathLike, revision: str | None = None) -> Predictor:
    """Return the predictor in the directory `source`, or in the hub repository that `source` names."""
    directory = Path(source).expanduser()
    if hub.is_hub_id(source):
        patterns = [MANIFEST_FILE, f"{WEIGHTS_DIRECTORY}/*", f"{ENCODERS_DIRECTORY}/*"]
        directory = hub.download_files(str(source), patterns, revision)
    elif not directory.is_dir():
        raise InputError(f"There is no directory {directory}.")
    if not (directory / MANIFEST_FILE).is_file():
        raise InputError(
            f"{source} is not a stancelab model: it has no {MANIFEST_FILE}. "
            "`stancelab export RUN OUTPUT_DIRECTORY` writes one from any trained run."
        )
    return read_manifest(directory)


def save_predictor(predictor: Predictor, output_directory: Path) -> list[Path]:
    """Write `predictor` to a directory that is new, empty or an earlier export, and return the written files.

    An earlier export is replaced only after the new one is complete. Other files beside it, such as `.git`, are kept.
    """
    _check_output_directory(output_directory)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    parent = output_directory if output_directory.is_dir() else output_directory.parent
    with tempfile.TemporaryDirectory(prefix=".stancelab-", dir=parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "export")
        with open_temporary_cache() as cache:
            _write_export(predictor, staging_directory, cache)
        files = sorted(path.relative_to(staging_directory) for path in staging_directory.rglob("*") if path.is_file())
        output_directory.mkdir(exist_ok=True)
        for name in EXPORT_ENTRIES:
            if (output_directory / name).exists():
                (output_directory / name).rename(Path(temporary_directory, name))
            if (staging_directory / name).exists():
                (staging_directory / name).rename(output_directory / name)
    return [output_directory / file for file in files]


def is_redacted(provenance: ColumnProvenance) -> bool:
    """Return whether a local LLM generated the column, so that an export has omitted the LLM's path."""
    return provenance.llm_name.partition(":")[2] == REDACTED_MODEL


def _check_output_directory(directory: Path) -> None:
    check_writable(directory / MANIFEST_FILE)
    is_export = (directory / MANIFEST_FILE).is_file() and (directory / WEIGHTS_DIRECTORY).is_dir()
    if not is_export and any(directory.glob("[!.]*")):
        raise InputError(
            f"output_directory={directory} is not empty and is not an exported model. Name a new or empty directory."
        )


def _write_export(predictor: Predictor, directory: Path, cache: Cache) -> None:
    encoders = _ExportedEncoders(directory, cache)
    shared_locations: dict[str, str] = {}
    members = []
    for index, member in enumerate(predictor.members):
        sources = member.resolve_encoders(predictor.spec, predictor.encoder_digests, cache)
        locations = {role: encoders.add_encoder(role, source) for role, source in sources.items()}
        shared_locations |= {role: location for role, location in locations.items() if role not in member.fold_settings}
        settings = encoders.redact_settings(predictor.spec.with_settings(member.fold_settings).settings, locations)
        # A bundled encoder's config is redacted, so the digest of its directory replaces its checksums.
        checksums = {
            role: values
            for role, values in member.info.encoder_checksums.items()
            if role in locations and locations[role] not in encoders.bundled_locations
        }
        member = replace(
            member,
            info=member.info.model_copy(update={"encoder_checksums": checksums}),
            fold_settings=settings.model_dump(include=set(member.fold_settings)),
            fold_encoder_digests={
                role: encoders.digests[location] for role, location in locations.items() if role in member.fold_settings
            },
        )
        members.append(_save_member(member, directory / WEIGHTS_DIRECTORY / f"model-{index}.safetensors"))
    spec = replace(predictor.spec, settings=encoders.redact_settings(predictor.spec.settings, shared_locations))
    exported = replace(
        predictor,
        name=spec.name,
        spec=spec,
        members=members,
        encoder_digests={role: encoders.digests[location] for role, location in shared_locations.items()},
        provenance={
            column: _redact_provenance(provenance)
            for column, provenance in predictor.provenance.items()
            if column in spec.use
        },
    )
    write_manifest(exported, directory, encoders.bundled_locations)
    base_models = list(encoders.base_models.values())
    (directory / MODEL_CARD_FILE).write_text(format_model_card(exported, base_models), encoding="utf-8")


class _ExportedEncoders:
    """The encoders of an export. The location of one is its hub `ID@REVISION`, or its path inside the export."""

    def __init__(self, directory: Path, cache: Cache) -> None:
        self.directory, self.cache = directory, cache
        self.base_models: dict[str, BaseModelInfo] = {}
        self.digests: dict[str, str] = {}

    @property
    def bundled_locations(self) -> list[str]:
        return [model.location for model in self.base_models.values() if model.is_bundled]

    def add_encoder(self, role: str, source: str) -> str:
        """Add the encoder `source`, copying it if it is a local directory, and return its location."""
        if source not in self.base_models:
            digest = location = source
            if is_local := Path(source).is_dir():
                location = f"{ENCODERS_DIRECTORY}/{role}"
                if location in self.digests:  # Another fold has another encoder in this role.
                    location += f"-{len(self.digests)}"
                _copy_encoder(Path(source), self.directory / location)
                digest = compute_model_digest(str(self.directory / location), self.cache)
            self.digests[location] = digest
            self.base_models[source] = BaseModelInfo([], location, is_local, hub.read_license(source))
        model = self.base_models[source]
        if role not in model.roles:
            model.roles.append(role)
        return model.location

    def redact_settings(self, settings: Settings, locations: dict[str, str]) -> Settings:
        """Return `settings` without paths. An encoder without a location is never loaded, and gets its default."""
        defaults = {
            role: field.default if isinstance(field.default, str) else ""
            for role, field in type(settings).model_fields.items()
            if role.endswith("_encoder") and role not in locations and getattr(settings, role) not in ENCODERS
        }
        bundled = {role: location for role, location in locations.items() if location in self.bundled_locations}
        return settings.drop_input_files().model_copy(update=defaults | bundled)


def _save_member(member: Member, path: Path) -> Member:
    """Write the weights of `member` to `path`, with the default permissions that safetensors' own writer lacks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    member.check_weights()
    if isinstance(member.weights, Path):
        shutil.copyfile(member.weights, path)
    else:
        from safetensors.torch import save

        path.write_bytes(save({name: tensor.contiguous() for name, tensor in member.weights.items()}))
    return replace(member, weights=path, weights_checksum=member.weights_checksum or compute_file_checksum(path))


def _copy_encoder(source: Path, destination: Path) -> None:
    """Copy what transformers needs, and the licence. A trainer's files and a README can contain paths and examples."""
    destination.mkdir(parents=True)
    weight_pattern = "model*.safetensors*" if any(source.glob("model*.safetensors")) else "pytorch_model*"
    for pattern in (weight_pattern, "LICENSE*", *ENCODER_FILE_PATTERNS):
        for file in filter(Path.is_file, source.glob(pattern)):
            shutil.copyfile(file, destination / file.name)
    for file in destination.glob("*config.json"):
        config = orjson.loads(file.read_bytes())
        if (redacted := _redact_config(config)) != config:
            file.write_bytes(orjson.dumps(redacted, option=orjson.OPT_INDENT_2))


def _redact_config(config: Any) -> Any:
    """Return a transformers configuration without the keys in which transformers records where it was loaded from."""
    if not isinstance(config, dict):
        return config
    return {
        key: _redact_config(value)
        for key, value in config.items()
        if not key.endswith(("name_or_path", "_file", "cache_dir"))
    }


def _redact_provenance(provenance: ColumnProvenance) -> ColumnProvenance:
    engine, _, model = provenance.llm_name.partition(":")
    llm_settings = provenance.llm_settings
    if hub.is_local_path(model):
        llm_settings = llm_settings | {"name": f"{engine}:{REDACTED_MODEL}"}
    return replace(provenance, llm_settings=llm_settings, prompt_name=Path(provenance.prompt_name).stem)
