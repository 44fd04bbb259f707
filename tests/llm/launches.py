"""Run the scripted server in place of `vllm serve`, and observe its processes."""

import json
import os
import sys
from pathlib import Path

from tests import scripted

VLLM_COMMAND = f"{sys.executable} {scripted.__file__}"


class LaunchLog:
    """The servers that `VLLM_COMMAND` starts during a test, in order."""

    def __init__(self, monkeypatch):
        self.path = Path("launches.jsonl").absolute()
        self.path.touch()
        monkeypatch.setenv("SCRIPTED_LAUNCH_LOG", str(self.path))

    def read_launches(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def get_running_states(self):
        return [is_running(launch["pid"]) for launch in self.read_launches()]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
