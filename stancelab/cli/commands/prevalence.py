"""Declare `prevalence`."""

from pathlib import Path
from typing import TYPE_CHECKING

from stancelab.cli.arguments import CommandParser
from stancelab.cli.command import Arguments, Command
from stancelab.cli.commands.annotation import GROUPS_HELP, add_date_arguments
from stancelab.cli.data_arguments import add_data_arguments
from stancelab.cli.llm_arguments import add_llm_arguments
from stancelab.cli.preprocessors import merge_llm_settings
from stancelab.cli.terminal import print_line, print_tables
from stancelab.utils.errors import format_list

if TYPE_CHECKING:
    from stancelab.commands.shares.result import PrevalenceResult
    from stancelab.reporting.tables import Table


def _add_prevalence_arguments(parser: CommandParser) -> None:
    parser.add_argument("run", metavar="[RUN]", help="a trained run that predicts DATA; omit it to use --prediction")
    add_data_arguments(parser, required=False)
    parser.add_argument("--prediction", metavar="COLUMN", help="the column of machine labels (default: prediction)")
    parser.add_argument("--group-by", metavar="COLUMNS", help=f"the groups to compare: {GROUPS_HELP}")
    add_date_arguments(parser)
    parser.add_argument(
        "--interval-width", type=float, metavar="WIDTH", help="count the labels needed for this width (default: 0.1)"
    )
    parser.add_argument(
        "--out", metavar="FILE", help="write the shares, and the differences to NAME.differences.SUFFIX"
    )
    parser.add_argument("--plot", metavar="FILE", help="write a figure, as PNG, PDF or SVG")
    add_llm_arguments(parser)


def _separate_run_from_data(arguments: Arguments) -> None:
    """Pass the first positional argument as a part of `data`, unless it names a run."""
    data = arguments.pop("data", [])
    paths = [data] if isinstance(data, str) else data
    if "prediction" in arguments or not paths or Path(arguments["run"]).expanduser().is_file():
        paths = [arguments.pop("run"), *paths]
    arguments["data"] = paths[0] if len(paths) == 1 else paths


def _build_share_table(result: PrevalenceResult) -> Table:
    from stancelab.evaluation.prevalence import MIN_GOLD_ROW_COUNT
    from stancelab.reporting.tables import Table, format_number

    text_header = ["Target", *result.shares[0].group, "Label"]
    rows = [
        [
            share.target,
            *share.group.values(),
            share.label,
            *(format_number(value, ".1%") for value in (share.share, share.low, share.high, share.naive)),
            f"{share.gold_rows:,} (too few)" if share.too_few_gold_rows else f"{share.gold_rows:,}",
            f"{share.rows:,}",
            format_number(share.additional_gold_rows, ","),
        ]
        for share in result.shares
    ]
    note = (
        "From and To are the 95% interval. More labels is about how many a group needs for intervals that are "
        f"{100 * result.interval_width:g} points wide."
    )
    if size := result.additional_sample_size:
        note += f" A further random sample of {size:,} would give every group that many."
    if any(share.too_few_gold_rows for share in result.shares):
        note += f" A group with under {MIN_GOLD_ROW_COUNT} gold rows has too few to be compared with others."
    if result.left_out:
        note += f" {result.left_out:,} rows are the run's train and dev posts: they are counted, but are not gold rows."
    header = [*text_header, "Share", "From", "To", "Naive count", "Gold rows", "Rows", "More labels"]
    return Table("Label shares", header, rows, note, len(text_header))


def _build_difference_table(result: PrevalenceResult) -> Table:
    from stancelab.reporting.tables import Table

    rows = [
        [
            ", ".join(filter(None, [item.target, *item.group.values()])),
            f"{item.first} minus {item.second}",
            item.label,
            *(f"{100 * value:+.1f}" for value in (item.difference, item.low, item.high)),
            f"{100 * item.simultaneous_low:+.1f} to {100 * item.simultaneous_high:+.1f}",
            "yes" if item.simultaneous_low > 0 or item.simultaneous_high < 0 else "no",
        ]
        for item in result.differences
    ]
    header = ["Within", "Comparison", "Label", "Difference", "From", "To", "Simultaneous", "Significant"]
    note = (
        "From and To are the 95% interval of a comparison that you chose in advance. The simultaneous intervals hold "
        f"for all {len(rows):,} together, and a difference is significant if its simultaneous interval excludes 0."
    )
    return Table("Differences, in percentage points", header, rows, note, text_column_count=3)


def _print_prevalence_result(result: PrevalenceResult) -> None:
    print_tables([_build_share_table(result), *([_build_difference_table(result)] if result.differences else [])])
    if result.files:
        print_line(f"\nWrote {format_list(result.files)}.")
    print_line(f"\nMethods\n{result.methods}")


PREVALENCE = Command(
    name="prevalence",
    description="Estimate each label's share of the posts, and compare groups.",
    function="stancelab.commands.prevalence:prevalence",
    directories=("cache",),
    add_arguments=_add_prevalence_arguments,
    preprocessors=(merge_llm_settings, _separate_run_from_data),
    print_result=_print_prevalence_result,
)
