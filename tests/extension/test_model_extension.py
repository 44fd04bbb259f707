import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stancelab
from stancelab.fusion.registry import MODELS
from tests import tiny
from tests.extension import example_model


def test_a_registered_model_trains_and_an_unregistered_one_is_not_imported(tiny_settings, monkeypatch):
    table = tiny.create_table(signal_column="text")
    with monkeypatch.context() as patch:
        patch.setattr(MODELS, "_entries", dict(MODELS._entries))
        stancelab.register_model("gated", example_model.GATED_TEXT)
        run = stancelab.train(table, "gated", settings=tiny_settings)
    assert run.metrics["accuracy"] > 0.9
    with pytest.raises(stancelab.InputError, match="Unknown model 'gated'"):
        stancelab.predict(run, table)


def test_a_built_in_model_cannot_be_replaced():
    with pytest.raises(stancelab.InputError, match="a built-in model has that name"):
        stancelab.register_model("tmpt", example_model.GATED_TEXT)


def test_a_class_is_not_accepted_as_a_definition():
    with pytest.raises(stancelab.InputError, match="must be a ModelDefinition"):
        stancelab.register_model("gated", example_model.GatedText)


def test_the_command_finds_the_model_of_an_installed_package(tiny_settings, posts_file):
    (metadata := Path("site/gated-1.0.dist-info")).mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: gated\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[stancelab.models]\ngated = gated:GATED_TEXT\n")
    shutil.copy(example_model.__file__, "site/gated.py")
    settings = [f"--set={name}={value}" for name, value in (tiny_settings | {"epochs": 1}).items()]
    command = [sys.executable, "-m", "stancelab", "train", posts_file, "--model=gated", "--json", *settings]
    search_path = os.pathsep.join([str(Path("site").resolve()), os.environ.get("PYTHONPATH", "")])
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": search_path})
    assert json.loads(output)["name"] == "gated"
