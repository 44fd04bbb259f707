"""The `run` command, which executes an experiment file or reruns a bundle."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stancelab.commands.compare import CompareResult, compare
from stancelab.commands.report import write_results
from stancelab.commands.study.bundle_manifest import ReplicatedScore
from stancelab.commands.study.bundle_reader import Bundle
from stancelab.commands.study.bundle_writer import RecordingCache, check_bundle_directory, write_bundle
from stancelab.commands.study.experiment_file import Experiment
from stancelab.commands.study.experiment_requests import LLMSteps
from stancelab.commands.study.experiment_runner import ExperimentRunner, SystemRuns, load_experiment_posts
from stancelab.fusion.resources import SharedResources
from stancelab.llm.budget import Budget, Spending
from stancelab.runs.layout import RESULTS_DIRECTORY
from stancelab.runs.run import Run
from stancelab.utils.errors import InputError, StancelabError
from stancelab.utils.files import PathLike, check_writable

logger = logging.getLogger(__name__)


@dataclass
class RunResult(CompareResult):
    """The comparison of an experiment's systems, which is empty in a dry run.

    Attributes:
        plan: A line for each step, with the work that it had left at the start.
        failed: The number of LLM requests that failed. A rerun sends them again.
        spending: The billed tokens of all steps, and their cost.
        out: The directory of the tables and the report.
        bundle: The directory of the bundle that was written, if any.
        replication: If a bundle was rerun, each system's expected and actual score.
    """

    plan: list[str]
    failed: int = 0
    spending: Spending = field(default_factory=Spending)
    out: Path | None = None
    bundle: Path | None = None
    replication: list[ReplicatedScore] = field(default_factory=list)

    @property
    def scores_match(self) -> bool | None:
        """Whether every system of a bundle has its expected scores, or None if no bundle was rerun."""
        return all(score.matches for score in self.replication) if self.replication else None

    def to_dict(self) -> dict[str, Any]:
        """Return what `run --json` prints."""
        return super().to_dict() | {
            "plan": self.plan,
            "failed": self.failed,
            "cost": self.spending.cost,
            "out": str(self.out) if self.out else None,
            "bundle": str(self.bundle) if self.bundle else None,
            "scores_match": self.scores_match,
            "replication": [score.to_dict() for score in self.replication],
        }


def run(
    experiment: PathLike,
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    max_cost: float | None = None,
    bundle: PathLike | None = None,
    bundle_posts: bool = False,
    save_weights: bool = True,
    dry_run: bool = False,
    ray: str | None = None,
    cache: PathLike = "cache",
    runs: PathLike = "runs",
) -> RunResult:
    """Generate columns, train, combine and compare systems as a TOML file specifies, and write the tables and report.

    The whole file is validated before any work starts, and finished work is not repeated.

    Args:
        experiment: The path of the TOML file, or the directory of a bundle, which is rerun with no LLM.
        data: A table or a benchmark to read instead of the file's `data.path`.
        out: The directory for the tables, the figures and the report. By default, `results/NAME` under `runs`.
        max_cost: The maximum cost of all requests together. It overrides the file's `max_cost`.
        bundle: A new directory in which to write a replication package.
        bundle_posts: Whether that package includes the posts and their images.
        save_weights: Whether to save the trained weights, without which the runs cannot predict.
        dry_run: Whether to stop after validating the file and planning the work.
        ray: The address of a Ray cluster on which to generate and train.
        cache: The cache directory.
        runs: The directory under which the runs are saved.

    Returns:
        The plan, the leaderboard of the file's systems and, for a bundle, whether the `scores_match`.

    Example:
        >>> stancelab.run("study.toml").table[["name", "macro_f1"]]
    """
    path = Path(experiment).expanduser()
    output_directory = Path(out or Path(runs, RESULTS_DIRECTORY, path.resolve().stem)).expanduser()
    bundle_directory = Path(bundle).expanduser() if bundle else None
    _check_outputs(output_directory, bundle_directory, bundle_posts)
    source = Bundle(path) if path.is_dir() else None
    config = source.experiment if source else Experiment.read(path)
    if data:
        config.data.path = os.fspath(data)
    posts = source.load_posts() if source else load_experiment_posts(config)
    budget = Budget(cache_only=True) if source else Budget(config.max_cost if max_cost is None else max_cost)
    with RecordingCache(source.create_cache(cache) if source else cache) as open_cache:
        llm_steps = LLMSteps(config, open_cache, budget, runs, ray)
        runner = ExperimentRunner(llm_steps, posts, SharedResources(open_cache), save_weights)
        plan = runner.describe_plan()
        logger.info("\n  ".join(["Plan:", *plan]))
        if dry_run:
            return RunResult([], plan)
        with budget.track_spending() as spending:
            system_runs = runner.execute_plan()
        boards = _compare_systems(config, system_runs).boards
        result = RunResult(boards, plan, llm_steps.failure_count, spending, output_directory, bundle_directory)
        write_results(result, output_directory, cache=open_cache.directory)
        saved_runs = [Run.open(directory) for _, directory in system_runs]
        if bundle_directory:
            if result.failed:
                raise StancelabError(
                    f"A bundle needs every reply, and {result.failed:,} requests failed. Run it again."
                )
            write_bundle(bundle_directory, config, posts, open_cache, saved_runs, includes_posts=bundle_posts)
    result.replication = source.compare_scores(saved_runs) if source else []
    return result


def _check_outputs(output_directory: Path, bundle_directory: Path | None, bundle_posts: bool) -> None:
    check_writable(output_directory / "report.html")
    if bundle_directory:
        check_bundle_directory(bundle_directory)
        if output_directory.resolve().is_relative_to(bundle_directory.resolve()):
            raise InputError(f"--out {output_directory} must be outside the bundle, since the report contains posts.")
    elif bundle_posts:
        raise InputError("--bundle-posts needs --bundle OUTPUT_DIRECTORY.")


def _compare_systems(experiment: Experiment, system_runs: SystemRuns) -> CompareResult:
    """Compare the runs. A contrast refers to a run by its directory, and to a majority baseline by its name."""
    directories = dict(system_runs)
    return compare(
        [directory for _, directory in system_runs],
        metric=experiment.metric,
        baseline=directories.get(experiment.baseline, experiment.baseline) if experiment.baseline else None,
        contrasts=[[directories.get(name, name) for name in pair] for pair in experiment.contrasts],
    )
