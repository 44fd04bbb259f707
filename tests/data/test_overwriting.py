"""Writing a file loses nothing that was not read, and gives it the expected mode."""

import os
import stat
from pathlib import Path

import pandas as pd
import pytest
from openpyxl import Workbook

from stancelab import InputError, generate, load
from stancelab.utils.files import write_atomically

CONTENT = "text,target\na,trams\nb,trams\n"


@pytest.fixture
def input_path():
    Path("in.csv").write_text(CONTENT)
    return Path("in.csv")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def read_backups():
    return [path.read_text() for path in sorted(Path().glob("*.backup-?.csv"))]


@pytest.mark.parametrize("data", ["book.xlsx", "in.csv"])
def test_a_workbook_of_several_sheets_is_rejected_before_any_request(data, input_path, server_options):
    workbook = Workbook()
    for row in (["text", "target"], ["a", "trams"]):
        workbook.active.append(row)
    workbook.create_sheet("notes").append(["keep me"])
    workbook.save("book.xlsx")
    content = Path("book.xlsx").read_bytes()
    with pytest.raises(InputError, match="has the sheets Sheet, notes"):
        generate(data, out="book.xlsx", **server_options)
    assert Path("book.xlsx").read_bytes() == content
    assert not Path("cache").exists()


def test_an_unrelated_file_is_kept_as_a_backup(input_path, caplog):
    Path("out.csv").write_text("text,label\nprecious,favor\n")
    load(input_path).export(Path("out.csv"))
    assert read_backups() == ["text,label\nprecious,favor\n"]
    assert "kept as out.backup-1.csv" in caplog.text
    assert load("out.csv").rows["text"].tolist() == ["a", "b"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
def test_reruns_need_no_backup(input_path, suffix):
    out = Path(f"out{suffix}")
    out.touch()
    for source, destination in [(input_path, out), (input_path, out), (out, out), (out, out), (input_path, input_path)]:
        load(source).export(destination)
    assert not list(Path().glob("*backup*"))


@pytest.mark.parametrize("reruns_in_place", [False, True])
def test_a_correction_in_the_output_survives_a_rerun_from_the_input(input_path, reruns_in_place):
    out = Path("out.csv")
    load(input_path).export(out)
    out.write_text(out.read_text().replace("b,", "corrected,"))
    if reruns_in_place:
        load(out).export(out)
    load(input_path).export(out)
    assert ["corrected" in content for content in read_backups()] == [True]
    assert Path("out.backup-1.csv.stancelab.json").exists()


def test_an_edit_made_while_a_command_runs_is_kept(input_path):
    posts = load(input_path)
    input_path.write_text(CONTENT + "c,trams\n")
    posts.export(input_path)
    assert read_backups() == [CONTENT + "c,trams\n"]


def test_omitted_rows_and_titles_are_kept(input_path):
    load(input_path, limit=1).export(input_path)
    input_path.write_text("Survey, wave 2\n" + CONTENT)
    load(input_path).export(input_path)
    assert read_backups() == [CONTENT, "Survey, wave 2\n" + CONTENT]


def test_the_formatting_of_a_workbook_is_kept_as_a_backup():
    pd.DataFrame({"text": ["a"]}).to_excel(path := Path("t.xlsx"), index=False)
    content = path.read_bytes()
    load(path).export(path)
    assert Path("t.backup-1.xlsx").read_bytes() == content


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_its_link(input_path, mode):
    input_path.chmod(mode)
    (link := Path("link.csv")).symlink_to(input_path)
    load(link).with_columns({"note": pd.Series(["x", "y"])}).export(link)
    assert link.is_symlink()
    assert get_mode(input_path) == mode
    assert "note" in input_path.read_text()


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_weights_get_the_mode_of_the_umask(umask):
    import torch

    from stancelab.fusion.weights import save_tensors

    previous_umask = os.umask(umask)
    try:
        save_tensors({"bias": torch.zeros(1)}, path := Path("weights.safetensors"))
    finally:
        os.umask(previous_umask)
    assert get_mode(path) == 0o666 & ~umask


@pytest.mark.parametrize("arguments", [("compare", "--out"), ("cache", "export")])
def test_a_report_or_an_archive_does_not_replace_posts(run_command, input_path, arguments):
    status, _, messages = run_command(*arguments, input_path)
    assert (status, input_path.read_text()) == (2, CONTENT)
    assert "is a table of posts" in messages


def test_a_special_file_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="not a regular file"), write_atomically(Path("pipe")):
        pass
