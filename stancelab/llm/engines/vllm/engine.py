"""`vllm:MODEL`: a vLLM server that runs at `base_url`, or that stancelab starts."""

import logging
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from stancelab.cache import Cache
from stancelab.cache.weights import compute_directory_digest, find_model_directory
from stancelab.llm.engine import Responder
from stancelab.llm.engines.errors import BadRequestError
from stancelab.llm.engines.http_engine import HTTPEngine
from stancelab.llm.engines.parameters import LOW_TOKEN_LIMIT, REASONING_TOKENS, TOP_LOGPROBS, UnsupportedParameters
from stancelab.llm.engines.protocol import Outcome
from stancelab.llm.engines.vllm.gpus import describe_gpus
from stancelab.llm.engines.vllm.settings import DEFAULT_CONCURRENCY, VLLMSettings
from stancelab.llm.engines.vllm.sizing import Capacity, select_model_gpus
from stancelab.llm.job import Job
from stancelab.llm.messages import REASONING_TAGS, Reply, Request

logger = logging.getLogger(__name__)

TEMPLATE_ARGUMENTS = "chat_template_kwargs"
# The server would take any omitted sampling parameter from the model's generation_config.json.
NEUTRAL_SAMPLING = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0}


class VLLMEngine(HTTPEngine[VLLMSettings]):
    settings_class = VLLMSettings
    api_key_variable = "VLLM_API_KEY"
    default_concurrency = DEFAULT_CONCURRENCY
    supports_choices = True

    def __init__(self, llm: VLLMSettings, cache: Cache) -> None:
        super().__init__(llm, cache)
        self._unsupported = UnsupportedParameters(cache, llm.name, "vllm")

    @property
    def reasoning_tokens(self) -> int:
        return REASONING_TOKENS if self.llm.thinking or LOW_TOKEN_LIMIT in self._unsupported else 0

    def describe_device(self) -> str:
        return (
            super().describe_device() if self.urls else f"a vLLM server on {describe_gpus(select_model_gpus(self.llm))}"
        )

    def get_identity(self) -> dict[str, Any]:
        model = self.llm.model
        identity: dict[str, Any] = {"engine": "vllm", "launch": self.llm.get_launch_options()}
        if self.llm.thinking:
            identity["thinking"] = True
        if self.urls:
            return identity | {"model": model, **self.resolve_server_identity()}
        if directory := find_model_directory(model):
            return identity | {"weights": compute_directory_digest(directory, self.cache)}
        return identity | {"model": model, "root": model}

    def get_parameters(self, request: Request) -> dict[str, Any]:
        parameters: dict[str, Any] = {
            "max_tokens": request.max_tokens + self.reasoning_tokens,
            "temperature": request.temperature,
            "return_prompt_text": True,  # It shows whether the chat template has opened a reasoning block.
            **NEUTRAL_SAMPLING,
        }
        if TEMPLATE_ARGUMENTS not in self._unsupported:
            parameters[TEMPLATE_ARGUMENTS] = {"enable_thinking": self.llm.thinking}
        if request.temperature:
            parameters["seed"] = request.sample_index
        if request.choices and not self.reasoning_tokens:  # The constraint would replace the reasoning.
            parameters["structured_outputs"] = {"choice": list(request.choices)}
        if request.logprobs:
            parameters |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        return parameters

    def adapt_parameters(self, outcome: Outcome, sent_parameters: dict[str, Any]) -> bool:
        match outcome.result:
            case Reply() as reply if not reply.answer and not self.llm.thinking:
                return self._allow_reasoning(reply, outcome.has_reasoning, sent_parameters)
            case BadRequestError(parameters=["chat_template" | "chat_template_kwargs", *_]):
                self._unsupported.add(TEMPLATE_ARGUMENTS)  # Mistral's tokenizers have no chat template.
                return TEMPLATE_ARGUMENTS in sent_parameters
        return False

    @contextmanager
    def start(self) -> Generator[Responder]:
        from stancelab.llm.engines.sender import send_requests

        if self.urls:
            self.verify_servers()
            yield partial(send_requests, self, self.urls)
        else:
            with _ManagedServer(self) as server:
                yield server.process_requests

    def _allow_reasoning(self, reply: Reply, has_reasoning: bool, sent_parameters: dict[str, Any]) -> bool:
        """Detect a model that ignores `enable_thinking` from a reply without an answer. Return whether to resend."""
        tag = next((tag for tag in REASONING_TAGS if reply.text.lstrip().startswith(tag)), "")
        has_own_tag = bool(tag) and tag not in str(sent_parameters["messages"])  # A reply may quote its post.
        if (has_reasoning or has_own_tag) and not self.reasoning_tokens:
            self._unsupported.add(LOW_TOKEN_LIMIT)
            logger.warning(f"{self.llm.model} always reasons, so each request allows {REASONING_TOKENS:,} more tokens.")
        was_restricted = "structured_outputs" in sent_parameters or sent_parameters["max_tokens"] < REASONING_TOKENS
        return bool(self.reasoning_tokens and was_restricted)


class _ManagedServer(ExitStack):
    """A server that starts with the capacity for its first job, and restarts if a later job needs more."""

    def __init__(self, engine: VLLMEngine) -> None:
        super().__init__()
        self._engine = engine
        self._capacity = Capacity()
        self._url = ""

    def process_requests(self, requests: dict[str, Request], job: Job) -> None:
        from stancelab.llm.engines.sender import send_requests
        from stancelab.llm.engines.vllm.server import run_server

        engine, llm = self._engine, self._engine.llm
        required = Capacity.from_requests(requests.values(), llm.image_size, engine.reasoning_tokens)
        if not (self._url and self._capacity.covers(required)):
            self.close()
            self._capacity = self._capacity.extend_to(required)
            self._url = self.enter_context(run_server(llm, engine.cache.directory, engine.api_key, self._capacity))
        send_requests(engine, [self._url], requests, job)
