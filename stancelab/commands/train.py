"""`train`: stage 2, which trains a model on a table and saves it as a run."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from stancelab.cache import Cache
from stancelab.commands.training.job import TrainingJob
from stancelab.commands.training.plan import Sampling, TrainingPlan
from stancelab.data import Data, DataOptions, load
from stancelab.data.checks import list_training_warnings
from stancelab.fusion.records import TrainingCallback
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.spec import ModelSpec, Seeds, parse_seeds
from stancelab.runs.run import Run
from stancelab.utils.files import PathLike

logger = logging.getLogger(__name__)


def train(
    data: Data,
    model: str = "auto",
    *,
    use: str | Iterable[str] | None = None,
    seeds: Seeds = 1,
    settings: Mapping[str, Any] | None = None,
    protocol: str = "pooled",
    cv_folds: int | None = None,
    train_fraction: float = 1.0,
    name: str | None = None,
    save_weights: bool = True,
    skip_bad: bool = False,
    cache: PathLike = "cache",
    runs: PathLike = "runs",
    callback: TrainingCallback | None = None,
    **data_options: Unpack[DataOptions],
) -> Run:
    """Train a model on the train rows, select its epoch on dev, score it on test, and save it as a run.

    Folds and seeds that an earlier call finished are not trained again, unless their files are damaged.

    Args:
        data: A table's path, a benchmark's name, a DataFrame or loaded posts.
        model: The name of a model, such as `"auto"`, `"tmpt"`, `"dime"` or `"jtmo"`.
        use: The text columns that the model reads besides the post, or `"none"`. By default, the model's own.
        seeds: One seed, or several. A model is trained with each.
        settings: The model's settings, such as `{"epochs": 5}`.
        protocol: `"pooled"` for one model, `"per-target"` for one on each target, or `"unseen-target"` to test each
            target with a model that was trained on the others.
        cv_folds: The number of folds in which to cross-validate on all labelled rows, whatever their splits. The run
            then has an out-of-fold prediction for each, and lists the likely mislabelled ones in `label_issues.csv`.
        train_fraction: The fraction of each label's train rows to use. A larger fraction includes every smaller one.
        name: The run's name in tables and figures.
        save_weights: Whether to save the trained weights, without which the run cannot predict.
        skip_bad: Whether to skip invalid rows instead of raising an error.
        cache: The cache directory.
        runs: The directory under which the run is saved.
        callback: A function that is called with an `EpochResult` after each epoch.
        **data_options: The options of `load`.

    Returns:
        The saved run.

    Example:
        >>> stancelab.train("posts.csv", "tmpt", use="rationale", seeds=[1, 2, 3]).metrics["macro_f1"]
    """
    spec, seed_list = ModelSpec.create(model, use, settings, protocol), parse_seeds(seeds)
    sampling = Sampling(cv_folds, train_fraction)
    plan = TrainingPlan.create(spec, load(data, **data_options), skip_bad, sampling=sampling)
    posts = plan.partitions[0]
    for warning in *list_training_warnings(posts, spec.settings.max_tokens), *plan.spec.list_warnings(posts):
        logger.warning(f"{warning}.")
    with Cache(cache) as open_cache:
        resources = SharedResources(open_cache)
        return TrainingJob(plan, seed_list, resources, runs, callback, name=name, saves_weights=save_weights).run()
