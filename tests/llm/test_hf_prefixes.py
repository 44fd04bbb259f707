"""The `hf:` engine computes a shared prefix once, and that changes no reply."""

import random

import pytest
from transformers import CLIPVisionModel

from stancelab import generate
from stancelab.backend.device import get_device_kind
from stancelab.llm.engines.hf import limits
from stancelab.llm.messages import Message, Request
from stancelab.llm.template import Template
from tests.llm.hf_helpers import CHOICES, create_few_shot_requests, run_requests, summarize_reply


def record_work(model):
    """Return lists that receive the number of images, and of tokens, in each of a LLaVA's forward passes."""
    image_counts, token_counts = [], []
    model.module.model.multi_modal_projector.register_forward_hook(lambda *args: image_counts.append(len(args[2])))
    model.module.get_input_embeddings().register_forward_hook(lambda *args: token_counts.append(args[2].shape[1]))
    return image_counts, token_counts


def set_limits(monkeypatch, row_count, prefill_tokens):
    monkeypatch.setitem(limits.MAX_LIMITS, get_device_kind(), limits.BatchLimits(row_count, 10_000, prefill_tokens))


def create_follow_up(request, **parameters):
    *history, (role, (*parts, text)) = request.messages
    return Request((*history, Message(role, (*parts, f"{text} Which?"))), **parameters)


@pytest.mark.parametrize("prefill_tokens", [0, 1024])
def test_an_image_and_a_shared_prefix_are_computed_once(load_model, images, monkeypatch, prefill_tokens):
    set_limits(monkeypatch, 32, prefill_tokens)
    model = load_model("llava")
    image_counts, token_counts = record_work(model)
    requests = [
        Request.from_prompt("x" * 100 + task, image, max_tokens=1, choices=choices)
        for image in images
        for task, choices in [("a", ()), ("b", ()), ("c", ("y", "z"))]
    ]
    replies = run_requests(model, requests)
    assert sum(image_counts) == len(images)
    assert len(image_counts) == (1 if prefill_tokens else len(images))
    assert sum(token_counts) < 1.4 * len(images) * replies[0].prompt_tokens


@pytest.mark.parametrize("choices", [(), ("y", "z")])
def test_few_shot_examples_are_computed_once_for_a_job_of_many_batches(load_model, images, monkeypatch, choices):
    set_limits(monkeypatch, 2, 300)
    model = load_model("llava")
    image_counts, token_counts = record_work(model)
    examples = create_few_shot_requests(model, images)[0].messages[:-1]
    posts = [Message("user", (images[2]._replace(digest=str(index)), "A")) for index in range(12)]
    requests = [
        Request((*history, post), max_tokens=1, choices=choices) for post in posts for history in (examples, ())
    ]
    few_shot_reply, plain_reply, *_ = run_requests(model, requests)
    assert sum(image_counts) == 2 + len(requests)
    assert sum(token_counts) <= few_shot_reply.prompt_tokens + len(requests) * plain_reply.prompt_tokens


def test_a_follow_up_computes_only_its_own_tokens(load_model, images, monkeypatch):
    set_limits(monkeypatch, 2, 1024)
    model = load_model("llava")
    image_counts, token_counts = record_work(model)
    requests = [Request.from_prompt("x" * 100, image, max_tokens=2) for image in images]
    replies = run_requests(
        model, requests, {request: create_follow_up(request, choices=("y",)) for request in requests}
    )
    assert [reply.text for reply in replies[len(images) :]] == ["y"] * len(images)
    assert sum(image_counts) == len(images)
    assert sum(token_counts) < 1.3 * len(images) * replies[0].prompt_tokens


def test_generate_encodes_an_image_once_for_two_tasks_and_a_follow_up(get_llm_directory, posts_file, monkeypatch):
    image_counts, forward = [], CLIPVisionModel.forward

    def count_images(module, pixel_values, **kwargs):
        image_counts.append(len(pixel_values))
        return forward(module, pixel_values, **kwargs)

    monkeypatch.setattr(CLIPVisionModel, "forward", count_images)
    options = {"prompts": {"rationale": Template("short", "{text} {labels}")}, "max_tokens": 20, "concurrency": 8}
    result = generate(posts_file, f"hf:{get_llm_directory('llava')}", tasks="rationale,caption", **options)
    assert result.follow_ups > 2
    assert sum(image_counts) == 12


@pytest.mark.parametrize(("architecture", "tiles"), [("qwen3_vl", False), ("idefics3", True)])
@pytest.mark.parametrize("seed", range(3))
def test_random_chats_get_the_replies_that_they_get_alone(load_model, images, monkeypatch, architecture, tiles, seed):
    model, rng = load_model(architecture, tiles=tiles), random.Random(seed)
    contents = [("a",), ("a b",), (images[0], "a"), (images[1], "a"), ("a", images[0], images[1], "b")]
    histories = [(), *((Message("user", content), Message("assistant", ("c",))) for content in rng.sample(contents, 2))]

    def create_parameters():
        return {"max_tokens": rng.randint(1, 6), "choices": rng.choice([(), (), CHOICES]), "logprobs": True}

    chats = [(*rng.choice(histories), Message("user", rng.choice(contents))) for _ in range(10)]
    requests = [Request(chat, sample_index=index, **create_parameters()) for index, chat in enumerate(chats)]
    follow_ups = {
        request: create_follow_up(request, sample_index=request.sample_index, **create_parameters())
        for request in requests[::2]
        if not request.choices
    }
    expected = [run_requests(model, [request])[0] for request in [*requests, *follow_ups.values()]]
    set_limits(monkeypatch, rng.randint(2, 6), [0, 200, 2000][seed])
    replies = run_requests(model, requests, follow_ups)
    assert list(map(summarize_reply, replies)) == list(map(summarize_reply, expected))
    for reply, expected_reply in zip(replies, expected, strict=True):
        for (token, logprobs), (_, expected_logprobs) in zip(reply.logprobs, expected_reply.logprobs, strict=True):
            assert logprobs[token] == pytest.approx(expected_logprobs[token], abs=1e-3)
