"""Measure how long Chromium takes to open a report of 10,000 posts, and to filter them.

python -m benchmarks.report

Every post has 30 words, a rationale of 120 words and its own image, and five systems predict it. A time ends when the
browser has drawn the frame that shows the result.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import chdir
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

import stancelab
from benchmarks.common import write_results
from tests.reporting.chromium import open_browser_page
from tests.reporting.saved_runs import create_provenance, save_trained_run

REPETITION_COUNT = 5
TRAIN_ROW_COUNT = 30
FILTERS = {
    "one_system_wrong": {"wrong": "system 1"},
    "one_wrong_one_right": {"wrong": "system 1", "right": "system 2"},
    "confusion_cell": {"gold": "favor", "system": "system 1", "predicted": "against"},
    "systems_disagree": {"show": "systems disagree"},
    "search_for_one_letter": {"query": "e"},
    "search_without_match": {"query": "nowhere"},
}
WAIT_FOR_FRAME = "await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));"
MEASURE_FILTER = f"""async (filters) => {{
  const form = document.forms[0], start = performance.now();
  for (const control of form.elements) control.value = filters[control.name] ?? "";
  form.elements.wrong.dispatchEvent(new Event("input", {{ bubbles: true }}));
  {WAIT_FOR_FRAME}
  return (performance.now() - start) / 1000;
}}"""


def create_posts(post_count: int, has_images: bool) -> pd.DataFrame:
    """Return `post_count` test rows and a few train rows. The images are smooth noise, which compresses like photos."""
    rng, row_count = np.random.default_rng(0), post_count + TRAIN_ROW_COUNT
    words = np.array(["".join(rng.choice(list("etaoinshrdlu"), length)) for length in rng.integers(2, 9, 5000)])
    table = pd.DataFrame(
        {
            "id": [f"p{index}" for index in range(row_count)],
            "text": list(map(" ".join, rng.choice(words, (row_count, 30)))),
            "rationale": list(map(" ".join, rng.choice(words, (row_count, 120)))),
            "target": rng.choice([f"target {number}" for number in range(5)], row_count),
            "label": rng.choice(["favor", "against", "neutral"], row_count),
            "split": ["train"] * TRAIN_ROW_COUNT + ["test"] * post_count,
        }
    )
    if has_images:
        table["image"] = table["id"] + ".jpg"
        for path in table["image"]:
            Image.fromarray(rng.integers(256, size=(15, 20, 3), dtype=np.uint8)).resize((400, 300)).save(path)
    return table


def measure_report(post_count: int, has_images: bool) -> dict[str, Any]:
    """Write a report in the working directory, and return its size and the median times."""
    table = create_posts(post_count, has_images)
    for number in range(1, 6):
        save_trained_run(table, f"system {number}", 0.5 + number / 15, (1, 2, 3), create_provenance("vllm:m"))
    start = time.perf_counter()
    path = stancelab.report(out="report.html").out.absolute()
    results = {"write_seconds": time.perf_counter() - start, "megabytes": path.stat().st_size / 1e6}
    samples = []
    with open_browser_page() as page:
        for _ in range(REPETITION_COUNT):
            page.goto("about:blank")
            page.goto(f"{path.as_uri()}#posts-0")
            sample = {"open": page.evaluate(f"async () => {{ {WAIT_FOR_FRAME} return performance.now() / 1000; }}")}
            assert page.locator("[role=status]").inner_text().endswith(f"of {post_count:,}")
            samples.append(sample | {name: page.evaluate(MEASURE_FILTER, values) for name, values in FILTERS.items()})
            assert page.locator("[role=status]").inner_text() == "No post matches"
    return results | {f"{name}_seconds": statistics.median(sample[name] for sample in samples) for name in samples[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--posts", type=int, default=10_000, help="the number of test posts")
    results: dict[str, Any] = {"posts": (post_count := parser.parse_args().posts)}
    for name, has_images in ("without_images", False), ("with_images", True):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            results[name] = measure_report(post_count, has_images)
    write_results("report", results)


if __name__ == "__main__":
    main()
