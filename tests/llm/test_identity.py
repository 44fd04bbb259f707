import json
from pathlib import Path
from typing import NamedTuple

import pytest

from stancelab import EngineError, generate
from stancelab.cache import Cache, export_cache, import_cache
from stancelab.llm.cache_keys import compute_cache_key
from stancelab.llm.engines.hf import engine as hf_engine
from stancelab.llm.loader import EngineLoader
from stancelab.llm.messages import Reply, Request
from stancelab.llm.runner import CachedJob
from stancelab.llm.settings import LLM
from stancelab.utils.files import compute_digest
from tests.helpers import create_posts
from tests.scripted import Server

REQUESTS = [Request.from_prompt("first"), Request.from_prompt("second")]


@pytest.fixture
def cache():
    with Cache("cache") as opened_cache:
        yield opened_cache


@pytest.fixture
def servers():
    """Two servers that report one name and no `root`."""
    with Server(lambda body: "one", {"m": None}) as first, Server(lambda body: "two", {"m": None}) as second:
        yield first, second


def store_replies(cache, identity):
    for request in REQUESTS:
        key = compute_cache_key(request, compute_digest(identity), 1024)
        cache.replies.put_json(key, Reply("any", "released").to_dict())


def fetch_text(cache, request, **settings):
    job = CachedJob(LLM(**settings), cache)
    key = job.add_request(request)
    job.run(EngineLoader())
    return job.get_reply(key).text


def generate_summary(llm, urls, **options):
    return generate(create_posts(1), llm, tasks="summary", base_url=urls, **options).table["summary"].item()


@pytest.mark.parametrize("llm", ["vllm:m", "openai:m"])
def test_servers_without_a_root_do_not_share_replies(servers, llm):
    assert [generate_summary(llm, server.url) for server in servers] == ["one", "two"]
    for server in servers:
        server.__exit__()
    export_cache("replies.gz")
    import_cache("replies.gz", "imported")
    for cache in ("cache", "imported"):
        assert [generate_summary(llm, server.url, cache=cache) for server in servers] == ["one", "two"]


def test_unreachable_server_keeps_its_own_root():
    with Server(lambda body: "one", {"m": "a"}) as first, Server(lambda body: "two", {"m": "b"}) as second:
        assert [generate_summary("vllm:m", server.url) for server in (first, second)] == ["one", "two"]
    assert generate_summary("vllm:m", first.url) == "one"


def test_adding_and_reordering_replicas_keeps_the_replies(servers):
    first, second = (server.url for server in servers)
    assert [generate_summary("vllm:m", urls) for urls in ([first], [first, second], [second, first])] == ["one"] * 3
    assert sum(len(server.bodies) for server in servers) == 1


def test_released_reply_belongs_to_the_first_server_that_requests_it(cache, servers):
    store_replies(cache, {"engine": "vllm", "model": "m", "launch": [], "provider": "localhost/v1"})
    cache.metadata.put_json("identity:vllm:m", {"provider": "localhost/v1"})
    with Server() as stopped:
        pass
    assert fetch_text(cache, REQUESTS[0], name="vllm:m", base_url=stopped.url) == "released"
    first, second = ({"name": "vllm:m", "base_url": server.url} for server in servers)
    for _ in range(2):
        assert [fetch_text(cache, REQUESTS[0], **settings) for settings in (first, second)] == ["released", "two"]
        assert [fetch_text(cache, REQUESTS[1], **settings) for settings in (second, first)] == ["released", "one"]
    with pytest.raises(EngineError, match="Cannot reach"):
        fetch_text(cache, REQUESTS[0], name="vllm:m", base_url=stopped.url)


def test_hf_key_has_the_resolved_precision(cache, monkeypatch):
    def create_job(has_gpu, **settings):
        monkeypatch.setattr(hf_engine, "_is_gpu_available", lambda: has_gpu)
        return CachedJob(LLM(name="hf:model", **settings), cache)

    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"text_config": {"torch_dtype": "bfloat16"}}))
    cpu_job, gpu_job = create_job(False), create_job(True)
    assert cpu_job.identity == create_job(True, dtype="float32").identity != gpu_job.identity
    assert gpu_job.identity == create_job(False, dtype="bfloat16").identity == create_job(False, ray="auto").identity

    store_replies(cache, cpu_job.engine.get_identity() | {"dtype": "auto"})
    cpu_job.add_requests(REQUESTS)
    cpu_job.run(EngineLoader())
    for job, cached_count in ((create_job(False), 2), (create_job(True), 0)):
        job.add_requests(REQUESTS)
        assert job.cached_count == cached_count


def test_new_request_field_changes_the_key_only_if_it_is_set():
    class ExtendedRequest(NamedTuple):
        messages: tuple
        top_k: int = 0
        max_tokens: int = 256
        temperature: float = 0.0
        sample_index: int = 0
        choices: tuple = ()
        logprobs: bool = False
        min_tokens: int = 0

    requests = [ExtendedRequest(REQUESTS[0].messages, **fields) for fields in ({}, {"top_k": 5}, {"min_tokens": 5})]
    keys = [compute_cache_key(request, "identity", 1024) for request in requests]
    assert keys[0] == compute_cache_key(REQUESTS[0], "identity", 1024) and len(set(keys)) == 3
