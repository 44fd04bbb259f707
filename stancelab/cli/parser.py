"""Build the argument parser from the declared commands."""

import argparse
from typing import Any

from stancelab.cli.arguments import CommandParser
from stancelab.cli.command import Command
from stancelab.cli.commands import COMMANDS
from stancelab.cli.commands.cache import CACHE_COMMANDS
from stancelab.utils.version import __version__


class _IgnoreAction(argparse.Action):
    """Accept and discard an option, so that a script can pass the same directories to every command."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _add_command(subparsers: argparse._SubParsersAction[CommandParser], command: Command) -> None:
    parser = subparsers.add_parser(
        command.name,
        help=command.description,
        description=command.description,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.set_defaults(command=command)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    for name in ("cache", "runs"):
        if name in command.directories:
            parser.add_argument(f"--{name}", metavar="DIR", help=f"the {name} directory (default: ./{name})")
        else:
            parser.add_argument(f"--{name}", action=_IgnoreAction, help=argparse.SUPPRESS)
    command.add_arguments(parser)


def build_parser() -> CommandParser:
    """Return the parser. Its result has the `Command` as `command`, and only the options that were set."""
    parser = CommandParser(
        prog="stancelab",
        description="Multimodal stance detection. Start with `stancelab demo`.",
        epilog="Exit status: 0 success, 2 invalid input, 3 finished with failed rows, 130 interrupted, 1 other errors.",
    )
    parser.add_argument("--version", action="version", version=f"stancelab {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in COMMANDS:
        _add_command(subparsers, command)

    description = "Inspect and maintain the cache."
    cache_parser = subparsers.add_parser("cache", help=description, description=description)
    cache_subparsers = cache_parser.add_subparsers(metavar="ACTION", required=True)
    for command in CACHE_COMMANDS:
        _add_command(cache_subparsers, command)
    return parser
