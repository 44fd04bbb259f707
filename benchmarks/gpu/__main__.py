"""Check and time both stages beside a competent user's scripts, on full-size random models, with no download.

    python -m benchmarks.gpu            # about ten minutes on an H100
    python -m benchmarks.gpu --small    # tiny models, on any machine; no results are saved

The exit status is 1 if a check fails.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common import write_results
from benchmarks.gpu.generation import run_generation_benchmark
from benchmarks.gpu.training import TrainingBenchmark


def run_training_benchmark(directory: Path, small: bool) -> list[dict[str, Any]]:
    benchmark = TrainingBenchmark(directory, small)
    results = benchmark.time_decoding()
    for model in ("tmpt", "concat"):
        results += benchmark.time_model(model) + benchmark.time_baseline(model)
    results += benchmark.time_prediction()
    for model in ("dime", "jtmo", "auto"):
        results += benchmark.time_model(model)
    results += benchmark.time_ablation() + benchmark.time_baseline_ablation()
    if torch.cuda.is_available():
        results += benchmark.check_against_cpu() + benchmark.check_memory_recovery()
    return results


STAGES = {"generation": run_generation_benchmark, "training": run_training_benchmark}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="use tiny models and few posts")
    parser.add_argument("--stage", choices=STAGES, action="append", help="run only this stage")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failures = []
    with tempfile.TemporaryDirectory() as directory:
        for stage in arguments.stage or STAGES:
            results = STAGES[stage](Path(directory), arguments.small)
            failures += [result for result in results if not result.get("passed", True)]
            if not arguments.small:
                device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
                write_results(f"gpu_{stage}", {"device": device_name, "results": results})
    for result in failures:
        print(f"Failed: {result}")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
