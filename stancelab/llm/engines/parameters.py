"""The optional parameters of an `openai:` request, and what a server's responses reveal about them.

This module names no model.
"""

import logging
from typing import Any

from stancelab.cache import Cache
from stancelab.cache.maintenance import UNNAMED_PARAMETERS_KEY_PREFIX, get_parameters_key
from stancelab.llm.engines.errors import BadRequestError
from stancelab.llm.engines.protocol import Outcome
from stancelab.llm.messages import Reply, Request
from stancelab.llm.settings import LLM
from stancelab.utils.errors import EngineError, format_option
from stancelab.utils.files import check_format, compute_digest

logger = logging.getLogger(__name__)

PARAMETERS_FORMAT = 1
REASONING_TOKENS = 8192
MIN_COMPLETION_TOKENS = 16
TOP_LOGPROBS = 20
OPENAI_TOP_LOGPROBS = 5
LOW_TOKEN_LIMIT = "brevity"
"""Stored among the unsupported parameters of a model whose reasoning counts toward its token limit."""

_CHANGES = {
    "max_tokens": "the token limit is sent as `max_completion_tokens`",
    "max_completion_tokens": "the token limit is sent as `max_tokens`",
    "top_logprobs": f"`top_logprobs` is {OPENAI_TOP_LOGPROBS}",
    "temperature": f"`temperature` is omitted, and each request allows {REASONING_TOKENS:,} tokens for reasoning",
    LOW_TOKEN_LIMIT: f"each request allows {REASONING_TOKENS:,} tokens for reasoning",
}


class UnsupportedParameters(set[str]):
    """The parameters that an LLM does not support within `scope`. They are cached until `cache prune --llm`."""

    def __init__(self, cache: Cache, llm_name: str, scope: str) -> None:
        self._cache = cache
        self._key = get_parameters_key(llm_name, scope)
        if stored := cache.metadata.get_json(self._key):
            check_format(stored["format"], PARAMETERS_FORMAT, f"The cached parameters of {llm_name}")
        super().__init__(
            stored["unsupported"] if stored else cache.metadata.get_json(UNNAMED_PARAMETERS_KEY_PREFIX + scope) or ()
        )

    def add(self, name: str) -> None:
        super().add(name)
        self._cache.metadata.put_json(self._key, {"format": PARAMETERS_FORMAT, "unsupported": sorted(self)})


class ParameterPolicy:
    """Chooses the parameters of each request for one model at one provider.

    Args:
        llm: The LLM, whose `temperature` is never omitted if it is set.
        cache: Where the unsupported parameters are stored.
        provider: The provider's host and path.
        reasoning_effort: The user's setting, which is never omitted.
        is_official_api: Whether the server is OpenAI's own. Any other gets `max_tokens`, which all of them enforce.
    """

    def __init__(
        self, llm: LLM, cache: Cache, provider: str, reasoning_effort: str | None, is_official_api: bool
    ) -> None:
        self._llm = llm
        self._is_official_api = is_official_api
        self._user_settings = {"reasoning_effort": reasoning_effort, "temperature": llm.temperature}
        digest = compute_digest([provider, llm.model, reasoning_effort, llm.temperature])
        self.unsupported = UnsupportedParameters(cache, llm.name, digest)
        self._is_reported = False

    @property
    def reasoning_tokens(self) -> int:
        """Reasoning counts toward the completion limit, so a reasoning model gets a higher limit."""
        is_requested = self._user_settings["reasoning_effort"] not in (None, "none")
        return REASONING_TOKENS if is_requested or self.unsupported & {"temperature", LOW_TOKEN_LIMIT} else 0

    def get_parameters(self, request: Request, **extra_parameters: Any) -> dict[str, Any]:
        """Return the parameters of `request`, with those of `extra_parameters` that the server has not rejected."""
        parameters = self._get_token_limit(request) | extra_parameters
        parameters["reasoning_effort"] = self._user_settings["reasoning_effort"] or "none"
        parameters["temperature"] = request.temperature
        if request.temperature:
            parameters["seed"] = request.sample_index
        parameters = {name: value for name, value in parameters.items() if name not in self.unsupported}
        if request.logprobs and "logprobs" not in self.unsupported:
            is_limited = self._is_official_api or "top_logprobs" in self.unsupported
            parameters |= {"logprobs": True, "top_logprobs": OPENAI_TOP_LOGPROBS if is_limited else TOP_LOGPROBS}
        return parameters

    def adapt_parameters(self, outcome: Outcome, sent_parameters: dict[str, Any]) -> bool:
        """Update the parameters after `outcome`, and return whether its request should be sent again."""
        match outcome.result:
            case BadRequestError() as error:
                return self._omit_rejected_parameter(error, sent_parameters)
            case Reply() as reply if self._needs_higher_limit(reply, outcome.has_reasoning, sent_parameters):
                self._add_unsupported(LOW_TOKEN_LIMIT, f"{self._llm.model} reasons before it answers")
                return reply.is_truncated
        return False

    def report_changes(self) -> None:
        """Log, once, what an earlier command detected."""
        if self.unsupported and not self._is_reported:
            changes = "; ".join(map(_describe_change, sorted(self.unsupported)))
            command = f"stancelab cache prune {format_option('--llm', self._llm.name)}"
            logger.info(f"For {self._llm.model}, {changes}. `{command}` resets that, and removes its replies.")
        self._is_reported = True

    def _get_token_limit(self, request: Request) -> dict[str, Any]:
        prefers_new_name = self._is_official_api or "max_tokens" in self.unsupported
        if prefers_new_name and "max_completion_tokens" not in self.unsupported:
            return {"max_completion_tokens": max(request.max_tokens, MIN_COMPLETION_TOKENS) + self.reasoning_tokens}
        return {"max_tokens": request.max_tokens + self.reasoning_tokens}

    def _omit_rejected_parameter(self, error: BadRequestError, sent_parameters: dict[str, Any]) -> bool:
        name = next((name for name in error.parameters if name in sent_parameters.keys() - {"model", "messages"}), None)
        if name is None:
            return False
        if (value := self._user_settings.get(name)) is not None:
            raise EngineError(f"{self._llm.model} does not support the setting {name}={value} ({error})")
        if {name, *self.unsupported} >= {"max_tokens", "max_completion_tokens"}:
            raise EngineError(f"{self._llm.model} accepts neither max_tokens nor max_completion_tokens ({error})")
        if name.endswith("logprobs"):
            name = "top_logprobs" if sent_parameters["top_logprobs"] > OPENAI_TOP_LOGPROBS else "logprobs"
        self._add_unsupported(name, f"{self._llm.model} does not support `{name}` as sent ({error})")
        if name == "reasoning_effort" and "mandatory" in str(error):
            self._add_unsupported(LOW_TOKEN_LIMIT, f"{self._llm.model} always reasons")
        return True

    @staticmethod
    def _needs_higher_limit(reply: Reply, has_reasoning: bool, sent_parameters: dict[str, Any]) -> bool:
        """Return whether reasoning truncated the reply, or came close. It is no risk if it is exempt from the limit."""
        limit = sent_parameters.get("max_tokens") or sent_parameters["max_completion_tokens"]
        if limit >= REASONING_TOKENS:
            return False
        if has_reasoning and limit / 2 < reply.completion_tokens <= limit:
            return True
        return reply.is_truncated and not reply.answer

    def _add_unsupported(self, name: str, cause: str) -> None:
        if name not in self.unsupported:
            self.unsupported.add(name)
            logger.warning(f"{cause}, so {_describe_change(name)}.")


def _describe_change(name: str) -> str:
    return _CHANGES.get(name, f"`{name}` is omitted")
