"""The arguments that select and read a table."""

import argparse
from typing import Any

from stancelab.cli import registry_help
from stancelab.cli.arguments import CommandParser, KeyValueAction


class _FileListAction(argparse.Action):
    """Store one value as it is, and several as a list."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


def add_data_arguments(
    parser: CommandParser, *, skip_bad: bool = True, multiple_files: bool = True, required: bool = True
) -> None:
    """Add DATA and the options of `load`. Unset `multiple_files` if another positional has a variable count."""
    value_count = ("+" if required else "*") if multiple_files else 1
    data_action = parser.add_argument("data", metavar="DATA", nargs=value_count, action=_FileListAction)
    parser.defer_help(data_action, registry_help.describe_benchmarks)
    add_argument = parser.add_argument_group("data").add_argument
    add_argument("--target", action="append", help="the target of rows that have none; repeat it for a row per target")
    add_argument("--text-columns", metavar="COLUMNS", help="join these comma-separated columns into the text")
    add_argument("--line-break", metavar="MARKER", help="read this marker in the text, such as <br>, as a newline")
    add_argument(
        "--image-pattern", metavar="PATTERN", help="each row's image, relative to its table, such as 'img/{id}.*'"
    )
    add_argument("--codebook", metavar="FILE", help="label definitions and spellings (TOML), or a bundled codebook")
    add_argument(
        "--column",
        dest="columns",
        action=KeyValueAction,
        metavar="ROLE=NAME",
        help="the header of a standard column, such as text=tweet, or none to ignore one; repeatable",
    )
    add_argument("--split", help="select these comma-separated splits: train, dev, test")
    add_argument("--limit", type=int, metavar="N", help="select N rows, in a deterministic sample of every split")
    add_argument("--split-seed", type=int, metavar="N", help="the seed for splits that the table lacks (default: 0)")
    add_argument("--encoding", help="the encoding of a text file (default: UTF-8, UTF-16 or Windows-1252)")
    if skip_bad:
        add_argument(
            "--skip-bad", action="store_true", help="skip and list invalid rows (not for check, combine or score)"
        )
