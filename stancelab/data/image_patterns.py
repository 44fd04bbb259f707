"""Find each row's image from a pattern such as `img/{id}.*`, with one directory listing for all rows."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from urllib.parse import unquote, urlsplit

import pandas as pd

from stancelab.data.cells import normalize_ids
from stancelab.data.images import IMAGE_SUFFIXES, is_url
from stancelab.data.sources import Source
from stancelab.utils.errors import InputError, format_list

logger = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_TOKEN = re.compile(r"[^\W\d_]+|\d+")
_CELL_MARKER = "\ue000"
"""Stands for a placeholder while the pattern is translated to a regular expression."""

type Cells = tuple[str, ...]


class _ImagePattern:
    """A path with `{column}` placeholders and `*` wildcards. A cell is always literal."""

    def __init__(self, pattern: str) -> None:
        self.column_names: list[str] = _PLACEHOLDER.findall(pattern)
        if not self.column_names:
            raise InputError(f"--image-pattern {pattern!r} has no {{column}} placeholder, as in 'img/{{id}}.*'.")
        path = os.path.expanduser(_PLACEHOLDER.sub(_CELL_MARKER, pattern)).replace("\\", "/")  # noqa: PTH111
        self.literals = re.sub(r"(?<=.)/+", "/", path).split(_CELL_MARKER)

    def fill_placeholders(self, cells: Sequence[str]) -> str:
        return "".join(map(str.__add__, self.literals, [*cells, ""], strict=True))

    def format_glob(self, cells: Sequence[str]) -> str:
        """Return `fill_placeholders` of wildcard `cells`. The pattern's own `?` and `[` are escaped."""
        literals = ["*".join(map(glob.escape, literal.split("*"))) for literal in self.literals]
        return "".join(map(str.__add__, literals, [*cells, ""], strict=True))

    @cached_property
    def _expression(self) -> re.Pattern[str]:
        """Matches a row's cells and then a path, separated by NUL, so that one expression serves every row."""
        names = [f"cell{index}" for index in range(len(self.column_names))]
        expression = glob.translate(self.format_glob([_CELL_MARKER] * len(names)), recursive=True, include_hidden=True)
        for name in names:
            expression = expression.replace(_CELL_MARKER, f"(?P={name})", 1)
        return re.compile("".join(f"(?P<{name}>[^\0]*)\0" for name in names) + expression)

    def matches_path(self, cells: Cells, path: str) -> bool:
        return bool(self._expression.match("\0".join([*cells, path])))


def _index_files(pattern: _ImagePattern, directory: str, rows: set[Cells]) -> dict[str, list[str]]:
    """Return the paths that may match one of `rows`, by each word or number in them."""
    depths = {tuple(cell.count("/") for cell in cells) for cells in rows}
    globs = [pattern.format_glob(["?*" + "/?*" * depth for depth in cell_depths]) for cell_depths in depths]
    paths = {path for item in globs for path in glob.iglob(item, root_dir=directory, recursive=True)}  # noqa: PTH207
    index = defaultdict(list)
    for path in sorted(path.replace(os.sep, "/") for path in paths):
        if not pattern.literals[-1].endswith("*") or path.lower().endswith(IMAGE_SUFFIXES):
            for token in {"", *_TOKEN.findall(path)}:
                index[token].append(path)
    return index


def _match_files(pattern: _ImagePattern, directory: str, rows: set[Cells]) -> dict[Cells, list[str]]:
    """Return the matching paths of each of `rows`. A wildcard does not continue a number or a word: 1* is not 10."""
    index, matches = _index_files(pattern, directory, rows), {}
    for cells in rows:
        tokens = _TOKEN.findall(pattern.fill_placeholders(cells)) or [""]
        candidates = min((index.get(token, []) for token in tokens), key=len)
        matches[cells] = [
            path
            for path in candidates
            if pattern.matches_path(cells, path) and {*tokens} <= {"", *_TOKEN.findall(path)}
        ]
    return matches


def _get_file_name(cell: str) -> str:
    """Return the last part of a URL, or any other `cell` with forward slashes."""
    if is_url(cell):
        return unquote(urlsplit(cell.replace("[", "%5B").replace("]", "%5D")).path.rstrip("/").rpartition("/")[2])
    return cell.replace("\\", "/")


def find_image_paths(source: Source, image_pattern: str) -> pd.Series:
    """Return each row's path that matches `image_pattern`, relative to the row's own file, or None if there is none."""
    pattern = _ImagePattern(image_pattern)
    columns = [map(_get_file_name, normalize_ids(source.get_column(name))) for name in pattern.column_names]
    rows = list(zip(source.image_directories, zip(*columns, strict=True), strict=True))
    cells_by_directory = defaultdict(set)
    for directory, cells in rows:
        if all(cells):
            cells_by_directory[directory].add(cells)
    matches = {directory: _match_files(pattern, directory, cells) for directory, cells in cells_by_directory.items()}
    paths = [matches[directory][cells] if all(cells) else [] for directory, cells in rows]
    if not any(paths):
        directory, cells = next((row for row in rows if all(row[1])), rows[0])
        raise InputError(
            f"--image-pattern {image_pattern!r} matches no file. It is relative to the table's directory, so it "
            f"names files such as {os.path.join(directory, pattern.fill_placeholders(cells))}."  # noqa: PTH118
        )
    _warn_about_matches(source.table.index, paths)
    return pd.Series([row_paths[0] if row_paths else None for row_paths in paths], source.table.index, dtype=object)


def _warn_about_matches(row_numbers: pd.Index, paths: list[list[str]]) -> None:
    match_counts = pd.Series(list(map(len, paths)), row_numbers)
    for mask, description in (
        (match_counts == 0, "no file that matches --image-pattern, and so no image"),
        (match_counts > 1, "several files that match --image-pattern, of which the first by name is used"),
    ):
        if mask.any():
            logger.warning(f"{mask.sum():,} row(s) have {description}: row {format_list(list(row_numbers[mask]))}.")
