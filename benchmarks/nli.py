"""Score the default of `zeroshot`, an NLI model with no training, on three test sets.

    python -m benchmarks.nli DATA_DIRECTORY --work DIR

DATA_DIRECTORY contains `tweet-stance-cot`, `multiclimate` and `vast/vast.csv`. A rerun resumes from the cache.
"""

from pathlib import Path
from typing import Any

import stancelab
from benchmarks.common import create_parser, summarize_leaderboard, write_results


def score_data_set(data: str, codebook: str, metric: str, work_directory: Path) -> dict[str, Any]:
    result = stancelab.zeroshot(data, codebook=codebook, cache=work_directory / "cache", runs=work_directory / "runs")
    (leaderboard,) = stancelab.compare([result.run], metric=metric).boards
    return summarize_leaderboard(leaderboard) | {"metrics": result.metrics}


def main() -> None:
    arguments = create_parser(__doc__, has_work_directory=True).parse_args()
    data_sets = {
        "tweet-stance": (f"tweet-stance:{arguments.data}/tweet-stance-cot", "stance", "f_avg"),
        "multiclimate": (f"multiclimate:{arguments.data}/multiclimate", "multiclimate", "weighted_f1"),
        "vast": (f"{arguments.data}/vast/vast.csv", "stance", "macro_f1"),
    }
    write_results("nli", {name: score_data_set(*entry, arguments.work_directory) for name, entry in data_sets.items()})


if __name__ == "__main__":
    main()
