"""`StanceClassifier`, the scikit-learn estimator. Importing this module imports scikit-learn."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from stancelab.cache import Cache
from stancelab.cache.temporary import open_temporary_cache
from stancelab.data import Codebook, DataOptions, Posts
from stancelab.fusion.estimator_input import infer_classes, load_posts, normalize_values, split_train_and_dev
from stancelab.fusion.predictor import Predictor, fit_predictor
from stancelab.fusion.records import TrainingCallback
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.serialization import load_predictor, save_predictor
from stancelab.fusion.spec import ModelSpec, Seeds, parse_seeds, require_labelled
from stancelab.utils.files import PathLike

SETTINGS_PREFIX = "settings__"


class StanceClassifier(ClassifierMixin, BaseEstimator):
    """Classify the stance of posts toward their targets. This is a scikit-learn estimator on DataFrames.

    `X` has a row for each post, with the columns `text`, `target` and, optionally, `image` (a path), `group` and those
    in `use`. It may have any index.

    Args:
        model: The name of a model, such as `"auto"`, `"tmpt"`, `"dime"`, `"jtmo"` or `"text"`.
        settings: The model's settings, such as `{"epochs": 5}`. A parameter grid can name one as `settings__epochs`.
        use: The text columns that the model reads besides the post, or `"none"`. By default, the model's own.
        seeds: One seed, or several. A model is trained with each, and their probabilities are averaged.
        target: The target of the rows that have none.
        codebook: The labels and their definitions, as a `Codebook`, a dict or a TOML file.
        columns: The header in `X` for each standard column that has another name, such as `{"text": "tweet"}`.
        split_seed: The seed that selects the dev rows.
        cache: A directory that keeps the features of frozen encoders for later fits. By default, a temporary one.
        callback: A function that is called with an `EpochResult` after each epoch.

    Attributes:
        classes_: The sorted values of `y`, in the order of the columns of `predict_proba`.

    Example:
        >>> classifier = stancelab.StanceClassifier("tmpt", {"epochs": 5}).fit(train_posts, train_posts["label"])
        >>> labels = classifier.predict(new_posts)
        >>> classifier.save_pretrained("my-model")
    """

    predictor_: Predictor

    def __init__(
        self,
        model: str = "auto",
        settings: Mapping[str, Any] | None = None,
        *,
        use: str | Iterable[str] | None = None,
        seeds: Seeds = 1,
        target: str | None = None,
        codebook: PathLike | Codebook | Mapping[str, Any] | None = None,
        columns: Mapping[str, str] | None = None,
        split_seed: int = 0,
        cache: PathLike | None = None,
        callback: TrainingCallback | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        self.use = use
        self.seeds = seeds
        self.target = target
        self.codebook = codebook
        self.columns = columns
        self.split_seed = split_seed
        self.cache = cache
        self.callback = callback

    def fit(self, X: pd.DataFrame, y: ArrayLike | None = None) -> Self:
        """Train on the labelled rows of `X`, and select the epoch on a dev set.

        The dev set is an eighth of the rows, stratified, with each group and all copies of a post on one side. If `X`
        has a `split` column, its `dev` rows are used instead, and its `test` rows are never trained on. Drop that
        column to let cross-validation train on every row.

        Args:
            X: The posts.
            y: The label of each row, by position. By default, the column `label`. A row without a label is skipped.

        Returns:
            This classifier.

        Example:
            >>> stancelab.StanceClassifier("text").fit(pd.read_csv("posts.csv"))
        """
        spec, seeds = ModelSpec.create(self.model, self.use, self.settings), parse_seeds(self.seeds)
        posts, values = self._load_posts(X, y)
        posts = split_train_and_dev(require_labelled(posts), self.split_seed)
        spec = spec.resolve_columns(posts)
        posts = spec.select_valid_posts(posts, skip_bad=False).sort_by_key()
        classes = infer_classes(posts, values)
        for name in ("predictor_", "_resources"):  # Free an earlier fit's models first.
            self.__dict__.pop(name, None)
        self.predictor_ = fit_predictor(spec, posts, seeds, self._resources, self.callback)
        self.predictor_.classes = classes
        return self

    @property
    def classes_(self) -> np.ndarray:
        values = list(self._get_classes().values())
        return np.array(values, dtype=object if isinstance(values[0], str) else None)

    def predict_proba(self, X: pd.DataFrame) -> np.ndarray:
        """Estimate the probability of each class for each post.

        Args:
            X: The posts. Their labels, if any, are ignored.

        Returns:
            An array with a row for each row of `X`, and a column for each of `classes_`.

        Example:
            >>> pd.DataFrame(classifier.predict_proba(posts), posts.index, classifier.classes_)
        """
        labels, predictor = list(self._get_classes()), self.predictor_
        if isinstance(X, pd.DataFrame) and not len(X):
            return np.empty((0, len(labels)))
        posts, _ = self._load_posts(X, y=np.full(len(X), None))
        posts = predictor.select_valid_posts(predictor.adapt_posts(posts))
        predictor.load_models(self._resources)
        probabilities = predictor.predict_proba(posts, self._resources)[labels].to_numpy()
        return probabilities / probabilities.sum(axis=1, keepdims=True)  # A codebook can have labels that y lacked.

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        """Predict the most probable class of each post.

        Args:
            X: The posts.

        Returns:
            One of `classes_` for each row of `X`, in row order.

        Example:
            >>> posts["prediction"] = classifier.predict(posts)
        """
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def score(self, X: pd.DataFrame, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy on the labelled rows of `X`.

        Args:
            X: The posts.
            y: The label of each row, by position. By default, the column `label`.
            sample_weight: The weight of each row.

        Returns:
            The share of labelled rows whose prediction is correct.

        Example:
            >>> classifier.score(test_posts)
        """
        check_is_fitted(self, "predictor_")
        posts, values = self._load_posts(X, y)
        positions, codebook = require_labelled(posts).rows.index, self.predictor_.codebook
        predictions = self.predict(X.iloc[positions])
        is_correct = normalize_values(predictions, codebook) == normalize_values(values[positions], codebook)
        weights = None if sample_weight is None else np.asarray(sample_weight)[positions]
        return float(np.average(is_correct, weights=weights))

    def save_pretrained(self, output_directory: PathLike) -> None:
        """Write the fitted model and its model card to a directory, which holds no post and no path.

        Args:
            output_directory: A directory that is new, empty or an earlier export.

        Example:
            >>> classifier.save_pretrained("my-model")
        """
        check_is_fitted(self, "predictor_")
        save_predictor(self.predictor_, Path(output_directory).expanduser())

    @classmethod
    def from_pretrained(
        cls,
        source: PathLike,
        *,
        revision: str | None = None,
        target: str | None = None,
        columns: Mapping[str, str] | None = None,
        cache: PathLike | None = None,
    ) -> Self:
        """Load a saved model. This executes no stored code.

        Args:
            source: A directory from `save_pretrained` or `stancelab export`, its `OWNER/NAME` on the Hugging Face hub,
                or a run from `train`.
            revision: The branch, tag or commit on the hub.
            target: As in the constructor.
            columns: As in the constructor.
            cache: As in the constructor.

        Returns:
            A fitted classifier with its weights in memory.

        Example:
            >>> stancelab.StanceClassifier.from_pretrained("my-model").predict(posts)
        """
        predictor = load_predictor(source, revision)
        classifier = cls(
            predictor.spec.model,
            predictor.spec.settings.model_dump(),
            use=list(predictor.spec.use),
            seeds=predictor.seeds,
            target=target,
            codebook=None if predictor.codebook.inferred else predictor.codebook,
            columns=columns,
            cache=cache,
        )
        predictor.load_models(classifier._resources)
        classifier.predictor_ = predictor
        return classifier

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments and, if `deep`, each given setting as `settings__NAME`."""
        settings = self.settings if deep and self.settings else {}
        return super().get_params(deep=False) | {SETTINGS_PREFIX + name: value for name, value in settings.items()}

    def set_params(self, **params: Any) -> Self:
        """Set constructor arguments, and single settings as `settings__NAME`. Return this classifier."""
        names = [name for name in params if name.startswith(SETTINGS_PREFIX)]
        settings = {name.removeprefix(SETTINGS_PREFIX): params.pop(name) for name in names}
        super().set_params(**params)
        if settings:
            self.settings = {**(self.settings or {}), **settings}
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_resources"}

    @cached_property
    def _resources(self) -> SharedResources:
        """The encoders and the cache, which is closed, and deleted if temporary, once no model uses it."""
        stack = ExitStack()
        resources = SharedResources(stack.enter_context(Cache(self.cache) if self.cache else open_temporary_cache()))
        weakref.finalize(resources, stack.close)
        return resources

    def _get_classes(self) -> Mapping[str, Any]:
        """Return the value of `y` for each label, in the order of `classes_`."""
        check_is_fitted(self, "predictor_")
        return self.predictor_.classes or {label: label for label in sorted(self.predictor_.labels)}

    def _load_posts(self, X: pd.DataFrame, y: ArrayLike | None = None) -> tuple[Posts, pd.Series]:
        options = DataOptions(
            target=self.target, codebook=self.codebook, columns=self.columns, split_seed=self.split_seed
        )
        return load_posts(X, y, options)
