"""Declare `check`."""

from typing import TYPE_CHECKING

from stancelab.cli.arguments import CommandParser
from stancelab.cli.command import ROWS_FAILED_STATUS, Command
from stancelab.cli.data_arguments import add_data_arguments
from stancelab.cli.llm_arguments import add_llm_arguments, add_prompt_argument
from stancelab.cli.output import format_counts
from stancelab.cli.preflight_output import print_preflight
from stancelab.cli.preprocessors import merge_llm_settings
from stancelab.cli.terminal import print_line
from stancelab.utils.errors import InputError, format_list

if TYPE_CHECKING:
    from stancelab.commands.check import CheckResult


def _add_check_arguments(parser: CommandParser) -> None:
    parser.add_argument("--tasks", help="the tasks to try with --llm, separated by commas (default: rationale,verdict)")
    add_prompt_argument(parser)
    parser.add_argument("--text-only", action="store_true", help="send no image")
    add_data_arguments(parser, skip_bad=False)
    add_llm_arguments(parser)


def _print_check_result(result: CheckResult) -> None:
    print_line(f"{result.posts:,} posts, {result.images:,} with an image, {result.unlabelled:,} unlabelled")
    print_line(f"Labels: {format_counts(result.labels)}")
    print_line(f"Splits: {format_counts(result.splits)}")
    print_line(f"Targets: {format_counts(result.targets)}")
    for warning in result.warnings:
        print_line(f"Warning: {warning}")
    if result.problems:
        print_line(f"{len(result.problems):,} problem(s):\n  " + format_list(result.problems, 50, "\n  "))
    else:
        print_line("Every row can be used." if result.warnings else "No problems.")
    for preflight in result.preflights:
        print_preflight(preflight)


def _get_check_status(result: CheckResult) -> int:
    if result.problems:
        return InputError.exit_status
    return ROWS_FAILED_STATUS if any(preflight.failed for preflight in result.preflights) else 0


CHECK = Command(
    name="check",
    description="Count a table's posts, list its problems, and with --llm try an LLM on two posts.",
    function="stancelab.commands.check:check",
    directories=("cache",),
    add_arguments=_add_check_arguments,
    preprocessors=(merge_llm_settings,),
    print_result=_print_check_result,
    get_exit_status=_get_check_status,
)
