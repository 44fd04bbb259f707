"""The HTTP client for LLM servers."""

import asyncio
import random
import sys
import urllib.request
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import tenacity

from stancelab.llm.engines.error_responses import parse_error_response
from stancelab.llm.engines.errors import ConnectError, ResponseLostError, ServerUnavailableError, TransientError
from stancelab.llm.engines.protocol import Response, load_json
from stancelab.llm.engines.redaction import redact_content
from stancelab.llm.engines.urls import get_provider

CONNECT_TIMEOUT_SECONDS = 10
LIST_MODELS_TIMEOUT_SECONDS = 30
MAX_BACKOFF_SECONDS = 30
SPARE_FILE_COUNT = 256


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a new event loop in another thread, so that it also works in a notebook. Ctrl-C cancels it."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    try:
        with ThreadPoolExecutor(1) as executor:
            try:
                return executor.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)
    finally:
        loop.close()


def get_proxy(url: str) -> str | None:
    parts = urlsplit(url)
    is_direct = get_provider(url).partition("/")[0] == "localhost" or urllib.request.proxy_bypass(parts.hostname or "")
    return None if is_direct else urllib.request.getproxies().get(parts.scheme)


def raise_socket_limit(socket_count: int) -> None:
    """Raise the soft limit on open files, which is often 256 or 1,024, as far as `socket_count` sockets need."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        required_limit = socket_count + SPARE_FILE_COUNT
        if 0 <= soft_limit < required_limit:  # RLIM_INFINITY is negative on some systems.
            new_limit = required_limit if hard_limit < 0 else min(required_limit, hard_limit)
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def open_session(api_key: str, extra_headers: Mapping[str, str], timeout: float) -> aiohttp.ClientSession:
    authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return aiohttp.ClientSession(
        headers={"Content-Type": "application/json", **authorization, **extra_headers},
        timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_TIMEOUT_SECONDS),
        connector=aiohttp.TCPConnector(limit=0),
    )


async def fetch_response(
    session: aiohttp.ClientSession, url: str, proxy: str | None, api_key: str, body: bytes | None = None
) -> Response:
    """Send a POST request with `body`, or a GET request without it. Redirects are not followed.

    `api_key` is redacted from the response.
    """
    try:
        method = "POST" if body else "GET"
        async with session.request(method, url, data=body, proxy=proxy, allow_redirects=False) as response:
            content = redact_content(await response.read(), api_key)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL) as error:
        raise ConnectError(f"Cannot reach the server at {url}: {getattr(error, 'os_error', error)}") from None
    except TimeoutError:
        raise ResponseLostError(f"no response within timeout={session.timeout.total:g} seconds") from None
    except aiohttp.ClientError as error:
        raise ResponseLostError(f"the connection was lost ({type(error).__name__})") from None
    try:
        return Response(response.status, load_json(content), response.headers)
    except ValueError:
        return Response(response.status, content.decode(errors="replace"), response.headers)


def list_models(
    url: str, api_key: str, extra_headers: Mapping[str, str] | None = None, attempts: int = 3
) -> dict[str, str | None]:
    """Return the `root` of each model that the server lists. Some servers list no models."""

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(TransientError) & tenacity.retry_if_not_exception_type(ConnectError),
        stop=tenacity.stop_after_attempt(attempts),
        wait=compute_backoff,
        reraise=True,
    )
    async def fetch_body() -> Any:
        async with open_session(api_key, extra_headers or {}, LIST_MODELS_TIMEOUT_SECONDS) as session:
            response = await fetch_response(session, f"{url}/models", get_proxy(url), api_key)
        if response.status in (401, 429, 500, 502, 503, 504):
            raise parse_error_response(*response, api_key)
        return response.body

    try:
        body = run_coroutine(fetch_body())
    except ConnectError as error:
        raise ServerUnavailableError(f"{error}. Check that it is running.") from None
    except TransientError as error:
        raise ServerUnavailableError(f"{url}: {error}") from None
    models = body.get("data") if isinstance(body, dict) else None
    return {model["id"]: model.get("root") for model in models or [] if isinstance(model, dict) and "id" in model}


def compute_delay(attempt_number: int, error: BaseException | None = None) -> float:
    """Return the seconds before the next attempt: the Retry-After of `error`, or an exponential backoff with jitter."""
    if isinstance(error, TransientError) and error.retry_after is not None:
        return error.retry_after
    return min(MAX_BACKOFF_SECONDS, 2.0 ** (attempt_number - 2)) * random.uniform(0.75, 1.25)


def compute_backoff(state: tenacity.RetryCallState) -> float:
    return compute_delay(state.attempt_number, state.outcome.exception() if state.outcome else None)
