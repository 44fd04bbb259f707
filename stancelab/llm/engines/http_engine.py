"""The base class and the settings of engines that call a server of the OpenAI protocol."""

import os
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator

from stancelab.cache import Cache
from stancelab.cache.maintenance import get_identity_key
from stancelab.data.images import ImageError, ImageFile, load_data_url
from stancelab.llm.engine import Engine
from stancelab.llm.engines.protocol import Outcome
from stancelab.llm.engines.urls import get_address, get_api_root, get_host, get_provider
from stancelab.llm.messages import Message, Request, RequestError, escape_control_tokens
from stancelab.llm.settings import LLM
from stancelab.utils.errors import EngineError

IMAGE_CACHE_SIZE = 16
"""The number of encoded images that are kept. Requests with the same image are adjacent, so a few are enough."""


def _normalize_urls(value: Any) -> tuple[str, ...]:
    return tuple(url.strip().rstrip("/") for url in ([value] if isinstance(value, str) else value))


class HTTPSettings(LLM):
    base_url: Annotated[tuple[str, ...], BeforeValidator(_normalize_urls)] = Field(
        (), repr=False, description="Address of a running server, or the addresses of its replicas."
    )
    rpm: float | None = Field(None, gt=0, description="Maximum number of requests per minute.")
    tpm: float | None = Field(None, gt=0, description="Maximum number of tokens per minute.")

    @field_validator("base_url")
    @classmethod
    def _check_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        for url in map(urlsplit, urls):
            if (
                url.scheme not in ("http", "https")
                or not url.hostname
                or url.query
                or "@" in url.netloc
                or url.port == 0
            ):
                raise ValueError("it must have the form http://HOST:PORT/v1, with no key, password or query")
        return urls


class HTTPEngine[S: HTTPSettings](Engine[S]):
    """Builds chat completion requests, and identifies the weights that a server holds.

    Attributes:
        api_key_variable: The environment variable that holds the API key.
        urls: The API root of each replica.
        weights_identity: The identity of the weights for which the cache keys were computed.
    """

    api_key_variable: ClassVar[str]

    def __init__(self, llm: S, cache: Cache) -> None:
        super().__init__(llm, cache)
        self.urls = [get_api_root(url) for url in llm.base_url]
        self.weights_identity: dict[str, Any] = {}

    @property
    def is_local(self) -> bool:
        return not self.urls

    @property
    def api_key(self) -> str:
        api_key = os.environ.get(self.api_key_variable, "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise EngineError(f"{self.api_key_variable} must contain only printable ASCII characters.")
        return api_key

    @property
    def extra_headers(self) -> dict[str, str]:
        return {}

    @property
    def image_options(self) -> dict[str, Any]:
        """The fields of an `image_url` part other than its `url`."""
        return {}

    def describe_device(self) -> str:
        return f"the server at {', '.join(map(get_host, self.urls))}"

    @abstractmethod
    def get_parameters(self, request: Request) -> dict[str, Any]:
        """Return the fields of the request body other than `model` and `messages`."""

    def adapt_parameters(self, outcome: Outcome, sent_parameters: dict[str, Any]) -> bool:
        """Update `get_parameters` after an outcome, and return whether the request should be sent again."""
        return False

    def encode_image(self, image: ImageFile) -> str:
        """Return the image as a data URL."""
        try:
            return load_data_url(image.path, self.llm.image_size)
        except ImageError as error:
            raise RequestError(f"image {image.path}: {error}") from None

    def create_body(self, request: Request, image_urls: Mapping[ImageFile, str]) -> dict[str, Any]:
        """Return the request body. `image_urls` has the result of `encode_image` for each of the request's images."""
        messages = [self._serialize_message(message, image_urls) for message in request.messages]
        return {"model": self.llm.model, "messages": messages, **self.get_parameters(request)}

    def resolve_server_identity(self) -> dict[str, Any]:
        """Return the identity of the served weights. Without a `root`, only the address distinguishes two servers."""
        addresses = [get_address(url) for url in self.urls]
        address = min(filter(self._is_known_address, addresses), default=addresses[0])
        self.weights_identity = self.resolve_identity(self.fetch_weights_identity, address)
        if "root" in self.weights_identity or address in map(get_provider, self.urls):
            return self.weights_identity
        return self.weights_identity | {"address": address}

    def get_former_identity(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        """Return `identity` without its address, unless that identifies a server on the host's default port."""
        if "address" not in identity or self._is_known_address(identity["provider"]):
            return None
        return {name: value for name, value in identity.items() if name != "address"}

    def _is_known_address(self, address: str) -> bool:
        return self.cache.metadata.get(get_identity_key(self.llm.name, address)) is not None

    def fetch_weights_identity(self) -> dict[str, Any]:
        """Return the model's `root`, which vLLM reports, or else the provider. All replicas must agree."""
        from stancelab.llm.engines.client import list_models

        identities = []
        for url in self.urls:
            models = list_models(url, self.api_key, self.extra_headers)
            if models and self.llm.model not in models and any(models.values()):
                raise EngineError(f"{url} does not serve the model {self.llm.model}. It serves: {', '.join(models)}.")
            root = models.get(self.llm.model)
            identities.append({"root": root} if root else {"provider": get_provider(self.urls[0])})
        if any(identity != identities[0] for identity in identities):
            raise EngineError(f"The servers are not replicas: they hold different weights for {self.llm.model}.")
        return identities[0]

    def verify_servers(self) -> None:
        """Check that the servers respond, and still hold the weights for which the cache keys were computed."""
        if self.fetch_weights_identity() != self.weights_identity:
            raise EngineError(f"The server's weights for {self.llm.model} changed as the job started. Run it again.")

    def _serialize_message(self, message: Message, image_urls: Mapping[ImageFile, str]) -> dict[str, Any]:
        parts: list[dict[str, Any]] = [
            {"type": "text", "text": escape_control_tokens(part)}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": image_urls[part], **self.image_options}}
            for part in message.content
        ]
        is_plain_text = len(parts) == 1 and parts[0]["type"] == "text"
        return {"role": message.role, "content": parts[0]["text"] if is_plain_text else parts}
