import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import ModelCard, constants

from stancelab import InputError, StanceClassifier, combine, export_model, generate, predict, train, zeroshot
from stancelab.cache import Cache
from stancelab.cache.weights import compute_model_digest
from stancelab.fusion import hub
from stancelab.fusion.settings import ENCODERS
from tests import tiny

REVISION, NEWER_REVISION = "a" * 40, "b" * 40


@pytest.fixture
def add_to_hub_cache(tmp_path, monkeypatch):
    """Put the hub's client in offline mode with an empty cache, and return a function that adds a repository to it."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add_repository(hub_id, source, revision=REVISION):
        repository = tmp_path / "hub" / f"models--{hub_id.replace('/', '--')}"
        snapshot = shutil.copytree(source, repository / "snapshots" / revision)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(revision)
        return snapshot

    return add_repository


@pytest.fixture
def settings(tiny_settings):
    return tiny_settings | {"epochs": 1}


@pytest.fixture
def table(posts_file):
    table = tiny.create_table(48, targets=["trams", "cars"])
    return table.assign(image=[f"images/{index % 12}.png" for index in range(48)])


def predict_probabilities(model, table, **options):
    return predict(model, table, **options).table.filter(like="p_").to_numpy()


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize(
    ("model", "architectures", "protocol"),
    [
        ("tmpt", {"text_encoder": "bert", "image_encoder": "vit"}, "per-target"),
        ("clip", {"text_encoder": "clip", "image_encoder": "clip"}, "pooled"),
        ("vilt", {"text_encoder": "vilt", "image_encoder": "vit"}, "pooled"),
        ("auto", {"text_encoder": "deberta", "sentence_encoder": "t5", "image_encoder": "siglip"}, "pooled"),
    ],
)
def test_export_works_without_the_run_the_cache_and_the_encoders(table, encoders, model, architectures, protocol):
    for architecture in set(architectures.values()):
        shutil.copytree(encoders(architecture), f"private/{architecture}")
    settings = {role: f"private/{architecture}" for role, architecture in architectures.items()} | {"epochs": 1}
    run = train(table, model, settings=settings, protocol=protocol, seeds="1,2")
    expected = predict_probabilities(run, table)
    result = export_model(run, "model")
    assert not any(b"private" in file.read_bytes() for file in result.files)
    for directory in ("runs", "cache", "private"):
        shutil.rmtree(directory)
    Path("model").rename("moved")
    assert predict_probabilities("moved", table) == pytest.approx(expected, abs=1e-6)
    assert StanceClassifier.from_pretrained("moved").predict_proba(table) == pytest.approx(expected, abs=1e-6)


def test_export_contains_no_post_path_or_key(table, settings, server_options, server, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret-key")
    shutil.copytree(settings["text_encoder"], "secret-encoder")
    Path("secret-encoder/trainer_state.json").write_text(json.dumps({"checkpoint": str(tmp_path)}))
    edit_json("secret-encoder/config.json", _name_or_path=str(tmp_path))
    edit_json("secret-encoder/tokenizer_config.json", name_or_path=str(tmp_path))
    shutil.copy("images/0.png", "secret-picture.png")
    Path("secret-llm").mkdir()
    table = table.assign(text="secret " + table["text"], id="secret" + table["id"]).drop(columns="rationale")
    llm_options = server_options | {"llm": f"vllm:{tmp_path}/secret-llm"}
    server.models = {f"{tmp_path}/secret-llm": "weights"}
    generate(table, out="secret-table.csv", max_tokens=9, **llm_options)
    pictures = {"trams": "secret-picture.png"}
    settings |= {"text_encoder": "secret-encoder", "target_pictures": pictures}
    run = train("secret-table.csv", "tmpt", use="rationale", settings=settings, runs="secret-runs")
    files = export_model(run, "model").files

    assert sorted(files) == sorted(filter(Path.is_file, Path("model").rglob("*")))
    for forbidden in ("secret", str(tmp_path.parent), server.url):
        assert not [file for file in files if forbidden.encode() in bytes(file) + file.read_bytes()]
    Path("secret-picture.png").unlink()
    posts = pd.DataFrame({"text": ["a new post"], "target": "trams", "image": ""})
    with pytest.raises(InputError, match="came from an LLM in a local directory"):
        predict("model", posts)
    assert predict("model", posts, **llm_options).generated == 1
    assert server.bodies[-1]["max_tokens"] == 9
    assert predict("model", posts.assign(rationale="Stance: favor")).generated == 0


@pytest.mark.skipif(os.name != "posix", reason="compares POSIX permissions")
def test_files_have_the_default_permissions(table, settings):
    export_model(train(table, "text", settings=settings), "exports/run")
    StanceClassifier("text", settings).fit(table).save_pretrained("exports/classifier")
    expected = {True: Path("images").stat().st_mode, False: Path("posts.csv").stat().st_mode}
    assert all(path.stat().st_mode == expected[path.is_dir()] for path in Path("exports").rglob("*"))


def test_only_an_empty_directory_or_an_export_is_overwritten(table, settings):
    run = train(table, "text", settings=settings, seeds="1,2")
    for directory in ("images", "posts.csv", run.directory):
        with pytest.raises(InputError, match=r"not an exported model|not a writable"):
            export_model(run, directory)
    Path("model/.git").mkdir(parents=True)
    export_model(run, "model")
    Path("model/notes.txt").write_text("mine")
    export_model(train(table, "text", settings=settings), "model")
    expected = [".git", "README.md", "encoders", "notes.txt", "stancelab.json", "weights"]
    assert sorted(path.name for path in Path("model").iterdir()) == expected
    assert len(list(Path("model/weights").iterdir())) == 1


def test_failed_export_keeps_the_earlier_one(table, settings):
    run = train(table, "text", settings=settings)
    contents = {file: file.read_bytes() for file in export_model(run, "model").files}
    next(run.directory.glob("*/weights.safetensors")).unlink()
    with pytest.raises(InputError, match="Cannot read the weights"):
        export_model(run, "model")
    assert {file: file.read_bytes() for file in Path("model").rglob("*") if file.is_file()} == contents


def test_hub_id_loads_with_its_encoder_pinned(table, settings, encoders, add_to_hub_cache):
    add_to_hub_cache("lab/encoder", encoders("bert"))
    run = train(table, "text", settings=settings | {"text_encoder": "lab/encoder", "tune_text": False})
    expected = predict_probabilities(run, table)
    export_model(run, "model")
    assert not Path("model/encoders").exists()
    add_to_hub_cache("lab/stance", "model")
    add_to_hub_cache("lab/encoder", encoders("roberta"), NEWER_REVISION)
    assert predict_probabilities("lab/stance", table, cache="empty") == pytest.approx(expected, abs=1e-6)
    classifier = StanceClassifier.from_pretrained("lab/stance", revision=REVISION)
    assert classifier.predict_proba(table) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match="lab/absent is neither a local directory nor"):
        predict("lab/absent", table)
    with pytest.raises(InputError, match="lab/encoder is not a stancelab model"):
        predict("lab/encoder", table)


def test_changed_vocabulary_in_the_hub_cache_is_refused(table, settings, encoders, add_to_hub_cache):
    snapshot = add_to_hub_cache("lab/encoder", encoders("bert"))
    run = train(table, "text", settings=settings | {"text_encoder": "lab/encoder"})
    export_model(run, "model")
    edit_json(snapshot / "tokenizer_config.json", do_lower_case=False)
    for source in run, "model":
        with pytest.raises(InputError, match=r"has changed .* tokenizer_config\.json"):
            predict(source, table)


@pytest.mark.parametrize("source", ["model", "images/model", "./lab/model", "a/b/c", "/lab/model", Path("lab/model")])
def test_mistyped_path_is_not_sent_to_the_hub(table, monkeypatch, source):
    monkeypatch.setattr(hub, "download_files", None)
    with pytest.raises(InputError, match="is not a finished run"):
        predict(source, table)
    with pytest.raises(InputError, match="There is no directory"):
        StanceClassifier.from_pretrained(source)


def test_model_card_has_scores_base_models_and_licences(table, settings, encoders, add_to_hub_cache):
    snapshot = add_to_hub_cache(ENCODERS["deberta"], encoders("deberta"))
    (snapshot / "README.md").write_text("---\nlicense: mit\n---\n")
    codebook = {"labels": {"favor": "Supports | endorses it.", "against": "", "neutral": ""}}
    run = train(table, "concat", settings=settings | {"text_encoder": "deberta"}, codebook=codebook)
    export_model(run, "model")
    card = ModelCard.load("model/README.md")
    assert (card.data.library_name, card.data.base_model) == ("stancelab", [ENCODERS["deberta"]])
    for expected in (
        f"| Test macro F1 | {run.metrics['macro_f1']:.3f} |",
        f"revision `{REVISION}` | mit |",
        "`encoders/image_encoder` | unknown |",
        "non-commercial",
        r"| favor | Supports \| endorses it. |",
        "- cars\n- trams",
    ):
        assert expected in card.text


def test_loading_imports_no_module_that_the_export_names(table, settings, monkeypatch):
    Path("custom_module.py").write_text("class Model: ...")
    monkeypatch.syspath_prepend(Path.cwd())
    export_model(train(table, "text", settings=settings), "model")
    shutil.copy("custom_module.py", "model/encoders/text_encoder")
    auto_map = {"AutoConfig": "custom_module.Model", "AutoModel": "custom_module.Model"}
    edit_json("model/encoders/text_encoder/config.json", model_type="custom_module", auto_map=auto_map)
    with Cache("cache") as cache:
        digest = compute_model_digest("model/encoders/text_encoder", cache)
    edit_json("model/stancelab.json", encoder_digests={"text_encoder": digest})
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("transformers offered to run the export's code."))
    with pytest.raises(InputError, match="Cannot load the model"):
        StanceClassifier.from_pretrained("model")
    edit_json("model/stancelab.json", model="custom_module:Model")
    with pytest.raises(InputError, match="Unknown model 'custom_module:Model'"):
        StanceClassifier.from_pretrained("model")
    assert not [name for name in sys.modules if name.endswith("custom_module")]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 99}, "Upgrade stancelab"),
        ({"members": []}, "Cannot read .*members"),
        ({"bundled_encoders": ["../images"]}, "not inside the model's directory"),
    ],
)
def test_invalid_manifest_is_rejected(table, settings, changes, message):
    export_model(train(table, "text", settings=settings), "model")
    edit_json("model/stancelab.json", **changes)
    with pytest.raises(InputError, match=message):
        predict("model", table)


def test_combined_and_zeroshot_runs_are_rejected(table, settings, server_options):
    combined = combine(train(table, "text", settings=settings), table.assign(said="favor"), verdicts="said")
    with pytest.raises(InputError, match="Export the trained run"):
        export_model(combined.run, "model")
    with pytest.raises(InputError, match="holds no trained model"):
        export_model(zeroshot(table, **server_options).run, "model")
    assert not Path("model").exists()
