"""Measure the time and peak memory of every command and of its Python function, against the number of posts.

    python -m benchmarks.scaling

Every post is distinct and has its own small image. The server is scripted and the encoders are tiny, so the time is
stancelab's own overhead. A command's time includes its start-up. A function gets a DataFrame, and its time includes
only its imports.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import pandas as pd
from PIL import Image

from benchmarks.common import (
    BENCHMARKS_DIRECTORY,
    STANCELAB_COMMAND,
    measure_command,
    start_scripted_server,
    write_results,
)
from tests import tiny

INTERFACES = ("command", "python")
FUNCTION_NAMES = {"cache export": "cache.export_cache", "cache import": "cache.import_cache"}
"""The Python function of each command whose name differs from it."""
RUN_PLACEHOLDER = "RUN"
ELAPSED_TIME_FILE = Path("seconds")


class Step(NamedTuple):
    command: str
    arguments: list[str]
    options: dict[str, Any]


def write_input_files(row_count: int, directory: Path) -> None:
    (directory / "images").mkdir(parents=True)
    rng = random.Random(row_count)
    image_paths = [str(directory / "images" / f"{index}.jpg") for index in range(row_count)]
    for path in image_paths:
        Image.frombytes("RGB", (4, 4), rng.randbytes(48)).resize((64, 48)).save(path)
    table = tiny.create_table(row_count, targets=("trams", "cars"), signal_column="text")
    table = table[["id", "text", "target", "label"]].assign(text=table["text"] + " " + table["id"], image=image_paths)
    table.to_csv(directory / "posts.csv", index=False)
    table[["id"]].assign(prediction="favor").to_csv(directory / "predictions.csv", index=False)


def create_steps(url: str, settings: dict[str, Any]) -> dict[str, Step]:
    llm_options, model_options = {"llm": "vllm:m", "base_url": url}, {"model": "concat", "settings": settings}
    generate = Step("generate", ["../posts.csv"], llm_options | {"out": "out.csv"})
    return {
        "check": Step("check", ["../posts.csv"], {}),
        "generate": generate,
        "generate, cached": generate,
        "zeroshot": Step("zeroshot", ["out.csv"], llm_options),
        "score": Step("score", ["out.csv", "../predictions.csv"], {"name": "external"}),
        "train": Step("train", ["out.csv"], model_options),
        "predict": Step("predict", [RUN_PLACEHOLDER, "out.csv"], {"out": "labelled.csv"}),
        "prevalence": Step("prevalence", [RUN_PLACEHOLDER, "out.csv"], {}),
        "ablate": Step("ablate", ["out.csv"], model_options | {"seeds": 1}),
        "run": Step("run", ["study.toml"], {}),
        "compare": Step("compare", [], {}),
        "report": Step("report", [], {"out": "report.html"}),
        "cache stats": Step("cache stats", [], {}),
        "cache verify": Step("cache verify", [], {}),
        "cache export": Step("cache export", ["replies.jsonl.gz"], {}),
        "cache import": Step("cache import", ["replies.jsonl.gz"], {"cache": "other"}),
        "cache prune": Step("cache prune", [], {}),
    }


def build_command_line(step: Step) -> list[str]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in step.options.items() if name != "settings"]
    flags += [f"--set={name}={value}" for name, value in step.options.get("settings", {}).items()]
    return [*STANCELAB_COMMAND, *step.command.split(), *step.arguments, *flags]


def call_function(step: Step) -> None:
    """Call the step's Python function in this process, and write its duration to `ELAPSED_TIME_FILE`."""
    arguments = [pd.read_csv(argument) if argument.endswith(".csv") else argument for argument in step.arguments]
    start_time = time.perf_counter()
    function = resolve_name(f"stancelab:{FUNCTION_NAMES.get(step.command, step.command.replace(' ', '.'))}")
    function(*arguments, **step.options)
    ELAPSED_TIME_FILE.write_text(str(time.perf_counter() - start_time))


def measure_step(step: Step, interface: str) -> dict[str, float]:
    if RUN_PLACEHOLDER in step.arguments:
        step = step._replace(arguments=[str(next(Path("runs").glob("concat-*"))), *step.arguments[1:]])
    if interface == "command":
        measurement = measure_command(build_command_line(step))
        return {"seconds": measurement.seconds, "peak_mb": measurement.peak_mb}
    command = [sys.executable, "-m", "benchmarks.scaling", "--call", json.dumps(step)]
    measurement = measure_command(command, PYTHONPATH=str(BENCHMARKS_DIRECTORY.parent))
    return {"seconds": float(ELAPSED_TIME_FILE.read_text()), "peak_mb": measurement.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", dest="row_counts", type=int, nargs="+", default=[100, 10_000, 100_000])
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.call:
        call_function(Step(*arguments.call))
        return
    results: dict[str, dict[str, dict[str, float]]] = {}
    with start_scripted_server() as url, tempfile.TemporaryDirectory() as root:
        encoders = tiny.TinyEncoders(Path(root))
        settings = {"text_encoder": encoders("bert"), "image_encoder": encoders("vit"), "epochs": 1, "batch_size": 128}
        experiment_lines = ['data.path = "out.csv"', "[[system]]", 'model = "text"']
        experiment_lines += [f"set.{name} = {json.dumps(value)}" for name, value in settings.items()]
        for row_count in arguments.row_counts:
            write_input_files(row_count, directory := Path(root, str(row_count)))
            for interface in arguments.interfaces:
                (directory / interface).mkdir()
                with chdir(directory / interface):
                    Path("study.toml").write_text("\n".join(experiment_lines))
                    for name, step in create_steps(url, settings).items():
                        result = measure_step(step, interface)
                        results.setdefault(name, {})[f"{interface}, {row_count}"] = result
                        print(name, interface, row_count, result, flush=True)
    write_results("scaling", results)


if __name__ == "__main__":
    main()
