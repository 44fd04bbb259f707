"""The reported cost equals the server's bill, and `max_cost` binds it."""

from itertools import count
from pathlib import Path

import pytest

from stancelab import EngineError, InputError, generate
from stancelab.llm.budget import Budget
from stancelab.llm.engines import client, openai
from stancelab.llm.engines.batch import runner as batch_runner
from tests.helpers import create_posts
from tests.llm.providers import PRICES, KilledError, kill_while_waiting, raise_killed_error
from tests.scripted import create_completion, create_error, get_prompt, get_token_limit

REPLY_COST = 0.002


@pytest.fixture
def openai_options(server):
    return {"llm": "openai:m", "base_url": server.url}


def hide_reasoning(attempt_index):
    completion = create_completion()
    completion["usage"]["total_tokens"] += 1000 + 500 * (attempt_index % 3)
    return completion


def abort_most_replies(attempt_index):
    return create_completion(finish_reason="stop" if attempt_index % 3 == 0 else "error", usage=(100, 300))


def bill_errors(attempt_index):
    completion = create_completion(usage=(100, 300))
    return {"error": {"code": 502}, "usage": completion["usage"]} if attempt_index % 2 else completion


def bill_refusals(attempt_index):
    return create_completion(usage=(100, 300), refusal="No." if attempt_index % 2 else None)


@pytest.mark.parametrize("use_batch", [False, True])
@pytest.mark.parametrize("respond", [hide_reasoning, abort_most_replies, bill_errors, bill_refusals])
def test_every_billed_token_counts(openai_options, server, monkeypatch, respond, use_batch):
    monkeypatch.setattr(client, "MAX_BACKOFF_SECONDS", 0)
    attempt_indices = count()
    server.script = lambda body: respond(next(attempt_indices))
    result = generate(create_posts(50), batch=use_batch, max_cost=1, **PRICES, **openai_options)
    assert 0.5 < server.compute_bill(**PRICES) <= 1
    assert result.cost == pytest.approx(server.compute_bill(**PRICES))


def test_reply_without_usage_counts_at_its_maximum(openai_options, server):
    server.script = lambda body: create_completion(usage=(0, 0))
    result = generate(create_posts(5), price_in=0, price_out=2500, max_cost=3.5, **openai_options)
    assert (result.generated, result.cost, result.unconfirmed_cost) == (3, 0, 3)


@pytest.mark.parametrize("use_batch", [False, True])
@pytest.mark.parametrize(("max_cost", "expected_count"), [(5, 0), (20, 2)])
def test_reasoning_tokens_count_toward_max_cost(openai_options, server, use_batch, max_cost, expected_count):
    def script(body):
        token_limit = get_token_limit(body)
        text, finish_reason = ("favor", "stop") if token_limit > 1000 else ("", "length")
        return create_completion(text, finish_reason, usage=(0, token_limit))

    server.script = script
    options = {"price_in": 0, "price_out": 1000, "max_tokens": 100, **openai_options}
    result = generate(create_posts(10), batch=use_batch, max_cost=max_cost, **options)
    assert result.generated == expected_count and result.cost <= max_cost
    estimate = generate(create_posts(10), dry_run=True, **options).estimate
    assert estimate.cost == pytest.approx((10 - expected_count) * 8.292)


def test_batches_stay_within_max_cost(openai_options, server):
    server.script = lambda body: create_completion(usage=(0, 400))
    result = generate(create_posts(10), batch=True, price_in=0, price_out=2500, max_cost=3.5, **openai_options)
    assert (result.generated, result.failed, result.cost) == (3, 7, 3)


@pytest.mark.parametrize("use_batch", [False, True])
def test_unaffordable_post_fails_alone(openai_options, use_batch):
    posts = create_posts(4)
    posts.loc[0, "text"] = "long " * 20_000
    result = generate(posts, batch=use_batch, concurrency=1, max_cost=0.2, **PRICES, **openai_options)
    assert (result.generated, result.failed) == (3, 1)


def test_probe_of_openai_has_the_ordinary_price(openai_options, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-a-real-key")
    monkeypatch.setattr(openai, "OPENAI_URL", server.url)
    assert generate(create_posts(20), batch=True, **PRICES, **openai_options).cost == pytest.approx(21 * REPLY_COST)


def test_batch_keeps_the_prices_of_its_own_command(openai_options, server):
    with kill_while_waiting(server):
        generate(create_posts(5), batch=True, **PRICES, **openai_options)
    assert generate(create_posts(5), price_in=20, price_out=200, **openai_options).cost == pytest.approx(5 * REPLY_COST)


@pytest.mark.parametrize("collected_row_count", [1, 20])
def test_collected_batch_counts_once_at_its_actual_cost(openai_options, server, collected_row_count):
    options = {"batch": True, **PRICES, **openai_options}
    with kill_while_waiting(server):
        generate(create_posts(20), **options)
    results = [generate(create_posts(20).tail(row_count), **options) for row_count in (collected_row_count, 20)]
    assert max(result.cost for result in results) == pytest.approx(server.compute_bill(**PRICES))
    assert [result.unconfirmed_cost for result in results] == [0, 0] and len(server.bodies) == 20


@pytest.mark.parametrize(("use_batch", "expected_count"), [(False, 11), (True, 4)])
def test_job_stops_if_its_first_replies_have_only_reasoning(openai_options, server, use_batch, expected_count):
    server.script = lambda body: create_completion("<think>Well,", "length")
    with pytest.raises(EngineError, match=r"cut off before their answer.*--max-tokens"):
        generate(create_posts(30), batch=use_batch, concurrency=1, **openai_options)
    assert len(server.bodies) == expected_count


def test_truncated_reasoning_fails_alone_after_a_reply(openai_options, server):
    server.script = lambda body: "favor" if "post 0." in get_prompt(body) else create_completion("", "length")
    assert generate(create_posts(15), concurrency=1, **openai_options).failed == 14


@pytest.mark.parametrize("use_batch", [False, True])
def test_cost_limit_warning_gives_the_amounts(openai_options, server, caplog, use_batch):
    server.script = lambda body: create_completion(usage=(0, 400))
    generate(create_posts(10), batch=use_batch, price_in=0, price_out=2500, max_cost=3.5, **openai_options)
    assert "Only 0.5000 of --max-cost 3.5 remains, and an unsent request can cost up to 1.0000." in caplog.text
    assert ("all 9 requests, 9.0000. They are submitted in consecutive batches" in caplog.text) == use_batch


def test_killed_batches_count_toward_the_rerun(openai_options, server, monkeypatch, run_command):
    def hold_later_batches(body):
        server.hold_batches = True
        return False

    server.script, server.should_expire = lambda body: create_completion(usage=(50, 200)), hold_later_batches
    create_posts(100).to_csv("posts.csv", index=False)
    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(batch_runner, "sleep", raise_killed_error)
        generate("posts.csv", batch=True, max_cost=1, **PRICES, **openai_options)
    first_bill = server.compute_bill(**PRICES)
    server.hold_batches, server.should_expire = False, lambda body: False
    arguments = ["generate", "posts.csv", "--llm", f"openai:m@{server.url}", "--out", "out.csv", "--batch"]
    _, output, _ = run_command(*arguments, "--max-cost", 1, "--price-in", 10, "--price-out", 100)
    assert 0.4 < first_bill < server.compute_bill(**PRICES) <= 1
    assert f"costing {server.compute_bill(**PRICES):.4f}" in output and f"includes {first_bill:.4f}" in output
    assert not list(Path("cache/ledgers").iterdir())


@pytest.fixture
def interrupted_options(openai_options, server):
    """The options of a job of 20 posts, which an exhausted quota stopped after 10 replies."""
    options = {"concurrency": 1, **PRICES, **openai_options}
    server.script = lambda body: create_error(402) if "post 10." in get_prompt(body) else "favor"
    with pytest.raises(EngineError) as raised:
        generate(create_posts(20), **options)
    assert "Spent so far: 0.0200." in raised.value.__notes__[-1]
    server.script = lambda body: "favor"
    return options


def test_only_the_same_job_resumes_a_ledger_and_only_once(interrupted_options):
    assert generate(create_posts(2), **interrupted_options).cost == 0
    assert generate(create_posts(20).assign(target="other"), **interrupted_options).resumed_cost == 0
    generate(create_posts(20), dry_run=True, **interrupted_options)
    result = generate(create_posts(20), **interrupted_options)
    assert (result.cost, result.resumed_cost) == pytest.approx((20 * REPLY_COST, 10 * REPLY_COST))
    assert generate(create_posts(20), **interrupted_options).cost == 0


def test_truncated_ledger_line_is_skipped(interrupted_options):
    (path,) = Path("cache/ledgers").glob("*.jsonl")
    path.write_bytes(path.read_bytes()[:-9])
    result = generate(create_posts(20), **interrupted_options)
    assert result.resumed_cost == pytest.approx(10 * REPLY_COST) and result.unconfirmed_cost > 0


def test_shared_budget_binds_several_calls_and_their_rerun(openai_options, server):
    server.script = lambda body: create_completion(usage=(0, 400))
    options = {"price_in": 0, "price_out": 2500, **openai_options}
    with pytest.raises(KilledError), (budget := Budget(5.5)).track_spending():
        generate(create_posts(3), max_cost=budget, **options)
        raise KilledError
    with (budget := Budget(5.5)).track_spending() as spending:
        generated_counts = [generate(create_posts(size), max_cost=budget, **options).generated for size in (3, 10)]
    assert (generated_counts, spending.cost, spending.resumed_cost, len(server.bodies)) == ([0, 2], 5, 3, 5)


def test_ledger_of_a_running_command_is_not_resumed(openai_options):
    with (budget := Budget()).track_spending():
        generate(create_posts(3), max_cost=budget, **PRICES, **openai_options)
        assert generate(create_posts(3), **PRICES, **openai_options).cost == 0


def test_shared_budget_needs_the_prices_of_paid_services_alone(openai_options, server_options):
    assert generate(create_posts(1), max_cost=Budget(1), **server_options).generated == 1
    with pytest.raises(InputError, match="needs the prices of openai:m"):
        generate(create_posts(1), max_cost=Budget(1), **openai_options)


def test_cache_only_budget_sends_nothing(server_options, server):
    generate(create_posts(2), **server_options)
    assert generate(create_posts(2), max_cost=Budget(cache_only=True), **server_options).cached == 2
    with pytest.raises(InputError, match="cache lacks 1 replies"):
        generate(create_posts(3), max_cost=Budget(cache_only=True), **server_options)
    assert len(server.bodies) == 2
