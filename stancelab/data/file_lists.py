"""Expand a list of paths and glob patterns to the table files that it names."""

import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike

logger = logging.getLogger(__name__)

_AUXILIARY_FILE_PATTERNS = ("*.stancelab.json", "*.*.failed.csv", "~$*")
"""The files that stancelab and Excel write beside a table, which a shell's wildcard matches too."""


def is_glob_pattern(path: PathLike) -> bool:
    """Return whether `path` has wildcards, and is not the literal name of a file."""
    return glob.has_magic(os.fspath(path)) and not Path(path).expanduser().exists()


def _expand_pattern(pattern: Path) -> list[Path]:
    """Return the files that match `pattern`, sorted. A directory that exists is literal, even if it has brackets."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (no hidden files)
    if not (paths := [path for match in sorted(matches) if (path := root / match).is_file()]):
        raise InputError(f"There is no file that matches {pattern}.")
    return paths


def list_table_files(patterns: Sequence[PathLike]) -> dict[str, Path]:
    """Return each file that `patterns` name once, by its path relative to the files' common directory."""
    paths: dict[Path, Path] = {}
    for pattern in (Path(pattern).expanduser() for pattern in patterns):
        for path in _expand_pattern(pattern) if is_glob_pattern(pattern) else [pattern]:
            if path.is_file() and not path.stat().st_size:
                logger.warning(f"Skipping {path}, which is empty.")
            elif not any(map(path.match, _AUXILIARY_FILE_PATTERNS)):
                paths.setdefault(path.resolve(), path)
    if not paths:
        raise InputError(f"data={[os.fspath(pattern) for pattern in patterns]} names no table file that has content.")
    locations = {path: path.parent.resolve() / path.name for path in paths.values()}
    root = os.path.commonpath([location.parent for location in locations.values()])
    return {location.relative_to(root).as_posix(): path for path, location in locations.items()}
