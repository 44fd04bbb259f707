"""Train the baselines and the three papers' models on all of MultiClimate.

    python -m benchmarks.multiclimate multiclimate:DIR --work DIR

An interrupted run resumes, and steps can run in parallel. The settings were fixed before any test score was seen.
"""

import stancelab
from benchmarks.common import create_parser, summarize_leaderboard, write_results

SMOL_VLM = stancelab.LLM(
    name="hf:HuggingFaceTB/SmolVLM-256M-Instruct", image_size=384, max_tokens=64, dtype="bfloat16", concurrency=96
)
BASELINES = ("image", "text", "concat")
PAPER_MODEL_COLUMNS = {"jtmo": None, "dime": None, "tmpt": "rationale"}
PAPER_MODEL_SETTINGS = {"text_encoder": "minilm", "image_encoder": "dinov2", "lr_text": 1e-4, "epochs": 2}
STEPS = ("generate", *BASELINES, *PAPER_MODEL_COLUMNS, "compare")


def main() -> None:
    parser = create_parser(__doc__, has_work_directory=True)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    arguments = parser.parse_args()
    table_path, cache, runs = (arguments.work_directory / name for name in ("posts.csv", "cache", "runs"))
    for step in arguments.only:
        if step == "generate":
            tasks = "rationale,summary,caption"
            print(stancelab.generate(arguments.data, SMOL_VLM, tasks=tasks, out=table_path, cache=cache))
        elif step in BASELINES:
            stancelab.train(arguments.data, step, seeds=[1, 2, 3], cache=cache, runs=runs)
        elif step in PAPER_MODEL_COLUMNS:
            columns = PAPER_MODEL_COLUMNS[step]
            stancelab.train(table_path, step, use=columns, settings=PAPER_MODEL_SETTINGS, cache=cache, runs=runs)
        else:
            stancelab.score(table_path, name="SmolVLM's rationales", prediction="rationale", runs=runs)
            (leaderboard,) = stancelab.compare(runs, metric="weighted_f1").boards
            write_results("multiclimate", summarize_leaderboard(leaderboard))


if __name__ == "__main__":
    main()
