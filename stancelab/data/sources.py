"""Read the raw table that a file, a benchmark's name or a DataFrame provides."""

from collections.abc import Set
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from stancelab.data.backups import SourceFile
from stancelab.data.benchmarks import BENCHMARKS, DOWNLOADS
from stancelab.data.cells import convert_to_text, normalize_header
from stancelab.data.codebook import Codebook
from stancelab.data.embedded_images import extract_images
from stancelab.data.sidecar import SIDECAR_ATTRIBUTE, Sidecar, get_sidecar_path
from stancelab.data.stamps import is_stamp_header
from stancelab.data.tables import DELIMITED_SUFFIXES, read_table
from stancelab.data.tables.delimited import unescape_formulas
from stancelab.data.tables.rows import IS_PARTIAL
from stancelab.utils.errors import InputError, format_unknown_name, get_by_name
from stancelab.utils.files import PathLike, compute_file_digest


class Source(NamedTuple):
    """A raw table, indexed by the row numbers that messages use, with each row's base directory for image paths."""

    name: str
    table: pd.DataFrame
    image_directories: list[str]
    sidecar: Sidecar
    file: SourceFile | None = None
    paths: tuple[Path, ...] = ()
    frame: pd.DataFrame | None = None

    def get_column(self, name: str) -> pd.Series:
        """Return the column `name`, in any case, as text."""
        headers = {normalize_header(header): header for header in self.table}
        header = name if name in self.table else get_by_name("column", normalize_header(name), headers)
        return convert_to_text(self.table[header])

    def add_column(self, name: str, cells: pd.Series) -> tuple[Self, str]:
        """Return this source with `cells` as a column, and its header, which has a suffix if `name` is in use.

        A column that already has those cells is reused, so that applying an option to its own output adds nothing.
        """
        headers = {normalize_header(header): header for header in self.table}
        header = next(
            header
            for header in chain([name], (f"{name}_{number}" for number in count(2)))
            if header not in headers or self.get_column(header).equals(convert_to_text(cells))
        )
        if header in headers:
            return self, headers[header]
        return self._replace(table=self.table.assign(**{header: cells.array})), header

    def take_rows(self, positions: np.ndarray) -> Self:
        """Return the rows at `positions`, which may repeat."""
        return self._replace(
            table=self.table.iloc[positions],
            image_directories=[self.image_directories[position] for position in positions.tolist()],
            frame=None if self.frame is None else self.frame.iloc[positions],
        )


def read_source(data: PathLike | pd.DataFrame, expected_columns: Set[str], encoding: str | None) -> Source:
    """Read `data`, with its sidecar if that describes it. The other arguments are those of `read_table`."""
    source = _read_data(data, expected_columns, encoding)
    return source._replace(sidecar=source.sidecar.match_table(source.table, source.name))


def _read_data(data: PathLike | pd.DataFrame, expected_columns: Set[str], encoding: str | None) -> Source:
    if isinstance(data, pd.DataFrame):
        return _read_frame(data)
    benchmark, _, directory = str(data).partition(":")
    if is_benchmark(data):
        if str(data) in DOWNLOADS:
            directory = benchmark if Path(benchmark).is_dir() else str(DOWNLOADS[benchmark]())
        return _read_benchmark(benchmark, directory)
    path = Path(data).expanduser()
    resembles_benchmark = directory and benchmark.replace("-", "").isalpha() and len(benchmark) > 1  # Not a drive.
    if resembles_benchmark and not path.exists():
        raise InputError(f"There is no file {path}. {format_unknown_name('benchmark', benchmark, BENCHMARKS)}")
    sidecar = Sidecar.read(path)
    digest = compute_file_digest(path) if path.is_file() else ""  # First, in case the file changes meanwhile.
    table = read_table(path, {*expected_columns, *map(normalize_header, sidecar.headers.values())}, encoding)
    file = SourceFile(digest, table.attrs.pop(IS_PARTIAL, False), path.resolve().parent.name)
    if path.suffix.lower() not in DELIMITED_SUFFIXES and _is_converted_output(table, path):
        table = unescape_formulas(table)
    return Source(path.name, table, [str(path.parent.resolve())] * len(table), sidecar, file, (path.resolve(),))


def _is_converted_output(table: pd.DataFrame, path: Path) -> bool:
    """Return whether another program saved a generated table as `path`, keeping any apostrophes of its CSV form."""
    return any(map(is_stamp_header, table)) and not get_sidecar_path(path).exists()


def is_benchmark(data: PathLike) -> bool:
    """Return whether `data` names a benchmark, and not a file."""
    return str(data).partition(":")[0] in BENCHMARKS and not Path(data).is_file()


def extract_embedded_images(source: Source, header: str | None) -> Source:
    """Return `source` with a path for each image that its column `header` holds as bytes."""
    if header is None or (paths := extract_images(source.table[header])) is None:
        return source
    file = source.file and source.file._replace(is_partial=True)
    return source._replace(table=source.table.assign(**{header: paths.to_numpy()}), file=file)


def _read_frame(frame: pd.DataFrame) -> Source:
    """Copy `frame`. Its named index levels become columns, unless one of those names is in use."""
    index_names = frame.index.names
    table = frame.reset_index(drop=not any(index_names) or any(name in frame for name in index_names))
    table = table.set_axis(frame.index if frame.index.nlevels == 1 else table.index).rename(columns=str)
    table.attrs = {}
    if SIDECAR_ATTRIBUTE not in frame.attrs:  # A frame that stancelab returned has no escaped cells.
        table = unescape_formulas(table)
    return Source("DataFrame", table, [str(Path.cwd())] * len(table), Sidecar.from_frame(frame), frame=frame.iloc[:, :])


def _read_benchmark(name: str, directory: str) -> Source:
    if not directory or not Path(directory).expanduser().is_dir():
        raise InputError(f"{name}:DIR needs the benchmark's directory, and {directory!r} is not a directory.")
    root = Path(directory).expanduser().resolve()
    table, codebook_name = BENCHMARKS[name](root)
    table.index = range(1, len(table) + 1)
    return Source(name, table, [str(root)] * len(table), Sidecar(Codebook.read(codebook_name).model_dump()))
