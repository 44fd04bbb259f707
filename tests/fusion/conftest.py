import pytest

from stancelab import load
from stancelab.cache import Cache
from stancelab.fusion.fitting import build_model
from stancelab.fusion.records import DatasetInfo
from stancelab.fusion.registry import MODELS
from stancelab.fusion.resources import SharedResources
from tests import tiny


@pytest.fixture
def cache():
    with Cache("cache") as opened_cache:
        yield opened_cache


@pytest.fixture
def posts(posts_file):
    """Six posts of several lengths and two targets. The last has no image."""
    images = [f"images/{index}.png" for index in range(5)] + [None]
    return load(tiny.create_table(6).assign(target=["trams", "cars"] * 3, image=images))


@pytest.fixture
def create_model(tiny_settings, encoders, cache):
    """Build an untrained model. An encoder setting names a tiny architecture."""

    def create(name, columns=("summary", "caption", "rationale"), resources=None, seed=0, **settings):
        settings = {key: encoders(value) if key.endswith("encoder") else value for key, value in settings.items()}
        model_settings = MODELS[name].settings_class(**tiny_settings | {"mixed_precision": False} | settings)
        info = DatasetInfo(labels=tiny.LABELS, targets=["cars", "trams"], has_images=True, columns=list(columns))
        model = build_model(name, model_settings, info, resources or SharedResources(cache), seed)
        model.initialize()
        return model

    return create


@pytest.fixture
def create_batch(posts):
    return lambda model, rows=range(6): model.create_dataset(model.read_posts(posts)).collate(rows)
