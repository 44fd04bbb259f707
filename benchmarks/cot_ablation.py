"""Test whether GPT-3.5's rationales help TMPT on tweet stance, and whether their verdicts alone explain the gain.

    python -m benchmarks.cot_ablation tweet-stance:DIR --work DIR

An interrupted run resumes. The settings were fixed before any test score was seen.
"""

import stancelab
from benchmarks.common import create_parser, summarize_leaderboard, write_results

SETTINGS = {"text_encoder": "minilm", "epochs": 2, "lr_text": 1e-4}


def parse_bracketed_verdict(reply: str) -> str:
    """Apply the rule of the published score: [YES] takes precedence over [NO] and [AGAINST]."""
    if "[YES]" in reply:
        return "favor"
    return "against" if "[NO]" in reply or "[AGAINST]" in reply else "none"


def main() -> None:
    arguments = create_parser(__doc__, has_work_directory=True).parse_args()
    posts = stancelab.load(arguments.data)
    cache, runs = arguments.work_directory / "cache", arguments.work_directory / "runs"
    verdicts = posts.rows[["id"]].assign(prediction=posts.get_column("rationale").map(parse_bracketed_verdict))
    stancelab.score(posts, verdicts, name="GPT-3.5's own verdicts", runs=runs)
    ablation = stancelab.ablate(
        posts, "tmpt", controls=True, control_seeds=1, settings=SETTINGS, metric="f_avg", cache=cache, runs=runs
    )
    (leaderboard,) = stancelab.compare(runs, metric="f_avg").boards
    results = {"settings": SETTINGS, "findings": ablation.findings} | summarize_leaderboard(leaderboard)
    write_results("cot_ablation", results)


if __name__ == "__main__":
    main()
