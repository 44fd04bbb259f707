"""Run the commands of docs/corpus.md on labelled posts with their labels hidden, and check the intervals' coverage.

python -m benchmarks.corpus tweet-stance:DIR --work DIR

Both raters' sheets are filled from the gold labels. The tweets have no platform or date, so those are drawn at random.
"""

import shlex
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from openpyxl import load_workbook

from benchmarks.common import create_parser, write_results
from stancelab import load
from stancelab.cli import main as run_command
from stancelab.data.machine_labels import parse_labels
from tests.manual import read_code_blocks

PAGE = "docs/corpus.md"
RATER_SHEETS = ("rater1.xlsx", "rater2.xlsx")
CUTOFF_DATE = "2024-04-01"


def add_groups(posts: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Return `posts` with a random platform, and a random date in the first half of 2024."""
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 182, len(posts)), "D")
    return posts.assign(platform=rng.choice(["forum", "microblog"], len(posts)), date=dates.strftime("%Y-%m-%d"))


def fill_sheets(labels: pd.Series) -> None:
    """Save each rater's copy of `sheet.xlsx`, with the `labels` that are indexed by the posts' IDs."""
    workbook = load_workbook("sheet.xlsx")
    header, *rows = workbook.active.rows
    id_index, label_index = map([cell.value for cell in header].index, ("id", "label"))
    for row in rows:
        row[label_index].value = labels[row[id_index].value]
    for path in RATER_SHEETS:
        workbook.save(path)


def run_page(posts: pd.DataFrame, extra_arguments: dict[str, list[str]]) -> int:
    """Run the page's commands in the working directory, and return their count.

    `extra_arguments` are appended to the commands that they are listed under. If `posts` have a column `prediction`,
    it replaces `zeroshot`.
    """
    Path("raw").mkdir(exist_ok=True)
    for platform, rows in posts.drop(columns="label").groupby("platform"):
        rows.to_csv(f"raw/{platform}.csv", index=False)
    code = "".join(block.code for block in read_code_blocks(PAGE)).replace("\\\n", " ")
    commands = [shlex.split(line)[1:] for line in code.splitlines()]
    for name, *arguments in commands:
        if "--target" in arguments:  # Each row has its own.
            del arguments[(index := arguments.index("--target")) : index + 2]
        if name == "merge-labels":
            fill_sheets(posts.set_index("id")["label"])
        if name == "zeroshot" and "prediction" in posts:
            load("raw/*.csv", codebook="stance").export(Path("posts.csv"))
        elif status := run_command([name, *arguments, *extra_arguments.get(name, [])]):
            raise SystemExit(status)
    return len(commands)


def measure_coverage(posts: pd.DataFrame) -> dict[str, Any]:
    """Compare the intervals in `shares.csv` with the true shares of the labelled `posts`."""
    periods = np.where(posts["date"] < CUTOFF_DATE, f"before {CUTOFF_DATE}", f"from {CUTOFF_DATE}")
    shares = pd.read_csv("shares.csv", index_col=["target", "platform", "date", "label"])
    true_shares = posts.assign(date=periods).groupby(shares.index.names[:-1])["label"].value_counts(normalize=True)
    true_shares = true_shares.reindex(shares.index, fill_value=0)
    return {
        "intervals": len(shares),
        "covered": int(true_shares.between(shares["low"] - 1e-9, shares["high"] + 1e-9).sum()),
        "width": float((shares["high"] - shares["low"]).mean()),
        "error": float((shares["share"] - true_shares).abs().mean()),
        "naive_error": float((shares["naive"] - true_shares).abs().mean()),
    }


def main() -> None:
    parser = create_parser(__doc__, has_work_directory=True)
    parser.add_argument("--split", help="use only these splits, such as test")
    parser.add_argument("--sample-size", default="600", help="the number of posts to label (default: 600)")
    parser.add_argument("--cache", type=Path, help="the cache directory (default: in the work directory)")
    parser.add_argument("--verdicts", metavar="COLUMN", help="use these saved replies instead of running zeroshot")
    parser.add_argument("--draws", type=int, default=20, help="the number of samples, seeded from 0 (default: 20)")
    arguments = parser.parse_args()
    source = load(arguments.data, split=arguments.split)
    posts = add_groups(source.rows[["id", "text", "target", "label"]], np.random.default_rng(0))
    if arguments.verdicts:
        posts["prediction"] = parse_labels(source.get_column(arguments.verdicts), source.codebook)
    posts = posts.replace("none", "neutral")  # The name in the default codebook.
    cache, draws = (arguments.cache or arguments.work_directory / "cache").absolute(), []
    for seed in range(arguments.draws):
        extra_arguments = {
            "zeroshot": ["--cache", str(cache)],
            "sample": ["--sample-size", arguments.sample_size, "--seed", str(seed)],
        }
        (directory := arguments.work_directory / f"seed-{seed}").mkdir(parents=True)
        with chdir(directory):
            command_count = run_page(posts, extra_arguments)
            draws.append(measure_coverage(posts))
    results = {"posts": len(posts), "commands": command_count, "sample_size": int(arguments.sample_size)}
    results |= {"mean": pd.DataFrame(draws).mean().to_dict(), "covered": [draw["covered"] for draw in draws]}
    write_results(f"corpus_{arguments.verdicts or 'nli'}", results)


if __name__ == "__main__":
    main()
