"""JSON output has at least the keys that the released version wrote."""

import json
from pathlib import Path

import pytest

from tests.compatibility.key_structure import find_missing_keys, get_key_structure
from tests.compatibility.snapshots import RUNS, load_snapshot

SNAPSHOTS = load_snapshot("json_keys")


@pytest.mark.parametrize("name", [name for name in SNAPSHOTS if name != "demo"])
def test_command_prints_the_released_keys(name, run_json_command):
    snapshot = SNAPSHOTS[name]
    output = run_json_command(snapshot["command"], snapshot["status"])
    assert find_missing_keys(snapshot["keys"], get_key_structure(output)) == []


@pytest.mark.parametrize("name", ["text", "zeroshot", "scored", "combined"])
def test_new_record_has_the_format_1_keys_or_a_later_format(name, run_json_command):
    directory = run_json_command(f"{RUNS[name]['command']} --runs new_runs")["run"]
    record = json.loads(Path(directory, "run.json").read_text(encoding="utf-8"))
    missing_keys = find_missing_keys(load_snapshot("run_record_keys")[name], get_key_structure(record))
    assert record["format"] > 1 or missing_keys == []
