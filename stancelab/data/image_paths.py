"""Convert between the image paths in a table's cells and absolute paths.

These functions work on strings, because pathlib takes a second per 100,000 rows.
"""

import os
from functools import cache
from pathlib import Path

import pandas as pd

from stancelab.data.images import is_url


def resolve_image_path(cell: str, base_directory: str) -> str:
    """Return the absolute path that `cell` names. Backslashes are separators unless a file has them in its name."""
    if not cell or is_url(cell):
        return cell
    if "\\" in cell and not os.path.lexists(os.path.join(base_directory, cell)):  # noqa: PTH118
        cell = cell.replace("\\", "/")
    return os.path.join(base_directory, cell)  # noqa: PTH118


def rebase_image_paths(paths: pd.Series, cells: pd.Series, base_directory: Path) -> pd.Series:
    """Return `paths` relative to `base_directory`, except those that the original `cells` gave as absolute."""

    @cache
    def get_prefix(directory: str) -> str:
        relative_directory = Path(os.path.relpath(Path(directory).resolve(), base_directory.resolve())).as_posix()
        return "" if relative_directory == "." else f"{relative_directory}/"

    def rebase_path(path: str, cell: str) -> str:
        if not path or path == cell:
            return path
        directory, _, file_name = path.rpartition(os.sep)
        return get_prefix(directory) + file_name

    rebased_paths = [rebase_path(path, cell) for path, cell in zip(paths.tolist(), cells.tolist(), strict=True)]
    return pd.Series(rebased_paths, paths.index, dtype=object)
