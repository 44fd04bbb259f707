"""Each head against its paper's equations, computed in NumPy from the output of unmodified transformers models."""

import numpy as np
import pytest
import torch
from scipy.special import erf, softmax
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from stancelab.data.images import load_image
from stancelab.fusion.module import Post
from tests import tiny

POST = tiny.create_table(6).iloc[0]


def to_numpy(tensor):
    return tensor.detach().cpu().double().numpy()


def apply_linear(layer, x):
    return x @ to_numpy(layer.weight).T + to_numpy(layer.bias)


@pytest.fixture
def encode_text(tiny_settings):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(tiny_settings["text_encoder"]),
        AutoModel.from_pretrained(tiny_settings["text_encoder"]),
    )
    return lambda *texts: to_numpy(model(**tokenizer(*texts, return_tensors="pt")).last_hidden_state[0, 0])


@pytest.fixture
def encode_image(tiny_settings):
    processor = AutoImageProcessor.from_pretrained(tiny_settings["image_encoder"], backend="pil")
    model = AutoModel.from_pretrained(tiny_settings["image_encoder"])

    def encode(prompts=()):
        states = model.embeddings(processor(load_image("images/0.png"), return_tensors="pt")["pixel_values"])
        for index, layer in enumerate(model.layers):
            if index < len(prompts):
                states = torch.cat([states[:, :1], prompts[index][None].cpu(), states[:, -16:]], 1)
            states = layer(states)
        return to_numpy(model.layernorm(states)[0, 0])

    return encode


def find_updated_tensors(model, loss):
    """Return the names of the parameters for which `loss` has a nonzero gradient."""
    model.zero_grad()
    loss.backward(retain_graph=True)
    return {name for name, weight in model.named_parameters() if weight.grad is not None and weight.grad.any()}


@pytest.mark.parametrize(("depth", "layers"), [("shallow", 1), ("deep", 2)])
def test_tmpt(create_model, create_batch, encode_text, encode_image, depth, layers):
    model = create_model("tmpt", columns=["rationale"], visual_depth=depth)
    prompts = model.prompts["visual"].weight
    assert prompts.shape == (2, layers, 7, 32)
    text = apply_linear(model.text_dense, encode_text("The stance on trams is:", f"{POST.text} [SEP] {POST.rationale}"))
    image = apply_linear(model.image_dense, encode_image(prompts[1]))
    h = np.r_[text, image]
    assert to_numpy(model(create_batch(model)).logits[0]) == pytest.approx(
        apply_linear(model.classifier, np.maximum(h, 0.01 * h)), abs=1e-5
    )


def test_tmpt_trains_bert_and_the_targets_own_prompt_but_not_vit(create_model, create_batch):
    model = create_model("tmpt")
    updated = find_updated_tensors(model, model(create_batch(model, [0])).logits[0, 0])
    assert {name.split(".")[0] for name in updated} == {
        "text_encoder",
        "prompts",
        "text_dense",
        "image_dense",
        "classifier",
    }
    assert model.prompts["visual"].weight.grad.flatten(1).any(1).tolist() == [False, True]
    assert not any(name.startswith("sight.tower") for name in model.get_trainable_state_dict())


def test_tmpt_gives_an_unseen_target_the_mean_prompt(create_model):
    model = create_model("tmpt")
    prompts = model.prompts["visual"]
    batch = model.create_dataset([Post("one", "boats", None, {})]).collate([0])
    assert torch.equal(prompts(batch["target"])[0], prompts.weight.mean(0))


def test_tmpt_starts_a_prompt_from_its_targets_image(create_model, tiny_settings, posts_file):
    model = create_model("tmpt", target_pictures={"cars": "images/3.png"}, visual_tokens=4)
    processor, original = (
        loader.from_pretrained(tiny_settings["image_encoder"]) for loader in (AutoImageProcessor, AutoModel)
    )
    patches = original.embeddings(processor(load_image("images/3.png"), return_tensors="pt")["pixel_values"])[0, 1:]
    assert to_numpy(model.prompts["visual"].weight[0, 0]) == pytest.approx(
        to_numpy(patches).reshape(4, 4, 32).mean(1), abs=1e-5
    )


def test_a_soft_prompt_starts_as_the_words_and_learns_over_a_frozen_encoder(create_model, create_batch):
    hard, soft = create_model("tmpt"), create_model("tmpt", soft_prompt=True, tune_text=False)
    assert to_numpy(soft.encode_text(create_batch(soft))) == pytest.approx(
        to_numpy(hard.encode_text(create_batch(hard))), abs=1e-5
    )
    assert find_updated_tensors(soft, soft.encode_text(create_batch(soft))[0, 0]) == {"prompts.text.weight"}


def apply_fuse_block(block, first, second):
    """A post-norm Transformer layer with four heads and GELU over two tokens, then their mean."""

    def apply_layer_norm(layer, x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * to_numpy(
            layer.weight
        ) + to_numpy(layer.bias)

    x, layer = apply_linear(block.embed, np.stack([first, second]) * 512**0.5), block.layers[0]
    projected = x @ to_numpy(layer.self_attn.in_proj_weight).T + to_numpy(layer.self_attn.in_proj_bias)
    q, k, v = projected.reshape(2, 3, 4, 64).transpose(1, 2, 0, 3)
    attended = (softmax(q @ k.transpose(0, 2, 1) / 8, -1) @ v).transpose(1, 0, 2).reshape(2, 256)
    x = apply_layer_norm(layer.norm1, x + apply_linear(layer.self_attn.out_proj, attended))
    hidden = apply_linear(layer.linear1, x)
    return apply_layer_norm(layer.norm2, x + apply_linear(layer.linear2, hidden * (1 + erf(hidden / 2**0.5)) / 2)).mean(
        0
    )


def test_dime(create_model, create_batch, encode_text, encode_image):
    model = create_model("dime", columns=["rationale"], margin=5, temperature=0.5)
    projected = [
        apply_linear(model.text_projection, encode_text("The stance on trams is:")),
        apply_linear(model.text_projection, encode_text("trams", f"{POST.text} [SEP] {POST.rationale}")),
        to_numpy(model.random_vector[0]),
        apply_linear(model.image_projection, encode_image()),
    ]
    e_p, e_t, e_r, e_v = (vector / np.linalg.norm(vector) for vector in projected)
    textual, visual, aligned = (
        (
            apply_fuse_block(expert.textual, e_p, e_t),
            apply_fuse_block(expert.visual, e_r, e_v),
            apply_fuse_block(expert.both, e_t, e_v),
        )
        for expert in model.experts.values()
    )

    def get_distance(a, b):
        return np.linalg.norm(a - b)

    def get_cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    losses = {
        "textual": max(0, 5 + get_distance(textual[2], textual[0]) - get_distance(textual[2], textual[1])),
        "visual": max(0, 5 + get_distance(visual[2], visual[1]) - get_distance(visual[2], visual[0])),
        "alignment": 2 - get_cosine(aligned[2], aligned[0]) - get_cosine(aligned[2], aligned[1]),
    }
    gates = softmax(apply_linear(model.gate[2], np.maximum(0, apply_linear(model.gate[0], np.r_[e_t, e_v]))) / 0.5)
    output = model(create_batch(model, [0]))
    assert {name: loss.item() for name, loss in output.losses.items()} == pytest.approx(losses, abs=1e-3)
    assert [gate.item() for gate in output.details.values()] == pytest.approx(gates, abs=1e-5)
    assert to_numpy(output.logits[0]) == pytest.approx(
        apply_linear(model.classifier, gates @ [textual[0], visual[1], aligned[2]]), abs=1e-4
    )


def test_each_of_dimes_losses_updates_its_own_expert(create_model, create_batch):
    model = create_model("dime", margin=5)
    for expert_name, loss in model(create_batch(model)).losses.items():
        updated = find_updated_tensors(model, loss)
        assert {name.split(".")[1] for name in updated if name.startswith("experts")} == {expert_name}
        assert {name.split(".")[0] for name in updated} == {
            "text_encoder",
            "image_branch",
            "text_projection",
            "image_projection",
            "experts",
        }
    model = create_model("dime", alignment=False)
    assert list(model(create_batch(model)).details) == ["gate_textual", "gate_visual"]


def test_dime_skips_six_fuse_blocks_at_inference(create_model, create_batch):
    model, calls = create_model("dime"), []
    for expert in model.experts.values():
        for block in expert.values():
            block.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    expected = model(create_batch(model)).logits
    with torch.no_grad():
        torch.testing.assert_close(model(create_batch(model)).logits, expected, atol=1e-4, rtol=1e-4)
    assert (calls.count(True), calls.count(False)) == (9, 3)


def test_dimes_random_vector_is_drawn_only_in_training(create_model, create_batch):
    model = create_model("dime")
    assert torch.equal(model.encode(create_batch(model))[2], model.encode(create_batch(model))[2])
    assert not torch.equal(model.train().encode(create_batch(model))[2], model.encode(create_batch(model))[2])


@pytest.mark.parametrize("fusion", [True, False])
def test_jtmo(create_model, create_batch, encode_text, encode_image, fusion):
    model = create_model("jtmo", columns=["summary", "caption"], fusion=fusion)
    vectors = [
        encode_text("The stance on trams is:", f"{POST.text} [SEP] {POST.summary}"),
        encode_image(),
        encode_text(POST.text, POST.caption),
    ]
    fused = np.concatenate(
        [apply_linear(*pair) for pair in zip(model.projections, vectors, strict=True)] if fusion else vectors
    )
    assert len(fused) == (3 * 512 if fusion else 3 * 32)
    assert to_numpy(model(create_batch(model)).logits[0]) == pytest.approx(
        apply_linear(model.classifier, fused), abs=1e-5
    )
    updated = {name.split(".")[0] for name in find_updated_tensors(model, model(create_batch(model, [0])).logits[0, 0])}
    assert updated == {"text_encoder", "classifier"} | ({"projections"} if fusion else set())


def test_concat(create_model, create_batch, encode_text, encode_image):
    model = create_model("concat", columns=[])
    expected = apply_linear(model.classifier, np.r_[encode_text("The stance on trams is:", POST.text), encode_image()])
    assert to_numpy(model(create_batch(model)).logits[0]) == pytest.approx(expected, abs=1e-5)
    assert "image_branch.placeholder" in find_updated_tensors(model, model(create_batch(model, [5])).logits[0, 0])
