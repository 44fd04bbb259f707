"""`bundle.json`, which describes a replication package, and the comparison of a rerun with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from stancelab.evaluation.metrics import Metrics
from stancelab.llm.identities import IdentityDigests
from stancelab.runs.run import Run
from stancelab.runs.systems import ModelSystem, Record, ZeroShotSystem
from stancelab.utils.errors import InputError, validate_fields
from stancelab.utils.files import read_json, write_json

BUNDLE_FORMAT = 1
MANIFEST_FILE = "bundle.json"
STUDY_FILE = "study.toml"
REPLIES_FILE = "replies.jsonl.gz"
SCORE_TOLERANCE = 0.0005
"""Scores match if they differ by less than this, which is half of the last digit that the tables show."""


class ExpectedSystem(Record):
    """A system's scores, and the software and hardware that produced them."""

    name: str = Field(alias="name")
    metrics: Metrics = Field(alias="metrics")
    environment: dict[str, str] = Field(alias="environment")
    """The library versions and, for a trained model, the digests of its encoders and its device and precision."""
    prompts: dict[str, str] = Field(alias="prompts")
    """The template of each generated input column, and that of a zero-shot system's `verdict`."""

    @classmethod
    def from_run(cls, run: Run) -> Self:
        environment, system = dict(run.record.versions), run.system
        prompts = {"verdict": system.prompt_text} if isinstance(system, ZeroShotSystem) else {}
        if isinstance(system, ModelSystem):
            prompts = {column: provenance.prompt_text for column, provenance in system.provenance.items()}
            unit = system.units[0]
            environment |= system.encoder_digests | {"device": str(unit.device), "precision": str(unit.precision)}
        return cls(name=run.name, metrics=run.metrics, environment=environment, prompts=prompts)


class BundleManifest(Record):
    """The content of `bundle.json`."""

    data_fingerprint: str = Field(alias="data_fingerprint")
    row_count: int = Field(alias="rows")
    llm_identities: list[IdentityDigests] = Field(alias="llm_identities")
    """The cache key component of each of the study's `llm_sections`."""
    systems: list[ExpectedSystem] = Field(alias="systems")
    """In the order in which the study saves its runs."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        if not (path := directory / MANIFEST_FILE).is_file():
            raise InputError(f"{directory} is neither an experiment file nor a bundle: it has no {MANIFEST_FILE}.")
        return validate_fields(cls, read_json(path, BUNDLE_FORMAT), f"Cannot read {path}")

    def write(self, directory: Path) -> None:
        write_json(directory / MANIFEST_FILE, {"format": BUNDLE_FORMAT} | self.model_dump(mode="json"))


@dataclass(frozen=True)
class ReplicatedScore:
    """A system's score in a bundle and in its rerun.

    Attributes:
        matches: Whether `metric`, accuracy, macro F1 and weighted F1 are all within `SCORE_TOLERANCE`.
        differences: The bundle's and the rerun's value of each library version, encoder or device that differs.
    """

    name: str
    metric: str
    expected: float | None
    actual: float | None
    matches: bool
    differences: dict[str, tuple[str, str]]

    @classmethod
    def compare_systems(cls, expected: ExpectedSystem, actual: ExpectedSystem, metric: str) -> Self:
        matches = all(
            abs((expected.metrics.get(name) or 0) - (actual.metrics.get(name) or 0)) < SCORE_TOLERANCE
            for name in (metric, "accuracy", "macro_f1", "weighted_f1")
        )
        differences = {
            name: (value, actual.environment[name])
            for name, value in expected.environment.items()
            if actual.environment.get(name, value) != value
        }
        return cls(actual.name, metric, expected.metrics.get(metric), actual.metrics[metric], matches, differences)

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "metric": self.metric,
            "expected": self.expected,
            "actual": self.actual,
            "matches": self.matches,
            "differences": self.differences,
        }
