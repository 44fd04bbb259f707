"""The names of the directories and files under a runs directory."""

import re
from collections.abc import Sequence
from pathlib import Path

from stancelab.utils.files import PathLike

ROWS_FILE = "rows.parquet"
PREDICTIONS_FILE = "predictions.parquet"
SEEN_ROWS_FILE = "seen.parquet"
WEIGHTS_FILE = "weights.safetensors"
FEATURES_FILE = "features.safetensors"
LABEL_ISSUES_FILE = "label_issues.csv"
FOLD_COLUMN = "cv_fold"
ABLATIONS_DIRECTORY = "ablations"
RESULTS_DIRECTORY = "results"
MAX_SLUG_LENGTH = 60


def get_run_directory(runs: PathLike, name: str, digest: str) -> Path:
    """Return the directory under `runs` for the system `name`, whose inputs have this `digest`."""
    slug = re.sub(r"[^A-Za-z0-9+.]+", "-", name).strip("-.")[:MAX_SLUG_LENGTH] or "run"
    return Path(runs).expanduser() / f"{slug}-{digest[:10]}"


def get_ablation_path(runs: PathLike, name: str, digest: str) -> Path:
    """Return the file under `runs` for the record of the ablation `name`, whose inputs have this `digest`."""
    stem = get_run_directory(Path(runs) / ABLATIONS_DIRECTORY, name, digest)
    return stem.with_name(f"{stem.name}.json")


def get_probability_columns(labels: Sequence[str]) -> list[str]:
    """Return the names of the columns that hold the probabilities of `labels`."""
    return [f"p_{label}" for label in labels]


def get_model_probability_columns(labels: Sequence[str]) -> list[str]:
    """Return the names of the columns in which a combined run keeps its model's own probabilities."""
    return [f"model_{column}" for column in get_probability_columns(labels)]
