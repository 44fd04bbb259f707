import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stancelab import check, load
from stancelab.data.splits import assign_splits
from tests.data.helpers import DECORATIONS, create_identified_rows, create_unsplit_table


def create_random_rows(row_count, seed, label_shares=(0.5, 0.3, 0.2), **columns):
    labels = np.random.default_rng(seed).choice(len(label_shares), row_count, p=label_shares).astype(str)
    texts = [f"post {seed} {index}" for index in range(row_count)]
    return create_identified_rows(**{"text": texts, "label": labels} | columns)


def compute_moved_fraction(rows, changed_rows):
    """Return the fraction of the test rows of `rows` that are no longer test rows in `changed_rows`."""
    test_index = assign_splits(rows, 0).query("split == 'test'").index
    return (assign_splits(changed_rows, 0).loc[test_index, "split"] != "test").mean()


def test_the_seed_changes_the_splits_and_unlabelled_rows_do_not():
    table = create_unsplit_table()
    splits = load(table).rows["split"]
    assert not load(table, split_seed=1).rows["split"].equals(splits)
    corpus = pd.concat([table, create_unsplit_table(400).assign(label=None)], ignore_index=True)
    assert load(corpus).rows["split"].tolist() == splits.tolist() + [""] * 400


def test_splits_are_the_same_in_every_release():
    rows = load(create_unsplit_table(40)).rows
    assert rows.query("split == 'test'").index.tolist() == [3, 7, 11, 12, 27, 29, 32, 35, 36, 37]
    assert rows.query("split == 'dev'").index.tolist() == [18, 31, 34]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("structure", ["posts", "groups", "images", "retweets", "targets"])
def test_a_tenth_more_labels_moves_few_test_rows(structure, seed):
    codes = np.random.default_rng(seed + 100).integers(0, 10**6, 550)
    columns = {
        "groups": {"group": [f"{seed} {code % 100}" for code in codes]},
        "images": {"image_digest": [f"{seed} {code % 100}" for code in codes]},
        "retweets": {"text": [f"RT @u{code}: post {seed} {code % 300}" for code in codes]},
        "targets": {"target": (codes % 20).astype(str)},
    }
    rows = create_random_rows(550, seed, (0.6, 0.38, 0.02), **columns.get(structure, {}))
    assert compute_moved_fraction(rows.head(500), rows) < 0.05


def test_an_edited_label_moves_no_test_row():
    rows = create_random_rows(3000, 0)
    for index in range(3):
        assert compute_moved_fraction(rows, rows.assign(label=rows["label"].mask(rows.index == index, "2"))) == 0


@pytest.mark.parametrize("row_count", [30, 60, 200])
@pytest.mark.parametrize("seed", range(5))
def test_small_tables_keep_their_proportions_and_small_classes_reach_every_split(row_count, seed):
    rows = create_random_rows(row_count, seed, (0.7, 0.3))
    rows.loc[:2, "label"] = "rare"
    rows = assign_splits(rows, 0)
    assert pd.crosstab(rows["label"], rows["split"]).min(axis=None) >= 1
    fractions = rows["split"].value_counts(normalize=True)
    assert (fractions["test"], fractions["dev"]) == pytest.approx((0.2, 0.1), rel=0.351)


def test_each_target_of_ten_posts_reaches_every_split():
    rows = assign_splits(create_random_rows(200, 0, target=[f"t{index % 20}" for index in range(200)]), 0)
    assert pd.crosstab(rows["target"], rows["split"]).min(axis=None) >= 1


@pytest.mark.parametrize("seed", range(5))
def test_a_post_with_many_copies_goes_to_train_and_is_reported(seed):
    table = create_unsplit_table(400)
    table.loc[100:, "text"] = "viral"
    rows = load(table, split_seed=seed).rows
    assert set(rows["split"][100:]) == {"train"} and 13 <= (rows["split"] == "test").sum() <= 27
    assert "because 300 rows that are connected" in check(table, split_seed=seed).warnings[0]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 40),
            st.sampled_from(DECORATIONS),
            st.sampled_from([""] * 12 + list("uvwxyz")),
            st.sampled_from([""] * 12 + list("ghij")),
            st.sampled_from("abc"),
        ),
        min_size=1,
        max_size=30,
    ),
    st.randoms(),
)
def test_no_identity_lies_in_two_splits_in_any_row_order(cells, rng):
    posts, decorations, images, groups, labels = zip(*cells, strict=True)
    texts = [decorate(f"post {post}") for post, decorate in zip(posts, decorations, strict=True)]
    rows = assign_splits(create_identified_rows(text=texts, image_digest=images, group=groups, label=labels), 0)
    for values in (np.array(posts).astype(str), rows["image_id"], rows["group"]):
        assert (rows["split"].groupby(values).nunique().drop("", errors="ignore") == 1).all()
    shuffled_rows = rows.assign(split="").iloc[rng.sample(range(len(rows)), len(rows))]
    assert assign_splits(shuffled_rows, 0)["split"].to_dict() == rows["split"].to_dict()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["a", "b", ""])), min_size=1, max_size=40),
    st.sampled_from(["group", "text"]),
)
def test_groups_and_duplicates_share_a_split_and_unlabelled_rows_get_none(cells, column):
    table = pd.DataFrame({"text": [f"t{index}" for index in range(len(cells))], "label": [label for _, label in cells]})
    rows = load(table.assign(**{column: [f"u{group}" for group, _ in cells]})).rows
    labelled_rows = rows[rows["label"] != ""]
    assert set(rows.loc[rows["label"] == "", "split"]) <= {""}
    assert (labelled_rows.groupby(column)["split"].nunique() == 1).all()
    assert labelled_rows["split"].nunique() == min(3, labelled_rows[column].nunique())
    assert rows["key"].is_unique


def test_missing_dev_rows_are_taken_from_train_and_exported():
    posts = load(create_unsplit_table().assign(split=["Train"] * 160 + ["test"] * 40))
    dev_count = (posts.rows["split"] == "dev").sum()
    assert dev_count == pytest.approx(20, rel=0.35)
    assert posts.export()["split"].value_counts().to_dict() == {"Train": 160 - dev_count, "test": 40, "dev": dev_count}


def test_a_row_without_a_split_joins_its_copy():
    table = pd.DataFrame({"text": ["a", "b", "c", "RT @u: c", "d"], "split": ["train", "dev", "test", "", ""]})
    assert load(table.assign(label="x")).rows["split"].tolist() == ["train", "dev", "test", "test", "train"]


def test_limit_samples_every_split_after_splits_are_assigned():
    all_rows, small_sample, large_sample = (load(create_unsplit_table(), limit=limit).rows for limit in (None, 10, 50))
    assert small_sample["split"].value_counts().to_dict() == pytest.approx({"train": 7, "test": 2, "dev": 1}, abs=1)
    assert set(small_sample["key"]) < set(large_sample["key"])
    assert large_sample["split"].equals(all_rows.loc[large_sample.index, "split"])
    assert load(create_unsplit_table(), limit=1).codebook.names == ["a", "b"]


@pytest.mark.parametrize("splits", [("train", "dev", "test"), ("train", "test"), ("train", "dev", None), (None,)])
def test_find_leaks_has_no_effect_on_the_splits(splits):
    table = create_unsplit_table()
    table["split"] = [splits[index % len(splits)] for index in range(len(table))]
    assert load(table, find_leaks=False).rows["split"].equals(load(table).rows["split"])
