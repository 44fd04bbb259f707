"""The sentences under a table of scores: how it was tested, and what would mislead its reader."""

from stancelab.data.checks import format_leakage
from stancelab.evaluation.metrics import find_polar_labels
from stancelab.reporting.tables import format_count, format_number
from stancelab.reporting.terms import LOW_POWER_CAVEAT, format_pooled_title
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.summary import MAX_TARGET_COUNT
from stancelab.runs.systems import ModelSystem, ZeroShotSystem
from stancelab.utils.errors import format_list


def describe_rows(leaderboard: Leaderboard) -> str:
    """Return the number and the split of the scored rows, such as `420 test rows in 10 groups`."""
    rows = format_count(leaderboard.test_rows, f"{leaderboard.split} row")
    return f"{rows} in {format_count(leaderboard.groups, 'group')}"


def describe_correction(leaderboard: Leaderboard) -> str:
    """Return the family of tests that Holm's correction covers."""
    if pairs := leaderboard.contrasts.pairs:
        return f"Holm's correction for {format_count(len(pairs), 'planned contrast')}"
    return "Holm's correction for all pairs"


def describe_spread(leaderboard: Leaderboard) -> str:
    """Return what ± means, or "" if no system has several seeds."""
    if not (seed_counts := sorted({summary.seeds for summary in leaderboard.systems} - {1})):
        return ""
    return f"± is the standard deviation over {' or '.join(map(str, seed_counts))} seeds."


def describe_baselines(leaderboard: Leaderboard) -> str:
    """Return the rows from which the majority baselines were taken."""
    if train_row_count := leaderboard.baselines[0].train_rows:
        return f"The majority class is the most frequent label in {format_count(train_row_count, 'train row')}."
    return "No run recorded train labels, so the majority class is that of the scored rows, which favours it."


def describe_absent_labels(leaderboard: Leaderboard) -> str:
    """Return the targets whose F_avg or macro average is distorted by a label without scored rows, or "" if none is."""
    run, is_f_avg = leaderboard.runs[0], leaderboard.metric == "f_avg"
    if leaderboard.average != "target_mean" or not (is_f_avg or leaderboard.metric.startswith("macro_")):
        return ""
    labels = run.codebook.names
    if is_f_avg:
        labels = [labels[index] for index in find_polar_labels(labels)]
    absences = [
        f"{target} has no {leaderboard.split} row labelled {' or '.join(absent_labels)}"
        for target, gold_labels in run.rows.groupby("target")["label"].agg(set).items()
        if (absent_labels := [label for label in labels if label not in gold_labels])
    ]
    effect = "for every system" if is_f_avg else "for a system that predicts it, and is omitted for the others"
    return f"{format_list(absences, 3, '; ')}. In that target, the label scores 0 {effect}." if absences else ""


def list_caveats(leaderboard: Leaderboard) -> list[str]:
    """Return a sentence for each reason why the scores of `leaderboard` could be misread."""
    sentences = _list_leakage_sentences(leaderboard)
    if any(run.is_cross_validated for run in leaderboard.runs):
        sentences.append("A cross-validated model predicts each row without having been trained or tuned on it.")
    elif leaderboard.split != "test":
        sentences.append(f"These scores are on the {leaderboard.split} rows, and are not test scores.")
    if not leaderboard.systems[0].per_target:
        target_count = leaderboard.runs[0].rows["target"].nunique()
        sentences.append(f"The {target_count:,} targets are more than {MAX_TARGET_COUNT}, so none is scored alone.")
    if absent_label_sentence := describe_absent_labels(leaderboard):
        sentences.append(absent_label_sentence)
    if any(len(run.system.seeds) == 1 for run in leaderboard.runs):
        sentences.append("With one seed, a model's interval excludes the variance of training.")
    if any(test.is_inconclusive for test in leaderboard.select_reference_tests(leaderboard.leading_tests).values()):
        sentences.append(f"Note that {LOW_POWER_CAVEAT}.")
    for name, run in leaderboard.runs_by_name.items():
        if isinstance(run.system, ModelSystem) and run.system.unused_inputs:
            sentences.append(f"{name} does not use: {', '.join(run.system.unused_inputs)}.")
        if isinstance(run.system, ZeroShotSystem) and (failures := run.system.failures):
            sentences.append(f"{name} is incomplete: {len(failures):,} request(s) failed, and count as wrong.")
    return sentences


def format_direction(difference: float) -> str:
    """Return whether the first system of a paired test with this `difference` scores `higher` or `lower`."""
    return "higher" if difference > 0 else "lower"


def join_sentences(*sentences: str) -> str:
    """Join those of `sentences` that are not empty."""
    return " ".join(filter(None, sentences))


def _list_leakage_sentences(leaderboard: Leaderboard) -> list[str]:
    if not leaderboard.leaked_rows:
        return []
    scores = [
        f"{summary.name} {format_number(summary.metrics_without_leaks.get(leaderboard.metric))}"
        for summary in leaderboard.systems
        if summary.metrics_without_leaks
    ]
    sentences = [format_leakage(leaderboard.leaked_rows, leaderboard.test_rows)]
    if scores:
        sentences.append(f"{format_pooled_title(leaderboard, leaderboard.metric)} without them: {'; '.join(scores)}.")
    return sentences
