import pytest
from PIL import Image

from stancelab.cache import Cache
from stancelab.data.images import ImageFile
from stancelab.llm.loader import EngineLoader
from stancelab.llm.messages import Message, Reply, Request
from stancelab.llm.runner import CachedJob
from stancelab.llm.settings import LLM


@pytest.fixture
def cache():
    with Cache("cache") as opened_cache:
        yield opened_cache


@pytest.mark.parametrize(
    ("settings", "expected_keys"),
    [
        (
            {"name": "vllm:m", "vllm_args": "--seed=1 -tp 2"},
            ["66a074cc6b026484a36cc59a96556995", "7ace84c4110dedc543f862440facbdfe"],
        ),
        (
            {"name": "openai:m", "detail": "low", "image_size": 512},
            ["796f96dc9891a7fbcee80eadcef03806", "8ad702b9b01ed51686873a288edb9bff"],
        ),
    ],
)
def test_cache_keys_are_stable(cache, settings, expected_keys):
    decoding = {"max_tokens": 32, "temperature": 0.7, "sample_index": 2, "choices": ("a", "b"), "logprobs": True}
    requests = [Request.from_prompt("Hi"), Request.from_prompt("Hé", ImageFile("a.png", "abc"), **decoding)]
    job = CachedJob(LLM(**settings), cache)
    assert [job.add_request(request) for request in requests] == expected_keys


def test_stored_reply_keys_are_stable():
    stored = {"llm": "hf:m", "text": "a", "cut_off": True, "prompt_tokens": 1, "completion_tokens": 2, "tail": []}
    assert Reply.from_dict(stored) == Reply("hf:m", "a", True, 1, 2, [])
    assert Reply.from_dict(stored).to_dict() == stored


def test_every_role_and_part_of_a_chat_affects_its_key(cache):
    image, other_image = ImageFile("a.png", "abc"), ImageFile("a.png", "def")
    chats = [
        [Message("user", ("q",))],
        [Message("system", ("q",))],
        [Message("user", ("p", "q"))],
        [Message("user", (image, "q"))],
        [Message("user", ("q", image))],
        [Message("user", (image, "p")), Message("user", ("q",))],
        [Message("user", (other_image, "p")), Message("user", ("q",))],
        [Message("assistant", (image, "p")), Message("user", ("q",))],
    ]
    job = CachedJob(LLM(name="vllm:m"), cache)
    requests = [Request(tuple(messages)) for messages in chats]
    keys = [job.add_request(request) for request in requests]
    assert len(set(keys)) == len(chats)
    assert [job.add_request(request.with_image_paths({"abc": "b", "def": "c"})) for request in requests] == keys


def test_chat_with_several_turns_is_sent_and_cached(cache, server):
    Image.new("RGB", (8, 8)).save("a.png")
    example = Message("user", (ImageFile("a.png", "abc"), "example")), Message("assistant", ("favor",))
    request = Request((*example, Message("user", ("post <image>",))))
    for expected_counts in [(1, 0), (0, 1)]:
        job = CachedJob(LLM(name="vllm:m", base_url=server.url), cache)
        key = job.add_request(request)
        job.run(EngineLoader())
        assert (job.generated_count, job.cached_count) == expected_counts
        assert job.get_reply(key).text == "Stance: favor"
    ((first, second, third),) = [body["messages"] for body in server.bodies]
    assert [part["type"] for part in first["content"]] == ["image_url", "text"]
    assert second == {"role": "assistant", "content": "favor"}
    assert third == {"role": "user", "content": "post <\u200bimage>"}
