"""Convert scikit-learn's `X` and `y` to posts, and the labels of a codebook back to the values of `y`."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stancelab.data import Codebook, DataOptions, Posts, load
from stancelab.data.codebook import normalize_label
from stancelab.data.splits import TRAIN_DEV_FRACTIONS, partition_rows
from stancelab.fusion.predictor import ClassValue
from stancelab.utils.errors import InputError

logger = logging.getLogger(__name__)

Y_COLUMN = "__y__"


def load_posts(X: pd.DataFrame, y: ArrayLike | None, options: DataOptions) -> tuple[Posts, pd.Series]:
    """Return `X` as posts, labelled by `y` if it is given, and each row's label as a Python value of its own type.

    Both are indexed by row position. As in scikit-learn, the index of `y` is ignored.
    """
    if not isinstance(X, pd.DataFrame):
        raise InputError(f"X must be a DataFrame with a `text` or an `image` column; got a {type(X).__name__}.")
    if y is None:
        posts = load(X, **options)
        labels = posts.table[posts.headers["label"]] if posts.has_column("label") else np.full(len(X), None)
        return posts, _convert_to_series(labels, len(X))
    values = _convert_to_series(y, len(X))
    options = options | {"columns": {**(options.get("columns") or {}), "label": Y_COLUMN}}
    labels = values
    if pd.api.types.infer_dtype(values, skipna=False) == "integer":
        codebook = load(X.head(1).assign(**{Y_COLUMN: None}), warn=False, **options).codebook
        labels = _decode_class_indices(values, codebook)
    return load(X.assign(**{Y_COLUMN: labels.to_numpy()}), **options), values


def split_train_and_dev(posts: Posts, seed: int) -> Posts:
    """Return labelled `posts` as train and dev rows. A `split` column is respected, so its test rows are dropped."""
    rows = posts.rows
    if not posts.has_column("split") or (posts.get_column("split") == "").all():
        rows = rows.assign(split=partition_rows(rows, TRAIN_DEV_FRACTIONS, seed))
    is_test = rows["split"] == "test"
    if is_test.any():
        logger.warning(
            f"{is_test.sum():,} row(s) have split='test', and are not trained on. "
            "To train on every row, drop the column `split`."
        )
    return replace(posts, rows=rows[~is_test])


def infer_classes(posts: Posts, values: pd.Series) -> dict[str, ClassValue]:
    """Return the most frequent of `values` for each label of `posts`, in the order of the sorted values."""
    pair_counts = Counter(zip(posts.rows["label"], values[posts.rows.index], strict=True))
    classes: dict[str, ClassValue] = {}
    for (label, value), _ in pair_counts.most_common():
        classes.setdefault(label, value)
    if not any(all(isinstance(value, types) for value in classes.values()) for types in (str, int | float)):
        raise InputError(f"The labels must be all strings or all numbers; got {list(classes.values())!r}.")
    return dict(sorted(classes.items(), key=lambda pair: pair[1]))


def normalize_values(values: ArrayLike, codebook: Codebook) -> np.ndarray:
    """Return `values` as strings that are equal if they are spellings of the same label."""
    spellings = [normalize_label(str(value)) for value in np.asarray(values, dtype=object)]
    return np.array([codebook.spellings.get(spelling, spelling) for spelling in spellings])


def _convert_to_series(y: ArrayLike, row_count: int) -> pd.Series:
    values = np.asarray(y, dtype=object)
    if values.shape not in ((row_count,), (row_count, 1)):
        raise InputError(f"y must have one label for each of the {row_count:,} rows of X; its shape is {values.shape}.")
    return pd.Series([value.item() if isinstance(value, np.generic) else value for value in values.flat], dtype=object)


def _decode_class_indices(values: pd.Series, codebook: Codebook) -> pd.Series:
    """Return integer `values` as label names if they are not spellings in `codebook`, but can be indices into it.

    `cross_val_predict(method="predict_proba")` replaces each label in `y` with its index among the sorted labels.
    """
    names, distinct_values = sorted(codebook.names), set(values)
    are_spellings = all(str(value) in codebook.spellings for value in distinct_values)
    if are_spellings or not distinct_values <= set(range(len(names))):
        return values
    logger.warning(f"The codebook does not spell the integers in y, so they are read as indices into {names}.")
    return values.map(names.__getitem__)
