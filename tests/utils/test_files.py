import subprocess
import sys
from pathlib import Path

from stancelab.utils.files import write_atomically

KILLED_WRITER = """
import os, pathlib
from stancelab.utils.files import write_atomically
with write_atomically(pathlib.Path("weights")) as path:
    path.write_text("partial")
    path.with_name(".tmpOfTheWriter").touch()
    os._exit(9)
"""


def test_a_write_removes_what_a_killed_one_left_but_not_a_running_one():
    Path("weights").write_text("old")
    assert subprocess.call([sys.executable, "-c", KILLED_WRITER]) == 9
    assert Path("weights").read_text() == "old"
    assert list(Path().glob(".*/weights"))
    with write_atomically(Path("weights")) as outer_path:
        outer_path.write_text("new")
        with write_atomically(Path("other")) as inner_path:
            inner_path.write_text("other")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"weights": "new", "other": "other"}
