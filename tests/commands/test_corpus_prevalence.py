"""`prevalence` with a column of machine labels and a recorded sample."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from benchmarks.corpus import measure_coverage, run_page
from stancelab import InputError, merge_labels, prevalence, sample_posts
from tests.corpus import annotate, create_corpus, fill_sheet
from tests.llm.tiny_nli import save_nli_model


@pytest.fixture
def corpus():
    return create_corpus()


def assert_covers(result, corpus, max_width=0.2):
    for share in result.shares:
        truth = corpus.loc[corpus[list(share.group)].eq(pd.Series(share.group)).all(axis=1), "truth"]
        assert share.rows == len(truth)
        assert share.low - 0.01 <= (truth == share.label).mean() <= share.high + 0.01 < share.low + max_width


def test_the_manual_page_goes_from_raw_files_to_a_plot(tmp_path, capsys):
    posts = create_corpus(160).iloc[:, :6].rename(columns={"truth": "label"})
    save_nli_model(model := tmp_path / "model")
    assert run_page(posts, {"zeroshot": ["--llm", f"nli:{model}"], "sample": ["--sample-size", "120"]}) <= 6
    coverage, paragraph = measure_coverage(posts), capsys.readouterr().out.splitlines()[-1]
    assert coverage["intervals"] == 12 and coverage["covered"] >= 10 and coverage["width"] < 0.3
    for phrase in ("nli:", "The author of this text opposes", "120 posts (random, seed 0)", "alpha = 1.00", "powered"):
        assert phrase in paragraph
    assert Image.open("shares.png").width > 1000 and len(pd.read_csv("shares.differences.csv")) >= 3


@pytest.mark.parametrize("options", [{"stratify_by": "truth"}, {"method": "uncertainty"}])
def test_inclusion_probabilities_undo_unequal_sampling_after_a_round_trip_through_pandas(corpus, options):
    table = annotate(corpus, 400, **options)
    result = prevalence(table, prediction="prediction")
    assert_covers(result, corpus, max_width=0.11)
    assert not result.shares[-1].low < result.shares[-1].naive < result.shares[-1].high
    table.sample(frac=1, random_state=0).to_csv("moved.csv", sep=";", decimal=",")
    pd.testing.assert_frame_equal(prevalence("moved.csv").table, result.table)
    with pytest.raises(InputError, match="Unknown column 'inclusion_probability_1'"):
        prevalence(table.drop(columns="inclusion_probability_1"))


def test_two_rounds_with_a_half_filled_sheet_weigh_as_one_random_sample(corpus):
    first = annotate(corpus, 200, lambda table: table[:100])
    pilot = prevalence(first, interval_width=0.08)
    assert "100 posts in the sample were missing" in pilot.methods
    second = annotate(first, pilot.additional_sample_size)
    result, unrecorded = prevalence(second), prevalence(corpus.assign(label=second["label"]))
    pd.testing.assert_frame_equal(result.table, unrecorded.table)
    assert (result.table["high"] - result.table["low"]).max() == pytest.approx(0.08, rel=0.2)


def test_a_sheet_that_was_sorted_and_left_unfinished_gives_wide_intervals(corpus, caplog):
    table = annotate(corpus, 300, lambda table: table.sort_values("text")[:150])
    result = prevalence(table)
    assert_covers(result, corpus, max_width=0.7)
    assert "differ from the others in their text" in caplog.text and result.additional_sample_size is None


def test_earlier_labels_are_counted_and_later_rows_need_a_sample(corpus, caplog):
    corpus["label"] = corpus["truth"].where((corpus["truth"] == "neutral") & (corpus.index < 1200))
    with pytest.raises(InputError, match="not a random sample"):
        prevalence(corpus)
    table = annotate(corpus, 200)
    assert_covers(result := prevalence(table), corpus, max_width=0.12)
    assert result.shares[0].gold_rows == 200

    new_rows = create_corpus(1500, seed=1).query("truth == 'against'")
    table = pd.concat([table, new_rows], ignore_index=True)
    assert_covers(prevalence(table), table, max_width=0.4)
    assert f"No labelled sample represents {len(new_rows)} row(s)" in caplog.text
    assert_covers(prevalence(annotate(table, 200)), table, max_width=0.12)


def test_tied_votes_are_divided_and_not_dropped(corpus):
    sheet = sample_posts(corpus, 400, "sheet.csv").out
    ben = fill_sheet(sheet, corpus, Path("ben.csv"), lambda table: table.replace("against", "neutral"))
    result = prevalence(merge_labels(corpus, [fill_sheet(sheet, corpus, Path("ann.csv")), ben]).table)
    assert result.shares[0].share == pytest.approx((corpus["truth"] == "against").mean() / 2, abs=0.03)
    assert "tied votes were divided" in result.methods


def test_the_methods_paragraph_has_the_ratings_per_post_and_the_labels_decided_by_hand(corpus):
    sheet = sample_posts(corpus, 60, "sheet.csv").out
    ben = fill_sheet(sheet, corpus, Path("ben.csv"), lambda table: table[:30].replace("against", "neutral"))
    table = merge_labels(corpus, [fill_sheet(sheet, corpus, Path("ann.csv")), ben]).table
    methods = prevalence(table).methods
    assert "2 raters (1 to 2 for each post)" in methods and "without ties," in methods
    assert "by hand" not in methods and "each of its targets" not in methods
    table.loc[table.index[table["label"].isna() & table["label_by_ben"].notna()][0], "label"] = "against"
    assert "For 1 post, the gold label was instead decided by hand" in prevalence(table).methods
    table = pd.concat([table, corpus[:50].assign(target="cars")], ignore_index=True)
    assert "A post counts once for each of its targets" in prevalence(table).methods


def test_the_suggested_sample_can_be_drawn(corpus):
    corpus.loc[:1, "platform"] = "rare"
    table = annotate(corpus, 100)
    size = prevalence(table, group_by="platform").additional_sample_size
    assert len(sample_posts(table, size, "second.csv").table) == 1400


def test_verdicts_without_probabilities_abstentions_and_a_users_own_probabilities(corpus):
    replies = ("It is what it is. Stance: " + corpus["prediction"]).mask(corpus.index % 5 == 0, "")
    probabilities = np.where(corpus["truth"] == "neutral", 0.6, 0.15)
    is_drawn = np.random.default_rng(7).random(len(corpus)) < probabilities
    table = corpus.assign(reply=replies, label=corpus["truth"].where(is_drawn))
    result = prevalence(
        table.assign(inclusion_probability=np.where(is_drawn, probabilities, np.nan)), prediction="reply"
    )
    assert_covers(result, corpus)
    assert result.table["naive"].sum() == pytest.approx(0.8)
    assert "300 posts on which the machine abstained" in result.methods and "without abstentions" in result.methods


def test_groups_are_compared_and_small_ones_are_flagged(corpus, run_command):
    corpus.loc[:14, "platform"] = "=rare"
    annotate(corpus, 500).to_csv("posts.csv", index=False)
    result = prevalence("posts.csv", group_by="platform")
    assert_covers(result, corpus, max_width=0.9)
    assert [share.too_few_gold_rows for share in result.shares[::3]] == [True, False, False]
    difference, true_shares = result.differences[0], (corpus["truth"] == "against").groupby(corpus["platform"]).mean()
    assert (len(result.differences), difference.first, difference.second) == (3, "forum", "blog")
    assert (
        0 < difference.simultaneous_low < difference.low < true_shares["forum"] - true_shares["blog"] < difference.high
    )

    options = "--group-by", "platform,date:month", "--out", "shares.csv", "--plot", "shares.svg"
    status, output, _ = run_command("prevalence", "posts.csv", *options)
    assert status == 0 and "(too few)" in output and "2024-04 minus 2024-03" in output
    assert "2024-04 minus 2024-02" not in output
    assert pd.read_csv("shares.csv").loc[0, ["target", "platform", "label"]].tolist() == ["trams", "'=rare", "against"]
    assert run_command("prevalence", "posts.csv", "--out", "shares.csv")[0] == 0
    assert not Path("shares.differences.csv").exists()


def test_each_target_has_its_own_shares_and_can_be_compared(corpus):
    corpus["target"] = corpus["platform"]
    result = prevalence(annotate(corpus, 400, stratify_by="target"), group_by="target")
    true_shares = pd.crosstab(corpus["target"], corpus["truth"], normalize="index")
    assert result.table["share"].tolist() == pytest.approx(true_shares.to_numpy().ravel(), abs=0.07)
    assert {(item.target, item.column) for item in result.differences} == {(None, "target")}


def test_bad_input_is_refused(corpus):
    annotate(corpus, 100).to_csv("posts.csv", index=False)
    table = pd.read_csv("posts.csv")
    for message, (data, options) in {
        "no labelled row": (corpus, {}),
        "no column 'verdict'": (table, {"prediction": "verdict"}),
        "holds people's labels": (table, {"prediction": "label_by_ann"}),
        "have no prediction": (table.assign(prediction=table["prediction"].where(table["label"].notna())), {}),
        "p_favor must be a number from 0 to 1": (table.assign(p_favor=7), {}),
        "limit is 1,000": (table, {"group_by": "id"}),
        "between 0 and 1": (table, {"interval_width": 10}),
        "not a table of shares": ("posts.csv", {"out": "posts.csv"}),
        "one of the suffixes": (table, {"plot": "shares.doc"}),
        "only to a RUN": (table, {"llm": "vllm:m"}),
    }.items():
        with pytest.raises(InputError, match=message):
            prevalence(data, **options)
