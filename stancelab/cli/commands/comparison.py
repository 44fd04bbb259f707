"""Declare `compare`, `ablate` and `report`."""

from typing import TYPE_CHECKING

from stancelab.cli.arguments import CommandParser
from stancelab.cli.command import Command
from stancelab.cli.comparison import OUTPUT_FORMATS, print_comparison
from stancelab.cli.data_arguments import add_data_arguments
from stancelab.cli.preprocessors import merge_run_directories
from stancelab.cli.run_arguments import add_metric_argument, add_run_list_argument, add_training_arguments
from stancelab.cli.terminal import print_line, print_tables

if TYPE_CHECKING:
    from stancelab.commands.ablate import AblateResult
    from stancelab.commands.report import ReportResult


def _add_leaderboard_arguments(parser: CommandParser) -> None:
    add_run_list_argument(parser)
    add_metric_argument(parser)
    parser.add_argument("--baseline", metavar="NAME", help="test each system against this one, instead of all pairs")
    parser.add_argument(
        "--contrast",
        dest="contrasts",
        action="append",
        nargs=2,
        metavar="NAME",
        help="test these two systems, instead of all pairs; repeatable",
    )


def _add_compare_arguments(parser: CommandParser) -> None:
    _add_leaderboard_arguments(parser)
    parser.add_argument("--details", action="store_true", help="add every metric, class, target, cost and test")
    parser.add_argument("--format", dest="output_format", choices=OUTPUT_FORMATS, help="the format (default: table)")
    parser.add_argument("--out", metavar="FILE", help="a .json, .csv, .md or .tex file to write")


COMPARE = Command(
    name="compare",
    description="Rank runs, with confidence intervals and paired tests.",
    function="stancelab.cli.comparison:compare_and_save",
    directories=("runs",),
    add_arguments=_add_compare_arguments,
    preprocessors=(merge_run_directories,),
    print_result=print_comparison,
)


def _add_ablate_arguments(parser: CommandParser) -> None:
    parser.add_argument("--factor", help="cot (default), a generated column, a Boolean setting, or KEY=VALUE")
    parser.add_argument("--controls", action="store_true", help="add shuffled, verdict-only and masked rationales")
    parser.add_argument("--control-seeds", metavar="SEEDS", help="the seeds of the control arms (default: --seeds)")
    add_metric_argument(parser)
    add_data_arguments(parser)
    add_training_arguments(parser)


def _print_ablate_result(result: AblateResult) -> None:
    from stancelab.reporting.score_tables import build_ablation_table

    print_tables([build_ablation_table(result.factor, result.arms, result.leaderboard)])
    print_line()
    for finding in result.findings:
        print_line(finding)


ABLATE = Command(
    name="ablate",
    description="Train with and without a factor, and test the difference.",
    function="stancelab.commands.ablate:ablate",
    directories=("cache", "runs"),
    add_arguments=_add_ablate_arguments,
    print_result=_print_ablate_result,
)


def _add_report_arguments(parser: CommandParser) -> None:
    _add_leaderboard_arguments(parser)
    parser.add_argument("--out", metavar="FILE", required=True, help="the HTML file to write")
    parser.add_argument("--figures", metavar="DIR", help="also save each figure as a PDF in this directory")
    parser.add_argument(
        "--image-size", type=int, metavar="PIXELS", help="the longest side of an image (default: by their number)"
    )
    parser.add_argument("--explain", metavar="IDS", help="the posts to show attention for, or none (default: three)")


def _print_report_result(result: ReportResult) -> None:
    print_line(f"Wrote {result.out}.")
    if result.figures:
        print_line(f"Saved {len(result.figures)} figures as PDF.")


REPORT = Command(
    name="report",
    description="Write an HTML report of the runs.",
    function="stancelab.commands.report:report",
    directories=("cache", "runs"),
    add_arguments=_add_report_arguments,
    preprocessors=(merge_run_directories,),
    print_result=_print_report_result,
)
