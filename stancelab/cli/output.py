"""Print the results that several commands share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from stancelab.cli.terminal import print_line, print_tables
from stancelab.utils.errors import format_list

if TYPE_CHECKING:
    from stancelab.commands.combine import CombineResult
    from stancelab.commands.compare import CompareResult
    from stancelab.commands.zeroshot import ZeroshotResult
    from stancelab.runs.run import Run


def format_counts(counts: Mapping[str, int]) -> str:
    return format_list([f"{name} {count:,}" for name, count in counts.items()], 20) or "none"


def print_run_metrics(result: Run | ZeroshotResult | CombineResult) -> None:
    from stancelab.data.checks import format_leakage
    from stancelab.runs.record import read_run_record

    scores = "accuracy {accuracy:.3f}, macro F1 {macro_f1:.3f}, weighted F1 {weighted_f1:.3f}"
    record = read_run_record(result.run) if result.run else None
    print_line(
        f"{result.name} on the {record.data.split if record else 'test'} rows: {scores.format_map(result.metrics)}."
    )
    if abstention_rate := result.metrics["abstentions"]:
        print_line(f"{abstention_rate:.1%} of them have no prediction, and count as wrong.")
    if record and record.leaked_row_count:
        print_line(format_leakage(record.leaked_row_count, record.data.test_row_count))
        if record.metrics_without_leaks:
            print_line(f"Without them: {scores.format_map(record.metrics_without_leaks)}.")
    print_line(f"Saved as {result.run}.")


def print_leaderboards(result: CompareResult, details: bool = False) -> None:
    from stancelab.reporting.comparison_tables import build_comparison_tables

    print_tables(build_comparison_tables(result.boards, details))
