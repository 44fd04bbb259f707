"""The one prediction for each post that the report shows for a system, and its confusion matrix."""

from typing import NamedTuple, Self

import numpy as np

from stancelab.runs.run import Run

NO_ANSWER = "(no answer)"


def compute_ensemble_predictions(run: Run) -> np.ndarray:
    """Return each row's predicted label index. With several seeds, their probabilities are averaged first."""
    predicted: np.ndarray = run.predicted[0]
    if len(run.predicted) > 1 and run.probabilities is not None:
        predicted = run.probabilities.mean(0).argmax(1)
    return predicted


def format_ensemble_name(name: str, run: Run) -> str:
    """Return `name`, and say so if `compute_ensemble_predictions` combines several seeds of `run`."""
    return f"{name}, ensemble of {len(run.predicted)} seeds" if len(run.predicted) > 1 else name


class ConfusionMatrix(NamedTuple):
    """The number of rows with each gold label and predicted label. `NO_ANSWER` is a column only if it occurs."""

    system: str
    title: str
    gold_labels: list[str]
    predicted_labels: list[str]
    counts: np.ndarray

    @classmethod
    def from_run(cls, name: str, run: Run) -> Self:
        counts = np.zeros((len(run.labels), len(run.labels) + 1), int)  # An abstention's index, -1, is the last column.
        np.add.at(counts, (run.gold, compute_ensemble_predictions(run)), 1)
        predicted_labels = [*run.labels, NO_ANSWER] if counts[:, -1].any() else run.labels
        title = format_ensemble_name(name, run)
        return cls(name, title, run.labels, predicted_labels, counts[:, : len(predicted_labels)])

    @property
    def proportions(self) -> np.ndarray:
        """Each count as a proportion of the rows with its gold label."""
        proportions: np.ndarray = self.counts / np.maximum(self.counts.sum(1, keepdims=True), 1)
        return proportions

    @property
    def error_count(self) -> int:
        return int(self.counts.sum() - self.counts.trace())
