"""Declare `demo`."""

from typing import TYPE_CHECKING

from stancelab.cli.command import Command
from stancelab.cli.generation_output import get_generation_status
from stancelab.cli.output import print_leaderboards
from stancelab.cli.terminal import print_line, print_tables

if TYPE_CHECKING:
    from stancelab.commands.demo import DemoResult


def _print_demo_result(result: DemoResult) -> None:
    from stancelab.reporting.tables import Table, format_number

    for column, text in result.example.items():
        print_line(f"{column.title()}: {text}")
    print_leaderboards(result)
    header = ["System", *(f"{cue.title()} ({count} posts)" for cue, count in result.cue_counts.items())]
    rows = [
        [name, *(format_number(accuracies[cue], ".0%") for cue in result.cue_counts)]
        for name, accuracies in result.accuracy_by_cue.items()
    ]
    note = "Text: the image is decorative. Image: the text is uninformative. Sarcasm: the text means the opposite."
    print_tables([Table("Accuracy by how a post conveys its stance", header, rows, note)])
    print_line(f"\n{result.generated} LLM requests were made. The sample is {result.sample}.")
    print_line(result.caveat)
    print_line("Next: `stancelab report --out report.html`, or `stancelab check` on a table of your own.")


DEMO = Command(
    name="demo",
    description="Run both stages and the comparison on a bundled sample.",
    function="stancelab.commands.demo:demo",
    directories=("cache", "runs"),
    print_result=_print_demo_result,
    get_exit_status=get_generation_status,
)
