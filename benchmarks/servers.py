"""Run the three tasks, `zeroshot` and the preflight against real servers, and record what each one supports.

    python -m benchmarks.servers --vllm-command "vllm serve" --ollama ollama --llama-server llama-server \\
        --gguf smolvlm.gguf --mmproj mmproj.gguf

Each server whose option is given is started on loopback, one at a time; the others keep their recorded results.

- vLLM serves SmolVLM-256M. On a CPU, it needs `VLLM_CPU_KVCACHE_SPACE=2` in the environment.
- Ollama imports SmolLM2-135M, which reads no images.
- llama.cpp serves the two files that its `convert_hf_to_gguf.py` writes from SmolVLM-256M, without and with `--mmproj`.
  Those make 17 tiles of each image, which takes minutes on a CPU. For the recorded result, the vision encoder was
  reduced to 192 pixels.
"""

import argparse
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import urllib.request
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import tenacity

import stancelab
from benchmarks.common import RESULTS_DIRECTORY, write_results
from stancelab.data.sample import CODEBOOK_PATH, write_sample
from stancelab.llm.engines.vllm.server import run_server

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_ARGS = "--dtype float32 --enforce-eager --mm-processor-kwargs '{\"do_image_splitting\":false}'"
MODELFILE = """FROM ./model
TEMPLATE \"\"\"{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
\"\"\"
PARAMETER stop <|im_end|>
PARAMETER num_thread 1
"""
RESULTS_PATH = RESULTS_DIRECTORY / "servers.json"
POST_COUNT = 3
MAX_TOKENS = 16
IMAGE_SIZE = 256
START_TIMEOUT_SECONDS = 300

type RunningServer = tuple[str, str]
"""An LLM's name with its server's address, and that server's version."""


@tenacity.retry(stop=tenacity.stop_after_delay(START_TIMEOUT_SECONDS), wait=tenacity.wait_fixed(1), reraise=True)
def fetch_json(url: str) -> Any:
    """Return the response to a GET request, once the server has started."""
    with urllib.request.urlopen(url) as response:
        return json.load(response)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def run_process(command: Sequence[str], log_path: Path, environment: dict[str, str] | None = None) -> Generator[None]:
    with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def serve_vllm(command: str, directory: Path) -> Generator[RunningServer]:
    llm = stancelab.LLM(name=f"vllm:{VISION_MODEL}", vllm_command=command, vllm_args=VLLM_ARGS, image_size=IMAGE_SIZE)
    with run_server(llm, directory) as url:
        yield f"{llm.name}@{url}", fetch_json(f"{url.removesuffix('/v1')}/version")["version"]


@contextmanager
def serve_ollama(program: str, directory: Path) -> Generator[RunningServer]:
    address = f"127.0.0.1:{find_free_port()}"
    settings = {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(directory / "models")}
    environment = {**os.environ, **settings, "HOME": str(directory)}
    snapshot = huggingface_hub.snapshot_download(TEXT_MODEL, allow_patterns=["*.json", "model.safetensors"])
    shutil.copytree(snapshot, directory / "model")  # Ollama follows no link out of the directory.
    (directory / "Modelfile").write_text(MODELFILE)
    with run_process([program, "serve"], directory / "server.log", environment):
        version = fetch_json(f"http://{address}/api/version")["version"]
        subprocess.run([program, "create", "smollm"], cwd=directory, env=environment, check=True, capture_output=True)
        yield f"openai:smollm@http://{address}/v1", version


@contextmanager
def serve_llama_cpp(program: str, gguf: Path, mmproj: Path, directory: Path) -> Generator[RunningServer]:
    port = find_free_port()
    options = f"--alias smolvlm --host 127.0.0.1 --port {port} --threads 1 --ctx-size 4096"
    with run_process(
        [program, "-m", str(gguf), "--mmproj", str(mmproj), *shlex.split(options)], directory / "server.log"
    ):
        yield f"openai:smolvlm@http://127.0.0.1:{port}/v1", fetch_json(f"http://127.0.0.1:{port}/props")["build_info"]


def check_server(llm: str, directory: Path) -> dict[str, Any]:
    """Return the features that the preflight observes, and the counts of the jobs that follow it."""
    table_path = write_sample(directory)
    options = {"codebook": CODEBOOK_PATH, "limit": POST_COUNT, "cache": directory / "cache"}
    options |= {"max_tokens": MAX_TOKENS, "image_size": IMAGE_SIZE}
    tasks, image_error = "rationale,summary,caption", None
    try:
        (preflight,) = stancelab.check(table_path, llm, **options).preflights
    except stancelab.InputError as error:
        tasks, image_error, options["text_only"] = "rationale,summary", str(error), True
        (preflight,) = stancelab.check(table_path, llm, **options).preflights
    generated = stancelab.generate(table_path, llm, tasks=tasks, **options)
    verdicts = stancelab.zeroshot(table_path, llm, all_rows=True, runs=directory / "runs", **options)
    return {
        "features": preflight.features | ({"images": "absent"} if image_error else {}),
        "image_error": image_error,
        "generate": {
            "tasks": tasks,
            "generated": generated.generated,
            "cached": generated.cached,
            "failed": generated.failed,
            "completion_tokens": generated.tokens.completion_tokens,
            "first_row": generated.table[tasks.split(",")].iloc[0].to_dict(),
        },
        "zeroshot": {
            "failed": verdicts.failed,
            "verdicts": int(verdicts.table["prediction"].notna().sum()),
            "probabilities": verdicts.table.filter(regex="^p_").dropna().round(4).to_dict("records"),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm-command", help="the command that starts vLLM")
    parser.add_argument("--ollama", type=shutil.which, help="the ollama program")
    parser.add_argument("--llama-server", help="llama.cpp's llama-server program; it needs --gguf and --mmproj")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--mmproj", type=Path)
    arguments = parser.parse_args()
    servers = {
        "vllm": (serve_vllm, arguments.vllm_command),
        "ollama": (serve_ollama, arguments.ollama),
        "llama.cpp": (serve_llama_cpp, arguments.llama_server, arguments.gguf, arguments.mmproj),
    }
    if not (servers := {name: server for name, server in servers.items() if all(server)}):
        parser.error("name at least one server")
    for name, (serve, *server_arguments) in servers.items():
        with tempfile.TemporaryDirectory() as directory, serve(*server_arguments, Path(directory)) as (llm, version):
            result = {"version": version, **check_server(llm, Path(directory))}
        recorded_results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
        recorded_results.pop("machine", None)
        write_results(RESULTS_PATH.stem, recorded_results | {name: result})


if __name__ == "__main__":
    main()
