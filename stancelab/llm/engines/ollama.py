"""Ollama's server, which `openai:` reaches. In two cases, it returns a wrong reply and no error."""

from collections.abc import Iterable
from typing import Any

import orjson

from stancelab.llm.engines.client import fetch_response, get_proxy, list_models, open_session, run_coroutine
from stancelab.llm.engines.errors import TransientError
from stancelab.llm.engines.http_engine import HTTPEngine
from stancelab.llm.engines.parameters import UnsupportedParameters
from stancelab.llm.messages import Request
from stancelab.utils.errors import EngineError, InputError


def adapt_to_ollama(engine: HTTPEngine[Any], requests: Iterable[Request], unsupported: UnsupportedParameters) -> None:
    """If the engine's server is Ollama, prevent the requests that it would answer wrongly.

    It drops the images for a text-only model. With `reasoning_effort="none"`, it stops separating reasoning from the
    answer, even if the model's template always opens a reasoning block.
    """
    if (capabilities := _fetch_capabilities(engine)) is None:
        return
    if "vision" not in capabilities and any(request.images for request in requests):
        raise InputError(
            f"{engine.llm.name} cannot see images, and Ollama would drop them. Choose a vision model, or pass "
            "--text-only."
        )
    if "thinking" in capabilities and engine.llm.reasoning_effort is None:
        unsupported.add("reasoning_effort")


def _fetch_capabilities(engine: HTTPEngine[Any]) -> list[str] | None:
    """Return the capabilities of the engine's model, or None if its server is not Ollama."""
    models = list_models(engine.urls[0], engine.api_key, engine.extra_headers)
    if not models or not all(":" in name for name in models):  # Ollama lists every model as NAME:TAG.
        return None
    try:
        details = run_coroutine(_fetch_model_details(engine))
    except TransientError as error:
        raise EngineError(str(error)) from None
    return details.get("capabilities") if isinstance(details, dict) else None


async def _fetch_model_details(engine: HTTPEngine[Any]) -> Any:
    url, body = f"{engine.urls[0].removesuffix('/v1')}/api/show", orjson.dumps({"model": engine.llm.model})
    async with open_session(engine.api_key, engine.extra_headers, engine.llm.timeout) as session:
        return (await fetch_response(session, url, get_proxy(url), engine.api_key, body)).body
