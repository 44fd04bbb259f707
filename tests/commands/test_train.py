import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from stancelab import InputError, StancelabError, compare, generate, load, predict, train, zeroshot
from stancelab.commands.training.fitting import TrainedUnit
from stancelab.fusion import fitting, trainer
from tests import tiny

MODELS_WITH_COLUMNS = [("tmpt", "rationale"), ("dime", "rationale"), ("jtmo", "summary"), ("jtmo", "caption")]


@pytest.mark.parametrize(("model", "column"), MODELS_WITH_COLUMNS)
def test_model_learns_a_label_that_is_only_in_a_generated_column(tiny_settings, model, column):
    table = tiny.create_table(signal_column=column)
    assert train(table, model, use=column, settings=tiny_settings).metrics["accuracy"] > 0.9
    assert train(table, model, use="none", settings=tiny_settings | {"epochs": 4}).metrics["accuracy"] < 0.55


@pytest.mark.parametrize("model", ["tmpt", "dime", "jtmo"])
def test_one_post_gets_opposite_labels_for_two_targets(tiny_settings, model):
    texts = tiny.create_table(120)[["text", "split"]]
    table = pd.concat([texts.assign(target="trams", label="favor"), texts.assign(target="cars", label="against")])
    run = train(table, model, use="none", settings=tiny_settings)
    posts = pd.DataFrame({"text": "one two", "target": ["trams", "cars"]})
    assert predict(run, posts).table["prediction"].tolist() == ["favor", "against"]


@pytest.mark.parametrize("model", ["tmpt", "image"])
def test_model_learns_a_label_that_is_only_in_the_image(posts_file, tiny_settings, model):
    table = tiny.create_table(120)
    images = {"favor": "images/0.png", "against": "images/6.png", "neutral": "images/11.png"}
    table["image"] = table["label"].map(images)
    assert train(table, model, settings=tiny_settings | {"lr_head": 1e-2, "lr_text": 1e-5}).metrics["accuracy"] > 0.9


@pytest.mark.parametrize("model", ["tmpt", "dime", "jtmo"])
def test_moved_run_reproduces_its_probabilities(posts_file, tiny_settings, model):
    table = tiny.create_table(24, targets=["trams", "cars"])
    table["image"] = [f"images/{index % 12}.png" for index in range(24)]
    run = train(table, model, seeds="1,2", settings=tiny_settings | {"epochs": 2})
    shutil.move(run.directory, "moved")
    actual = predict("moved", table, split="test", cache="empty").table.set_index("id").filter(like="p_")
    expected = pd.read_parquet("moved/predictions.parquet").groupby("id")[list(actual)].mean()
    assert actual.sort_index().to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)
    assert not any("sight.tower" in name for name in load_file(next(Path("moved").glob("*/weights.safetensors"))))


def test_weights_depend_only_on_the_seed_and_the_training_rows(tiny_settings):
    table, settings = tiny.create_table(48), tiny_settings | {"epochs": 3}
    expected = train(table, "text", settings=settings).probabilities
    relabelled = table.assign(label=table["label"].where(table["split"] != "test", "favor"))[::-1]
    assert np.array_equal(expected, train(relabelled, "text", settings=settings, runs="other").probabilities)
    assert not np.array_equal(expected, train(table, "text", settings=settings, seeds=2).probabilities)


def test_epoch_is_selected_on_dev_and_reported_to_the_callback(tiny_settings):
    table = tiny.create_table(signal_column="text")
    wrong_labels = dict(zip(tiny.LABELS, np.roll(tiny.LABELS, 1), strict=True))
    table.loc[table["split"] == "dev", "label"] = table["label"].map(wrong_labels)
    epochs = []
    run = train(table, "text", settings=tiny_settings, callback=epochs.append)
    (unit,) = run.system.units
    assert unit.history == epochs
    assert unit.history[-1].dev_macro_f1 == 0 < unit.dev_macro_f1
    assert run.metrics["accuracy"] < 0.9


def test_interrupted_training_resumes_from_its_last_checkpoint(tiny_settings, monkeypatch):
    table, settings = tiny.create_table(48), tiny_settings | {"epochs": 3}
    uninterrupted = train(table, "dime", settings=settings, runs="uninterrupted")
    monkeypatch.setattr(trainer, "MIN_CHECKPOINT_SECONDS", 0)
    epochs = []

    def interrupt_once(result):
        epochs.append(result.epoch)
        if epochs == [1, 2, 3]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(table, "dime", settings=settings, callback=interrupt_once)
    resumed = train(table, "dime", settings=settings, callback=interrupt_once)
    assert resumed.system.units[0].history[-1].loss == uninterrupted.system.units[0].history[-1].loss
    assert np.array_equal(resumed.probabilities, uninterrupted.probabilities)
    train(table, "dime", settings=settings, seeds="1,2", callback=interrupt_once)
    assert epochs == [1, 2, 3, 3, 1, 2, 3]
    assert not list(Path("runs").rglob("checkpoint*"))


def test_unit_is_written_while_the_next_trains_and_survives_an_interrupt(tiny_settings, monkeypatch):
    table, settings = tiny.create_table(24), tiny_settings | {"epochs": 1}
    second_training_started, epochs, save = threading.Event(), [], TrainedUnit.save

    def save_late(unit):
        assert second_training_started.wait(60)
        save(unit)

    def interrupt_second_training(result):
        epochs.append(result)
        if len(epochs) == 2:
            second_training_started.set()
            raise KeyboardInterrupt

    monkeypatch.setattr(TrainedUnit, "save", save_late)
    with pytest.raises(KeyboardInterrupt):
        train(table, "text", settings=settings, seeds="1,2", callback=interrupt_second_training)
    (result_file,) = Path("runs").rglob("result.json")
    assert json.loads(result_file.read_text())["seed"] == 1


@pytest.mark.parametrize("seeds", ["1", "1,2,3"])
def test_failed_write_is_raised(tiny_settings, monkeypatch, seeds):
    def fail_first_write(unit, save=TrainedUnit.save):
        if unit.result.seed == 1:
            raise StancelabError("The disk is full.")
        save(unit)

    monkeypatch.setattr(TrainedUnit, "save", fail_first_write)
    with pytest.raises(StancelabError, match="disk is full"):
        train(tiny.create_table(24), "text", settings=tiny_settings | {"epochs": 1}, seeds=seeds)
    assert not list(Path("runs").rglob("run.json"))


@pytest.mark.parametrize("model", ["tmpt", "auto"])
def test_model_is_freed_before_the_next_is_built(tiny_default_encoders, monkeypatch, model):
    references, fit_model = [], fitting.fit_model

    def fit_and_track(*args, **kwargs):
        assert all(reference() is None for reference in references)
        result = fit_model(*args, **kwargs)
        references.append(weakref.ref(result.model))
        return result

    monkeypatch.setattr(fitting, "fit_model", fit_and_track)
    gc.disable()
    try:
        train(tiny.create_table(48), model, settings={"epochs": 1}, seeds="1,2,3")
    finally:
        gc.enable()
    assert len(references) == 3


def test_finished_training_imports_neither_torch_nor_sklearn(tiny_settings, posts_file):
    settings = tiny_settings | {"epochs": 1}
    train(posts_file, "concat", settings=settings)
    script = (
        f"import stancelab, sys; stancelab.train('posts.csv', 'concat', settings={settings!r}); stancelab.predict; "
        "print(sorted({'torch', 'sklearn'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_class_weights_raise_the_probability_of_a_rare_class(tiny_settings):
    labels = (["favor"] * 11 + ["against"] * 2 + ["favor"] * 10) * 10 + ["favor"] * 10
    table = tiny.create_table(240).assign(text="one", label=labels)
    settings = tiny_settings | {"epochs": 1, "batch_size": 40, "lr_head": 0.02}
    unweighted, weighted = (
        train(table, "text", settings=settings | {"class_weights": is_weighted}).predictions["p_against"].mean()
        for is_weighted in (False, True)
    )
    assert unweighted + 0.1 < weighted


@pytest.mark.parametrize(
    ("protocol", "training_targets"), [("per-target", [["cars"], ["trams"]]), ("unseen-target", [["trams"], ["cars"]])]
)
def test_protocol_trains_a_model_for_each_target(tiny_settings, protocol, training_targets):
    table, settings = tiny.create_table(48, targets=["trams", "cars"]), tiny_settings | {"epochs": 1}
    run = train(table, "text", protocol=protocol, settings=settings)
    assert [unit.dataset_info.targets for unit in run.system.units] == training_targets
    actual = predict(run, table, split="test").table.set_index("id")["p_favor"].to_dict()
    assert actual == pytest.approx(run.predictions.set_index("id")["p_favor"].to_dict(), abs=1e-5)
    train(table, "text", settings=settings)
    assert len(compare().boards) == 1


def test_partly_labelled_table_is_comparable_before_and_after_generate(posts_file, tiny_settings, server_options):
    table = tiny.create_table(60)[["text", "target", "label"]]
    table["image"] = [f"images/{index % 12}.png" for index in range(60)]
    table.loc[::4, "label"] = None
    table.to_csv(posts_file, index=False)
    settings = tiny_settings | {"epochs": 1}
    train(posts_file, "concat", settings=settings)
    zeroshot(posts_file, **server_options)
    generate(posts_file, out="out/more.parquet", **server_options)
    train("out/more.parquet", "tmpt", use="rationale", settings=settings)
    zeroshot("out/more.parquet", cot=True, **server_options)
    (leaderboard,) = compare().boards
    assert (len(leaderboard.systems), leaderboard.test_rows) == (4, len(load(posts_file).require_split("test")))


@pytest.mark.parametrize(
    ("modify_table", "options", "message"),
    [
        (lambda table: table.drop(columns="caption"), {"model": "jtmo"}, "--use none"),
        (
            lambda table: table.assign(rationale=[None, *table["rationale"][1:]]),
            {"model": "dime"},
            r"row 0 \(id p0\): its rationale is empty",
        ),
        (lambda table: table.assign(image="missing.png"), {"model": "concat"}, "no such file"),
        (lambda table: table.drop(columns="target"), {"model": "text"}, "--target"),
        (lambda table: table.assign(split="train"), {"model": "text"}, "no labelled test rows"),
        (lambda table: table, {"model": "text", "use": "label"}, "gold label"),
        (lambda table: table, {"model": "image"}, "no training row has one"),
        (lambda table: table, {"model": "tmtp"}, "Did you mean 'tmpt'"),
        (lambda table: table, {"model": "text", "settings": {"epoch": 2}}, "Did you mean 'epochs'"),
        (lambda table: table, {"model": "text", "seeds": "1,x"}, "seeds must be integers"),
    ],
)
def test_invalid_input_is_rejected_before_any_work(modify_table, options, message):
    with pytest.raises(InputError, match=message):
        train(modify_table(tiny.create_table(24)), **options)
    assert not Path("runs").exists()


def test_corrupt_image_is_reported_before_training_or_skipped(posts_file, tiny_settings):
    Path("images/10.png").write_text("not an image")
    epochs, settings = [], tiny_settings | {"epochs": 1}
    with pytest.raises(InputError, match=r"\(id p10\): image"):
        train(posts_file, "concat", settings=settings, callback=epochs.append)
    assert not epochs
    assert len(train(posts_file, "concat", settings=settings, skip_bad=True).rows) == 2


@pytest.mark.skipif("STANCELAB_SLOW" not in os.environ, reason="STANCELAB_SLOW=1 trains BERT-base")
@pytest.mark.parametrize(("model", "column"), MODELS_WITH_COLUMNS[:3])
def test_default_settings_learn_on_200_rows(model, column):
    assert train(tiny.create_table(200, signal_column=column), model, use=column).metrics["accuracy"] > 0.9


def test_gradient_accumulation_gives_the_same_model(tiny_settings, monkeypatch):
    settings = tiny_settings | {"epochs": 1, "dropout": 0, "mixed_precision": False}
    settings |= {"tune_text": False, "class_weights": True, "lr_head": 0.05}
    expected = train(tiny.create_table(48), "text", settings=settings)
    monkeypatch.setattr(trainer, "MICRO_BATCH_TOKEN_COUNTS", {"cpu": 40, "gpu": 40})
    accumulated = train(tiny.create_table(48), "text", settings=settings, runs="other")
    assert accumulated.probabilities == pytest.approx(expected.probabilities, abs=1e-3)
