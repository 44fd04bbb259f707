import pandas as pd
import pytest

from stancelab import InputError, load
from stancelab.data import columns
from stancelab.data.columns import CAPTION_COLUMN, ColumnSpec, get_column_spec, register_column_spec, sort_columns


@pytest.fixture(autouse=True)
def isolate_column_specs(monkeypatch):
    monkeypatch.setattr(columns, "_column_specs", dict(columns.BUILTIN_COLUMN_SPECS))


@pytest.fixture
def posts():
    table = pd.DataFrame({"text": ["a", "", ""], "image": ["", "a.png", "b.png"], "context": ["", "", "c"]})
    return load(table)


def test_the_summary_is_first_and_rationales_are_last():
    expected = ["summary", "caption", "context", "verdict", "zip", "rationale", "rationale_masked"]
    assert sort_columns(reversed(expected)) == expected


def test_only_descriptive_columns_keep_their_start():
    names = ["caption", "summary", "context", "verdict", "rationale", "unknown"]
    assert [name for name in names if not get_column_spec(name).keeps_end] == ["caption", "summary", "context"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [("caption", [False, True, True]), ("summary", [True, False, True]), ("rationale", [True, True, True])],
)
def test_a_cell_is_required_where_its_inputs_exist(posts, column, expected):
    assert posts.get_required_mask(column).tolist() == expected


def test_a_registered_spec_is_used(posts):
    register_column_spec(ColumnSpec("tone", required_inputs=("text",), position=-2))
    assert posts.get_required_mask("tone").tolist() == [True, False, False]
    assert sort_columns(["summary", "tone"]) == ["tone", "summary"]
    assert load(pd.DataFrame({"text": ["a"], "mood": ["calm"]}), columns={"tone": "mood"}).headers["tone"] == "mood"


def test_an_invalid_spec_is_rejected():
    register_column_spec(CAPTION_COLUMN)
    with pytest.raises(InputError, match="built-in column"):
        register_column_spec(ColumnSpec("caption"))
    with pytest.raises(InputError, match="required_inputs"):
        register_column_spec(ColumnSpec("tone", required_inputs=("label",)))
