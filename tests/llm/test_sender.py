"""Errors, retries and flow control of the requests to a server."""

import asyncio
import resource
from itertools import pairwise
from pathlib import Path

import pytest

from stancelab import EngineError, generate
from stancelab.cache import stats
from stancelab.data.tables import read_table
from stancelab.llm.engines import client, sender
from tests.helpers import create_posts
from tests.scripted import Server, create_completion, create_error, get_prompt


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(client, "MAX_BACKOFF_SECONDS", 0.01)


@pytest.mark.parametrize(
    ("create_response", "expected_reason", "attempt_count"),
    [
        (lambda: create_error(400, "maximum context length is 2048", type="BadRequestError", code=400), "context", 1),
        (lambda: create_error(429, "Request too large for model on tokens per min"), "too large", 1),
        (lambda: create_error(500), "HTTP 500", 2),
        (lambda: {"choices": []}, "not a chat completion", 2),
        (lambda: create_completion(None, refusal="I won't"), "refused: I won't", 1),
        (lambda: create_completion("Sta", finish_reason="content_filter"), "content filter", 1),
        (lambda: create_completion(" "), "empty reply", 1),
        (lambda: create_completion("<think>and so", finish_reason="length"), "cut off", 2),
        (lambda: create_completion(None, reasoning_content="favor"), "only reasoning in `reasoning_content`", 1),
        (lambda: {"error": {"code": 502, "message": "The upstream failed."}}, "HTTP 502: The upstream failed.", 2),
        (lambda: {"choices": [{"error": {"code": 400, "message": "Bad image."}}]}, "HTTP 400: Bad image.", 1),
    ],
)
def test_request_error_fails_one_row_and_is_not_cached(
    posts_file, server, run_command, create_response, expected_reason, attempt_count
):
    arguments = ["generate", posts_file, "--llm", "vllm:m", "--base-url", server.url, "--out", "out.jsonl"]
    arguments += ["--llm-set", "attempts=2", "--json"]
    failures_path = Path("out.jsonl.failed.csv")
    server.script = lambda body: create_response() if "number 3." in get_prompt(body) else "favor"
    status, result, _ = run_command(*arguments)
    assert (status, result["generated"], result["failed"], len(server.bodies)) == (3, 11, 1, 11 + attempt_count)
    assert read_table(Path("out.jsonl"))["rationale"].tolist() == ["favor"] * 3 + [None] + ["favor"] * 8
    (failure,) = read_table(failures_path, {"id"}).itertuples()
    assert failure.id == "p3" and expected_reason in failure.reason

    server.script = lambda body: "favor"
    status, result, _ = run_command(*arguments)
    assert (status, result["generated"], result["cached"], failures_path.exists()) == (0, 1, 11, False)


@pytest.mark.parametrize(
    ("create_response", "expected_message"),
    [
        (lambda: create_error(401, "Incorrect API key: hunter2-secret"), "rejected the API key"),
        (lambda: create_error(400, "API key not valid. Please pass a valid API key."), "rejected the API key"),
        (lambda: create_error(403, "This API key is disabled."), "rejected the API key"),
        (lambda: create_error(403, "Forbidden"), "denied access; check OPENAI_API_KEY"),
        (lambda: {"error": {"code": 402, "message": "Add credits."}}, "quota is exhausted"),
        (lambda: create_error(429, type="insufficient_quota"), "quota is exhausted"),
        (lambda: create_error(429, code="credit_balance_exhausted"), "quota is exhausted"),
        (lambda: create_error(404, code="model_not_found"), "does not have the model"),
        (lambda: create_error(429, headers={"Retry-After": "86400"}), "24.0 hours"),
    ],
)
def test_engine_error_stops_the_job_immediately(server, monkeypatch, create_response, expected_message):
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2-secret")
    server.script = lambda body: create_response()
    with pytest.raises(EngineError, match=expected_message) as raised:
        generate(create_posts(100), "openai:m", base_url=server.url, concurrency=3, out="out.csv")
    assert len(server.bodies) <= 3 and not Path("out.csv").exists()
    assert "hunter2" not in str(raised.value)


def test_unknown_model_and_unreachable_server_are_reported(server):
    with pytest.raises(EngineError, match="It serves: m"):
        generate(create_posts(1), "vllm:other", base_url=server.url)
    server.__exit__()
    with pytest.raises(EngineError, match="Cannot reach"):
        generate(create_posts(1), "vllm:m", base_url=server.url)


def test_server_shutdown_stops_the_job_and_keeps_its_replies(server):
    async def script(body):
        if len(server.bodies) == 10:
            server.loop.create_task(server.runner.cleanup())
            await asyncio.sleep(1)
        return "ok"

    server.script = script
    with pytest.raises(EngineError, match="Cannot reach") as raised:
        generate(create_posts(100), "vllm:m", base_url=server.url, concurrency=1, attempts=3)
    assert stats()["replies"] == 9
    assert "in the cache: 9." in raised.value.__notes__[0]


@pytest.mark.parametrize(
    "create_response",
    [lambda: create_error(500), lambda: create_error(400), lambda: create_completion(None, refusal="No."), lambda: " "],
)
def test_consecutive_failures_stop_the_job(server_options, server, create_response):
    server.script = lambda body: create_response()
    with pytest.raises(EngineError, match="100 consecutive requests failed"):
        generate(create_posts(200), attempts=1, concurrency=8, out="out.csv", **server_options)
    assert len(server.bodies) < 120 and len(read_table(Path("out.csv.failed.csv"))) >= 100


def test_rerun_of_the_few_rejected_rows_finishes(server_options, server, monkeypatch):
    monkeypatch.setattr(sender, "MAX_CONSECUTIVE_FAILURES", 2)
    server.script = lambda body: create_error(400) if get_prompt(body).split("\n")[0].endswith("00.") else "favor"
    posts = create_posts(40).replace({"text": {f"post {index}.": f"post {index}00." for index in (5, 15, 25)}})
    for expected_generated_count in (37, 0):
        result = generate(posts, concurrency=1, **server_options)
        assert (result.generated, result.failed) == (expected_generated_count, 3)


@pytest.mark.parametrize(
    ("rejected_index", "error_fields", "expected_reason"),
    [
        (0, {"message": "Your input was flagged.", "metadata": {"flagged_input": "my API key"}}, "moderation"),
        (0, {"code": "content_policy_violation"}, "moderation"),
        (1, {"message": "Blocked by a firewall."}, "HTTP 403: Blocked"),
    ],
)
def test_forbidden_post_fails_alone(server_options, server, rejected_index, error_fields, expected_reason):
    rejected_text = f"post {rejected_index}."
    server.script = lambda body: create_error(403, **error_fields) if rejected_text in get_prompt(body) else "favor"
    result = generate(create_posts(3), concurrency=1, **server_options)
    assert (result.generated, result.failed) == (2, 1) and expected_reason in result.failures[0].reason


def test_content_parts_are_joined_without_their_reasoning(server_options, server):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}]
    parts += [{"type": "text", "text": "A "}, {"type": "text", "text": "summary."}]
    server.script = lambda body: create_completion(parts)
    assert generate(create_posts(1), tasks="summary", **server_options).table["summary"].item() == "A summary."


def test_open_file_limit_is_raised_for_the_concurrency(server_options):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        generate(create_posts(8), concurrency=8, **server_options)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (8 + client.SPARE_FILE_COUNT, limits[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_rate_limit_error_pauses_every_worker(server_options, server):
    async def script(body):
        if len(server.bodies) == 4:
            return create_error(429, headers={"retry-after-ms": "800", "Retry-After": "100"})
        await asyncio.sleep(0.3 if len(server.bodies) < 4 else 0)
        return "ok"

    server.script = script
    assert generate(create_posts(20), concurrency=4, **server_options).generated == 20
    assert server.request_times[4] - server.request_times[3] >= 0.8


def test_concurrency_adapts_to_the_server_capacity(server_options, server):
    async def script(body):
        if server.active_count > 4:
            return create_error(429, headers={"retry-after-ms": "20"})
        await asyncio.sleep(0.01)
        return "ok"

    server.script = script
    assert generate(create_posts(150), concurrency=32, **server_options).generated == 150
    assert len(server.bodies) < 150 + 100


@pytest.mark.parametrize("rate_limit", [{"rpm": 600}, {"tpm": 280_000}])
def test_rpm_and_tpm_limit_the_request_rate(server_options, server, rate_limit):
    generate(create_posts(6), **rate_limit, **server_options)
    assert sum(later - earlier for earlier, later in pairwise(server.request_times)) >= 0.4


def test_replicas_share_requests_and_must_have_the_same_weights(server):
    with Server() as replica, Server(models={"m": "other"}) as other_server:
        generate(create_posts(10), "vllm:m", base_url=[server.url, replica.url])
        assert len(server.bodies) == len(replica.bodies) == 5
        with pytest.raises(EngineError, match="not replicas"):
            generate(create_posts(11), "vllm:m", base_url=[server.url, other_server.url])


def test_timed_out_request_counts_toward_max_cost(server_options, server):
    async def script(body):
        await asyncio.sleep(5)

    server.script = script
    prices = {"price_in": 0, "price_out": 1e4, "max_cost": 3.5}
    result = generate(create_posts(10), timeout=0.2, attempts=1, max_tokens=100, **prices, **server_options)
    assert (len(server.bodies), result.failed, result.cost, result.unconfirmed_cost) == (3, 10, 0, 3)


@pytest.mark.parametrize(("latency", "shutdown_timeout", "expected_reply_count"), [(0.3, 60, 7), (60, 0.1, 0)])
def test_requests_in_flight_finish_after_an_engine_error_until_the_timeout(
    server_options, server, monkeypatch, latency, shutdown_timeout, expected_reply_count
):
    async def script(body):
        if len(server.bodies) == 8:
            return create_error(429, type="insufficient_quota")
        await asyncio.sleep(latency)
        return "ok"

    server.script = script
    monkeypatch.setattr(sender, "SHUTDOWN_TIMEOUT_SECONDS", shutdown_timeout)
    with pytest.raises(EngineError, match="quota"):
        generate(create_posts(50), concurrency=8, **server_options)
    assert (stats()["replies"], len(server.bodies)) == (expected_reply_count, 8)


def test_concurrent_requests_encode_their_image_once(posts_file, server_options, monkeypatch):
    encoded_paths = []

    def record_path(path, max_size):
        encoded_paths.append(path)
        return "data:,"

    monkeypatch.setattr("stancelab.llm.engines.http_engine.load_data_url", record_path)
    assert generate(posts_file, tasks="rationale,caption", **server_options).generated == 24
    assert len(encoded_paths) == 12
