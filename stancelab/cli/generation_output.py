"""Print the requests, the cost and the failures of a command that uses an LLM."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from stancelab.cli.command import ROWS_FAILED_STATUS
from stancelab.cli.terminal import print_line
from stancelab.utils.errors import format_list

if TYPE_CHECKING:
    from stancelab.llm.budget import Spending
    from stancelab.reasoning.stats import Estimate, GenerationStats


def get_generation_status(result: Any) -> int:
    return ROWS_FAILED_STATUS if result.failed else 0


def _print_estimate(estimate: Estimate, cached_count: int) -> None:
    tokens = estimate.tokens
    print_line(f"{estimate.requests:,} requests: {cached_count:,} cached, {estimate.to_generate:,} to make.")
    if estimate.submitted:
        print_line(f"Pending in submitted batches: {estimate.submitted:,}.")
    if estimate.follow_ups:
        cost = "" if estimate.follow_up_cost is None else f", costing up to {estimate.follow_up_cost:,.4f}"
        print_line(f"Replies without a verdict may add up to {estimate.follow_ups:,} follow-up requests{cost}.")
    if not tokens.prompt_tokens and estimate.cost is None:
        return
    print_line(f"Total tokens: about {tokens.prompt_tokens:,} in, and at most {tokens.completion_tokens:,} out.")
    if estimate.cost is None:
        print_line("Set --price-in and --price-out to estimate the cost.")
    else:
        print_line(f"Cost: up to about {estimate.cost:,.4f}.")


def print_spending(spending: GenerationStats | Spending) -> None:
    """Print the billed tokens and their cost."""
    if (tokens := spending.tokens).total:
        cost = "" if spending.cost is None else f", costing {spending.cost:,.4f}"
        print_line(f"Used {tokens.prompt_tokens:,} prompt and {tokens.completion_tokens:,} completion tokens{cost}.")
    if spending.resumed_cost:
        print_line(f"That includes {spending.resumed_cost:,.4f} spent before this job was interrupted.")
    if spending.unconfirmed_cost:
        print_line(f"Requests whose usage was not reported may have cost up to {spending.unconfirmed_cost:,.4f} more.")


def _print_failures(stats: GenerationStats, out: Path | None) -> None:
    from stancelab.reasoning.stats import get_failures_path

    messages = [
        f"row {failure.row}{f' (id {failure.id})' if failure.id else ''}, {failure.task}: {failure.reason}"
        for failure in stats.failures
    ]
    print_line("Failed, and requested again on the next run:\n  " + format_list(messages, 10, "\n  "))
    if out:
        print_line(f"All failures are in {get_failures_path(out)}.")


def print_generation_stats(
    stats: GenerationStats, out: Path | None, *, kept_count: int = 0, can_retry: bool = True
) -> None:
    """Print the estimate of a dry run, or else the requests, the cost and the failures."""
    if stats.estimate:
        _print_estimate(stats.estimate, stats.cached)
        return
    if stats.generated or stats.cached or stats.failed or kept_count:
        kept = f", {kept_count:,} filled cells kept" if kept_count else ""
        print_line(f"{stats.generated:,} generated, {stats.cached:,} cached, {stats.failed:,} failed{kept}.")
    print_spending(stats)
    if stats.cut_off:
        hint = " --retry cut-off requests them again with twice the token limit." if can_retry else ""
        print_line(f"Truncated replies: {stats.cut_off:,}.{hint}")
    if stats.follow_ups:
        print_line(f"Follow-ups, which asked for the label that a reply did not state: {stats.follow_ups:,}.")
    if stats.unreadable:
        hint = " --retry unreadable requests them again." if can_retry else ""
        print_line(f"Replies without a verdict: {stats.unreadable:,}.{hint}")
    if stats.failures:
        _print_failures(stats, out)


def print_output_path(out: Path | None, estimate: Estimate | None) -> None:
    if out and not estimate:
        print_line(f"Wrote {out}.")
