"""Tables as Markdown."""

import re
from collections.abc import Iterable

from stancelab.reporting.tables import Table
from stancelab.utils.errors import replace_control_characters


def format_markdown(tables: Iterable[Table]) -> str:
    """Return `tables` as GitHub-flavoured Markdown."""
    return "\n\n".join(map(_format_table, tables)) + "\n"


def _escape_text(text: str) -> str:
    return re.sub(r"([\\|*_`<>\[\]&~$])", r"\\\1", replace_control_characters(" ".join(text.split())))


def _format_table(table: Table) -> str:
    alignments = ["---"] * table.text_column_count + ["---:"] * table.numeric_column_count
    rows = [list(map(_escape_text, row)) for row in table.rows]
    for row_index, column_index in table.best_cells:
        rows[row_index][column_index] = f"**{rows[row_index][column_index]}**"
    lines = [f"| {' | '.join(row)} |" for row in (map(_escape_text, table.header), alignments, *rows)]
    blocks = f"**{_escape_text(table.title)}**", "\n".join(lines), _escape_text(table.markup_note)
    return "\n\n".join(filter(None, blocks))
