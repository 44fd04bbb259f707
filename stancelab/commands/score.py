"""The `score` command, which saves predictions from another system as a run."""

import os
from pathlib import Path
from typing import Unpack

import pandas as pd

from stancelab.data import Data, DataOptions, load
from stancelab.data.tables import read_table
from stancelab.runs.external import build_predictions
from stancelab.runs.layout import get_run_directory
from stancelab.runs.run import Run
from stancelab.runs.store import count_labels_by_target, save_run
from stancelab.runs.systems import ScoredSystem
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike, compute_digest


def score(
    data: Data,
    file: PathLike | pd.DataFrame | None = None,
    *,
    name: str,
    prediction: str = "prediction",
    runs: PathLike = "runs",
    **data_options: Unpack[DataOptions],
) -> Run:
    """Evaluate predictions from another system on the test rows, and save them as a run.

    Args:
        data: The labelled posts.
        file: A table with `id` and `prediction`. It also needs `target` if an ID has several targets, and may have a
            `p_LABEL` column for each label. If None, the predictions are a column of `data`.
        name: The system's name in comparisons.
        prediction: The column of predictions. A cell is a label or an LLM's reply, or is blank for an abstention.
        runs: The directory under which the run is saved.
        **data_options: The options of `stancelab.load`.

    Returns:
        The saved run.

    Example:
        >>> stancelab.score("posts.csv", "predictions.csv", name="keyword baseline").metrics["macro_f1"]
    """
    if not name.strip():
        raise InputError(f"--name must not be blank; got {name!r}.")
    if not isinstance(file, str | os.PathLike | pd.DataFrame | None):
        raise InputError(f"file must be a path or a DataFrame with the column `id`; got a {type(file).__name__}.")
    posts, column = load(data, **data_options), prediction.strip().casefold()
    test = posts.require_split("test")
    table = read_table(Path(file), {"id", column}) if isinstance(file, str | os.PathLike) else file
    predictions = build_predictions(posts, table, column)
    digest = compute_digest([name, test.compute_fingerprint(), predictions.sort_values("key").to_csv(index=False)])
    system = ScoredSystem(train_label_counts=count_labels_by_target(posts.select_labelled("train")))
    return save_run(get_run_directory(runs, name, digest), name, system, test, predictions)
