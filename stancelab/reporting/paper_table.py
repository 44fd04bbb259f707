"""The table of a stance detection paper: groups of systems as rows, and targets as columns."""

from collections import defaultdict
from itertools import batched
from math import ceil

from stancelab.reporting import notes
from stancelab.reporting.tables import Table, format_mean, format_number
from stancelab.reporting.terms import METRIC_TITLES, define_terms, format_leading_title
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.run import Run
from stancelab.runs.summary import RunSummary
from stancelab.runs.systems import CombinedSystem, TrainedSystem, ZeroShotSystem

MAX_TARGETS_PER_TABLE = 5
FOOTNOTE_SYMBOLS = "†‡§¶"
GROUP_TITLES = (
    BASELINE_GROUP := "Majority baselines",
    SCORED_GROUP := "Scored predictions",
    LLM_GROUP := "Prompted LLMs",
    TRAINED_GROUP := "Trained on the posts",
    LLM_TEXT_GROUP := "Trained with LLM text",
    COMBINED_GROUP := "Combined with an LLM",
)

type _Cell = tuple[float | None, float | None]
"""A mean over seeds, and its standard deviation."""


def build_paper_tables(leaderboard: Leaderboard) -> list[Table]:
    """Build the table, or several if it would be too wide for a page. Each has the mean over all targets."""
    targets = list(leaderboard.systems[0].per_target) if leaderboard.average == "target_mean" else []
    if not targets:
        return [_build_table(leaderboard, (), "")]
    table_count = ceil(len(targets) / MAX_TARGETS_PER_TABLE)
    batches = list(batched(targets, ceil(len(targets) / table_count), strict=False))
    return [
        _build_table(leaderboard, batch, f" (part {number} of {len(batches)})" if len(batches) > 1 else "")
        for number, batch in enumerate(batches, 1)
    ]


def _build_table(leaderboard: Leaderboard, targets: tuple[str, ...], title_suffix: str) -> Table:
    metric, title = leaderboard.metric, METRIC_TITLES[leaderboard.metric]
    summaries, group_titles = _group_systems(leaderboard)
    marks, legend = _mark_significant_tests(leaderboard)
    cells = [_list_cells(summary, metric, targets) for summary in summaries]
    rows = [
        [summary.name, *(format_mean(*cell) for cell in row_cells)]
        for summary, row_cells in zip(summaries, cells, strict=True)
    ]
    for row in rows:
        row[1 + len(targets)] = marks[row[0]] + row[1 + len(targets)]
    table_names = leaderboard.data.rpartition(" #")[0]
    return Table(
        f"{title}{' by target' if targets else ''} on {table_names}: {notes.describe_rows(leaderboard)}{title_suffix}",
        ["System", *targets, "Mean", "Pooled"] if targets else ["System", format_leading_title(leaderboard)],
        rows,
        notes.join_sentences(
            "Mean is the mean over all targets, and Pooled is computed on all rows together." if targets else "",
            notes.describe_spread(leaderboard),
            legend,
            notes.describe_baselines(leaderboard),
            notes.describe_absent_labels(leaderboard),
        ),
        explanation=f"Each column but the last two scores the rows of one target. {define_terms([metric, 'average'])}",
        group_titles=group_titles,
        best_cells=_find_best_cells(cells),
    )


def _list_cells(summary: RunSummary, metric: str, targets: tuple[str, ...]) -> list[_Cell]:
    cells = [(summary.per_target[target][metric], summary.per_target_spread[target].get(metric)) for target in targets]
    scores = [summary.get_leading_score(metric), *([summary.get_pooled_score(metric)] if targets else [])]
    return [*cells, *((score.value, score.deviation) for score in scores)]


def _find_best_cells(cells: list[list[_Cell]]) -> set[tuple[int, int]]:
    """Return the indices in the table of each column's highest value, and of those that are printed like it."""
    return {
        (row_index, column_index)
        for column_index, column in enumerate(zip(*cells, strict=True), 1)
        for row_index, (value, _) in enumerate(column)
        if format_number(value) == format_number(max(other or 0 for other, _ in column))
    }


def _group_systems(leaderboard: Leaderboard) -> tuple[list[RunSummary], dict[int, str]]:
    """Return the systems in the order of their groups, and each group's title by the index of its first system."""
    groups: dict[str, list[RunSummary]] = {title: [] for title in GROUP_TITLES}
    groups[BASELINE_GROUP] += leaderboard.baselines
    for summary, run in zip(leaderboard.systems, leaderboard.runs, strict=True):
        groups[_get_group_title(run)].append(summary)
    summaries: list[RunSummary] = []
    titles = {}
    for title in filter(groups.get, groups):
        titles[len(summaries)] = title
        summaries += groups[title]
    return summaries, titles


def _get_group_title(run: Run) -> str:
    match run.system:
        case TrainedSystem():
            return LLM_TEXT_GROUP if run.generated_inputs else TRAINED_GROUP
        case CombinedSystem():
            return COMBINED_GROUP
        case ZeroShotSystem():
            return LLM_GROUP
    return SCORED_GROUP


def _mark_significant_tests(leaderboard: Leaderboard) -> tuple[defaultdict[str, str], str]:
    """Return each system's marks for the planned contrasts, or else the tests against the best, and their legend."""
    if leaderboard.contrasts.pairs:
        tests = [(test.first, test.second, test) for test in leaderboard.leading_tests]
        null_result = "No planned contrast is significant"
    else:
        reference_tests = leaderboard.select_reference_tests(leaderboard.leading_tests)
        tests = [(name, leaderboard.reference, test) for name, test in reference_tests.items()]
        null_result = "No system differs significantly from the best"
    marks, symbols = defaultdict[str, str](str), dict[str, str]()
    for name, other, test in tests:
        if test.is_significant:
            repetition_count, index = divmod(len(symbols), len(FOOTNOTE_SYMBOLS))
            direction = notes.format_direction(test.difference if name == test.first else -test.difference)
            symbol = FOOTNOTE_SYMBOLS[index] * (repetition_count + 1)
            marks[name] += symbols.setdefault(f"{direction} than {other}", symbol) + " "
    method = f"paired test, p < 0.05 with {notes.describe_correction(leaderboard)}"
    legend = "; ".join(f"{symbol} {outcome}" for outcome, symbol in symbols.items())
    return marks, f"{legend or null_result} ({method})." if tests else ""
