"""Time `concat` at its defaults against AutoGluon MultiModal, from start-up to predictions on all test rows.

    python -m benchmarks.automl multiclimate:DIR --autogluon-python ENV/bin/python

AutoGluon gets the same BERT, epochs and batch size, and a ResNet-50, which needs a quarter of ViT's operations.
"""

import tempfile
from pathlib import Path

import pandas as pd

import stancelab
from benchmarks.common import BENCHMARKS_DIRECTORY, STANCELAB_COMMAND, create_parser, measure_command, write_results
from stancelab.data.splits import sample_rows
from stancelab.fusion.settings import Settings

AUTOGLUON_SCRIPT = BENCHMARKS_DIRECTORY / "rivals" / "autogluon_fit.py"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--autogluon-python", required=True)
    parser.add_argument("--posts", dest="post_count", type=int, default=400, help="the number of train and dev rows")
    arguments = parser.parse_args()
    rows = stancelab.load(arguments.data).rows
    is_test = rows["split"] == "test"
    rows = pd.concat([sample_rows(rows[~is_test], arguments.post_count), rows[is_test]])
    batch_size, epoch_count = Settings().get_schedule(int((rows["split"] == "train").sum()))
    with tempfile.TemporaryDirectory() as directory:
        table_path, predictions_path, runs, cache = (
            Path(directory, name) for name in ("posts.csv", "predictions.csv", "runs", "cache")
        )
        rows[["id", "group", "text", "image", "target", "label", "split"]].to_csv(table_path, index=False)
        autogluon_arguments = table_path, predictions_path, epoch_count, batch_size
        train_arguments = table_path, "--model=concat", "--runs", runs, "--cache", cache
        measurements = {
            "autogluon": measure_command([arguments.autogluon_python, "-P", AUTOGLUON_SCRIPT, *autogluon_arguments]),
            "concat": measure_command([*STANCELAB_COMMAND, "train", *train_arguments]),
        }
        stancelab.score(table_path, predictions_path, name="autogluon", runs=runs)
        results = {
            summary.name: measurements[summary.name].to_dict()
            | {metric: summary.metrics[metric] for metric in ("weighted_f1", "macro_f1")}
            for summary in stancelab.compare(runs).systems
        }
    speedup = measurements["autogluon"].seconds / measurements["concat"].seconds
    write_results("automl", {"rows": rows["split"].value_counts().to_dict(), **results, "speed_up": speedup})


if __name__ == "__main__":
    main()
