import json
from pathlib import Path

import pandas as pd
import pytest
from aiohttp import web

from stancelab import generate
from stancelab.cache import Cache
from stancelab.cache.maintenance import iterate_replies
from stancelab.llm.engines.batch import runner as batch_runner
from tests.helpers import create_posts
from tests.scripted import create_completion, create_error, get_prompt

SECRET = "Zq83hTT0pw"
API_KEY = f"team/{SECRET}"
ECHOES = {
    "refusal": lambda: create_completion(None, refusal=f"No, {API_KEY}."),
    "content": lambda: f"You sent {API_KEY}.\nStance: favor",
    "escaped": lambda: web.json_response(text=json.dumps(create_completion(f"{API_KEY}.")).replace("/", "\\/")),
    "tokens": lambda: create_completion("favor", logprobs=[(token, {token: 0}) for token in ("team/", SECRET)]),
    "error": lambda: create_error(400, f"Bad key team%2F{SECRET}", param=API_KEY),
    "fatal": lambda: create_error(401, {"key": API_KEY}),
}


@pytest.mark.parametrize("batch_option", [[], ["--batch"]])
@pytest.mark.parametrize("field", ECHOES)
def test_echoed_key_is_not_stored_or_shown(field, batch_option, posts_file, server, run_command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.setattr(batch_runner, "MAX_UNPROBED_REQUESTS", 12)
    server.models = {"m": f"weights/{API_KEY}"}
    server.script = lambda body: "favor" if "number 9." in get_prompt(body) else ECHOES[field]()
    arguments = ["zeroshot", posts_file, "--llm", f"openai:m@{server.url}", "--cot", "--out", "out.csv", *batch_option]
    _, output, messages = run_command(*arguments)
    assert len(server.bodies) > 1 and SECRET not in output + messages
    for path in filter(Path.is_file, Path().rglob("*")):
        content = pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else path.read_bytes()
        assert SECRET.encode() not in content, path


def test_placeholder_key_does_not_change_a_reply(server, server_options, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    server.script = lambda body: "It is no secret."
    generate(create_posts(1), **server_options)
    with Cache("cache") as cache:
        assert [reply["text"] for _, reply in iterate_replies(cache)] == ["It is no secret."]
