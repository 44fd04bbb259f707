"""Print the preflight of `check --llm`."""

from textwrap import indent
from typing import TYPE_CHECKING

from stancelab.cli.terminal import print_line

if TYPE_CHECKING:
    from stancelab.commands.preflight.results import Exchange, Preflight, Projection

_FEATURE_TITLES = {
    "token_limit": "Token limit",
    "images": "Images",
    "constrained_labels": "Constrained labels",
    "probabilities": "Label probabilities",
}
_ABSENCE_NOTES = {
    "token_limit": "A reply exceeded it, so a job can cost more than its estimate.",
    "images": "Choose a vision model, or pass --text-only.",
    "constrained_labels": "A reply without a label gets one follow-up request.",
    "probabilities": "The replies do not compare the labels' likelihoods. zeroshot --samples N gives vote shares.",
}
_DURATION_UNITS = {"days": 86400, "hours": 3600, "minutes": 60}


def print_preflight(preflight: Preflight) -> None:
    """Print each exchange, then the device and the features, and then what the whole table needs."""
    for task in preflight.tasks:
        for exchange in task.exchanges:
            _print_exchange(task.task, exchange)
    print_line(f"\n=== {preflight.llm} ===\nDevice: {preflight.device}")
    for name, support in preflight.features.items():
        print_line(f"{_FEATURE_TITLES[name]}: {support}. {_ABSENCE_NOTES[name] if support == 'absent' else ''}".strip())
    if preflight.startup_seconds is not None:
        print_line(f"Start: about {_format_duration(preflight.startup_seconds)}.")
    if preflight.cost:
        print_line(f"These requests cost {preflight.cost:,.4f}.")
    if not (preflight.generated or preflight.failed):
        print_line("These replies were cached, so no request was sent. To time the LLM again, pass another --cache.")
    print_line("The rest of the table:")
    for task in preflight.tasks:
        print_line(f"  {task.task}: {_format_projection(task.projection)}.")
    if any(task.projection.tokens and task.projection.cost is None for task in preflight.tasks):
        print_line("For a paid service, set --price-in and --price-out to estimate the cost.")


def _print_exchange(task_name: str, exchange: Exchange) -> None:
    print_line(f"\n=== {task_name}, row {exchange.row} ===\n{indent(exchange.prompt, '  ')}")
    if exchange.reply is not None:
        print_line(f"Reply{' (cut off)' if exchange.is_truncated else ''}:\n{indent(exchange.reply, '  ')}")
    if exchange.verdict:
        shares = ", ".join(f"{label} {share:.3f}" for label, share in (exchange.probabilities or {}).items())
        print_line(f"Verdict: {exchange.verdict}{f' ({shares})' if shares else ''}")
    if exchange.failure:
        print_line(f"Failed: {exchange.failure}")


def _format_projection(projection: Projection) -> str:
    parts = [f"{projection.request_count:,} requests"]
    if not projection.request_count:
        return parts[0]
    if tokens := projection.tokens:
        parts.append(f"about {tokens.prompt_tokens:,} tokens in and {tokens.completion_tokens:,} out")
    if projection.cost is not None:
        parts.append(f"a likely cost of {projection.cost:,.4f}")
    if projection.max_cost is not None:
        parts.append(f"a cost of up to {projection.max_cost:,.4f}")
    if projection.min_seconds is not None and projection.max_seconds is not None:
        fastest, slowest = map(_format_duration, (projection.min_seconds, projection.max_seconds))
        parts.append(f"up to {slowest}" if fastest == slowest else f"{fastest} to {slowest}")
    return "; ".join(parts)


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in _DURATION_UNITS.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.1f} seconds"
