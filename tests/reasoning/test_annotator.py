import asyncio
import os
import signal
from pathlib import Path

import pytest

from stancelab import Annotator, EngineError, InputError
from tests.helpers import create_posts, wait_until
from tests.llm.launches import VLLM_COMMAND, LaunchLog
from tests.scripted import create_error, get_prompt


@pytest.fixture
def launch_log(monkeypatch):
    return LaunchLog(monkeypatch)


def test_annotate_returns_the_table_with_new_columns(server_options):
    table = create_posts(3).set_axis(["a", "b", "c"])
    with Annotator(tasks="rationale,summary", **server_options) as annotator:
        annotated = annotator.annotate(table)
    assert annotated["text"].equals(table["text"]) and "rationale" not in table
    assert set(annotated["rationale"]) == set(annotated["summary"]) == {"Stance: favor"}
    assert (annotator.stats_.generated, annotator.stats_.tokens.prompt_tokens) == (6, 600)


def test_failures_are_reported_in_stats_and_logged(server_options, server, caplog):
    server.script = lambda body: create_error(400, "too long") if "post 1." in get_prompt(body) else "ok"
    with Annotator(**server_options) as annotator:
        assert annotator.annotate(create_posts(3))["rationale"].isna().tolist() == [False, True, False]
    assert [(failure.row, failure.reason) for failure in annotator.stats_.failures] == [(1, "HTTP 400: too long")]
    assert "1 cell(s) failed" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"llm": "vllm:m", "tasks": "rational"}, "Did you mean 'rationale'"),
        ({"llm": "vllm:m", "tasks": ""}, "at least one of rationale, summary"),
        ({"llm": "vllm:m", "prompts": {"summary": "prompt.txt"}}, "'summary', which is not in --tasks"),
        ({"tasks": "rationale,summary", "task_llms": {"summary": "vllm:m"}}, "rationale has no LLM"),
    ],
)
def test_invalid_arguments_are_reported_by_the_constructor(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Annotator(**arguments)
    assert not Path("cache").exists()


def test_server_keeps_running_between_calls_until_close(launch_log):
    with Annotator("vllm:m", vllm_command=VLLM_COMMAND) as annotator:
        assert launch_log.get_running_states() == []
        annotator.annotate(create_posts(2))
        annotator.annotate(create_posts(5))
        assert (annotator.stats_.cached, annotator.stats_.generated) == (2, 3)
        assert launch_log.get_running_states() == [True]
    assert launch_log.get_running_states() == [False]

    annotator.annotate(create_posts(5))
    assert launch_log.get_running_states() == [False], "A fully cached call must not start a server."
    annotator.annotate(create_posts(6))
    assert launch_log.get_running_states() == [False, True]
    annotator.close()
    assert launch_log.get_running_states() == [False, False] and not list(Path("cache").glob("*.log"))


def test_local_engine_is_unloaded_before_another_is_loaded(launch_log, monkeypatch):
    from stancelab.llm.engines.vllm import server as vllm_server

    def record_running_states():
        states_before_launches.append(launch_log.get_running_states())
        return find_free_port()

    states_before_launches, find_free_port = [], vllm_server._find_free_port
    monkeypatch.setattr(vllm_server, "_find_free_port", record_running_states)
    task_llms = {"rationale": "vllm:first", "summary": "vllm:second"}
    with Annotator(tasks=list(task_llms), task_llms=task_llms, vllm_command=VLLM_COMMAND) as annotator:
        annotator.annotate(create_posts(2))
        assert launch_log.get_running_states() == [False, True]
    assert states_before_launches == [[], [False]]


def test_remote_engine_does_not_unload_the_local_one(launch_log, server):
    task_llms = {"summary": f"openai:m@{server.url}"}
    with Annotator("vllm:m", "rationale,summary", task_llms=task_llms, vllm_command=VLLM_COMMAND) as annotator:
        annotator.annotate(create_posts(1))
        annotator.annotate(create_posts(2))
        assert (launch_log.get_running_states(), len(server.bodies)) == ([True], 2)


def test_server_that_died_is_restarted_after_the_error(launch_log):
    with Annotator("vllm:m", vllm_command=VLLM_COMMAND, attempts=1) as annotator:
        annotator.annotate(create_posts(1))
        (launch,) = launch_log.read_launches()
        os.kill(launch["pid"], signal.SIGKILL)
        wait_until(lambda: os.waitid(os.P_PID, launch["pid"], os.WEXITED | os.WNOHANG | os.WNOWAIT))
        with pytest.raises(EngineError, match="killed during the job"):
            annotator.annotate(create_posts(2))
        assert len(list(Path("cache").glob("vllm-*.log"))) == 1
        assert annotator.annotate(create_posts(2))["rationale"].notna().all()


def test_annotator_works_inside_a_running_event_loop(launch_log):
    async def run_notebook_cells():
        with Annotator("vllm:m", vllm_command=VLLM_COMMAND) as annotator:
            annotator.annotate(create_posts(1))
            await asyncio.sleep(0)
            return annotator.annotate(create_posts(2))

    assert asyncio.run(run_notebook_cells())["rationale"].notna().all()
    assert launch_log.get_running_states() == [False]


def test_hf_model_is_loaded_once_and_again_when_its_weights_change(monkeypatch):
    from stancelab.llm.engines.hf import model
    from tests.llm.tiny_llms import save_tiny_llm

    class RecordedChatModel(model.ChatModel):
        def __init__(self, *arguments):
            events.append("load")
            super().__init__(*arguments)

        def close(self):
            events.append("close")
            super().close()

    events = []
    monkeypatch.setattr(model, "ChatModel", RecordedChatModel)
    save_tiny_llm("llama", Path("tiny"))
    with Annotator("hf:tiny", "summary", max_tokens=4) as annotator:
        for row_count in (1, 3):
            annotator.annotate(create_posts(row_count))
        assert (events, annotator.stats_.cached, annotator.stats_.generated) == (["load"], 1, 2)
        Path("tiny/revision.txt").write_text("2")
        annotator.annotate(create_posts(1))
    assert events == ["load", "close", "load", "close"]
