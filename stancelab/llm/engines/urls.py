"""The addresses of LLM servers."""

from urllib.parse import urlsplit


def get_api_root(url: str) -> str:
    """Return `url`, with `/v1` appended if it has no path."""
    return url if urlsplit(url).path else f"{url}/v1"


def get_provider(url: str) -> str:
    """Return the host and path that identify a provider in cache keys. The port is excluded."""
    parts = urlsplit(url)
    return ("localhost" if parts.hostname in ("127.0.0.1", "::1") else parts.hostname or "") + parts.path


def get_host(url: str) -> str:
    """Return the host and port of `url`, without any credentials."""
    return urlsplit(url).netloc.rpartition("@")[2]


def get_address(url: str) -> str:
    """Return the provider of `url`, followed by its port if it has one."""
    port = urlsplit(url).port
    return f"{get_provider(url)}:{port}" if port else get_provider(url)
