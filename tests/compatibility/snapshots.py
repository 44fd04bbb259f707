"""What the released version recorded in format_1/. make_fixtures.py describes each file."""

import json
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"


def load_snapshot(name):
    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


RUNS = load_snapshot("runs")["runs"]
