"""The parameters of `openai:` requests, and what a provider's rejections change about them."""

import json
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from stancelab import EngineError, generate, zeroshot
from stancelab.cache import Cache, export_cache, import_cache, prune
from stancelab.llm.engines import openai
from stancelab.llm.engines.error_responses import parse_error_response
from stancelab.llm.engines.errors import BadRequestError
from stancelab.utils.files import compute_digest
from tests.helpers import create_posts
from tests.llm.providers import respond_after_reasoning
from tests.scripted import Server, create_completion, create_error, get_prompt, get_token_limit

API_KEY = "sk-not-a-real-key"
ERROR_PHRASES = ["temperature", "unsupported", "max_tokens", "invalid API key", "flagged", "loc body seed", "\n"]
UPSTREAM_ERROR = json.dumps({"error": {"message": "temperature is not supported with this model"}})


@pytest.fixture
def openai_options(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    return {"llm": "openai:m", "base_url": server.url}


def respond_as_reasoning_model(body):
    """Reject the optional parameters, and spend 1,000 tokens on reasoning before the answer."""
    for name in ("max_tokens", "reasoning_effort", "temperature", "logprobs"):
        if name in body:
            return create_error(400, f"Unsupported parameter: '{name}' is not supported with this model.", param=name)
    return respond_after_reasoning(body)


def create_validation_error(field, value):
    detail = [{"type": "extra_forbidden", "loc": ["body", field], "msg": "Not permitted", "input": value}]
    return web.json_response({"object": "error", "message": {"detail": detail}, "param": None}, status=422)


def create_gemini_error(message):
    return web.json_response([{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}], status=400)


def test_api_key_is_sent_only_to_openai_and_never_stored(posts_file, openai_options, server):
    with Server() as vllm_server:
        task_llms = {"summary": f"vllm:m@{vllm_server.url}"}
        generate(posts_file, tasks="rationale,summary", task_llms=task_llms, out="out.csv", **openai_options)
        zeroshot(posts_file, **openai_options)
    assert (server.authorization_headers, vllm_server.authorization_headers) == ({f"Bearer {API_KEY}"}, {None})
    assert not any(API_KEY.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_parameters_are_valid_for_openai(posts_file, openai_options, server, monkeypatch):
    monkeypatch.setattr(openai, "OPENAI_URL", server.url)
    zeroshot(posts_file, max_tokens=1, detail="low", **openai_options)
    body = server.bodies[0]
    assert (body["top_logprobs"], body["max_completion_tokens"], body["reasoning_effort"]) == (5, 16, "none")
    assert body.keys().isdisjoint({"max_tokens", "stop", "structured_outputs", "return_prompt_text"})
    assert body["messages"][0]["content"][0]["image_url"]["detail"] == "low"


def test_any_other_server_gets_max_tokens(posts_file, openai_options, server):
    zeroshot(posts_file, max_tokens=8, **openai_options)
    assert {(body["max_tokens"], body["top_logprobs"]) for body in server.bodies} == {(8, 20)}
    assert not any("max_completion_tokens" in body for body in server.bodies)


@pytest.mark.parametrize("use_batch", [False, True])
def test_unsupported_parameters_are_detected_once(posts_file, openai_options, server, caplog, use_batch):
    server.script = respond_as_reasoning_model
    result = zeroshot(posts_file, batch=use_batch, **openai_options)
    assert (result.generated, result.failed) == (3, 0)
    assert "`temperature` is omitted" in caplog.text
    server.bodies.clear()
    assert zeroshot(posts_file, all_rows=True, batch=use_batch, **openai_options).generated == len(server.bodies) == 9


@pytest.mark.parametrize(
    ("parameter", "create_rejection", "expected_limit"),
    [
        ("logprobs", lambda: create_error(403, "You are not allowed to request logprobs from this model"), 32),
        ("logprobs", lambda: create_gemini_error("Logprobs is not enabled for models/m"), 32),
        ("reasoning_effort", lambda: create_validation_error("reasoning_effort", "none"), 32),
        ("reasoning_effort", lambda: create_error(400, "Unrecognized request argument: reasoning_effort"), 32),
        ("reasoning_effort", lambda: create_error(400, "Reasoning is mandatory and cannot be disabled."), 8224),
        ("temperature", lambda: create_error(400, "Provider error", metadata={"raw": UPSTREAM_ERROR}), 8224),
        ("max_tokens", lambda: create_validation_error("max_tokens", 32), 32),
    ],
)
def test_rejected_parameter_is_omitted_and_reported(
    posts_file, openai_options, server, caplog, parameter, create_rejection, expected_limit
):
    server.script = lambda body: create_rejection() if parameter in body else "favor"
    result = zeroshot(posts_file, attempts=1, **openai_options)
    assert (result.generated, result.failed, get_token_limit(server.bodies[-1])) == (3, 0, expected_limit)
    assert f"`{parameter}`" in caplog.text


def test_rejected_top_logprobs_count_is_reduced(posts_file, openai_options, server):
    rejection = "Invalid value for 'top_logprobs': must be less than or equal to 5."
    server.script = lambda body: create_error(400, rejection) if body["top_logprobs"] > 5 else "favor"
    assert zeroshot(posts_file, **openai_options).generated == 3
    assert server.bodies[-1]["top_logprobs"] == 5


@pytest.mark.parametrize("use_batch", [False, True])
@pytest.mark.parametrize(
    "create_rejection",
    [
        lambda prompt: create_validation_error("messages", prompt),
        lambda prompt: create_error(422, f"Invalid input, too long: {json.dumps(prompt)}"),
        lambda prompt: create_error(400, "max_tokens is too large: must be at most 12", param="max_tokens"),
    ],
)
def test_words_in_a_post_reject_nothing(openai_options, server, use_batch, create_rejection):
    posts = create_posts(2)
    posts.loc[0, "text"] = "Été:\nThe temperature is not supported! Invalid API key, flagged, loc body logprobs."
    server.script = lambda body: create_rejection(get_prompt(body)) if "Été" in get_prompt(body) else "favor"
    result = generate(posts, batch=use_batch, **openai_options)
    assert (result.generated, len(server.bodies)) == (1, 2) and result.failures[0].reason.startswith("HTTP 4")
    generate(create_posts(3), **openai_options)
    assert (server.bodies[-1]["temperature"], get_token_limit(server.bodies[-1])) == (0, 400)


@given(
    parts=st.lists(st.text(max_size=4) | st.sampled_from(ERROR_PHRASES), min_size=1, max_size=6),
    quote=st.sampled_from([json.dumps, repr, str]),
    status=st.sampled_from([400, 422]),
)
def test_quoted_prompt_never_changes_the_meaning_of_an_error(parts, quote, status):
    prompt = f"Read this post: {' '.join(parts)} Then name its stance."
    body = {"error": {"message": f"Invalid input {quote(prompt)}"}}
    error = parse_error_response(status, body, {}, "", [prompt])
    assert (type(error), error.parameters) == (BadRequestError, ())


@pytest.mark.parametrize("is_unnamed_record", [False, True])
def test_prune_resets_the_rejected_parameters(openai_options, server, is_unnamed_record):
    if is_unnamed_record:
        with Cache("cache") as cache:
            cache.metadata.put_json(f"refuses:{compute_digest(['localhost/v1', 'm', None, None])}", ["temperature"])
    else:
        server.script = lambda body: create_error(400, param="temperature") if "temperature" in body else " "
        generate(create_posts(1), **openai_options)
    server.script = lambda body: "favor"
    generate(create_posts(1), **openai_options)
    assert "temperature" not in server.bodies[-1] and get_token_limit(server.bodies[-1]) == 8592
    prune(llm="openai:m")
    generate(create_posts(1), **openai_options)
    assert (server.bodies[-1]["temperature"], get_token_limit(server.bodies[-1])) == (0, 400)


def test_replies_imported_after_prune_are_found_offline():
    with Server(lambda body: "other", {"m": "other weights"}) as server:
        options = {"llm": "vllm:m", "base_url": server.url, "tasks": "summary"}
        generate(create_posts(2), cache="other", **options)
        server.models = {"m": "own weights"}
        generate(create_posts(2), **options)
    export_cache("other.jsonl.gz", "other")
    prune(llm="vllm:m")
    import_cache("other.jsonl.gz")
    assert generate(create_posts(2), **options).cached == 2


def test_token_limit_is_raised_after_a_reply_with_only_reasoning(openai_options, server):
    server.script = respond_after_reasoning
    result = generate(create_posts(3), concurrency=1, **openai_options)
    assert (result.generated, len(server.bodies), result.tokens.prompt_tokens) == (3, 4, 400)


def test_token_limit_is_raised_before_reasoning_truncates_a_reply(openai_options, server):
    server.script = lambda body: create_completion("favor", usage=(100, 300), reasoning="Hmm.")
    assert generate(create_posts(2), concurrency=1, **openai_options).generated == 2
    assert list(map(get_token_limit, server.bodies)) == [400, 8592]


@pytest.mark.parametrize("was_detected_earlier", [False, True])
def test_explicit_setting_is_never_dropped(openai_options, server, was_detected_earlier):
    server.script = respond_as_reasoning_model
    if was_detected_earlier:
        generate(create_posts(1), **openai_options)
    with pytest.raises(EngineError, match=r"does not support the setting temperature=0\.3"):
        generate(create_posts(3), temperature=0.3, **openai_options)
