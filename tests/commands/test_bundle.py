"""A bundle has nothing private, and reruns elsewhere with no LLM."""

import gzip
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import stancelab
from stancelab import InputError
from tests.scripted import get_prompt


@pytest.fixture
def study(posts_file, tiny_settings, server, monkeypatch):
    """A study with absolute paths and a server's address, whose LLM is a local directory of that server."""
    monkeypatch.setenv("VLLM_API_KEY", "secret-key")
    server.models = {"/private/models/m": "/private/weights/m"}
    server.script = lambda body: "Stance: " + ("favor" if "number 9" in get_prompt(body) else "against")
    Path("brief.txt").write_text("Briefly, the stance of {text} on {target}?")
    llm = f'llm = "vllm:/private/models/m@{server.url}"'
    Path("study.toml").write_text(
        f"""data.path = "{posts_file.resolve()}"
        set = {{ text_encoder = "{tiny_settings["text_encoder"]}", epochs = 1 }}
        generate = [{{ {llm}, prompts.rationale = "{Path("brief.txt").resolve()}" }}]
        system = [{{ {llm} }}, {{ model = "text", use = ["rationale"], combine = {{ {llm}, rule = "llm" }} }}]"""
    )
    return Path("study.toml")


@pytest.fixture
def move_elsewhere(server, tiny_settings, tmp_path_factory, monkeypatch):
    """Return a function that stops the server, and continues in a new directory with the bundle and its encoder."""

    def move_bundle():
        server.__exit__()
        directory = tmp_path_factory.mktemp("elsewhere")
        shutil.move("bundle", directory / "received")
        shutil.copytree(tiny_settings["text_encoder"], directory / "received/encoders/bert")
        monkeypatch.delenv("VLLM_API_KEY")
        monkeypatch.chdir(directory)

    return move_bundle


def read_bundle_files():
    files = {path.relative_to("bundle").as_posix(): path.read_bytes() for path in Path("bundle").rglob("*.*")}
    return files | {"replies.jsonl.gz": gzip.decompress(files["replies.jsonl.gz"])}


def test_bundle_has_nothing_private_and_reruns_on_a_copy_of_the_table(
    study, server, move_elsewhere, tmp_path, skip_study_report
):
    server.script, study_script = lambda body: "A reply of another study.", server.script
    stancelab.generate("posts.csv", f"vllm:/private/models/m@{server.url}", tasks="caption")
    server.script = study_script
    expected = stancelab.run(study, bundle="bundle")
    files = read_bundle_files()
    assert b" --data " in files["study.toml"]
    assert files.keys() == {"study.toml", "bundle.json", "replies.jsonl.gz", "prompts/brief.txt"}
    for text in "secret-key", "private", "127.0.0.1", str(tmp_path.parent), "post number", "another study":
        assert not any(text.encode() in content for content in files.values()), text

    move_elsewhere()
    with pytest.raises(InputError) as error:
        stancelab.run("received")
    assert "--data" in error.value.__notes__[0]
    table = pd.read_csv(tmp_path / "posts.csv")
    table.assign(label=table["label"][::-1].tolist()).to_csv(tmp_path / "edited.csv", index=False)
    with pytest.raises(InputError, match="differ"):
        stancelab.run("received", data=tmp_path / "edited.csv")
    actual = stancelab.run("received", data=tmp_path / "posts.csv")
    assert actual.scores_match and len(actual.replication) == 3
    assert actual.table["macro_f1"].tolist() == expected.table["macro_f1"].tolist()

    Path("received/prompts/brief.txt").write_text("An edited prompt: {text}")
    with pytest.raises(InputError, match="cache"):
        stancelab.run("received", data=tmp_path / "posts.csv")


def test_bundle_with_posts_reruns_alone_and_reports_a_different_score(
    study, move_elsewhere, run_command, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("stancelab.commands.run.write_results", lambda *args, **kwargs: [])
        stancelab.run(study, bundle="bundle", bundle_posts=True)
    assert not any(str(tmp_path.parent).encode() in content for content in read_bundle_files().values())
    shutil.rmtree("images")
    move_elsewhere()
    manifest = json.loads(Path("received/bundle.json").read_text())
    manifest["systems"][0]["metrics"]["macro_f1"] += 0.01
    manifest["systems"][0]["environment"]["torch"] = "0.1"
    Path("received/bundle.json").write_text(json.dumps(manifest))

    status, output, messages = run_command("run", "received", "--no-save-weights")
    assert status == 1, messages
    assert "2 of 3 systems match the bundle's scores, pooled" in output and "and was 0.1" in output
    assert {"report.html", "tables.tex"} <= {path.name for path in Path("runs/results/received").iterdir()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bundle": "images"}, "not empty"),
        ({"bundle_posts": True}, "needs --bundle"),
        ({"bundle": "bundle", "out": "bundle/results"}, "outside the bundle"),
    ],
)
def test_invalid_output_raises_before_any_work(study, server, options, message):
    with pytest.raises(InputError, match=message):
        stancelab.run(study, **options)
    assert not server.bodies
