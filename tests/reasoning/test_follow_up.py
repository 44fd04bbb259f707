import math

import pandas as pd
import pytest

from stancelab import EngineError, generate, load, score, zeroshot
from stancelab.data.verdicts import VerdictParser
from stancelab.llm.template import Template
from tests.scripted import create_completion, create_error, get_prompt

PROSE = "It praises the ride."
PRICES = {"price_in": 1e3, "price_out": 1e3}


def create_table(labels=("favor", "against")):
    texts = [f"post {index}." for index in range(len(labels))]
    return pd.DataFrame({"text": texts, "target": "trams", "label": labels, "split": "test"})


def is_follow_up(body):
    return "Your reply was:" in get_prompt(body)


def set_replies(server, reply, follow_up):
    server.script = lambda body: follow_up(body) if is_follow_up(body) else reply


def test_follow_up_is_constrained_counted_and_cached(server, server_options):
    set_replies(server, PROSE, lambda body: "against")
    result = generate(create_table(), **server_options)
    assert (result.generated, result.follow_ups, result.unreadable, result.tokens.prompt_tokens) == (4, 2, 0, 400)
    assert set(result.table["rationale"]) == {f"{PROSE}\nStance: against"}
    assert PROSE in server.prompts[-1] and server.bodies[-1]["structured_outputs"] == {"choice": ["against", "favor"]}

    rerun = generate(create_table(), retry="unreadable", **server_options)
    assert (rerun.cached, rerun.follow_ups, len(server.bodies)) == (4, 2, 4)
    assert rerun.table["rationale"].equals(result.table["rationale"])


@pytest.mark.parametrize(
    ("reply", "follow_up", "request_count", "verdict"),
    [
        ("The author is in favor of trams.", None, 2, "favor"),
        (PROSE, "favor", 4, "favor"),
        (PROSE, "Hard to say.", 4, None),
        ("I'm sorry, I can't help. It goes against my guidelines.", None, 2, None),
        (create_completion("The author is in favor of trams.", "length"), None, 2, None),
        (create_completion("Stance: favor\nBecause the", "length"), None, 2, "favor"),
    ],
)
def test_every_command_reads_the_same_verdict(server, server_options, reply, follow_up, request_count, verdict):
    set_replies(server, reply, lambda body: follow_up)
    generated = generate(create_table(), out="out.csv", **server_options)
    assert (len(server.bodies), generated.unreadable) == (request_count, 0 if verdict else 2)
    pd.read_csv("out.csv")[["text", "target", "label", "split", "rationale"]].to_csv("copy.csv", index=False)
    posts = load("copy.csv")
    assert [VerdictParser(posts.codebook).parse(cell) for cell in posts.get_column("rationale")] == [verdict] * 2
    scored, direct = (
        score(posts, prediction="rationale", name="x"),
        zeroshot(create_table(), cot=True, **server_options),
    )
    assert scored.metrics["abstentions"] == direct.metrics["abstentions"] == (verdict is None)
    assert scored.metrics["accuracy"] == direct.metrics["accuracy"] == (0.5 if verdict else 0)


def test_letter_keeps_its_meaning_when_a_label_is_added(server, server_options):
    server.script = lambda body: "So.\nStance: " + "ABC"[int(get_prompt(body).split(".")[0][-1]) % 3]
    generate(create_table(["negative", "neutral", "positive"] * 2), out="out.csv", **server_options)
    table = pd.read_csv("out.csv")
    table.loc[0, "label"] = "mixed"
    assert score(table, prediction="rationale", name="x").metrics["accuracy"] == pytest.approx(5 / 6)


def test_probabilities_come_from_the_follow_up(server, server_options):
    logprobs = [("favor", {"favor": math.log(0.8), "against": math.log(0.2)})]
    set_replies(server, PROSE, lambda body: create_completion("favor", logprobs=logprobs))
    assert zeroshot(create_table(), cot=True, **server_options).table["p_favor"].tolist() == pytest.approx([0.8, 0.8])


def test_prompt_that_names_no_label_gets_no_follow_up(server, server_options):
    set_replies(server, PROSE, lambda body: "favor")
    result = generate(create_table(), prompts={"rationale": Template("p", "Describe: {text}")}, **server_options)
    assert (result.generated, set(result.table["rationale"])) == (2, {PROSE})


def test_failed_follow_up_is_asked_again_on_the_output_table(server, server_options):
    set_replies(server, PROSE, lambda body: create_error(400))
    result = generate(create_table(), out="out.csv", **server_options)
    assert (result.failed, set(result.table["rationale"])) == (2, {PROSE})
    estimate = generate("out.csv", dry_run=True, **server_options).estimate
    assert (estimate.to_generate, estimate.follow_ups) == (2, 0)

    set_replies(server, None, lambda body: "favor")
    result = generate("out.csv", out="out.csv", **server_options)
    assert (result.generated, set(result.table["rationale"])) == (2, {f"{PROSE}\nStance: favor"})


def test_cached_job_succeeds_without_the_llm_for_its_follow_ups(server, server_options, caplog):
    set_replies(server, PROSE, lambda body: create_error(400))
    generate(create_table(), **server_options)
    server.__exit__()
    result = generate(create_table(), **server_options)
    assert (result.cached, result.failed, result.unreadable, set(result.table["rationale"])) == (2, 0, 2, {PROSE})
    assert "unavailable for their follow-up" in caplog.text
    with pytest.raises(EngineError, match="Cannot reach"):
        generate(create_table(["favor", "against", "favor"]), **server_options)


def test_estimate_and_budget_include_the_follow_ups(server, server_options):
    options = server_options | PRICES | {"max_tokens": 10}
    set_replies(
        server, create_completion(PROSE, usage=(60, 10)), lambda body: create_completion("favor", usage=(90, 1))
    )
    estimate = generate(create_table(), dry_run=True, **options).estimate
    assert (estimate.to_generate, estimate.follow_ups) == (2, 2)
    assert zeroshot(create_table(), dry_run=True, **options).estimate.follow_ups == 0, "The reply is constrained."

    max_cost = estimate.cost - estimate.follow_up_cost
    limited = generate(create_table(), max_cost=max_cost, **options)
    assert (limited.generated, limited.failed) == (2, 2) and "cost limit" in limited.failures[0].reason
    assert limited.cost <= max_cost < limited.cost + generate(create_table(), **options).cost <= estimate.cost


def test_a_partly_cached_rerun_follows_up_duplicates_in_separate_lookups(server, server_options, monkeypatch):
    monkeypatch.setattr("stancelab.reasoning.task_requests.REQUESTS_PER_LOOKUP", 2)
    set_replies(server, "Stance: favor", lambda body: "against")
    generate(create_table(), **server_options)
    set_replies(server, PROSE, lambda body: "against")
    table = pd.concat([create_table(["favor", "against", "favor"])] * 2, ignore_index=True)
    result = generate(table, **server_options)
    assert (result.cached, result.generated, result.follow_ups) == (2, 2, 1)
    assert result.table["rationale"].tolist() == ["Stance: favor", "Stance: favor", f"{PROSE}\nStance: against"] * 2
