"""A thinking model's reasoning never becomes a cell or a verdict."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab import generate, zeroshot
from stancelab.llm.messages import REASONING_TAGS, Reply, get_open_reasoning_tag
from tests.helpers import create_posts
from tests.scripted import create_completion, create_error, get_prompt

REASONING = "First guess.\nStance: against"
REASONING_TOKEN_COUNT = 500


def create_thinking_script(*, obeys_switch, has_parser=False, token_count=REASONING_TOKEN_COUNT):
    """Return the script of a vLLM server whose chat template opens `<think>`, unless the switch turns that off."""

    def respond(body):
        if obeys_switch and not body["chat_template_kwargs"]["enable_thinking"]:
            return create_completion("favor") | {"prompt_text": "assistant\n<think>\n\n</think>\n\n"}
        is_cut_off = body["max_tokens"] < token_count
        finish_reason = "length" if is_cut_off else "stop"
        if has_parser:
            completion = create_completion(None if is_cut_off else "favor", finish_reason, reasoning=REASONING)
        elif "structured_outputs" in body:
            completion = create_completion("against")
        else:
            completion = create_completion(REASONING if is_cut_off else f"{REASONING}</think>favor", finish_reason)
        return completion | {"prompt_text": "assistant\n<think>\n" if body.get("return_prompt_text") else None}

    return respond


@given(st.sampled_from(list(REASONING_TAGS.items())), st.booleans(), st.integers(0, 70))
def test_no_prefix_of_a_reply_has_reasoning_in_its_answer(tags, is_opened_by_template, length):
    opening, closing = tags
    prompt = f"user: {opening} in a post\nassistant\n" + (f"{opening}\n" if is_opened_by_template else "")
    tokens = [*([] if is_opened_by_template else [opening]), *REASONING, closing, *" A tram."]
    reply = Reply("llm", get_open_reasoning_tag(prompt) + "".join(tokens[:length]))
    assert reply.answer == "".join(tokens[tokens.index(closing) + 1 : length]).strip()


@pytest.mark.parametrize(
    "script_options", [{"obeys_switch": True}, {"obeys_switch": False}, {"obeys_switch": False, "has_parser": True}]
)
def test_cells_and_verdicts_are_the_answer(server, server_options, script_options):
    server.script = create_thinking_script(**script_options)
    assert zeroshot(create_posts(2), all_rows=True, **server_options).table["prediction"].tolist() == ["favor"] * 2
    assert generate(create_posts(2), tasks="summary", **server_options).table["summary"].tolist() == ["favor"] * 2


@pytest.mark.parametrize("engine", ["vllm", "openai"])
def test_reasoning_that_never_ends_fails_its_row(server, engine):
    respond = create_thinking_script(obeys_switch=False, token_count=10**6)
    server.script = lambda body: respond({"max_tokens": 0} | body)
    result = generate(create_posts(1), f"{engine}:m@{server.url}", tasks="summary")
    assert "cut off" in result.failures[0].reason
    assert not result.table["summary"].fillna("").any()


def test_thinking_can_be_requested_and_is_cached_apart(server, server_options):
    server.script = create_thinking_script(obeys_switch=True)
    for thinking in (False, True):
        assert generate(create_posts(1), tasks="summary", thinking=thinking, **server_options).generated == 1
    sent = [(body["chat_template_kwargs"]["enable_thinking"], body["max_tokens"]) for body in server.bodies]
    assert sent == [(False, 120), (True, 120 + 8192)]


def test_mistral_gets_no_template_arguments(server, server_options):
    message = "chat_template is not supported for Mistral tokenizers."
    server.script = lambda body: (
        create_error(400, message, param="chat_template") if "chat_template_kwargs" in body else "A summary."
    )
    result = generate(create_posts(3), tasks="summary", concurrency=1, **server_options)
    assert (result.generated, len(server.bodies)) == (3, 4)


def test_reply_that_quotes_a_tag_does_not_mark_the_model_as_thinking(server, server_options):
    server.script = lambda body: "<think>" if "<think>" in get_prompt(body) else "favor"
    table = create_posts(2).assign(text=["<think>", "More trams."])
    assert zeroshot(table, all_rows=True, concurrency=1, **server_options).failed == 1
    assert [body["max_tokens"] for body in server.bodies] == [32, 32]
