"""The figures of how systems err: confusion matrices, ROC and calibration curves, and t-SNE embeddings."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from safetensors.numpy import load_file

from stancelab.evaluation.metrics import compute_calibration_curve, compute_roc_curve
from stancelab.reporting.confusions import ConfusionMatrix
from stancelab.reporting.plotting import (
    MUTED_COLOR,
    TEXT_COLOR,
    Plot,
    add_legend,
    add_title,
    create_figure,
    get_style,
    wrap_label,
)
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.layout import FEATURES_FILE
from stancelab.runs.run import Run
from stancelab.runs.systems import TrainedSystem

ROC_POINT_COUNT = 200
MAX_ANNOTATED_CLASS_COUNT = 8
"""With more classes than this, a confusion matrix shows colours without counts."""
MIN_TSNE_ROW_COUNT = 4


def plot_confusion_matrix(matrix: ConfusionMatrix, file_stem: str) -> Plot:
    """Plot the counts of `matrix`, with colours normalized by gold label."""
    figure, (axes,) = create_figure(2.8)
    axes.pcolormesh(matrix.proportions, cmap="Blues", vmin=0, vmax=1)
    if len(matrix.gold_labels) <= MAX_ANNOTATED_CLASS_COUNT:
        for (row, column), count in np.ndenumerate(matrix.counts):
            color = "white" if matrix.proportions[row, column] > 0.55 else TEXT_COLOR
            axes.text(column + 0.5, row + 0.5, f"{count:,}", ha="center", va="center", color=color)
    for axis, labels in (axes.xaxis, matrix.predicted_labels), (axes.yaxis, matrix.gold_labels):
        axis.set_ticks(np.arange(len(labels)) + 0.5, [wrap_label(label, 16) for label in labels])
    axes.tick_params("x", labelrotation=30, labelrotation_mode="xtick")
    axes.set(xlabel="Predicted", ylabel="Gold", yinverted=True)
    axes.spines[:].set_visible(False)
    add_title(figure, matrix.title)
    return Plot(file_stem, f"The confusion matrix of {matrix.title}", figure)


def plot_roc_and_calibration(leaderboard: Leaderboard) -> list[Plot]:
    """Plot the support-weighted mean of the one-vs-rest ROC curves, and the calibration curve. Seeds are pooled."""
    if all(summary.metrics["weighted_auc"] is None for summary in leaderboard.systems):
        return []
    (roc_figure, (roc_axes,)), (calibration_figure, (calibration_axes,)) = create_figure(2.6), create_figure(2.6)
    roc_handles, calibration_handles = dict[str, Artist](), dict[str, Artist]()
    for index, (summary, run) in enumerate(zip(leaderboard.systems, leaderboard.runs, strict=True)):
        if run.probabilities is None or (auc := summary.metrics["weighted_auc"]) is None:
            continue
        gold, probabilities = np.tile(run.gold, len(run.predicted)), np.concatenate(list(run.probabilities))
        (roc_handles[f"{summary.name} (AUC {auc:.2f})"],) = roc_axes.plot(
            *_compute_weighted_roc_curve(gold, probabilities), markevery=0.2, **get_style(index)
        )
        _, confidence, accuracy = compute_calibration_curve(gold, probabilities)
        label = f"{summary.name} (ECE {summary.metrics['calibration_error']:.2f})"
        (calibration_handles[label],) = calibration_axes.plot(confidence, accuracy, **get_style(index))
    for axes in roc_axes, calibration_axes:
        axes.plot([0, 1], [0, 1], ":", color=MUTED_COLOR)
    roc_axes.set(title="ROC", xlabel="False positive rate", ylabel="True positive rate")
    calibration_axes.set(title="Calibration", xlabel="Confidence", ylabel="Accuracy")
    add_legend(roc_figure, roc_handles)
    add_legend(calibration_figure, calibration_handles)
    return [
        Plot("roc", "Each system's ROC curve", roc_figure),
        Plot("calibration", "Each system's accuracy against its confidence", calibration_figure),
    ]


def _compute_weighted_roc_curve(gold: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    false_positive_rates = np.linspace(0, 1, ROC_POINT_COUNT)
    classes, support = np.unique(gold, return_counts=True)
    class_curves = [
        np.interp(false_positive_rates, *compute_roc_curve(gold == index, probabilities[:, index])) for index in classes
    ]
    return np.r_[0, false_positive_rates], np.r_[0, np.average(class_curves, axis=0, weights=support)]


def plot_embeddings(leaderboard: Leaderboard) -> list[Plot]:
    """Plot a t-SNE embedding of each trained classifier's input features, before and after training."""
    runs = enumerate(leaderboard.runs_by_name.items(), 1)
    return list(filter(None, (_plot_embedding(name, run, f"embedding-{number}") for number, (name, run) in runs)))


def _plot_embedding(name: str, run: Run, file_stem: str) -> Plot | None:
    """Plot the first fold that has enough features. The features of different folds' models are not comparable."""
    if not isinstance(run.system, TrainedSystem):
        return None
    fold_count = len({unit.fold_name for unit in run.system.units})
    for unit in run.system.units:
        path, gold = run.get_unit_directory(unit) / FEATURES_FILE, run.gold[run.get_test_mask(unit)]
        if not path.exists() or len(gold) < MIN_TSNE_ROW_COUNT:
            continue
        features = load_file(path)
        gold = gold[: len(features["after"])]
        figure, subplots = create_figure(1.9, 2)
        for axes, stage in zip(subplots, ("before", "after"), strict=True):
            handles = _draw_embedding(axes, features[stage], gold, run.labels)
            axes.set(title=f"{stage.title()} training", xticks=[], yticks=[])
        model = f"; only the model for {unit.fold_name}, 1 of {fold_count}" if fold_count > 1 else ""
        title = f"{name} ({len(gold):,} of {len(run.gold):,} rows{model})"
        add_title(figure, title)
        add_legend(figure, handles)
        return Plot(file_stem, f"The features of {title}", figure)
    return None


def _draw_embedding(axes: Axes, features: np.ndarray, gold: np.ndarray, labels: list[str]) -> dict[str, Artist]:
    """Draw the points, and return the legend's handle of each label."""
    from sklearn.manifold import TSNE

    tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), init="random", max_iter=500, random_state=0)
    x, y = tsne.fit_transform(features.astype(np.float32)).T
    masks = {label: gold == labels.index(label) for label in sorted(labels)}
    return {
        label: axes.scatter(x[mask], y[mask], s=7, alpha=0.8, linewidths=0, **get_style(index))
        for index, (label, mask) in enumerate(masks.items())
    }
