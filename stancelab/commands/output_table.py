"""Checks on the table that a command writes."""

from pathlib import Path

from stancelab.data import Data, Posts
from stancelab.utils.errors import InputError


def check_overwrite(data: Data, posts: Posts, out: Path | None, skip_bad: bool) -> None:
    """Allow `out` to be the input file only if every row of the input will be written, and no other."""
    if not out or isinstance(data, Posts) or out.resolve() not in posts.input_paths:
        return
    if len(posts.input_paths) > 1:
        raise InputError(f"--out {out} is one of the input files. Name another file.")
    if skip_bad or len(posts) < len(posts.table):
        raise InputError(f"--out {out} is the input, and would lose the rows that --split, --limit or --skip-bad omit.")
