"""Declare `predict`, `combine` and `score`."""

from typing import TYPE_CHECKING

from stancelab.cli.arguments import CommandParser
from stancelab.cli.command import Command
from stancelab.cli.data_arguments import add_data_arguments
from stancelab.cli.generation_output import get_generation_status, print_generation_stats, print_output_path
from stancelab.cli.llm_arguments import (
    OUTPUT_TABLE_HELP,
    add_dry_run_argument,
    add_llm_arguments,
    add_verdict_arguments,
)
from stancelab.cli.output import format_counts, print_run_metrics
from stancelab.cli.preprocessors import merge_llm_settings, require_output, select_verdict_prompt
from stancelab.cli.run_arguments import TRAINED_RUN_HELP
from stancelab.cli.terminal import print_line

if TYPE_CHECKING:
    from stancelab.commands.combine import CombineResult
    from stancelab.commands.predict import PredictResult


MODEL_SOURCE_HELP = "a trained run's directory, an exported directory, or its ID on the Hugging Face hub"


def _add_predict_arguments(parser: CommandParser) -> None:
    parser.add_argument("run", metavar="RUN", help=MODEL_SOURCE_HELP)
    add_data_arguments(parser)
    parser.add_argument("--out", metavar="FILE", help=OUTPUT_TABLE_HELP)
    parser.add_argument(
        "--llm-share",
        type=float,
        metavar="SHARE",
        help="send this fraction of the posts, the most uncertain, to the LLM",
    )
    parser.add_argument(
        "--llm-budget", type=float, metavar="AMOUNT", help="send as many of the most uncertain posts as this pays for"
    )
    add_dry_run_argument(parser)
    add_llm_arguments(parser)


def _print_predict_result(result: PredictResult) -> None:
    print_generation_stats(result, result.out, can_retry=False)
    if result.estimate:
        return
    if result.sent is not None:
        print_line(f"Selected for the LLM: {result.sent:,} post(s), of which {result.judged:,} have its verdict.")
    print_line(f"Predicted: {format_counts(result.labels)}.")
    print_output_path(result.out, result.estimate)


PREDICT = Command(
    name="predict",
    description="Label a table with a trained model.",
    function="stancelab.commands.predict:predict",
    directories=("cache",),
    add_arguments=_add_predict_arguments,
    preprocessors=(merge_llm_settings, require_output),
    print_result=_print_predict_result,
    get_exit_status=get_generation_status,
)


def _add_combine_arguments(parser: CommandParser) -> None:
    parser.add_argument("run", metavar="RUN", help=TRAINED_RUN_HELP)
    add_data_arguments(parser, skip_bad=False)
    parser.add_argument("--verdicts", metavar="COLUMNS", help="columns with an LLM's replies, instead of --llm")
    parser.add_argument("--rule", help="weighted (fitted on dev; the default), confident (the more confident) or llm")
    add_verdict_arguments(parser)
    add_dry_run_argument(parser)
    add_llm_arguments(parser, per_task=False)


def _print_combine_result(result: CombineResult) -> None:
    print_generation_stats(result.stats, None, can_retry=False)
    if result.run:
        print_run_metrics(result)
    if result.dev_cascade:
        print_line(f"Suggested for predict, from the dev rows: --llm-share {result.dev_cascade.select_share():g}")


COMBINE = Command(
    name="combine",
    description="Combine a trained run and an LLM into one system.",
    function="stancelab.commands.combine:combine",
    directories=("cache", "runs"),
    add_arguments=_add_combine_arguments,
    preprocessors=(merge_llm_settings, select_verdict_prompt),
    print_result=_print_combine_result,
    get_exit_status=get_generation_status,
)


def _add_score_arguments(parser: CommandParser) -> None:
    add_data_arguments(parser, skip_bad=False, multiple_files=False)
    parser.add_argument("file", metavar="FILE", nargs="?", help="a table of IDs and predictions (default: DATA)")
    parser.add_argument("--prediction", metavar="COLUMN", help="the column of labels or replies (default: prediction)")
    parser.add_argument("--name", required=True, help="the system's name")


SCORE = Command(
    name="score",
    description="Score external predictions, and save them as a run.",
    function="stancelab.commands.score:score",
    directories=("runs",),
    add_arguments=_add_score_arguments,
    print_result=print_run_metrics,
)
