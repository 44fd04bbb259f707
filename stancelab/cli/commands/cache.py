"""Declare the subcommands of `stancelab cache`, whose functions return dicts."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from stancelab.cli.arguments import CommandParser
from stancelab.cli.command import Command
from stancelab.cli.output import format_counts
from stancelab.cli.terminal import print_line
from stancelab.utils.errors import StancelabError, format_list


def _print_cache_result(result: Mapping[str, Any]) -> None:
    for name, value in result.items():
        match value:
            case dict():
                for llm, counts in value.items():
                    print_line(f"{llm}: {format_counts(counts)}")
            case list():
                print_line(f"{name}: {format_list(value) or 'none'}")
            case _:
                print_line(f"{name}: {value:,}")


def _print_removed_counts(counts: Mapping[str, int]) -> None:
    print_line(f"Removed: {format_counts(counts)}.")


def _add_export_arguments(parser: CommandParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the file to write, such as replies.jsonl.gz")
    parser.add_argument("--llm", help="export only this LLM's replies")


def _add_import_arguments(parser: CommandParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file that `cache export` wrote")


def _add_prune_arguments(parser: CommandParser) -> None:
    parser.add_argument("--llm", help="remove this LLM's replies and rejected parameters instead")
    parser.add_argument("--damaged", action="store_true", help="remove any damage instead, and keep every intact entry")
    parser.add_argument(
        "--batches",
        action="store_true",
        help="remove the records of batches that the provider did not find instead",
    )


_create_command = partial(Command, directories=("cache",), print_result=_print_cache_result, serialize_result=dict)

CACHE_COMMANDS = (
    _create_command(name="stats", description="Count replies, tokens and features.", function="stancelab.cache:stats"),
    _create_command(
        name="verify",
        description="Check every entry against its checksum.",
        function="stancelab.cache:verify",
        get_exit_status=lambda result: StancelabError.exit_status if result["damaged"] else 0,
    ),
    _create_command(
        name="export",
        description="Write the replies to one portable file.",
        function="stancelab.cache:export_cache",
        add_arguments=_add_export_arguments,
    ),
    _create_command(
        name="import",
        description="Add the replies in an exported file.",
        function="stancelab.cache:import_cache",
        add_arguments=_add_import_arguments,
    ),
    _create_command(
        name="prune",
        description="Remove the encoder features, or the entries that an option selects.",
        function="stancelab.cache:prune",
        add_arguments=_add_prune_arguments,
        print_result=_print_removed_counts,
    ),
)
