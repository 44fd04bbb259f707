import json
import os
import signal
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings
from PIL import Image

from stancelab.cli import main
from stancelab.fusion.settings import ENCODERS
from tests import tiny
from tests.scripted import Server

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Tests that disable mixed precision expect float32 on a GPU too.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # Each core has a worker already.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

BENCHMARK_DIRECTORY = Path(os.environ.get("STANCELAB_DATA") or Path(__file__).parents[2] / "shared" / "data")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Each test has its own working directory and no API key, and `openai:` can reach only what the test starts."""
    monkeypatch.chdir(tmp_path)
    for name in ("OPENAI_API_KEY", "VLLM_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    previous_handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, previous_handler)


@pytest.fixture
def get_benchmark_directory():
    def get_directory(name):
        if not (BENCHMARK_DIRECTORY / name).is_dir():
            pytest.skip(f"the {name} data is absent; STANCELAB_DATA names its parent directory")
        return BENCHMARK_DIRECTORY / name

    return get_directory


@pytest.fixture
def server():
    with Server() as scripted_server:
        yield scripted_server


@pytest.fixture
def server_options(server):
    return {"llm": "vllm:m", "base_url": server.url}


@pytest.fixture
def run_command(capsys):
    """Run the command, and return its exit status, its output (parsed if --json is set) and its standard error."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        output, messages = capsys.readouterr()
        return status, json.loads(output) if "--json" in arguments else output, messages

    return run


@pytest.fixture
def posts_file():
    """Twelve labelled posts, each with its own image."""
    Path("images").mkdir()
    for index in range(12):
        Image.new("RGB", (40, 30), (20 * index, 80, 200)).save(f"images/{index}.png")
    pd.DataFrame(
        {
            "id": [f"p{index}" for index in range(12)],
            "text": [f"post number {index}." for index in range(12)],
            "image": [f"images/{index}.png" for index in range(12)],
            "target": "trams",
            "label": ["favor", "against", "neutral"] * 4,
            "split": ["train"] * 6 + ["dev"] * 3 + ["test"] * 3,
        }
    ).to_csv("posts.csv", index=False)
    return Path("posts.csv")


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    return tiny.TinyEncoders(tmp_path_factory.mktemp("encoders"))


@pytest.fixture
def tiny_default_encoders(encoders, monkeypatch):
    """Resolve the encoders' short names to tiny models."""
    for name, architecture in {"deberta-large": "deberta", "sentence-t5": "t5"}.items():
        monkeypatch.setitem(ENCODERS, name, encoders(architecture))
    for name in ("bert", "roberta", "deberta", "vit", "siglip"):
        monkeypatch.setitem(ENCODERS, name, encoders(name))


@pytest.fixture
def tiny_settings(encoders):
    """Settings under which tiny, untrained encoders learn in seconds."""
    return {"text_encoder": encoders("bert"), "image_encoder": encoders("vit"), "lr_text": 3e-3, "lr_head": 1e-3}
