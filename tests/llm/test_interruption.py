"""Jobs in other processes, which are killed, run out of disk space, or share a cache."""

import asyncio
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stancelab import generate
from stancelab.cache import stats, verify
from tests.helpers import create_posts, wait_until
from tests.scripted import get_prompt


def start_generate_process(server, row_count=200, **popen_options):
    create_posts(row_count).to_csv("posts.csv", index=False)
    command = [sys.executable, "-m", "stancelab", "generate", "posts.csv", "--out", "out.csv"]
    command += ["--llm", "vllm:m", "--base-url", server.url, "--concurrency", "4"]
    command += ["--price-in", "0", "--price-out", "2500"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, **popen_options)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_killed_job_loses_only_requests_in_flight(server_options, server, signal_number):
    async def script(body):
        await asyncio.sleep(30 if len(server.bodies) > 50 else 0)
        return "ok"

    server.script = script
    # A shell starts background commands with SIGINT ignored.
    process = start_generate_process(server, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: len(server.bodies) == 54)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate(timeout=20)[1]
    assert not Path("out.csv").exists()
    server.script = lambda body: "ok"
    result = generate("posts.csv", price_in=0, price_out=2500, **server_options)
    assert (result.cached, result.unconfirmed_cost) == (50, 4)
    assert (result.resumed_cost, result.cost) == pytest.approx((50 * 0.025, 200 * 0.025))


def test_full_disk_stops_the_job_without_corruption(server):
    server.script = lambda body: os.urandom(1500).hex()
    file_size_limit = (600_000, 600_000)
    process = start_generate_process(
        server, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limit)
    )
    message = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "Free some space" in message and "Traceback" not in message
    assert len(server.bodies) - 4 <= stats()["replies"] < 200
    assert not verify()["damaged"] and not Path("out.csv").exists()


@pytest.mark.parametrize("kill_first_process", [False, True])
def test_processes_that_share_a_cache_send_each_request_once(server, kill_first_process):
    async def script(body):
        while "post 0." in get_prompt(body) and is_blocked:
            await asyncio.sleep(0.02)
        return "ok"

    server.script, is_blocked = script, True
    first_process = start_generate_process(server, row_count=20)
    wait_until(lambda: len(server.bodies) == 20 and stats()["replies"] == 19)
    second_process = start_generate_process(server, row_count=30)
    assert "1 of these replies" in second_process.stderr.readline()
    assert len(server.bodies) == 30
    if kill_first_process:
        first_process.kill()
        first_process.wait()
    is_blocked = False
    for process in first_process, second_process:
        process.communicate(timeout=60)
    assert (second_process.returncode, stats()["replies"]) == (0, 30)
    assert len(server.bodies) == (31 if kill_first_process else 30)
    assert not verify()["damaged"] and not list(Path("cache/claims").glob("*.keys"))
