"""The results of `check --llm`, and the JSON objects that it prints."""

from dataclasses import dataclass
from typing import Any, Literal

from stancelab.llm.cost import Usage

type Support = Literal["works", "absent", "not tested"]


@dataclass
class Exchange:
    """One post's request and its result.

    Attributes:
        row: The row's number in a file, or its index label in a DataFrame.
        prompt: The request's turns.
        reply: The reply without its reasoning, or None if the request failed.
        is_truncated: Whether the reply reached the token limit.
        verdict: The label that the reply or its follow-up states.
        probabilities: The probability of each label, if the reply has any.
        failure: Why the request or its follow-up failed, or an empty string.
    """

    row: Any
    prompt: str
    reply: str | None
    is_truncated: bool
    verdict: str | None
    probabilities: dict[str, float] | None
    failure: str

    def to_dict(self) -> dict[str, Any]:
        return {
            "row": self.row,
            "prompt": self.prompt,
            "reply": self.reply,
            "cut_off": self.is_truncated,
            "verdict": self.verdict,
            "probabilities": self.probabilities,
            "failure": self.failure,
        }


@dataclass
class Projection:
    """What one task still needs for the whole table.

    Attributes:
        request_count: The number of requests that the cache lacks.
        tokens: Their likely usage, or None if no reply reported its own.
        cost: The cost of `tokens`, or None without prices.
        max_cost: The cost if every reply reaches its limit, as `--dry-run` gives it.
        min_seconds: The duration if the engine's full concurrency adds no latency. It is None if no request was timed.
        max_seconds: The duration at one request at a time.
    """

    request_count: int
    tokens: Usage | None = None
    cost: float | None = None
    max_cost: float | None = None
    min_seconds: float | None = None
    max_seconds: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "requests": self.request_count,
            "tokens": self.tokens.to_dict() if self.tokens else None,
            "cost": self.cost,
            "max_cost": self.max_cost,
            "min_seconds": self.min_seconds,
            "max_seconds": self.max_seconds,
        }


@dataclass
class TaskPreflight:
    """The exchanges of one task, and its projection to the whole table."""

    task: str
    exchanges: list[Exchange]
    projection: Projection

    def to_dict(self) -> dict[str, Any]:
        exchanges = [exchange.to_dict() for exchange in self.exchanges]
        return {"task": self.task, "exchanges": exchanges, "projection": self.projection.to_dict()}


@dataclass
class Preflight:
    """What two posts showed about one LLM.

    Attributes:
        llm: The LLM's name.
        device: Where it runs.
        features: What the replies showed of `token_limit`, `images`, `constrained_labels` and `probabilities`.
        startup_seconds: How much longer the first post took than the second, or None if either was cached.
        generated: The number of replies that the LLM generated. The others were cached.
        cost: What those replies cost, or None without prices.
        tasks: The results of each task.
    """

    llm: str
    device: str
    features: dict[str, Support]
    startup_seconds: float | None
    generated: int
    cost: float | None
    tasks: list[TaskPreflight]

    @property
    def failed(self) -> int:
        """The number of exchanges that failed."""
        return sum(bool(exchange.failure) for task in self.tasks for exchange in task.exchanges)

    def to_dict(self) -> dict[str, Any]:
        return {
            "llm": self.llm,
            "device": self.device,
            "features": self.features,
            "startup_seconds": self.startup_seconds,
            "generated": self.generated,
            "failed": self.failed,
            "cost": self.cost,
            "tasks": [task.to_dict() for task in self.tasks],
        }
