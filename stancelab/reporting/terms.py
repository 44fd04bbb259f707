"""The titles of the metrics, and the definitions that the report gives under its tables and figures."""

from collections.abc import Iterable

from stancelab.evaluation.significance import Average
from stancelab.runs.comparison import Leaderboard

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "weighted_f1": "Weighted F1",
    "f_avg": "F_avg",
    "macro_precision": "Macro P",
    "macro_recall": "Macro R",
    "weighted_precision": "Weighted P",
    "weighted_recall": "Weighted R",
    "weighted_auc": "AUC",
    "calibration_error": "ECE",
}
PRIMARY_METRICS = ("accuracy", "macro_f1", "weighted_f1")
LOW_POWER_CAVEAT = "with so few seeds or test groups, even a large difference could be missed"

DEFINITIONS = {
    "accuracy": "Accuracy is the share of rows that are labelled correctly.",
    "f1": "A class's F1 is the harmonic mean of its precision and recall, from 0 (worst) to 1.",
    "macro_f1": "Macro F1 is the mean of the classes' F1, so a rare class counts as much as a common one.",
    "weighted_f1": "Weighted F1 weights each class's F1 by its number of rows.",
    "f_avg": "F_avg is the mean F1 of the two classes for and against, without the neutral one.",
    "macro_precision": "Macro P is the mean over classes of precision, the share of its predictions that are correct.",
    "macro_recall": "Macro R is the mean over classes of recall, the share of its rows that are found.",
    "weighted_precision": "Weighted P weights each class's precision by its number of rows.",
    "weighted_recall": "Weighted R weights each class's recall by its number of rows.",
    "weighted_auc": "AUC, the area under the ROC curve, is 0.5 for random probabilities and 1 for perfect ones.",
    "calibration_error": "ECE, the expected calibration error, is the mean gap between confidence and accuracy; "
    "lower is better.",
    "average": "The mean over targets gives each target the same weight. A pooled score is computed on all rows at "
    "once, so it also rewards knowing each target's usual label.",
    "abstention": "No answer is the share of rows without a prediction, which count as wrong.",
    "group": "A group is a set of related rows, such as the copies of a post or the frames of a video. The 95% "
    "interval shows how much a score would vary with other groups and seeds.",
    "seed": "A seed is one random repetition of a training.",
    "p": "p is the probability of so large a difference between equally good systems; below 0.05 it is called "
    "significant. Holm's correction raises p to account for the number of tests.",
}


def define_terms(terms: Iterable[str]) -> str:
    """Return the `DEFINITIONS` of `terms`, each once."""
    return " ".join(DEFINITIONS[term] for term in dict.fromkeys(terms))


def format_score_title(metric: str, average: Average) -> str:
    """Return the title of `metric`, which says so if it is a mean over targets."""
    return METRIC_TITLES[metric] + (" averaged over targets" if average == "target_mean" else "")


def format_leading_title(leaderboard: Leaderboard) -> str:
    """Return the title of the score by which `leaderboard` is ranked."""
    if leaderboard.average == "pooled":
        return format_pooled_title(leaderboard, leaderboard.metric)
    return format_score_title(leaderboard.metric, leaderboard.average)


def format_pooled_title(leaderboard: Leaderboard, metric: str) -> str:
    """Return the title of `metric` on all rows, which says that it is pooled if they have several targets."""
    return METRIC_TITLES[metric] + ("" if len(leaderboard.systems[0].per_target) == 1 else " (pooled)")
