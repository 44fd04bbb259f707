"""The `hf:` engine against plain transformers, on real small models and through the commands."""

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

from stancelab import InputError, generate, zeroshot
from stancelab.data.images import load_image
from stancelab.llm.engines.hf import decoding
from stancelab.llm.template import Template
from tests.helpers import requires_model

VISION_MODEL, TEXT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_ONLY_TEMPLATE = Template("text_only", "{text}")
TEXTS = ["Say yes.", "Name three colours of the rainbow, in any order that you like.", "Name a fruit.", "Count to 9."]


@requires_model(TEXT_MODEL)
def test_batched_replies_equal_those_of_a_plain_loop(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_STEP_COUNT", 4)
    table = pd.DataFrame({"text": [*TEXTS, "word " * 9000]})
    options = {"prompts": {"rationale": TEXT_ONLY_TEMPLATE}, "max_tokens": 12, "concurrency": 3, "dtype": "float32"}
    result = generate(table, f"hf:{TEXT_MODEL}", **options)
    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=torch.float32, use_kernels=False)
    for text, reply in zip(TEXTS, result.table["rationale"], strict=False):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        token_ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert reply == tokenizer.decode(token_ids, skip_special_tokens=True).strip()
    assert [failure.row for failure in result.failures] == [4]
    assert "maximum length" in result.failures[0].reason


@requires_model(TEXT_MODEL)
def test_sampled_replies_do_not_depend_on_the_batch():
    table = pd.DataFrame({"text": TEXTS[:3]})
    options = {"prompts": {"rationale": TEXT_ONLY_TEMPLATE}, "max_tokens": 6, "temperature": 1, "dtype": "float32"}
    first, second = (
        generate(table, f"hf:{TEXT_MODEL}", concurrency=concurrency, cache=f"cache{concurrency}", **options)
        for concurrency in (1, 3)
    )
    assert first.table.equals(second.table)


@requires_model(TEXT_MODEL)
def test_a_text_model_rejects_images(posts_file):
    with pytest.raises(InputError, match="cannot see images"):
        generate(posts_file, f"hf:{TEXT_MODEL}")


@requires_model(VISION_MODEL)
def test_an_image_is_encoded_once_and_whole_labels_are_scored(posts_file, monkeypatch):
    encoded_pixels, forward = [], Idefics3VisionTransformer.forward

    def record_pixels(*args, **kwargs):
        encoded_pixels.append(kwargs["pixel_values"].cpu())
        return forward(*args, **kwargs)

    monkeypatch.setattr(Idefics3VisionTransformer, "forward", record_pixels)
    table = pd.read_csv(posts_file).tail(1).assign(text="What colour is it? Is that good?")
    options = {"codebook": "multiclimate", "max_tokens": 6, "dtype": "float32"}
    caption_template = Template("control_token", "Is <image> text?")
    prompts = {"rationale": TEXT_ONLY_TEMPLATE, "verdict": TEXT_ONLY_TEMPLATE, "caption": caption_template}
    generated = generate(table, f"hf:{VISION_MODEL}", tasks=list(prompts), prompts=prompts, **options)
    scored = zeroshot(table, f"hf:{VISION_MODEL}", prompt=TEXT_ONLY_TEMPLATE, **options)
    assert (generated.generated, scored.cached, len(encoded_pixels)) == (3, 1, 1)

    processor = AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32, use_kernels=False)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": table["text"].item()}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[load_image(table["image"].item())], return_tensors="pt")
    assert torch.equal(encoded_pixels[0], inputs["pixel_values"][0])
    prompt_ids = inputs["input_ids"][0].tolist()
    reply_ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, len(prompt_ids) :]
    assert generated.table["rationale"].item() == processor.decode(reply_ids, skip_special_tokens=True).strip()

    with torch.no_grad():
        image_features = model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"])
        monkeypatch.setattr(type(model.model), "get_image_features", lambda *args, **kwargs: image_features)

        def compute_likelihood(label):
            label_ids = processor.tokenizer.encode(f" {label}", add_special_tokens=False)
            logits = model(input_ids=torch.tensor([prompt_ids + label_ids]), pixel_values=inputs["pixel_values"]).logits
            return logits[0, len(prompt_ids) - 1 : -1].double().softmax(-1)[range(len(label_ids)), label_ids].prod()

        labels = ("support", "neutral", "oppose")
        likelihoods = torch.stack([compute_likelihood(label) + compute_likelihood(label.title()) for label in labels])
    expected = (likelihoods / likelihoods.sum()).tolist()
    assert scored.table.filter(like="p_").iloc[0].tolist() == pytest.approx(expected, abs=1e-3)
