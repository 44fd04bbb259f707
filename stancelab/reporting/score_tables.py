"""The tables of a leaderboard's scores and paired tests."""

from collections.abc import Sequence

from stancelab.evaluation.significance import PairedTestResult
from stancelab.reporting import notes
from stancelab.reporting.tables import Table, format_mean, format_number, format_p_value
from stancelab.reporting.terms import (
    METRIC_TITLES,
    PRIMARY_METRICS,
    define_terms,
    format_leading_title,
    format_pooled_title,
)
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.summary import RunSummary


def build_leaderboard_table(leaderboard: Leaderboard) -> Table:
    """Build the ranking above the majority baselines, with the primary metrics and the tests against the reference."""
    metric, contrasts = leaderboard.metric, leaderboard.contrasts
    has_target_mean = leaderboard.average == "target_mean"
    pooled_metrics = [name for name in dict.fromkeys([metric, *PRIMARY_METRICS]) if name != metric or has_target_mean]
    summaries = [*leaderboard.systems, *leaderboard.baselines]
    pooled_titles = [format_pooled_title(leaderboard, name) for name in pooled_metrics]
    header = ["System", format_leading_title(leaderboard), "95% interval", *pooled_titles, "No answer"]
    rows = [
        [
            summary.name,
            *_format_leading_score(summary, metric),
            *(format_number(summary.metrics[name]) for name in pooled_metrics),
            format_number(summary.metrics["abstentions"], ".0%"),
        ]
        for summary in summaries
    ]
    terms = ["f1", metric, *pooled_metrics, *(["average"] if has_target_mean else []), "abstention", "group", "seed"]
    test_note = ""
    if leaderboard.tests and (contrasts.baseline or not contrasts.pairs):
        tests = leaderboard.select_reference_tests(leaderboard.leading_tests)
        header.append("p")
        terms.append("p")
        for summary, row in zip(summaries, rows, strict=True):
            row.append(format_p_value(tests[summary.name].p_holm) if summary.name in tests else "")
        reference, correction = contrasts.baseline or "the first row", notes.describe_correction(leaderboard)
        test_note = f"p tests the first score against that of {reference}, with {correction}."
    return Table(
        f"{leaderboard.data}: {notes.describe_rows(leaderboard)}",
        header,
        rows,
        notes.join_sentences(
            "Intervals resample groups.",
            notes.describe_spread(leaderboard),
            test_note,
            notes.describe_baselines(leaderboard),
            *notes.list_caveats(leaderboard),
        ),
        explanation="The systems are ranked by the first score. The majority baselines show what can be scored "
        f"without reading the posts. {define_terms(terms)}",
        group_titles={len(leaderboard.systems): "Majority baselines"},
    )


def build_ablation_table(factor: str, arms: Sequence[RunSummary], leaderboard: Leaderboard) -> Table:
    """Build the table of each arm's score, above the majority baselines of the arms' `leaderboard`."""
    metric, summaries = leaderboard.metric, [*arms, *leaderboard.baselines]
    header = ["Arm", "Seeds", format_leading_title(leaderboard), "95% interval"]
    rows = [[arm.name, str(arm.seeds) if arm.run else "-", *_format_leading_score(arm, metric)] for arm in summaries]
    if leaderboard.average == "target_mean":
        header.append(format_pooled_title(leaderboard, metric))
        for summary, row in zip(summaries, rows, strict=True):
            row.append(format_number(summary.metrics[metric]))
    note = notes.join_sentences(notes.describe_spread(leaderboard), notes.describe_baselines(leaderboard))
    return Table(f"Ablation of {factor}", header, rows, note)


def _format_leading_score(summary: RunSummary, metric: str) -> tuple[str, str]:
    value, deviation, low, high = summary.get_leading_score(metric)
    return format_mean(value, deviation), f"{low:.2f} to {high:.2f}"


def build_test_tables(leaderboard: Leaderboard) -> list[Table]:
    """Build the table of the paired tests of the leading score, and then that of the pooled score if it differs."""
    tests_by_title = {
        format_leading_title(leaderboard): leaderboard.leading_tests,
        format_pooled_title(leaderboard, leaderboard.metric): leaderboard.tests,
    }
    return [
        Table(
            f"{'Planned contrasts' if leaderboard.contrasts.pairs else 'Paired tests'}: {title}",
            ["System", "Against", "Difference", "95% interval", "p", "p (Holm)"],
            list(map(_format_test, tests)),
            f"p (Holm) has {notes.describe_correction(leaderboard)}. The intervals are uncorrected.",
            text_column_count=2,
            explanation="A difference is the first system's score minus the second's on the same rows, so a positive "
            f"one favours the first. {define_terms(['p'])}",
        )
        for title, tests in tests_by_title.items()
        if tests
    ]


def _format_test(test: PairedTestResult) -> list[str]:
    difference, interval = f"{test.difference:+.3f}", f"{test.low:+.3f} to {test.high:+.3f}"
    return [test.first, test.second, difference, interval, format_p_value(test.p), format_p_value(test.p_holm)]


def build_secondary_metrics_table(leaderboard: Leaderboard) -> Table:
    """Build the table of the pooled metrics that the ranking omits."""
    summaries = [*leaderboard.systems, *leaderboard.baselines]
    metrics = [name for name in METRIC_TITLES if name not in PRIMARY_METRICS and name in summaries[0].metrics]
    return Table(
        "More metrics",
        ["System", *(format_pooled_title(leaderboard, name) for name in metrics)],
        [[summary.name, *(format_number(summary.metrics.get(name)) for name in metrics)] for summary in summaries],
        explanation=f"{define_terms(metrics)} AUC and ECE need probabilities, and a dash marks a system without any.",
    )


def build_class_table(leaderboard: Leaderboard) -> Table:
    """Build the table of each system's F1 on each class."""
    summaries = [*leaderboard.systems, *leaderboard.baselines]
    labels = list(dict.fromkeys(label for summary in summaries for label in summary.per_class))
    rows = [
        [summary.name, *(format_number(summary.per_class.get(label, {}).get("f1")) for label in labels)]
        for summary in summaries
    ]
    explanation = f"Each column shows how well the systems recognize one label, on all rows. {define_terms(['f1'])}"
    return Table("F1 by class", ["System", *labels], rows, explanation=explanation)
