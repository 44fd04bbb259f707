import json
from pathlib import Path

import pytest

import stancelab


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "csv", "jsonl"])
def test_any_json_cell_can_be_written_in_any_format(suffix):
    cells = {"text": "cut \ud83d", "target": "t\ud83d", "user": {"name": "\ud83d"}, "empty": {}, "big": 10**30}
    Path("posts.jsonl").write_text("\n".join(json.dumps(cells | {"tags": tags}) for tags in ([1], ["a"], None)))
    stancelab.load("posts.jsonl").export(Path(f"out.{suffix}"))
    posts = stancelab.load(f"out.{suffix}")
    assert [posts.get_column(name)[0] for name in cells] == ["cut ?", "t?", '{"name": "?"}', "{}", str(10**30)]
    assert posts.get_column("tags").tolist() == ["[1]", '["a"]', ""]


@pytest.mark.parametrize("options", [[], ["--target=a", "--target=b"], ["--column=text=missing"]])
def test_control_characters_do_not_reach_the_terminal(run_command, options):
    Path("posts.csv").write_text("text,target,label,\x1b[2J\x9b\npost,\x1b[2J\x9b,\x1b[2J\x9b,\n")
    _, output, messages = run_command("check", "posts.csv", *options)
    assert "?[2J?" in (output + messages).upper()
    assert not {"\x1b", "\x9b"} & set(output + messages)
