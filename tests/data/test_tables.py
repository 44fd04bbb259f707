import codecs
import csv
import json
import tracemalloc
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook, load_workbook

from stancelab import InputError, load
from stancelab.data.tables import read_table, write_table

SPECIAL_CELLS = [
    "NA",
    "None",
    "007",
    '"Quoted" he said',
    "two\nlines",
    "{text} %s",
    "=1+1",
    "@user hi",
    "'=x",
    "café; ñ",
    "-5",
]
LONG_ID = "1069670746555932673"


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx"])
def test_special_cells_round_trip(suffix):
    write_table(pd.DataFrame({"id": LONG_ID, "text": SPECIAL_CELLS}), path := Path(f"t{suffix}"))
    assert read_table(path).to_dict("list") == {"id": [LONG_ID] * len(SPECIAL_CELLS), "text": SPECIAL_CELLS}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text("ab=@'\"\t\r\n,; é\x07_x0", max_size=8), min_size=1, max_size=4),
    st.sampled_from([".csv", ".tsv", ".jsonl", ".xlsx"]),
)
def test_arbitrary_text_round_trips(cells, suffix):
    write_table(pd.DataFrame({"id": "1", "text": cells, "label": "x"}), path := Path(f"t{suffix}"))
    assert [cell or "" for cell in read_table(path)["text"]] == cells


def test_written_cells_are_not_evaluated_as_formulas():
    table = pd.DataFrame({"text": ["=cmd()", "+1+1", "@SUM(A1)", "-2+3"]})
    write_table(table, Path("t.csv"))
    write_table(table, Path("t.xlsx"))
    assert [row[0][0] for row in csv.reader(Path("t.csv").read_text().splitlines()[1:])] == ["'"] * 4
    assert {row[0].data_type for row in load_workbook("t.xlsx").active} == {"s"}


@pytest.mark.parametrize(
    "content",
    [
        "\ufefftext,label\r\n“café”,favor\r\nb,against\r\n".encode(),
        "text;label\n“café”;favor\nb;against\n".encode("cp1252"),
        "text\tlabel\r\n“café”\tfavor\r\nb\tagainst\r\n".encode("utf-16"),
        "text,label\r“café”,favor\rb,against".encode(),
        "Survey, wave 2\n\n Text , LABEL ,\n“café”, favor ,\n,,\nb,against,\n\n".encode(),
    ],
)
def test_encoding_delimiter_and_header_row_are_detected(content):
    Path("t.csv").write_bytes(content)
    assert load("t.csv").rows[["text", "label"]].to_numpy().tolist() == [["“café”", "favor"], ["b", "against"]]


def test_a_quote_in_a_plain_tsv_does_not_merge_rows():
    Path("t.tsv").write_text('text\tlabel\n"opens\ta\nplain\tb\ncloses"\ta\n"whole"\tb\n')
    assert read_table(Path("t.tsv"))["text"].tolist() == ['"opens', "plain", 'closes"', '"whole"']


def test_long_json_ids_are_exact_beside_a_null():
    Path("t.jsonl").write_text(f'\ufeff{{"id": {LONG_ID}, "text": "a"}}\n{{"id": null, "text": "b"}}\n')
    assert load("t.jsonl").rows["id"].tolist() == [LONG_ID, ""]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "text,label\na,b\nc,d,e\n", "row 3 has more cells"),
        ("t.csv", 'text,label\n"a,b\nc,d\n', "row 2 has a quote"),
        ("t.csv", "id,text,label\n1,a,b\nSource: a survey\n", "row 3 has one cell"),
        ("t.csv", "text,text\na,b\n", "more than once"),
        ("t.csv", "", "no rows"),
        ("t.csv", "txet,label\na,b\n", "Did you mean 'txet'"),
        ("t.csv", "id,text\n1.26E+18,a\n", "row 2 was rounded by a spreadsheet"),
        ("t.csv", "text,split\na,tran\n", "Row 2: Unknown split 'tran'. Did you mean 'train'"),
        ("t.csv", "text\n" + "a" * 1_000_001, "over the limit"),
        ("t.csv", "text,label\n" + "".join(f"a,{index}\n" for index in range(101)), "101 different values"),
        ("t.jsonl", '{"text": "a"}\n{"text": \n', "line 2"),
        ("t.parquet", "text", "Cannot read"),
        ("t.xlsx", "text", "Cannot read"),
        ("t.doc", "text", "not a table"),
    ],
    ids=lambda value: value[:20],
)
def test_an_invalid_file_raises_a_specific_error(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        load(name)


def test_a_long_numeric_id_in_a_workbook_is_rejected():
    workbook = Workbook()
    workbook.active.append(["id", "text"])
    workbook.active.append([int(LONG_ID), "a"])
    workbook.save("t.xlsx")
    with pytest.raises(InputError, match="rounded"):
        load("t.xlsx")


def test_a_failed_write_preserves_the_existing_file():
    Path("t.xlsx").write_text("old")
    with pytest.raises(InputError, match="32,767"):
        write_table(pd.DataFrame({"text": ["a" * 40_000]}), Path("t.xlsx"))
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("t.xlsx", "old")]


@pytest.mark.parametrize("layout", ["dict", "list"])
def test_a_json_object_of_columns_is_read(layout):
    table = pd.DataFrame({"id": [1261234567890123457, 2], "text": ["007", "NA"]})
    Path("t.json").write_text(json.dumps(table.to_dict(layout), indent=1))
    assert read_table(Path("t.json")).to_numpy().tolist() == [[1261234567890123457, "007"], [2, "NA"]]


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("t.json", lambda table, path: table.to_json(path, orient="index"), "one object with the keys 0, 1"),
        ("t.xlsx", lambda table, path: table.to_excel(path, index=False), "cell A3 is a formula with no value"),
        ("t.csv", lambda table, path: table.to_csv(path, encoding="utf-16-le"), "--encoding utf-16-le"),
    ],
)
def test_a_file_that_would_be_misread_is_rejected(name, write, message):
    write(pd.DataFrame({"text": ["fine", "=) yes"], "label": ["a", None]}), name)
    with pytest.raises(InputError, match=message):
        read_table(Path(name))


@pytest.mark.parametrize("word", ["café", "“quoted”", "电车", "😀", "привет", "Łódź", "aşk", "był"])
@pytest.mark.parametrize("prefix", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_stray_byte_in_utf8_is_reported_with_its_line(word, prefix, encoding):
    Path("t.csv").write_bytes(prefix + f"text\r\n{word}\r\n".encode() + b"it\x92s\r\n")
    with pytest.raises(InputError, match="line 3 has the byte 0x92"):
        load("t.csv", encoding=encoding)


@pytest.mark.parametrize(
    "text", ["„Spaß“ ist groß", "“NESTLÉ® café…” está aquí: olé señor", "« déjà » l\u2019été", "5 € à São Paulo"]
)
def test_windows_1252_is_not_mistaken_for_damaged_utf8(text):
    Path("t.csv").write_text(f"text\n{text}\n", encoding="cp1252")
    assert load("t.csv").rows["text"].tolist() == [text]


@pytest.mark.parametrize(
    ("written", "declared", "text", "expected"),
    [
        ("cp1251", "cp1251", "трамвай", "трамвай"),
        ("utf-8-sig", "utf8", "é", "é"),
        ("utf-16", "utf-16", "é", "é"),
        ("utf-8", "cp1252", "é", "Ã©"),
    ],
)
def test_a_declared_encoding_is_obeyed(written, declared, text, expected):
    Path("t.csv").write_text(f"text\n{text}\n", encoding=written)
    assert load("t.csv", encoding=declared).rows["text"].tolist() == [expected]


def test_composed_and_decomposed_accents_spell_one_label():
    Path("t.csv").write_text("text,label\na,oppos\xe9\nb,oppos\xe9\nc,oppose\u0301\n", encoding="utf-8")
    assert load("t.csv").codebook.names == ["opposé"]


def test_an_unknown_encoding_is_rejected():
    Path("t.csv").write_text("text\na\n")
    with pytest.raises(InputError, match="unknown encoding: utf-9"):
        load("t.csv", encoding="utf-9")


def test_the_dimensions_that_a_workbook_declares_are_ignored():
    pd.DataFrame({"text": list(map(str, range(100))), "label": "x"}).to_excel("whole.xlsx", index=False)
    with ZipFile("whole.xlsx") as source, ZipFile("t.xlsx", "w") as destination:
        for name in source.namelist():
            destination.writestr(name, source.read(name).replace(b'ref="A1:B101"', b'ref="A1:A11"'))
    assert read_table(Path("t.xlsx")).shape == (100, 2)


def test_a_distant_styled_cell_takes_no_memory():
    workbook = Workbook()
    for row in (["text", "label"], ["a", None], [], ["b", "x"]):
        workbook.active.append(row)
    workbook.active["XFD20000"].number_format = "0.00"
    workbook.save("t.xlsx")
    tracemalloc.start()
    try:
        table = read_table(Path("t.xlsx"))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert table["text"].to_dict() == {2: "a", 4: "b"}
    assert peak_bytes < 20_000_000


def test_a_sheet_over_the_cell_limit_is_rejected(monkeypatch):
    monkeypatch.setattr("stancelab.data.tables.xlsx.MAX_CELL_COUNT", 99)
    workbook = Workbook()
    for number in range(1, 11):
        workbook.active.cell(number, number, 1)
    workbook.save("t.xlsx")
    with pytest.raises(InputError, match="10 rows and 10 columns, and the limit is 99 cells"):
        load("t.xlsx")


def test_an_unread_sheet_of_posts_is_reported(caplog):
    with pd.ExcelWriter("t.xlsx") as writer:
        for title in ("train", "test"):
            pd.DataFrame({"text": [title]}).to_excel(writer, sheet_name=title, index=False)
    assert load("t.xlsx").rows["text"].tolist() == ["train"]
    assert "only the sheet 'train' of t.xlsx, and not 'test'" in caplog.text


@pytest.mark.parametrize("depth", [200, 5_000, 500_000])
@pytest.mark.parametrize("template", ['[{"text": "a", "x": %s}]', '{"text": "a"}\n{"text": "b", "x": %s}'])
def test_deeply_nested_json_is_rejected(template, depth):
    Path("t.json").write_text(template % ("[" * depth + "]" * depth))
    with pytest.raises(InputError, match="nested more than 100 levels"):
        load("t.json")


def test_a_table_is_the_same_after_pandas_read_it():
    table = pd.DataFrame({"text": ["@bob hi", "'tis", "'=x"], "label": ["+ve", "-ve", None], "@note": ["=1", "", "b"]})
    write_table(table, Path("t.csv"))
    posts = load(pd.read_csv("t.csv"))
    assert posts.rows[["text", "label"]].equals(load("t.csv").rows[["text", "label"]])
    assert posts.get_column("@note").tolist() == ["=1", "", "b"]
    assert load(posts.export()).rows["text"].tolist() == table["text"].tolist()


def test_a_header_without_standard_columns_may_start_with_a_blank_index_header(tmp_path):
    (path := tmp_path / "ratings.csv").write_text("Ratings,,\n,rater_a,rater_b\n0,favor,against\n")
    assert list(read_table(path)) == ["Unnamed: 0", "rater_a", "rater_b"]
