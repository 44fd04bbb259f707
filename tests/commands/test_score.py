import pandas as pd
import pytest

from stancelab import InputError, compare, generate, load, score
from tests import tiny
from tests.runs.helpers import create_predictions


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda predictions: predictions[1:], "no prediction: id p9"),
        (lambda predictions: predictions[:0], "no prediction: id p9"),
        (lambda predictions: pd.concat([predictions, predictions.assign(id="zz")]), "not in DataFrame: zz"),
        (lambda predictions: pd.concat([predictions, predictions.assign(prediction="favor")]), "several different"),
        (lambda predictions: predictions.assign(prediction="favr"), "Did you mean 'favor'"),
        (lambda predictions: predictions.replace({"neutral": "none"}), "'none'.* in row"),
        (lambda predictions: predictions.assign(prediction=None), "blank in every test row"),
        (lambda predictions: predictions.assign(p_favor=1, p_against=1, p_neutral=1), "add up to 1"),
        (lambda predictions: predictions.drop(columns="id"), "Unknown column 'id'"),
        (lambda predictions: predictions.drop(columns="prediction"), "no column 'prediction'"),
        (lambda predictions: predictions["prediction"].tolist(), "got a list"),
    ],
)
def test_invalid_predictions_are_rejected(modify, message):
    table = tiny.create_table(24)
    with pytest.raises(InputError, match=message):
        score(table, modify(create_predictions(table)), name="x")


def test_id_with_two_targets_requires_the_target_column():
    table = pd.DataFrame({"id": "1", "text": "a", "target": ["x", "y"], "label": ["favor", "against"], "split": "test"})
    predictions = table.rename(columns={"label": "prediction"})
    assert score(table, predictions[::-1], name="x").metrics["accuracy"] == 1
    with pytest.raises(InputError, match="several targets"):
        score(table, predictions.drop(columns="target"), name="x")


def test_probability_columns_accept_any_spelling_of_the_labels(caplog):
    table = tiny.create_table(24).replace({"label": {"neutral": "none"}})
    predictions = create_predictions(table)
    for index, label in enumerate(["none", "against", "favor"]):
        predictions[f"p_{index}"] = (predictions["prediction"] == label).astype(int)
    assert score(table, predictions, name="x", codebook="tweet-stance").metrics["weighted_auc"] == 1
    assert not caplog.text
    score(table, predictions.rename(columns={"p_1": "p_2", "p_2": "p_1"}), name="x", codebook="tweet-stance")
    assert "4 prediction(s) are not their row's most probable label" in caplog.text
    with pytest.raises(InputError, match="p_none is missing"):
        score(table, predictions.drop(columns="p_0"), name="x", codebook="tweet-stance")


def test_column_of_the_posts_is_scored_without_a_file():
    assert score(tiny.create_table(24), prediction="rationale", name="own").metrics["accuracy"] == 1


def test_reply_without_a_verdict_is_an_abstention(caplog):
    run = score(tiny.create_table(24).assign(reply="I cannot say."), prediction="reply", name="x")
    assert (run.metrics["abstentions"], run.metrics["accuracy"]) == (1, 0)
    assert "6 prediction(s) state no label" in caplog.text


@pytest.mark.parametrize("reply", ["/", "Sorry", "...", "N/A"])
def test_stray_reply_is_an_abstention_that_names_its_row(reply, caplog):
    table = pd.DataFrame({"text": list("abcdef"), "target": "t", "label": ["favor", "against"] * 3, "split": "test"})
    table.assign(reply=[*table["label"][:5], reply]).to_csv("posts.csv", index=False)
    assert score("posts.csv", prediction="reply", name="x").metrics["accuracy"] == pytest.approx(5 / 6)
    assert f"abstentions: row {load('posts.csv').rows['row'].iloc[-1]}." in caplog.text


def test_run_on_a_sample_is_marked_with_its_limit():
    assert score(tiny.create_table(24), prediction="rationale", name="own", limit=12).name == "own (limit 12)"


def test_verdict_of_an_edited_post_is_not_scored(posts_file, server_options):
    table = generate(posts_file, **server_options).table
    table.loc[11, "text"] = "another post"
    with pytest.raises(InputError, match=r"edited .* row 11"):
        score(table, prediction="rationale", name="x")


def test_published_predictions_of_multiclimate_reproduce_the_published_metrics(get_benchmark_directory):
    directory = get_benchmark_directory("multiclimate")
    posts = load(f"multiclimate:{directory}", split="test")
    published = {"predicted": (0.4810, 0.4280), "gemma2": (0.4571, 0.3677), "IDEFICS": (0.4095, 0.3163)}
    for name, expected in published.items():
        paths = [directory / "dataset" / video / f"{video}_{name}.csv" for video in posts.rows["group"].unique()]
        labels = pd.concat(pd.read_csv(path).iloc[:, -1] for path in paths)
        run = score(posts, pd.DataFrame({"id": posts.rows["id"].tolist(), "prediction": labels.tolist()}), name=name)
        assert (run.metrics["accuracy"], run.metrics["weighted_f1"]) == pytest.approx(expected, abs=5e-5)
    assert compare().boards[0].groups == 10
