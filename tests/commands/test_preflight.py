import math
from pathlib import Path

import pytest

from stancelab import InputError, check, generate, zeroshot
from stancelab.backend.device import describe_device
from stancelab.llm.engines import openai
from tests.helpers import create_posts
from tests.llm.tiny_nli import save_nli_model
from tests.scripted import create_completion, create_error

LOGPROBS = [("favor", {"favor": math.log(0.7), "against": math.log(0.2), "neutral": math.log(0.1)})]
PRICES = {"price_in": 1000, "price_out": 2000}


def respond_fully(body):
    if body.get("logprobs"):
        return create_completion("favor", logprobs=LOGPROBS, usage=(100, 1))
    return create_completion("It praises trams, and", "length", usage=(100, 400))


def test_replies_are_shown_and_reused_by_the_jobs(posts_file, server, server_options, run_command):
    server.script = respond_fully
    command = "check", posts_file, "--llm", f"vllm:m@{server.url}"
    status, output, _ = run_command(*command)
    assert (status, len(server.bodies)) == (0, 4)
    expected_lines = (
        f"  {server.prompts[0].splitlines()[0]}",
        "Reply (cut off):",
        "  It praises trams, and",
        "Verdict: favor (against 0.200, favor 0.700, neutral 0.100)",
        *(f"{feature}: works." for feature in ("Token limit", "Images", "Constrained labels", "Label probabilities")),
    )
    assert set(expected_lines) <= set(output.splitlines())
    assert "Device: the server at " in output

    (preflight,) = run_command(*command, "--json")[1]["preflights"]
    assert (preflight["generated"], len(server.bodies)) == (0, 4)
    assert generate(posts_file, **server_options).cached == zeroshot(posts_file, all_rows=True, **server_options).cached
    assert len(server.bodies) == 24


def test_projection_equals_the_bill_of_the_job(posts_file, server, server_options):
    (preflight,) = check(posts_file, tasks="rationale", rpm=6000, concurrency=5, **server_options, **PRICES).preflights
    projection = preflight.tasks[0].projection
    estimate = generate(posts_file, dry_run=True, **server_options, **PRICES).estimate
    result = generate(posts_file, **server_options, **PRICES)
    assert (projection.request_count, projection.max_cost) == (result.generated, estimate.cost)
    assert projection.cost == pytest.approx(result.cost, rel=0.01)
    assert 10 / 6000 * 60 <= projection.min_seconds <= projection.max_seconds


def test_maximum_cost_covers_hidden_reasoning(posts_file, server, server_options):
    server.script = lambda body: create_completion("favor", usage=(2000, 3000))
    (preflight,) = check(posts_file, tasks="rationale", **server_options, **PRICES).preflights
    projection = preflight.tasks[0].projection
    max_cost = generate(posts_file, dry_run=True, **server_options, **PRICES).estimate.cost
    result = generate(posts_file, max_cost=max_cost, **server_options, **PRICES)
    assert projection.cost <= projection.max_cost == max_cost and result.failed == 0


def test_missing_features_are_reported_as_absent(posts_file, server):
    server.script = lambda body: create_completion("favor", usage=(100, 66))
    (preflight,) = check(posts_file, f"openai:m@{server.url}", max_tokens=8).preflights
    expected = {"token_limit": "absent", "images": "works", "constrained_labels": "absent", "probabilities": "absent"}
    assert preflight.features == expected


@pytest.mark.parametrize(("is_official_api", "expected_cost"), [(True, 4 * 0.12), (False, 2 * 0.12)])
def test_batch_job_is_tried_with_direct_requests(posts_file, server, monkeypatch, is_official_api, expected_cost):
    if is_official_api:
        monkeypatch.setenv("OPENAI_API_KEY", "sk-not-a-real-key")
        monkeypatch.setattr(openai, "OPENAI_URL", server.url)
    (preflight,) = check(posts_file, f"openai:m@{server.url}", tasks="rationale", batch=True, **PRICES).preflights
    projection = preflight.tasks[0].projection
    assert (server.batches, projection.max_seconds) == ({}, None)
    assert (preflight.cost, projection.cost) == pytest.approx((expected_cost, 10 * 0.12), rel=0.01)


def test_rejected_images_are_reported_with_the_failure(posts_file, server, run_command):
    server.script = lambda body: create_error(400, "This model takes no image input.")
    status, output, _ = run_command("check", posts_file, "--llm", f"vllm:m@{server.url}")
    assert status == 3
    assert "Failed: HTTP 400: This model takes no image input." in output
    assert "Images: absent." in output


def test_cost_limit_binds_all_its_requests_together(posts_file, server, server_options):
    server.script = lambda body: create_completion("favor", usage=(0, 16))
    check(posts_file, max_tokens=16, price_in=0, price_out=1e6, max_cost=40, **server_options)
    assert len(server.bodies) == 2


def test_unusable_rows_are_listed_and_not_sent(posts_file, server, server_options):
    for index in range(1, 12):
        Path(f"images/{index}.png").write_text("damaged")
    result = check(posts_file, tasks="caption", **server_options)
    assert (len(result.problems), len(server.bodies), result.preflights[0].failed) == (11, 1, 0)


def test_unlabelled_table_gets_the_labels_of_zeroshot(server_options):
    check(create_posts(3), **server_options)
    assert generate(create_posts(3), **server_options).cached == 2
    assert zeroshot(create_posts(3), all_rows=True, **server_options).cached == 2


def test_llm_setting_without_an_llm_is_an_error(posts_file):
    with pytest.raises(InputError, match=r"base_url.*--llm"):
        check(posts_file, base_url="http://localhost:1/v1")


def test_engine_without_generation_or_images_gets_only_the_verdict(posts_file, tmp_path):
    save_nli_model(tmp_path / "nli")
    (preflight,) = check(posts_file, "nli:nli").preflights
    assert ([task.task for task in preflight.tasks], preflight.device) == (["verdict"], describe_device())
    assert (preflight.features["images"], preflight.features["probabilities"]) == ("not tested", "works")
    assert zeroshot(posts_file, "nli:nli", all_rows=True).cached == 2
