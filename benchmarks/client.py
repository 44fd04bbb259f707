"""Measure stancelab and Bespoke Curator as clients of a scripted server, as whole programs with their start-up.

    python -m benchmarks.client multiclimate:DIR --work WORK --curator-python ENV/bin/python

Every post and every image is distinct, and both clients send the same prompts. The parts are:

    photographs  The CPU time of requests with photographs of 1 to 12 megapixels, which both send at 1,024 pixels.
    slots        How busy a client keeps a server of 1,000 slots, with images that need no resizing.
    rerun        A rerun of 100,000 posts whose replies are all cached.

WORK keeps the images (5 GB) and the filled caches for later runs. Creating them takes about ten minutes.
"""

import json
import shutil
import tempfile
import urllib.request
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

from benchmarks.client_fixtures import write_fixture, write_frame_copy, write_photograph
from benchmarks.common import (
    BENCHMARKS_DIRECTORY,
    RESULTS_DIRECTORY,
    STANCELAB_COMMAND,
    create_parser,
    measure_command,
    start_scripted_server,
    write_results,
)
from stancelab.data.images import DEFAULT_MAX_SIZE

CLIENTS = ("stancelab", "curator")
SLOT_COUNT = 1000
DEFAULT_CONCURRENCY = 256
LATENCY_SECONDS = 2
RERUN_COUNT = 3
ROW_COUNTS = {"photographs": 1000, "slots": 20_000, "rerun": 100_000}
ENVIRONMENT = {
    "PYTHONDONTWRITEBYTECODE": "",  # Without bytecode, the imports would be most of a rerun.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "TELEMETRY_ENABLED": "false",
    "CURATOR_VIEWER": "0",
    "CURATOR_DISABLE_RICH_DISPLAY": "1",
    "TQDM_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
}

type Result = dict[str, Any]


@dataclass(frozen=True)
class ClientBenchmark:
    """Runs the clients against the scripted server at `url`."""

    url: str
    curator_python: str

    def reset_server(self, latency_seconds: float) -> Result:
        """Set the server's latency, and return its request count and busy seconds since the previous reset."""
        with urllib.request.urlopen(f"{self.url}/window?seconds={latency_seconds}") as response:
            return json.load(response)

    def build_command(self, client: str, fixture: Path, state: Path, concurrency: int, resizes: bool) -> list[object]:
        if client == "curator":
            script = BENCHMARKS_DIRECTORY / "rivals" / "curator_client.py"
            arguments = [fixture / "prompts.parquet", f"{self.url}/v1", state, state / "out.parquet", concurrency]
            return [self.curator_python, script, *arguments, *([DEFAULT_MAX_SIZE] if resizes else [])]
        options = ["--llm=vllm:m", f"--base-url={self.url}", f"--concurrency={concurrency}", "--codebook=multiclimate"]
        options += [f"--cache={state / 'cache'}", f"--out={state / 'out.parquet'}"]
        return [*STANCELAB_COMMAND, "generate", fixture / "posts.parquet", *options]

    def measure_client(
        self,
        client: str,
        fixture: Path,
        state: Path,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        latency_seconds: float = 0,
        resizes: bool = False,
    ) -> Result:
        """Run `client` on the posts in `fixture`. It keeps its caches and its output in the directory `state`."""
        state.mkdir(exist_ok=True)
        (state / "out.parquet").unlink(missing_ok=True)
        command = self.build_command(client, fixture, state, concurrency, resizes)
        self.reset_server(latency_seconds)
        directories = {"CURATOR_CACHE_DIR": str(state), "XDG_CACHE_HOME": str(state)}
        result = measure_command(command, **ENVIRONMENT, **directories).to_dict()
        server_stats = self.reset_server(0)
        reply_count = int(pd.read_parquet(state / "out.parquet")["rationale"].notna().sum())
        result |= {"requests": server_stats["requests"], "answered": reply_count}
        if latency_seconds:
            busy_seconds = server_stats["requests"] * latency_seconds / SLOT_COUNT
            result["share_of_capacity"] = busy_seconds / server_stats["seconds"]
        print(client, result, flush=True)
        return result

    def measure_first_run(self, client: str, fixture: Path, row_count: int | None = None, **options: Any) -> Result:
        """Run `client` with empty caches, on the first `row_count` posts or on all."""
        with tempfile.TemporaryDirectory() as directory:
            for name in ("posts.parquet", "prompts.parquet"):
                pd.read_parquet(fixture / name).iloc[:row_count].to_parquet(Path(directory, name))
            return self.measure_client(client, Path(directory), Path(directory, "state"), **options)

    def measure_photographs(self, fixture: Path) -> Result:
        """Run on all posts and on a tenth. Their difference excludes start-up, and shows the growth of memory."""
        image_sizes = [path.stat().st_size for path in (fixture / "images").iterdir()]
        measure = partial(self.measure_first_run, fixture=fixture, resizes=True)
        results = {client: measure(client) for client in CLIENTS}
        for client, result in results.items():
            result["tenth"] = tenth = measure(client, row_count=len(image_sizes) // 10)
            added_seconds = result["cpu_seconds"] - tenth["cpu_seconds"]
            result["marginal_cpu_seconds"] = added_seconds / (result["answered"] - tenth["answered"])
        speedups = {
            name: results["curator"][name] / results["stancelab"][name]
            for name in ("cpu_seconds", "marginal_cpu_seconds")
        }
        return results | {"mean_image_mb": sum(image_sizes) / len(image_sizes) / 1e6, "speedup": speedups}

    def measure_slots(self, fixture: Path) -> Result:
        options = {"concurrency": SLOT_COUNT, "latency_seconds": LATENCY_SECONDS}
        return {client: self.measure_first_run(client, fixture, **options) for client in CLIENTS} | options

    def fill_cache(self, client: str, fixture: Path) -> None:
        """Cache every reply for `client`, unless an earlier run has."""
        if not (marker := fixture / f"{client}.filled").exists():
            shutil.rmtree(fixture / client, ignore_errors=True)
            self.measure_client(client, fixture, fixture / client)
            marker.touch()

    def measure_rerun(self, fixture: Path) -> Result:
        """Alternate the clients, and return the median of each figure."""
        for client in CLIENTS:
            self.fill_cache(client, fixture)
        runs = [
            {client: self.measure_client(client, fixture, fixture / client) for client in CLIENTS}
            for _ in range(RERUN_COUNT)
        ]
        results = {
            client: {name: median(run[client][name] for run in runs) for name in runs[0][client]} for client in CLIENTS
        }
        return results | {"speedup": results["curator"]["seconds"] / results["stancelab"]["seconds"]}


def read_previous_results() -> Result:
    path = RESULTS_DIRECTORY / "client.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    return {part: result for part, result in results.items() if part in ROW_COUNTS}


def main() -> None:
    parser = create_parser(__doc__, has_work_directory=True)
    parser.add_argument("--curator-python", required=True)
    parser.add_argument("--parts", nargs="+", choices=ROW_COUNTS, default=list(ROW_COUNTS))
    parser.add_argument("--scale", type=float, default=1.0, help="the fraction of the posts to use, for a trial")
    arguments = parser.parse_args()
    results = read_previous_results()
    with start_scripted_server(SLOT_COUNT) as url:
        benchmark = ClientBenchmark(url, arguments.curator_python)
        for part in arguments.parts:
            row_count = round(ROW_COUNTS[part] * arguments.scale)
            fixture = arguments.work_directory.absolute() / f"{part}-{row_count}"
            write_image = write_photograph if part == "photographs" else write_frame_copy
            write_fixture(arguments.data, fixture, row_count, write_image)
            results[part] = getattr(benchmark, f"measure_{part}")(fixture)
    if arguments.scale == 1:
        write_results("client", results)


if __name__ == "__main__":
    main()
