"""Leaderboards. Only runs with the same split, rows and labels are ranked together."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from stancelab.evaluation.significance import Average, PairedTestResult, run_paired_tests
from stancelab.runs.baselines import count_recorded_train_rows, create_majority_baselines
from stancelab.runs.contrasts import Candidates, Contrasts, resolve_contrasts
from stancelab.runs.description import find_differing_settings
from stancelab.runs.naming import get_unique_names, qualify_table_names
from stancelab.runs.run import Run
from stancelab.runs.summary import RunSummary, estimate_run_metrics, summarize_run
from stancelab.utils.errors import format_list, get_by_name
from stancelab.utils.files import PathLike

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Leaderboard:
    """The systems on one set of rows, best first by their leading score. `runs` is in the same order as `systems`."""

    data: str
    fingerprint: str
    split: str
    """The rows that were scored: `test`, `dev` or `labelled`. The attributes call them test rows in each case."""
    test_rows: int
    groups: int
    metric: str
    systems: list[RunSummary]
    baselines: list[RunSummary]
    """The majority baselines. They are not ranked, and are tested only in planned contrasts."""
    contrasts: Contrasts
    tests: list[PairedTestResult]
    """The tests of the pooled scores: of the planned contrasts, or else of all pairs."""
    target_mean_tests: list[PairedTestResult]
    """The same tests of the means over targets, if there are several targets."""
    runs: list[Run] = field(repr=False)
    leaked_rows: int = 0
    """The number of test rows that share a post, an image or a group, and a target, with a train or dev row."""

    @property
    def average(self) -> Average:
        """The average of the leading score, by which the systems are ranked."""
        return "target_mean" if self.systems[0].target_mean_intervals else "pooled"

    @property
    def leading_tests(self) -> list[PairedTestResult]:
        return self.target_mean_tests or self.tests

    @property
    def reference(self) -> str:
        """The name of the baseline of the planned contrasts, or else of the best system."""
        return self.contrasts.baseline or self.systems[0].name

    @property
    def runs_by_name(self) -> dict[str, Run]:
        return {summary.name: run for summary, run in zip(self.systems, self.runs, strict=True)}

    def select_reference_tests(self, tests: Sequence[PairedTestResult]) -> dict[str, PairedTestResult]:
        """Return those of `tests` that involve `reference`, by the other system's name."""
        return {
            test.second if test.first == self.reference else test.first: test
            for test in tests
            if self.reference in (test.first, test.second)
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the leaderboard as `--json` prints it."""
        return {
            "data": self.data,
            "fingerprint": self.fingerprint,
            "split": self.split,
            "test_rows": self.test_rows,
            "groups": self.groups,
            "leaked_rows": self.leaked_rows,
            "metric": self.metric,
            "average": self.average,
            "planned": bool(self.contrasts.pairs),
            "tests": [test.to_dict() for test in self.tests],
            "target_mean_tests": [test.to_dict() for test in self.target_mean_tests],
        }


def build_leaderboards(
    runs: Sequence[Run], metric: str, baseline: PathLike | None = None, contrasts: Sequence[Sequence[PathLike]] = ()
) -> list[Leaderboard]:
    """Build a leaderboard, ranked by `metric`, for each split and set of rows among `runs`. Test rows come first."""
    runs_by_rows = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.record.data.split != "test"):
        runs_by_rows[run.record.data.split, run.record.data.fingerprint].append(run)
    _warn_about_split_boards([comparable_runs[0] for comparable_runs in runs_by_rows.values()])
    boards = [add_baselines(_name_runs(comparable_runs)) for comparable_runs in runs_by_rows.values()]
    return [
        build_leaderboard(board, metric, board_contrasts)
        for board, board_contrasts in zip(boards, resolve_contrasts(boards, baseline, contrasts), strict=True)
    ]


def _warn_about_split_boards(first_runs: Sequence[Run]) -> None:
    counts = Counter((run.record.data.name, run.record.data.split, run.is_cross_validated) for run in first_runs)
    for (data_name, split, _), count in counts.items():
        if count > 1:
            logger.warning(
                f"The runs on {data_name} have {count} different sets of {split} rows or labels, as after --skip-bad, "
                "--limit or an edit. To rank them together, run them on one table, with invalid rows fixed or removed."
            )


def _name_runs(runs: Sequence[Run]) -> dict[str, Run]:
    # Label names come from the most descriptive codebook, so that `favor` is shown rather than `2`.
    reference = max(runs, key=lambda run: (run.codebook.is_self_describing, not run.codebook.inferred))
    runs = [run.with_label_names_of(reference) for run in qualify_table_names(runs)]
    return dict(zip(get_unique_names(runs), runs, strict=True))


def add_baselines(runs_by_name: Mapping[str, Run]) -> Candidates:
    """Return runs that have the same test rows, with their majority baselines."""
    baselines = create_majority_baselines(list(runs_by_name.values()))
    return Candidates(
        runs_by_name, {f"{run.name} (baseline)" if run.name in runs_by_name else run.name: run for run in baselines}
    )


def build_leaderboard(candidates: Candidates, metric: str, contrasts: Contrasts) -> Leaderboard:
    """Rank `candidates` by `metric`, and test `contrasts` as one family."""
    runs, all_runs = candidates.runs, {**candidates.runs, **candidates.baselines}
    estimates = dict(zip(all_runs, estimate_run_metrics(list(all_runs.values())), strict=True))
    pooled = {name: estimate.pooled for name, estimate in estimates.items()}
    target_means = {name: estimate.target_mean for name, estimate in estimates.items() if estimate.target_mean}
    ranking = sorted(runs, key=lambda name: -get_by_name("metric", metric, (target_means or pooled)[name]).value)
    pairs = contrasts.pairs or list(combinations(ranking, 2))

    settings = find_differing_settings(runs)
    is_leaked = np.any([run.rows["is_leaked"] for run in runs.values()], axis=0)
    summaries = {
        name: replace(
            summarize_run(run, name, estimates[name], settings.get(name, {})),
            metrics_without_leaks=run.compute_metrics_without(is_leaked),
        )
        for name, run in all_runs.items()
    }
    data = runs[ranking[0]].record.data
    return Leaderboard(
        data=f"{format_list(sorted({run.record.data.name for run in runs.values()}), 4)} #{data.fingerprint[:6]}",
        fingerprint=data.fingerprint,
        split=data.split,
        test_rows=data.test_row_count,
        groups=pooled[ranking[0]][metric].group_count,
        metric=metric,
        systems=[summaries[name] for name in ranking],
        baselines=[
            replace(summaries[name], run=None, train_rows=count_recorded_train_rows(run) or None)
            for name, run in candidates.baselines.items()
        ],
        contrasts=contrasts,
        tests=run_paired_tests(pairs, pooled, metric),
        target_mean_tests=run_paired_tests(pairs, target_means, metric, "target_mean") if target_means else [],
        runs=[runs[name] for name in ranking],
        leaked_rows=int(is_leaked.sum()),
    )
