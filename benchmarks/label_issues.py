"""Flip 5% of a table's labels at random, and measure how well `train --cv-folds 5` lists the flipped rows.

    python -m benchmarks.label_issues tweet-stance:DIR --work DIR

The model is `auto` on a frozen MiniLM, and reads only the text and the target. A listed row whose original label is
wrong counts against the list, so its precision is a lower bound.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import stancelab
from benchmarks.common import create_parser, write_results

SETTINGS = {"text_encoder": "minilm", "sentence_encoder": "minilm", "tune_text": False}
FLIPPED_FRACTION = 0.05
FOLD_COUNT = 5
FLIP_SEEDS = (1, 2, 3)
LIST_LENGTHS = (50, 100, 200)


def flip_labels(table: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, set[str]]:
    """Return `table` with random rows given a random other label, and the IDs of those rows."""
    rng, (codes, labels) = np.random.default_rng(seed), pd.factorize(table["label"], sort=True)
    indices = rng.choice(len(table), round(FLIPPED_FRACTION * len(table)), replace=False)
    codes[indices] = (codes[indices] + rng.integers(1, len(labels), len(indices))) % len(labels)
    return table.assign(label=labels[codes]), set(table["id"].iloc[indices])


def measure_list(table: pd.DataFrame, seed: int, work_directory: Path) -> dict[str, float]:
    """Return the precision and recall of the list and of its first rows, beside those of a random list."""
    table, flipped_ids = flip_labels(table, seed)
    cache, runs = work_directory / "cache", work_directory / "runs"
    run = stancelab.train(table, settings=SETTINGS, cv_folds=FOLD_COUNT, save_weights=False, cache=cache, runs=runs)
    is_flipped = pd.read_csv(run.label_issues_path, dtype=str)["id"].isin(flipped_ids)
    return {
        "accuracy": float(run.metrics["accuracy"] or 0),
        "flipped_rows": len(flipped_ids),
        "listed_rows": len(is_flipped),
        "precision": is_flipped.mean(),
        "recall": is_flipped.sum() / len(flipped_ids),
        "chance_precision": len(flipped_ids) / len(table),
        "chance_recall": len(is_flipped) / len(table),
        **{f"precision_at_{length}": is_flipped[:length].mean() for length in LIST_LENGTHS},
        **{f"recall_at_{length}": is_flipped[:length].sum() / len(flipped_ids) for length in LIST_LENGTHS},
    }


def main() -> None:
    arguments = create_parser(__doc__, has_work_directory=True).parse_args()
    table = stancelab.load(arguments.data).select_labelled().rows[["id", "text", "target", "label"]]
    measurements = pd.DataFrame(measure_list(table, seed, arguments.work_directory) for seed in FLIP_SEEDS)
    summary = {"mean": measurements.mean().to_dict(), "sd": measurements.std().to_dict()}
    write_results("label_issues", {"settings": SETTINGS, "rows": len(table), "repeats": len(FLIP_SEEDS)} | summary)


if __name__ == "__main__":
    main()
