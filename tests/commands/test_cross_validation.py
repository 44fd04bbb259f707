"""`train --cv-folds`: every labelled row is predicted by models that never saw it, its copies or its group."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stancelab
from stancelab import InputError, load, train
from stancelab.commands.training.plan import Sampling, TrainingPlan
from stancelab.evaluation.label_issues import find_label_issues
from stancelab.fusion.spec import ModelSpec
from stancelab.runs.label_issues import save_label_issues
from tests import tiny

TABLE = tiny.create_table(48, targets=["trams", "cars"], signal_column="text")
PROBABILITY_COLUMNS = [f"p_{label}" for label in tiny.LABELS]


def create_plan(table, fold_count, protocol="pooled"):
    return TrainingPlan.create(ModelSpec.create("text", protocol=protocol), load(table), sampling=Sampling(fold_count))


def get_fold_ids(plan):
    return [set(fold.select_splits().test.rows["id"]) for fold in plan.folds]


def get_probabilities(table):
    return table.set_index("id")[PROBABILITY_COLUMNS].sort_index()


@settings(max_examples=5)
@given(seed=st.integers(0, 1000), fold_count=st.integers(2, 4))
def test_folds_partition_the_rows_and_keep_copies_and_groups_together(seed, fold_count):
    table = TABLE.assign(group=np.random.default_rng(seed).integers(0, 60, len(TABLE)).astype(str))
    copies = table[:3].assign(id=["c0", "c1", "c2"], text="RT @a: " + table["text"][:3].str.upper(), group="")
    table = pd.concat([table, copies]).sample(frac=1, random_state=seed)
    plan = create_plan(table, fold_count)
    assert sorted(post_id for ids in get_fold_ids(plan) for post_id in ids) == sorted(table["id"])
    for partition in plan.partitions:
        rows = partition.rows.set_index("id")
        assert (rows[rows["group"] != ""].groupby("group")["split"].nunique() == 1).all()
        assert all(rows["split"][f"c{index}"] == rows["split"][f"p{index}"] for index in range(3))


def test_folds_are_balanced_and_independent_of_labels_splits_and_row_order():
    expected = get_fold_ids(create_plan(TABLE, 4))
    assert [len(ids) for ids in expected] == [12] * 4
    edited = TABLE.assign(label=sorted(TABLE["label"])).drop(columns="split")[::-1]
    assert get_fold_ids(create_plan(edited, 4)) == expected


@pytest.mark.parametrize("protocol", ["pooled", "per-target"])
def test_predict_gives_labelled_posts_their_out_of_fold_prediction_and_new_posts_the_mean(tiny_settings, protocol):
    run = train(TABLE, "text", settings=tiny_settings | {"epochs": 2}, protocol=protocol, cv_folds=2)
    assert (run.system.cv_fold_count, len(run.rows), len(run.seen_rows)) == (2, len(TABLE), 0)
    retweets = TABLE.assign(text=TABLE["text"].str.upper()).drop(columns=["label", "split"])
    actual = get_probabilities(stancelab.predict(run, retweets).table)
    pd.testing.assert_frame_equal(actual, get_probabilities(run.predictions), atol=1e-5, check_dtype=False)

    stancelab.export_model(run, "model")  # An export has no posts, so it averages all folds for every post.
    new_posts = retweets.assign(text="yes " + retweets["text"])
    from_run, from_export = (get_probabilities(stancelab.predict(source, new_posts).table) for source in (run, "model"))
    pd.testing.assert_frame_equal(from_run, from_export)


def test_held_out_labels_select_no_epoch_or_setting_of_their_own_fold(tiny_settings, server, skip_study_report):
    def run_study(table):
        table.to_csv("posts.csv", index=False)
        (board,) = stancelab.run("study.toml").boards  # The LLM is scored on the same rows.
        return next(run for run in board.runs if run.is_cross_validated)

    with Path("study.toml").open("w") as file:
        file.write(
            f"""data.path = "posts.csv"
            cv_folds = 2
            set = {{ text_encoder = "{tiny_settings["text_encoder"]}", epochs = 2 }}
            system = [{{ model = "text", grid.lr_text = [1e-5, 3e-3] }}, {{ llm = "vllm:m@{server.url}" }}]"""
        )
    expected = run_study(TABLE)
    is_held_out = expected.get_test_mask(expected.system.units[0])
    labels = TABLE["label"].mask(TABLE["id"].isin(expected.rows["id"][is_held_out]), np.roll(TABLE["label"], 1))
    actual = run_study(TABLE.assign(label=labels))
    assert np.array_equal(actual.probabilities[:, is_held_out], expected.probabilities[:, is_held_out])
    assert not np.array_equal(actual.probabilities[:, ~is_held_out], expected.probabilities[:, ~is_held_out])
    assert [trial.fold_name for trial in actual.system.grid_trials if trial.is_selected] == ["fold 1", "fold 2"]


def test_flipped_labels_head_the_list_with_their_row_numbers(tiny_settings, run_command):
    table = tiny.create_table(240, signal_column="text")
    table.loc[[0, 100], "label"] = "neutral"
    table.to_csv("posts.csv", index=False)
    options = [f"--set={name}={value}" for name, value in tiny_settings.items()]
    status, output, messages = run_command("train", "posts.csv", "--model=text", "--cv-folds=2", *options)
    assert status == 0, messages
    path = output.split()[-1].removesuffix(".")
    issues = pd.read_csv(path)[:2].sort_values("row")
    assert "text (2-fold CV)" in output
    assert issues[["id", "label", "prediction"]].values.tolist() == [
        ["p0", "neutral", "favor"],
        ["p100", "neutral", "against"],
    ]
    assert issues["row"].tolist() == load("posts.csv").rows["row"][[0, 100]].tolist()


def test_cross_validated_run_is_combined_on_its_out_of_fold_predictions(tiny_settings):
    run, table = (
        train(TABLE, "text", settings=tiny_settings | {"epochs": 2}, cv_folds=2),
        TABLE.assign(rationale=TABLE["text"]),
    )
    combined = stancelab.Run.open(stancelab.combine(run, table, verdicts="rationale", rule="llm"))
    assert (combined.metrics["accuracy"], len(combined.rows), combined.is_cross_validated) == (1, len(TABLE), True)
    assert combined.predictions["model_p_favor"].tolist() == run.predictions["p_favor"].tolist()
    with pytest.raises(InputError, match="--rule confident"):
        stancelab.combine(run, table, verdicts="rationale")


def test_only_confident_disagreements_are_issues():
    gold = np.array([0, 0, 0, 0, 1, 1])
    first_label_probabilities = np.array([0.9, 0.1, 0.45, 0.02, 0.2, 0.2])
    probabilities = np.c_[first_label_probabilities, 1 - first_label_probabilities]
    assert find_label_issues(gold, probabilities).tolist() == [3, 1]


def test_a_model_that_predicts_one_label_gives_an_empty_list_of_issues(tmp_path):
    posts = load(TABLE)
    gold = posts.rows["label"].map(tiny.LABELS.index).to_numpy()
    probabilities = np.tile([0.5, 0.25, 0.25], (1, len(gold), 1))
    run = SimpleNamespace(rows=posts.rows, labels=tiny.LABELS, gold=gold, probabilities=probabilities)
    run.directory = tmp_path
    save_label_issues(run, posts)
    assert pd.read_csv(tmp_path / "label_issues.csv").empty


@pytest.mark.parametrize(
    ("table", "fold_count", "message"),
    [(TABLE, 1, "at least 2"), (TABLE.assign(group=TABLE["target"]), 2, "groups of posts than the 2")],
)
def test_invalid_fold_count_raises(table, fold_count, message):
    with pytest.raises(InputError, match=message):
        create_plan(table, fold_count)
