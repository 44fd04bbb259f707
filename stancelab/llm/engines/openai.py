"""`openai:MODEL`: the OpenAI API, or a compatible provider."""

import os
from collections.abc import Generator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import Field

from stancelab.cache import Cache
from stancelab.llm.engine import Responder
from stancelab.llm.engines.http_engine import HTTPEngine, HTTPSettings
from stancelab.llm.engines.parameters import ParameterPolicy
from stancelab.llm.engines.protocol import Outcome
from stancelab.llm.engines.urls import get_api_root, get_provider
from stancelab.llm.job import Job
from stancelab.llm.messages import Request
from stancelab.llm.settings import AFFECTS_REPLIES
from stancelab.utils.errors import EngineError

OPENAI_URL = "https://api.openai.com/v1"
OPENAI_BATCH_DISCOUNT = 0.5


class OpenAISettings(HTTPSettings):
    is_paid_service = True

    batch: bool = Field(False, description="Use OpenAI's Batch API.")
    reasoning_effort: Annotated[str | None, AFFECTS_REPLIES] = Field(
        None, description="Effort of a reasoning model; by default `none`, if the model accepts it."
    )
    detail: Annotated[Literal["auto", "low", "high", "original"] | None, AFFECTS_REPLIES] = Field(
        None, description="OpenAI's image detail."
    )


class OpenAIEngine(HTTPEngine[OpenAISettings]):
    settings_class = OpenAISettings
    api_key_variable = "OPENAI_API_KEY"
    default_concurrency = 32

    def __init__(self, llm: OpenAISettings, cache: Cache) -> None:
        super().__init__(llm, cache)
        default_url = os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/") or OPENAI_URL
        self.urls = self.urls or [get_api_root(default_url)]
        self.provider = get_provider(self.urls[0])
        self._policy = ParameterPolicy(llm, cache, self.provider, llm.reasoning_effort, self.is_official_api)

    @property
    def is_official_api(self) -> bool:
        return self.urls == [OPENAI_URL]

    @property
    def direct_price_factor(self) -> float:
        """The ratio of the provider's ordinary prices to its batch prices, which is known only for OpenAI."""
        return 1 / OPENAI_BATCH_DISCOUNT if self.is_official_api else 1

    @property
    def extra_headers(self) -> dict[str, str]:
        headers = {
            "OpenAI-Organization": os.environ.get("OPENAI_ORG_ID"),
            "OpenAI-Project": os.environ.get("OPENAI_PROJECT_ID"),
        }
        return {name: value for name, value in headers.items() if value}

    @property
    def image_options(self) -> dict[str, Any]:
        return {"detail": self.llm.detail} if self.llm.detail else {}

    @property
    def reasoning_tokens(self) -> int:
        return self._policy.reasoning_tokens

    def get_identity(self) -> dict[str, Any]:
        return {
            "engine": "openai",
            "model": self.llm.model,
            "reasoning_effort": self.llm.reasoning_effort or "none",
            "detail": self.llm.detail,
            **({} if self.is_official_api else self.resolve_server_identity()),
            "provider": self.provider,
        }

    def get_parameters(self, request: Request) -> dict[str, Any]:
        # vLLM reports a `root`. Its `prompt_text` shows whether the chat template has opened a reasoning block.
        extra_parameters = {"return_prompt_text": True} if "root" in self.weights_identity else {}
        return self._policy.get_parameters(request, **extra_parameters)

    def adapt_parameters(self, outcome: Outcome, sent_parameters: dict[str, Any]) -> bool:
        return self._policy.adapt_parameters(outcome, sent_parameters)

    @contextmanager
    def start(self) -> Generator[Responder]:
        if not self.is_official_api:
            self.verify_servers()
        elif not self.api_key:
            raise EngineError(f"Set {self.api_key_variable} to use {self.llm.name}.")
        self._policy.report_changes()
        yield self._process_requests

    def _process_requests(self, requests: dict[str, Request], job: Job) -> None:
        from stancelab.llm.engines.batch.runner import BatchRunner
        from stancelab.llm.engines.ollama import adapt_to_ollama
        from stancelab.llm.engines.sender import send_requests

        if not self.is_official_api:
            adapt_to_ollama(self, requests.values(), self._policy.unsupported)
        batch_runner = BatchRunner(self, job, self.direct_price_factor)
        batch_runner.resume_batches(requests)
        if self.llm.batch:
            batch_runner.run(requests)
            return
        batch_runner.wait_for_all_batches()
        if remaining_requests := {key: request for key, request in requests.items() if key in job.pending}:
            send_requests(self, self.urls, remaining_requests, job)
