"""Parse the output of a batch that has ended. A malformed line affects only its own request."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from stancelab.llm.cost import Usage
from stancelab.llm.engines.protocol import MALFORMED_DATA_ERRORS, Outcome, Response, load_json, parse_response
from stancelab.llm.engines.redaction import redact_message
from stancelab.llm.messages import RequestError

QUEUE_FULL_CODE = "token_limit_exceeded"


@dataclass
class BatchOutput:
    """The results of one batch.

    Attributes:
        status: The provider's final status.
        outcomes: The outcome of each readable line, by its `custom_id`.
        usage: The tokens that the provider reported.
        unknown_usage_count: The number of lines whose tokens are not in `usage`.
        malformed_count: The number of lines that could not be read.
        errors: The message of each error of the whole batch, by its code.
    """

    status: str
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    unknown_usage_count: int = 0
    malformed_count: int = 0
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def is_queue_full(self) -> bool:
        return QUEUE_FULL_CODE in self.errors and not self.outcomes

    def describe_errors(self) -> str:
        return "; ".join(f"{code}: {message}" for code, message in self.errors.items()) or "no reason given"

    def describe_missing_line(self, batch_id: str) -> str:
        if self.malformed_count:
            return f"the output of batch {batch_id} has {self.malformed_count:,} malformed line(s) and no reply for it"
        return f"batch {batch_id} ended ({self.status}) without a reply"


def parse_batch_output(
    batch: Any, lines: Iterable[bytes], llm_name: str, api_key: str, get_prompt_texts: Callable[[str], list[str]]
) -> BatchOutput:
    """Return the output of the provider's `batch` object, whose output and error files have `lines`."""
    output = BatchOutput(batch.status)
    for error in (batch.errors.data if batch.errors else None) or []:
        output.errors[redact_message(str(error.code), api_key)] = redact_message(str(error.message), api_key)
    for line in lines:
        try:
            record = load_json(line)
            key = record["custom_id"]
            output.outcomes[key] = _parse_record(record, llm_name, api_key, get_prompt_texts(key))
        except MALFORMED_DATA_ERRORS:
            output.malformed_count += 1
    usages = [outcome.usage for outcome in output.outcomes.values()]
    output.usage = sum(filter(None, usages), Usage())
    output.unknown_usage_count = output.malformed_count + usages.count(None)
    if output.unknown_usage_count and batch.usage and batch.usage.total_tokens:  # The total covers those lines too.
        output.usage = Usage(batch.usage.input_tokens, batch.usage.total_tokens - batch.usage.input_tokens)
        output.unknown_usage_count = 0
    return output


def _parse_record(record: dict[str, Any], llm_name: str, api_key: str, prompt_texts: list[str]) -> Outcome:
    if response := record.get("response"):
        return parse_response(Response(response["status_code"], response["body"], {}), llm_name, api_key, prompt_texts)
    error = record["error"]
    return Outcome(RequestError(redact_message(f"{error.get('code')}: {error.get('message')}", api_key)), Usage())
