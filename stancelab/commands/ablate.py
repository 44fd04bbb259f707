"""The `ablate` command, which trains on the same rows and seeds with and without a factor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from stancelab.cache import Cache
from stancelab.commands.ablation_arms import create_arms, create_control_arms, resolve_factor_column
from stancelab.commands.training.job import TrainingJob
from stancelab.commands.training.plan import TrainingPlan
from stancelab.data import Data, DataOptions, load
from stancelab.evaluation.metrics import get_metric_names
from stancelab.evaluation.significance import PairedTestResult
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.spec import ModelSpec, Seeds, parse_seeds
from stancelab.reporting.findings import describe_paired_test, describe_unchanged_arm
from stancelab.runs.comparison import Leaderboard, add_baselines, build_leaderboard
from stancelab.runs.contrasts import Contrasts
from stancelab.runs.description import list_input_columns
from stancelab.runs.layout import get_ablation_path, get_probability_columns
from stancelab.runs.record import AblationRecord, write_ablation_record
from stancelab.runs.run import Run
from stancelab.runs.summary import RunSummary
from stancelab.runs.systems import ModelSystem
from stancelab.utils.errors import InputError, format_list, get_by_name
from stancelab.utils.files import PathLike, compute_digest


@dataclass
class AblateResult:
    """The scores of an ablation's arms, and the tests of the first arm against each other one."""

    factor: str
    arms: list[RunSummary] = field(repr=False)
    leaderboard: Leaderboard = field(repr=False)
    """The arms under their titles, with their tests and the majority baselines."""
    findings: list[str]
    """A sentence for each test: of the mean over targets if there are several, and otherwise of the pooled score."""
    unchanged_arms: list[str] = field(default_factory=list)
    """The titles of the arms whose models read the same inputs as the first arm's, or gave the same probabilities.
    Their tests are no evidence that the factor has no effect."""

    @property
    def tests(self) -> list[PairedTestResult]:
        """The tests of the pooled scores."""
        return self.leaderboard.tests

    @property
    def table(self) -> pd.DataFrame:
        """A row for each test of `findings`. `unchanged` is whether its second arm is one of `unchanged_arms`."""
        tests = self.leaderboard.leading_tests
        return pd.DataFrame(test.to_dict() | {"unchanged": test.second in self.unchanged_arms} for test in tests)

    def to_dict(self) -> dict[str, Any]:
        """Return what `ablate --json` prints."""
        return {
            "factor": self.factor,
            "arms": [arm.to_dict() for arm in self.arms],
            "baselines": [baseline.to_dict() for baseline in self.leaderboard.baselines],
            "tests": [test.to_dict() for test in self.tests],
            "target_mean_tests": [test.to_dict() for test in self.leaderboard.target_mean_tests],
            "findings": self.findings,
            "unchanged_arms": self.unchanged_arms,
        }


def ablate(
    data: Data,
    model: str = "auto",
    *,
    factor: str = "cot",
    controls: bool = False,
    use: str | Iterable[str] | None = None,
    seeds: Seeds = (1, 2, 3),
    control_seeds: Seeds | None = None,
    settings: Mapping[str, Any] | None = None,
    protocol: str = "pooled",
    metric: str = "macro_f1",
    skip_bad: bool = False,
    cache: PathLike = "cache",
    runs: PathLike = "runs",
    **data_options: Unpack[DataOptions],
) -> AblateResult:
    """Train a model with and without a factor, on the same rows and seeds, and test the differences.

    Each arm is saved as a run, and the tests are saved for `report`.

    Args:
        data: A table's path, a benchmark's name, a DataFrame or loaded posts.
        model: The name of a model.
        factor: `"cot"` for the rationale, any text column, a boolean or categorical setting, or `"SETTING=VALUE"`.
        controls: Whether to test the column also against another post's cell, its verdict alone, and its text with
            the verdict masked.
        use: The text columns that the model reads besides the post, or `"none"`. By default, the model's own.
        seeds: The seeds of each arm.
        control_seeds: The seeds of the control arms. By default, `seeds`.
        settings: The model's settings.
        protocol: `"pooled"`, `"per-target"` or `"unseen-target"`, as in `train`.
        metric: The metric that the paired tests compare.
        skip_bad: Whether to skip invalid rows, in every arm, instead of raising an error.
        cache: The cache directory.
        runs: The directory under which the runs are saved.
        **data_options: The options of `load`.

    Returns:
        The arms, starting with the one that has the factor, and a test and a sentence for each other arm.

    Example:
        >>> stancelab.ablate("posts.csv", "tmpt", factor="cot", controls=True).findings
    """
    posts = load(data, **data_options)
    get_by_name("metric", metric, dict.fromkeys(get_metric_names(posts.codebook.names)))
    spec = ModelSpec.create(model, use, settings, protocol).resolve_columns(posts.select_labelled())
    column = resolve_factor_column(spec, posts, factor)
    if controls and column is None:
        raise InputError(f"--controls requires --factor cot or a column; got the setting {factor}.")
    arms = create_arms(spec, posts, factor, column)
    reference = next(iter(arms.values()))
    posts = TrainingPlan.create(reference, posts, skip_bad).posts
    arm_seeds = dict.fromkeys(arms, parse_seeds(seeds))
    if controls and column:
        control_arms, posts = create_control_arms(reference, posts, column)
        arms |= control_arms
        arm_seeds |= dict.fromkeys(control_arms, parse_seeds(seeds if control_seeds is None else control_seeds))

    with Cache(cache) as open_cache:
        resources = SharedResources(open_cache)
        arm_runs = {
            title: TrainingJob(TrainingPlan(arm, posts), arm_seeds[title], resources, runs).run()
            for title, arm in arms.items()
        }
    return save_ablation(model, factor, arm_runs, metric, runs)


def save_ablation(model: str, factor: str, arm_runs: dict[str, Run], metric: str, runs: PathLike) -> AblateResult:
    """Test the first of `arm_runs`, which are keyed by title, against the others, and save the record under `runs`."""
    result = _compare_arms(factor, arm_runs, metric)
    directory_names = {title: run.directory.name for title, run in arm_runs.items()}
    write_ablation_record(
        AblationRecord(
            name=f"{model}: {factor}",
            arms=directory_names,
            tests=result.leaderboard.leading_tests,
            findings=result.findings,
            unchanged_arms=result.unchanged_arms,
        ),
        get_ablation_path(runs, f"{model}-{factor}", compute_digest([directory_names, metric])),
    )
    return result


def _compare_arms(factor: str, arm_runs: dict[str, Run], metric: str) -> AblateResult:
    reference_title, *other_titles = arm_runs
    contrasts = Contrasts([(reference_title, title) for title in other_titles])
    leaderboard = build_leaderboard(add_baselines(arm_runs), metric, contrasts)
    findings, unchanged_arms = [], []
    for test in leaderboard.leading_tests:
        runs = arm_runs[test.first], arm_runs[test.second]
        names, reader_count, model_count = _count_readers(*runs)
        if names and not reader_count:
            cause = f"every model excluded {format_list(names)}, so both arms read the same inputs"
        elif _have_same_probabilities(*runs):
            cause = "the factor changed nothing in what the models read or compute: their probabilities are identical"
        else:
            has_single_seed = any(len(run.system.seeds) == 1 for run in runs)
            caveat = f"only {reader_count} of {model_count} models kept {format_list(names)} as an input"
            findings.append(describe_paired_test(test, has_single_seed, caveat if reader_count < model_count else ""))
            continue
        findings.append(describe_unchanged_arm(test, cause))
        unchanged_arms.append(test.second)
    summaries = {summary.name: summary for summary in leaderboard.systems}
    arms = [replace(summaries[title], name=run.name) for title, run in arm_runs.items()]
    return AblateResult(factor, arms, leaderboard, findings, unchanged_arms)


def _count_readers(first: Run, second: Run) -> tuple[list[str], int, int]:
    """Return the inputs that only one run was offered, the number of models that kept one, and of those offered one."""
    offered = [{column.column: column.header for column in list_input_columns(run)} for run in (first, second)]
    headers, is_reader = [], []
    for run, own_inputs, other_inputs in zip((first, second), offered, offered[::-1], strict=True):
        assert isinstance(run.system, ModelSystem)
        if names := own_inputs.keys() - other_inputs.keys():
            headers += sorted(own_inputs[name] for name in names)
            is_reader += [
                not names.isdisjoint(unit.required_columns) or ("image" in names and unit.dataset_info.has_images)
                for unit in run.system.units
            ]
    return headers, sum(is_reader), len(is_reader)


def _have_same_probabilities(first: Run, second: Run) -> bool:
    """Return whether the runs have a seed in common, and give the same probabilities with each such seed."""
    merged = first.predictions.merge(second.predictions, on=["seed", "key"])
    first_values, second_values = (
        merged[[column + suffix for column in get_probability_columns(first.labels)]] for suffix in ("_x", "_y")
    )
    return len(merged) > 0 and np.array_equal(first_values, second_values)
