"""Replies that the released version cached or exported are never requested again."""

from pathlib import Path

import huggingface_hub.constants
import pandas as pd
import pytest

from tests.compatibility.snapshots import load_snapshot

SNAPSHOT = load_snapshot("cached_commands")


def populate_hub_cache():
    """Make each `hf:` model resolve to its recorded revision. Without weights, a cache miss is an error."""
    for model, revision in SNAPSHOT["hub_revisions"].items():
        directory = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
        for path, content in {"refs/main": revision, f"snapshots/{revision}/config.json": "{}"}.items():
            (directory / path).parent.mkdir(parents=True)
            (directory / path).write_text(content)


def assert_fully_cached(name, output):
    assert (output["generated"], output["failed"]) == (0, 0)
    assert output["cached"] > 0
    actual, expected = pd.read_parquet("actual/out.parquet"), pd.read_parquet(f"expected/{name}.parquet")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False)


@pytest.mark.parametrize("name", SNAPSHOT["commands"])
def test_stored_cache_has_every_reply(name, run_json_command, rejecting_server):
    populate_hub_cache()
    assert_fully_cached(name, run_json_command(f"{SNAPSHOT['commands'][name]} --out actual/out.parquet"))
    assert rejecting_server.request_bodies == []


@pytest.mark.parametrize("name", SNAPSHOT["commands"])
def test_imported_export_has_every_reply_without_access_to_the_llm(name, run_json_command, rejecting_server):
    rejecting_server.model_list_status = 401
    run_json_command("cache import replies.jsonl.gz --cache imported")
    assert_fully_cached(
        name, run_json_command(f"{SNAPSHOT['commands'][name]} --cache imported --out actual/out.parquet")
    )
    assert rejecting_server.request_bodies == []


def test_changed_setting_is_a_cache_miss(run_json_command, rejecting_server):
    output = run_json_command("generate few.csv --llm vllm:m --base-url {url} --max-tokens 7 --out out.csv", 3)
    assert output["failed"] == len(rejecting_server.request_bodies) == 4


def test_stored_cache_is_undamaged_and_contains_its_export(run_json_command):
    statistics = run_json_command("cache stats")
    assert statistics["replies"] > 0
    assert run_json_command("cache verify")["damaged"] == []
    counts = run_json_command("cache import replies.jsonl.gz")
    assert (counts["imported"], counts["kept"]) == (0, statistics["replies"])
