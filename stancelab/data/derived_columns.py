"""Add the text, image and target columns that the options of `load` describe.

They become ordinary columns of the table, so a table that is written from it loads without those options.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from stancelab.data.cells import convert_to_text, normalize_header
from stancelab.data.identity import normalize_target
from stancelab.data.sources import Source
from stancelab.utils.errors import InputError, format_list, split_names

TEXT_SEPARATOR = "\n"


def list_targets(target: str | Iterable[str] | None) -> list[str]:
    """Return the distinct targets in `target`. A string is one target, even if it has commas."""
    targets: dict[str, str] = {}
    for name in [target] if isinstance(target, str) else target or []:
        if not isinstance(name, str):
            raise InputError(f"target must be a string or a list of strings, and {name!r} is not a string.")
        targets.setdefault(normalize_target(name), name.strip())
    return list(filter(None, targets.values()))


def join_text_columns(source: Source, names: Iterable[str], line_break: str | None) -> pd.Series:
    """Return each row's non-empty cells of the columns `names`, one per line, with `line_break` as a newline."""
    rows = zip(*(source.get_column(name).tolist() for name in names), strict=True)
    texts = [TEXT_SEPARATOR.join(filter(None, cells)) for cells in rows]
    if line_break:
        texts = [text.replace(line_break, "\n").strip() for text in texts]
    return pd.Series(texts, source.table.index, dtype=object)


def check_text_columns(names: Iterable[str], headers: Mapping[str, str]) -> None:
    """Raise an `InputError` if one of the columns `names` holds the gold label or the split."""
    for role in ("label", "split"):
        if role in headers and normalize_header(headers[role]) in map(normalize_header, split_names(names)):
            raise InputError(f"--text-columns includes {headers[role]!r}, the {role} column, which no model may read.")


def repeat_for_targets(source: Source, headers: Mapping[str, str], targets: list[str]) -> tuple[Source, str]:
    """Repeat each row that has no target once for each of `targets`. Return that source and its target header."""
    table = source.table
    blank_cells = pd.Series("", table.index, dtype=object)
    cells, labels = (
        convert_to_text(table[headers[role]]) if role in headers else blank_cells for role in ("target", "label")
    )
    is_repeated = (cells == "").to_numpy()
    if row_numbers := table.index[is_repeated & (labels != "").to_numpy()].tolist():
        raise InputError(
            f"Row {format_list(row_numbers)} has a label but no target, so the label could be toward any of "
            f"{format_list(targets)}. Fill its target, set one --target, or ignore the labels with --column label=none."
        )
    source = source.take_rows(np.repeat(np.arange(len(table)), np.where(is_repeated, len(targets), 1)))
    values = [target for cell in cells.tolist() for target in ([cell] if cell else targets)]
    filled_cells = pd.Series(values, source.table.index, dtype=object)
    if "target" not in headers:
        return source.add_column("target", filled_cells)
    return source._replace(table=source.table.assign(**{headers["target"]: filled_cells.array})), headers["target"]
