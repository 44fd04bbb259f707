"""The `compare` command, which ranks runs and tests their differences."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from stancelab.data.tables import format_csv
from stancelab.evaluation.significance import PairedTestResult
from stancelab.reporting.comparison_tables import build_comparison_tables
from stancelab.reporting.latex import format_latex
from stancelab.reporting.markup import format_markdown
from stancelab.runs.comparison import Leaderboard, build_leaderboards
from stancelab.runs.description import format_settings
from stancelab.runs.store import find_runs
from stancelab.runs.summary import RunSummary
from stancelab.utils.files import PathLike


@dataclass
class CompareResult:
    """A leaderboard for each set of test rows."""

    boards: list[Leaderboard] = field(repr=False)

    @property
    def systems(self) -> list[RunSummary]:
        """The systems of all leaderboards."""
        return [summary for leaderboard in self.boards for summary in leaderboard.systems]

    @property
    def baselines(self) -> list[RunSummary]:
        """The majority baselines of all leaderboards."""
        return [summary for leaderboard in self.boards for summary in leaderboard.baselines]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each system. `p_holm` is from its test against `p_reference`, the `baseline` or the best one."""
        return pd.DataFrame(
            _build_table_row(summary, leaderboard) for leaderboard in self.boards for summary in leaderboard.systems
        )

    def to_dict(self) -> dict[str, Any]:
        """Return what `compare --json` prints."""
        return {
            "systems": [summary.to_dict() for summary in self.systems],
            "baselines": [summary.to_dict() for summary in self.baselines],
            "boards": [leaderboard.to_dict() for leaderboard in self.boards],
        }

    def format_document(self, file_format: str, details: bool = False) -> str:
        """Return the comparison as `json`, `csv`, `markdown` or `latex`. `details` adds tables to the last two."""
        match file_format:
            case "json":
                return json.dumps(self.to_dict()) + "\n"
            case "csv":
                return format_csv(self.table)
            case "markdown":
                return format_markdown(build_comparison_tables(self.boards, details))
            case _:
                return format_latex(build_comparison_tables(self.boards, details, for_paper=True))

    def _repr_html_(self) -> str:
        return str(self.table.to_html(index=False, float_format="%.3f"))


def compare(
    runs: PathLike | Sequence[PathLike] = "runs",
    *,
    metric: str = "macro_f1",
    baseline: PathLike | None = None,
    contrasts: Sequence[Sequence[PathLike]] = (),
) -> CompareResult:
    """Rank runs beside the majority baselines, with confidence intervals and paired tests.

    With several targets, the mean over targets ranks the runs. Every pair of systems is tested, unless `baseline` or
    `contrasts` plans the tests. Holm's correction covers the pairs that are tested.

    Args:
        runs: One or more runs, or directories that contain runs.
        metric: The metric that ranks the runs and that the paired tests compare.
        baseline: The system to test every other one against, by its name or its run's directory.
        contrasts: The pairs of systems to test, each by its name or its run's directory.

    Returns:
        The leaderboards. Runs with different splits, rows or labels are on different leaderboards.

    Example:
        >>> stancelab.compare().table[["name", "accuracy", "macro_f1"]]
    """
    return CompareResult(build_leaderboards(find_runs(runs), metric, baseline, contrasts))


def _build_table_row(summary: RunSummary, leaderboard: Leaderboard) -> dict[str, Any]:
    def get_p_value(tests: Sequence[PairedTestResult]) -> float | None:
        test = leaderboard.select_reference_tests(tests).get(summary.name)
        return test.p_holm if test else None

    metric = leaderboard.metric
    row: dict[str, Any] = {"name": summary.name, "data": summary.data, "split": summary.split, "seeds": summary.seeds}
    if leaderboard.average == "target_mean":
        names = (f"{metric}_target_mean{suffix}" for suffix in ("", "_sd", "_low", "_high"))
        row |= zip(names, summary.get_leading_score(metric), strict=True)
        row["target_mean_p_holm"] = get_p_value(leaderboard.target_mean_tests)
    row |= summary.metrics | {"p_holm": get_p_value(leaderboard.tests), "p_reference": leaderboard.reference}
    row[f"{metric}_of_majority"] = max(baseline.get_pooled_score(metric).value for baseline in leaderboard.baselines)
    for name, (low, high) in summary.intervals.items():
        row |= {f"{name}_low": low, f"{name}_high": high}
    if summary.metrics_without_leaks:
        row[f"{metric}_without_leaks"] = summary.metrics_without_leaks.get(metric)
    return row | {
        **{f"{name}_sd": value for name, value in summary.spread.items()},
        "train_rows": summary.train_rows,
        "inputs": ", ".join(map(str, summary.inputs)),
        "differing_settings": format_settings(summary.differing_settings),
        "parameters": summary.parameters,
        "seconds_per_post": summary.seconds_per_post,
        "tokens_per_post": summary.tokens_per_post,
        **{f"f1 of {label}": metrics["f1"] for label, metrics in summary.per_class.items()},
        **{f"{metric} on {target}": metrics.get(metric) for target, metrics in summary.per_target.items()},
        "run": str(summary.run),
    }
