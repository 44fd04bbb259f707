import pytest
import torch

from stancelab import InputError
from stancelab.backend.device import get_half_dtype
from stancelab.fusion import scoring
from stancelab.fusion.inference import score_posts
from stancelab.fusion.resources import SharedResources

VARIANTS = [
    *((name, {}) for name in ("tmpt", "dime", "jtmo", "text", "image", "concat")),
    *(("tmpt", {"fusion": fusion}) for fusion in ("attention", "gat")),
    ("tmpt", {"text_prompt": False, "visual_prompt": False}),
    ("tmpt", {"soft_prompt": True, "wording": 1}),
    ("jtmo", {"joint": False, "tune_text": False}),
    *(
        ("tmpt", {"text_encoder": text, "image_encoder": image, "visual_depth": "deep"})
        for text, image in (("roberta", "dinov2"), ("distilbert", "clip"))
    ),
    *(
        ("concat", {"image_encoder": image, "tune_image": is_tuned})
        for image in ("resnet", "swin", "siglip")
        for is_tuned in (False, True)
    ),
    ("text", {"text_encoder": "deberta"}),
    ("clip", {"text_encoder": "clip", "image_encoder": "clip"}),
    ("memeclip", {"text_encoder": "clip", "image_encoder": "clip", "hidden": 32}),
    ("fakefind", {"image_encoder": "resnet", "hidden": 16, "filters": 4}),
    *((name, {"text_encoder": name}) for name in ("vilt", "blip")),
]


def get_probabilities(model, posts):
    return score_posts([model], posts)[0].probabilities


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_padding_and_batch_size_do_not_change_the_output(
    create_model, create_batch, posts, monkeypatch, name, settings
):
    model = create_model(name, **settings)
    batched = get_probabilities(model, posts)
    monkeypatch.setattr(scoring, "MAX_BATCH_TOKEN_COUNT", 1)
    assert batched == pytest.approx(get_probabilities(model, posts), abs=1e-5)
    assert batched.std(0).max() > 0
    model.train()(create_batch(model)).logits.sum().backward()
    assert model.classifier.weight.grad.any()


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_built_in_models_declare_every_stored_tensor_name(create_model, name, settings):
    model = create_model(name, **settings)
    paths = {name.partition(".")[0] for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert paths <= model.stored_prefixes.keys()


def test_cached_features_equal_computed_ones_and_skip_the_encoder(create_model, posts):
    expected = get_probabilities(create_model("concat", tune_image=True), posts)
    assert get_probabilities(create_model("concat", tune_text=False), posts) == pytest.approx(expected, abs=1e-6)
    model = create_model("concat", tune_text=False)
    for encoder in model.encoders:
        encoder.model.forward = None
    assert get_probabilities(model, posts) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["tmpt", "dime", "jtmo"])
def test_a_batch_with_duplicates_has_the_gradient_of_its_rows(create_model, create_batch, name):
    rows, batched, separate = [0, 1, 2, 5, 0, 1, 3], create_model(name), create_model(name)
    logits = (
        batched(create_batch(batched, rows)).logits,
        torch.cat([separate(create_batch(separate, [row])).logits for row in rows]),
    )
    torch.testing.assert_close(*logits, atol=1e-5, rtol=1e-4)
    for values in logits:
        values[:, 0].sum().backward()
    gradients = ([parameter.grad for parameter in model.parameters()] for model in (batched, separate))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_seeds_share_a_frozen_encoder_and_its_output(create_model, posts, cache):
    resources = SharedResources(cache)
    models = [create_model("concat", resources=resources, seed=seed) for seed in (1, 2)]
    assert models[0].image_branch.encoder.model is models[1].image_branch.encoder.model
    assert models[0].text_encoder.model is not models[1].text_encoder.model
    encoded_counts = []
    models[0].image_branch.encoder.model.register_forward_hook(
        lambda _, __, output: encoded_counts.append(len(output[0]))
    )
    score_posts(models, posts)
    assert encoded_counts == [5]
    assert torch.equal(models[1].classifier.weight, create_model("concat", seed=2).classifier.weight)


@pytest.mark.skipif(not get_half_dtype(), reason="this device does not multiply in 16 bits")
@pytest.mark.parametrize("architecture", ["vit", "siglip"])
def test_mixed_precision_features_are_close_to_exact_ones_and_cached_separately(create_model, posts, architecture):
    models = [create_model("image", image_encoder=architecture, mixed_precision=flag) for flag in (True, False)]
    mixed, exact = (get_probabilities(model, posts) for model in models)
    assert models[0].count_parameters() == models[1].count_parameters()
    assert 0 < abs(mixed - exact).max() < 0.01


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("tmpt", {"image_encoder": "resnet"}, "visual_prompt=false"),
        ("text", {"text_encoder": "vit"}, "not a text encoder"),
        ("image", {"image_encoder": "bert"}, "not an image encoder"),
        ("vilt", {"text_encoder": "bert"}, "not a ViLT"),
    ],
)
def test_an_encoder_of_the_wrong_type_is_rejected(create_model, name, settings, message):
    with pytest.raises(InputError, match=message):
        create_model(name, **settings)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_mixed_precision_on_a_gpu_agrees_with_float32_on_the_cpu(create_model, posts, monkeypatch, name, settings):
    model = create_model(name, mixed_precision=True, **settings)
    assert next(model.parameters()).is_cuda
    mixed = get_probabilities(model, posts)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert mixed == pytest.approx(get_probabilities(create_model(name, **settings), posts), abs=0.03)
