"""Runs and ablations that the released version stored open in the commands that read runs."""

import html
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.compatibility.snapshots import RUNS, load_snapshot

SNAPSHOT = load_snapshot("runs")


def select_keys(actual, expected):
    return {key: actual[key] for key in expected}


def test_compare_gives_the_stored_metrics(run_json_command):
    systems = {Path(system["run"]).name: system for system in run_json_command("compare")["systems"]}
    for run in RUNS.values():
        system = systems[Path(run["directory"]).name]
        assert select_keys(system["metrics"], run["metrics"]) == pytest.approx(run["metrics"]), run["name"]


def test_report_contains_the_stored_runs_and_ablation(run_json_command):
    for name in ("tmpt_deep_prompts", "tmpt_attention", "tmpt_gat", "text", "image", "clip", "vilt", "blip"):
        shutil.rmtree(RUNS[name]["directory"])  # Each run adds figures, and these add no new kind of figure.
    run_json_command("report --out report.html --explain p18,p20")
    page = html.unescape(Path("report.html").read_text(encoding="utf-8"))
    for name in ("auto", "dime", "jtmo", "per_target", "zeroshot", "scored", "combined"):
        assert RUNS[name]["name"] in page
    for control in ("another post's rationale", "the verdict alone"):
        assert control in page


def test_prevalence_gives_the_same_shares(run_json_command):
    """The stored intervals are for an unlimited population, so those for the corpus lie inside them."""
    shares = run_json_command(SNAPSHOT["prevalence"]["command"])["shares"]
    for actual, expected in zip(shares, SNAPSHOT["prevalence"]["shares"], strict=True):
        assert expected["low"] < actual["low"] < actual["share"] < actual["high"] < expected["high"]
        expected = expected | {"low": actual["low"], "high": actual["high"]}
        assert select_keys(actual, expected) == pytest.approx(expected, abs=0.01)


def test_prevalence_excludes_the_posts_that_a_stored_run_was_trained_on(run_json_command):
    output = run_json_command(f"prevalence {RUNS['text']['directory']} posts.csv")
    assert output["left_out"] == (pd.read_csv("posts.csv")["split"] != "test").sum()


@pytest.mark.parametrize("name", ["combined", "combined_columns", "zeroshot", "scored"])
def test_recreated_run_has_the_stored_metrics(name, run_json_command, rejecting_server):
    metrics = run_json_command(f"{RUNS[name]['command']} --runs new_runs")["metrics"]
    assert select_keys(metrics, RUNS[name]["metrics"]) == pytest.approx(RUNS[name]["metrics"], abs=5e-3)
    assert rejecting_server.request_bodies == []


def test_new_run_is_ranked_on_the_same_test_rows_as_a_stored_run(run_json_command):
    new_run = run_json_command("score generated.csv --prediction rationale --name new --runs new_runs")["run"]
    output = run_json_command(f"compare {new_run} {RUNS['text']['directory']}")
    assert (len(output["systems"]), len(output["boards"])) == (2, 1)
