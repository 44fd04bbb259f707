import os
from pathlib import Path

import pandas as pd
import pytest

from stancelab import check
from stancelab.commands.demo import DEMO_LLM
from stancelab.data import sample
from tests.compatibility.key_structure import find_missing_keys, get_key_structure
from tests.compatibility.snapshots import load_snapshot
from tests.helpers import requires_model

SAMPLE_DEPENDENT_KEYS = ("systems.[].per_class.", "systems.[].per_target.")


def test_the_sample_has_no_problem_and_no_leakage():
    result = check(sample.write_sample(Path("sample")))
    assert (result.problems, result.warnings) == ([], [])
    assert result.splits["test"] >= 40


@requires_model(DEMO_LLM.model)
def test_the_demo_runs_the_real_models_and_a_rerun_is_cached(run_command, monkeypatch):
    """Use one target's first post for each split, label and cue, since the whole sample takes minutes."""
    table = pd.read_csv(sample.TABLE_PATH)
    table[table["target"] == table["target"][0]].drop_duplicates(["split", "label", "cue"]).to_csv(
        "few.csv", index=False
    )
    monkeypatch.setattr(sample, "TABLE_PATH", Path("few.csv"))

    status, result, _ = run_command("demo", "--json")
    assert (status, len(result["systems"]), result["failed"]) == (0, 6, 0)
    assert all(result["example"].values()) and Path(result["sample"]).exists()
    missing_keys = find_missing_keys(load_snapshot("json_keys")["demo"]["keys"], get_key_structure(result))
    assert [key for key in missing_keys if not key.startswith(SAMPLE_DEPENDENT_KEYS)] == []

    status, output, _ = run_command("demo")
    assert status == 0 and "\n0 LLM requests were made" in output and "Sarcasm" in output


@pytest.mark.skipif(not os.environ.get("STANCELAB_SLOW"), reason="takes minutes; STANCELAB_SLOW=1 enables it")
@requires_model(DEMO_LLM.model)
def test_the_demo_systems_differ(run_command):
    _, result, _ = run_command("demo", "--json")
    scores = {system["name"]: system["metrics"]["macro_f1"] for system in result["systems"]}
    trained_scores = [score for name, score in scores.items() if not name.startswith("zero-shot")]
    assert max(scores.values()) < 1
    assert len(set(trained_scores)) >= 4 and max(trained_scores) - min(trained_scores) > 0.1
    assert max(trained_scores) > max(scores["text"], scores["image"])

    text_only, image_only = (result["accuracy_by_cue"][name] for name in ("text", "image"))
    assert text_only["text"] > image_only["text"] and image_only["image"] > text_only["image"]
