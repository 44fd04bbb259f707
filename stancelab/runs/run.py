"""A saved run. It is finished once its record exists, and reading it executes no code."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from stancelab.data.codebook import Codebook, normalize_label
from stancelab.data.columns import CONTEXT_COLUMN, list_declared_columns
from stancelab.evaluation.metrics import Metrics, average_metrics, compute_metrics
from stancelab.runs.layout import (
    FOLD_COLUMN,
    LABEL_ISSUES_FILE,
    PREDICTIONS_FILE,
    ROWS_FILE,
    SEEN_ROWS_FILE,
    get_probability_columns,
)
from stancelab.runs.migrations import upgrade_seen_rows, upgrade_test_rows
from stancelab.runs.record import RUN_RECORD_FILE, RunRecord, read_run_record
from stancelab.runs.systems import ModelSystem, System, TrainedSystem, UnitResult
from stancelab.utils.errors import InputError, format_list
from stancelab.utils.files import PathLike


def get_generated_columns() -> list[str]:
    """Return the names of the declared columns that an LLM generates."""
    return [name for name in list_declared_columns() if name != CONTEXT_COLUMN.name]


def select_generated_columns(columns: Iterable[str], provenance: Container[str]) -> list[str]:
    """Return those of `columns` that an LLM generates, by their name, such as `rationale_gpt4`, or their provenance."""
    prefixes = tuple(get_generated_columns())
    return [name for name in columns if name.startswith(prefixes) or name in provenance]


def read_parquet(path: Path) -> pd.DataFrame:
    """Read one of a run's tables, and raise an `InputError` if it is missing or corrupt."""
    try:
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def list_run_directories(runs: Path) -> list[Path]:
    """Return the directories of the finished runs directly under `runs`, sorted."""
    return sorted(path.parent for path in runs.glob(f"*/{RUN_RECORD_FILE}"))


def suggest_run_directories(path: Path) -> str:
    """Return a sentence, with a leading space, that lists the runs near `path`, or "" if there are none."""
    directories = {directory for runs in (path, path.parent, Path("runs")) for directory in list_run_directories(runs)}
    return f" Specify a run by its directory, such as {format_list(sorted(directories))}." if directories else ""


class PredictionTable:
    """The test `rows` and the `predictions` of a run, as arrays of label indices and probabilities."""

    def __init__(self, rows: pd.DataFrame, predictions: pd.DataFrame, labels: list[str]) -> None:
        label_index, shape = pd.Index(labels), (-1, len(rows))
        self.gold: np.ndarray = label_index.get_indexer(rows["label"])
        self.predicted: np.ndarray = label_index.get_indexer(predictions["prediction"].astype(object)).reshape(shape)
        stored = predictions.reindex(columns=get_probability_columns(labels)).to_numpy(float)
        self.probabilities: np.ndarray | None = None
        if not np.isnan(stored).all():
            self.probabilities = np.nan_to_num(stored, nan=1 / len(labels)).reshape(*shape, len(labels))

    def compute_seed_metrics(self, labels: list[str], row_indices: np.ndarray | slice = np.s_[:]) -> list[Metrics]:
        """Compute each seed's metrics on the rows at `row_indices`."""
        return [
            compute_metrics(
                self.gold[row_indices],
                predicted[row_indices],
                None if self.probabilities is None else self.probabilities[seed_index][row_indices],
                labels,
            )
            for seed_index, predicted in enumerate(self.predicted)
        ]

    def compute_metrics_without(self, labels: list[str], is_excluded: np.ndarray) -> Metrics | None:
        """Compute the mean metrics on the rows outside `is_excluded`, or return None if that is no row or every row."""
        if is_excluded.all() or not is_excluded.any():
            return None
        return average_metrics(self.compute_seed_metrics(labels, np.flatnonzero(~is_excluded)))


@dataclass
class Run:
    """A system's saved predictions and metrics on the test rows. It can be passed wherever a path is expected.

    Args:
        directory: The run's directory.
        record: The content of its `run.json`.
        labels: The label names, in the order of the label indices.

    Example:
        >>> run = stancelab.Run.open("runs/tmpt-0123456789")
        >>> run.metrics["macro_f1"]
    """

    directory: Path
    record: RunRecord = field(repr=False)
    labels: list[str] = field(repr=False)

    @classmethod
    def open(cls, directory: PathLike) -> Self:
        """Open the finished run in `directory`. A run that an earlier version saved is not modified."""
        path = Path(directory).expanduser()
        if not (path / RUN_RECORD_FILE).is_file():
            raise InputError(
                f"{path} is not a finished run: it has no {RUN_RECORD_FILE}.{suggest_run_directories(path)}"
            )
        record = read_run_record(path)
        return cls(path, record, record.codebook.names)

    def __fspath__(self) -> str:
        return str(self.directory)

    def __repr__(self) -> str:
        return f"Run(run={str(self.directory)!r}, name={self.name!r}, metrics={self.metrics!r})"

    def to_dict(self) -> dict[str, Any]:
        """Return what `train --json` and `score --json` print."""
        return {
            "run": str(self.directory),
            "name": self.name,
            "metrics": self.metrics,
            "leaked_rows": self.record.leaked_row_count,
            "metrics_without_leaks": self.record.metrics_without_leaks,
            "label_issues": str(path) if (path := self.label_issues_path) else None,
        }

    @property
    def run(self) -> Path:
        """The run's directory, under the name that every command's result gives it."""
        return self.directory

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def metrics(self) -> Metrics:
        """The metrics on the test rows, averaged over seeds."""
        return self.record.metrics

    @property
    def codebook(self) -> Codebook:
        return self.record.codebook

    @property
    def system(self) -> System:
        return self.record.system

    @property
    def is_cross_validated(self) -> bool:
        """Whether `rows` has every labelled row, each predicted by models that were not trained or tuned on it."""
        return isinstance(self.system, ModelSystem) and self.system.cv_fold_count is not None

    @property
    def label_issues_path(self) -> Path | None:
        """The CSV file of likely mislabelled rows, if this is a run of `train` with `cv_folds`."""
        has_issues = self.is_cross_validated and isinstance(self.system, TrainedSystem)
        return self.directory / LABEL_ISSUES_FILE if has_issues else None

    @property
    def generated_inputs(self) -> list[str]:
        """The columns that the run's models require and that an LLM generates, such as `rationale_gpt4`."""
        if not isinstance(self.system, ModelSystem):
            return []
        return select_generated_columns(self.system.required_columns, self.system.provenance)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The test rows, sorted by key."""
        return upgrade_test_rows(read_parquet(self.directory / ROWS_FILE))

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """For each seed in turn, a row for each of `rows`: `prediction` (null for an abstention) and probabilities."""
        return read_parquet(self.directory / PREDICTIONS_FILE)

    @cached_property
    def seen_rows(self) -> pd.DataFrame:
        """The `key`, `split`, `label` and `post` digest of each train and dev row of a run that contains models."""
        return upgrade_seen_rows(read_parquet(self.directory / SEEN_ROWS_FILE))

    @cached_property
    def _table(self) -> PredictionTable:
        return PredictionTable(self.rows, self.predictions, self.codebook.names)

    @property
    def gold(self) -> np.ndarray:
        """The gold label indices, shaped [rows]."""
        return self._table.gold

    @property
    def predicted(self) -> np.ndarray:
        """The predicted label indices, or -1 for an abstention, shaped [seeds, rows]."""
        return self._table.predicted

    @property
    def probabilities(self) -> np.ndarray | None:
        """Shaped [seeds, rows, labels], or None if no row has any. A row without any gets a uniform distribution."""
        return self._table.probabilities

    @property
    def group_indices(self) -> np.ndarray:
        """The index of each row's group, from 0."""
        indices: np.ndarray = pd.factorize(self.rows["unit"])[0]
        return indices

    def compute_seed_metrics(self, row_indices: np.ndarray | slice = np.s_[:]) -> list[Metrics]:
        """Compute each seed's metrics on the rows at `row_indices`, by default all."""
        return self._table.compute_seed_metrics(self.labels, row_indices)

    def compute_metrics_without(self, is_excluded: np.ndarray) -> Metrics | None:
        """Compute the mean metrics on the rows outside `is_excluded`, or return None if that is no row or every row."""
        return self._table.compute_metrics_without(self.labels, is_excluded)

    def get_test_mask(self, unit: UnitResult) -> np.ndarray:
        """Return which of `rows` the model of `unit` was tested on."""
        mask: np.ndarray = ((self.rows["target"] == unit.target) | (not unit.target)).to_numpy()
        if unit.fold_index is not None:
            mask = mask & (self.predictions[FOLD_COLUMN].to_numpy()[: len(mask)] == unit.fold_index)
        return mask

    def get_unit_directory(self, unit: UnitResult) -> Path:
        """Return the directory of `unit`, which is inside the run whatever path the record contains."""
        return self.directory / Path(unit.directory_name).name

    def extends(self, other: Run) -> bool:
        """Return whether this is the same training as `other`, with additional seeds or with a name that it lacks."""
        if not isinstance(self.system, TrainedSystem) or not self.system.includes(other.system):
            return False
        has_more_seeds = self.system.seeds != other.system.seeds
        if other.record.has_custom_name:
            return has_more_seeds and self.name == other.name
        return has_more_seeds or self.record.has_custom_name

    def with_label_names_of(self, other: Run) -> Self:
        """Return this run with the label names of `other`, which must have the same test rows."""
        names = {name: other.codebook.spellings.get(normalize_label(name), name) for name in self.codebook.names}
        names |= dict(zip(self.rows["label"], other.rows["label"], strict=True))
        return replace(self, labels=list(names.values()))
