"""Write lines, tables and JSON to standard output, and log messages to standard error.

rich is imported on use, so that `--help` does not load it.
"""

import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from stancelab.utils.errors import replace_control_characters

if TYPE_CHECKING:
    from stancelab.reporting.tables import Table

REDIRECTED_OUTPUT_WIDTH = 200


class ConsoleHandler(logging.Handler):
    """Write records through the console that draws progress bars, so that a message does not corrupt a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from stancelab.utils.progress import console

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            console.print(prefix + replace_control_characters(self.format(record)))
        except Exception:
            self.handleError(record)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Show the library's messages from level INFO, and its progress bars, for the duration of the block."""
    logger, handler = logging.getLogger("stancelab"), ConsoleHandler()
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def print_line(text: str = "") -> None:
    """Print `text` without its control characters."""
    print(replace_control_characters(text))


def print_tables(tables: Iterable[Table]) -> None:
    """Print each table with its title and its note. Text columns wrap, and numeric ones do not."""
    import rich.box
    import rich.table
    from rich.console import Console
    from rich.text import Text

    def create_text(text: str, style: str = "") -> Text:
        return Text(replace_control_characters(text), style)

    console = Console(width=None if sys.stdout.isatty() else REDIRECTED_OUTPUT_WIDTH)
    for table in tables:
        rendered = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for index, title in enumerate(table.header):
            if index < table.text_column_count:
                rendered.add_column(create_text(title), overflow="fold")
            else:
                min_width = max(len(row[index]) for row in table.rows)
                rendered.add_column(create_text(title), justify="right", overflow="fold", min_width=min_width)
        for row in table.rows:
            rendered.add_row(*(create_text(cell) for cell in row))
        console.print(create_text(f"\n{table.title}", "bold"), rendered, sep="\n")
        if table.note:
            console.print(create_text(table.note, "dim"))


def _encode_scalar(value: Any) -> Any:
    """Convert a path or a NumPy scalar, which `json` rejects."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item()


def format_json(content: Mapping[str, Any]) -> str:
    """Return `content` as one line of JSON, with its newline."""
    return json.dumps(content, default=_encode_scalar) + "\n"


def print_json(content: Mapping[str, Any]) -> None:
    """Print `content` as one line of JSON."""
    sys.stdout.write(format_json(content))
