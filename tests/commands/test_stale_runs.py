"""A stored training is reused only if its inputs are the same and its files are intact."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stancelab import InputError, StanceClassifier, export_model, load, predict, train
from stancelab.commands.training.plan import TrainingPlan
from stancelab.fusion import trainer
from stancelab.fusion.spec import ModelSpec
from tests import tiny

TABLE = tiny.create_table(24)


@pytest.fixture
def settings(tiny_settings):
    return tiny_settings | {"epochs": 1}


def compute_key(table, model="auto", settings=None, **data_options):
    return TrainingPlan.create(ModelSpec.create(model, None, settings), load(table, **data_options)).fingerprint


def test_key_covers_groups_only_for_a_model_that_reads_them():
    tables = TABLE, TABLE.assign(group=TABLE.index // 3), TABLE.assign(group=TABLE.index // 6)
    assert len({compute_key(table) for table in tables}) == 3
    assert len({compute_key(table, "text") for table in tables}) == 1
    assert compute_key(tables[1]) == compute_key(tables[1].assign(group=TABLE.index // 3 + 100))


def test_unit_without_checksums_is_not_reused_if_its_table_had_groups(tiny_default_encoders):
    run = train(TABLE, settings={"tune_text": False})
    remove_checksums(run)
    run.rows.assign(unit="group 1").to_parquet(run.directory / "rows.parquet")
    assert train(TABLE, settings={"tune_text": False}).system.units[0].checksums


def test_key_covers_a_codebook_only_if_it_changes_the_derived_verdicts():
    codebook = {"labels": {"against": "", "favor": {"spellings": ["yes"]}, "neutral": ""}}
    assert compute_key(TABLE) == compute_key(TABLE, codebook=codebook)
    table = TABLE.assign(rationale=TABLE["rationale"].str.replace("stance: favor", "Stance: yes"))
    assert compute_key(table) != compute_key(table, codebook=codebook)
    numeric = TABLE.assign(label=TABLE.index % 3, rationale="one. Stance: 1")
    assert compute_key(numeric) != compute_key(numeric, codebook={"labels": {"0": "for", "1": "not", "2": "neither"}})


def test_key_covers_which_target_has_which_picture(posts_file):
    settings = {"target_pictures": {"trams": "images/0.png", "cars": "images/1.png"}}
    key = compute_key(TABLE, "tmpt", settings)
    for source, destination in ("0", "spare"), ("1", "0"), ("spare", "1"):
        Path(f"images/{source}.png").rename(f"images/{destination}.png")
    assert compute_key(TABLE, "tmpt", settings) != key


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-8])


def empty_file(path):
    path.write_bytes(b"")


def negate_tensors(path):
    save_file({name: -values for name, values in load_file(path).items()}, path)


def remove_checksums(run):
    """Make the run like one of format 1, which has none."""
    record = json.loads((run.directory / "run.json").read_text())
    for unit in record["units"]:
        unit["checksums"], unit["shape"]["encoder_checksums"] = {}, {}
        (run.directory / unit["folder"] / "result.json").write_text(json.dumps(unit | {"format": record["format"]}))
    (run.directory / "run.json").write_text(json.dumps(record))


DAMAGES = [
    ("*/weights.safetensors", zero_second_half),
    ("*/weights.safetensors", truncate_file),
    ("*/weights.safetensors", Path.unlink),
    ("*/result.json", empty_file),
    ("*/predictions.parquet", Path.unlink),
    ("*/predictions.parquet", truncate_file),
    ("run.json", empty_file),
]


@pytest.mark.parametrize("has_checksums", [True, False])
def test_damaged_weights_are_refused_and_train_rebuilds_any_damaged_file(settings, has_checksums):
    run = train(TABLE, "text", settings=settings)
    expected = predict(run, TABLE).table.filter(like="p_")
    subtle_damages = [("*/weights.safetensors", negate_tensors), ("*/features.safetensors", zero_second_half)]
    for pattern, damage_file in DAMAGES + (subtle_damages if has_checksums else []):
        if not has_checksums:
            remove_checksums(run)
        damage_file(next(run.directory.glob(pattern)))
        if "weights" in pattern:
            with pytest.raises(InputError, match=r"weights\.safetensors.*Repeat the command"):
                predict(run, TABLE)
            with pytest.raises(InputError, match=r"weights\.safetensors"):
                export_model(run, "model")
        epochs = []
        assert train(TABLE, "text", settings=settings, callback=epochs.append).directory == run.directory
        assert len(epochs) == (pattern != "run.json")
        assert predict(run, TABLE).table.filter(like="p_").equals(expected)


def test_damaged_hard_link_is_trained_once_and_then_shared_again(settings):
    run, epochs = train(TABLE, "text", settings=settings), []
    train(TABLE, "text", settings=settings, seeds="1,2")
    zero_second_half(next(run.directory.glob("*/weights.safetensors")))
    for seeds in "1,2", "1":
        predict(train(TABLE, "text", settings=settings, seeds=seeds, callback=epochs.append), TABLE)
    assert len(epochs) == 1


@pytest.mark.parametrize("damage_file", [zero_second_half, truncate_file])
def test_damaged_checkpoint_restarts_training(settings, monkeypatch, damage_file):
    monkeypatch.setattr(trainer, "MIN_CHECKPOINT_SECONDS", 0)
    settings, epochs = settings | {"epochs": 2}, []

    def interrupt_once(result):
        epochs.append(result)
        if len(epochs) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(TABLE, "text", settings=settings, callback=interrupt_once)
    damage_file(next(Path("runs").rglob("checkpoint*")))
    train(TABLE, "text", settings=settings, callback=interrupt_once)
    assert [(result.epoch, result.loss) for result in epochs[:2]] == [(1, epochs[0].loss)] * 2


def swap_tokens(path):
    path.write_text(path.read_text().replace('"one"', '"_"').replace('"two"', '"one"').replace('"_"', '"two"'))


def test_tuned_encoder_may_change_its_weights_but_not_its_vocabulary(settings):
    encoder = Path(shutil.copytree(settings["text_encoder"], "encoder"))
    run = train(TABLE, "text", settings=settings | {"text_encoder": "encoder"})
    expected = predict(run, TABLE).table["p_favor"]
    zero_second_half(encoder / "model.safetensors")
    assert np.array_equal(predict(run, TABLE).table["p_favor"], expected)
    swap_tokens(encoder / "tokenizer.json")
    with pytest.raises(InputError, match=r"text_encoder .* has changed .* tokenizer\.json"):
        predict(run, TABLE)
    remove_checksums(run)
    with pytest.raises(InputError, match=r"text_encoder .* has changed"):
        predict(run, TABLE)


@pytest.mark.parametrize(
    ("path", "damage_file", "message"),
    [
        ("weights/model-0.safetensors", negate_tensors, "is damaged"),
        ("encoders/text_encoder/tokenizer.json", swap_tokens, "has changed"),
    ],
)
def test_damaged_export_is_refused(settings, path, damage_file, message):
    StanceClassifier("text", settings).fit(TABLE).save_pretrained("model")
    damage_file(Path("model", path))
    with pytest.raises(InputError, match=message):
        StanceClassifier.from_pretrained("model")
