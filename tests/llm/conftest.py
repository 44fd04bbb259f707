from functools import cache

import numpy as np
import pytest
from PIL import Image

from stancelab.data.images import ImageFile


@pytest.fixture(scope="session")
def get_llm_directory(tmp_path_factory):
    from tests.llm import tiny_llms

    @cache
    def save_model(architecture):
        directory = tmp_path_factory.mktemp(architecture)
        tiny_llms.save_tiny_llm(architecture, directory)
        return directory

    return save_model


@pytest.fixture
def load_model(get_llm_directory):
    from stancelab.llm.engines.hf.model import ChatModel
    from stancelab.llm.engines.hf.settings import HFSettings

    def load_chat_model(architecture, dtype="float32", **settings):
        return ChatModel(HFSettings(name=f"hf:{get_llm_directory(architecture)}", dtype=dtype, **settings), None)

    return load_chat_model


@pytest.fixture
def images():
    rng = np.random.default_rng(0)
    for index, shape in enumerate([(40, 56), (24, 64), (40, 56)]):
        Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)).save(f"{index}.png")
    return [ImageFile(f"{index}.png", f"digest{index}") for index in range(3)]
