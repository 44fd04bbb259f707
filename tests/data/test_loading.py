import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import ANY

import pandas as pd
import pytest

from stancelab import InputError, load
from stancelab.data.provenance import ColumnProvenance
from stancelab.data.tables import read_table, write_table
from tests.data.helpers import create_unsplit_table


def test_a_codebook_merges_spellings_and_rejects_unknown_labels():
    Path("c.toml").write_text('[labels.favor]\nspellings = [1, "pro"]\n[labels.against]\n')
    posts = load(pd.DataFrame({"text": "x", "label": [1.0, " PRO", "Against", None]}), codebook="c.toml")
    assert posts.rows["label"].tolist() == ["favor", "favor", "against", ""]
    with pytest.raises(InputError, match=r"Row 1: Unknown label 'favr'\. Did you mean 'favor'"):
        load(pd.DataFrame({"text": "x", "label": ["pro", "favr"]}), codebook="c.toml")
    Path("c.toml").write_text('[labels.a]\nspellings = ["b"]\n[labels.b]\n')
    with pytest.raises(InputError, match="is a spelling of both"):
        load(create_unsplit_table(), codebook="c.toml")


def test_an_export_keeps_columns_and_rebases_image_paths(posts_file):
    table = read_table(posts_file).rename(columns={"text": "tweet"}).assign(zip="007")
    write_table(table.assign(image=table["image"].str.replace("/", "\\")), posts_file)
    posts = load(posts_file, columns={"text": "tweet"})
    exported = posts.export(output_path := Path("nested/directory/out.csv"))
    expected = table.iloc[0].to_dict() | {"image": "../../images/0.png"}
    assert read_table(output_path, {"id"}).iloc[0].to_dict() == expected
    assert exported["image"].iloc[0] == str(Path("images/0.png").resolve())
    assert load(output_path).compute_fingerprint() == posts.compute_fingerprint()


def test_provenance_round_trips_through_the_sidecar_and_attrs():
    provenance = ColumnProvenance(
        llm_settings={"name": "vllm:m"},
        prompt_name="p.txt",
        prompt_text="{text}",
        prompt_tokens=8,
        completion_tokens=4,
        tokens_per_post=3.0,
    )
    posts = replace(load(create_unsplit_table(4).assign(summary="s")), provenance={"summary": provenance})
    exported = posts.export(Path("out.csv"))
    assert load("out.csv").provenance == load(exported).provenance == {"summary": provenance}
    assert json.loads(Path("out.csv.stancelab.json").read_text()) == {
        "format": 2,
        "sources": {},
        "samples": ANY,
        "file": {"digest": ANY, "in_place": False},
        "codebook": {"domain": ""},
        "columns": {},
        "origins": {
            "summary": {
                "llm": {"name": "vllm:m"},
                "prompt": {"name": "p.txt", "text": "{text}"},
                "tokens": {"prompt": 8, "reply": 4},
                "tokens_per_post": 3.0,
            }
        },
    }


def test_invalid_provenance_names_the_sidecar(posts_file):
    Path("posts.csv.stancelab.json").write_text('{"format": 1, "origins": {"summary": {}}}')
    with pytest.raises(InputError, match=r"`origins` of posts\.csv\.stancelab\.json"):
        load(posts_file)


def test_targets_and_ids_are_normalized():
    table = pd.DataFrame(
        {"id": ["1.0", "2", "1.10"], "text": "a", "target": ["Wind farms", "wind  farms", "Wind farms"]}
    )
    rows = load(table).rows
    assert (rows["id"].tolist(), set(rows["target"])) == (["1", "2", "1.10"], {"Wind farms"})


@pytest.mark.parametrize("index", [pd.Index([7, 3, 3, 9]), pd.Index(list("dcba"), name="id")])
def test_a_dataframe_keeps_its_index(index):
    table = create_unsplit_table(4).set_axis(index)
    exported = load(table).export()
    pd.testing.assert_frame_equal(exported.drop(columns="split"), table, check_dtype=False)
    assert load(exported).rows["key"].tolist() == load(table).rows["key"].tolist()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (create_unsplit_table()["text"], {}, "data must be .* not a Series"),
        (create_unsplit_table(), {"columns": ["text"]}, "columns must be a dict"),
        (create_unsplit_table(), {"columns": {"captoin": "text"}}, "Unknown column role 'captoin'.*'caption'"),
        (create_unsplit_table(), {"epochs": 1}, r"Unknown option 'epochs'.*settings="),
        (create_unsplit_table(), {"codebook": {"a": "yes"}}, "Unknown setting 'a'"),
    ],
)
def test_an_invalid_argument_is_named(data, options, message):
    with pytest.raises(InputError, match=message):
        load(data, **options)


def test_ids_that_lost_their_last_digits_are_rejected():
    with pytest.raises(InputError, match="rounded by a spreadsheet"):
        load(create_unsplit_table(4).assign(id=[f"12612345678901{digit}0000" for digit in range(4)]))


@pytest.mark.parametrize("dtype", ["str", "string[pyarrow]", "large_string[pyarrow]"])
def test_arrow_text_loads_like_python_text(dtype):
    cells = {"text": [" a ", None, "a\0b", "a\0c", " a ", "é"], "context": [None] * 6}
    assert load(pd.DataFrame(cells, dtype=dtype)).rows.equals(load(pd.DataFrame(cells, dtype=object)).rows)
