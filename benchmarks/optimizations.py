"""Time each CPU optimization of `stancelab.backend` by disabling it alone.

    python -m benchmarks.optimizations multiclimate:DIR

Each measurement is a new process with a cold cache. It excludes imports and the loading of models.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import stancelab
from benchmarks.common import create_parser, write_results
from stancelab.cache import Cache
from stancelab.data import Posts
from stancelab.fusion.fitting import build_model
from stancelab.fusion.model import StanceModel
from stancelab.fusion.registry import MODELS
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.trainer import TrainingOptions

DISABLING_PATCHES = {
    "DeBERTa's relative positions": ("stancelab.fusion.encoders.text.limit_relative_positions", None),
    "DeBERTa's lower layers run once": ("stancelab.backend.deberta.can_run_layers", False),
}
"""For each optimization, the function to replace and the value that it then returns."""

type Workload = Callable[[], object]


def _build_model(name: str, posts: Posts, cache: Cache, **settings: Any) -> StanceModel:
    model_settings = MODELS[name].settings_class(**settings)
    info = StanceModel.describe_dataset(model_settings, posts, [])
    return build_model(name, model_settings, info, SharedResources(cache))


def prepare_auto(posts: Posts, cache: Cache) -> Workload:
    train, dev = (stancelab.load(posts, split=split, limit=limit) for split, limit in (("train", 32), ("dev", 8)))
    settings = {"epochs": 2, "batch_size": 16, "sentences": False, "images": False}
    model = _build_model("auto", train, cache, **settings)
    return lambda: model.fit(train, dev, TrainingOptions(seed=1))


WORKLOADS = {
    "auto on 40 posts": (prepare_auto, ["DeBERTa's relative positions", "DeBERTa's lower layers run once"]),
}


def time_workload(data: str, workload_name: str, disabled: str | None) -> float:
    with ExitStack() as stack:
        if disabled:
            target, return_value = DISABLING_PATCHES[disabled]
            stack.enter_context(patch(target, return_value=return_value))
        cache = stack.enter_context(Cache(stack.enter_context(tempfile.TemporaryDirectory())))
        workload = WORKLOADS[workload_name][0](stancelab.load(data), cache)
        start_time = time.perf_counter()
        workload()
        return time.perf_counter() - start_time


def main() -> None:
    data, results = create_parser(__doc__).parse_args().data, {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as executor:
        for name, (_, optimizations) in WORKLOADS.items():
            seconds = {
                disabled: executor.submit(time_workload, data, name, disabled).result()
                for disabled in (None, *optimizations)
            }
            gains = {optimization: seconds[optimization] / seconds[None] for optimization in optimizations}
            results[name] = {"seconds": seconds[None], "slowdown_without": gains}
    write_results("optimizations", results)


if __name__ == "__main__":
    main()
