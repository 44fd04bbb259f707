"""Declare `sample`, `merge-labels` and `agreement`."""

import textwrap
from typing import TYPE_CHECKING

from stancelab.cli.arguments import CommandParser
from stancelab.cli.command import Command
from stancelab.cli.data_arguments import add_data_arguments
from stancelab.cli.output import format_counts
from stancelab.cli.terminal import print_line, print_tables

if TYPE_CHECKING:
    from stancelab.commands.agreement import AgreementResult
    from stancelab.commands.merge_labels import MergeLabelsResult
    from stancelab.commands.sample import SampleResult

GROUPS_HELP = "comma-separated columns; a date takes :day, :week, :month, :quarter, :year or :YYYY-MM-DD"
MAX_PRINTED_DISAGREEMENT_COUNT = 100


def add_date_arguments(parser: CommandParser) -> None:
    parser.add_argument("--date-format", metavar="FORMAT", help="the format of ambiguous dates, such as %%d/%%m/%%Y")
    parser.add_argument("--timezone", metavar="ZONE", help="the time zone of a date's periods (default: UTC)")


def _add_sample_arguments(parser: CommandParser) -> None:
    add_data_arguments(parser, skip_bad=False)
    parser.add_argument("--sample-size", type=int, required=True, metavar="N", help="the number of distinct posts")
    parser.add_argument("--out", required=True, metavar="SHEET", help="the sheet to write, such as sheet.xlsx")
    parser.add_argument("--method", help="random (default), stratified or uncertainty")
    parser.add_argument(
        "--stratify-by", metavar="COLUMNS", help=f"the strata (default: predicted labels): {GROUPS_HELP}"
    )
    parser.add_argument("--prediction", metavar="COLUMN", help="the column of machine labels (default: prediction)")
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed (default: 0)")
    add_date_arguments(parser)


def _print_sample_result(result: SampleResult) -> None:
    print_line(f"Wrote {result.out}: {len(result.table):,} of {result.eligible_posts:,} posts ({result.description}).")
    print_line(f"Give each rater a copy. Keep {result.design}, which `merge-labels` reads.")


def _add_merge_arguments(parser: CommandParser) -> None:
    add_data_arguments(parser, multiple_files=False)
    parser.add_argument("sheets", metavar="SHEET", nargs="+", help="a filled sheet, named after its rater")
    parser.add_argument("--out", required=True, metavar="FILE", help="the table to write")
    parser.add_argument("--raters", metavar="NAMES", help="each sheet's rater, comma-separated (default: file names)")


def _print_merge_result(result: MergeLabelsResult) -> None:
    from stancelab.reporting.tables import Table

    rows = [
        [
            str(disagreement.row),
            textwrap.shorten(disagreement.id, 40),
            " ".join(disagreement.text.split())[:80],
            ", ".join(f"{rater}: {label}" for rater, label in disagreement.ratings.items()),
            disagreement.label or "(tie)",
        ]
        for disagreement in sorted(result.disagreements, key=lambda disagreement: disagreement.label is not None)
    ]
    if rows:
        note = "To decide a post, type its label in the table's label column."
        if len(rows) > MAX_PRINTED_DISAGREEMENT_COUNT:
            note += f" --json lists all {len(rows):,}."
        header = ["Row", "ID", "Text", "Ratings", "Label"]
        print_tables([Table("Disagreements", header, rows[:MAX_PRINTED_DISAGREEMENT_COUNT], note, len(header))])
    print_line(f"Ratings: {format_counts(result.rater_columns)}.")
    print_line(f"Wrote {result.out}: {result.labelled:,} labelled, {result.ties:,} tied, {result.unrated:,} not rated.")


def _add_agreement_arguments(parser: CommandParser) -> None:
    add_data_arguments(parser, skip_bad=False)
    parser.add_argument(
        "--rater-columns", metavar="COLUMNS", help="comma-separated columns of labels (default: every label_by_RATER)"
    )


def _print_agreement_result(result: AgreementResult) -> None:
    from stancelab.reporting.tables import Table, format_number

    coefficients = {("Krippendorff's alpha", "all"): result.krippendorff_alpha}
    kappas = {" and ".join(pair): kappa for pair, kappa in result.pairwise_kappa.items() if kappa.rows}
    coefficients |= {("Cohen's kappa", pair): kappa for pair, kappa in kappas.items()}
    rows = [[*names, *map(format_number, values), f"{count:,}"] for names, (count, *values) in coefficients.items()]
    note = "From and To are the 95% interval. A coefficient is undefined if its rows have fewer than two labels."
    print_tables([Table("Agreement", ["Coefficient", "Columns", "Value", "From", "To", "Rows"], rows, note, 2)])


SAMPLE = Command(
    name="sample",
    description="Draw posts for people to label, as a sheet with no machine label.",
    function="stancelab.commands.sample:sample_posts",
    directories=("runs",),
    add_arguments=_add_sample_arguments,
    print_result=_print_sample_result,
)
MERGE_LABELS = Command(
    name="merge-labels",
    description="Import the raters' sheets, and list their disagreements.",
    function="stancelab.commands.merge_labels:merge_labels",
    directories=("runs",),
    add_arguments=_add_merge_arguments,
    print_result=_print_merge_result,
)
AGREEMENT = Command(
    name="agreement",
    description="Measure the agreement between columns of labels.",
    function="stancelab.commands.agreement:compute_agreement",
    add_arguments=_add_agreement_arguments,
    print_result=_print_agreement_result,
)
