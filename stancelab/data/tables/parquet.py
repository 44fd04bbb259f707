"""Read and write Parquet files."""

import json
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from stancelab.data.cells import format_cell, replace_surrogates
from stancelab.data.tables.rows import IS_PARTIAL
from stancelab.utils.errors import InputError, format_list

UNLABELLED_CLASS_INDEX = -1


def _read_class_names(path: Path) -> dict[str, list[str]]:
    """Return the class names of each column that Hugging Face Datasets stored as a `ClassLabel`."""
    from pyarrow.parquet import read_schema

    metadata = json.loads((read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    return {
        header: feature["names"]
        for header, feature in (metadata.get("info", {}).get("features") or {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _decode_classes(column: pd.Series, class_names: list[str]) -> pd.Series:
    indices = column.fillna(UNLABELLED_CLASS_INDEX).astype("int64")
    if row_numbers := indices.index[~indices.between(UNLABELLED_CLASS_INDEX, len(class_names) - 1)].tolist():
        raise InputError(
            f"the {column.name} of row {format_list(row_numbers)} is not the index of one of the classes in the "
            f"file's metadata ({format_list(class_names)})."
        )
    return indices.map(dict(enumerate(class_names)))


def read_parquet(path: Path, expected_columns: Collection[str], encoding: str | None) -> pd.DataFrame:
    """Read a Parquet file. A named index becomes a column, and a class index becomes the class's name."""
    table = pd.read_parquet(path, dtype_backend="pyarrow")
    table = table.reset_index(drop=not any(table.index.names))
    table = table.set_axis(range(1, len(table) + 1)).rename(columns=str)
    for header, class_names in _read_class_names(path).items():
        if header in table and pd.api.types.is_integer_dtype(table[header]):
            table[header] = _decode_classes(table[header], class_names)
            table.attrs[IS_PARTIAL] = True
    return table


def _has_mixed_types(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("mixed", "mixed-integer") and len(set(map(type, column.dropna()))) > 1


def _is_storable(column: pd.Series) -> bool:
    """Return whether Parquet has a type for the objects in `column`. It has none for an empty dict."""
    import pyarrow as pa

    try:
        return not _has_mixed_types(column) and "struct<>" not in str(pa.array(column, from_pandas=True).type)
    except pa.ArrowException, UnicodeEncodeError, OverflowError:
        return False


def write_parquet(table: pd.DataFrame, path: Path) -> None:
    """Write a Parquet file. A column that Parquet cannot store, such as one of mixed types, becomes text."""
    table = table.copy(deep=False)
    for header in table.columns:
        if table[header].dtype == object and not _is_storable(table[header]):
            texts = [replace_surrogates(format_cell(cell)) for cell in table[header].tolist()]
            table[header] = pd.Series(texts, table.index, dtype=object).where(table[header].notna(), None)
    table.attrs = {}
    table.to_parquet(path, index=False)
