"""Results as sentences."""

from stancelab.evaluation.significance import PairedTestResult
from stancelab.reporting.notes import format_direction, join_sentences
from stancelab.reporting.tables import format_p_value
from stancelab.reporting.terms import LOW_POWER_CAVEAT, format_leading_title, format_score_title
from stancelab.runs.comparison import Leaderboard
from stancelab.utils.errors import format_list


def describe_leaderboard(leaderboard: Leaderboard) -> str:
    """Return which system is best, the outcome of the tests, and what the baselines score."""
    best, metric = leaderboard.systems[0], leaderboard.metric
    baseline_score = max(baseline.get_leading_score(metric).value for baseline in leaderboard.baselines)
    return join_sentences(
        f"{best.name} has the highest {format_leading_title(leaderboard)}, {best.get_leading_score(metric).value:.3f}.",
        _describe_tests(leaderboard),
        f"The best majority baseline scores {baseline_score:.3f}.",
    )


def _describe_tests(leaderboard: Leaderboard) -> str:
    if not (tests := leaderboard.leading_tests):
        return ""
    if leaderboard.contrasts.pairs:
        return _describe_contrasts(tests)
    tests = list(leaderboard.select_reference_tests(tests).values())
    if not (names := [test.second for test in tests if not test.is_significant]):
        return "It scores significantly higher than every other system."
    caveat = f"; but {LOW_POWER_CAVEAT}" if any(test.is_inconclusive for test in tests) else ""
    return f"There is no detectable difference between it and {format_list(names, 4)}{caveat}."


def _describe_contrasts(tests: list[PairedTestResult]) -> str:
    outcomes = [
        f"{test.first} scores {format_direction(test.difference)} than {test.second}"
        for test in tests
        if test.is_significant
    ]
    if not outcomes:
        return "No planned contrast is significant."
    return f"Significant planned contrasts ({len(outcomes)} of {len(tests)}): {format_list(outcomes, 4, '; ')}."


def describe_unchanged_arm(test: PairedTestResult, cause: str) -> str:
    """Return why the two arms of `test` have the same models, so that their scores say nothing about the factor."""
    return f'"{test.first}" against "{test.second}": not tested, because {cause}.'


def describe_paired_test(test: PairedTestResult, has_single_seed: bool = False, caveat: str = "") -> str:
    """Return the outcome of `test`. `has_single_seed` is whether either system was trained with only one seed."""
    details = [
        f"{test.difference:+.3f}, uncorrected 95% interval {test.low:+.3f} to {test.high:+.3f}, "
        f"corrected p {format_p_value(test.p_holm, '= ')}"
    ]
    if caveat:
        details.append(caveat)
    if has_single_seed:
        details.append("one seed, so the variance of training is not included")
    if test.is_inconclusive:
        details.append(LOW_POWER_CAVEAT)
    outcome = format_direction(test.difference) if test.is_significant else "no detectable difference in"
    title = format_score_title(test.metric, test.average)
    return f'"{test.first}" against "{test.second}": {outcome} {title} ({"; ".join(details)}).'
