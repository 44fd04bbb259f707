import pytest

from stancelab import InputError, generate, load
from stancelab.fusion.spec import ModelSpec
from tests import tiny
from tests.scripted import get_prompt


def get_auto_columns(table, use=None):
    return ModelSpec.create("auto", use).resolve_columns(load(table)).use


def create_table(row_count=120):
    return tiny.create_table(row_count).drop(columns=["rationale", "summary", "caption"])


@pytest.mark.parametrize(
    "copy_labels",
    [
        lambda labels: labels,
        lambda labels: " " + labels.str.upper() + ".",
        lambda labels: labels.factorize()[0] - 1,
        lambda labels: "The post is " + labels,
        lambda labels: labels.where(labels.index % 2 == 0),
    ],
)
@pytest.mark.parametrize(("column", "row_count"), [("verdict", 12), ("caption", 120)])
def test_auto_ignores_a_copy_of_the_label(column, copy_labels, row_count, caplog):
    table = create_table(row_count)
    assert get_auto_columns(table.assign(**{column: copy_labels(table["label"])})) == ()
    assert f"{column!r} is a copy of the gold label" in caplog.text


def test_copy_is_detected_after_a_label_was_corrected_and_refused_by_name():
    table = create_table().assign(annotation=lambda table: table["label"])
    table.loc[0, "label"] = table.loc[1, "label"]
    with pytest.raises(InputError, match="'annotation' is a copy of the gold label"):
        get_auto_columns(table, use="annotation")


def test_informative_columns_are_not_copies():
    table = tiny.create_table(120)
    table = table.assign(verdict=table["label"].where(table.index % 10 > 0, "neutral"), context="One title")
    assert set(get_auto_columns(table)) == {"context", "summary", "caption", "verdict", "rationale"}


def test_generated_verdict_that_is_always_right_is_read_until_it_is_overwritten(server, server_options):
    table = create_table(12)
    labels = dict(zip("Post: " + table["text"], table["label"], strict=True))
    server.script = lambda body: labels[get_prompt(body).split("\n")[0]]
    generated = generate(table, tasks="verdict", **server_options).table
    generated.attrs = {}
    assert (generated["verdict"].tolist(), get_auto_columns(generated)) == (table["label"].tolist(), ("verdict",))

    server.script = lambda body: "favor"
    generated = generate(table, tasks="verdict", cache="other", **server_options).table
    assert get_auto_columns(generated.assign(verdict=table["label"])) == ()
