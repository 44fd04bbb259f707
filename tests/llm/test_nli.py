from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

from stancelab import Codebook, EngineError, InputError, generate, zeroshot
from stancelab.data.hypotheses import AGAINST_HYPOTHESIS, FAVOR_HYPOTHESIS, create_hypotheses
from tests.llm.tiny_nli import save_nli_model

PROBABILITY_COLUMNS = ["p_favor", "p_against", "p_neutral"]


@pytest.fixture(scope="module", params=[("entailment", "not_entailment"), ("CONTRADICTION", "NEUTRAL", "ENTAILMENT")])
def model_directory(request, encoders):
    return save_nli_model(encoders.directory / f"nli-{len(request.param)}", request.param)


def compute_log_odds(model_directory, premise, hypothesis):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)
    inputs = transformers.AutoTokenizer.from_pretrained(model_directory)(premise, hypothesis, return_tensors="pt")
    entailment_index = [name.lower() for name in model.config.id2label.values()].index("entailment")
    return model(**inputs).logits.softmax(1)[0, entailment_index].logit().item()


def test_probabilities_equal_an_unbatched_forward_pass(model_directory):
    posts = pd.DataFrame({"text": ["one", "two three four five six", "yes no"], "target": ["trams", "cars", "boats."]})
    table = zeroshot(posts, f"nli:{model_directory}", out="out.csv", entailment_threshold=-0.5).table
    for (_, row), target in zip(table.iterrows(), ["trams", "cars", "boats"], strict=True):
        hypotheses = (hypothesis.format(target=target) for hypothesis in (FAVOR_HYPOTHESIS, AGAINST_HYPOTHESIS))
        scores = torch.tensor([*(compute_log_odds(model_directory, row["text"], text) for text in hypotheses), -0.5])
        assert row[PROBABILITY_COLUMNS].tolist() == pytest.approx((scores / 3).softmax(0).tolist(), abs=1e-4)
        assert row["prediction"] == ["favor", "against", "neutral"][scores.argmax()]
    assert table["p_favor"].std() > 0.01


@pytest.mark.parametrize(("threshold", "expected"), [(99, {"neutral"}), (-99, {"favor", "against"})])
def test_the_neutral_label_is_the_answer_below_the_threshold(model_directory, posts_file, threshold, expected):
    result = zeroshot(posts_file, f"nli:{model_directory}", out="out.csv", entailment_threshold=threshold)
    assert set(result.table["prediction"]) <= expected and result.unreadable == 0


def test_only_an_edited_post_or_hypothesis_is_scored_again(model_directory, posts_file, caplog):
    llm = f"nli:{model_directory}"
    with caplog.at_level("INFO"):
        assert generate(posts_file, llm, tasks="verdict", out="out.csv").generated == 12
    assert "no image" in caplog.text

    Path("images/0.png").write_bytes(Path("images/1.png").read_bytes())
    Path("out.csv").write_text(Path("out.csv").read_text().replace("number 3.", "number three."))
    assert generate("out.csv", llm, tasks="verdict", out="out.csv").generated == 1

    Path("codebook.toml").write_text('[labels]\nagainst = ""\nneutral = ""\nfavor.hypothesis = "yes {target}"\n')
    assert generate("out.csv", llm, tasks="verdict", out="out.csv", codebook="codebook.toml").generated == 12


def test_long_posts_and_special_tokens_are_text(model_directory):
    posts = pd.DataFrame({"text": ["one two " * 50_000, "one [SEP] two", "one [ sep ] two"], "target": "trams"})
    table = zeroshot(posts, f"nli:{model_directory}", out="out.csv").table
    assert table["prediction"].notna().all()
    assert table["p_favor"][1] == pytest.approx(table["p_favor"][2], abs=1e-5)


def test_the_default_engine_shows_its_hypotheses_without_a_model(posts_file, run_command):
    status, output, _ = run_command("zeroshot", posts_file, "--show-prompt")
    premise, _, hypotheses = output.partition("\n\n[hypotheses]\n")
    assert status == 0 and "[premise]" in premise and "[image" not in output
    assert FAVOR_HYPOTHESIS.format(target="trams") in hypotheses.splitlines()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cot": True}, "cannot write rationale"), ({"samples": 3}, "--samples"), ({"num_fewshot": 3}, "--num-fewshot")],
)
def test_options_that_need_generation_are_refused(posts_file, encoders, options, message):
    with pytest.raises(InputError, match=message):
        zeroshot(posts_file, f"nli:{encoders('bert')}", **options)


def test_a_model_without_an_entailment_class_is_refused(posts_file, encoders):
    with pytest.raises(EngineError, match="not an NLI model"):
        zeroshot(posts_file, f"nli:{encoders('bert')}")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"PRO": "", "Con": "rejects the target", "none": ""}, {"PRO": FAVOR_HYPOTHESIS, "Con": AGAINST_HYPOTHESIS}),
        ({"1": {"spellings": ["favor"]}, "0": {"spellings": ["neutral"]}}, {"1": FAVOR_HYPOTHESIS}),
        ({"support": "Speaks of solutions.", "neutral": ""}, {"support": "This text speaks of solutions."}),
        ({"mocks": "the post mocks the target", "other": ""}, {"mocks": "The post mocks {target}."}),
        ({"neutral": "", "unrelated": "is about pets"}, {"unrelated": "This text is about pets."}),
        (
            {"neutral": {"hypothesis": "It is news."}, "mixed": ""},
            {"neutral": "It is news.", "mixed": "The stance of this text on {target} is mixed."},
        ),
    ],
)
def test_hypotheses_come_from_the_codebook(labels, expected):
    assert create_hypotheses(Codebook(labels=labels)) == expected


def test_labels_with_one_hypothesis_are_refused():
    with pytest.raises(InputError, match="'favor' and 'support' have the same hypothesis"):
        create_hypotheses(Codebook(labels={"favor": "", "support": ""}))
