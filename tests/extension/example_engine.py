"""A keyword baseline as an engine. Register it with `stancelab.register_engine("keyword", KeywordEngine)`."""

from contextlib import contextmanager
from typing import Annotated

from stancelab import AFFECTS_REPLIES, LLM, Engine, Reply


class KeywordSettings(LLM):
    keyword: Annotated[str, AFFECTS_REPLIES] = "love"  # Part of the cache key, and recorded in runs.


class KeywordEngine(Engine[KeywordSettings]):
    settings_class = KeywordSettings
    runs_in_process = True

    @contextmanager
    def start(self):
        # Load a model here, and release it after the yield. A fully cached job never calls this.
        yield self.process_requests

    def process_requests(self, requests, job):
        for key, request in requests.items():
            label = "favor" if self.llm.keyword in request.prompt else "against"
            job.record_reply(key, Reply(self.llm.name, f"Stance: {label}"))
