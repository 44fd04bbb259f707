"""A simulated corpus with hidden labels, and raters who fill in its sheets."""

import numpy as np
import pandas as pd

from stancelab import merge_labels, sample_posts
from stancelab.data.tables import read_table, write_table

LABELS = ["against", "favor", "neutral"]


def create_corpus(row_count=1500, seed=0):
    """Return posts with a `truth` that depends on the platform, and predictions that are biased toward `neutral`."""
    rng = np.random.default_rng(seed)
    is_forum = rng.random(row_count) < 0.2
    truth = (rng.random((row_count, 1)) > np.where(is_forum[:, None], [0.7, 0.9], [0.25, 0.8])).sum(1)
    scores = np.exp(2.5 * np.eye(3)[truth] + rng.normal(size=(row_count, 3)) + [0, 0, 1.5])
    probabilities = pd.DataFrame(scores / scores.sum(1, keepdims=True), columns=LABELS)
    return pd.DataFrame(
        {
            "id": [f"p{seed}-{index}" for index in range(row_count)],
            "text": [f"{'abc'[label]} post {seed} {index}" for index, label in enumerate(truth)],
            "target": "trams",
            "platform": np.where(is_forum, "forum", "blog"),
            "date": rng.choice(["2024-02-10", "2024-03-10", "2024-04-10"], row_count),
            "truth": np.array(LABELS)[truth],
            "prediction": probabilities.idxmax(axis=1),
            **probabilities.add_prefix("p_"),
        }
    )


def fill_sheet(sheet, corpus, out, edit=lambda table: table):
    """Write a copy of `sheet` with the true labels, after `edit` has changed it."""
    table = read_table(sheet).reset_index(drop=True)
    write_table(edit(table.assign(label=table["id"].map(corpus.drop_duplicates("id").set_index("id")["truth"]))), out)
    return out


def annotate(corpus, sample_size, edit=lambda table: table, **options):
    """Return `corpus` after one rater has labelled a sample of it."""
    sheet = sample_posts(corpus, sample_size, "sheet.csv", **options).out
    return merge_labels(corpus, fill_sheet(sheet, corpus, sheet.with_stem("ann"), edit)).table
