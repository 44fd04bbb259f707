"""Train a unit, which is one fold with one seed, and write its directory."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from stancelab.commands.training.plan import Fold
from stancelab.data.tables import write_table
from stancelab.fusion.integrity import check_file, check_weights, compute_file_checksum
from stancelab.fusion.records import TrainingCallback
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.spec import ModelSpec
from stancelab.runs.layout import (
    FEATURES_FILE,
    FOLD_COLUMN,
    PREDICTIONS_FILE,
    ROWS_FILE,
    WEIGHTS_FILE,
    get_probability_columns,
)
from stancelab.runs.migrations import has_explicit_groups
from stancelab.runs.record import UNIT_RESULT_FILE, read_unit_result, write_unit_result
from stancelab.runs.run import read_parquet
from stancelab.runs.systems import UnitResult
from stancelab.utils.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

CHECKPOINT_FILE = "checkpoint.safetensors"
FEATURE_ROW_COUNT = 200
"""The number of test rows whose features are stored, before and after training, for the report's t-SNE."""


class Unit(NamedTuple):
    """One fold with one seed. The name of its `directory` is the same in every run that contains it."""

    spec: ModelSpec
    encoder_digests: dict[str, str]
    fold: Fold
    seed: int
    directory: Path
    title: str
    """The system's name in the log."""
    keeps_features: bool
    saves_weights: bool = True


@dataclass(frozen=True)
class TrainedUnit:
    """The content of a unit's directory. It has no reference to the model, which can therefore be freed."""

    directory: Path
    result: UnitResult
    predictions: pd.DataFrame
    tensor_files: dict[str, dict[str, Tensor]]
    """The weights and the features, if they are stored, by file name."""

    def save(self) -> None:
        """Write the files. The result marks the unit as finished, so it comes last."""
        from stancelab.fusion.weights import save_tensors

        (self.directory / UNIT_RESULT_FILE).unlink(missing_ok=True)
        write_table(self.predictions, self.directory / PREDICTIONS_FILE)
        (self.directory / WEIGHTS_FILE).unlink(missing_ok=True)
        for name, tensors in self.tensor_files.items():
            save_tensors(tensors, self.directory / name)
        names = [PREDICTIONS_FILE, *self.tensor_files]
        checksums = {name: compute_file_checksum(self.directory / name) for name in names}
        write_unit_result(self.result.model_copy(update={"checksums": checksums}), self.directory)
        (self.directory / CHECKPOINT_FILE).unlink(missing_ok=True)


def train_unit(unit: Unit, resources: SharedResources, callback: TrainingCallback | None = None) -> TrainedUnit:
    """Train the unit's model, resuming from any checkpoint in its directory, and score it on the test rows."""
    import torch

    from stancelab.fusion.fitting import describe_hardware, fit_model

    spec, _, fold, seed, directory, title, keeps_features, saves_weights = unit
    train, dev, test = fold.select_splits()
    fit = fit_model(
        spec.model,
        spec.settings,
        spec.use,
        train,
        dev,
        resources,
        seed=seed,
        test=test,
        feature_count=FEATURE_ROW_COUNT if keeps_features else 0,
        checkpoint_path=directory / CHECKPOINT_FILE,
        title=", ".join(filter(None, [title, fold.name, f"seed {seed}"])),
        callback=callback,
    )
    model, scores, labels = fit.model, fit.test_scores, train.codebook.names
    assert scores is not None
    predictions = pd.DataFrame(
        {
            "seed": seed,
            "key": test.rows["key"].tolist(),
            "prediction": np.array(labels)[scores.probabilities.argmax(axis=1)],
            **dict(zip(get_probability_columns(labels), scores.probabilities.T, strict=True)),
            **scores.details,
            **({} if fold.index is None else {FOLD_COLUMN: fold.index}),
        }
    )
    device, precision = describe_hardware(spec.settings)
    result = UnitResult(
        directory_name=directory.name,
        target=fold.target,
        fold_index=fold.index,
        seed=seed,
        dataset_info=model.info,
        required_columns=model.required_columns,
        best_epoch=fit.best_epoch,
        dev_macro_f1=fit.dev_macro_f1,
        history=fit.history,
        parameter_count=model.count_parameters(),
        seconds_per_post=fit.seconds_per_post,
        device=device,
        precision=precision,
    )
    tensor_files = {WEIGHTS_FILE: model.get_stored_tensors()} if saves_weights else {}
    if keeps_features:
        features = {"before": fit.initial_features, "after": scores.features}
        tensor_files[FEATURES_FILE] = {name: torch.tensor(array).half() for name, array in features.items()}
    return TrainedUnit(directory, result, predictions, tensor_files)


def check_unit(unit: Unit, directory: Path, require_weights: bool) -> None:
    """Raise an `InputError` unless `directory` has an intact result of `unit`."""
    checksums = read_unit_result(directory).checksums
    if require_weights:
        check_weights(directory / WEIGHTS_FILE, checksums.get(WEIGHTS_FILE))
    for name in checksums.keys() - {WEIGHTS_FILE}:
        check_file(directory / Path(name).name, checksums[name])
    if checksums:
        return
    keys = read_parquet(directory / PREDICTIONS_FILE).get("key", [])
    if sorted(keys) != sorted(unit.fold.select_splits().test.rows["key"]):
        raise InputError(f"{directory / PREDICTIONS_FILE} is damaged: its keys are not those of the test rows.")
    rows_path = directory.parent / ROWS_FILE
    if unit.spec.definition.describe_inputs and rows_path.exists() and has_explicit_groups(read_parquet(rows_path)):
        raise InputError(f"{directory} was trained with a `group` column, which the table no longer has.")


def link_unit(source: Path, destination: Path) -> None:
    """Share a finished unit with another run, by hard links where the file system has them. The result comes last."""
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir(parents=True)
    for file in sorted(source.glob("[!.]*"), key=lambda file: file.name == UNIT_RESULT_FILE):
        try:
            os.link(file, destination / file.name)
        except OSError:
            shutil.copy(file, destination)
