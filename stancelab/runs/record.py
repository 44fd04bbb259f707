"""The versioned JSON records of runs, units and ablations, which are read and written only here."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson
from pydantic import Field

from stancelab.data.codebook import Codebook
from stancelab.evaluation.metrics import Metrics
from stancelab.evaluation.significance import PairedTestResult
from stancelab.runs import migrations
from stancelab.runs.migrations import Json
from stancelab.runs.systems import Record, System, UnitResult
from stancelab.utils.errors import InputError, validate_fields
from stancelab.utils.files import write_json

FORMAT = 2
RUN_RECORD_FILE = "run.json"
UNIT_RESULT_FILE = "result.json"


class EvaluationData(Record):
    """The table and the test rows on which a run was evaluated."""

    name: str = Field(alias="name")
    test_row_count: int = Field(alias="test_rows")
    fingerprint: str = Field(alias="fingerprint")
    """Runs with the same fingerprint have the same test rows and labels."""
    directory_name: str = Field(default="", alias="directory")
    """The name of the directory that contains the table, if it is a file."""
    headers: dict[str, str] = Field(default={}, alias="headers")
    """The table's own header for each column name."""
    limit: int | None = Field(default=None, alias="limit")
    """The `--limit` that selected a sample of the table's rows, if any."""
    split: str = Field(default="test", alias="split")
    """Which rows were scored: `test`, `dev`, or all that are `labelled`."""


class RunRecord(Record):
    """The content of `run.json`, where the keys of `system` are stored beside the others."""

    name: str = Field(alias="name")
    has_custom_name: bool = Field(default=False, alias="custom_name")
    """Whether the user chose `name`."""
    created: str = Field(alias="created")
    versions: dict[str, str] = Field(alias="versions")
    data: EvaluationData = Field(alias="data")
    codebook: Codebook = Field(alias="codebook")
    skipped_rows: list[str] = Field(alias="skipped")
    metrics: Metrics = Field(alias="metrics")
    """The metrics on the test rows, averaged over seeds."""
    seed_metrics: list[Metrics] = Field(alias="per_seed")
    leaked_row_count: int = Field(default=0, alias="leaked_rows")
    """The number of test rows that share a post, an image or a group, and a target, with a train or dev row."""
    metrics_without_leaks: Metrics | None = Field(default=None, alias="metrics_without_leaks")
    """The metrics on the other test rows. None if no row or every row is leaked."""
    system: System


class AblationRecord(Record):
    """The arms of an ablation and the tests between them."""

    name: str = Field(alias="name")
    arms: dict[str, str] = Field(alias="arms")
    """The name of each arm's run directory, by the arm's title."""
    tests: list[PairedTestResult] = Field(alias="tests")
    findings: list[str] = Field(alias="findings")
    unchanged_arms: list[str] = Field(default=[], alias="unchanged_arms")
    """The titles of the arms whose models are the same as the first arm's, so that their tests show nothing."""


def read_run_record(run_directory: Path) -> RunRecord:
    """Read the record of the run in `run_directory`."""
    path = run_directory / RUN_RECORD_FILE
    content = _read_content(path, migrations.upgrade_run)
    return _validate(RunRecord, content | {"system": content}, path)


def write_run_record(record: RunRecord, run_directory: Path) -> None:
    """Write `record`, which marks the run in `run_directory` as finished."""
    _write_content(record.model_dump(exclude={"system"}) | record.system.model_dump(), run_directory / RUN_RECORD_FILE)


def read_unit_result(unit_directory: Path) -> UnitResult:
    """Read the result of the unit in `unit_directory`."""
    path = unit_directory / UNIT_RESULT_FILE
    content = _read_content(path, migrations.upgrade_unit)
    return _validate(UnitResult, content | {"folder": unit_directory.name}, path)


def write_unit_result(result: UnitResult, unit_directory: Path) -> None:
    """Write `result`, which marks the unit in `unit_directory` as finished."""
    _write_content(result.model_dump(exclude={"directory_name"}), unit_directory / UNIT_RESULT_FILE)


def read_ablation_record(path: Path) -> AblationRecord:
    """Read the ablation record at `path`."""
    return _validate(AblationRecord, _read_content(path, migrations.upgrade_ablation), path)


def write_ablation_record(record: AblationRecord, path: Path) -> None:
    """Write `record` to `path`."""
    _write_content(record.model_dump(), path)


def _read_content(path: Path, upgrade: Callable[[Json], Json]) -> Json:
    """Return the JSON object at `path` in the current format. `upgrade` converts it from format 1."""
    try:
        content: Any = orjson.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict) or "format" not in content:
        raise InputError(f"Cannot read {path}: it is not a JSON object with the key 'format'.")
    if content["format"] == FORMAT:
        return content
    if content["format"] != 1:
        raise InputError(
            f"{path} has format {content['format']}, and this stancelab reads formats 1 to {FORMAT}. Upgrade stancelab."
        )
    try:
        return upgrade(content)
    except (KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path}: it is not a valid record of format 1 ({error!r}).") from None


def _validate[R: Record](record_class: type[R], content: Json, path: Path) -> R:
    return validate_fields(record_class, content, f"Cannot read {path}")


def _write_content(content: Json, path: Path) -> None:
    write_json(path, {"format": FORMAT} | content)
