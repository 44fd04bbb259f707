"""Read the rows of a damaged SQLite file page by page, so that a damaged page costs only its own rows.

SQLite stops at the first damaged page, and Python's build of it lacks the recovery extension. The layout is described
at https://www.sqlite.org/fileformat2.html. A row from here must be checked against its checksum.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import accumulate
from mmap import ACCESS_READ, mmap
from pathlib import Path

from stancelab.cache.database import PAGE_SIZE, get_log_path

_TABLE_LEAF_TYPE = 0x0D
_LOG_HEADER_SIZE, _FRAME_HEADER_SIZE = 32, 24
_MAX_LOCAL_SIZE, _MIN_LOCAL_SIZE = PAGE_SIZE - 35, (PAGE_SIZE - 12) * 32 // 255 - 23
_OVERFLOW_SIZE = PAGE_SIZE - 4
_FIXED_FIELD_SIZES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)
_RECORD_START = re.compile(rb"(?=[\x0d-\x18]\x00[\x80-\xff]?[\x00-\x7f]\x09)")
"""Matches a record's header size, and the types of its `rowid` (NULL), `key` (text) and `raw` (1)."""

type Pages = dict[int, tuple[mmap, int]]
"""The file and the offset of the latest version of each page, by page number."""


def _locate_pages(database: mmap | None, log: mmap | None) -> Pages:
    offsets = range(0, len(database or b""), PAGE_SIZE)
    pages = {number: (database, offset) for number, offset in enumerate(offsets, 1) if database}
    uncommitted_pages: Pages = {}
    page_count = len(pages)
    frame_size = _FRAME_HEADER_SIZE + PAGE_SIZE
    for offset in range(_LOG_HEADER_SIZE, len(log or b"") - frame_size + 1, frame_size):
        if log and log[offset + 8 : offset + 16] == log[16:24]:  # A frame with another salt is obsolete.
            number, committed_page_count = struct.unpack_from(">II", log, offset)
            uncommitted_pages[number] = log, offset + _FRAME_HEADER_SIZE
            if committed_page_count:
                pages.update(uncommitted_pages)
                uncommitted_pages, page_count = {}, committed_page_count
    return {number: location for number, location in pages.items() if number <= page_count}


def _read_page(pages: Pages, number: int) -> bytes:
    file, offset = pages[number]
    return file[offset : offset + PAGE_SIZE]


def _read_varint(page: bytes, offset: int) -> tuple[int, int]:
    """Return the variable-length integer at `offset`, and the offset after it."""
    value = 0
    while page[offset] & 0x80:
        value, offset = value << 7 | page[offset] & 0x7F, offset + 1
    return value << 7 | page[offset], offset + 1


def _find_records(page: bytes) -> list[int]:
    """Return the offset of each record in `page`. Unless its cell pointers are intact, search for the records."""
    found_offsets = [match.start() for match in _RECORD_START.finditer(page)]
    with suppress(IndexError, struct.error):
        if page[0] == _TABLE_LEAF_TYPE:
            pointers = struct.unpack_from(f">{int.from_bytes(page[3:5])}H", page, 8)
            offsets = [_read_varint(page, _read_varint(page, pointer)[1])[1] for pointer in pointers]
            if offsets and set(offsets) <= set(found_offsets):  # The search also finds deleted records.
                return offsets
    return found_offsets


def _read_record(pages: Pages, page: bytes, start: int) -> tuple[bytes, bytes]:
    """Return the key and the value of the record at `start`, which may continue in overflow pages."""
    header_size, offset = _read_varint(page, start)
    field_sizes = []
    while offset < start + header_size:
        field_type, offset = _read_varint(page, offset)
        field_sizes.append(_FIXED_FIELD_SIZES[field_type] if field_type < 12 else (field_type - 12) // 2)
    *field_offsets, size = accumulate(field_sizes, initial=header_size)
    local_size = size if size <= _MAX_LOCAL_SIZE else _MIN_LOCAL_SIZE + (size - _MIN_LOCAL_SIZE) % _OVERFLOW_SIZE
    end = start + (local_size if local_size <= _MAX_LOCAL_SIZE else _MIN_LOCAL_SIZE)
    record, next_number = bytearray(page[start:end]), int.from_bytes(page[end : end + 4])
    while len(record) < min(size, len(pages) * PAGE_SIZE):
        page = _read_page(pages, next_number)
        (next_number,) = struct.unpack_from(">I", page)
        record += page[4:]
    return bytes(record[field_offsets[1] : field_offsets[2]]), bytes(record[field_offsets[-1] : size])


def salvage_rows(path: Path) -> Iterator[tuple[bytes, bytes]]:
    """Yield the key and the value of every row that can be found in the database `path` and its write-ahead log."""
    with ExitStack() as stack:

        def map_file(file_path: Path) -> mmap | None:
            if not file_path.is_file() or not file_path.stat().st_size:
                return None
            with file_path.open("rb") as file:
                return stack.enter_context(mmap(file.fileno(), 0, access=ACCESS_READ))

        pages = _locate_pages(map_file(path), map_file(get_log_path(path)))
        for number in sorted(pages):
            page = _read_page(pages, number)
            for start in _find_records(page):
                with suppress(LookupError, struct.error):  # The record is damaged, or is other data that resembles one.
                    yield _read_record(pages, page, start)
