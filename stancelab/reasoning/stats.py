"""The counts, costs and failures of a generation call."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stancelab.llm.cost import Usage


@dataclass
class Failure:
    """A cell that could not be generated. `row` is the row's number in a file, or its index label in a DataFrame."""

    row: Any
    id: str
    task: str
    reason: str

    def to_dict(self) -> dict[str, Any]:
        return {"row": self.row, "id": self.id, "task": self.task, "reason": self.reason}


@dataclass
class Estimate:
    """The result of a dry run.

    Attributes:
        requests: The number of distinct requests.
        to_generate: The number of requests that would be sent.
        submitted: The number of requests that are in an open batch of the Batch API.
        tokens: The usage of the requests that would be sent, with each reply at its maximum length, and with every
            possible follow-up.
        cost: The cost of `tokens`, or None without prices.
        follow_ups: The number of follow-ups, in addition to `to_generate`, that new replies without a verdict may need.
        follow_up_cost: Their part of `cost`.
    """

    requests: int
    to_generate: int
    submitted: int
    tokens: Usage
    cost: float | None
    follow_ups: int = 0
    follow_up_cost: float | None = None

    def __add__(self, other: Estimate) -> Estimate:
        return Estimate(
            requests=self.requests + other.requests,
            to_generate=self.to_generate + other.to_generate,
            submitted=self.submitted + other.submitted,
            tokens=self.tokens + other.tokens,
            cost=_add_costs(self.cost, other.cost),
            follow_ups=self.follow_ups + other.follow_ups,
            follow_up_cost=_add_costs(self.follow_up_cost, other.follow_up_cost),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "requests": self.requests,
            "to_generate": self.to_generate,
            "submitted": self.submitted,
            "tokens": self.tokens.to_dict(),
            "cost": self.cost,
            "follow_ups": self.follow_ups,
            "follow_up_cost": self.follow_up_cost,
        }


@dataclass
class GenerationStats:
    """What a call requested, reused and failed to get.

    Attributes:
        cached: The number of distinct requests that the cache answered.
        generated: The number of distinct requests that an LLM answered.
        failed: The number of cells in `failures`.
        cut_off: The number of replies that reached the token limit.
        unreadable: The number of replies without a verdict, even after their follow-up.
        follow_ups: The number of requests in `cached` and `generated` that asked again, for the label alone.
        tokens: The billed usage, with that of failed attempts and hidden reasoning. Cached replies add none.
        cost: The cost of `tokens`, or None without prices.
        resumed_cost: The part of `cost` that an interrupted run of the same job spent.
        unconfirmed_cost: The maximum cost, in addition to `cost`, of the requests whose usage was never reported.
        estimate: Set only by a dry run.
        failures: The reason for each failed cell.
        skipped: A description of each row that `skip_bad` dropped.
    """

    cached: int = 0
    generated: int = 0
    failed: int = 0
    cut_off: int = 0
    unreadable: int = 0
    follow_ups: int = 0
    tokens: Usage = field(default_factory=Usage)
    cost: float | None = None
    resumed_cost: float = 0.0
    unconfirmed_cost: float = 0.0
    estimate: Estimate | None = None
    failures: list[Failure] = field(default_factory=list, repr=False)
    skipped: list[str] = field(default_factory=list, repr=False)

    def __add__(self, later: GenerationStats) -> GenerationStats:
        """Return the totals of two steps on the same posts. A later step's `skipped` includes the earlier one's."""
        estimates = [estimate for estimate in (self.estimate, later.estimate) if estimate]
        return GenerationStats(
            cached=self.cached + later.cached,
            generated=self.generated + later.generated,
            failed=self.failed + later.failed,
            cut_off=self.cut_off + later.cut_off,
            unreadable=self.unreadable + later.unreadable,
            follow_ups=self.follow_ups + later.follow_ups,
            tokens=self.tokens + later.tokens,
            cost=_add_costs(self.cost, later.cost),
            resumed_cost=self.resumed_cost + later.resumed_cost,
            unconfirmed_cost=self.unconfirmed_cost + later.unconfirmed_cost,
            estimate=sum(estimates[1:], estimates[0]) if estimates else None,
            failures=self.failures + later.failures,
            skipped=later.skipped or self.skipped,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "cached": self.cached,
            "generated": self.generated,
            "failed": self.failed,
            "cut_off": self.cut_off,
            "unreadable": self.unreadable,
            "follow_ups": self.follow_ups,
            "tokens": self.tokens.to_dict(),
            "cost": self.cost,
            "resumed_cost": self.resumed_cost,
            "unconfirmed_cost": self.unconfirmed_cost,
            "estimate": self.estimate.to_dict() if self.estimate else None,
            "failures": [failure.to_dict() for failure in self.failures],
            "skipped": self.skipped,
        }


def get_failures_path(out: Path) -> Path:
    """Return the file that lists the failures of the output table `out`."""
    return out.with_name(f"{out.name}.failed.csv")


def _add_costs(first: float | None, second: float | None) -> float | None:
    return None if first is None and second is None else (first or 0) + (second or 0)
