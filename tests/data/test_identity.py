import html
import unicodedata

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stancelab import check, load
from stancelab.data.identity import compute_post_digests, get_group_ids, normalize_target, normalize_text
from stancelab.data.tables import write_table
from tests.data.helpers import DECORATIONS, create_identified_rows, create_unsplit_table

LONG_TEXT = "The council has finally voted to extend the tram line to the airport & the harbour, and I am delighted"
WORDS = ["trams", "Café", "Straße", "&", "<3", "@bob", "#tram", "it's", "+ve", "rt", "电车", "❤️", "...", "5/7"]


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.sampled_from(WORDS), max_size=8), st.lists(st.sampled_from(DECORATIONS), max_size=4))
def test_identity_ignores_decoration(words, decorations):
    text = decorated_text = " ".join(["see", *words])
    for decorate in decorations:
        decorated_text = decorate(decorated_text)
    assert normalize_text(decorated_text) == normalize_text(text)


@pytest.mark.parametrize(
    ("copy", "text"),
    [
        ("rt @a: RT @b_2 : '@bob no", "@bob no"),
        ("RT @bob good idea", "good idea"),
        ("RT @小明：支持电车https://t.co/x不要汽车", "支持电车 不要汽车"),  # noqa: RUF001
        ("good www.example.org/a idea pic.twitter.com/Ab1", "good idea"),
        ("It\u2019s\xa0\u201c\uff47ood\u201d\u200b\u2026", 'it\'s "good"...'),
        (html.escape(html.escape("a < b & 'c'")), "a < b & 'c'"),
        (unicodedata.normalize("NFD", "café"), "CAFÉ"),
    ],
)
def test_copies_have_the_same_normalized_text(copy, text):
    assert normalize_text(copy) == normalize_text(text)


@pytest.mark.parametrize(
    "texts",
    [
        ("@ann yes", "@bob yes"),
        ("Wrong! RT @bob: trams are good", "trams are good"),
        ("trams 👍", "trams 👎"),
        ("trams are good?", "trams are good"),
        ("awww.nice", "awww.awful"),
        ("https://example.org/a", "https://example.org/b"),
        ("I think…", "I think so"),
        (LONG_TEXT[:60], LONG_TEXT),
    ],
)
def test_different_posts_are_not_grouped(texts):
    rows = create_identified_rows(text=texts)
    assert get_group_ids(rows).nunique() == len(set(compute_post_digests(rows))) == 2


@pytest.mark.parametrize("has_original", [True, False])
def test_truncated_retweets_are_grouped(has_original):
    texts = [
        f"RT @a: {LONG_TEXT[:70]}…",
        f"RT @a_longer_name: {LONG_TEXT[:50]}...",
        f"RT @b: {html.escape(LONG_TEXT)[:72]}…",
        f"RT @c: {LONG_TEXT} htt…",
        f"RT @d: {LONG_TEXT} https://t.c…",
        f"{LONG_TEXT[:80]}… https://t.co/abc",
        *[LONG_TEXT] * has_original,
    ]
    group_ids = get_group_ids(create_identified_rows(text=[*texts, f"{LONG_TEXT[:45]}, and I am not"]))
    assert group_ids.value_counts().tolist() == [len(texts), 1]


def test_images_and_texts_connect_posts_unless_they_are_stock():
    rows = create_identified_rows(
        text=[f"post {index}" for index in range(65)] + ["look"] * 20 + ["", "https://t.co/a", "", "post 0"],
        image_digest=["meme"] * 5 + ["logo"] * 40 + ["unreadable"] * 5 + [""] * 15 + [*map(str, range(20)), *"aabc"],
    )
    assert get_group_ids(rows).value_counts().tolist() == [6, 2] + [1] * 81


def test_a_copy_or_an_image_connects_two_groups():
    rows = create_identified_rows(
        text=["one", "two", "RT @u: two", "three", "four", "five"],
        image_digest=["", "", "", "a", "a", ""],
        group=["x", "x", "y", "y", "z", "other"],
    )
    assert get_group_ids(rows).value_counts().tolist() == [5, 1]


def test_a_text_or_an_image_of_many_posts_in_many_groups_is_stock():
    rows = create_identified_rows(
        text=["[Music]"] * 12 + [f"sentence {index}" for index in range(388)],
        image_digest=[*map(str, range(388)), *["black"] * 12],
        group=[f"video {index % 20}" for index in range(400)],
    )
    assert get_group_ids(rows).nunique() == 20


def test_target_spellings_are_merged_and_texts_stay_as_written():
    targets = ["Gun control", "gun_control", "GUN-CONTROL", "GunControl", "Gun control", "C++", "C#", "1-1", "11", "-1"]
    rows = load(pd.DataFrame({"text": "RT @u:  Yes &amp; https://t.co/a", "target": targets})).rows
    assert rows["target"].tolist() == ["Gun control"] * 5 + targets[5:]
    assert set(rows["text"]) == {"RT @u:  Yes &amp; https://t.co/a"}
    assert normalize_target("U.S. army") == normalize_target("us_army")


def test_a_table_that_pandas_read_has_the_same_posts(tmp_path):
    table = create_unsplit_table(8).assign(text=[f"@bob {index}" for index in range(8)], label=["+ve", "-ve"] * 4)
    write_table(table, path := tmp_path / "out.csv")
    assert pd.read_csv(path)["text"][0] == "'@bob 0"
    columns = ["text", "label", "key", "split"]
    pd.testing.assert_frame_equal(load(pd.read_csv(path)).rows[columns], load(path).rows[columns])


def test_check_reports_leaks_only_within_a_target():
    table = pd.DataFrame(
        [
            ("Trams are good", "trams", "a", "train"),
            ("Trams are bad", "trams", "b", "dev"),
            ("RT @u: trams are good https://t.co/x", "Trams", "", "test"),
            ("Something else", "trams", "b", "test"),
            ("Trams are good", "cars", "a", "test"),
        ],
        columns=["text", "target", "group", "split"],
    ).assign(label="favor")
    assert load(table).rows["is_leaked"].tolist() == [False, False, True, True, False]
    assert check(table).warnings == [
        "1 test row(s) repeat a train or dev post and its target: row 2",
        "1 test row(s) are in 1 group(s) that are also in train or dev: b",
    ]
