import numpy as np
import pandas as pd
import pytest

from stancelab import InputError, export_model, predict, prevalence, train
from stancelab.data.tables import write_table
from stancelab.utils.files import compute_digest
from tests import tiny


@pytest.fixture
def table():
    table = tiny.create_table(signal_column="text", targets=["gun control"])
    return table.assign(text="@bob " + table["text"]).drop(columns="id")


@pytest.fixture
def run(table, tiny_settings):
    return train(table, "text", settings=tiny_settings)


def create_corpus(row_count=900):
    corpus = tiny.create_table(row_count, seed=1, signal_column="text", targets=["gun control"])
    return corpus.assign(text="eight eight eight eight " + corpus["text"]).drop(columns=["id", "split"])


def assert_covers(result, labels):
    for share in result.shares:
        assert share.low - 1e-9 <= (labels == share.label).mean() <= share.high + 1e-9 < share.low + 0.2
        assert share.rows == len(labels)


def test_shares_count_every_row_and_are_corrected_with_unseen_rows(run, table):
    corpus, seen = create_corpus().query("label != 'neutral'"), table.query("split != 'test'").drop(columns="split")
    labels = pd.concat([corpus, seen])["label"]
    corpus = corpus.assign(label=corpus["label"].where(corpus.index < 90))
    result = prevalence(run, pd.concat([corpus, seen]))
    assert (result.left_out, result.shares[0].gold_rows) == (180, 60)
    assert_covers(result, labels)

    write_table(pd.concat([corpus, seen]).assign(target="Gun_Control"), path := run.directory / "corpus.csv")
    respelled = prevalence(run, pd.read_csv(path))
    pd.testing.assert_frame_equal(respelled.table.drop(columns="target"), result.table.drop(columns="target"))
    with pytest.raises(InputError, match="Label a random sample"):
        prevalence(run, table, split="train")
    with pytest.raises(InputError, match="is an exported model"):
        prevalence(export_model(run, "model").output_directory, corpus)


def test_copies_of_one_post_count_with_its_label(run, table, caplog):
    corpus, post = create_corpus(450), table.query("split == 'train'").iloc[[0] * 450].drop(columns="split")
    copies = post.assign(text=[f"RT @u{index}: {text} https://t.co/{index}" for index, text in enumerate(post["text"])])
    labels = pd.concat([corpus, copies])["label"]
    corpus = corpus.assign(label=corpus["label"].where(corpus.index < 90))
    unlabelled_copies = pd.concat([corpus, copies.assign(label=None)])
    labelled_copies = pd.concat([corpus, copies.assign(label=copies["label"].where(np.arange(450) < 90))])
    assert_covers(prevalence(run, unlabelled_copies), labels)
    unseen_copies = labelled_copies.assign(text=labelled_copies["text"].str.replace("@bob", "eight"))
    assert_covers(prevalence(run, unseen_copies), labels)

    seen = table.query("split != 'test'")
    format_1_digests = [compute_digest([text.casefold(), "", "gun control"]) for text in seen["text"]]
    run.seen_rows[["key", "split"]].assign(post=format_1_digests).to_parquet(run.directory / "seen.parquet")
    result = prevalence(run, labelled_copies.assign(target="GUN-CONTROL"))
    assert result.left_out == 450
    assert_covers(result, labels)
    shares = prevalence(run, unlabelled_copies).shares
    assert all(share.low <= (labels == share.label).mean() <= share.high for share in shares)
    assert "label one copy of each post" in caplog.text


def test_hand_picked_gold_rows_are_refused(run):
    corpus = create_corpus()
    is_picked = (corpus.index < 60) | ((corpus["label"] == "favor") & (corpus.index < 300))
    with pytest.raises(InputError, match=r"140 labelled rows about 'gun control' are not a random sample.*'favor'"):
        prevalence(run, corpus.assign(label=corpus["label"].where(is_picked)))


def test_target_without_labels_gets_only_naive_shares(tiny_settings, caplog):
    run = train(tiny.create_table(24), "text", settings=tiny_settings | {"epochs": 1})
    corpus = tiny.create_table(30, seed=1, targets=["trams", "cars"])
    corpus.loc[corpus["target"] == "cars", "label"] = None
    shares = prevalence(run, corpus).table.groupby("target")
    assert shares["naive"].sum().tolist() == pytest.approx([1, 1])
    assert shares["share"].count().to_dict() == {"cars": 0, "trams": 3}
    assert "No labelled row is about 'cars'" in caplog.text


def test_a_column_of_predictions_excludes_the_training_posts_as_its_run_does(run, table, run_command):
    corpus = create_corpus(300)
    corpus = pd.concat([corpus.assign(label=corpus["label"].where(corpus.index < 90)), table.query("split == 'train'")])
    predict(run, corpus.reset_index(drop=True), out="predicted.csv")
    from_run = run_command("prevalence", run.directory, "--json", "predicted.csv")[1]
    from_column = run_command("prevalence", "predicted.csv", "--json")[1]
    assert from_column["left_out"] == from_run["left_out"] == len(corpus) - 300
    assert [share["low"] for share in from_column["shares"]] == pytest.approx(
        [share["low"] for share in from_run["shares"]], abs=1e-4
    )


def test_a_cross_validated_run_keeps_its_training_posts_in_the_sample(tiny_settings):
    corpus = create_corpus(300)
    labelled = corpus.assign(label=corpus["label"].where(corpus.index < 120))
    result = prevalence(train(labelled, "text", cv_folds=2, settings=tiny_settings | {"epochs": 1}), labelled)
    assert (result.left_out, result.shares[0].gold_rows) == (0, 120) and "out-of-fold" in result.methods
    assert_covers(result, corpus["label"])
