"""Several files, joined text, image patterns and several targets."""

import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import stancelab
from stancelab.commands.study.experiment_file import Experiment
from stancelab.utils.errors import InputError

OPTIONS = {"text_columns": "title,body", "image_pattern": "img/{id}.*", "target": ["trams", "cars, vans"]}


def write_file(path, content=""):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


def write_image(path):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGB", (2, 2), random.Random(str(path)).randbytes(12)).save(path, "PNG")


def list_image_paths(posts):
    return [path and Path(path).resolve().relative_to(Path.cwd()).as_posix() for path in posts.rows["image"]]


@pytest.fixture
def corpus():
    write_file("raw/may/posts.csv", "id,title,body,Published Date\n1,Trams,Good,May\n2,Cars,,May\n")
    write_file("raw/june/posts.jsonl", '{"ID": 1, "Body": "Bad", "published_date": "June", "votes": 12345678901234567}')
    for path in ("may/img/1.jpg", "may/img/20.png", "june/img/1.png"):
        write_image(f"raw/{path}")
    write_file("raw/may/img/1.json")
    return ["raw/may/posts.csv", "raw/june/posts.jsonl"]


def test_files_are_concatenated_with_their_sources_and_their_own_images(corpus, caplog):
    write_file("raw/july.csv")
    posts = stancelab.load([*corpus, "raw/july.csv"], **OPTIONS | {"target": "trams"})
    assert "The text lacks the column 'title' in june/posts.jsonl" in caplog.text
    assert posts.rows["text"].tolist() == ["Trams\nGood", "Cars", "Bad"]
    assert list_image_paths(posts) == ["raw/may/img/1.jpg", "", "raw/june/img/1.png"]
    assert posts.get_column("source_file").tolist() == ["may/posts.csv", "may/posts.csv", "june/posts.jsonl"]
    assert posts.get_column("published date").tolist() == ["May", "May", "June"]
    assert posts.get_column("votes").tolist() == ["", "", "12345678901234567"]
    assert "1 row(s) have no file that matches --image-pattern, and so no image: row 3 of may/posts.csv" in caplog.text


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "jsonl"])
def test_output_loads_without_options_after_its_directory_moves(corpus, suffix):
    posts = stancelab.load("raw/**/posts.*", **OPTIONS)
    assert posts.rows["target"].tolist() == ["trams", "cars, vans"] * 3
    posts.export(Path(f"results/out.{suffix}"))
    Path("moved").mkdir()
    for directory in ("raw", "results"):
        shutil.move(directory, "moved")
    for options in ({}, {"target": OPTIONS["target"], "text_columns": OPTIONS["text_columns"]}):
        reloaded = stancelab.load(f"moved/results/out.{suffix}", **options)
        for name in ("key", "text", "target", "image_digest"):
            assert reloaded.rows[name].tolist() == posts.rows[name].tolist()
        assert list(reloaded.table) == list(posts.table)


def test_rerun_with_a_wildcard_that_matches_its_own_output_is_fully_cached(server_options, run_command):
    write_file("a.csv", "title,text\nTrams,Good\n")
    write_file("b.csv", "title,text\nCars,Bad\n")
    options = ["--text-columns=title,text", "--target=trams", "--target=cars", "--llm=vllm:m", "--tasks=summary"]
    options += [f"--base-url={server_options['base_url']}", "--out=out.csv"]
    run_command("generate", "*.csv", *options)
    output = Path("out.csv").read_text()
    status, result, _ = run_command("generate", *sorted(Path().glob("*.csv*")), *options, "--json")
    assert (status, result["generated"], Path("out.csv").read_text()) == (0, 0, output)
    assert stancelab.load("out.csv").rows["text"].tolist() == ["Trams\nGood"] * 2 + ["Cars\nBad"] * 2
    assert pd.read_csv("out.csv")["text"].tolist() == ["Good", "Good", "Bad", "Bad"]
    with pytest.raises(InputError, match=r"out.csv already has the rows of a\.csv"):
        stancelab.load(["out.csv", "a.csv"])


def test_outputs_of_separate_jobs_keep_their_provenance(server_options):
    for name in "ab":
        frame = pd.DataFrame({"tweet": [f"post {name}"], "target": "trams"})
        options = {"tasks": "summary", "columns": {"text": "tweet"}, **server_options}
        stancelab.generate(frame, out=f"{name}.csv", **{"llm": "vllm:m"} | options)
    posts = stancelab.load("?.csv")
    assert posts.rows["text"].tolist() == ["post a", "post b"]
    assert posts.provenance == stancelab.load("a.csv").provenance != {}


@pytest.mark.parametrize(
    ("names", "columns", "expected"),
    [
        (["train_split.csv", "valid/0.csv", "Test2.csv"], {}, ["train", "dev", "test"]),
        (["train.csv", "test.csv"], {"split": None}, ["", ""]),
        (["nuclear_test_ban.csv", "training_vs_test.csv", "protest.csv"], {}, ["", "", ""]),
    ],
)
def test_file_names_give_the_splits(names, columns, expected):
    for name in names:
        write_file(name, f"text\n{name}\n")
    assert stancelab.load(names, columns=columns).rows["split"].tolist() == expected


def test_a_study_file_has_the_same_options(corpus):
    write_file(
        "studies/study.toml",
        """
        system = [{model = "text"}]
        [data]
        path = ["../raw/may/*.csv", "../raw/june/posts.jsonl"]
        target = ["trams", "cars, vans"]
        text_columns = ["title", "body"]
        image_pattern = "img/{id}.*"
        """,
    )
    data = Experiment.read(Path("studies/study.toml")).data
    expected = stancelab.load(corpus, **OPTIONS).rows
    assert stancelab.load(data.path, **data.data_options).rows.equals(expected)


def test_rows_that_overlapping_files_repeat_are_reported(caplog):
    write_file("a.csv", "id,text\n1,Good\n2,Bad\n2,Bad\n")
    write_file("b.jsonl", '{"id": 1, "text": "Other"}\n{"id": 2, "text": "Bad", "likes": 3}')
    assert len(stancelab.load(["a.csv", "b.jsonl", "./a.csv"])) == 5
    assert "1 row(s) repeat a row of an earlier file, and count twice: row 2 of b.jsonl" in caplog.text


def test_a_role_may_have_another_header_in_some_files(caplog):
    write_file("a [1]/a.csv", "text,label\nGood,favor\n")
    write_file("a [1]/b.csv", "text,stance\nBad,against\n")
    stancelab.load("a [1]/*.csv")
    assert "b.csv has no column 'label', unlike other files. If it is among stance" in caplog.text
    assert stancelab.load("a [1]/*.csv", columns={"label": "stance"}).rows["label"].tolist() == ["favor", "against"]


@pytest.mark.parametrize(
    ("pattern", "cell", "expected"),
    [
        ("img/{key}", "https://example.org/a/caf%C3%A9.jpg?size=2", "img/café.jpg"),
        ("img/{KEY}*", 1.0, "img/1_b.png"),
        ("img/*_{key}.png", "b", "img/1_b.png"),
        ("**/{key}.*", "x [2]", "img/deep/x [2].gif"),
        ("img/{key}.*", "deep\\x [2]", "img/deep/x [2].gif"),
    ],
)
def test_image_pattern_treats_cells_as_literal_text(pattern, cell, expected):
    for name in ("café.jpg", "10.png", "1_b.png", "1_c.png", "deep/x [2].gif"):
        write_image(f"img/{name}")
    posts = stancelab.load(pd.DataFrame({"text": "a", "key": [cell, "*", "..", None]}), image_pattern=pattern)
    assert list_image_paths(posts) == [expected, "", "", ""]


def test_several_targets_repeat_only_rows_without_one_and_keep_the_index():
    frame = pd.DataFrame({"text": ["a<br>b", "c"], "Target": [None, "buses"], "label": [None, "favor"]}, ["x", "y"])
    posts = stancelab.load(frame, target=["trams", "Trams", "cars"], line_break="<br>")
    assert posts.rows["text"].tolist() == ["a\nb", "a\nb", "c"]
    assert list(posts.export()["Target"].items()) == [("x", "trams"), ("x", "cars"), ("y", "buses")]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("*.tsv", {}, r"no file that matches \*\.tsv"),
        (["a.csv", "mmsd:."], {}, "must be the only DATA"),
        ([], {}, "names no table file"),
        ("*.csv", {"text_columns": "titel"}, "Did you mean 'title'"),
        ("*.csv", {"text_columns": "title,label"}, "the label column, which no model may read"),
        ("*.csv", {"text_columns": "title", "columns": {"text": "id"}}, "both set the text"),
        ("*.csv", {"image_pattern": "img/*.jpg"}, "no {column} placeholder"),
        ("*.csv", {"image_pattern": "img/{id}.*"}, r"matches no file.*/img/1\.\*"),
        ("*.csv", {"text_columns": "title", "target": ["a", "b"]}, "Row 2 of a.csv has a label but no target"),
    ],
)
def test_invalid_input_is_reported(data, options, message):
    write_file("a.csv", "id,title,label\n1,Trams,favor\n")
    with pytest.raises(InputError, match=message):
        stancelab.load(data, **options)


def test_climatememes_loads_with_options_alone(get_benchmark_directory):
    posts = stancelab.load(
        get_benchmark_directory("climatememes") / "*.csv",
        text_columns=["title", "OCR_corrected"],
        line_break="/n",
        image_pattern="images/{Meme Image URL}",
        columns={"label": "Main Stance", "caption": None},
        target="climate change",
    )
    assert posts.rows["label"].value_counts().to_dict() == {"convinced": 921, "skeptical": 203, "neither": 60}
    assert ((posts.rows["split"] == "test").sum(), (posts.rows["image"] == "").sum()) == (235, 7)
    posts.export(Path("out.csv"))
    reloaded = stancelab.load("out.csv")
    assert (reloaded.compute_fingerprint(), reloaded.has_column("caption")) == (posts.compute_fingerprint(), False)
