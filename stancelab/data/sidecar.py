"""Store a table's metadata: in a file beside a written table, or in the `attrs` of a DataFrame."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pandas as pd

from stancelab.data.cells import convert_to_text, normalize_header
from stancelab.data.provenance import ColumnProvenance, parse_provenance, serialize_provenance
from stancelab.data.stamps import compute_content_digests, is_stamp_header
from stancelab.utils.errors import InputError
from stancelab.utils.files import read_json, write_json

logger = logging.getLogger(__name__)

SIDECAR_FORMAT = 2
"""Format 1 has no `sources` and no `samples`, and its table has no stamps."""
SIDECAR_ATTRIBUTE = "stancelab"
SAMPLE_SIZE = 64


def get_sidecar_path(table_path: Path) -> Path:
    """Return the path of the file that holds the metadata of the table `table_path`."""
    return table_path.with_name(f"{table_path.name}.stancelab.json")


def sample_columns(table: pd.DataFrame, headers: Iterable[str]) -> dict[str, str]:
    """Return the digests of some evenly spaced cells, separated by spaces, for each of `headers` that has any."""
    rows = table.iloc[:: len(table) // SAMPLE_SIZE + 1]
    samples = {normalize_header(header): " ".join(sorted(_compute_digest_set(rows[header]))) for header in headers}
    return {header: sample for header, sample in samples.items() if sample}


def _compute_digest_set(cells: pd.Series) -> set[str]:
    return set(compute_content_digests(filter(None, convert_to_text(cells).tolist())))


@dataclass(frozen=True)
class Sidecar:
    """Hold the metadata that a table's cells cannot.

    Args:
        codebook_fields: The fields of the table's `Codebook`, not yet validated.
        headers: The table's header for each column whose name differs from it.
        provenance: The LLM and the prompt of each generated column, by column name.
        sources: Those of the cells in other columns, such as one that several LLMs wrote, by `CellSource.key`.
        samples: The result of `sample_columns` for the posts and the generated columns, which identifies the table.
    """

    codebook_fields: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    provenance: dict[str, ColumnProvenance] = field(default_factory=dict)
    sources: dict[str, ColumnProvenance] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "format": SIDECAR_FORMAT,
            "codebook": self.codebook_fields,
            "columns": self.headers,
            "origins": serialize_provenance(self.provenance),
            "sources": serialize_provenance(self.sources),
            "samples": self.samples,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], source: object) -> Self:
        """Parse the result of `to_dict`. `source` names it in an error message."""
        provenance, sources = (parse_provenance(stored.get(key, {}), source) for key in ("origins", "sources"))
        headers, samples = stored.get("columns", {}), stored.get("samples", {})
        for key, value in {"columns": headers, "samples": samples}.items():
            if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
                raise InputError(f"Cannot read the `{key}` of {source}: it must be an object of strings.")
        return cls(stored.get("codebook", {}), headers, provenance, sources, samples)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Return the metadata in `frame.attrs`, which is empty if there is none."""
        return cls.from_dict(frame.attrs.get(SIDECAR_ATTRIBUTE, {}), "the DataFrame")

    @classmethod
    def read(cls, table_path: Path) -> Self:
        """Return the metadata of the table `table_path`, which is empty if it has no sidecar file."""
        if not table_path.is_file() or not (path := get_sidecar_path(table_path)).exists():
            return cls()
        return cls.from_dict(read_json(path, SIDECAR_FORMAT, oldest=1), path)

    def write(self, table_path: Path, file_record: Mapping[str, Any] | None = None) -> None:
        """Write the sidecar file of the table `table_path`. `file_record` identifies that version of the table."""
        write_json(get_sidecar_path(table_path), self.to_dict() | {"file": file_record})

    def match_table(self, table: pd.DataFrame, table_name: str) -> Self:
        """Return this metadata if it was written for `table` or an earlier version of it, and otherwise none."""
        if self._describes_table(table):
            return self
        if self.headers or self.codebook_fields.get("labels") or self.codebook_fields.get("domain"):
            logger.warning(
                f"The stored codebook and --column options of {table_name} belong to another table, and are ignored."
            )
        return type(self)()

    def find_header(self, table: pd.DataFrame, name: str) -> str | None:
        """Return the header that the column `name` had when the table was written, if `table` still has it."""
        expected = normalize_header(self.headers.get(name, name))
        return next((header for header in table if normalize_header(header) == expected), None)

    def matches_column(self, table: pd.DataFrame, header: str) -> bool:
        """Return whether the column `header` still has one of its sampled cells. Without a sample, it is assumed to."""
        if normalize_header(header) not in self.samples:
            return True
        sample = set(self.samples[normalize_header(header)].split())
        return any(not sample.isdisjoint(_compute_digest_set(cells)) for cells in (table[header][:1000], table[header]))

    def _describes_table(self, table: pd.DataFrame) -> bool:
        if not self.samples:  # In format 1, the only evidence is the absence of every generated column.
            displaces_text = "text" in self.headers and "text" in map(normalize_header, table)
            lacks_columns = self.provenance and not any(self.find_header(table, name) for name in self.provenance)
            return not (displaces_text and lacks_columns)
        # Filtering may remove every sampled row, but not the stamps of the others.
        keys = [entry.key for entry in self.provenance.values() if entry.key] + list(self.sources)
        for header in table:
            if is_stamp_header(header) and any(key in str(stamp) for stamp in table[header] for key in keys):
                return True
        sampled_headers = [self.find_header(table, name) for name in ("text", *self.provenance)]
        header = next((header for header in sampled_headers if header and normalize_header(header) in self.samples), "")
        return bool(header) and self.matches_column(table, header)
