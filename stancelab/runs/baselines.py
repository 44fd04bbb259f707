"""The majority baselines, which every comparison shows beside its systems."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from stancelab.runs.run import Run
from stancelab.runs.systems import ScoredSystem

OVERALL_NAME = "majority class"
PER_TARGET_NAME = "majority class of each target"


def create_majority_baselines(runs: Sequence[Run]) -> list[Run]:
    """Predict the most frequent train label on the rows of `runs`: overall and, if there are several, for each target.

    The counts are those of the run with the most train rows, and a target without any gets the overall label. If no
    run recorded train rows, the scored rows are counted, and the names say so. The results exist only in memory.
    """
    run = max(runs, key=count_recorded_train_rows)
    counts = {target: Counter(label_counts) for target, label_counts in run.system.train_label_counts.items()}
    suffix = "" if counts else f" (from {run.record.data.split} rows)"
    counts = counts or {target: Counter(labels) for target, labels in run.rows.groupby("target")["label"]}
    overall_label = _get_majority_label(sum(counts.values(), Counter[str]()))
    target_labels = {target: _get_majority_label(label_counts) for target, label_counts in counts.items()}
    predictions = {OVERALL_NAME: [overall_label] * len(run.rows)}
    if len(counts) > 1:
        predictions[PER_TARGET_NAME] = [target_labels.get(target, overall_label) for target in run.rows["target"]]
    return [_create_constant_run(run, name + suffix, labels) for name, labels in predictions.items()]


def count_recorded_train_rows(run: Run) -> int:
    """Return the number of rows in the run's `train_label_counts`."""
    return sum(sum(label_counts.values()) for label_counts in run.system.train_label_counts.values())


def _get_majority_label(label_counts: Counter[str]) -> str:
    """Return the most frequent label. A tie goes to the first in alphabetical order."""
    return max(sorted(label_counts), key=label_counts.__getitem__)


def _create_constant_run(template: Run, name: str, labels: list[str]) -> Run:
    system = ScoredSystem(train_label_counts=template.system.train_label_counts)
    run = replace(template, record=template.record.model_copy(update={"name": name, "system": system}))
    run.rows, run.predictions = template.rows, pd.DataFrame({"key": template.rows["key"], "prediction": labels})
    return run
