import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file
from sklearn.metrics import f1_score

import stancelab
from stancelab import InputError, ablate, generate, predict, train
from stancelab.backend import device
from stancelab.evaluation.stacking import LogitStacker
from stancelab.fusion.models.auto.selection import is_significant_gain
from stancelab.fusion.trainer import Trainer
from tests import tiny

pytestmark = pytest.mark.usefixtures("tiny_default_encoders")
ONE_EPOCH = {"epochs": 1}


def add_images(table, is_informative):
    """Give each post an image of noise. If `is_informative`, its dominant color channel gives the label."""
    rng = np.random.default_rng(0)
    for name, label in zip(table["id"], table["label"], strict=True):
        pixels = (
            rng.integers(0, 128, (32, 32, 3)) + (127 if is_informative else 0) * np.eye(3)[tiny.LABELS.index(label)]
        )
        Image.fromarray(pixels.astype(np.uint8)).save(f"{name}.png")
    return table.assign(image=table["id"] + ".png")


def add_label_noise(table, fraction=0.3):
    """Redraw a fraction of the labels, so that no model can be certain."""
    rng = np.random.default_rng(1)
    random_labels = rng.choice(tiny.LABELS, len(table))
    return table.assign(label=table["label"].where(rng.random(len(table)) > fraction, random_labels))


@pytest.mark.parametrize("signal", ["text", "rationale", "summary", "context"])
def test_auto_selects_the_informative_column_and_requires_no_other(signal):
    table = tiny.create_table(signal_column="caption").rename(columns={"caption": "signal"})
    table = table.assign(**{signal: table["signal"]})
    run = train(table, settings=ONE_EPOCH)
    assert run.metrics["accuracy"] > 0.9
    assert run.system.required_columns == ([] if signal == "text" else [signal])
    minimal_table = table.loc[table["split"] == "test", ["text", *run.system.required_columns]]
    assert (predict(run, minimal_table).table["prediction"] == table["label"][minimal_table.index]).mean() > 0.9


def test_a_label_that_shows_only_in_the_image_is_learned_although_some_posts_have_none():
    table = add_images(
        tiny.create_table(120, signal_column="caption")[["id", "text", "target", "label", "split"]], is_informative=True
    )
    table.loc[:5, "image"] = None
    run = train(table, settings=ONE_EPOCH)
    assert run.metrics["accuracy"] > 0.9
    assert predict(run, table[:12]).table["prediction"].notna().all()
    with pytest.raises(InputError, match="--column text=NAME"):
        predict(run, table.rename(columns={"text": "words"}))


def test_useless_images_and_poor_rationales_do_not_change_the_predictions():
    table = add_images(add_label_noise(tiny.create_table(signal_column="text")), is_informative=False)
    table["rationale"] += ". Stance: " + np.random.default_rng(2).choice(tiny.LABELS, len(table)).astype(object)
    text_only = train(table.drop(columns="image"), use="none", settings=ONE_EPOCH)
    all_inputs = train(table, settings=ONE_EPOCH, cache="other")
    assert all_inputs.name == "auto+summary+caption+rationale"
    assert all_inputs.probabilities == pytest.approx(text_only.probabilities, abs=1e-6)
    assert len(predict(all_inputs, table[["text"]].assign(image="gone.png")).table) == len(table)
    assert 0.65 < text_only.metrics["accuracy"] < 0.9


def test_runs_that_differ_in_their_columns_alone_share_the_tuned_encoder(monkeypatch):
    table = add_label_noise(tiny.create_table(96))
    expected = train(table, settings=ONE_EPOCH, cache="other", runs="other")
    train(table, use="none", settings=ONE_EPOCH)
    monkeypatch.delattr(Trainer, "run_epoch")
    assert np.array_equal(train(table, settings=ONE_EPOCH).probabilities, expected.probabilities)
    for change in {"seeds": 2}, {"settings": ONE_EPOCH | {"lr_text": 1e-3}}, {"data": add_label_noise(table, 0.9)}:
        with pytest.raises(AttributeError, match="run_epoch"):
            train(**{"data": table, "settings": ONE_EPOCH} | change)


def test_the_probabilities_are_calibrated():
    run = train(
        add_label_noise(tiny.create_table(1500, signal_column="text"), 0.45),
        use="none",
        settings=ONE_EPOCH | {"batch_size": 64},
    )
    assert run.probabilities.max(2).mean() == pytest.approx(0.7, abs=0.05)
    assert run.metrics["calibration_error"] < 0.08


def test_an_image_can_mean_opposite_things_for_two_targets_and_a_new_target_gets_a_prediction():
    table = add_images(
        tiny.create_table(signal_column="caption")[["id", "text", "target", "label", "split"]], is_informative=True
    )
    opposite = table.assign(target="cars", label=table["label"].replace({"favor": "against", "against": "favor"}))
    both = pd.concat([table, opposite], ignore_index=True).drop(columns="id")
    per_target, shared = (train(both, settings={"tune_text": False, "per_target": flag}) for flag in (True, False))
    assert per_target.metrics["accuracy"] > 0.9
    assert per_target.metrics["accuracy"] > shared.metrics["accuracy"]
    assert sum(predict(per_target, table[:3].assign(target="boats")).labels.values()) == 3


def test_a_moved_run_gives_its_own_probabilities_and_holds_no_frozen_weights(run_command):
    table = add_images(add_label_noise(tiny.create_table(120, targets=["trams", "cars"])), is_informative=True)
    table.to_csv("posts.csv", index=False)
    status, result, _ = run_command("train", "posts.csv", "--seeds", "1,2", "--set", "epochs=1", "--json")
    shutil.move(result["run"], "moved")
    predicted = predict("moved", table, split="test", cache="empty").table.set_index("id").filter(like="p_")
    saved = pd.read_parquet("moved/predictions.parquet").groupby("id")[list(predicted)].mean()
    assert (status, predicted.sort_index().to_numpy()) == (0, pytest.approx(saved.to_numpy(), abs=1e-3))
    stored = [name for name in load_file(next(Path("moved").glob("*/weights.safetensors"))) if ".model." in name]
    assert {name.split(".layer.")[1][0] for name in stored} == {"1"}


def test_test_labels_do_not_affect_the_model():
    table = add_label_noise(tiny.create_table(96))
    relabelled = table.assign(label=table["label"].where(table["split"] != "test", "favor"))[::-1]
    assert np.array_equal(
        *(
            train(data, settings=ONE_EPOCH, cache=cache).probabilities
            for data, cache in ((table, "a"), (relabelled, "b"))
        )
    )


def test_predict_asks_no_llm_for_a_column_that_was_excluded(server_options, server):
    table = generate(
        tiny.create_table(60, signal_column="text")[["text", "target", "label", "split"]], **server_options
    ).table
    table["rationale"] = "It is hard to say."
    run = train(table, settings=ONE_EPOCH)
    assert run.name == "auto+rationale"
    assert predict(run, pd.DataFrame({"text": ["one two"]})).generated == 0


@pytest.mark.parametrize("row_count", [8, 12])
def test_the_smallest_tables_train(row_count):
    table = tiny.create_table(12).assign(
        split=["train"] * (row_count - 4) + ["dev"] + ["test"] * (15 - row_count), text="one"
    )
    assert np.isfinite(train(table, settings=ONE_EPOCH).probabilities).all()


def test_auto_can_be_ablated_and_be_part_of_a_study():
    tiny.create_table(96).to_csv("posts.csv", index=False)
    with_cot, without = ablate("posts.csv", seeds=1, settings={"tune_text": False}).arms
    assert with_cot.metrics["accuracy"] > 0.9 > 0.6 > without.metrics["accuracy"]
    Path("study.toml").write_text('[data]\npath = "posts.csv"\n[[system]]\nmodel = "auto"\nset = {tune_text = false}')
    assert stancelab.run("study.toml").plan[-1] == "auto+summary+caption+rationale: 0 of 1 trainings to do"


def test_a_small_machine_gets_the_default_encoder_and_a_hint(monkeypatch, caplog):
    monkeypatch.setattr("stancelab.fusion.models.auto.model.get_total_memory", lambda: 8e9)
    run = train(tiny.create_table(24), settings={"tune_text": False, "mixed_precision": False})
    assert run.system.settings["text_encoder"] == "deberta-large"
    assert "--set text_encoder=deberta" in caplog.text
    assert (run.system.units[0].device, run.system.units[0].precision) == (device.get_device().type, "float32")


def test_a_replaced_encoder_is_detected_although_half_of_it_was_trained():
    run = train(tiny.create_table(24), settings=ONE_EPOCH)
    record = json.loads((run.run / "run.json").read_text())
    record["encoders"]["text_encoder"] = "other"
    (run.run / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"text_encoder .* has changed since"):
        predict(run, tiny.create_table(3))


def test_class_weights_do_not_assign_every_post_to_a_very_rare_label():
    table = tiny.create_table(90, signal_column="text")[["text", "target", "label", "split"]]
    table.loc[0, "label"] = "sarcastic"
    assert train(table, settings=ONE_EPOCH | {"class_weights": True}).metrics["accuracy"] > 0.9


def test_class_weights_give_a_rare_label_more_predictions_and_determine_the_dev_score():
    table = add_label_noise(tiny.create_table(600, signal_column="text"), 0.6)[["text", "target", "label", "split"]]
    table = table[(table["label"] != "neutral") | (table.index % 5 == 0)]
    unweighted, weighted = (
        train(table, settings={"tune_text": False, "class_weights": flag}) for flag in (False, True)
    )
    assert (weighted.predictions["prediction"] == "neutral").sum() > (
        unweighted.predictions["prediction"] == "neutral"
    ).sum()
    dev = predict(weighted, table, split="dev").table
    assert weighted.system.units[0].dev_macro_f1 == pytest.approx(
        f1_score(dev["label"], dev["prediction"], average="macro")
    )


def test_a_partly_filled_column_is_used_where_it_is_filled(caplog):
    table = tiny.create_table().drop(columns=["summary", "caption"])
    table.loc[::4, "rationale"] = None
    run = train(table, settings=ONE_EPOCH)
    assert "60 row(s) have no rationale" in caplog.text
    predictions = predict(run, table, split="test").table
    assert len(predictions) == 60
    assert (predictions["prediction"] == predictions["label"])[predictions["rationale"].fillna("") != ""].mean() > 0.9


def test_excluded_inputs_are_named_and_a_row_without_input_gets_a_warning(run_command):
    table = add_images(
        tiny.create_table(96, signal_column="text").drop(columns=["summary", "caption"]), is_informative=False
    )
    run = train(table, settings=ONE_EPOCH)
    assert "auto+rationale does not use: rationale, image." in " ".join(run_command("compare")[1].split())
    table[:3].assign(text=["one", "", ""]).to_csv("new.csv", index=False)
    messages = run_command("predict", run.run, "new.csv", "--out", "out.csv")[2]
    assert (
        "2 row(s) have none of the inputs of the model 'auto', so their predictions are uninformed: row 3, 4"
        in " ".join(messages.split())
    )


def test_training_warns_of_truncated_posts_and_of_a_label_that_it_never_sees(caplog):
    table = tiny.create_table(48, signal_column="text").query("split != 'train' or label != 'neutral'")
    train(table.assign(text=table["text"] * 9), use="none", settings={"tune_text": False, "max_tokens": 16})
    messages = " ".join(caplog.text.split())
    assert "train has no row labelled neutral" in messages
    assert "budget of 16 tokens would truncate about 40 post(s)" in messages


@pytest.mark.parametrize(("signal", "min_rate", "max_rate"), [(0, 0, 0.03), (0.4, 0.95, 1)])
def test_a_view_is_selected_for_a_real_gain_and_rarely_at_random(signal, min_rate, max_rate):
    rng, selections = np.random.default_rng(0), []
    for _ in range(100):
        text, view = rng.normal(size=(2, 600, 3))
        labels = (text + signal * view + rng.gumbel(size=text.shape)).argmax(1)
        with_view, without_view = (
            LogitStacker.fit(scores, labels, 600).predict_log_proba(scores)[range(600), labels]
            for scores in (np.stack([text, view]), text[None])
        )
        selections.append(is_significant_gain(with_view - without_view, np.arange(600) // 6))
    assert min_rate <= np.mean(selections) <= max_rate


def test_training_equals_training_without_optimizations(monkeypatch):
    table, probabilities = add_label_noise(tiny.create_table(48)), []
    for flag in "10":
        monkeypatch.setenv("STANCELAB_OPTIMIZATIONS", flag)
        settings = ONE_EPOCH | {"mixed_precision": False}
        probabilities.append(train(table, settings=settings, cache=f"cache{flag}", runs=f"runs{flag}").probabilities)
    assert probabilities[0] == pytest.approx(probabilities[1], abs=1e-3)
