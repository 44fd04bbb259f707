"""The base class of engines."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, ClassVar

from stancelab.cache import Cache, CacheWriteError
from stancelab.cache.maintenance import get_identity_key
from stancelab.llm.job import Job
from stancelab.llm.messages import Request
from stancelab.llm.registry import ENGINES
from stancelab.llm.settings import LLM
from stancelab.llm.task import Task
from stancelab.utils.errors import StancelabError

type Responder = Callable[[dict[str, Request], Job], None]
"""Processes requests, and records each result in the job under the request's key. An `EngineError` stops the job."""


class Engine[S: LLM](ABC):
    """Runs or calls an LLM. Construction must be cheap: only `start` loads a model or starts a server.

    Attributes:
        settings_class: The subclass of `LLM` that declares this engine's settings.
        runs_in_process: Whether the engine only runs a model in this process. `predict` reuses such an LLM from a
            run's record; any other must be named again, so that a run cannot send posts elsewhere.
        supports_choices: Whether the engine constrains a reply to one of the request's `choices`.
        default_concurrency: The number of requests that a server receives at once, unless `concurrency` is set.
        is_reachable: False if `resolve_identity` could not reach the model, and returned a cached identity.
    """

    settings_class: ClassVar[type[LLM]] = LLM
    runs_in_process: ClassVar[bool] = False
    supports_choices: ClassVar[bool] = False
    default_concurrency: ClassVar[int] = 1
    is_reachable = True

    def __init__(self, llm: S, cache: Cache) -> None:
        self.llm = llm
        self.cache = cache

    @classmethod
    def adapt_task(cls, task: Task, llm: S) -> Task:
        """Return the task as this engine performs it, or raise an `InputError` if it cannot. Must be idempotent."""
        return task

    @property
    def is_local(self) -> bool:
        """Whether the started engine holds this machine's memory. At most one local engine is loaded at a time."""
        return True

    @property
    def reasoning_tokens(self) -> int:
        """The number of hidden reasoning tokens that a request allows in addition to `max_tokens`."""
        return 0

    def describe_device(self) -> str:
        """Return where the model runs, for the user to read."""
        if not self.runs_in_process:
            return "unknown"
        from stancelab.backend.device import describe_device

        return describe_device()

    def get_identity(self) -> dict[str, Any]:
        """Return everything apart from the request that changes a reply. It is part of each cache key.

        The default is the LLM's name and the engine's own `AFFECTS_REPLIES` settings. Extend it with a version of
        the weights if they can change under the same name.
        """
        reply_settings = self.llm.get_reply_settings()
        engine_settings = {name: value for name, value in reply_settings.items() if name not in LLM.model_fields}
        return {"engine": self.llm.engine, "model": self.llm.model, **engine_settings}

    def get_former_identity(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        """Return the less specific identity under which an earlier version cached this engine's replies, if any.

        Such a reply is moved to the first engine that requests it.
        """
        return None

    @abstractmethod
    def start(self) -> AbstractContextManager[Responder]:
        """Load the model or start the server, and release it on exit. The responder may be called for many jobs."""

    def resolve_identity(self, fetch: Callable[[], dict[str, Any]], scope: str = "") -> dict[str, Any]:
        """Return and cache the result of `fetch`. If the model is unreachable, return a cached result instead.

        That is the last result for this `scope`, such as a server's address, or else the last for the LLM's name.
        """
        keys = get_identity_key(self.llm.name, scope), get_identity_key(self.llm.name)
        cached_identities: dict[str, dict[str, Any] | None] = {key: self.cache.metadata.get_json(key) for key in keys}
        try:
            identity = fetch()
        except StancelabError:
            if (cached_identity := next(filter(None, cached_identities.values()), None)) is None:
                raise
            self.is_reachable = False
            return cached_identity
        for key, cached_identity in cached_identities.items():
            if identity != cached_identity:
                with suppress(CacheWriteError):  # A read-only cache still serves its replies.
                    self.cache.metadata.put_json(key, identity)
        return identity


def create_engine(llm: LLM, cache: Cache) -> Engine[Any]:
    engine: Engine[Any] = ENGINES[llm.engine](llm, cache)
    return engine


def adapt_task(task: Task, llm: LLM) -> Task:
    """Return `task` as `llm` performs it. Call this before deriving requests, stamps or provenance from the task."""
    adapted_task: Task = ENGINES[llm.engine].adapt_task(task, llm)
    return adapted_task
