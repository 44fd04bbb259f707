import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from stancelab import InputError, compare, generate, score, train, zeroshot
from tests import tiny
from tests.reporting.saved_runs import create_provenance, save_trained_run
from tests.runs.helpers import create_predictions


def test_runs_with_different_test_labels_are_on_different_leaderboards(caplog):
    table = tiny.create_table(targets=["trams", "cars"])
    relabelled = table.assign(label=table["label"].mask(table["id"] == "p9", "against"))
    score(table, create_predictions(table, abstention_count=30), name="half")
    score(table[::-1].assign(rationale="other"), create_predictions(table), name="all")
    score(relabelled, create_predictions(table), name="relabelled")

    leaderboards = {tuple(summary.name for summary in board.systems): board for board in compare().boards}
    assert leaderboards.keys() == {("all", "half"), ("relabelled",)}
    assert "2 different sets of test rows" in caplog.text
    (test,), half = leaderboards["all", "half"].tests, leaderboards["all", "half"].systems[1]
    assert test.is_significant
    assert test.difference == pytest.approx(1 / 3)
    assert test.low < test.difference < test.high
    assert half.per_class["favor"] == pytest.approx({"precision": 1, "recall": 0.5, "f1": 2 / 3, "rows": 20})
    accuracies = [metrics["accuracy"] for metrics in half.per_target.values()]
    assert half.target_mean["accuracy"] == pytest.approx(sum(accuracies) / 2)


def test_every_output_format_escapes_the_name(run_command):
    table, name = tiny.create_table(24), "=a|b_c & [red]%\\x"
    score(table, create_predictions(table), name=name)
    assert name in run_command("compare", "--details")[1]
    for suffix in ("json", "csv", "md", "tex"):
        assert run_command("compare", "--out", f"t.{suffix}")[0] == 0
    assert json.loads(Path("t.json").read_text())["systems"][0]["name"] == name
    assert pd.read_csv("t.csv").loc[0, ["name", "macro_f1"]].tolist() == [f"'{name}", 1]
    assert r"| =a\|b\_c \& \[red\]%\\x | 1.000 |" in Path("t.md").read_text()
    assert r"=a$|$b\_c \& {[}red{]}\%\textbackslash{}x & 1.000" in Path("t.tex").read_text()


def test_codebook_that_only_names_numeric_labels_keeps_runs_on_one_leaderboard():
    table = tiny.create_table(24).replace({"label": {"favor": "2", "against": "1", "neutral": "0"}})
    score(table, create_predictions(table, abstention_count=1), name="numbers")
    score(table, create_predictions(table), name="words", codebook="tweet-stance")
    (leaderboard,) = compare(metric="f_avg").boards
    assert [summary.per_class["favor"]["recall"] for summary in leaderboard.systems] == [1, 0.5]


def test_runs_with_equal_names_and_settings_are_named_by_the_content_that_differs():
    table = tiny.create_table(24)
    for abstention_count in 0, 1:
        score(table, create_predictions(table, abstention_count), name="x")
    assert sorted(compare().table["name"]) == ["x [predictions=version 1]", "x [predictions=version 2]"]


def test_each_run_shows_its_own_data_inputs_and_differing_settings(tiny_settings, server_options, run_command):
    table, settings = tiny.create_table(24), tiny_settings | {"epochs": 1}
    generate(table.drop(columns="rationale"), out="generated.csv", **server_options)
    table.rename(columns={"rationale": "Why"}).drop(index=[0, 1, 2]).to_csv("fewer.csv", index=False)
    train("generated.csv", "text", use="rationale", settings=settings)
    train("fewer.csv", "text", use="rationale", columns={"rationale": "Why"}, settings=settings | {"lr_text": 1e-4})
    zeroshot("generated.csv", **server_options)
    markdown = run_command("compare", "--format", "markdown")[1].replace("\\", "")
    assert "| text | generated.csv | 12 | text, rationale (vllm:m) | lr_text=0.003 |" in markdown
    assert "| text | fewer.csv | 9 | text, Why | lr_text=0.0001 |" in markdown
    assert "| zero-shot vllm:m | vllm:m | generated.csv | - | text | - |" in markdown
    assert "| rationale | vllm:m | rationale.v1" in markdown
    assert r"\caption{Macro F1 on fewer.csv, generated.csv" in run_command("compare", "--format", "latex")[1]
    systems = {system["train_rows"]: system for system in run_command("compare", "--json")[1]["systems"]}
    assert systems[9]["data"].startswith("fewer.csv")
    assert systems[9]["inputs"][1] == {"column": "rationale", "header": "Why", "llm": None}


def test_tables_with_one_name_are_shown_with_their_directories():
    table = tiny.create_table(24)
    for directory, prediction in ("first", "favor"), ("second", "against"):
        Path(directory).mkdir()
        table.assign(prediction=prediction).to_csv(f"{directory}/posts.csv", index=False)
        score(f"{directory}/posts.csv", name="x")
    assert sorted(compare().table["name"]) == ["x [data=first/posts.csv]", "x [data=second/posts.csv]"]


def test_unknown_metric_is_rejected():
    score(tiny.create_table(24), prediction="label", name="x")
    with pytest.raises(InputError, match="Did you mean 'macro_f1'"):
        compare(metric="macro-f1")


def test_run_with_additional_seeds_replaces_the_run_that_it_extends(tiny_settings):
    first, _, _ = (
        train(tiny.create_table(24), "text", seeds=seeds, settings=tiny_settings | {"epochs": 1})
        for seeds in ("1", "1,2", "3")
    )
    assert sorted(compare().table["name"]) == ["text [seeds=1,2]", "text [seeds=3]"]
    assert len(compare(["runs", first]).systems) == 3


def test_runs_with_one_name_are_told_apart_by_llm_prompt_or_training_rows():
    table = tiny.create_table(24)
    for llm, prompt in ("vllm:a", "Why?"), ("vllm:b", "Why?"), ("vllm:b", "How?"):
        save_trained_run(table, "tmpt", 0.5, source=create_provenance(llm, prompt))
    for row_count in 6, 12:
        save_trained_run(table, "text", 0.5, train_row_count=row_count)
    assert sorted(compare().table["name"]) == [
        "text [train_rows=12]",
        "text [train_rows=6]",
        "tmpt [rationale=vllm:a]",
        "tmpt [rationale=vllm:b, rationale prompt=version 1]",
        "tmpt [rationale=vllm:b, rationale prompt=version 2]",
    ]


def test_wordings_on_dev_rows_have_their_own_leaderboard(server_options, run_command, caplog):
    table = tiny.create_table(24)
    for name in "short", "long":
        Path(f"{name}.txt").write_text(f"A {name} wording. {{text}} {{target}} {{labels}}")
        zeroshot(table, prompt=f"{name}.txt", eval_split="dev", name=name, **server_options)
    zeroshot(table, **server_options)
    output = run_command("compare", "--json")[1]
    assert [(board["split"], len(board["tests"])) for board in output["boards"]] == [("test", 0), ("dev", 1)]
    assert {system["name"] for system in output["systems"] if system["split"] == "dev"} == {"short", "long"}
    assert "6 dev rows" in run_command("compare")[1]
    assert "different sets" not in caplog.text
    with pytest.raises(InputError, match="their rows differ"):
        compare(contrasts=[("short", "zero-shot vllm:m")])


def test_llms_with_different_label_definitions_differ_in_their_codebook(server_options):
    for name in "approves", "endorses":
        Path(f"{name}.toml").write_text(f'[labels]\nfavor = "{name}"\nagainst = "opposes"\nneutral = "neither"')
        zeroshot(tiny.create_table(24), codebook=f"{name}.toml", name=name, **server_options)
    assert sorted(compare().table["differing_settings"]) == ["codebook=version 1", "codebook=version 2"]


def test_copies_of_a_run_are_both_listed():
    score(tiny.create_table(24), prediction="label", name="x")
    shutil.copytree("runs", "backup/runs")
    assert len(set(compare(["runs", "backup/runs"]).table["name"])) == 2


def create_imbalanced_table():
    """In train, trams are mostly favoured and cars opposed. In test, the most frequent label is neutral."""
    counts = {
        ("train", "trams"): (9, 2, 1),
        ("train", "cars"): (1, 4, 1),
        ("dev", "trams"): (1, 1, 1),
        ("test", "trams"): (10, 5, 25),
        ("test", "cars"): (1, 4, 1),
        ("test", "bikes"): (2, 1, 1),
    }
    rows = [
        (split, target, label)
        for (split, target), label_counts in counts.items()
        for label, count in zip(("favor", "against", "neutral"), label_counts, strict=True)
        for _ in range(count)
    ]
    table = pd.DataFrame(rows, columns=["split", "target", "label"])
    return table.assign(id=table.index.map("p{}".format), text=table.index.map("post {}".format))


def test_majority_baselines_come_from_the_train_rows(run_command):
    score(create_imbalanced_table(), prediction="label", name="x")
    output = run_command("compare", "--json")[1]
    assert {baseline["name"]: baseline["metrics"]["accuracy"] for baseline in output["baselines"]} == {
        "majority class": (10 + 1 + 2) / 50,
        "majority class of each target": (10 + 4 + 2) / 50,
    }
    assert output["baselines"][0].keys() == output["systems"][0].keys()
    assert (len(output["systems"]), output["boards"][0]["tests"]) == (1, [])


def test_run_without_train_counts_gets_a_baseline_that_names_its_source():
    path = score(create_imbalanced_table(), prediction="label", name="x").directory / "run.json"
    record = json.loads(path.read_text())
    del record["train_label_counts"]
    path.write_text(json.dumps(record))
    baseline = compare().baselines[0]
    assert (baseline.name, baseline.metrics["accuracy"]) == ("majority class (from test rows)", 27 / 50)


def test_mean_over_targets_ranks_the_systems_and_pooled_keys_stay_pooled():
    table = create_imbalanced_table()
    is_large_target = table["target"] == "trams"
    for name, is_answered in ("large target", is_large_target), ("small targets", ~is_large_target):
        score(table.assign(prediction=table["label"].where(is_answered)), name=name)
    (leaderboard,) = compare(metric="accuracy").boards
    best = leaderboard.systems[0]
    assert (best.name, best.metrics["accuracy"]) == ("small targets", 0.2)
    assert best.target_mean_intervals["accuracy"][0] < best.target_mean["accuracy"] == pytest.approx(2 / 3)
    differences = [test.difference for test in leaderboard.target_mean_tests + leaderboard.tests]
    assert differences == pytest.approx([1 / 3, -0.6])


def test_omission_of_the_scores_of_many_targets_is_stated(run_command):
    score(tiny.create_table(51).assign(split="test", target=lambda table: table["id"]), prediction="label", name="x")
    output = " ".join(run_command("compare")[1].split())
    assert "The 51 targets are more than 50" in output and "(pooled)" in output


@pytest.fixture
def four_runs():
    return [save_trained_run(tiny.create_table(), name, 0.95 - 0.15 * index) for index, name in enumerate("abcd")]


def test_holm_correction_covers_only_the_planned_contrasts(four_runs, run_command):
    def list_tests(*options):
        return run_command("compare", "--json", *options)[1]["boards"][0]["tests"]

    assert len(list_tests()) == 6
    tests = list_tests("--baseline", "d", "--contrast", "d", "a")
    assert [(test["first"], test["second"]) for test in tests] == [("a", "d"), ("b", "d"), ("c", "d")]
    assert tests[0]["p_holm"] == pytest.approx(3 * tests[0]["p"])
    (test,) = list_tests("--contrast", "b", four_runs[0].directory)
    assert (test["second"], test["p_holm"]) == ("a", test["p"]) and test["difference"] < 0
    assert len(list_tests("--baseline", "majority class")) == 4
    assert "Planned contrasts" in run_command("compare", "--contrast", "a", "b")[1]


def test_invalid_contrast_raises(four_runs):
    save_trained_run(tiny.create_table(), "a", 0.5, seeds=(2,))
    for options, message in [
        ({"baseline": "e"}, "Unknown system 'e'"),
        ({"baseline": "a"}, r"ambiguous.*'a \[seeds=2\]'"),
        ({"contrasts": [("b", four_runs[1])]}, "two different systems"),
        ({"contrasts": ["b", "c"]}, "list of pairs"),
    ]:
        with pytest.raises(InputError, match=message):
            compare(**options)
