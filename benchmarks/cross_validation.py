"""Ablate the components of `auto` by cross-validation over the train and dev rows. No test row is read.

    python -m benchmarks.cross_validation multiclimate:DIR --work DIR

No group is split between folds, and each fold holds out its own dev rows. An interrupted run resumes.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

import stancelab
from benchmarks.common import create_parser, write_results
from stancelab.data.identity import get_group_ids
from stancelab.evaluation.intervals import JackknifeEstimate, MetricEstimates, estimate_metrics
from stancelab.evaluation.significance import compute_difference
from stancelab.runs.run import Run

FOLD_COUNT = 3


class Variant(NamedTuple):
    """The arguments of `train`, and the columns that are shuffled between posts first."""

    model: str = "auto"
    use: str | None = None
    settings: dict[str, Any] | None = None
    shuffled_columns: tuple[str, ...] = ()


COMMON_VARIANTS = {
    "auto": Variant(),
    "without tuning": Variant(settings={"tune_text": False}),
    "without sentences": Variant(settings={"sentences": False}),
}
VARIANTS = {
    "multiclimate": COMMON_VARIANTS
    | {
        "without images": Variant(settings={"images": False}),
        "without columns": Variant(use="none"),
        "at the base size": Variant(settings={"text_encoder": "deberta", "lr_text": 1e-4}),
        "with other posts' images": Variant(shuffled_columns=("image",)),
        "concat": Variant(model="concat"),
    },
    "tweet-stance": COMMON_VARIANTS
    | {
        "without columns": Variant(use="none"),
        "with other posts' columns": Variant(shuffled_columns=("rationale", "verdict")),
    },
}
"""Each benchmark's variants. The first is the reference, from which the others' differences are computed."""
METRICS = {"multiclimate": "weighted_f1", "tweet-stance": "f_avg"}


def shuffle_columns(table: pd.DataFrame, columns: tuple[str, ...]) -> pd.DataFrame:
    """Return `table` with the cells of `columns` permuted between the posts of each target."""
    shuffled = table.groupby("target").sample(frac=1, random_state=0)
    shuffled.index = table.sort_values("target", kind="stable").index
    return table.assign(**shuffled[list(columns)])


def estimate_pooled_metrics(runs: list[Run], metric: str) -> MetricEstimates:
    """Estimate `metric` and the log loss over the held-out rows of all folds."""
    gold, predicted = np.hstack([run.gold for run in runs]), np.hstack([run.predicted for run in runs])
    groups = pd.factorize(pd.concat(run.rows["unit"] for run in runs))[0]
    losses = -np.log(np.hstack([run.probabilities for run in runs])[0, range(len(gold)), gold])
    replicates = (losses.sum() - np.bincount(groups, losses)) / (len(gold) - np.bincount(groups))
    return {
        metric: estimate_metrics(gold, predicted, groups, runs[0].labels)[metric],
        "log_loss": JackknifeEstimate(losses.mean(keepdims=True), replicates, len(gold), upper_bound=np.inf),
    }


def summarize_estimate(estimate: JackknifeEstimate, reference: JackknifeEstimate) -> dict[str, float]:
    if estimate is reference:
        return {"value": estimate.value}
    difference, low, high, p = compute_difference(estimate, reference)
    return {"value": estimate.value, "difference": difference, "low": low, "high": high, "p": p}


def main() -> None:
    parser = create_parser(__doc__, has_work_directory=True)
    parser.add_argument("--only", nargs="+", help="train only these variants, and write no results file")
    arguments = parser.parse_args()
    benchmark = arguments.data.partition(":")[0]
    posts = stancelab.load(arguments.data, split="train,dev")
    table, groups = posts.export(), get_group_ids(posts.rows).to_numpy()
    fold_splits = [
        np.where(table.index.isin(test_indices), "test", "train")
        for _, test_indices in GroupKFold(FOLD_COUNT).split(table, groups=groups)
    ]
    options = {
        "cache": arguments.work_directory / "cache",
        "runs": arguments.work_directory / "folds",
        "codebook": posts.codebook,
    }
    reference: MetricEstimates = {}
    results = {}
    for name in arguments.only or VARIANTS[benchmark]:
        model, use, settings, shuffled_columns = VARIANTS[benchmark][name]
        variant_table = shuffle_columns(table, shuffled_columns)
        runs = [
            stancelab.train(variant_table.assign(split=splits), model, use=use, settings=settings, **options)
            for splits in fold_splits
        ]
        estimates = estimate_pooled_metrics(runs, METRICS[benchmark])
        reference = reference or estimates
        results[name] = {metric: summarize_estimate(estimates[metric], reference[metric]) for metric in estimates}
        print(name, results[name], flush=True)
    if not arguments.only:
        write_results(f"cross_validation_{benchmark}", {"rows": len(table), "folds": FOLD_COUNT, **results})


if __name__ == "__main__":
    main()
