"""Measurement and output functions that the benchmarks share."""

import argparse
import json
import os
import platform
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stancelab.runs.comparison import Leaderboard

BENCHMARKS_DIRECTORY = Path(__file__).parent
RESULTS_DIRECTORY = BENCHMARKS_DIRECTORY / "results"
STANCELAB_COMMAND = (sys.executable, "-m", "stancelab")
SERVER_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Measurement:
    """The wall time, CPU time and peak resident memory of a process."""

    seconds: float
    cpu_seconds: float
    peak_mb: float

    def to_dict(self) -> dict[str, float]:
        return {"seconds": self.seconds, "cpu_seconds": self.cpu_seconds, "peak_mb": self.peak_mb}


def create_parser(description: str | None, has_work_directory: bool = False) -> argparse.ArgumentParser:
    """Create a parser with the argument `data` and, if `has_work_directory`, the option `--work`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    if has_work_directory:
        parser.add_argument(
            "--work", dest="work_directory", type=Path, required=True, help="the directory for the cache and the runs"
        )
    return parser


def measure_command(command: Sequence[object], **environment: str) -> Measurement:
    """Run `command` with additional `environment` variables. The measurement includes its start-up."""
    launcher = [sys.executable, "-I", BENCHMARKS_DIRECTORY / "measure_process.py", *map(str, command)]
    return Measurement(*json.loads(subprocess.check_output(launcher, env=os.environ | environment)))


def _is_listening(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_scripted_server(slot_count: int = 256) -> Iterator[str]:
    """Run the test suite's LLM server in a subprocess, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen(
        [sys.executable, "-m", "tests.scripted", f"--port={port}", f"--slots={slot_count}"]
    ) as server:
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(SERVER_POLL_SECONDS)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def summarize_leaderboard(leaderboard: Leaderboard) -> dict[str, Any]:
    """Return the scores, intervals and paired tests of `leaderboard`, as a results file stores them."""
    metric = leaderboard.metric
    systems = {
        summary.name: {name: summary.metrics[name] for name in (metric, "accuracy", "weighted_f1")}
        | {"seeds": summary.seeds, "sd": summary.spread.get(metric)}
        | dict(zip(("low", "high"), summary.intervals[metric], strict=True))
        for summary in leaderboard.systems
    }
    tests = {
        f"{test.first} - {test.second}": {"difference": test.difference, "p_holm": test.p_holm}
        for test in leaderboard.tests
    }
    return {"test_rows": leaderboard.test_rows, "groups": leaderboard.groups, "systems": systems, "tests": tests}


def write_results(name: str, results: dict[str, Any]) -> None:
    """Write `results` and a description of the machine to `results/NAME.json`, and print them."""
    machine = {"cores": os.cpu_count(), "processor": _get_processor_name(), "python": platform.python_version()}
    machine |= {package: version(package) for package in ("torch", "transformers")}
    text = json.dumps(_round_floats(results) | {"machine": machine}, indent=2)
    (RESULTS_DIRECTORY / f"{name}.json").write_text(text + "\n")
    print(text)


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _get_processor_name() -> str:
    path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", path.read_text()) if path.exists() else None
    return match[1] if match else platform.machine()
