"""One run's metrics with their uncertainty, as a row of a leaderboard or an arm of an ablation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from stancelab.data.provenance import ColumnProvenance, serialize_provenance
from stancelab.evaluation.intervals import MetricEstimates, estimate_metrics, estimate_target_means
from stancelab.evaluation.metrics import Metrics, average_metrics, compute_class_metrics, count_outcomes
from stancelab.runs.description import InputColumn, count_train_rows, get_input_provenance, list_input_columns
from stancelab.runs.run import Run
from stancelab.runs.systems import GridTrial, ModelSystem

MAX_TARGET_COUNT = 50
"""With more targets than this, metrics are not computed for each target."""


class RunEstimates(NamedTuple):
    """A run's jackknife estimates. `target_mean` is empty unless there are 2 to `MAX_TARGET_COUNT` targets."""

    pooled: MetricEstimates
    target_mean: MetricEstimates


class Score(NamedTuple):
    """A mean over seeds, with its standard deviation if there are several seeds, and its 95% confidence interval."""

    value: float
    deviation: float | None
    low: float
    high: float


@dataclass(frozen=True)
class RunSummary:
    """The metrics and costs of one system. The attributes are named as the keys of `--json`."""

    name: str
    run: Path | None
    """The run's directory, or None for a majority baseline."""
    data: str
    """The run's own table, with the start of the fingerprint of its test rows."""
    split: str
    """The rows that were scored: `test`, `dev` or `labelled`."""
    train_rows: int | None
    inputs: list[InputColumn]
    provenance: dict[str, ColumnProvenance]
    """The LLM, the prompt and the token counts of each input column that stancelab generated."""
    grid_trials: list[GridTrial]
    differing_settings: dict[str, Any]
    """The settings that differ from those of a system that it is compared with, or between its folds."""
    seeds: int
    metrics: Metrics
    """The means over seeds, on the rows of all targets pooled."""
    spread: dict[str, float]
    """The standard deviations over seeds. Empty for a single seed."""
    intervals: dict[str, tuple[float, float]]
    """The 95% confidence intervals."""
    per_class: dict[str, dict[str, float]]
    """For each label, its `precision`, `recall`, `f1` and `rows`."""
    per_target: dict[str, Metrics]
    per_target_spread: dict[str, dict[str, float]]
    target_mean: Metrics
    """The unweighted means of `per_target`."""
    target_mean_spread: dict[str, float]
    target_mean_intervals: dict[str, tuple[float, float]]
    """Empty for a single target."""
    parameters: int | None
    seconds_per_post: float | None
    tokens_per_post: float | None
    metrics_without_leaks: Metrics | None = None
    """The means on the test rows that are not leaked in any run of its leaderboard, if some but not all are."""

    def get_pooled_score(self, metric: str) -> Score:
        return Score(self.metrics[metric] or 0, self.spread.get(metric), *self.intervals[metric])

    def get_leading_score(self, metric: str) -> Score:
        """Return the mean over targets if there are several, and otherwise the pooled score."""
        if not self.target_mean_intervals:
            return self.get_pooled_score(metric)
        deviation = self.target_mean_spread.get(metric)
        return Score(self.target_mean[metric] or 0, deviation, *self.target_mean_intervals[metric])

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as `--json` prints it."""
        return {
            "name": self.name,
            "run": str(self.run) if self.run else None,
            "data": self.data,
            "split": self.split,
            "train_rows": self.train_rows,
            "inputs": [column.to_dict() for column in self.inputs],
            "provenance": serialize_provenance(self.provenance),
            "grid_trials": [trial.model_dump() for trial in self.grid_trials],
            "differing_settings": self.differing_settings,
            "seeds": self.seeds,
            "metrics": self.metrics,
            "spread": self.spread,
            "intervals": self.intervals,
            "per_class": self.per_class,
            "per_target": self.per_target,
            "per_target_spread": self.per_target_spread,
            "target_mean": self.target_mean,
            "target_mean_spread": self.target_mean_spread,
            "target_mean_intervals": self.target_mean_intervals,
            "parameters": self.parameters,
            "seconds_per_post": self.seconds_per_post,
            "tokens_per_post": self.tokens_per_post,
            "metrics_without_leaks": self.metrics_without_leaks,
        }


def estimate_run_metrics(runs: Sequence[Run]) -> list[RunEstimates]:
    """Apply the jackknife to `runs`, which have the same test rows, with the coarsest of their groupings."""
    groups = min((run.group_indices for run in runs), key=np.max)
    targets, target_names = pd.factorize(runs[0].rows["target"])
    has_target_mean = 1 < len(target_names) <= MAX_TARGET_COUNT
    return [
        RunEstimates(
            estimate_metrics(run.gold, run.predicted, groups, run.labels),
            estimate_target_means(run.gold, run.predicted, groups, targets, run.labels) if has_target_mean else {},
        )
        for run in runs
    ]


def summarize_run(run: Run, name: str, estimates: RunEstimates, differing_settings: dict[str, Any]) -> RunSummary:
    """Summarize `run` under the display `name`. `estimates` is its result from `estimate_run_metrics`."""
    seed_metrics_by_target = _compute_target_metrics(run)
    per_target = {target: average_metrics(seed_metrics) for target, seed_metrics in seed_metrics_by_target.items()}
    return RunSummary(
        name=name,
        run=run.directory,
        data=f"{run.record.data.name} #{run.record.data.fingerprint[:6]}",
        split=run.record.data.split,
        train_rows=count_train_rows(run),
        inputs=list_input_columns(run),
        provenance=get_input_provenance(run),
        grid_trials=run.system.grid_trials if isinstance(run.system, ModelSystem) else [],
        differing_settings=differing_settings,
        seeds=len(run.predicted),
        metrics=average_metrics(run.compute_seed_metrics()),
        spread=_compute_spread({metric: value.per_seed for metric, value in estimates.pooled.items()}),
        intervals={metric: value.compute_interval() for metric, value in estimates.pooled.items()},
        per_class=_compute_label_metrics(run),
        per_target=per_target,
        per_target_spread={
            target: _compute_spread({metric: [seed[metric] for seed in seed_metrics] for metric in estimates.pooled})
            for target, seed_metrics in seed_metrics_by_target.items()
        },
        target_mean=average_metrics(list(per_target.values())) if per_target else {},
        target_mean_spread=_compute_spread({metric: value.per_seed for metric, value in estimates.target_mean.items()}),
        target_mean_intervals={metric: value.compute_interval() for metric, value in estimates.target_mean.items()},
        parameters=run.system.parameter_count,
        seconds_per_post=run.system.seconds_per_post,
        tokens_per_post=run.system.tokens_per_post,
    )


def _compute_spread(seed_values: dict[str, Any]) -> dict[str, float]:
    """Compute the standard deviation of each metric that has a value for several seeds."""
    return {metric: float(np.std(values, ddof=1)) for metric, values in seed_values.items() if len(values) > 1}


def _compute_label_metrics(run: Run) -> dict[str, dict[str, float]]:
    counts = np.stack([count_outcomes(run.gold, predicted, len(run.labels))[0] for predicted in run.predicted])
    metrics = {name: values.mean(0) for name, values in compute_class_metrics(counts).items()}
    metrics["rows"] = np.bincount(run.gold, minlength=len(run.labels))
    return {
        label: {name: values[index].item() for name, values in metrics.items()}
        for index, label in enumerate(run.labels)
    }


def _compute_target_metrics(run: Run) -> dict[str, list[Metrics]]:
    row_indices = run.rows.groupby("target").indices
    if len(row_indices) > MAX_TARGET_COUNT:
        return {}
    return {target: run.compute_seed_metrics(indices) for target, indices in row_indices.items()}
