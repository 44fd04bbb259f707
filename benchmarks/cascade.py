"""Select a cascade's share on the dev tweets, and then score it on the test tweets.

    python -m benchmarks.cascade tweet-stance:DIR --work DIR

The model is `auto`'s probe on a frozen DeBERTa-base. The votes are the verdicts in GPT-3.5's saved answers.
"""

from typing import Any

import stancelab
from benchmarks.common import create_parser, summarize_leaderboard, write_results
from stancelab.runs.cascades import compute_test_cascades, get_dev_cascades
from stancelab.runs.comparison import Leaderboard

SETTINGS = {"text_encoder": "deberta", "tune_text": False, "sentences": False}
REPORTED_SHARES = (0, 0.1, 0.25, 0.5, 0.75, 1)
COMBINATIONS = (("rationale", "weighted"), ("rationale,verdict", "weighted"), ("rationale,verdict", "confident"))
"""The verdict columns and the rule of each combined system."""


def evaluate_selected_shares(leaderboard: Leaderboard) -> dict[str, dict[str, float]]:
    """Select the share of each cascade that has a dev curve, and return its dev and test scores at that share."""
    metric, results = leaderboard.metric, {}
    for name, dev_curve in get_dev_cascades(leaderboard).items():
        share = dev_curve.select_share(metric)
        (test_score,) = compute_test_cascades(leaderboard, [share])[name].metrics[metric]
        dev_score = dev_curve.metrics[metric][dev_curve.shares.index(share)]
        results[name] = {"share": share, "dev": dev_score, "test": test_score}
    return results


def summarize_results(leaderboard: Leaderboard) -> dict[str, Any]:
    return summarize_leaderboard(leaderboard) | {
        "shares_selected_on_dev": evaluate_selected_shares(leaderboard),
        "cascades": {
            name: dict(zip(REPORTED_SHARES, curve.metrics[leaderboard.metric], strict=True))
            for name, curve in compute_test_cascades(leaderboard, REPORTED_SHARES).items()
        },
    }


def main() -> None:
    arguments = create_parser(__doc__, has_work_directory=True).parse_args()
    posts = stancelab.load(arguments.data)
    directories = {"cache": arguments.work_directory / "cache", "runs": arguments.work_directory / "runs"}
    model_run = stancelab.train(posts, use="none", settings=SETTINGS, **directories).run
    combined_runs = [
        stancelab.combine(model_run, posts, verdicts=columns, rule=rule, **directories).run
        for columns, rule in COMBINATIONS
    ]
    verdict_run = stancelab.score(
        posts, name="the rationales' verdicts", prediction="rationale", runs=directories["runs"]
    )
    (leaderboard,) = stancelab.compare([model_run, *combined_runs, verdict_run.run], metric="f_avg").boards
    write_results("cascade", summarize_results(leaderboard))


if __name__ == "__main__":
    main()
