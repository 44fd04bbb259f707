"""Time `train` from a cold cache against the baseline loop, on a table that has a rationale, a summary and a caption.

    python -m benchmarks.training TABLE --posts 400

It runs on the GPU if there is one. With `--random-weights`, the encoders are full-size and untrained, and nothing is
downloaded. stancelab's time is that of the whole call: validation, loading, training, scoring and saving. The
baseline's time is extrapolated from a few steps, and excludes loading.
"""

import string
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import transformers

import stancelab
from benchmarks.baseline_training import estimate_baseline_seconds
from benchmarks.common import create_parser, write_results
from stancelab.backend.device import get_device
from stancelab.cache import Cache
from stancelab.data import Posts
from stancelab.fusion.spec import ModelSpec

DEFAULT_SETTINGS = {"epochs": 3, "batch_size": 16, "max_tokens": 128}


class Workload(NamedTuple):
    model: str
    settings: dict[str, Any]
    arm_columns: tuple[str | None, ...] = (None,)
    """The value of `use` for each call of `train`."""
    seeds: tuple[int, ...] = (1,)


WORKLOADS = {
    "tmpt_epoch": Workload("tmpt", {"epochs": 1, "max_tokens": 400, "mixed_precision": False}, ("rationale",)),
    "dime": Workload("dime", {}),
    "jtmo": Workload("jtmo", {}),
    "dime_frozen": Workload("dime", {"tune_text": False}, ("rationale", "none"), (1, 2, 3, 4, 5)),
}


def create_random_encoders(posts: Posts, directory: Path) -> dict[str, str]:
    """Create BERT-base and ViT-base. The vocabulary has the table's own words, so texts keep their token counts."""
    config = transformers.BertConfig()
    text = " ".join(" ".join(posts.get_column(name)) for name in ("text", "rationale", "summary", "caption")).lower()
    words = sorted({word.strip(string.punctuation) for word in text.split()} | set(string.punctuation))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *filter(None, words)][: config.vocab_size]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory / "bert")
    transformers.BertModel(config).save_pretrained(directory / "bert")
    transformers.ViTImageProcessorPil().save_pretrained(directory / "vit")
    transformers.ViTModel(transformers.ViTConfig()).save_pretrained(directory / "vit")
    return {"text_encoder": str(directory / "bert"), "image_encoder": str(directory / "vit")}


def measure_workload(workload: Workload, posts: Posts, encoders: dict[str, str]) -> dict[str, float]:
    model, arm_columns, seeds = workload.model, workload.arm_columns, workload.seeds
    settings = DEFAULT_SETTINGS | workload.settings | encoders
    evaluation_row_count = int(posts.rows["split"].isin(["dev", "test"]).sum())
    with tempfile.TemporaryDirectory() as directory, Cache(f"{directory}/cache") as cache:
        start_time = time.perf_counter()
        for use in arm_columns:
            stancelab.train(
                posts, model, use=use, seeds=seeds, settings=settings, cache=cache.directory, runs=directory
            )
        seconds = time.perf_counter() - start_time
        spec = ModelSpec.create(model, arm_columns[0], settings)
        seconds_per_model = estimate_baseline_seconds(spec, posts.require_split("train"), evaluation_row_count, cache)
    baseline_seconds = len(arm_columns) * len(seeds) * seconds_per_model
    return {"stancelab_seconds": seconds, "plain_seconds": baseline_seconds, "speed_up": baseline_seconds / seconds}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--posts", dest="post_count", type=int, default=400)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    posts = stancelab.load(arguments.data, limit=arguments.post_count)
    with tempfile.TemporaryDirectory() as directory:
        encoders = create_random_encoders(posts, Path(directory)) if arguments.random_weights else {}
        results = {name: measure_workload(WORKLOADS[name], posts, encoders) for name in arguments.only}
    description = {"posts": len(posts), "random_weights": arguments.random_weights}
    write_results(f"training_{get_device().type}", description | results)


if __name__ == "__main__":
    main()
