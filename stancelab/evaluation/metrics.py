"""Classification metrics. Labels are indices, and a prediction of -1 is an abstention, which counts as wrong."""

from collections.abc import Sequence

import numpy as np

from stancelab.data.hypotheses import AGAINST_LABELS, FAVOR_LABELS

type Metrics = dict[str, float | None]
"""Each metric by name. A metric is None where it is undefined, such as the AUC without probabilities."""

ABSTENTION = -1
CALIBRATION_BIN_COUNT = 10


def count_outcomes(
    gold: np.ndarray, predicted: np.ndarray, class_count: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """Count the true positives, predictions and gold rows of each class in each group, shaped [groups, 3, classes]."""
    offsets = (np.zeros_like(gold) if groups is None else groups) * class_count
    bin_count = int(offsets.max()) + class_count
    outcomes = (offsets + gold)[gold == predicted], (offsets + predicted)[predicted != ABSTENTION], offsets + gold
    return np.stack([np.bincount(bins, minlength=bin_count).reshape(-1, class_count) for bins in outcomes], 1)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(np.shape(numerator)), where=denominator > 0)


def compute_class_metrics(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Compute each class's precision, recall and F1 from counts shaped [..., 3, classes]."""
    true_positives, predicted, support = np.moveaxis(counts, -2, 0)
    return {
        "precision": _divide_or_zero(true_positives, predicted),
        "recall": _divide_or_zero(true_positives, support),
        "f1": _divide_or_zero(2 * true_positives, predicted + support),
    }


def find_polar_labels(labels: Sequence[str]) -> list[int]:
    """Return the indices of the favor and against labels, whose mean F1 is F_avg, or [] if either is ambiguous."""
    favor, against = (
        [index for index, label in enumerate(labels) if label.casefold() in spellings]
        for spellings in (FAVOR_LABELS, AGAINST_LABELS)
    )
    return favor + against if len(favor) == len(against) == 1 else []


def compute_count_metrics(counts: np.ndarray, labels: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Compute metrics from counts shaped [..., 3, classes]. Macro averages skip classes that never occur."""
    true_positives, predicted, support = np.moveaxis(counts, -2, 0)
    metrics = {"accuracy": _divide_or_zero(true_positives.sum(-1), support.sum(-1))}
    class_metrics = compute_class_metrics(counts)
    for average, weights in (("macro", (predicted + support) > 0), ("weighted", support)):
        for name, values in class_metrics.items():
            metrics[f"{average}_{name}"] = _divide_or_zero((values * weights).sum(-1), weights.sum(-1))
    if polar_labels := find_polar_labels(labels):
        metrics["f_avg"] = class_metrics["f1"][..., polar_labels].mean(-1)
    return metrics


def get_metric_names(labels: Sequence[str]) -> list[str]:
    """Return the names of the metrics by which systems with these `labels` can be ranked and tested."""
    return list(compute_count_metrics(np.zeros((3, len(labels))), labels))


def compute_roc_curve(is_positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the false and true positive rates at each threshold."""
    _, ranks = np.unique(-scores, return_inverse=True)
    false_positives, true_positives = (
        np.r_[0, np.bincount(ranks, mask).cumsum()] for mask in (~is_positive, is_positive)
    )
    return false_positives / false_positives[-1], true_positives / true_positives[-1]


def compute_weighted_auc(gold: np.ndarray, probabilities: np.ndarray) -> float | None:
    """Compute the one-vs-rest AUC, weighted by support. Return None if `gold` has only one class."""
    classes, support = np.unique(gold, return_counts=True)
    if len(classes) < 2:
        return None
    curves = (compute_roc_curve(gold == index, probabilities[:, index]) for index in classes)
    return float(np.average([np.trapezoid(tpr, fpr) for fpr, tpr in curves], weights=support))


def compute_calibration_curve(gold: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the row count, mean confidence and accuracy of each non-empty, equal-width bin of confidence."""
    confidence = probabilities.max(1)
    bins = np.minimum((confidence * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    is_occupied = np.bincount(bins) > 0
    row_counts, confidence_sums, correct_counts = (
        np.bincount(bins, weights)[is_occupied] for weights in (None, confidence, probabilities.argmax(1) == gold)
    )
    return row_counts, confidence_sums / row_counts, correct_counts / row_counts


def compute_metrics(
    gold: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray | None, labels: Sequence[str]
) -> Metrics:
    """Compute every metric for one seed's predictions."""
    counts = count_outcomes(gold, predicted, len(labels))[0]
    metrics: Metrics = {name: float(value) for name, value in compute_count_metrics(counts, labels).items()}
    metrics |= {"weighted_auc": None, "calibration_error": None, "abstentions": float((predicted == ABSTENTION).mean())}
    if probabilities is not None:
        row_counts, confidence, accuracy = compute_calibration_curve(gold, probabilities)
        metrics["weighted_auc"] = compute_weighted_auc(gold, probabilities)
        metrics["calibration_error"] = float(np.average(abs(confidence - accuracy), weights=row_counts))
    return metrics


def average_metrics(samples: Sequence[Metrics]) -> Metrics:
    """Average each metric over the `samples` (seeds or targets) in which it is defined."""
    defined = {name: [value for sample in samples if (value := sample.get(name)) is not None] for name in samples[0]}
    return {name: float(np.mean(values)) if values else None for name, values in defined.items()}
