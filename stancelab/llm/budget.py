"""The budget, which counts every charge of a command in a ledger and enforces the cost limit."""

from collections.abc import Collection, Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from stancelab.cache import Cache
from stancelab.cache.ledger import Charge, Ledger
from stancelab.llm.cost import Usage
from stancelab.llm.settings import LLM
from stancelab.utils.errors import InputError

ROUNDING_TOLERANCE = 1e-12
PRICE_HINT = "Pass --price-in and --price-out, each per million tokens."


@dataclass
class Spending:
    """What was billed within a `Budget.track_spending` block.

    Attributes:
        tokens: The tokens that servers reported, for replies and for failed attempts.
        cost: The cost of `tokens`.
        resumed_cost: The part of `cost` that an interrupted run of the same job spent.
        unconfirmed_cost: The maximum cost, in addition to `cost`, of the requests whose usage was never reported.
    """

    tokens: Usage = field(default_factory=Usage)
    cost: float = 0.0
    resumed_cost: float = 0.0
    unconfirmed_cost: float = 0.0


class Budget:
    """A cost limit that several calls share. Every `max_cost` parameter accepts a budget in place of a number.

    Each attempt is charged its maximum cost before it is sent, and its actual cost once the server reports that. The
    charges of a `track_spending` block that does not finish count toward the block that resumes its jobs.

    Args:
        limit: The maximum cost, or None for no limit.
        cache_only: Whether a request that the cache lacks is an error, so that no engine is started.

    Example:
        >>> budget = Budget(5)
        >>> with budget.track_spending() as spending:
        ...     for path in ("posts.csv", "new.csv"):
        ...         result = stancelab.generate(path, "openai:MODEL", price_in=0.5, price_out=2, max_cost=budget)
        >>> spending.cost <= 5
        True
    """

    def __init__(self, limit: float | None = None, *, cache_only: bool = False) -> None:
        if limit is not None and not limit >= 0:
            raise InputError(f"--max-cost must be 0 or more, not {limit}.")
        self.limit = limit
        self.cache_only = cache_only
        self._committed_cost = 0.0
        self._rejected_cost = 0.0
        self._unconfirmed_costs: dict[str, float] = {}
        self._resumed_charge_ids: set[str] = set()
        self._spendings: list[Spending] = []
        self._ledger: Ledger | None = None
        self._resumed_ledgers: list[Ledger] = []
        self._counted_paths: set[Path] = set()

    @contextmanager
    def track_spending(self) -> Generator[Spending]:
        """Yield the running totals of the block. The outermost block deletes its ledgers, unless it raises."""
        self._spendings.append(spending := Spending())
        earlier_ids, is_finished = set(self._unconfirmed_costs), False
        try:
            yield spending
            is_finished = True
        finally:
            self._spendings.pop()
            new_ids = self._unconfirmed_costs.keys() - earlier_ids
            spending.unconfirmed_cost = sum((self._unconfirmed_costs[charge_id] for charge_id in new_ids), 0.0)
            if not self._spendings:
                for ledger in filter(None, (*self._resumed_ledgers, self._ledger)):
                    ledger.close(delete=is_finished)
                    self._counted_paths.add(ledger.path)
                self._ledger, self._resumed_ledgers = None, []

    def resume_spending(self, cache: Cache, keys: Collection[str]) -> None:
        """Count the charges of the interrupted runs of the job whose requests have the cache `keys`."""
        if self.cache_only:
            return
        for ledger in Ledger.lock_interrupted(cache, keys):
            self._resumed_ledgers.append(ledger)
            if ledger.path not in self._counted_paths:
                for charge in ledger.read_charges():
                    self._apply_charge(charge, is_resumed=True)

    def open_ledger(self, cache: Cache, keys: Collection[str]) -> None:
        """Store the charges that follow, so that a job with the same cache `keys` can resume them."""
        self._ledger = self._ledger or Ledger.create(cache)
        self._ledger.append_key_sample(keys)

    def can_afford(self, cost: float) -> bool:
        if self.limit is None or not cost or self._committed_cost + cost <= self.limit + ROUNDING_TOLERANCE:
            return True
        self._rejected_cost = cost
        return False

    def describe_shortfall(self) -> str:
        """Return why `can_afford` last returned False."""
        remainder = max(0.0, (self.limit or 0) - self._committed_cost)
        return (
            f"Only {remainder:,.4f} of --max-cost {self.limit:g} remains, and an unsent request can cost up to "
            f"{self._rejected_cost:,.4f}."
        )

    def record_charge(self, charge: Charge) -> None:
        """Add `charge`, which replaces any unconfirmed charge with its ID."""
        was_reserved = charge.id in self._unconfirmed_costs
        self._apply_charge(charge)
        if self._ledger and (charge.cost or was_reserved):
            self._ledger.append_charge(charge)

    def _apply_charge(self, charge: Charge, is_resumed: bool = False) -> None:
        if charge.id in self._resumed_charge_ids:  # An interrupted run confirmed it already.
            return
        self._committed_cost += charge.cost - self._unconfirmed_costs.pop(charge.id, 0.0)
        if not charge.is_confirmed:
            self._unconfirmed_costs[charge.id] = charge.cost
            return
        if is_resumed:
            self._resumed_charge_ids.add(charge.id)
        for spending in self._spendings:
            spending.tokens += Usage(charge.prompt_tokens, charge.completion_tokens)
            spending.cost += charge.cost
            spending.resumed_cost += charge.cost if is_resumed else 0


type CostLimit = float | Budget | None
"""The type of `max_cost`: a limit for one call, a budget that several calls share, or None."""


def resolve_budget(max_cost: CostLimit, llms: Iterable[LLM]) -> Budget:
    """Return the budget of a call that uses `llms`, or raise an `InputError` if its limit could not be enforced."""
    budget, llms = max_cost if isinstance(max_cost, Budget) else Budget(max_cost), list(llms)
    if budget.limit is None:
        return budget
    if budget is not max_cost and not any(llm.has_prices for llm in llms):
        raise InputError(f"--max-cost needs prices. {PRICE_HINT}")
    if unpriced_names := [llm.name for llm in llms if llm.is_paid_service and not llm.has_prices]:
        raise InputError(f"--max-cost needs the prices of {unpriced_names[0]}. {PRICE_HINT}")
    return budget
