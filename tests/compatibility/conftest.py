"""These fixtures use only the command's entry point, and none of the other tests' fixtures."""

import json
import os
import shlex
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub.constants
import pandas as pd
import pytest

from stancelab.cli import main
from tests.compatibility.snapshots import FIXTURE_DIRECTORY


@pytest.fixture(scope="session")
def extracted_workspace(tmp_path_factory):
    root = tmp_path_factory.mktemp("format_1")
    with tarfile.open(FIXTURE_DIRECTORY / "workspace.tar.xz") as archive:
        archive.extractall(root, filter="data")
    for path in root.glob("runs/*/run.json"):
        path.write_text(path.read_text(encoding="utf-8").replace("{root}", root.as_posix()), encoding="utf-8")
    for path in root.glob("runs/*/rows.parquet"):
        rows = pd.read_parquet(path)
        rows.assign(image=rows["image"].str.replace("{root}", root.as_posix())).to_parquet(path, index=False)
    return root


def link_or_copy(source, destination):
    """Hard-link the weights and images, which are never modified in place, and copy the other files."""
    copy = os.link if source.endswith((".safetensors", ".png", ".jpg")) else shutil.copy
    copy(source, destination)


@pytest.fixture
def workspace(extracted_workspace, tmp_path, monkeypatch):
    """A copy of the stored files as the working directory. The Hugging Face hub is offline, with an empty cache."""
    root = tmp_path / "workspace"
    shutil.copytree(extracted_workspace, root, copy_function=link_or_copy)
    monkeypatch.chdir(root)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in ("OPENAI_API_KEY", "VLLM_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    return Path.cwd()


class RejectingHandler(BaseHTTPRequestHandler):
    """Lists the model that wrote the stored replies, and responds to each completion request with status 400."""

    def do_GET(self):
        self.send_json(self.server.model_list_status, {"data": [{"id": "m", "root": "weights/m"}]})

    def do_POST(self):
        self.server.request_bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_json(400, {"error": {"message": "rejected"}})

    def send_json(self, status, payload):
        body = json.dumps(payload).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def rejecting_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), RejectingHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.request_bodies, server.model_list_status = [], 200
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def run_json_command(workspace, rejecting_server, capsys):
    """Run a command line with `--json` in the workspace, check its exit status, and return its parsed output."""

    def run_command(command, expected_status=0):
        capsys.readouterr()
        status = main([*shlex.split(command.replace("{url}", rejecting_server.url)), "--json"])
        output = capsys.readouterr()
        assert status == expected_status, output.err + output.out
        return json.loads(output.out)

    return run_command
