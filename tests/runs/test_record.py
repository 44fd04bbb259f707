import json
from pathlib import Path

import pandas as pd
import pytest

from stancelab import InputError, Run, score
from stancelab.runs.record import FORMAT, read_run_record, read_unit_result, write_run_record, write_unit_result
from stancelab.runs.systems import CombinedSystem, LLMVoterSpec, TrainedSystem
from tests import tiny
from tests.runs.helpers import create_predictions

PROVENANCE = {
    "llm": {"name": "vllm:m"},
    "prompt": {"name": "p.txt", "text": "{text}"},
    "tokens": {"prompt": 10, "reply": 2},
    "tokens_per_post": 6.0,
}
FORMAT_1_UNIT = {
    "format": 1,
    "target": "",
    "seed": 1,
    "shape": {"labels": tiny.LABELS, "targets": ["trams"], "has_images": False, "columns": ["rationale"]},
    "reads": ["rationale"],
    "epoch": 1,
    "dev_macro_f1": 0.5,
    "history": [{"epoch": 1, "loss": 1.0, "dev_macro_f1": 0.5, "dev_loss": 1.0, "seconds": 0.1}],
    "parameters": 100,
    "seconds_per_post": 0.01,
}
FORMAT_1_TRAINED = {
    "format": 1,
    "kind": "trained",
    "model": "auto",
    "use": ["summary", "rationale"],
    "protocol": "pooled",
    "settings": {"mixed_precision": True},
    "seeds": [1],
    "encoders": {"text_encoder": "a", "image_encoder": "b"},
    "origins": {"rationale": PROVENANCE},
    "training_fingerprint": "c",
    "units": [FORMAT_1_UNIT | {"folder": "seed-1-d"}],
    "parameters": 100,
}


@pytest.fixture
def store_record():
    """Return a function that overwrites keys in the record of a scored run, and returns the run's directory."""
    table = tiny.create_table(24)
    directory = score(table, create_predictions(table), name="x").directory

    def store(overrides):
        path = directory / "run.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
        return directory

    return store


def test_format_1_run_is_upgraded_without_modifying_its_file(store_record):
    directory = store_record(FORMAT_1_TRAINED)
    stored_bytes = (directory / "run.json").read_bytes()
    run = Run.open(directory)
    assert isinstance(run.system, TrainedSystem)
    assert run.system.units[0].dataset_info.max_image_size == 1024
    assert run.system.settings == {"mixed_precision": True}
    assert run.system.provenance["rationale"].prompt_text == "{text}"
    assert (run.generated_inputs, run.system.unused_inputs) == (["rationale"], ["summary", "image"])
    assert (directory / "run.json").read_bytes() == stored_bytes


def test_run_of_version_0_1_gets_the_values_that_it_did_not_store(store_record):
    unit = {key: value for key, value in FORMAT_1_TRAINED["units"][0].items() if key != "reads"}
    run = Run.open(store_record(FORMAT_1_TRAINED | {"settings": {}, "units": [unit]}))
    pd.DataFrame({"key": ["a"], "post": ["b"]}).to_parquet(run.directory / "seen.parquet")
    assert run.system.settings == {"mixed_precision": False}
    assert run.system.required_columns == ["summary", "rationale"]
    assert run.seen_rows["split"].tolist() == ["dev"]


@pytest.mark.parametrize(
    "voter",
    [
        {"llm": {"name": "vllm:m"}, "prompt": PROVENANCE["prompt"], "cot": True, "text_only": False, "samples": 2},
        {"columns": ["rationale"], "origins": {"rationale": PROVENANCE}},
    ],
)
def test_combined_record_is_written_with_the_keys_that_it_was_read_from(store_record, voter):
    rule = {"rule": "weighted", "weights": [1.0, 0.5], "bias": [0.0] * 3, "evidence": [[-1.0] * 3] * 3}
    record = read_run_record(
        store_record(FORMAT_1_TRAINED | {"kind": "combined", "adviser": voter, "partnership": rule})
    )
    assert isinstance(record.system, CombinedSystem)
    assert isinstance(record.system.voter, LLMVoterSpec) == ("llm" in voter)
    write_run_record(record, Path("copy"))
    stored = json.loads(Path("copy/run.json").read_text())
    assert (stored["format"], stored["adviser"], stored["partnership"]) == (FORMAT, voter, rule)
    assert read_run_record(Path("copy")) == record


def test_format_1_unit_keeps_its_image_size_in_a_new_file():
    Path("seed-1-d").mkdir()
    Path("seed-1-d/result.json").write_text(json.dumps(FORMAT_1_UNIT))
    unit = read_unit_result(Path("seed-1-d"))
    assert (unit.directory_name, unit.dataset_info.max_image_size) == ("seed-1-d", 1024)
    write_unit_result(unit, Path("copy/seed-1-d"))
    assert json.loads(Path("copy/seed-1-d/result.json").read_text()).keys() >= FORMAT_1_UNIT.keys()
    assert read_unit_result(Path("copy/seed-1-d")) == unit


def test_unit_directory_is_always_inside_the_run(store_record):
    run = Run.open(store_record(FORMAT_1_TRAINED | {"units": [FORMAT_1_UNIT | {"folder": "../other/seed-1-d"}]}))
    assert run.get_unit_directory(run.system.units[0]) == run.directory / "seed-1-d"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": FORMAT + 1}, f"has format {FORMAT + 1}.*Upgrade stancelab"),
        ({"metrics": None}, "Cannot read .*run.json: metrics"),
        ({"kind": "other"}, "Cannot read .*run.json: .*'other'"),
        (FORMAT_1_TRAINED | {"units": [{}]}, "Cannot read .*run.json: .*'shape'"),
        (FORMAT_1_TRAINED | {"origins": {"rationale": {}}}, "Cannot read .*run.json: .*origins.rationale"),
    ],
)
def test_invalid_record_is_reported_with_its_path(store_record, overrides, message):
    with pytest.raises(InputError, match=message):
        Run.open(store_record(overrides))


@pytest.mark.parametrize("content", ['{"format": 2, "na', "[]", "{}"])
def test_corrupt_file_is_reported_with_its_path(content):
    Path("run.json").write_text(content)
    with pytest.raises(InputError, match=r"Cannot read run\.json"):
        Run.open(".")


def test_missing_run_is_reported_with_the_existing_runs(store_record):
    with pytest.raises(InputError, match=f"not a finished run.*{store_record({}).name}"):
        Run.open("x")
