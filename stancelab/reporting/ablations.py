"""The ablations that the report shows under a leaderboard."""

from typing import NamedTuple

from stancelab.evaluation.significance import PairedTestResult
from stancelab.reporting.tables import format_count
from stancelab.reporting.terms import format_score_title
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.record import AblationRecord
from stancelab.runs.run import Run
from stancelab.runs.store import find_ablations


class Ablation(NamedTuple):
    """An ablation, with the names that its arms have on a leaderboard."""

    heading: str
    details: str
    findings: list[str]
    tests: list[PairedTestResult]
    """The tests of the arms that the factor changed."""
    system_names: dict[str, str]
    """The name on the leaderboard of each arm, by the arm's title."""


def list_ablations(leaderboard: Leaderboard) -> list[Ablation]:
    """Return the ablations of which every arm is on `leaderboard`."""
    ablations = (_describe_ablation(record, leaderboard) for record in find_ablations(leaderboard.runs))
    return sorted(ablations, key=lambda ablation: ablation.heading)


def _describe_ablation(record: AblationRecord, leaderboard: Leaderboard) -> Ablation:
    arms = {title: _open_arm(directory_name, leaderboard) for title, directory_name in record.arms.items()}
    system_names = {title: _find_system_name(run, leaderboard) for title, run in arms.items()}
    test, other_count = record.tests[0], len(record.tests) - 1
    other_arms = f" and {format_count(other_count, 'other arm')}" if other_count else ""
    seeds = format_count(len(arms[test.first].system.seeds), "seed")
    return Ablation(
        heading=f'Ablation of {system_names[test.first]}: "{test.first}" against "{test.second}"{other_arms}',
        details=f"{format_score_title(test.metric, test.average)}, {seeds}",
        findings=record.findings,
        tests=[test for test in record.tests if test.second not in record.unchanged_arms],
        system_names=system_names,
    )


def _open_arm(directory_name: str, leaderboard: Leaderboard) -> Run:
    paths = (run.directory.parent / directory_name for run in leaderboard.runs)
    return Run.open(next(path for path in paths if path.exists()))


def _find_system_name(arm: Run, leaderboard: Leaderboard) -> str:
    """Return the name of `arm` itself or, if that is not on `leaderboard`, of the run that extends it."""
    runs = leaderboard.runs_by_name
    names = [name for name, run in runs.items() if run.directory.name == arm.directory.name]
    return names[0] if names else next(name for name, run in runs.items() if run.extends(arm))
