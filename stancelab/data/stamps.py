"""Stamps: a short record, beside each generated cell, of what wrote it, for which post, and with which content.

The stamps of the column `NAME` are the column `NAME_provenance`, so they move with their rows in any program. A stamp
is *verified* if its cell still has the recorded content. Any other filled cell is a person's. The format is

    LLM {COLUMNS} WEIGHTS-REQUEST-CODEBOOK-FLAGS-POST-IMAGE-CONTENT

where every field after the braces is hexadecimal and has a fixed width. `{COLUMNS}` is present only if the prompt
included other columns of the table, and IMAGE then covers their cells too. A different format needs a different shape.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntFlag
from functools import cache, lru_cache
from typing import NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd

from stancelab.data.cells import convert_to_text, normalize_header
from stancelab.data.identity import normalize_target
from stancelab.data.images import UNREADABLE

STAMP_SUFFIX = "_provenance"
DIGEST_LENGTH = 6
DECLARED_CODEBOOK_RANK = 0xFF
RENAME_SAMPLE_SIZE = 200
MIN_COPIED_LABEL_COUNT = 30
"""The number of labels that must all equal a system's predictions before they count as copies of them."""

_NO_DIGEST = "0" * DIGEST_LENGTH
_HEAD, _POST, _IMAGE, _CONTENT = slice(-25), slice(-24, -16), slice(-15, -9), slice(-8, None)
_HEAD_PATTERN = re.compile(r"(.+?)(?: \{([\w,]+)\})? (\w{6})-(\w{6})-([0-9a-f]{2})(\w{6})-([0-9a-f]{3})")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MAX_NUMBER_LENGTH = 24


class Flag(IntFlag):
    """The parts of the post that a request included, and the properties of its reply. The values are stored."""

    TEXT = 0x001
    CONTEXT = 0x002
    SOURCE = 0x004
    TARGET = 0x008
    IMAGE = 0x010
    TRAINED_ON = 0x080
    """The model that wrote the cell was trained or tuned on the row's post."""
    TRUNCATED = 0x100
    UNPARSABLE = 0x200
    EQUALS_LABEL = 0x400
    """The row already had the cell's content as its label, so that label is not a copy of the cell."""
    PROVISIONAL = 0x800
    """A follow-up request for the cell's verdict is outstanding."""


INPUT_FLAGS = Flag.TEXT | Flag.CONTEXT | Flag.SOURCE | Flag.TARGET | Flag.IMAGE


class CellSource(NamedTuple):
    """What wrote a cell.

    Attributes:
        name: The LLM or the model, without any directory.
        weights: A digest of the engine's identity.
        request: A digest of the prompt template and the settings that affect replies.
        codebook_rank: How complete the prompt's codebook was: its label count if inferred, or the maximum if declared.
        codebook: A digest of the parts of the codebook that the prompt included.
        columns: The fields by which the prompt included other columns of the table.
    """

    name: str
    weights: str = _NO_DIGEST
    request: str = _NO_DIGEST
    codebook_rank: int = 0
    codebook: str = _NO_DIGEST
    columns: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """Identifies the LLM, its settings and the prompt template."""
        return f"{self.weights}-{self.request}"

    @property
    def signature(self) -> str:
        """The `key` and the codebook's digest."""
        return f"{self.key}-{self.codebook}"


# Digests that a spreadsheet or pandas does not change


def _normalize_cell(cell: str) -> bytes:
    """Remove formula guards and escaped carriage returns, and give accents, numbers and Booleans one form."""
    cell = unicodedata.normalize("NFC", cell.lstrip("'").replace("_x000D_", ""))
    if 0 < len(cell) <= _MAX_NUMBER_LENGTH:
        if _NUMBER.fullmatch(cell):
            cell = f"{float(cell.replace(',', '.')):.15g}"
        elif cell.lower() in ("true", "false"):
            cell = cell.lower()
    return cell.encode(errors="replace")


def compute_content_digests(cells: Iterable[str]) -> list[str]:
    """Return a digest of each cell that ignores whitespace."""
    return [f"{crc32(_normalize_cell(cell).translate(None, b' \t\r\n')):08x}" for cell in cells]


def _normalize_words(cell: str) -> bytes:
    is_normalized = cell.isprintable() and "  " not in cell  # Splitting every post would take most of the time.
    return (_normalize_cell(cell) if is_normalized else b" ".join(_normalize_cell(cell).split())) + b"\0"


def _normalize_target(target: str) -> bytes:
    return _normalize_words(normalize_target(target))


def _compute_post_digests(rows: pd.DataFrame, inputs: Flag) -> list[str]:
    """Return a digest of each row's text `inputs` that ignores the kind and the amount of whitespace between words."""
    checksums = [0] * len(rows)
    for flag, name in ((Flag.TEXT, "text"), (Flag.CONTEXT, "context"), (Flag.SOURCE, ""), (Flag.TARGET, "target")):
        if flag in inputs:
            cells = (rows[name] if name else rows["context"].where(rows["context"] != "", rows["text"])).tolist()
            # A target's spelling is the most common one in its table, which filtering can change.
            normalize = cache(_normalize_target) if flag is Flag.TARGET else _normalize_words
            checksums = list(map(crc32, map(normalize, cells), checksums, strict=True))
    return [f"{checksum:08x}" for checksum in checksums]


def _compute_image_digests(rows: pd.DataFrame, inputs: Flag, columns: Sequence[pd.Series]) -> list[str]:
    """Return a digest of each row's image, if it is one of the `inputs`, and of its cells in `columns`."""
    digests = [_NO_DIGEST] * len(rows)
    if Flag.IMAGE in inputs:
        digests = [digest[:DIGEST_LENGTH] or _NO_DIGEST for digest in rows["image_digest"].tolist()]
    for column in columns:
        pairs = zip(digests, column.loc[rows.index].tolist(), strict=True)
        digests = [f"{crc32(digest.encode() + _normalize_words(cell)):08x}"[:DIGEST_LENGTH] for digest, cell in pairs]
    return digests


# Writing and reading


def create_stamps(
    source: CellSource,
    inputs: Flag,
    rows: pd.DataFrame,
    cells: Sequence[str],
    cell_flags: Sequence[int],
    columns: Sequence[pd.Series] = (),
) -> pd.Series:
    """Return the stamps of `cells`, which `source` wrote from the `inputs` of the normalized `rows`.

    `columns` has the text of each of `source.columns`.
    """
    name = f"{source.name} {{{','.join(source.columns)}}}" if source.columns else source.name
    prefix = f"{name} {source.key}-{source.codebook_rank:02x}{source.codebook}"
    heads = {flags: f"{prefix}-{inputs | flags:03x}" for flags in set(cell_flags)}
    input_digests = _compute_post_digests(rows, inputs), _compute_image_digests(rows, inputs, columns)
    fields = *input_digests, compute_content_digests(cells)
    stamps = list(map("-".join, zip(map(heads.__getitem__, cell_flags), *fields, strict=True)))
    return pd.Series(stamps, rows.index, dtype=object)


@lru_cache(maxsize=1024)
def _parse_head(head: str) -> tuple[CellSource, Flag] | None:
    if not (match := _HEAD_PATTERN.fullmatch(head)):
        return None
    name, fields, weights, request, codebook_rank, codebook, flags = match.groups()
    columns = tuple(fields.split(",")) if fields else ()
    return CellSource(name, weights, request, int(codebook_rank, 16), codebook, columns), Flag(int(flags, 16))


def find_stamps(stamps: pd.Series, predicate: Callable[[CellSource, Flag], object] = lambda *_: True) -> pd.Series:
    """Return which of `stamps` are well-formed and satisfy `predicate`."""
    heads = [stamp[_HEAD] for stamp in stamps.tolist()]
    matches = {head for head in set(heads) if (parsed := _parse_head(head)) and predicate(*parsed)}
    return pd.Series([head in matches for head in heads], stamps.index, dtype=bool)


def count_sources(stamps: pd.Series) -> dict[CellSource, int]:
    """Return the number of `stamps` from each source, with the most frequent first."""
    counts: dict[CellSource, int] = {}
    for head, count in pd.Series([stamp[_HEAD] for stamp in stamps.tolist()], dtype=object).value_counts().items():
        if parsed := _parse_head(str(head)):
            counts[parsed[0]] = counts.get(parsed[0], 0) + count
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def verify_stamps(cells: pd.Series, stamps: pd.Series) -> pd.Series:
    """Return the text `stamps` whose text `cells` have the recorded content. Every other value is empty."""
    pairs = zip(stamps.tolist(), compute_content_digests(cells.tolist()), strict=True)
    verified = [stamp if stamp[_CONTENT] == digest and _parse_head(stamp[_HEAD]) else "" for stamp, digest in pairs]
    return pd.Series(verified, stamps.index, dtype=object)


def find_stale_stamps(stamps: pd.Series, rows: pd.DataFrame, columns: Mapping[str, pd.Series]) -> pd.Series:
    """Return which `stamps` record another post than their row in `rows`, or other cells than those in `columns`.

    Neither an unreadable image nor the absence of a column from `columns` is a change.
    """
    is_stale = pd.Series(False, stamps.index)
    heads = pd.Series([stamp[_HEAD] for stamp in stamps.tolist()], stamps.index, dtype=object)
    head_inputs = {
        head: (parsed[1] & INPUT_FLAGS, parsed[0].columns) for head in heads.unique() if (parsed := _parse_head(head))
    }
    for inputs, fields in set(head_inputs.values()) - {(Flag(0), ())}:
        mask = heads.isin([head for head in head_inputs if head_inputs[head] == (inputs, fields)])
        selected, selected_stamps = rows[["text", "context", "target", "image_digest"]][mask], stamps[mask].tolist()
        is_stale[mask] = _compare_field(selected_stamps, _POST, _compute_post_digests(selected, inputs))
        if columns.keys() >= set(fields):
            digests = _compute_image_digests(selected, inputs, [columns[field] for field in fields])
            is_comparable = (selected["image_digest"] != UNREADABLE) | (Flag.IMAGE not in inputs)
            is_stale[mask] |= is_comparable & _compare_field(selected_stamps, _IMAGE, digests)
    return is_stale


def _compare_field(stamps: Sequence[str], field: slice, expected: Sequence[str]) -> np.ndarray:
    """Return which `stamps` differ from their `expected` digest in `field`."""
    return np.array([stamp[field] != digest for stamp, digest in zip(stamps, expected, strict=True)], bool)


# Matching stamps to columns


def get_stamp_header(table: pd.DataFrame, header: str) -> str:
    """Return the header that the stamps of the column `header` have in `table`, or would get."""
    name = _join_words(header) + STAMP_SUFFIX
    return next((other for other in table if _join_words(other) == name), header.strip() + STAMP_SUFFIX)


def is_stamp_header(header: str) -> bool:
    """Return whether `header` may name stamps. A merge of two tables appends a suffix to it."""
    return STAMP_SUFFIX in _join_words(header)


@lru_cache(maxsize=4096)
def _join_words(header: str) -> str:
    return re.sub(r"[\s.-]", "_", normalize_header(header))


def read_stamps(table: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the verified stamps of each column that has any well-formed ones, by header."""
    verified = {}
    for header in table if any(map(is_stamp_header, table)) else ():
        if (stamp_header := get_stamp_header(table, header)) in table:
            stamps = convert_to_text(table[stamp_header])
            if any(_parse_head(stamp[_HEAD]) for stamp in stamps):
                verified[header] = verify_stamps(convert_to_text(table[header]), stamps)
    return verified


def find_renamed_columns(table: pd.DataFrame, label_header: str | None) -> dict[str, str]:
    """Return the new header for each column of stamps whose own column was renamed, as `prediction` to `label`."""
    if not (all_stamp_headers := list(filter(is_stamp_header, table))):
        return {}
    stamp_headers = {header: get_stamp_header(table, header) for header in table}
    renames: dict[str, str] = {}
    for orphan in (header for header in all_stamp_headers if header not in stamp_headers.values()):
        stamps = convert_to_text(table[orphan])
        stamps = stamps[find_stamps(stamps)]
        candidates = [
            header
            for header, stamp_header in stamp_headers.items()
            if header not in all_stamp_headers and stamp_header not in (*table, *renames.values())
        ]
        scores = {header: _compute_match_share(table[header], stamps, header == label_header) for header in candidates}
        # Another rater's labels agree with many verdicts by chance, whereas free text does not.
        is_categorical = 2 * len({stamp[_CONTENT] for stamp in stamps}) <= len(stamps)
        matches = [
            header for header in scores if scores[header] >= (0.9 if is_categorical and header != label_header else 0.5)
        ]
        if matches:
            renames[orphan] = stamp_headers[max(matches, key=scores.__getitem__)]
    return renames


def _compute_match_share(cells: pd.Series, stamps: pd.Series, is_label: bool) -> float:
    """Return the share of the filled `cells` that `stamps` verify, in a sample of their rows."""
    if is_label:
        stamps = stamps[find_stamps(stamps, lambda _, flags: Flag.EQUALS_LABEL not in flags)]
    stamps = stamps[:: max(1, len(stamps) // RENAME_SAMPLE_SIZE)]
    cells = convert_to_text(cells.loc[stamps.index])
    return (verify_stamps(cells, stamps) != "").sum() / max(1, (cells != "").sum())


def find_generated_labels(labels: pd.Series, label_header: str, stamps: Mapping[str, pd.Series]) -> list[pd.Series]:
    """Return the stamps that verify label cells, for each column of stamps that shows that a system wrote labels.

    Those are the label column's own verified stamps, and those of a column that every later label was copied from.
    """
    generated = []
    for header, column_stamps in stamps.items():
        is_later_label = find_stamps(column_stamps, lambda _, flags: Flag.EQUALS_LABEL not in flags) & (labels != "")
        matches = verify_stamps(labels[is_later_label], column_stamps[is_later_label])
        if header == label_header or (len(matches) >= MIN_COPIED_LABEL_COUNT and (matches != "").all()):
            generated.append(matches)
    return generated
