"""The interface through which an engine reports its results and keeps within the budget."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import contextmanager
from itertools import count
from uuid import uuid4

from stancelab.cache.ledger import Charge
from stancelab.llm.budget import Budget
from stancelab.llm.cost import Calibration, Prices, Usage, estimate_usage, get_prices
from stancelab.llm.messages import Reply, Request
from stancelab.llm.settings import LLM


class Job(ABC):
    """The requests for one LLM. An engine calls `record_reply` or `record_failure` as each one completes.

    Attributes:
        pending: The requests without a result, by cache key.
        prices: The prices at which attempts are charged, or None.
        usage: The tokens that this job consumed. Cached replies add none.
        reservations: The ID of the unconfirmed charge of each attempt in flight, by cache key.
    """

    def __init__(self, llm: LLM, budget: Budget | None = None) -> None:
        self.llm = llm
        self.budget = budget or Budget()
        self.prices = get_prices(llm)
        self.pending: dict[str, Request] = {}
        self.usage = Usage()
        self.calibration = Calibration()
        self.reservations: dict[str, str] = {}
        self._charge_ids = map(f"{uuid4().hex}-{{}}".format, count())

    @abstractmethod
    def store_reply(self, key: str, reply: Reply) -> None:
        """Store the reply to the request `key`, whose usage is charged already."""

    @abstractmethod
    def store_failure(self, key: str, reason: str) -> None:
        """Mark the request `key` as failed, whose usage is charged already."""

    def record_reply(self, key: str, reply: Reply) -> None:
        """Charge and store the reply to the request `key`."""
        self.charge_usage(key, Usage.from_reply(reply) if reply.total_tokens else None)
        self.store_reply(key, reply)

    def record_failure(self, key: str, reason: str, usage: Usage | None = None) -> None:
        """Mark the request `key` as failed. `usage` is what it consumed nevertheless."""
        self.charge_usage(key, usage or Usage())
        self.store_failure(key, reason)

    def create_follow_ups(self, key: str) -> dict[str, Request]:
        """Return the requests that the reply to `key` makes necessary, which are now pending.

        An engine may call this after `record_reply`, to answer them while their prefix is cached. Otherwise they are
        sent in a later call of its responder.
        """
        return {}

    def get_former_keys(self) -> dict[str, str]:
        """Return the key of each pending request, by the different key that an earlier version gave it."""
        return {}

    @property
    def has_replies(self) -> bool:
        """Whether the LLM has answered any request of this job, in this process or an earlier one."""
        return bool(self.usage.total)

    @property
    def is_mostly_cached(self) -> bool:
        """Whether so few requests lack a reply that they are probably those that failed in an earlier run."""
        return False

    @property
    def has_cost_limit(self) -> bool:
        return self.budget.limit is not None and any(self.prices or ())

    def estimate_max_usage(self, request: Request) -> Usage:
        return estimate_usage(request, self.llm)

    def estimate_reserved_usage(self, request: Request) -> Usage:
        """Return the maximum usage of `request`, raised by as much as servers have exceeded estimates."""
        return self.calibration.adjust_estimate(request, self.estimate_max_usage(request))

    def estimate_calibrated_usage(self, key: str) -> Usage:
        """Return the usage to reserve for the pending request `key`."""
        return self.estimate_reserved_usage(self.pending[key])

    def get_sample_count(self, key: str) -> int:
        """Return the number of billed attempts that have calibrated the estimate of a pending request."""
        return self.calibration.get_sample_count(self.pending[key])

    def can_afford(self, key: str) -> bool:
        return self.budget.can_afford(self.estimate_calibrated_usage(key).apply_prices(self.prices))

    @contextmanager
    def scale_prices(self, factor: float) -> Generator[None]:
        """Charge the attempts within the block at `factor` times the LLM's prices."""
        prices = self.prices
        self.prices = (factor * prices[0], factor * prices[1]) if prices else None
        try:
            yield
        finally:
            self.prices = prices

    def reserve_budget(self, key: str) -> bool:
        """Reserve the maximum cost of a pending request. If this returns False, the request must not be sent."""
        if not self.prices or key in self.reservations:
            return True
        cost = self.estimate_calibrated_usage(key).apply_prices(self.prices)
        if not self.budget.can_afford(cost):
            return False
        self.reservations[key] = next(self._charge_ids)
        self.budget.record_charge(Charge(self.reservations[key], cost))
        return True

    def charge_usage(self, key: str, usage: Usage | None) -> None:
        """Replace the reservation of one attempt with its `usage`. If that is unknown, the reservation is kept."""
        charge_id = self.reservations.pop(key, None)
        self.calibrate_estimates(key, usage)
        if usage is not None and (charge_id or usage.total):
            self.confirm_charge(charge_id or next(self._charge_ids), usage, self.prices)

    def calibrate_estimates(self, key: str, usage: Usage | None) -> None:
        """Compare the usage of an attempt with its estimate, unless the attempt was free."""
        if self.has_cost_limit and usage != Usage() and (request := self.pending.get(key)):
            self.calibration.add_sample(request, self.estimate_max_usage(request), usage or Usage())

    def confirm_charge(self, charge_id: str, usage: Usage, prices: Prices | None) -> Charge:
        """Record the reported `usage` of an attempt or a batch, and return its charge."""
        self.usage += usage
        charge = Charge(charge_id, usage.apply_prices(prices), True, usage.prompt_tokens, usage.completion_tokens)
        self.budget.record_charge(charge)
        return charge


def describe_empty_reply(reply: Reply) -> str:
    """Return why a reply that has no answer is a failure."""
    return "the reply was cut off before its answer; raise max_tokens" if reply.is_truncated else "empty reply"
