"""`train --name`, `--train-fraction` and `--no-save-weights`."""

import math
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stancelab import InputError, compare, predict, train
from stancelab.data.subsets import select_fraction
from stancelab.fusion import fitting
from tests import tiny

TABLE = tiny.create_table(48, targets=["trams", "cars"], signal_column="text")


@pytest.fixture
def train_text(tiny_settings):
    return lambda **options: train(TABLE, "text", settings=tiny_settings | {"epochs": 1}, **options)


@settings(max_examples=15)
@given(percentages=st.lists(st.integers(1, 100), min_size=2, max_size=2), target_count=st.sampled_from([1, 3, 500]))
def test_fractions_are_nested_stratified_and_independent_of_row_order(percentages, target_count):
    rows = pd.DataFrame({"key": [f"k{index}" for index in range(200)], "label": ["a"] * 170 + ["b"] * 30})
    rows["target"] = rows.index % target_count
    smaller, larger = (select_fraction(rows, percentage / 100) for percentage in sorted(percentages))
    assert set(smaller) <= set(larger) == set(select_fraction(rows[::-1], max(percentages) / 100))
    counts = rows.loc[larger, "label"].value_counts()
    assert counts.tolist() == [math.ceil(max(percentages) * size / 100) for size in (170, 30)]
    expected_counts = rows.groupby(["label", "target"]).size() * max(percentages) / 100
    assert rows.loc[larger].groupby(["label", "target"]).size().sub(expected_counts, fill_value=0).abs().max() <= 2


def test_train_fraction_leaves_dev_and_test_whole(train_text):
    whole, half = train_text(), train_text(train_fraction=0.5)
    assert half.name == "text (50% of train)" and half.record.data.fingerprint == whole.record.data.fingerprint
    assert half.seen_rows["split"].value_counts().to_dict() == {"train": 12, "dev": 12}
    assert (whole.system.train_row_count, half.system.train_row_count) == (24, 12)
    expected = TABLE[TABLE["split"] == "train"].groupby("target")["label"].value_counts().unstack().to_dict("index")
    assert whole.system.train_label_counts == expected


def test_naming_a_run_trains_nothing_and_replaces_the_unnamed_run(train_text, monkeypatch):
    train_text()
    monkeypatch.setattr(fitting, "fit_model", None)
    names = ["基线", "对照"]  # Neither has a character that a directory's name keeps.
    assert [train_text(name=name).name for name in names] == names
    assert {system.name for system in compare().systems} == set(names)


def test_run_without_weights_has_scores_and_gets_weights_when_trained_again(train_text, monkeypatch):
    run = train_text(save_weights=False)
    assert not list(Path("runs").rglob("weights*"))
    with pytest.raises(InputError, match="without --no-save-weights"):
        predict(run, TABLE)
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "fit_model", None)
        assert train_text(save_weights=False).metrics == run.metrics
    assert train_text().directory == run.directory
    assert len(predict(train_text(save_weights=False), TABLE).table) == len(TABLE)


def test_rerun_removes_the_weights_that_a_killed_training_was_writing(train_text):
    run = train_text()
    directory = run.get_unit_directory(run.system.units[0])
    (directory / "result.json").unlink()
    (temporary_directory := directory / ".stancelab-0123456789ab.tmp").mkdir()
    (directory / "weights.safetensors").rename(temporary_directory / "weights.safetensors")
    train_text()
    assert list(Path("runs").rglob("weights.safetensors")) == [directory / "weights.safetensors"]


@pytest.mark.parametrize("options", [{"name": " "}, {"train_fraction": 0}, {"train_fraction": 50}], ids=str)
def test_invalid_option_raises(train_text, options):
    with pytest.raises(InputError, match=f"--{next(iter(options)).replace('_', '-')} must"):
        train_text(**options)
