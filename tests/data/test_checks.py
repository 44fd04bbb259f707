import logging
from pathlib import Path

import pytest

from stancelab import check, load
from stancelab.data.tables import read_table, write_table
from tests.data.helpers import create_unsplit_table


def test_check_lists_problems_and_warnings(posts_file):
    table = read_table(posts_file).reset_index(drop=True)
    table.loc[11, ["text", "image"]] = table.loc[0, ["text", "image"]]
    table.loc[1, "image"] = "missing.png"
    table.loc[2, ["text", "image"]] = ""
    table.loc[3, "text"] = "long " * 400
    table.loc[6, "label"] = ""
    write_table(table, posts_file)
    result = check(posts_file)
    assert (result.posts, result.unlabelled, result.splits) == (12, 1, {"train": 6, "dev": 2, "test": 3})
    assert [problem.split(":")[0] for problem in result.problems] == ["row 3 (id p1)", "row 4 (id p2)"]
    expected_phrases = [
        "repeat a train or dev post",
        "conflicting",
        "dev has no row labelled favor",
        "would truncate about 1 post",
    ]
    for warning, phrase in zip(result.warnings, expected_phrases, strict=True):
        assert phrase in warning


def test_a_misspelled_label_and_an_unused_image_column_are_reported(caplog):
    table = create_unsplit_table(40).assign(label=["favor", "against"] * 19 + ["favor", "agianst"], photo="a.JPG")
    image_warning, label_warning = check(table).warnings[:2]
    assert "--column image=photo" in image_warning
    assert "'agianst' (row 39)" in label_warning and "means 'against'" in label_warning
    load(table)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert not check(create_unsplit_table(40).assign(label=["relevant", "irrelevant"] * 20)).warnings


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        (
            '"bad,train,favor\nfine,train,against\nhe is 5",train,against\nok,train,favor',
            "row 2 seems to contain other",
        ),
        ("one,train,favor\ntwo,train,NA", "'NA' is a separate class"),
        ("Trams are great,dev,favor\ntrams are  great,test,favor", "repeat a train or dev post"),
    ],
)
def test_check_warns_about_a_table_that_loads_with_a_mistake(rows, warning):
    Path("t.csv").write_text(f"text,split,label\n{rows}")
    assert warning in " ".join(check("t.csv", target="t").warnings)
