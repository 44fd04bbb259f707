"""The list of likely mislabelled rows that a cross-validated run keeps."""

import numpy as np
import pandas as pd

from stancelab.data.posts import Posts
from stancelab.data.tables import write_table
from stancelab.evaluation.label_issues import find_label_issues
from stancelab.runs.layout import LABEL_ISSUES_FILE
from stancelab.runs.run import Run


def list_label_issues(run: Run) -> pd.DataFrame:
    """Return the likely mislabelled rows of a cross-validated `run`, the most likely first, indexed by key."""
    assert run.probabilities is not None
    probabilities = run.probabilities.mean(0)
    rows = run.rows.set_index("key")[["id", "target", "label", "text", "image"]]
    rows.insert(3, "prediction", np.array(run.labels)[probabilities.argmax(1)])
    rows.insert(4, "label_probability", probabilities[np.arange(len(rows)), run.gold].round(4))
    rows.insert(5, "prediction_probability", probabilities.max(1).round(4))
    return rows.iloc[find_label_issues(run.gold, probabilities)]


def save_label_issues(run: Run, posts: Posts) -> None:
    """Write `list_label_issues` into the run's directory, with the number of each row in the table `posts`."""
    issues = list_label_issues(run)
    issues.insert(0, "row", posts.rows.set_index("key")["row"].reindex(issues.index))
    write_table(issues.reset_index(drop=True), run.directory / LABEL_ISSUES_FILE)
