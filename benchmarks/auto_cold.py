"""Time `stancelab train` on MultiClimate from a cold cache, against the training recipe of the data set's authors.

    python -m benchmarks.auto_cold multiclimate:DIR --work NEW_DIR

The recipe's time is extrapolated from a few steps. `benchmarks.auto` can reuse the work directory afterwards.
"""

import stancelab
from benchmarks.baseline_training import estimate_baseline_seconds
from benchmarks.common import STANCELAB_COMMAND, create_parser, measure_command, write_results
from stancelab.cache import Cache
from stancelab.fusion.spec import ModelSpec

AUTHORS_SETTINGS = {"tune_image": True, "epochs": 3, "batch_size": 4, "max_tokens": 128}


def main() -> None:
    arguments = create_parser(__doc__, has_work_directory=True).parse_args()
    arguments.work_directory.mkdir(parents=True)
    cache, runs = arguments.work_directory / "cache", arguments.work_directory / "runs"
    measurement = measure_command([*STANCELAB_COMMAND, "train", arguments.data, "--cache", cache, "--runs", runs])
    posts = stancelab.load(arguments.data)
    spec = ModelSpec.create("concat", settings=AUTHORS_SETTINGS)
    with Cache(cache) as open_cache:
        train, dev = posts.require_split("train"), posts.require_split("dev")
        baseline_seconds = estimate_baseline_seconds(spec, train, len(dev), open_cache)
    (summary,) = stancelab.compare(runs).systems
    results = {
        "weighted_f1": summary.metrics["weighted_f1"],
        "authors_seconds": baseline_seconds,
        "speed_up": baseline_seconds / measurement.seconds,
    }
    write_results("auto_cold", measurement.to_dict() | results)


if __name__ == "__main__":
    main()
