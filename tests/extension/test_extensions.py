"""The example task and engine, used from a directory outside the package, in other processes."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from stancelab import ColumnSpec, InputError, register_engine, register_task
from tests.extension.example_engine import KeywordEngine
from tests.extension.example_task import EMOTION

EXAMPLES = [Path(__file__).with_name(name) for name in ("example_task.py", "example_engine.py")]
ENTRY_POINTS = """
[stancelab.tasks]
emotion = example_task:EMOTION
[stancelab.engines]
keyword = example_engine:KeywordEngine
"""
REGISTERING_PROGRAM = """
import sys
import stancelab
from example_engine import KeywordEngine
from example_task import EMOTION

stancelab.register_task("emotion", EMOTION)
stancelab.register_engine("keyword", KeywordEngine)

llm = stancelab.LLM(name="keyword:baseline", keyword="number 1")
with stancelab.Annotator(llm, "emotion") as annotator:
    table = annotator.annotate("posts.csv")
table.to_csv("annotated.csv")
run = stancelab.train(table, "text", use="emotion", settings={"text_encoder": sys.argv[1], "epochs": 1})
stancelab.predict(run, "new.csv", out="predicted.csv")
"""


@pytest.fixture
def run_python(tmp_path):
    """Copy the examples to `site-packages`, and return a function that runs Python with that on its path."""
    directory = tmp_path / "site-packages"
    directory.mkdir()
    for example in EXAMPLES:
        shutil.copy(example, directory)
    search_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": search_path}
        process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run


@pytest.fixture
def new_posts_file():
    """Write three posts without an `emotion` column. The last has no text, so it needs no emotion."""
    table = pd.DataFrame({"text": ["number 1 again", "other", ""], "image": ["", "", "images/0.png"]})
    table.to_csv("new.csv", index=False)


def check_generated_columns():
    annotated, predicted = pd.read_csv("annotated.csv"), pd.read_csv("predicted.csv")
    assert annotated.loc[annotated["emotion"] == "Stance: favor", "id"].tolist() == ["p1", "p10", "p11"]
    assert predicted["emotion"].fillna("").tolist() == ["Stance: favor", "Stance: against", ""]
    assert predicted["prediction"].notna().all()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_is_short_and_uses_only_public_names(example):
    source = example.read_text()
    assert len(source.splitlines()) < 30 and "from stancelab." not in source


def test_registered_extensions_work_from_generate_to_predict(posts_file, new_posts_file, encoders, run_python):
    run_python("-c", REGISTERING_PROGRAM, encoders("bert"))
    check_generated_columns()


def test_installed_extensions_work_from_the_command_line(posts_file, new_posts_file, encoders, run_python):
    def run_stancelab(command_line, *arguments):
        return json.loads(run_python("-m", "stancelab", *command_line.split(), *arguments, "--json"))

    metadata_directory = Path("site-packages/stancelab_example-1.0.dist-info")
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: stancelab-example\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)

    generate = "generate posts.csv --tasks emotion --llm keyword:baseline --out annotated.csv"
    assert run_stancelab(generate)["generated"] == 12
    assert run_stancelab(generate, "--llm-set", "keyword=number 1")["generated"] == 12
    assert run_stancelab(generate, "--llm-set", "keyword=number 1", "--concurrency", "2")["cached"] == 12
    train = "train annotated.csv --model text --use emotion --set epochs=1"
    run_directory = run_stancelab(train, "--set", f"text_encoder={encoders('bert')}")["run"]
    assert run_stancelab("predict --out predicted.csv", run_directory, "new.csv")["generated"] == 2
    check_generated_columns()


@pytest.mark.parametrize(
    ("name", "column_name", "expected_message"),
    [
        ("rationale", "rationale", "a built-in task has that name"),
        ("feeling", "emotion", "same name as its column"),
        ("label", "label", "none of id, text"),
        ("Emotion", "Emotion", "lower-case"),
    ],
)
def test_invalid_task_name_is_rejected(name, column_name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        register_task(name, replace(EMOTION, column=ColumnSpec(column_name)))


def test_built_in_engine_cannot_be_replaced():
    with pytest.raises(InputError, match="a built-in engine has that name"):
        register_engine("hf", KeywordEngine)
