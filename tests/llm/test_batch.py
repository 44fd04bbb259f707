"""Submission, resumption and collection of batches."""

import json

import pytest

from stancelab import EngineError, generate
from stancelab.cache import Cache, prune, stats
from stancelab.cache.batches import load_open_batches
from stancelab.llm.engines.batch import runner as batch_runner
from stancelab.llm.engines.batch.client import BatchClient
from stancelab.llm.engines.openai import OpenAIEngine
from tests.helpers import create_posts
from tests.llm.providers import PRICES, KilledError, kill_while_waiting, raise_killed_error, respond_after_reasoning
from tests.scripted import create_error, get_prompt


@pytest.fixture
def openai_options(server):
    return {"llm": "openai:m", "base_url": server.url}


@pytest.fixture
def open_batch(openai_options, server):
    """Submit a batch of five posts, and kill the command while it waits."""
    with kill_while_waiting(server):
        generate(create_posts(5), batch=True, **openai_options)


def rewrite_as_format_1(*, has_id):
    with Cache("cache") as cache:
        for record in load_open_batches(cache):
            stored = {"file": record.file_id, "keys": record.keys, "parameters": record.parameters}
            cache.metadata.put_json(f"batch:{record.file_id}", stored | {"id": record.id if has_id else ""})


def echo_post(body):
    return get_prompt(body).split("\n")[0].removeprefix("Post: ")


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_REQUESTS", 4), ("MAX_BYTES", 2000)])
def test_batches_are_split_at_their_limits_and_matched_by_id(openai_options, server, monkeypatch, limit_name, limit):
    monkeypatch.setattr(batch_runner, limit_name, limit)
    server.script = echo_post
    table = generate(create_posts(10), batch=True, **openai_options).table
    assert table["rationale"].tolist() == table["text"].tolist()
    assert len(server.batches) == 3 and len(server.bodies) == 10


def test_deleted_batch_can_be_pruned(openai_options, server, open_batch):
    server.batches.clear()
    with pytest.raises(EngineError, match=r"no /v1/batches/batch-0.*prune --batches"):
        generate(create_posts(5), **openai_options)
    assert prune(batches=True) == {"replies": 0, "notes": 1, "features": 0}
    assert generate(create_posts(5), **openai_options).generated == 5


@pytest.mark.parametrize("use_batch", [True, False])
def test_restart_resumes_its_batch(openai_options, server, open_batch, use_batch):
    estimate = generate(create_posts(7), dry_run=True, **openai_options).estimate
    assert (estimate.submitted, estimate.to_generate, stats()["open_batches"]) == (5, 2, 1)
    assert generate(create_posts(5), batch=use_batch, **openai_options).generated == 5
    assert (len(server.batches), len(server.bodies)) == (1, 5)


def test_lost_response_does_not_create_a_second_batch(openai_options, server):
    server.lose_next_create_response = True
    assert generate(create_posts(5), batch=True, **openai_options).generated == 5
    assert len(server.batches) == 1


def test_failed_and_expired_requests_are_listed_and_sent_again(openai_options, server):
    server.script = lambda body: create_error(400, "bad image") if "post 1." in get_prompt(body) else "ok"
    server.should_expire = lambda body: "post 2." in get_prompt(body)
    result = generate(create_posts(5), batch=True, **openai_options)
    assert [failure.reason for failure in result.failures] == ["HTTP 400: bad image", "batch_expired: too late"]
    server.script, server.should_expire = echo_post, lambda body: False
    table = generate(create_posts(5), batch=True, **openai_options).table
    assert table["rationale"].tolist() == ["ok", "post 1.", "post 2.", "ok", "ok"]


def test_full_queue_reduces_the_batch_size(openai_options, server):
    server.queue_limit = 3
    assert generate(create_posts(10), batch=True, **openai_options).generated == len(server.bodies) == 10


def test_batch_size_recovers_after_the_queue_was_full(openai_options, server):
    server.queue_full_count = 6
    assert generate(create_posts(65), batch=True, **openai_options).generated == len(server.bodies) == 65
    sizes = [len(server.files[submitted["input_file_id"]]) for submitted in server.batches.values()]
    assert sizes == [64, 32, 16, 8, 4, 2, 1, 2, 4, 8, 16, 32, 1]


def test_permanently_full_queue_stops_the_job(openai_options, server, monkeypatch):
    monkeypatch.setattr(batch_runner, "sleep", lambda seconds: None)
    server.queue_limit = 0
    with pytest.raises(EngineError, match="queue is full"):
        generate(create_posts(2), batch=True, attempts=1, **openai_options)
    assert (len(server.batches), stats()["open_batches"]) == (3, 0)


def test_running_batch_is_never_pruned(openai_options, server, open_batch):
    prune(batches=True, llm="openai:m", damaged=True)
    server.finish_batches()
    assert generate(create_posts(5), batch=True, **openai_options).generated == len(server.bodies) == 5


@pytest.mark.parametrize("has_id", [True, False])
def test_format_1_record_is_collected(openai_options, server, open_batch, has_id):
    rewrite_as_format_1(has_id=has_id)
    result = generate(create_posts(5), **PRICES, **openai_options)
    assert (result.generated, len(server.bodies), len(server.batches), stats()["open_batches"]) == (5, 5, 1, 0)
    assert result.cost == pytest.approx(server.compute_bill(**PRICES))


def test_batch_with_the_keys_of_an_earlier_identity_is_collected(openai_options, server, monkeypatch):
    server.models = {"m": None}
    with monkeypatch.context() as patch, kill_while_waiting(server):
        patch.setattr(OpenAIEngine, "resolve_server_identity", OpenAIEngine.fetch_weights_identity)
        patch.setattr(OpenAIEngine, "verify_servers", lambda engine: None)
        generate(create_posts(5), batch=True, **openai_options)
    rewrite_as_format_1(has_id=True)
    assert generate(create_posts(5), dry_run=True, **openai_options).estimate.submitted == 5
    assert generate(create_posts(5), **openai_options).generated == 5
    server.finish_batches()
    assert len(server.bodies) == generate(create_posts(5), **openai_options).cached == 5


def test_rejected_batch_is_not_submitted_by_a_later_command(openai_options, server):
    server.batch_rejection_status = 400
    with pytest.raises(EngineError, match="The batch was rejected"):
        generate(create_posts(10), batch=True, **openai_options)
    assert stats()["open_batches"] == 0
    assert generate(create_posts(3), **openai_options).generated == len(server.bodies) == 3


@pytest.mark.parametrize("is_format_1", [False, True])
def test_prepared_batch_is_not_submitted_by_a_later_command(openai_options, server, monkeypatch, is_format_1):
    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(BatchClient, "create_batch", raise_killed_error)
        generate(create_posts(10), batch=True, **openai_options)
    if is_format_1:
        rewrite_as_format_1(has_id=False)
    assert generate(create_posts(3), **openai_options).generated == len(server.bodies) == 3
    assert (server.batches, stats()["open_batches"]) == ({}, 0)


@pytest.mark.parametrize("line", ['{"custom_id": "', "[]", '{"custom_id": []}', '{"custom_id": "a", "response": 1}'])
def test_malformed_output_line_costs_one_row(openai_options, server, line):
    server.format_output = lambda records: "\n".join([line, *map(json.dumps, records[1:])]) if records else ""
    result = generate(create_posts(5), batch=True, **PRICES, **openai_options)
    assert (result.generated, stats()["open_batches"]) == (4, 0) and "1 malformed line" in result.failures[0].reason
    assert result.cost < server.compute_bill(**PRICES) <= result.cost + result.unconfirmed_cost


def test_provider_total_covers_a_malformed_line(openai_options, server, open_batch):
    server.finish_batches()
    server.batches["batch-0"]["usage"] = {"input_tokens": 500, "output_tokens": 50, "total_tokens": 550}
    server.files[server.batches["batch-0"]["output_file_id"]][0] = {}
    result = generate(create_posts(5), **PRICES, **openai_options)
    assert (result.failed, result.cost, result.unconfirmed_cost) == (1, server.compute_bill(**PRICES), 0)


def test_reasoning_model_is_probed_before_a_large_batch(openai_options, server):
    server.script = respond_after_reasoning
    assert generate(create_posts(50), batch=True, **openai_options).generated == 50
    assert (len(server.bodies), len(server.batches)) == (51, 1)


def test_rejected_probes_go_into_the_batch(openai_options, server):
    server.script = lambda body: create_error(400, "Only batches are accepted.") if server.active_count else "favor"
    assert generate(create_posts(20), batch=True, **openai_options).generated == 20
    assert len(server.bodies) == 20 + batch_runner.MAX_PROBE_REQUESTS


def test_consecutive_failures_stop_further_batches(openai_options, server, monkeypatch):
    monkeypatch.setattr(batch_runner, "MAX_CONSECUTIVE_FAILURES", 3)
    server.script, server.queue_limit = lambda body: create_error(400), 3
    with pytest.raises(EngineError, match="3 consecutive requests"):
        generate(create_posts(6), batch=True, **openai_options)
    assert len(server.bodies) == 3
