import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from stancelab import InputError, Run, combine, compare, generate, predict, prevalence, report, train, zeroshot
from stancelab.fusion.predictor import Predictor
from stancelab.runs.cascades import compute_test_cascades, get_dev_cascades
from tests import tiny

pytestmark = pytest.mark.usefixtures("tiny_default_encoders")
FROZEN_ENCODER = {"tune_text": False}


@pytest.fixture
def table():
    """Half of the texts contain their label. The column `correct` has correct verdicts, and `random` random ones."""
    posts = tiny.create_table(360, signal_column="text")[["id", "text", "target", "label", "split"]]
    posts.loc[np.random.default_rng(0).random(360) < 0.5, "text"] = posts["text"].str.partition(".")[0]
    return posts.assign(correct="Stance: " + posts["label"], random=np.random.default_rng(1).choice(tiny.LABELS, 360))


@pytest.fixture
def run(table):
    return train(table, settings=FROZEN_ENCODER)


def relabel_split(table, split):
    return table.assign(label=table["label"].where(table["split"] != split, "favor"))


def compute_accuracy(predictions):
    return (predictions["prediction"] == predictions["label"]).mean()


def test_weighted_rule_follows_a_correct_llm_and_ignores_a_random_one(run, table):
    accuracy = run.metrics["accuracy"]
    assert 0.55 < accuracy < 0.8
    assert combine(run, table, verdicts="correct").metrics["accuracy"] == 1
    assert combine(run, table, verdicts="random").metrics["accuracy"] > accuracy - 0.06
    assert combine(run, table, verdicts="random", rule="confident").metrics["accuracy"] < 0.5
    combine(run, table.assign(correct=table["random"]), verdicts="correct")
    combine(run, relabel_split(table, "dev"), verdicts="correct")
    assert len(compare().systems) == 6


def test_test_labels_affect_neither_the_weights_nor_the_dev_cascade(run, table):
    relabelled = relabel_split(table, "test")
    first = Run.open(combine(run, table, verdicts="correct")).system
    second = Run.open(combine(train(relabelled, settings=FROZEN_ENCODER), relabelled, verdicts="correct")).system
    assert (first.ensemble_rule, first.dev_cascade) == (second.ensemble_rule, second.dev_cascade)


def test_cascade_curves_match_the_accuracy_of_predict(run, table):
    combined = combine(run, table, verdicts="correct")
    shutil.rmtree(run.directory)
    (leaderboard,) = compare(metric="accuracy").boards
    shares = [0, 0.3, 0.6, 1]
    (curve,) = compute_test_cascades(leaderboard, shares).values()
    accuracies = curve.metrics["accuracy"]
    tables = [predict(combined, table, split="test", llm_share=share).table for share in shares]
    assert list(map(compute_accuracy, tables)) == pytest.approx(accuracies)
    assert [predictions["sent_to_llm"].sum() for predictions in tables] == [0, 27, 54, 90]
    assert accuracies[0] == run.metrics["accuracy"] < 0.95 < accuracies[2]

    assert get_dev_cascades(leaderboard) == {combined.name: combined.dev_cascade}
    share = combined.dev_cascade.select_share("accuracy", tolerance=0)
    assert 0 < share < 1
    assert compute_accuracy(predict(combined, table, split="dev", llm_share=share).table) == pytest.approx(
        max(combined.dev_cascade.metrics["accuracy"])
    )
    assert "cascades.pdf" in [path.name for path in report(out="report.html", figures="figures").figures]


def test_only_the_most_uncertain_posts_are_sent_to_the_llm(run, table, server, run_command):
    table[:40].drop(columns=["label", "split"]).to_csv("new.csv", index=False)
    model_output = predict(run, "new.csv").table
    options = "--llm", "vllm:m", "--base-url", server.url, "--llm-share", "0.25", "--out", "out.csv", "--json"
    status, result, _ = run_command("predict", run.directory, "new.csv", *options)
    output = pd.read_csv("out.csv")
    is_sent, probabilities = output["sent_to_llm"], np.sort(model_output.filter(like="p_").to_numpy())
    margins = probabilities[:, -1] / probabilities[:, -2]
    assert (status, result["sent"], is_sent.sum(), len(server.prompts)) == (0, 10, 10, 10)
    assert margins[is_sent].max() <= margins[~is_sent].min()
    assert all(any(text in prompt for prompt in server.prompts) for text in output["text"][is_sent])
    assert output["prediction"][~is_sent].equals(model_output["prediction"][~is_sent])
    llm_output = zeroshot("new.csv", "vllm:m", base_url=server.url, codebook=run.codebook, all_rows=True).table
    expected = llm_output["prediction"][is_sent].tolist()
    assert output["prediction"][is_sent].tolist() == output["llm_verdict"].dropna().tolist() == expected


def test_cascade_stays_within_its_budget_and_a_rerun_sends_no_request(run, table, server_options):
    options = server_options | {"price_in": 100, "price_out": 100, "llm_budget": 0.2}
    assert predict(run, table[:60], max_tokens=1, **options).cost <= 0.2  # The actual usage exceeds the estimates.
    first, second = (predict(run, table[:60], max_tokens=100, **options) for _ in range(2))
    assert 0 < first.sent == second.sent < 60
    assert 0 < first.cost <= 0.2
    assert (first.failed, second.generated) == (0, 0)


def test_combined_run_reuses_its_prompt_and_requires_the_server_to_be_named(run, table, server_options, server):
    Path("prompt.txt").write_text("Custom: {text}")
    combined = combine(run, table, cot=True, prompt="prompt.txt", samples=2, **server_options)
    assert combined.name == "auto & vllm:m (cot, 2 samples)"
    assert set(server.prompts) == {f"Custom: {text}" for text in table.query("split != 'train'")["text"]}
    new_posts = pd.DataFrame({"text": ["a new post"]})
    with pytest.raises(InputError, match="pass --llm vllm:m"):
        predict(combined, new_posts)
    assert (predict(combined, new_posts, **server_options).generated, server.prompts[-1]) == (2, "Custom: a new post")
    zeroshot(table, **server_options)
    assert len(compute_test_cascades(compare().boards[0])) == 2


def test_verdict_column_is_generated_only_for_the_sent_posts(run, table, server_options):
    combined = combine(run, generate(table, **server_options).table, verdicts="rationale")
    new_posts = pd.DataFrame({"text": ["one", "two", "three", "six"]})
    result = predict(combined, new_posts, llm_share=0.5, **server_options)
    assert result.generated == 2
    assert result.table["rationale"].notna().tolist() == result.table["sent_to_llm"].tolist()


def test_row_without_a_verdict_gets_the_probabilities_of_the_model(run, table):
    output = predict(combine(run, table, verdicts="correct"), table[:9].assign(correct="I cannot say.")).table
    assert output["llm_verdict"].isna().all()
    assert output.filter(like="p_").equals(predict(run, table[:9]).table.filter(like="p_"))


def test_dry_run_estimates_the_requests_without_sending_or_writing(run, table, server, server_options, run_command):
    table.to_csv("posts.csv", index=False)
    paths = set(Path().rglob("*"))
    options = "--llm", "vllm:m", "--base-url", server.url, "--price-in", 1, "--price-out", 2, "--cache", "new_cache"
    status, output, _ = run_command("combine", run.directory, "posts.csv", *options, "--dry-run", "--json")
    assert (status, output["run"], server.prompts, set(Path().rglob("*"))) == (0, None, [], paths)
    assert output["estimate"]["cost"] > 0
    assert output["estimate"]["to_generate"] == combine(run, table, **server_options).stats.generated > 0
    assert combine(run, table, dry_run=True, **server_options).estimate.to_generate == 0
    assert combine(run, table, verdicts="correct", dry_run=True).estimate.requests == 0


def test_rerun_loads_the_model_only_if_the_dev_votes_changed(run, table, server_options, monkeypatch):
    prices = {"price_in": 100, "price_out": 100}
    partial = combine(run, table, max_cost=0.5, **prices, **server_options)
    partial_rule = Run.open(partial).system.ensemble_rule
    complete = combine(run, table, **server_options)
    assert (partial.run, complete.failed) == (complete.run, 0)
    assert partial.failed > 0
    assert partial_rule != Run.open(complete).system.ensemble_rule

    monkeypatch.delattr(Predictor, "predict_proba")
    rerun = combine(run, table, **server_options)
    assert (rerun.metrics, rerun.dev_cascade) == (complete.metrics, complete.dev_cascade)


def test_invalid_arguments_are_rejected(run, table):
    combined = combine(run, table, verdicts="correct")
    rationale_run = train(tiny.create_table(120), settings=FROZEN_ENCODER)
    for message, call in {
        "either --llm": lambda: combine(run, table),
        "Did you mean 'weighted'": lambda: combine(run, table, verdicts="correct", rule="weighed"),
        "gold label": lambda: combine(run, table, verdicts="label"),
        "Did you mean 'correct'": lambda: combine(run, table, verdicts="corect"),
        "nothing to combine": lambda: combine(run, table, verdicts="id"),
        "other test texts": lambda: combine(run, table[:100], verdicts="correct"),
        "dev rows": lambda: combine(run, table, verdicts="correct", split="test"),
        "already a combined run": lambda: combine(combined, table, verdicts="correct"),
        "dry_run=True": lambda: Run.open(combine(run, table, verdicts="correct", dry_run=True)),
        "no prompt to ask an LLM with": lambda: predict(combined, table, llm="vllm:m", llm_share=0.5),
        "is a combined run": lambda: prevalence(combined, table),
        "records no prompt": lambda: predict(combined, table[["text"]]),
        "from 0 to 1": lambda: predict(combined, table, llm_share=50),
        "Name the LLM": lambda: predict(run, table, llm_share=0.5),
        "needs prices": lambda: predict(run, table, llm="vllm:m", llm_budget=1),
        "LLM for every post": lambda: predict(rationale_run, table, llm="vllm:m", llm_share=0.5),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
