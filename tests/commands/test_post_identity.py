"""A run recognizes its targets and its rows in another table, and reports a split that leaks."""

import json

import pytest

from stancelab import combine, compare, export_model, load, predict, train
from stancelab.runs.seen import restore_splits
from tests import tiny


@pytest.fixture
def settings(tiny_settings):
    return tiny_settings | {"epochs": 1}


@pytest.mark.parametrize("protocol", ["pooled", "per-target"])
def test_targets_match_in_any_case_and_with_any_separators(protocol, settings):
    table = tiny.create_table(72, targets=["Trams", "gun control"])
    run = train(table, "text", settings=settings, protocol=protocol)
    respelled = table.assign(target=table["target"].map({"Trams": "trams", "gun control": "Gun_Control"}))
    expected = predict(run, table).table["p_favor"].tolist()
    for model in (run, export_model(run, "model").output_directory):
        actual = predict(model, respelled).table
        assert actual["p_favor"].tolist() == pytest.approx(expected, abs=1e-6)
        assert actual["target"].tolist() == respelled["target"].tolist()
    combined = combine(run, respelled.assign(said="favor"), verdicts="said")
    assert len(compare([run, combined]).boards) == 1


@pytest.mark.parametrize("dropped_columns", [["split"], ["split", "id"], []], ids=["unsplit", "no IDs", "no dev"])
def test_a_run_keeps_its_splits_where_load_assigns_others(dropped_columns, settings):
    table = tiny.create_table(72).replace({"split": {"dev": "train"}}).drop(columns=dropped_columns)
    run = train(table, "text", settings=settings, split_seed=1)
    expected = load(table, split_seed=1).rows["split"].tolist()
    assert load(table).rows["split"].tolist() != expected
    assert restore_splits(run, load(table)).export()["split"].tolist() == expected
    assert predict(run, table).table["split"].tolist() == expected
    assert set(predict(run, table, split="test").table["text"]) == set(run.rows["text"])
    actual = combine(run, table.assign(said="favor"), verdicts="said")
    assert actual.run == combine(run, table.assign(said="favor"), verdicts="said", split_seed=1).run

    other_posts = load(table.assign(text="other " + table["text"]))
    assert restore_splits(run, other_posts).rows["split"].equals(other_posts.rows["split"])


def test_a_split_that_leaks_is_also_scored_without_the_leaked_rows(settings, run_command):
    table = tiny.create_table(48).assign(said="favor")
    leaked_index = table.query("split == 'test' and label == 'favor'").index
    table.loc[leaked_index, "text"] = ("RT @u: " + table.query("split == 'train'")["text"][:4]).tolist()
    table.to_csv("leaky.csv", index=False)
    run = train("leaky.csv", "text", settings=settings)
    predictions = run.predictions.set_index("id")["prediction"]
    clean_rows = table.drop(leaked_index).query("split == 'test'").set_index("id")
    record = json.loads((run.directory / "run.json").read_text())
    assert record["leaked_rows"] == run.to_dict()["leaked_rows"] == 4
    expected_accuracy = (predictions[clean_rows.index] == clean_rows["label"]).mean()
    assert record["metrics_without_leaks"]["accuracy"] == pytest.approx(expected_accuracy)

    output = run_command("score", "leaky.csv", "--prediction", "said", "--name", "constant")[1]
    assert "4 of 12 test rows" in output and "Without them: accuracy 0.000" in output
    (leaderboard,) = compare().boards
    accuracies = {summary.name: summary.metrics_without_leaks["accuracy"] for summary in leaderboard.systems}
    assert (leaderboard.leaked_rows, accuracies) == (4, {"text": pytest.approx(expected_accuracy), "constant": 0})
    assert "Macro F1 without them" in " ".join(run_command("compare")[1].split())
