import pytest

from stancelab import compare
from stancelab.reporting.findings import describe_leaderboard
from stancelab.reporting.paper_table import build_paper_tables
from tests import tiny
from tests.reporting.saved_runs import save_trained_run


@pytest.mark.parametrize(
    ("options", "marked_name", "outcome"),
    [
        ({}, "weak", "lower than strong"),
        ({"contrasts": [("weak", "strong")]}, "weak", "lower than strong"),
        ({"baseline": "weak"}, "strong", "higher than weak"),
    ],
)
def test_significance_marks_and_finding_state_the_direction(options, marked_name, outcome):
    table = tiny.create_table(targets=["trams", "cars"])
    save_trained_run(table, "strong", 1)
    save_trained_run(table, "weak", 0.2)
    result = compare(**options)
    [paper_table] = build_paper_tables(result.boards[0])
    assert [row[0] for row in paper_table.rows if "†" in "".join(row)] == [marked_name]
    assert f"† {outcome}" in paper_table.note
    assert set(result.table["p_reference"]) == {options.get("baseline", "strong")}
    if options:
        assert f"(1 of 1): {marked_name} scores {outcome}." in describe_leaderboard(result.boards[0])


def test_notes_name_a_target_without_rows_of_a_label():
    table = tiny.create_table(targets=["trams", "cars"])
    save_trained_run(table, "complete", 1, runs="complete")
    assert "has no test row" not in compare("complete", metric="f_avg").format_document("markdown")

    save_trained_run(table[(table["target"] != "cars") | (table["label"] != "against")], "perfect", 1)
    result, sentence = compare(metric="f_avg"), "cars has no test row labelled against"
    assert result.systems[0].per_target["cars"]["f_avg"] == 0.5
    assert result.format_document("latex").count(sentence) == 2  # The paper's table and the leaderboard.
    assert sentence in compare(metric="macro_f1").format_document("markdown")
    assert sentence not in compare(metric="accuracy").format_document("markdown")
