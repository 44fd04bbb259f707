"""Concatenate the tables of several files, and record each row's file."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from stancelab.data.backups import SourceFile
from stancelab.data.cells import convert_to_text, normalize_header
from stancelab.data.normalization import STANDARD_COLUMNS
from stancelab.data.sidecar import Sidecar
from stancelab.data.sources import Source
from stancelab.data.splits import SPLIT_SPELLINGS
from stancelab.utils.errors import InputError, format_list

logger = logging.getLogger(__name__)

SOURCE_COLUMN = "source_file"


def concatenate_sources(sources: Mapping[str, Source], columns: Mapping[str, str], text_names: Sequence[str]) -> Source:
    """Return one source with the rows and the columns of all `sources`, which are keyed by relative path.

    `columns` has the header that the user chose for each role, and `text_names` the columns of the text.
    A row's number becomes text: `12 of b.csv`.
    """
    sources = _drop_earlier_outputs(sources)
    sidecar = _merge_sidecars(sources)
    tables = _align_headers(sources, sidecar.headers | dict(columns))
    tables = {name: _number_rows(table, name) for name, table in tables.items()}
    _warn_about_missing_columns(tables, columns)
    _warn_about_missing_text(tables, text_names)
    _warn_about_repeated_rows(tables)
    if "split" not in columns:
        tables = _add_file_splits(tables, sidecar.headers.get("split") or "split")
    table = pd.concat(tables.values())
    names = pd.Series([name for name, part in tables.items() for _ in range(len(part))], table.index, dtype=object)
    combined = Source(
        name=format_list([Path(name).name for name in sources], 3, " + "),
        table=table,
        image_directories=[directory for source in sources.values() for directory in source.image_directories],
        sidecar=sidecar,
        file=SourceFile("", is_partial=True, directory_name=_get_root_name(sources)),
        paths=tuple(path for source in sources.values() for path in source.paths),
    )
    return combined.add_column(SOURCE_COLUMN, names)[0]


def _get_root_name(sources: Mapping[str, Source]) -> str:
    name, source = next(iter(sources.items()))
    return source.paths[0].parents[min(name.count("/"), len(source.paths[0].parents) - 1)].name


def _number_rows(table: pd.DataFrame, file_name: str) -> pd.DataFrame:
    """Index `table` by row number and file. As objects, integers do not become floats beside missing cells."""
    return table.astype(object).set_axis(pd.Index([f"{number} of {file_name}" for number in table.index], dtype=object))


def _drop_earlier_outputs(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Drop each table that was written from the other files, as `--out out.csv` is when `*.csv` is read again."""
    kept_sources = {}
    for name, source in sources.items():
        headers = [header for header in source.table if re.fullmatch(rf"{SOURCE_COLUMN}(_\d+)?", header)]
        origins = sorted(set(source.get_column(headers[-1])) - {""}) if headers and source.sidecar.samples else []
        other_names = [f"/{other}" for other in sources if other != name]
        repeated = [origin for origin in origins if any(other.endswith(f"/{origin}") for other in other_names)]
        if not repeated:
            kept_sources[name] = source
        elif repeated == origins:
            logger.warning(
                f"Skipping {name}, which was written from {format_list(origins)}. To read it, pass it alone."
            )
        else:
            raise InputError(f"{name} already has the rows of {format_list(repeated)}. Pass each row only once.")
    return kept_sources


def _merge_sidecars(sources: Mapping[str, Source]) -> Sidecar:
    """Merge the files' metadata. A codebook is kept only if every file that has one agrees."""
    sidecars = [source.sidecar for source in sources.values()]
    codebooks = [sidecar.codebook_fields for sidecar in sidecars if any(sidecar.codebook_fields.values())]
    if any(codebook != codebooks[0] for codebook in codebooks):
        logger.warning("The files have different stored codebooks, which are ignored. Select one with --codebook.")
        codebooks = []
    return Sidecar(
        codebook_fields=codebooks[0] if codebooks else {},
        headers={role: header for sidecar in reversed(sidecars) for role, header in sidecar.headers.items()},
        provenance={
            name: entry
            for name, entry in sidecars[0].provenance.items()
            if all(sidecar.provenance.get(name) == entry for sidecar in sidecars)
        },
        sources={
            key: entry
            for sidecar in sidecars
            for key, entry in [*sidecar.sources.items(), *((entry.key, entry) for entry in sidecar.provenance.values())]
            if key
        },
    )


def _simplify_header(header: str) -> str:
    return re.sub(r"[\s_.-]", "", normalize_header(header))


def _align_headers(sources: Mapping[str, Source], columns: Mapping[str, str]) -> dict[str, pd.DataFrame]:
    """Return the tables with one spelling of each header, regardless of case and separators.

    A file that lacks the header that `columns` gives a role supplies that role from its own column for it.
    """
    spellings: dict[str, str] = {}
    for header in (header for source in sources.values() for header in source.table):
        spellings.setdefault(_simplify_header(header), header)
    tables = {}
    for name, source in sources.items():
        keys = [_simplify_header(header) for header in source.table]
        for role, header in columns.items():
            key, own_key = _simplify_header(header), _simplify_header(source.sidecar.headers.get(role, role))
            if key in spellings and key not in keys and own_key in keys:
                keys[keys.index(own_key)] = key
        renames = {
            header: spellings[key] for header, key in zip(source.table, keys, strict=True) if keys.count(key) == 1
        }
        tables[name] = source.table.rename(columns=renames)
    return tables


def _warn_about_missing_columns(tables: Mapping[str, pd.DataFrame], columns: Mapping[str, str]) -> None:
    """Warn about a file that lacks a standard column but has one of its own, which may be the same one."""
    headers = {name: set(map(normalize_header, table)) for name, table in tables.items()}
    common_headers = set.intersection(*headers.values())
    for role in STANDARD_COLUMNS:
        header = normalize_header(columns.get(role, role))
        owners = [own_headers for own_headers in headers.values() if header in own_headers]
        for name, own_headers in headers.items() if owners else ():
            if header not in own_headers and (candidates := own_headers - common_headers.union(*owners)):
                logger.warning(
                    f"{name} has no column {header!r}, unlike other files. "
                    f"If it is among {format_list(sorted(candidates))}, pass --column {role}=NAME."
                )


def _warn_about_missing_text(tables: Mapping[str, pd.DataFrame], text_names: Sequence[str]) -> None:
    for text_name in map(normalize_header, text_names):
        names = [name for name, table in tables.items() if text_name not in map(normalize_header, table)]
        if 0 < len(names) < len(tables):
            logger.warning(f"The text lacks the column {text_name!r} in {format_list(names)}, unlike in other files.")


def _warn_about_repeated_rows(tables: Mapping[str, pd.DataFrame]) -> None:
    """Warn about a row that equals a row of an earlier file in every shared column, as in overlapping exports."""
    headers = list(set.intersection(*(set(table) for table in tables.values())))
    seen_rows: set[tuple[str, ...]] = set()
    row_numbers = []
    for table in tables.values() if headers else ():
        rows = list(zip(*(convert_to_text(table[header]).tolist() for header in headers), strict=True))
        row_numbers += [number for number, row in zip(table.index, rows, strict=True) if row in seen_rows]
        seen_rows.update(rows)
    if row_numbers:
        logger.warning(
            f"{len(row_numbers):,} row(s) repeat a row of an earlier file, and count twice: "
            f"row {format_list(row_numbers)}."
        )


def _find_split(file_name: str) -> str | None:
    """Return the split that is a word of `file_name`, if exactly one is."""
    words = re.findall(r"[^\W\d_]+", file_name.casefold())
    splits = {SPLIT_SPELLINGS[word] for word in words if word in SPLIT_SPELLINGS}
    return splits.pop() if len(splits) == 1 else None


def _add_file_splits(tables: dict[str, pd.DataFrame], split_header: str) -> dict[str, pd.DataFrame]:
    """Give each table without a split column the split in its file's name, if the names have at least two splits."""
    splits = {name: split for name in tables if (split := _find_split(name))}
    if len(set(splits.values())) < 2:
        return tables
    headers = (header for table in tables.values() for header in table)
    split_header = next((header for header in headers if normalize_header(header) == split_header), split_header)
    if splits := {name: split for name, split in splits.items() if split_header not in tables[name]}:
        listing = format_list([f"{name} is {split}" for name, split in splits.items()])
        logger.info(f"The file names give the splits: {listing}. To ignore them, pass --column split=none.")
    return tables | {name: tables[name].assign(**{split_header: split}) for name, split in splits.items()}
