"""The `hf:` engine against plain transformers, on tiny random models of the real classes."""

import gc
import logging
import weakref
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from stancelab import Annotator
from stancelab.backend.device import describe_device, get_device_kind
from stancelab.cache import Cache
from stancelab.llm.engines.hf import decoding, limits
from stancelab.llm.engines.hf.engine import HFEngine
from stancelab.llm.engines.hf.model import ChatModel
from stancelab.llm.engines.hf.settings import HFSettings
from stancelab.llm.messages import Message, Request
from stancelab.utils.errors import InputError
from tests.helpers import create_posts
from tests.llm import tiny_llms
from tests.llm.hf_helpers import (
    CHOICES,
    TEXTS,
    RecordingJob,
    Reference,
    create_few_shot_requests,
    create_requests,
    run_requests,
    summarize_reply,
)
from tests.llm.launches import VLLM_COMMAND, LaunchLog
from tests.meta_device import use_meta_device

BATCHED_ARCHITECTURES = tiny_llms.TEXT_ARCHITECTURES + tiny_llms.VISION_ARCHITECTURES
ARCHITECTURES = BATCHED_ARCHITECTURES + tiny_llms.FALLBACK_TEXT_ARCHITECTURES + tiny_llms.FALLBACK_VISION_ARCHITECTURES


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_replies_equal_those_of_generate(architecture, load_model, get_llm_directory, images, monkeypatch):
    model, reference = load_model(architecture), Reference(architecture, get_llm_directory(architecture))
    assert model.uses_continuous_batching == (architecture in BATCHED_ARCHITECTURES)
    requests = create_requests(model, images[:2]) + create_few_shot_requests(model, images)
    expected = [reference.generate_reply(request) for request in requests]
    assert len(set(expected)) > 0.7 * len(requests)
    assert list(map(summarize_reply, run_requests(model, requests))) == expected

    # Rows now leave and join the batch, outgrow their spare slots, and split their trees.
    monkeypatch.setattr(decoding, "MAX_STEP_COUNT", 5)
    monkeypatch.setitem(limits.MAX_LIMITS, get_device_kind(), limits.BatchLimits(3, 10_000, 150))
    assert list(map(summarize_reply, run_requests(model, requests))) == expected


def test_images_with_different_tile_counts_equal_generate(load_model, get_llm_directory, images):
    model = load_model("idefics3", tiles=True)
    reference = Reference("idefics3", get_llm_directory("idefics3"), tiles=True)
    requests = [Request.from_prompt(TEXTS[0], image, max_tokens=6) for image in images]
    replies = run_requests(model, requests)
    assert list(map(summarize_reply, replies)) == [reference.generate_reply(request) for request in requests]
    assert replies[0].prompt_tokens != replies[1].prompt_tokens


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_choice_scores_equal_a_forward_pass(architecture, load_model, get_llm_directory, images):
    model, reference = load_model(architecture), Reference(architecture, get_llm_directory(architecture))
    choice_requests = create_requests(model, images[:2], choices=CHOICES, logprobs=True)[::3]
    choice_requests += create_few_shot_requests(model, images, choices=CHOICES, logprobs=True)[1:2]
    replies = run_requests(model, choice_requests + create_requests(model, images[:2]))
    for request, reply in zip(choice_requests, replies, strict=False):
        expected = {choice: reference.score_choice(request, choice) for choice in CHOICES}
        assert reply.logprobs == [(max(expected, key=expected.get), pytest.approx(expected, abs=1e-3))]
        assert reply.text == reply.logprobs[0][0]


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_token_logprobs_equal_a_forward_pass(architecture, load_model, get_llm_directory):
    model, reference = load_model(architecture), Reference(architecture, get_llm_directory(architecture))
    requests = [Request.from_prompt(text, max_tokens=1, logprobs=text != "A") for text in TEXTS]
    for request, reply in zip(requests, run_requests(model, requests), strict=True):
        top = reference.compute_logprobs(request, [0])[0].topk(20)
        tokens = [model.tokenizer.decode([token_id]) for token_id in top.indices.tolist()]
        expected = [(tokens[0], pytest.approx(dict(zip(tokens, top.values.tolist(), strict=True)), abs=1e-3))]
        assert reply.logprobs == (expected if request.logprobs and reply.is_truncated else [])


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_sampled_replies_do_not_depend_on_the_batch(architecture, load_model, monkeypatch):
    model = load_model(architecture)
    requests = [Request.from_prompt("A", max_tokens=12, temperature=1.0, sample_index=index) for index in range(4)]
    requests += [Request.from_prompt("A", max_tokens=12), Request.from_prompt("A", temperature=2.0, choices=CHOICES)]
    batched_replies = run_requests(model, requests)
    monkeypatch.setattr(decoding, "MAX_STEP_COUNT", 5)
    assert batched_replies == [run_requests(model, [request])[0] for request in requests]
    assert len({reply.text for reply in batched_replies}) == len(requests)


@pytest.mark.parametrize("choices", [(), ("a", "b", "c")])
def test_samples_follow_the_tempered_distribution(choices, load_model, get_llm_directory):
    model, reference = load_model("llama"), Reference("llama", get_llm_directory("llama"))
    request = Request.from_prompt("A", max_tokens=1, temperature=0.5, choices=choices)
    replies = run_requests(model, [request._replace(sample_index=index) for index in range(600)])
    if choices:
        scores, texts = torch.tensor([reference.score_choice(request, choice) for choice in choices]), choices
    else:
        scores = reference.compute_logprobs(request, [0])[0]
        texts = [
            "" if token_id in tiny_llms.STOP_IDS else model.tokenizer.decode([token_id], skip_special_tokens=True)
            for token_id in range(len(scores))
        ]
    expected = Counter()
    for text, probability in zip(texts, (scores / 0.5).softmax(0).tolist(), strict=True):
        expected[text] += probability
    counts = Counter(reply.text for reply in replies)
    assert {text: counts[text] / len(replies) for text in expected} == pytest.approx(dict(expected), abs=0.06)


class SyncCounter(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    NAMES = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", None) in self.NAMES
        return function(*args, **kwargs or {})


def test_synchronizations_do_not_grow_with_rows_or_tokens(load_model):
    model = load_model("mistral")
    model.stop_ids = [-1]

    def count_synchronizations(row_count, max_tokens):
        parameters = {"max_tokens": max_tokens, "temperature": 1.0, "logprobs": True}
        requests = [Request.from_prompt(str(row), **parameters) for row in range(row_count)]
        with SyncCounter() as counter:
            run_requests(model, requests + [request._replace(choices=("a", "b")) for request in requests])
        return counter.count

    baseline = count_synchronizations(2, 8)
    assert 0 < baseline == count_synchronizations(20, 8) <= 5
    assert count_synchronizations(2, 48) == baseline + 40 / decoding.SYNC_INTERVAL


def inject_memory_errors(model, should_fail, error=torch.OutOfMemoryError):
    """Raise an out-of-memory error in each forward pass whose input ids satisfy `should_fail`."""

    def check_input(module, args):
        if should_fail(args[0]):
            raise error

    model.module.get_input_embeddings().register_forward_pre_hook(check_input)


@pytest.mark.parametrize(
    ("architecture", "error"),
    [("llama", torch.OutOfMemoryError), ("lfm2", RuntimeError("MPS backend out of memory (MPS allocated: 8.00 GiB)"))],
)
def test_an_out_of_memory_error_halves_the_batch_and_loses_no_reply(architecture, error, load_model, caplog):
    model = load_model(architecture)
    requests = [Request.from_prompt(f"post {index}", max_tokens=8) for index in range(12)]
    requests.append(Request.from_prompt("A", choices=CHOICES))
    expected = run_requests(model, requests)
    inject_memory_errors(model, lambda input_ids: 6 < input_ids.numel() <= 12, error)
    assert run_requests(model, requests) == expected
    assert caplog.text.count("ran out of memory") == 1


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_request_that_never_fits_fails_alone(architecture, load_model):
    model = load_model(architecture)
    requests = [Request.from_prompt(text, max_tokens=4) for text in [*TEXTS, "long " * 60]]
    expected = run_requests(model, requests[:-1])
    inject_memory_errors(model, lambda input_ids: input_ids.shape[1] > 300)
    *replies, failure = run_requests(model, requests)
    assert replies == expected
    assert "out of memory" in failure


def test_batch_limits_follow_the_free_memory(load_model, monkeypatch):
    model = load_model("llama")
    token_bytes = 2 * 2 * 2 * 16 * 4  # Keys and values, layers, key heads, head_dim, float32.
    monkeypatch.setattr(limits, "get_free_memory", lambda: 1000 * token_bytes)
    assert limits.compute_batch_limits(model).cache_tokens == 1000 * limits.CACHE_MEMORY_FRACTION
    row_counts = []
    model.module.lm_head.register_forward_hook(lambda *args: row_counts.append(args[2].shape[1]))
    replies = run_requests(model, [Request.from_prompt(f"post {index:2}", max_tokens=30) for index in range(20)])
    assert max(row_counts) == 600 // (replies[0].prompt_tokens + 30)


def test_invalid_requests_fail_without_affecting_the_others(load_model, images):
    model = load_model("llava")
    model.stop_ids = [-1]
    Path(images[1].path).write_text("not an image")
    requests = [
        Request.from_prompt("Is <image> text?", images[0], max_tokens=2),
        Request.from_prompt("x" * (tiny_llms.CONTEXT_LENGTH - 21)),
        Request.from_prompt("x" * tiny_llms.CONTEXT_LENGTH),
        Request.from_prompt("A", images[1]),
        Request((Message("system", ("A",)), Message("user", ("B",)))),
    ]
    model.processor.chat_template += (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    )
    escaped, truncated, *failures = run_requests(model, requests)
    assert escaped.completion_tokens == 2
    assert (truncated.is_truncated, truncated.total_tokens) == (True, tiny_llms.CONTEXT_LENGTH)
    for failure, expected in zip(failures, ["maximum length is 512", "image 1.png", "No system"], strict=True):
        assert expected in failure


def test_a_text_model_rejects_images(load_model, images):
    with pytest.raises(InputError, match="cannot see images"):
        run_requests(load_model("llama"), [Request.from_prompt("A", images[0])])


def test_leaving_start_frees_the_model(get_llm_directory, caplog):
    llm = HFSettings(name=f"hf:{get_llm_directory('llama')}")
    with Cache("cache") as cache, caplog.at_level(logging.INFO), HFEngine(llm, cache).start() as responder:
        for key in ("0", "1"):
            responder({key: Request.from_prompt("A", max_tokens=2)}, job := RecordingJob(llm))
            assert key in job.replies
        gc.collect()
        weight = weakref.ref(responder.args[0].module.get_input_embeddings().weight)
    assert weight() is None
    assert describe_device() in caplog.text


def test_the_weights_are_freed_before_vllm_starts(get_llm_directory, monkeypatch):
    launch_log, launch_counts, load_module = LaunchLog(monkeypatch), [], ChatModel._load_module

    def record_release(*args):
        module = load_module(*args)
        weakref.finalize(module.lm_head.weight, lambda: launch_counts.append(len(launch_log.read_launches())))
        return module

    monkeypatch.setattr(ChatModel, "_load_module", record_release)
    task_llms = {"summary": f"hf:{get_llm_directory('llama')}", "rationale": "vllm:m"}
    with Annotator(tasks=list(task_llms), task_llms=task_llms, vllm_command=VLLM_COMMAND, max_tokens=2) as annotator:
        annotator.annotate(create_posts(1))
    assert (launch_counts, len(launch_log.read_launches())) == ([0], 1)


def test_a_model_is_loaded_without_hub_kernels(load_model):
    with patch.object(transformers.PreTrainedModel, "set_use_kernels") as set_use_kernels:
        load_model("llama")
    assert set_use_kernels.call_args.args[0] is False


@pytest.mark.parametrize("architecture", ["llama", "llava"])
def test_prefill_and_decoding_mix_no_devices(architecture, load_model, get_llm_directory, images, monkeypatch):
    get_llm_directory(architecture)
    # LLaVA counts its image tokens with a boolean index, which needs values.
    monkeypatch.setattr("transformers.models.llava.modeling_llava.torch_compilable_check", lambda *_: None)
    with use_meta_device(monkeypatch) as checker:
        model = load_model(architecture)
        requests = create_few_shot_requests(model, images, max_tokens=2, temperature=1.0, logprobs=True)[:2]
        replies = run_requests(model, requests, {requests[0]: requests[0]._replace(choices=CHOICES)})
    assert [reply.completion_tokens > 0 for reply in replies] == [True] * 3
    assert "index_copy_" in checker.device_operators
