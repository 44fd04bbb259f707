"""Tests on a real Ray cluster of two nodes, on loopback."""

import os
import signal
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from huggingface_hub.constants import HF_HOME

from stancelab import InputError, Run, StancelabError, generate, run
from stancelab.cache import stats
from stancelab.fusion import fitting
from stancelab.llm.template import Template
from stancelab.runs.systems import TrainedSystem
from tests import manual
from tests.helpers import create_posts, wait_until
from tests.llm.tiny_llms import save_tiny_llm
from tests.scripted import Server

# Ray reads its environment when it is imported, so only the fixture `cluster` may import it.
pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")

STUDY = """
seeds = [1, 2]
set = {{ text_encoder = "{text_encoder}", image_encoder = "{image_encoder}", epochs = 1 }}

[data]
path = "posts.csv"

[[generate]]
llm = "vllm:m"
tasks = ["rationale"]

[[system]]
llm = "vllm:m"
cot = true

[[system]]
model = "tmpt"
use = ["rationale"]
grid = {{ lr_text = [2e-5, 5e-5] }}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Start the cluster, and yield its address.

    Even with usage statistics disabled, Ray queries which cloud it runs on, and reports that they are disabled.
    A cluster file in its home directory prevents the query, and the report goes to a local server.
    """
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    manual.write_vllm_stub(home)
    with pytest.MonkeyPatch.context() as patch, Server() as report_server:
        environment = {
            "HOME": home,
            "HF_HOME": HF_HOME,
            "PATH": f"{home}{os.pathsep}{os.environ['PATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # On any system, this keeps Ray on loopback.
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_worker_niceness": 0,  # By default, other tests would starve the workers of CPU time.
            "RAY_USAGE_STATS_REPORT_URL": report_server.url,
            "SCRIPTED_LAUNCH_LOG": home / "launches.jsonl",
        }
        for name, value in environment.items():
            patch.setenv(name, str(value))
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            nodes.add_node(num_cpus=1, include_dashboard=False)
            nodes.add_node(num_cpus=1)
            yield nodes.address
        finally:
            nodes.shutdown()


def kill_worker_when(condition, title):
    """Once `condition` holds, kill a child process whose command line has `title`. Return the list of killed ones."""
    killed_workers = []

    def find_workers():
        return [
            process
            for process in psutil.Process().children(recursive=True)
            if process.is_running() and title in " ".join(process.as_dict(["cmdline"])["cmdline"] or [])
        ]

    def try_kill_worker():
        if condition() and (workers := find_workers()):  # Search once: a worker's title changes when its task ends.
            workers[0].send_signal(signal.SIGKILL)
            killed_workers.append(workers[0])
        return bool(killed_workers)

    threading.Thread(target=wait_until, args=[try_kill_worker], kwargs={"timeout": 900}, daemon=True).start()
    return killed_workers


def test_replicas_generate_the_same_table_as_one_process(cluster, posts_file, tmp_path):
    save_tiny_llm("idefics3", tmp_path / "llm")
    options = {"llm": f"hf:{tmp_path / 'llm'}", "tasks": "caption", "limit": 4, "max_tokens": 6, "image_size": 64}
    options["prompts"] = {"caption": Template("colour", "Name the colour of this image.")}
    distributed = generate(posts_file, ray=cluster, **options)
    local = generate(posts_file, cache="local", **options)
    assert distributed.table.equals(local.table)
    assert distributed.tokens == local.tokens
    assert (distributed.generated, generate(posts_file, **options).cached) == (4, 4)


def test_killed_replica_loses_no_reply(cluster):
    killed_workers = kill_worker_when(lambda: Path("cache/replies").exists() and stats()["replies"] >= 8, "MapWorker")
    result = generate(create_posts(60), "vllm:m", ray=cluster, vllm_args="--seconds 0.15", concurrency=1)
    assert killed_workers
    assert (result.generated, result.failed, stats()["replies"]) == (60, 0, 60)
    server_pids = pd.read_json(os.environ["SCRIPTED_LAUNCH_LOG"], lines=True)["pid"]
    assert len(server_pids) >= 2
    wait_until(lambda: not any(psutil.pid_exists(pid) for pid in server_pids))


def test_study_equals_the_local_one_although_a_worker_is_killed(cluster, posts_file, tiny_settings, monkeypatch):
    pd.read_csv(posts_file).replace({"favor": "support"}).to_csv(posts_file, index=False)  # The scripted verdict.
    Path("study.toml").write_text(STUDY.format_map(tiny_settings))
    monkeypatch.setattr("stancelab.commands.run.write_results", lambda *args, **kwargs: [])
    killed_workers = kill_worker_when(lambda: list(Path("runs").rglob("result.json")), "ray::_train_on_worker")
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "fit_model", None)  # The driver must not train.
        assert manual.run_page("docs/scaling.md", {"HEAD:6379": cluster}) == 2
    assert killed_workers
    for system in run("study.toml", runs="local").systems:
        local, distributed = Run.open(system.run), Run.open(Path("runs") / system.run.name)
        assert local.metrics["accuracy"] == distributed.metrics["accuracy"]
        if isinstance(local.system, TrainedSystem):
            np.testing.assert_allclose(local.probabilities, distributed.probabilities, atol=1e-5)


def test_error_on_a_worker_reaches_the_driver(cluster):
    with pytest.raises(StancelabError, match=r"On a Ray worker.*'no-such-program'"):
        generate(create_posts(2), "vllm:m", ray=cluster, vllm_command="no-such-program serve")


def test_worker_that_always_dies_is_not_restarted_forever(cluster):
    with pytest.raises(StancelabError, match="died each time"):
        generate(create_posts(1), "vllm:m", ray=cluster, vllm_command="sh -c 'kill -9 $PPID'")


def test_invalid_address_fails_at_once(cluster):
    with Server() as stopped_server:
        address = stopped_server.url.split("/")[2]
    with pytest.raises(StancelabError, match="Cannot reach the Ray cluster"):
        generate(create_posts(1), "vllm:m", ray=address)
    with pytest.raises(InputError, match="takes the HOST:PORT"):
        generate(create_posts(1), "vllm:m", ray="ray://localhost:1")
