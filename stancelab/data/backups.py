"""Replace a table file without losing content that was never read."""

import logging
import shutil
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from stancelab.data.sidecar import SIDECAR_FORMAT, Sidecar, get_sidecar_path
from stancelab.data.tables import check_output, write_table
from stancelab.utils.errors import InputError
from stancelab.utils.files import compute_file_digest, read_json

logger = logging.getLogger(__name__)


class SourceFile(NamedTuple):
    """The digest that a file had when it was read, and whether it has content that its table lacks."""

    digest: str
    is_partial: bool
    directory_name: str = ""


def _read_file_record(path: Path) -> Any:
    try:
        return read_json(get_sidecar_path(path), SIDECAR_FORMAT).get("file")
    except InputError:
        return None


def _create_backup(path: Path) -> Path:
    """Copy the table `path` and its sidecar to the first unused `NAME.backup-N.SUFFIX`, and return that path."""
    candidates = (path.with_stem(f"{path.stem}.backup-{number}") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    shutil.copy2(path, backup_path)
    if get_sidecar_path(path).exists():
        shutil.copy2(get_sidecar_path(path), get_sidecar_path(backup_path))
    return backup_path


def write_with_backup(table: pd.DataFrame, sidecar: Sidecar, path: Path, source_file: SourceFile | None) -> None:
    """Write `table` and its `sidecar`, after copying an existing file at `path` if its content would be lost.

    No copy is needed of the file that `table` was read from completely, or of an unmodified output. An output that
    was updated in place may hold the only copy of a person's edits, so it is copied unless it is the source again.

    Args:
        table: The table to write.
        sidecar: Its metadata.
        path: The file to write.
        source_file: The file of which `table` has every row, if there is one.
    """
    check_output(path)
    in_place = False
    if path.is_file() and path.stat().st_size:
        digest, record = compute_file_digest(path), _read_file_record(path)
        in_place = source_file is not None and source_file.digest == digest
        was_read_completely = in_place and source_file is not None and not source_file.is_partial
        is_unmodified_output = record in ({"digest": digest, "in_place": flag} for flag in (False, in_place))
        if not is_unmodified_output and not was_read_completely:
            logger.warning(f"{path} has content that was not read, so it is kept as {_create_backup(path)}.")
    write_table(table, path)
    sidecar.write(path, {"digest": compute_file_digest(path), "in_place": in_place})
