"""The ways in which an HTTP request to an LLM server fails."""

from stancelab.llm.messages import RequestError
from stancelab.utils.errors import EngineError


class TransientError(Exception):
    """A failure that a retry may resolve.

    Attributes:
        retry_after: The seconds to wait before the retry, or None for exponential backoff.
    """

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimitError(TransientError):
    """The server asks for a lower request rate."""


class ConnectError(TransientError):
    """No connection to the server could be made."""


class ResponseLostError(TransientError):
    """The request was sent but no response arrived, so it may be billed."""


class BadRequestError(RequestError):
    """The server rejected the request.

    Attributes:
        parameters: The parameters that the error rejects, in its order. A word that it quotes from the prompt is none.
    """

    def __init__(self, message: str, parameters: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.parameters = parameters


class ForbiddenError(BadRequestError):
    """The server sent status 403, and blamed neither the API key, nor moderation."""


class RefusalError(RequestError):
    """The model or a content filter declined to answer."""


class ServerUnavailableError(EngineError):
    """The server does not respond."""
