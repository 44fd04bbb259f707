"""Files as annotation tools, R, Hugging Face Datasets and scrapers export them."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stancelab import InputError, check, load

FILES = Path(__file__).parent / "files"
FIRST_POST = "The new tram is a joy"


@pytest.fixture(autouse=True)
def isolate_user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


def write_json(content, name="t.json"):
    Path(name).write_text(json.dumps(content))
    return name


def create_task(*annotations):
    return {"id": 1, "data": {"text": "a"}, "annotations": list(annotations)}


def create_annotation(*, choices, **fields):
    results = [{"type": "choices", "from_name": name, "value": {"choices": [value]}} for name, value in choices.items()]
    return {"result": results, **fields}


@pytest.mark.parametrize(
    ("name", "labels", "unlabelled_count", "image_count"),
    [
        ("doccano.jsonl", {"favor": 6, "against": 6}, 6, 0),
        ("labelstudio.json", {"favor": 2, "against": 2, "neutral": 2}, 0, 0),
        ("prodigy.jsonl", {"SUPPORT": 6}, 12, 0),
        ("hf_classlabel.parquet", {"favor": 6, "against": 6, "neutral": 6}, 6, 0),
        ("hf_images.parquet", {"favor": 2, "against": 2, "neutral": 2}, 0, 6),
        ("wrapped.json", {}, 6, 0),
        ("r_write.csv", {"favor": 5, "against": 5, "neutral": 5}, 3, 0),
    ],
)
@pytest.mark.parametrize("suffix", [None, ".csv", ".jsonl", ".parquet", ".xlsx"])
def test_an_export_is_read_and_survives_writing(name, labels, unlabelled_count, image_count, suffix):
    posts = load(FILES / name, target="trams")
    if suffix:
        posts.export(Path(f"out{suffix}"))
        posts = load(f"out{suffix}")
    result = check(posts)
    assert (result.labels, result.unlabelled, result.images) == (labels, unlabelled_count, image_count)
    assert result.problems == []
    assert posts.rows["text"][0].startswith(FIRST_POST)
    assert posts.rows["label"][0] in ("favor", "SUPPORT", "")


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("pages.jsonl", {}, "Flatten the file"),
        ("pages.jsonl", {"text": "data"}, "Flatten the file"),
        ("headerless.tsv", {}, "no header"),
        ("token_lists.csv", {}, "--column text=post$"),
    ],
)
def test_a_misleading_layout_is_rejected_with_its_fix(name, columns, message):
    with pytest.raises(InputError, match=message):
        load(FILES / name, columns=columns)


def test_token_lists_are_read_only_on_request():
    assert load(FILES / "token_lists.csv", columns={"text": "post"}).rows["text"][0] == FIRST_POST
    assert load(FILES / "token_lists.csv", columns={"text": "text"}).rows["text"][0].startswith('[["the"')
    assert len(load(pd.DataFrame({"text": ["[deleted]", "[1]", "{sigh}"]}))) == 3


@pytest.mark.parametrize("option", ["target=none", "target="])
def test_an_unrelated_column_can_be_ignored(run_command, option):
    arguments = ("--column", option, "--column", "label=stance", "--target", "trams", "--json")
    status, result, _ = run_command("check", FILES / "other_target.csv", *arguments)
    assert (status, result["targets"]) == (0, {"trams": 6})


def test_an_ignored_column_is_written_unchanged_and_stays_ignored():
    Path("t.csv").write_text("text,target,label\na,NA,x\nb,2,y\n")
    load("t.csv", target="trams", columns={"target": None, "label": None}).export(Path("out.csv"))
    posts = load("out.csv")
    assert posts.rows[["target", "label"]].to_numpy().tolist() == [["trams", ""]] * 2
    assert posts.table[["target", "label"]].to_numpy().tolist() == [["NA", "x"], ["2", "y"]]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_only_an_unquoted_na_among_quoted_text_is_blank(delimiter):
    content = '"text","context","label"\r\n"NA",NA,NA\r\n"a ""b"",NA,\nNA\nc","NA","x"\r\nNATO,NA,NA'
    Path("t.csv").write_text(content.replace(",", delimiter), newline="")
    assert load("t.csv").rows[["text", "context", "label"]].to_numpy().tolist() == [
        ["NA", "", ""],
        ['a "b",NA,\nNA\nc'.replace(",", delimiter), "NA", "x"],
        ["NATO", "", ""],
    ]


def test_an_image_named_na_is_blank_in_an_unquoted_file():
    Path("t.csv").write_text("text,image\nNA,NA\n")
    assert load("t.csv").rows[["text", "image"]].to_numpy().tolist() == [["NA", ""]]


def test_label_lists_are_unwrapped_after_pandas_wrote_them():
    pd.read_json(FILES / "doccano.jsonl", lines=True).to_csv("t.csv")
    assert load("t.csv").rows["label"][:3].tolist() == ["favor", "against", ""]


def test_a_row_with_two_labels_is_rejected():
    with pytest.raises(InputError, match="Row 2 has more than one label"):
        load(write_json([{"text": "a", "label": ["x"]}, {"text": "b", "label": ["x", "y"]}]))


def test_label_studio_ignores_cancelled_annotations_and_prefers_the_ground_truth():
    favor, against = (create_annotation(choices={"stance": label}) for label in ("favor", "against"))
    tasks = [
        create_task(),
        create_task(favor | {"was_cancelled": True}),
        create_task(favor, favor),
        create_task(favor, against | {"ground_truth": True}),
    ]
    assert load(write_json(tasks)).rows["label"].tolist() == ["", "", "favor", "against"]
    with pytest.raises(InputError, match="Row 5 has more than one label"):
        load(write_json([*tasks, create_task(favor, against)]))


def test_each_label_studio_question_gets_a_column():
    name = write_json([create_task(create_annotation(choices={"stance": "favor", "sarcasm": "no"}))])
    assert load(name, columns={"label": "stance"}).rows["label"].tolist() == ["favor"]


def test_a_prodigy_choice_counts_only_if_accepted():
    examples = [{"text": "a", "accept": ["x"], "answer": answer, "_task_hash": 1} for answer in ("accept", "ignore")]
    assert load(write_json(examples)).rows["label"].tolist() == ["x", ""]


def test_a_label_added_to_a_converted_prodigy_export_is_kept():
    table = load(FILES / "prodigy.jsonl").export()
    table.loc[1, "label"] = "OPPOSE"
    table.to_json("t.jsonl", orient="records", lines=True)
    assert load("t.jsonl").rows["label"][1] == "OPPOSE"


@pytest.mark.parametrize(
    "document",
    [
        {"id": "video", "comments": [{"id": 1, "text": "a"}], "authors": [{"id": 1, "name": "b"}]},
        {"response": {"data": [{"text": "a"}]}},
        {"schema": {"fields": [{"name": "text"}]}, "data": [{"text": "a"}]},
        {"text": "a", "hashtags": [{"text": "b"}]},
    ],
)
def test_the_posts_of_a_json_object_are_found(document):
    assert load(write_json(document)).rows["text"].tolist() == ["a"]


def test_a_json_object_with_several_lists_of_posts_is_rejected():
    with pytest.raises(InputError, match=r"several lists of objects \(train, test\)"):
        load(write_json({"train": [{"text": "a"}], "test": [{"text": "b"}]}))


def test_a_class_index_without_a_name_is_rejected():
    metadata = pq.read_schema(FILES / "hf_classlabel.parquet").metadata
    pq.write_table(pa.table({"text": ["a", "b", "c"], "label": [0, None, 3]}, metadata=metadata), "t.parquet")
    with pytest.raises(InputError, match="label of row 3 is not the index"):
        load("t.parquet")


def test_embedded_images_are_read_from_a_data_frame_and_kept_when_replaced():
    path = Path(shutil.copy(FILES / "hf_images.parquet", "t.parquet"))
    frame = pd.read_parquet(path)
    posts = load(frame.rename(columns={"image": "picture"}), columns={"image": "picture"})
    assert [Path(image).read_bytes() for image in posts.rows["image"]] == [cell["bytes"] for cell in frame["image"]]
    load(path).export(path)
    assert Path("t.backup-1.parquet").read_bytes() == (FILES / "hf_images.parquet").read_bytes()


@pytest.mark.parametrize("header", ["my photo", "it's $HOME (1)"])
def test_a_hint_can_be_pasted_into_a_shell(run_command, posts_file, header):
    pd.read_csv(posts_file).rename(columns={"image": header}).to_csv("t.csv", index=False)
    hint = re.search(r"pass (--column .*) to use them", "\n".join(check("t.csv").warnings))[1]
    assert run_command("check", "t.csv", "--json", *shlex.split(hint))[1]["images"] == 12


def test_a_role_takes_one_column(run_command, capsys):
    with pytest.raises(SystemExit):
        run_command("check", "t.csv", "--column", "text=a", "--column", "Text=b")
    assert "more than once, to 'a' and 'b'" in capsys.readouterr().err
    with pytest.raises(InputError, match="both 'a' and 'b'"):
        load("t.csv", columns={"text": "a", "Text": "b"})


def test_an_overridden_option_is_reported(run_command, posts_file):
    _, result, messages = run_command("check", posts_file, "--limit", 3, "--limit", 5, "--json")
    assert result["posts"] == 5
    assert "--limit is set more than once; 5 overrides 3" in messages
