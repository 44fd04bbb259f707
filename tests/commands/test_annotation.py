import shutil
import subprocess
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from openpyxl import load_workbook

from stancelab import InputError, compute_agreement, merge_labels, sample_posts
from stancelab.data.tables import read_table, write_table
from tests.corpus import annotate, create_corpus, fill_sheet

SHEET = Path("sheet.csv")


@pytest.fixture
def corpus():
    return create_corpus(200)


@pytest.fixture
def fill(corpus):
    """Draw 12 posts, and return a function that writes a filled copy of their sheet."""
    sample_posts(corpus, 12, SHEET)
    return lambda name, *edit: fill_sheet(SHEET, corpus, Path(name), *edit)


def set_labels(*labels):
    return lambda table: table.assign(label=[*labels, *[None] * (len(table) - len(labels))])


def get_sheet_labels(table):
    return table.set_index("id").loc[read_table(SHEET)["id"], "label"].fillna("").tolist()


def test_the_workbook_has_images_a_dropdown_and_text_cells(posts_file, run_command):
    posts = pd.read_csv(posts_file).drop(columns=["label", "split"])
    posts.loc[:2, "text"] = ['=HYPERLINK("x")', "a\x0bb _x0041_", "long " * 10_000]
    write_table(posts.assign(id=10**18 + 1 + posts.index), posts_file)
    Path("images/5.png").write_bytes(b"broken")
    status, _, messages = run_command("sample", posts_file, "--sample-size", 12, "--out", "sheet.xlsx")
    assert status == 0 and "lacks 1 image(s)" in messages
    workbook = load_workbook("sheet.xlsx")
    sheet, (validation,) = workbook["posts"], workbook["posts"].data_validations.dataValidation
    assert [cell.value for cell in sheet[1]] == ["item", "id", "target", "text", "image", "label", "note"]
    assert (str(validation.sqref), validation.formula1) == ("F2:F13", "codebook!$A$2:$A$4")
    assert [cell.value for cell in workbook["codebook"]["A"][1:4]] == ["favor", "against", "neutral"]
    assert {cell.data_type for row in sheet.rows for cell in row if cell.value} == {"s"}
    assert set(posts["text"][:2]) < set(read_table(Path("sheet.xlsx"), {"item"})["text"])
    assert len({image.anchor._from.row for image in sheet._images}) == 11

    for cell in sheet["F"][1:]:
        cell.value = " Favor"
    workbook.save("ann.xlsx")
    status, output, _ = run_command("merge-labels", posts_file, "ann.xlsx", "--out", posts_file, "--json")
    assert (status, output["labelled"], output["rater_columns"]) == (0, 12, {"label_by_ann": 12})
    assert read_table(posts_file)["label"].tolist() == ["favor"] * 12


@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
def test_a_sheet_that_libreoffice_saved_is_imported(corpus, suffix, tmp_path):
    corpus["text"] = "=1+1 é " + corpus["text"]
    workbook = load_workbook(sample_posts(corpus, 5, "ann.xlsx").out)
    workbook.active["E3"] = "against"
    workbook.save("ann.xlsx")
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    subprocess.run(["soffice", profile, "--convert-to", suffix, "--outdir", "saved", "ann.xlsx"], check=True)
    assert merge_labels(corpus, f"saved/ann.{suffix}").table.dropna(subset="label")["id"].tolist() == [
        workbook.active["B3"].value
    ]
    assert read_table(Path(f"saved/ann.{suffix}"), {"item"})["text"].str.startswith("=1+1 ").all()


@pytest.mark.parametrize("method", ["stratified", "uncertainty"])
def test_nothing_in_the_sheet_reveals_a_machine_label(corpus, method):
    result = sample_posts(corpus, 90, "sheet.xlsx", method=method)
    assert result.table["inclusion_probability"].nunique() >= 3
    assert list(read_table(result.out, {"item"})) == ["item", "id", "target", "text", "label", "note"]
    assert result.table["item"].str[:9].nunique() == 1 and result.table["item"].is_monotonic_increasing
    predictions = result.table["id"].map(corpus.set_index("id")["prediction"])
    assert (predictions != predictions.shift()).sum() > 40
    with zipfile.ZipFile(result.out) as archive:
        content = b"".join(archive.read(name) for name in archive.namelist() if "theme" not in name)
    assert not any(word in content for word in (b"prediction", b'hidden="1"', b'"hidden"', method.encode()))


def test_the_sample_depends_on_the_seed_and_not_on_the_order_of_rows(corpus):
    tables = [
        sample_posts(table, 30, SHEET, seed=seed, stratify_by="platform").table
        for table, seed in ((corpus, 0), (corpus.sample(frac=1, random_state=0), 0), (corpus, 1))
    ]
    pd.testing.assert_frame_equal(tables[0], tables[1])
    assert len(set(tables[0]["id"]) & set(tables[2]["id"])) < 15


def test_copies_are_rated_once_and_a_second_round_draws_other_posts(corpus):
    copies = corpus.iloc[[0] * 100].assign(text=[f"RT @u{index}: {corpus['text'][0]}" for index in range(100)])
    corpus = pd.concat([corpus, copies], ignore_index=True)
    first = annotate(corpus, 20)
    assert first["label"].count() == 120 and (first["inclusion_probability_1"] == 1).sum() == 101
    assert compute_agreement(first, "ann,prediction").krippendorff_alpha.rows == 20
    second = annotate(first, 30)
    assert second["label"].count() == 150 and not (second["sample_1"].notna() & second["sample_2"].notna()).any()
    assert "split" not in second and (second["label"].dropna() == second["truth"][second["label"].notna()]).all()


def test_sorted_and_half_filled_sheets_give_majorities_and_ties(corpus, fill, run_command):
    write_table(corpus.sample(frac=1, random_state=0), Path("posts.csv"))
    sheets = [
        fill("ann.csv", set_labels("favor", "favor", "favor", "neutral")),
        fill("Ben K.xlsx", lambda table: set_labels("FAVOR", "against", "against")(table).sort_values("text")),
        fill("cy.tsv", lambda table: set_labels(None, None, "against")(table)[2::-1].assign(note="unclear")),
    ]
    result = merge_labels("posts.csv", [*sheets, SHEET])
    assert get_sheet_labels(result.table)[:5] == ["favor", "", "against", "neutral", ""]
    assert (result.labelled, result.ties, result.unrated, result.table["note_by_cy"].count()) == (3, 1, 8, 3)
    assert {item.label: item.ratings for item in result.disagreements} == {
        None: {"ann": "favor", "ben_k": "against"},
        "against": {"ann": "favor", "ben_k": "against", "cy": "against"},
    }
    for sheet in sheets:
        output = run_command("merge-labels", "posts.csv", sheet, "--out", "posts.csv")[1]
    assert "(tie)" in output and get_sheet_labels(pd.read_csv("posts.csv")) == get_sheet_labels(result.table)


def test_a_persons_label_is_kept_and_a_revised_rating_is_reported(corpus, fill, caplog):
    table = merge_labels(corpus, fill("ann.csv", set_labels("favor", "favor"))).table
    table.loc[table["id"] == read_table(SHEET)["id"].iloc[0], "label"] = "neutral"
    result = merge_labels(table, fill("ann.csv", set_labels("against", "against")))
    assert get_sheet_labels(result.table)[:2] == ["neutral", "against"]
    assert [item.label for item in result.disagreements] == ["neutral"]
    assert "changes 2 cell(s) of label_by_ann" in caplog.text


def test_raters_are_named_after_directories_or_explicitly(corpus, fill):
    sheets = [fill("ann/sheet.csv"), fill("ben/sheet.csv")]
    assert list(merge_labels(corpus, sheets).rater_columns) == ["label_by_ann", "label_by_ben"]
    assert list(merge_labels(corpus, sheets, raters="x,y").rater_columns) == ["label_by_x", "label_by_y"]


def test_bad_input_is_refused_and_nothing_is_written(corpus, fill):
    sheet = fill("ann.csv")
    filtered = corpus[corpus["id"] != read_table(SHEET)["id"].iloc[1]]

    def merge(edit):
        return lambda: merge_labels(corpus, fill("bad.csv", edit), "out.csv")

    for message, call in {
        "Row 3 of bad.csv: Unknown label 'agianst'. Did you mean 'against'": merge(set_labels("favor", "agianst")),
        "text belongs to another item": merge(lambda table: table.assign(item=table["item"][::-1].tolist())),
        "is not a code from `sample`": merge(lambda table: table.assign(item=1)),
        "needs one column named 'item'": merge(lambda table: table.drop(columns="item")),
        "Row 2, 3 of bad.csv give": merge(lambda table: table.iloc[[0, 0]].assign(label=["favor", "against"])),
        "No sheet has a label": merge(set_labels()),
        "drawn from another table": lambda: merge_labels(corpus.assign(text="Not " + corpus["text"]), sheet, "out.csv"),
        "row 3 of the sheet": lambda: merge_labels(filtered, sheet, "out.csv"),
        "set --runs": lambda: merge_labels(corpus, sheet, "out.csv", runs="elsewhere"),
        "different raters' names": lambda: merge_labels(corpus, [sheet, sheet], "out.csv"),
        "is one of the sheets": lambda: merge_labels(corpus, sheet, sheet),
        "is not a blank sheet": lambda: sample_posts(corpus, 5, sheet),
        "from 1 to 200": lambda: sample_posts(corpus, 201, "out.csv"),
        "needs the probabilities": lambda: sample_posts(corpus.iloc[:, :7], 5, "out.csv", method="uncertainty"),
        "Unknown column 'site'": lambda: sample_posts(corpus, 5, "out.csv", stratify_by="site"),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    assert not Path("out.csv").exists() and read_table(sheet)["label"].all()
    assert merge_labels(filtered, sheet, skip_bad=True).labelled == 11


def test_agreement_reads_ratings_without_posts(run_command):
    """These are Krippendorff's (2011) twelve units, whose nominal alpha is 0.743."""
    columns = {"A": "123321412   ", "B": "1233224125 3", "C": " 3332342251 ", "D": "12332441251 "}
    pd.DataFrame({name: list(cells) for name, cells in columns.items()}).to_csv("ratings.csv", index=False)
    status, output, _ = run_command("agreement", "ratings.csv", "--rater-columns", "A,B,C,D", "--json")
    assert (status, output["rows"], output["krippendorff_alpha"]) == (0, 11, pytest.approx(0.743, abs=5e-4))
    assert [(pair["first"], pair["second"], pair["rows"]) for pair in output["pairwise_kappa"]][:2] == [
        ("A", "B", 9),
        ("A", "C", 8),
    ]
    assert "two or more different columns" in run_command("agreement", "ratings.csv", "--rater-columns", "A,a")[2]


def test_agreement_on_gwsd_matches_the_krippendorff_package(get_benchmark_directory):
    """The expected value is from krippendorff 0.9.0."""
    result = compute_agreement(get_benchmark_directory("gwsd") / "GWSD.tsv", [f"worker_{index}" for index in range(8)])
    assert (result.krippendorff_alpha.value, len(result.pairwise_kappa)) == (pytest.approx(0.3680197), 28)


def test_agreement_takes_raters_as_their_sheets_were_named_and_omits_disjoint_pairs(run_command):
    columns = {"label_by_ann_lee": ["a", "b", "a", "b"], "label_by_ben": ["a", "b", "", ""], "cy": ["", "", "a", "b"]}
    pd.DataFrame(columns).to_csv("ratings.csv", index=False)
    status, output, _ = run_command("agreement", "ratings.csv", "--rater-columns", "Ann Lee,ben,cy")
    assert status == 0 and "label_by_ann_lee and cy" in output and "label_by_ben and cy" not in output


def test_an_unlabelled_table_is_stratified_by_the_verdicts_in_replies(corpus):
    table = corpus[["id", "text", "target"]].assign(reply="It is what it is. Stance: " + corpus["prediction"])
    result = sample_posts(table, 30, SHEET, method="stratified", prediction="reply")
    assert result.table["inclusion_probability"].nunique() == 3


def test_agreement_matches_spellings_and_replies():
    table = pd.DataFrame(
        {
            "label": ["favor", "against", "favor", "against"],
            "llm": ["It is keen on them. Stance: favor", "Stance: AGAINST", "I do not know what this is.", "favor"],
        }
    )
    assert compute_agreement(table, "label,llm").pairwise_kappa["label", "llm"][:2] == (3, pytest.approx(0.4))
