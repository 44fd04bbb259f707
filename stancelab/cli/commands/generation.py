"""Declare `generate` and `zeroshot`."""

from typing import TYPE_CHECKING

from stancelab.cli import registry_help
from stancelab.cli.arguments import CommandParser, KeyValueAction
from stancelab.cli.command import Command
from stancelab.cli.data_arguments import add_data_arguments
from stancelab.cli.generation_output import get_generation_status, print_generation_stats, print_output_path
from stancelab.cli.llm_arguments import (
    OUTPUT_TABLE_HELP,
    add_dry_run_argument,
    add_llm_arguments,
    add_prompt_argument,
    add_retry_argument,
    add_show_prompt_argument,
    add_verdict_arguments,
)
from stancelab.cli.output import print_run_metrics
from stancelab.cli.preprocessors import merge_llm_settings, require_output, select_verdict_prompt
from stancelab.cli.terminal import print_line

if TYPE_CHECKING:
    from stancelab.commands.generate import GenerateResult
    from stancelab.commands.zeroshot import ZeroshotResult
    from stancelab.reasoning.preview import PromptPreview


def _print_previews(previews: list[PromptPreview]) -> None:
    sections = [f"=== {preview.column}, row {preview.row} ===\n{preview.text}" for preview in previews]
    print_line("\n\n".join(sections) or "No post needs a request.")


def _add_generate_arguments(parser: CommandParser) -> None:
    parser.defer_help(parser.add_argument("--tasks"), registry_help.describe_tasks)
    parser.add_argument("--out", metavar="FILE", help=OUTPUT_TABLE_HELP)
    parser.add_argument("--replace", action="store_true", help="overwrite cells of unknown origin too")
    parser.add_argument("--output-column", metavar="NAME", help="write the one task to this column instead of its own")
    add_prompt_argument(parser)
    parser.add_argument(
        "--answers", action=KeyValueAction, metavar="TASK=A,B,...", help="a task's only allowed replies"
    )
    parser.add_argument("--question", metavar="TEXT", help="steer the caption with this question, as PromptCap does")
    parser.add_argument("--text-only", action="store_true", help="send no image")
    add_show_prompt_argument(parser)
    add_retry_argument(parser)
    add_dry_run_argument(parser)
    add_data_arguments(parser)
    add_llm_arguments(parser)


def _print_generate_result(result: GenerateResult) -> None:
    if result.prompts is not None:
        _print_previews(result.prompts)
        return
    print_generation_stats(result, result.out, kept_count=result.kept)
    print_output_path(result.out, result.estimate)


GENERATE = Command(
    name="generate",
    description="Have an LLM write a column, such as rationales, summaries or captions.",
    function="stancelab.commands.generate:generate",
    directories=("cache",),
    add_arguments=_add_generate_arguments,
    preprocessors=(merge_llm_settings, require_output),
    print_result=_print_generate_result,
    get_exit_status=get_generation_status,
)


def _add_zeroshot_arguments(parser: CommandParser) -> None:
    parser.add_argument("--out", metavar="FILE", help="label every row, not only the scored rows, and write this table")
    parser.add_argument(
        "--eval-split",
        metavar="ROWS",
        help="the rows to score: test (the default), dev, or labelled, which is all but the table's own test split",
    )
    parser.add_argument("--name", help="the system's name in tables and reports")
    parser.add_argument("--num-fewshot", type=int, metavar="N", help="precede each post with N examples from train")
    add_verdict_arguments(parser)
    add_show_prompt_argument(parser)
    add_retry_argument(parser)
    add_dry_run_argument(parser)
    add_data_arguments(parser)
    add_llm_arguments(parser, per_task=False)


def _print_zeroshot_result(result: ZeroshotResult) -> None:
    if result.prompts is not None:
        _print_previews(result.prompts)
        return
    print_generation_stats(result, result.out)
    print_output_path(result.out, result.estimate)
    if result.run:
        print_run_metrics(result)


ZEROSHOT = Command(
    name="zeroshot",
    description="Label posts with an LLM or an NLI model, and score its verdicts.",
    function="stancelab.commands.zeroshot:zeroshot",
    directories=("cache", "runs"),
    add_arguments=_add_zeroshot_arguments,
    preprocessors=(merge_llm_settings, select_verdict_prompt),
    print_result=_print_zeroshot_result,
    get_exit_status=get_generation_status,
)
