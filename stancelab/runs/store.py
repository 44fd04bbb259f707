"""Save runs in a runs directory, and find them there."""

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pandas as pd

from stancelab.data.identity import compute_post_digests, get_group_ids
from stancelab.data.posts import Posts
from stancelab.data.tables import write_table
from stancelab.evaluation.metrics import average_metrics
from stancelab.runs.layout import ABLATIONS_DIRECTORY, PREDICTIONS_FILE, ROWS_FILE, SEEN_ROWS_FILE
from stancelab.runs.record import (
    RUN_RECORD_FILE,
    AblationRecord,
    EvaluationData,
    RunRecord,
    read_ablation_record,
    read_run_record,
    write_run_record,
)
from stancelab.runs.run import (
    PredictionTable,
    Run,
    get_generated_columns,
    list_run_directories,
    suggest_run_directories,
)
from stancelab.runs.systems import ModelSystem, System
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike, check_writable

RECORDED_PACKAGES = ("stancelab", "torch", "transformers", "pandas", "numpy", "pillow", "openai", "vllm")
STANDARD_ROW_COLUMNS = ["key", "id", "text", "image", "image_digest", "context", "target", "label", "is_leaked"]


def check_runs_directory(runs: PathLike) -> None:
    """Raise an `InputError` if a run cannot be saved under `runs`."""
    check_writable(Path(runs).expanduser() / "run" / RUN_RECORD_FILE)


def parse_run_name(name: str) -> str:
    """Return the name that a user gave a run, on one line, or raise an `InputError` if it is blank."""
    if not name.strip():
        raise InputError(f"--name must not be blank; got {name!r}.")
    return " ".join(name.split())


def save_run(
    directory: Path,
    name: str,
    system: System,
    test: Posts,
    predictions: pd.DataFrame,
    *,
    has_custom_name: bool = False,
    split: str = "test",
) -> Run:
    """Evaluate `predictions` on the `test` posts, and save the run in `directory`.

    `predictions` has a row for each seed and test post, with `seed`, `key`, `prediction` and any probability columns.
    The name of a run on a sample of the table includes the `limit`, so that every table and figure shows it.
    """
    if test.limit and (suffix := f" (limit {test.limit})") not in name:
        name += suffix
    rows = _build_rows(test, system.use if isinstance(system, ModelSystem) else [])
    ids = dict(zip(rows["key"], rows["id"], strict=True))
    predictions = predictions.assign(id=predictions["key"].map(ids)).sort_values(["seed", "key"])
    write_table(rows, directory / ROWS_FILE)
    write_table(predictions, directory / PREDICTIONS_FILE)

    if system.seconds_per_post is None:
        with suppress(InputError):  # A rerun on cached replies measures no time, so it keeps any earlier measurement.
            system = system.model_copy(update={"seconds_per_post": read_run_record(directory).system.seconds_per_post})
    labels = test.codebook.names
    table, is_leaked = PredictionTable(rows, predictions, labels), rows["is_leaked"].to_numpy(bool)
    seed_metrics = table.compute_seed_metrics(labels)
    record = RunRecord(
        name=name,
        has_custom_name=has_custom_name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions=_get_package_versions(),
        data=EvaluationData(
            name=test.name,
            test_row_count=len(test),
            fingerprint=test.compute_fingerprint(),
            directory_name=test.source_file.directory_name if test.source_file else "",
            headers=test.headers,
            limit=test.limit,
            split=split,
        ),
        codebook=test.codebook,
        skipped_rows=list(test.skipped),
        metrics=average_metrics(seed_metrics),
        seed_metrics=seed_metrics,
        leaked_row_count=int(is_leaked.sum()),
        metrics_without_leaks=table.compute_metrics_without(labels, is_leaked),
        system=system,
    )
    write_run_record(record, directory)
    return Run.open(directory)


def save_seen_rows(directory: Path, posts: Posts) -> None:
    """Save what `Run.seen_rows` reads, for the train and dev rows among `posts`."""
    rows = posts.rows[posts.rows["split"] != "test"]
    write_table(rows[["key", "split", "label"]].assign(post=compute_post_digests(rows)), directory / SEEN_ROWS_FILE)


def count_labels_by_target(posts: Posts) -> dict[str, dict[str, int]]:
    """Return the `train_label_counts` of a system whose train rows are the labelled `posts`."""
    counts: dict[str, dict[str, int]] = {}
    for (target, label), count in posts.rows.groupby(["target", "label"]).size().items():
        counts.setdefault(target, {})[label] = count
    return counts


def find_runs(sources: PathLike | Sequence[PathLike]) -> list[Run]:
    """Open each source that is a run, and the runs under each other source.

    A run under a source is omitted if another run under that source extends it with additional seeds or a name.
    """
    runs_by_path: dict[Path, Run] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        path = Path(source).expanduser()
        directories = [path] if (path / RUN_RECORD_FILE).exists() else list_run_directories(path)
        if not directories:
            raise InputError(
                f"There is no run in {path}. `train`, `zeroshot` and `score` create runs."
                f"{suggest_run_directories(path)}"
            )
        runs = [Run.open(directory) for directory in directories]
        runs_by_path |= {run.directory.resolve(): run for run in runs if not any(other.extends(run) for other in runs)}
    return list(runs_by_path.values())


def find_ablations(runs: Sequence[Run]) -> list[AblationRecord]:
    """Return the ablations stored beside `runs` of which every arm is in `runs`, or is extended by a run in it."""
    paths = sorted({path for run in runs for path in (run.directory.parent / ABLATIONS_DIRECTORY).glob("*.json")})
    siblings = [
        Run.open(directory)
        for parent in {path.parents[1] for path in paths}
        for directory in list_run_directories(parent)
    ]
    included = {
        sibling.directory.name
        for sibling in siblings
        if any(run.directory.name == sibling.directory.name or run.extends(sibling) for run in runs)
    }
    return [record for record in map(read_ablation_record, paths) if set(record.arms.values()) <= included]


def _build_rows(test: Posts, input_columns: Sequence[str]) -> pd.DataFrame:
    """Return the test rows as they are stored, sorted by key. The stored column `unit` holds the group ID."""
    extra_columns = {
        column: test.get_column(column)
        for column in (*get_generated_columns(), *input_columns)
        if test.has_column(column) and column not in STANDARD_ROW_COLUMNS
    }
    return test.rows[STANDARD_ROW_COLUMNS].assign(unit=get_group_ids(test.rows), **extra_columns).sort_values("key")


def _get_package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in RECORDED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
