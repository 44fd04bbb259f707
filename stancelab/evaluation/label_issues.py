"""Find likely mislabelled rows from out-of-fold probabilities, by confident learning (Northcutt et al., 2021)."""

import numpy as np


def find_label_issues(gold: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that are likely mislabelled, the most likely first.

    A row qualifies if another label is the most probable, and is at least as probable as that label is on average in
    the rows that have it. Rows are ranked by the probability of their own label, relative to its average. A model
    that predicts one label for every row is no evidence against any label, so no row qualifies then.

    Args:
        gold: The label indices, shaped [rows].
        probabilities: From models that were not trained on the row, shaped [rows, labels].

    Returns:
        Indices into `gold`.

    Example:
        >>> find_label_issues(np.array([0, 0, 1]), np.array([[0.9, 0.1], [0.1, 0.9], [0.2, 0.8]]))
        array([1])
    """
    label_count = probabilities.shape[1]
    own_probabilities = probabilities[np.arange(len(gold)), gold]
    row_counts = np.bincount(gold, minlength=label_count).clip(min=1)
    thresholds = np.bincount(gold, own_probabilities, minlength=label_count) / row_counts
    predicted = probabilities.argmax(1)
    is_confident = (probabilities.max(1) >= thresholds[predicted]) & (len(np.unique(predicted)) > 1)
    indices = np.flatnonzero((predicted != gold) & is_confident)
    scores = own_probabilities / thresholds[gold].clip(min=np.finfo(float).tiny)
    return indices[np.argsort(scores[indices], kind="stable")]
