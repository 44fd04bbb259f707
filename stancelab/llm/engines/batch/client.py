"""Calls to OpenAI's Batch API, with retries. The `openai` package is imported on the first call."""

from collections.abc import Callable
from functools import cached_property
from typing import IO, Any

import tenacity

from stancelab.llm.engines.client import compute_backoff
from stancelab.llm.engines.error_responses import parse_error_response
from stancelab.llm.engines.errors import TransientError
from stancelab.llm.engines.http_engine import HTTPEngine
from stancelab.llm.engines.redaction import redact_content
from stancelab.utils.errors import EngineError

ENDPOINT = "/v1/chat/completions"


class BatchCallRejectedError(EngineError):
    """The provider rejected a call with `status`, so the call had no effect."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class BatchClient:
    def __init__(self, engine: HTTPEngine[Any]) -> None:
        self.engine = engine

    @cached_property
    def _client(self) -> Any:
        import openai

        return openai.OpenAI(base_url=self.engine.urls[0], api_key=self.engine.api_key or "none", max_retries=0)

    def upload_file(self, file: IO[bytes]) -> str:
        """Upload the JSON Lines `file`, and return its ID."""

        def attempt_upload() -> str:
            file.seek(0)
            return str(self._client.files.create(file=("requests.jsonl", file), purpose="batch").id)

        return self._call_with_retries(attempt_upload)

    def download_lines(self, file_id: str) -> list[bytes]:
        content = self._call_with_retries(lambda: self._client.files.content(file_id).content)
        return [line for line in redact_content(content, self.engine.api_key).split(b"\n") if line.strip()]

    def find_batch(self, file_id: str) -> str | None:
        """Return the ID of the batch that was created for the input file, if there is one."""
        return self._call_with_retries(lambda: self._scan_batches(file_id))

    def create_batch(self, file_id: str) -> str:
        """Create one batch for the input file, and return its ID. After a `BatchCallRejectedError`, none exists."""
        attempt_count = 0

        def attempt_creation() -> str:
            nonlocal attempt_count
            attempt_count += 1
            if attempt_count > 1 and (batch_id := self._scan_batches(file_id)):  # Only the response was lost.
                return batch_id
            batch = self._client.batches.create(input_file_id=file_id, endpoint=ENDPOINT, completion_window="24h")
            return str(batch.id)

        try:
            return self._call_with_retries(attempt_creation)
        except BatchCallRejectedError as error:
            raise error if attempt_count == 1 else EngineError(str(error)) from None

    def retrieve_batch(self, batch_id: str) -> Any:
        return self._call_with_retries(lambda: self._client.batches.retrieve(batch_id))

    def _scan_batches(self, file_id: str) -> str | None:
        return next(
            (batch.id for batch in self._client.batches.list(limit=100) if batch.input_file_id == file_id), None
        )

    def _call_with_retries[T](self, function: Callable[[], T]) -> T:
        import openai

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=tenacity.stop_after_attempt(2 * self.engine.llm.attempts),
            wait=compute_backoff,
            reraise=True,
        )
        def attempt_call() -> T:
            try:
                return function()
            except openai.NotFoundError as error:
                message = f"The Batch API has no {error.request.url.path}. If the provider has none, omit --batch."
                raise BatchCallRejectedError(message, error.status_code) from None
            except openai.APIStatusError as error:
                cause = parse_error_response(error.status_code, error.body, error.response.headers, self.engine.api_key)
                if isinstance(cause, TransientError):
                    raise cause from None
                raise BatchCallRejectedError(f"The Batch API failed: {cause}", error.status_code) from None
            except openai.APIConnectionError as error:
                raise TransientError(str(error)) from None

        try:
            return attempt_call()
        except TransientError as error:
            raise EngineError(f"The Batch API failed: {error}") from None
