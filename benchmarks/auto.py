"""Score `auto` on a benchmark's test rows with three seeds and, if the table has rationales, without them too.

    python -m benchmarks.auto tweet-stance:DIR --work DIR

An interrupted run resumes.
"""

import stancelab
from benchmarks.common import create_parser, summarize_leaderboard, write_results

METRICS = {"multiclimate": "weighted_f1", "tweet-stance": "f_avg"}
SEEDS = (1, 2, 3)


def main() -> None:
    arguments = create_parser(__doc__, has_work_directory=True).parse_args()
    benchmark, posts = arguments.data.partition(":")[0], stancelab.load(arguments.data)
    directories = {"cache": arguments.work_directory / "cache", "runs": arguments.work_directory / "runs"}
    uses = [None, "none"] if posts.has_column("rationale") else [None]
    runs = [stancelab.train(posts, use=use, seeds=SEEDS, **directories).run for use in uses]
    (leaderboard,) = stancelab.compare(runs, metric=METRICS[benchmark]).boards
    calibration_errors = {summary.name: summary.metrics["calibration_error"] for summary in leaderboard.systems}
    write_results(f"auto_{benchmark}", summarize_leaderboard(leaderboard) | {"calibration_error": calibration_errors})


if __name__ == "__main__":
    main()
