import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

from stancelab import LLM, Annotator, EngineError, generate, zeroshot
from stancelab.llm.engines.vllm.server import run_server
from stancelab.utils import errors
from tests.helpers import create_posts, wait_until
from tests.llm.launches import VLLM_COMMAND, LaunchLog


def write_program(script):
    path = Path("fake-vllm").absolute()
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_server_starts_only_for_cache_misses_and_always_stops(monkeypatch):
    def count_generated(vllm_args):
        return generate(create_posts(3), "vllm:m", vllm_command=VLLM_COMMAND, vllm_args=vllm_args).generated

    launch_log = LaunchLog(monkeypatch)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-a-real-key")
    assert count_generated("--dtype half --seed 1") == 3
    assert count_generated("--seed=1 --gpu-memory-utilization 0.5 --dtype half") == 0
    assert count_generated("--dtype float32 --seed 1") == 3
    assert launch_log.get_running_states() == [False, False]
    launch = launch_log.read_launches()[0]
    assert (launch["host"], launch["api_key"]) == ("127.0.0.1", None)
    assert launch["arguments"][:4] == ["--generation-config", "vllm", "--max-model-len", "8192"]
    assert launch["arguments"][-4:] == ["--dtype", "half", "--seed", "1"]


def test_server_restarts_only_for_a_request_that_it_cannot_hold(monkeypatch):
    """The model's limit is below 20,480 tokens, so the second start fails, and the third lets vLLM choose."""
    launch_log = LaunchLog(monkeypatch)
    error = "ValueError: User-specified max_model_len (20480) is greater than the derived max_model_len"
    command = write_program(f'case "$*" in *20480*) echo "{error}"; exit 1;; esac\nexec {VLLM_COMMAND} "$@"')
    with Annotator("vllm:m", "summary", vllm_command=command) as annotator:
        for word_count in (10, 1000, 3000, 20):
            annotator.annotate(pd.DataFrame({"text": ["word " * word_count], "target": "t"}))
            assert annotator.stats_.generated == 1
    assert [launch["arguments"][3] for launch in launch_log.read_launches()] == ["8192", "auto"]
    assert launch_log.get_running_states() == [False, False]


def test_server_that_dies_during_a_job_reports_its_cause_and_its_log(monkeypatch):
    launch_log = LaunchLog(monkeypatch)
    command = write_program(f'echo "torch.OutOfMemoryError: CUDA out of memory."\nexec {VLLM_COMMAND} "$@"')
    with Annotator("vllm:m", "summary", vllm_command=command) as annotator:
        annotator.annotate(create_posts(1))
        server = psutil.Process(launch_log.read_launches()[0]["pid"])
        server.terminate()
        wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE)
        with pytest.raises(EngineError, match=r"exited during the job:\n.*out of memory.\n.*does not fit") as error:
            annotator.annotate(create_posts(2))
    assert "out of memory" in Path(str(error.value).rpartition("Its log is ")[2]).read_text()


def test_server_stops_when_its_parent_is_killed(monkeypatch):
    launch_log = LaunchLog(monkeypatch)
    create_posts(3).to_csv("posts.csv", index=False)
    command = [sys.executable, "-m", "stancelab", "generate", "posts.csv", "--out", "out.csv", "--llm", "vllm:m"]
    with subprocess.Popen([*command, "--vllm-command", VLLM_COMMAND, "--vllm-args=--seconds 60"]) as process:
        wait_until(launch_log.read_launches)
        process.kill()
    wait_until(lambda: launch_log.get_running_states() == [False])


@pytest.mark.parametrize(
    ("vllm_command", "expected_message"),
    [
        (f"{sys.executable} -c 'raise SystemExit(\"out of memory\")'", "(?s)exited while starting.*out of memory"),
        (f"{sys.executable} -c 'import time; time.sleep(60)'", "exceeded start_timeout=2 seconds"),
        ("sh -c 'kill -9 $$'", "(?s)was killed while starting.*out of RAM"),
        ("no-such-program serve", "no program 'no-such-program'"),
    ],
)
def test_startup_failure_is_reported_with_its_cause(vllm_command, expected_message):
    with pytest.raises(EngineError, match=expected_message):
        generate(create_posts(1), "vllm:m", vllm_command=vllm_command, start_timeout=2)


@pytest.mark.parametrize(
    ("version", "expected_message"),
    [
        ((3, 14, 0), r"To install the vllm extra, run .*\[vllm\]"),
        ((3, 15, 0), r"needs Python 3\.14, and this is Python 3\.15"),
    ],
)
def test_missing_vllm_error_names_the_required_python(monkeypatch, version, expected_message):
    monkeypatch.setattr("shutil.which", lambda name, path: None)
    monkeypatch.setattr(errors, "sys", SimpleNamespace(version_info=version))
    with pytest.raises(EngineError, match=f"no program 'vllm'.*{expected_message}"):
        generate(create_posts(1), "vllm:m")


@pytest.mark.skipif(
    "STANCELAB_VLLM_PYTHON" not in os.environ, reason="STANCELAB_VLLM_PYTHON names a Python that has vLLM"
)
def test_real_server_agrees_with_the_hf_engine(posts_file, tmp_path, monkeypatch):
    from benchmarks.servers import VISION_MODEL, VLLM_ARGS

    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "2")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    command = f"{os.environ['STANCELAB_VLLM_PYTHON']} -m vllm.entrypoints.openai.api_server"
    arguments = f"{VLLM_ARGS} --max-model-len 2048"
    llm = LLM(name=f"vllm:{VISION_MODEL}", vllm_command=command, vllm_args=arguments, max_tokens=64)
    table = pd.read_csv(posts_file).tail(3).reset_index(drop=True)
    table["text"] = ["I love the new trams. <image>", "word " * 5000, "Trams are awful."]
    result = generate(table, llm, tasks="rationale,caption")
    (failure,) = result.failures
    assert (result.generated, failure.id, failure.task) == (5, "p10", "rationale")
    assert "maximum" in failure.reason

    table = table.drop(1)
    with run_server(llm, tmp_path) as url:
        probabilities = zeroshot(table, llm.name, base_url=url).table.filter(like="p_")
    expected = zeroshot(table, llm.name.replace("vllm:", "hf:")).table.filter(like="p_")
    assert probabilities.sum(axis=1).tolist() == pytest.approx([1, 1])
    assert probabilities.to_numpy() == pytest.approx(expected.to_numpy(), abs=0.15)
