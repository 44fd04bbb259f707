import math
from pathlib import Path

import pandas as pd
import pytest

from stancelab import Codebook, InputError, Run, load, zeroshot
from tests.scripted import create_completion, create_error, get_prompt


def test_unparsable_reply_counts_as_wrong_and_not_as_neutral(posts_file, server_options, server):
    replies = {"9.": "favor", "10.": "against", "11.": "I cannot say."}
    server.script = lambda body: replies[get_prompt(body).split("\n")[0].split()[-1]]
    result = zeroshot(posts_file, **server_options)
    assert (result.metrics["accuracy"], result.metrics["abstentions"], result.unreadable) == (2 / 3, 1 / 3, 1)
    tokens = Run.open(result.run).system.tokens
    assert (tokens.prompt_tokens, tokens.completion_tokens) == (300, 30)
    assert server.bodies[0]["structured_outputs"] == {"choice": ["against", "favor", "neutral"]}


def test_failed_requests_are_abstentions_and_are_reported(posts_file, server_options, server, run_command):
    server.script = lambda body: "favor" if "number 9." in get_prompt(body) else create_error(400)
    result = zeroshot(posts_file, cot=True, **server_options)
    assert (result.failed, result.metrics["abstentions"]) == (2, 2 / 3)
    assert [failure.id for failure in Run.open(result.run).system.failures] == ["p10", "p11"]
    assert "is incomplete: 2 request(s) failed" in " ".join(run_command("compare")[1].split())


def test_no_run_is_saved_if_every_request_fails(posts_file, server_options, server, run_command):
    server.script = lambda body: create_error(400)
    result = zeroshot(posts_file, cot=True, **server_options)
    assert (result.failed, result.run, result.metrics) == (3, None, {})
    assert result.table[["prediction", "p_favor", "llm_reply"]].isna().all(axis=None)
    status, _, messages = run_command("zeroshot", posts_file, "--llm", f"vllm:m@{server.url}")
    assert status == 3 and "No run was saved" in messages and not list(Path().glob("runs/*/run.json"))


def test_run_on_a_sample_is_marked_with_its_limit(posts_file, server_options, run_command):
    sample, whole = (zeroshot(posts_file, limit=limit, **server_options) for limit in (5, 12))
    assert (sample.name, whole.name) == ("zero-shot vllm:m (limit 5)", "zero-shot vllm:m")
    assert [Run.open(result.run).record.data.limit for result in (sample, whole)] == [5, None]
    assert "(limit 5)" in run_command("compare", sample.run)[1]


def test_out_labels_every_row_with_probabilities(posts_file, server_options, server):
    candidates = {"fav": math.log(0.6), "ag": math.log(0.1), "Ne": math.log(0.1), "The": math.log(0.2)}
    server.script = lambda body: create_completion("favor", logprobs=[("fav", candidates), ("or", {"or": 0})])
    table = zeroshot(posts_file, out="out.csv", **server_options).table
    assert table["prediction"].tolist() == ["favor"] * 12
    assert table.loc[0, ["p_favor", "p_against", "p_neutral"]].tolist() == pytest.approx([0.75, 0.125, 0.125])


def test_samples_are_aggregated_by_majority_vote(posts_file, server_options, server):
    replies = ["So. Stance: against", "I cannot say.", "Stance: favor", "Stance: favor", "Stance: favor"]
    server.script = lambda body: replies[body["seed"]]
    result = zeroshot(posts_file, cot=True, samples=5, text_only=True, **server_options)
    assert result.table.loc[0, ["prediction", "p_favor", "p_against"]].tolist() == ["favor", 0.75, 0.25]
    assert all(isinstance(body["messages"][0]["content"], str) and body["temperature"] > 0 for body in server.bodies)
    assert result.name == "zero-shot vllm:m (cot, text only, 5 samples)"


def test_table_without_labels_gets_the_bundled_codebook_and_keeps_it(server, run_command):
    Path("corpus.csv").write_text("text\nMore trams!\nNo trams!\n")
    server.script = lambda body: create_completion("favor", logprobs=[("favor", {"favor": -0.1, "against": -3})])
    llm = f"vllm:m@{server.url}"
    status, _, messages = run_command("zeroshot", "corpus.csv", "--target", "trams", "--out", "out.csv", "--llm", llm)
    assert status == 0 and "bundled codebook 'stance'" in messages
    assert pd.read_csv("out.csv")[["prediction", "p_favor", "p_against", "p_neutral"]].notna().all(axis=None)
    assert load("out.csv").codebook == Codebook.read("stance")


def test_numeric_labels_require_a_codebook(server_options):
    table = pd.DataFrame({"text": ["a", "b"], "label": [0, 1], "target": "t"})
    with pytest.raises(InputError, match="--codebook"):
        zeroshot(table, all_rows=True, **server_options)
    result = zeroshot(table, all_rows=True, codebook="tweet-stance", **server_options)
    assert result.table["prediction"].tolist() == ["favor"] * 2


def test_earlier_predictions_are_kept_in_numbered_columns(posts_file, server_options, server):
    for label in ("favor", "against", "neutral"):
        server.script = lambda body, label=label: label
        zeroshot(posts_file, out=posts_file, cache=label, **server_options)
    first_row = pd.read_csv(posts_file).iloc[0]
    assert first_row[["prediction_1", "prediction_2", "prediction"]].tolist() == ["favor", "against", "neutral"]
