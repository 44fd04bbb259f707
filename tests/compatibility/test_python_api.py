"""Programs that follow the released manual find the same functions, parameters and result attributes."""

import inspect
from operator import attrgetter
from pathlib import Path

import pandas as pd
import pytest

import stancelab
from tests.compatibility.snapshots import RUNS, load_snapshot

SNAPSHOT = load_snapshot("python_api")


def test_released_names_are_exported():
    assert [name for name in SNAPSHOT["exports"] if not hasattr(stancelab, name)] == []


@pytest.mark.parametrize("name", SNAPSHOT["parameters"])
def test_function_accepts_the_released_parameters(name):
    parameters = inspect.signature(attrgetter(name)(stancelab)).parameters
    assert [parameter for parameter in SNAPSHOT["parameters"][name] if parameter not in parameters] == []


@pytest.mark.parametrize("name", SNAPSHOT["results"])
def test_result_has_the_released_attributes(name, workspace, rejecting_server):
    snapshot = SNAPSHOT["results"][name]
    kwargs = {key: rejecting_server.url if value == "{url}" else value for key, value in snapshot["kwargs"].items()}
    result = attrgetter(name)(stancelab)(*snapshot["args"], **kwargs)
    missing = [attribute for attribute in snapshot.get("attributes", []) if not hasattr(result, attribute)]
    missing += [key for key in snapshot.get("keys", []) if key not in result]
    missing += [column for column in snapshot.get("table_columns", []) if column not in result.table.columns]
    assert missing == []


def test_dataframes_and_runs_pass_between_functions(workspace, rejecting_server):
    """This is the README's example, with the arguments of a stored run."""
    llm = {"llm": "vllm:m", "base_url": rejecting_server.url}
    posts = stancelab.generate(pd.read_csv("posts.csv"), tasks="rationale", **llm).table
    settings = {"epochs": 6, "lr_text": 3e-3, "lr_head": 5e-3, "mixed_precision": False, "hidden": 16}
    run = stancelab.train(posts, "tmpt", use="rationale", seeds=[1], settings=settings)
    assert Path(run) == Path(RUNS["tmpt_rationale"]["directory"])
    predictions = stancelab.predict(run, pd.read_csv("unlabelled.csv"), **llm).table["prediction"]
    assert predictions.tolist() == pd.read_parquet("expected/predict_tmpt_rationale.parquet")["prediction"].tolist()
