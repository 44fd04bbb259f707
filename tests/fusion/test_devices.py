"""Placement on a simulated GPU, the choice of the device, and the lifetime of models on it."""

import gc
import logging
import weakref
from unittest.mock import patch

import pytest
import torch
import transformers
from transformers.models.vilt.modeling_vilt import ViltEmbeddings

from stancelab import InputError, StancelabError, predict, train
from stancelab.backend import device
from stancelab.fusion.inference import score_posts
from stancelab.fusion.pretrained import Pretrained
from stancelab.fusion.registry import MODELS
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.trainer import TrainingOptions
from tests.meta_device import use_meta_device

ENCODER_SETTINGS = {
    "auto": {"text_encoder": "deberta", "sentence_encoder": "t5", "image_encoder": "siglip"},
    "tmpt": {"soft_prompt": True, "target_pictures": {"cars": "images/3.png"}},
    "clip": {"text_encoder": "clip", "image_encoder": "clip"},
    "memeclip": {"text_encoder": "clip", "image_encoder": "clip"},
    "fakefind": {"image_encoder": "resnet"},
    "vilt": {"text_encoder": "vilt"},
    "blip": {"text_encoder": "blip"},
}


def embed_all_patches(embeddings, pixel_values, pixel_mask, max_image_length):
    """Replace ViLT's selection of patches, whose shape depends on values that a meta tensor lacks."""
    patches = embeddings.patch_embeddings(pixel_values).flatten(2).transpose(1, 2)
    return patches, pixel_mask.new_ones(patches.shape[:2]), None


@pytest.mark.parametrize("name", list(MODELS))
def test_training_and_scoring_mix_no_devices(create_model, posts, monkeypatch, name):
    settings = ENCODER_SETTINGS.get(name, {}) | {"epochs": 1, "batch_size": 6, "max_tokens": 16, "class_weights": True}
    monkeypatch.setattr(ViltEmbeddings, "visual_embed", embed_all_patches)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: None)  # It is slow on the meta device.
    with use_meta_device(monkeypatch) as checker:
        model = create_model(name, ["rationale"], **settings)
        model.fit(posts, posts, TrainingOptions(seed=1))
        if name == "auto":  # Its `fit` trains and scores only its parts.
            score_posts([model], posts)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert "nll_loss_backward" in checker.device_operators


@pytest.mark.parametrize("operation", [lambda x: x + torch.ones(2), lambda x: x.double(), lambda x: x.numpy()])
def test_the_simulated_device_rejects_what_a_gpu_would(monkeypatch, operation):
    with use_meta_device(monkeypatch), pytest.raises((AssertionError, TypeError)):
        operation(device.copy_to_device(torch.ones(2)))


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "variable", "expected"),
    [(True, False, "", "cuda"), (False, True, "", "mps"), (False, True, "cpu", "cpu"), (False, False, "", "cpu")],
)
def test_a_gpu_is_selected_unless_the_environment_names_a_device(monkeypatch, has_cuda, has_mps, variable, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: has_mps)
    monkeypatch.setenv("STANCELAB_DEVICE", variable)
    assert device.get_device().type == expected
    monkeypatch.setenv("STANCELAB_DEVICE", "gpu")
    with pytest.raises(InputError, match=r"STANCELAB_DEVICE=gpu is not available\. Choose .*cpu"):
        device.get_device()


def test_a_command_logs_its_device_once_and_frees_each_model_before_the_next(
    posts_file, tiny_settings, monkeypatch, caplog
):
    loaded_models, live_counts, load_model = weakref.WeakSet(), [], Pretrained.load_model

    def record_model(*args, **kwargs):
        live_counts.append(len(loaded_models))
        loaded_models.add(model := load_model(*args, **kwargs))
        return model

    monkeypatch.setattr(Pretrained, "load_model", record_model)
    with caplog.at_level(logging.INFO):
        run = train(posts_file, "text", seeds=[1, 2], settings=tiny_settings | {"epochs": 1})
        assert live_counts == [0, 0]
        assert caplog.text.count(f"on {device.describe_device()}") == 1
        predict(run, posts_file)
        assert caplog.text.count(f"on {device.describe_device()}") == 2


def test_a_frozen_encoder_is_freed_when_another_replaces_it(create_model, cache, monkeypatch):
    resources, live_states, load_model = SharedResources(cache), [], Pretrained.load_model
    first_encoder = weakref.ref(create_model("image", resources=resources).encoders[0].model)
    gc.collect()
    assert first_encoder() is not None
    monkeypatch.setattr(
        Pretrained, "load_model", lambda *args: live_states.append(first_encoder()) or load_model(*args)
    )
    create_model("image", resources=resources, image_encoder="dinov2")
    assert live_states == [None]


def test_an_encoder_that_does_not_fit_is_an_error(create_model, monkeypatch):
    def raise_memory_error(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(transformers.BertModel, "to", raise_memory_error)
    with pytest.raises(StancelabError, match=r"Out of memory on .* while loading .*bert"):
        create_model("text")


def test_an_encoder_is_loaded_without_hub_kernels(create_model):
    with patch.object(transformers.PreTrainedModel, "set_use_kernels") as set_use_kernels:
        create_model("concat")
    assert [call.args[0] for call in set_use_kernels.call_args_list] == [False, False]
