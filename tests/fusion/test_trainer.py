import pytest
import torch
from torch.overrides import TorchFunctionMode

from stancelab import StancelabError, load
from stancelab.fusion import scoring
from stancelab.fusion.inference import score_posts
from stancelab.fusion.trainer import TrainingOptions
from tests import tiny

HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class HostReadRecorder(TorchFunctionMode):
    """Records the calls that would wait for a GPU."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in HOST_READS:
            self.calls.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.fixture
def training_posts(posts_file):
    images = [f"images/{index % 12}.png" if index % 7 else None for index in range(48)]
    return load(tiny.create_table(48, targets=["trams", "cars"]).assign(image=images))


def disable_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


@pytest.mark.parametrize("name", ["tmpt", "dime", "jtmo", "concat"])
def test_the_number_of_synchronizations_does_not_grow_with_the_steps(create_model, training_posts, monkeypatch, name):
    counts = []
    for batch_size in (24, 24, 4):  # The first training fills the feature cache.
        monkeypatch.setattr(scoring, "MAX_BATCH_SIZES", {"cpu": batch_size, "gpu": batch_size})
        model = create_model(name, batch_size=batch_size, epochs=1)
        with HostReadRecorder(calls := []):
            model.fit(training_posts, training_posts, TrainingOptions(seed=1))
        counts.append(len(calls))
    assert 0 < counts[2] == counts[1]


def limit_batch_size(model, max_batch_size):
    def check_batch_size(module, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    model.classifier.register_forward_pre_hook(check_batch_size)
    return model


def test_running_out_of_memory_halves_the_batch_and_gives_the_same_model(create_model, training_posts, caplog):
    probabilities = []
    for max_batch_size in (48, 3):
        model = limit_batch_size(disable_dropout(create_model("concat", batch_size=16, epochs=1)), max_batch_size)
        model.fit(training_posts, training_posts, TrainingOptions(seed=1))
        probabilities.append(score_posts([model], training_posts)[0].probabilities)
    assert "Out of memory" in caplog.text
    assert probabilities[1] == pytest.approx(probabilities[0], abs=1e-3)


def test_running_out_of_memory_at_one_row_is_an_error(create_model, training_posts):
    with pytest.raises(StancelabError, match="batch size of 1"):
        limit_batch_size(create_model("text"), 0).fit(training_posts, training_posts, TrainingOptions(seed=1))
