"""Runs that the released version stored give the predictions that it gave."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.compatibility.snapshots import RUNS

FLOAT32_TOLERANCE = 1e-4
# 16-bit arithmetic depends on the processor, and a large JPEG may be decoded at a reduced scale.
APPROXIMATE_TOLERANCE = 0.05


def assert_same_predictions(name):
    actual, expected = pd.read_parquet("actual/out.parquet"), pd.read_parquet(f"expected/predict_{name}.parquet")
    approximate = expected["image"].str.contains("large", na=False).to_numpy() | (name == "mixed_precision")
    tolerances = np.where(approximate, APPROXIMATE_TOLERANCE, FLOAT32_TOLERANCE)
    probability_columns = [column for column in expected if column.startswith("p_")]
    probabilities = expected[probability_columns].to_numpy(float)
    errors = np.abs(actual[probability_columns].to_numpy(float) - probabilities).max(axis=1)
    np.testing.assert_array_less(errors, tolerances)

    second_highest, highest = np.sort(probabilities, axis=1)[:, -2:].T
    unambiguous = highest - second_highest > 2 * tolerances
    assert expected["prediction"][unambiguous].nunique() > 1
    assert actual["prediction"][unambiguous].tolist() == expected["prediction"][unambiguous].tolist()
    other_columns = expected.columns.drop(["prediction", *probability_columns])
    pd.testing.assert_frame_equal(actual[other_columns], expected[other_columns], check_dtype=False)


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if "predict" in run])
def test_stored_run_predicts_the_same_with_recomputed_features(name, run_json_command, rejecting_server):
    run_json_command("cache import replies.jsonl.gz --cache replies_only")
    run_json_command(f"{RUNS[name]['predict']} --cache replies_only --out actual/out.parquet")
    assert_same_predictions(name)
    assert rejecting_server.request_bodies == []


@pytest.mark.parametrize("name", ["auto", "concat", "clip"])
def test_stored_run_predicts_the_same_with_stored_features(name, run_json_command):
    run_json_command(f"{RUNS[name]['predict']} --out actual/out.parquet")
    assert_same_predictions(name)


def test_record_without_later_format_1_fields_predicts_the_same(run_json_command):
    """The first records of format 1 had no `mixed_precision`, `reads`, `columns` or `probed_targets`."""
    path = Path(RUNS["two_seeds"]["directory"], "run.json")
    record = json.loads(path.read_text(encoding="utf-8"))
    del record["settings"]["mixed_precision"]
    for unit in record["units"]:
        del unit["reads"], unit["shape"]["columns"], unit["shape"]["probed_targets"]
    path.write_text(json.dumps(record), encoding="utf-8")
    run_json_command(f"{RUNS['two_seeds']['predict']} --out actual/out.parquet")
    assert_same_predictions("two_seeds")
