import random
import threading
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stancelab import InputError, load, predict, train
from stancelab.data import images
from stancelab.data.images import ImageFile, load_image
from stancelab.fusion import inference
from stancelab.fusion.inference import score_posts
from stancelab.fusion.inputs import store
from stancelab.fusion.inputs.columns import TokenColumn
from stancelab.fusion.inputs.dataset import Dataset
from stancelab.fusion.inputs.pixels import PixelLoader
from stancelab.fusion.inputs.tokenization import SequenceBuilder, TextInput, TokenSequence
from stancelab.fusion.trainer import Trainer
from tests import tiny

PROCESSORS = {
    "vit": lambda: transformers.ViTImageProcessorPil(),
    "siglip": lambda: transformers.SiglipImageProcessorPil(),
    "clip": lambda: transformers.CLIPImageProcessorPil(),
    "resnet": lambda: transformers.ConvNextImageProcessorPil(size={"shortest_edge": 224}),
}


load_tokenizer = cache(transformers.AutoTokenizer.from_pretrained)


def create_dataset(token_ids):
    return Dataset({"text": TokenColumn([TokenSequence(tuple(ids), 1) for ids in token_ids], 0)}, len(token_ids))


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=9), min_size=1, max_size=200), st.integers(1, 16))
def test_batches_contain_every_row_once_within_their_limits(token_ids, batch_size):
    dataset = create_dataset(token_ids)
    inference_batches = dataset.create_inference_batches(batch_size, 40)
    for batches in dataset.create_training_batches(batch_size, random.Random(0)), inference_batches:
        assert sorted(row for rows in batches for row in rows) == list(range(len(token_ids)))
        assert max(map(len, batches)) <= batch_size
    assert all(len(rows) * max(len(token_ids[row]) for row in rows) <= 40 for rows in inference_batches)


def test_duplicates_share_a_batch_but_never_fill_it():
    dataset = create_dataset([[index // 2 if index < 200 else -1] for index in range(240)])
    batches = dataset.create_training_batches(8, random.Random(0))
    distinct_counts = [len({dataset.sequences[row] for row in rows}) for rows in batches]
    assert 2 <= min(distinct_counts) <= max(distinct_counts) <= 4


@pytest.mark.parametrize("processor_name", PROCESSORS)
@pytest.mark.parametrize(
    ("size", "max_image_size", "tolerance"),
    [((448, 252), None, 1e-6), ((1280, 720), 1024, 1e-6), ((1280, 720), None, 0.02)],
)
def test_pixels_equal_those_of_the_image_processor(processor_name, size, max_image_size, tolerance):
    noise = np.random.default_rng(0).integers(0, 256, (18, 32, 3), np.uint8)
    Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).save("a.jpg")
    processor = PROCESSORS[processor_name]()
    loader = PixelLoader(processor, Path(), max_image_size)
    loader.load([ImageFile("a.jpg", "a")])
    expected = processor(load_image("a.jpg"), return_tensors="pt")["pixel_values"]
    assert (loader.normalize(loader.store["a"][None]).cpu() - expected).abs().mean() < tolerance


@pytest.mark.parametrize("name", ["tmpt", "concat"])
def test_training_and_prediction_decode_each_image_once_in_other_threads(posts_file, tiny_settings, monkeypatch, name):
    calls, open_image = [], images._open_image
    monkeypatch.setattr(
        images, "_open_image", lambda path: calls.append((path, threading.current_thread())) or open_image(path)
    )
    run = train(posts_file, name, seeds=[1, 2], settings=tiny_settings | {"epochs": 2})
    training_counts, training_threads = Counter(path for path, _ in calls), {thread for _, thread in calls}
    assert len(training_counts) == 12
    # A frozen encoder's three test images are decoded again, to time the model on new posts.
    assert sorted(training_counts.values()) == [1] * 9 + [1 if name == "tmpt" else 2] * 3
    assert threading.current_thread() not in training_threads
    calls.clear()
    predict(run, posts_file, cache="empty")
    assert len(calls) == 12


@pytest.mark.parametrize("name", ["tmpt", "concat", "auto"])
@pytest.mark.parametrize("row", [0, 11])
def test_a_broken_image_is_reported_before_training(posts_file, tiny_default_encoders, monkeypatch, name, row):
    Path(f"images/{row}.png").write_bytes(Path(f"images/{row}.png").read_bytes()[:60])
    monkeypatch.delattr(Trainer, "run_epoch")
    with pytest.raises(InputError, match=rf"\(id p{row}\): image .*{row}.png"):
        train(posts_file, name)


@pytest.mark.parametrize("name", ["tmpt", "concat"])
def test_streaming_in_chunks_from_a_file_changes_no_output(create_model, posts, monkeypatch, name):
    (expected,) = score_posts([create_model(name)], posts, feature_count=5)
    monkeypatch.setattr(store, "MAX_RESIDENT_BYTES", {"cpu": 0, "gpu": 0})
    monkeypatch.setattr(inference, "CHUNK_SIZE", 4)
    (streamed,) = score_posts([create_model(name)], posts, feature_count=5)
    assert streamed.probabilities == pytest.approx(expected.probabilities, abs=1e-6)
    assert streamed.features == pytest.approx(expected.features, abs=1e-5)
    assert len(streamed.features) == 5


def test_a_store_spills_the_tensors_past_its_limit(monkeypatch):
    monkeypatch.setattr(store, "MAX_RESIDENT_BYTES", {"cpu": 40, "gpu": 40})
    tensors, tensor_store = torch.randn(6, 2, 4).half(), store.TensorStore(Path())
    for start in (0, 2, 4):
        tensor_store.update(range(start, start + 2), tensors[start : start + 2])
        assert torch.equal(tensor_store[start].cpu(), tensors[start])
    assert torch.equal(torch.stack([tensor_store[index] for index in range(6)]).cpu(), tensors)
    assert tensor_store._file.seek(0, 2) == 64


def test_truncation_keeps_the_prompt_the_post_and_the_verdict(create_model):
    model = create_model("tmpt", ["rationale"], max_tokens=32)

    def get_tokens(text):
        posts = load(tiny.create_table(1).assign(text=text, rationale="one " * 100 + "stance: favor"))
        ((sequence,),) = model.create_dataset(model.read_posts(posts)).sequences
        return model.text_encoder.builder.tokenizer.convert_ids_to_tokens(list(sequence.ids))

    assert " ".join(get_tokens("two three")[:12]) == "[CLS] the stance on trams is : [SEP] two three [SEP] one"
    for tokens in map(get_tokens, ("two three", "two " * 100, "a [SEP] b")):
        assert (len(tokens), tokens.count("[SEP]"), tokens[-4:]) == (32, 3, ["stance", ":", "favor", "[SEP]"])


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
@given(
    pieces=st.lists(st.sampled_from(["one ", "yes.", "x", "y" * 99, " " * 700, "\n", "é", "[SEP]"]), min_size=1),
    max_length=st.integers(8, 64),
)
def test_cutting_a_long_text_changes_no_token(encoders, architecture, pieces, max_length):
    text = "two " + ("".join(pieces) * 5000)[:5000] + " three"
    inputs = [TextInput("trams", text), TextInput("", "one", {"rationale": text}), TextInput("", "", {"caption": text})]
    cutting_builder, whole_builder = (SequenceBuilder(load_tokenizer(encoders(architecture)), max_length) for _ in "ab")
    whole_builder._tokenize_ends = lambda text, window_length: whole_builder._call_tokenizer([text])[0]
    assert cutting_builder.build_sequences(inputs) == whole_builder.build_sequences(inputs)


def test_the_middle_of_a_long_text_is_not_tokenized(encoders):
    builder = SequenceBuilder(load_tokenizer(encoders("bert")), 256)
    assert 256 < len(builder.tokenize("one two " * 120_000)) < 2000
