"""Test labels, and the labels of a held-out target, affect no prediction."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stancelab
from stancelab.fusion import fitting
from stancelab.runs.run import Run
from tests import tiny

pytestmark = pytest.mark.usefixtures("skip_study_report")

TABLE = tiny.create_table(48, targets=["trams", "cars"], signal_column="text")
LABEL_COLUMNS = st.lists(st.sampled_from(tiny.LABELS), min_size=len(TABLE), max_size=len(TABLE))
few_examples = settings(max_examples=2, suppress_health_check=[HealthCheck.function_scoped_fixture])


def run_grid(table, protocol, system):
    """Run a study of one system, whose keys have values that JSON and TOML spell alike."""
    table.to_csv("posts.csv", index=False)
    lines = [f"{key} = {json.dumps(value)}" for key, value in system.items()]
    Path("study.toml").write_text("\n".join([f'data.path = "posts.csv"\nprotocol = "{protocol}"\n[[system]]', *lines]))
    return Run.open(stancelab.run("study.toml").systems[0].run)


@pytest.mark.parametrize("model", ["text", "auto"])
@few_examples
@given(labels=LABEL_COLUMNS)
def test_test_labels_change_no_prediction(tiny_default_encoders, model, labels):
    relabelled = TABLE.assign(label=TABLE["label"].where(TABLE["split"] != "test", labels))
    system = {"model": model, "set.epochs": 1, "grid.lr_text": [1e-5, 3e-3]}
    expected, actual = (run_grid(table, "pooled", system) for table in (TABLE, relabelled))
    assert np.array_equal(actual.probabilities, expected.probabilities)


@few_examples
@given(labels=LABEL_COLUMNS, target=st.sampled_from(["trams", "cars"]))
def test_labels_of_a_held_out_target_change_no_prediction_for_it(tiny_default_encoders, labels, target):
    is_held_out = TABLE["target"] == target
    is_kept = ~TABLE.duplicated(["target", "split", "label"]) & (
        TABLE["split"] == "train"
    )  # Each fold needs two labels.
    relabelled = TABLE.assign(label=TABLE["label"].mask(is_held_out & ~is_kept, labels))
    system = {"model": "text", "set.epochs": 2, "grid.lr_text": [1e-5, 3e-3, 2e-2]}
    expected, actual = (run_grid(table, "unseen-target", system) for table in (TABLE, relabelled))
    is_target = expected.rows["target"] == target
    assert np.array_equal(actual.probabilities[:, is_target], expected.probabilities[:, is_target])


def test_folds_with_different_settings_and_encoders_predict_and_export(encoders, monkeypatch):
    bert, albert, fit_model = encoders("bert"), encoders("albert"), fitting.fit_model

    def fit_with_scripted_score(model, model_settings, columns, train, *args, **kwargs):
        result = fit_model(model, model_settings, columns, train, *args, **kwargs)
        best = (bert, 16) if "trams" in set(train.rows["target"]) else (albert, 32)
        result.dev_macro_f1 = float((model_settings.text_encoder, model_settings.hidden) == best)
        return result

    monkeypatch.setattr(fitting, "fit_model", fit_with_scripted_score)
    system = {"model": "tmpt", "set.epochs": 1, "grid.text_encoder": [bert, albert], "grid.hidden": [16, 32]}
    run = run_grid(TABLE, "unseen-target", system)
    assert {unit.target: unit.fold_settings for unit in run.system.units} == {
        "cars": {"text_encoder": bert, "hidden": 16},
        "trams": {"text_encoder": albert, "hidden": 32},
    }
    assert len({file.stat().st_ino for file in Path("runs").rglob("weights.safetensors")}) == 2
    assert stancelab.compare().systems[0].differing_settings["hidden"] == {"cars": 16, "trams": 32}

    files = stancelab.export_model(run, "model").files
    assert not any(bert.encode() in file.read_bytes() or albert.encode() in file.read_bytes() for file in files)
    expected = run.predictions.set_index("id")["p_favor"].to_dict()
    for source in run, "model":
        actual = stancelab.predict(source, TABLE, split="test").table.set_index("id")["p_favor"].to_dict()
        assert actual == pytest.approx(expected, abs=1e-5)
    monkeypatch.setattr(fitting, "fit_model", None)
    assert run_grid(TABLE, "unseen-target", system).directory == run.directory
