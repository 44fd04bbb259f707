"""Starts engines on demand, and keeps one local engine loaded between jobs."""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

from stancelab.llm.engine import Engine, Responder
from stancelab.llm.settings import LLM, RaySettings


class EngineLoader:
    """Holds at most one local engine, which it unloads before it loads another."""

    def __init__(self) -> None:
        self._exit_stack = ExitStack()
        self._responders: dict[tuple[LLM, str], Responder] = {}

    @contextmanager
    def acquire_responder(self, engine: Engine[Any], identity: str) -> Generator[Responder]:
        """Yield the engine's responder. `identity` is the digest of its identity, so changed weights are reloaded."""
        llm = engine.llm
        if isinstance(llm, RaySettings) and llm.ray:
            from stancelab.llm.replicas import connect_replicas

            self.unload_engine()  # This machine is a node of the cluster.
            with connect_replicas(llm.ray, llm, identity) as responder:
                yield responder
        elif not engine.is_local:
            with engine.start() as responder:
                yield responder
        else:
            if (llm, identity) not in self._responders:
                self.unload_engine()
                self._responders[llm, identity] = self._exit_stack.enter_context(engine.start())
                self._exit_stack.callback(self._responders.clear)
            # A failed job unloads the engine, so that the next one does not reuse a server that has died.
            with self._exit_stack:
                yield self._responders[llm, identity]
                self._exit_stack = self._exit_stack.pop_all()

    def unload_engine(self) -> None:
        self._exit_stack.close()
