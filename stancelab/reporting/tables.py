"""A table of formatted text, which the terminal, the report and the exported markup all show."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    """A titled table whose cells are already formatted."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    text_column_count: int = 1
    """The number of leading columns that hold text. The other columns hold numbers, and are right-aligned."""
    explanation: str = ""
    """What the table shows and what its terms mean. Only the report has it."""
    group_titles: Mapping[int, str] = field(default_factory=dict)
    """The title of each group of rows, by the index of its first row."""
    best_cells: Set[tuple[int, int]] = frozenset()
    """The row and column indices of the best scores, which every format but the terminal sets in bold."""

    @property
    def numeric_column_count(self) -> int:
        return len(self.header) - self.text_column_count

    @property
    def markup_note(self) -> str:
        """The note for the formats that have bold type."""
        return f"{self.note} The best score in each column is in bold." if self.best_cells else self.note


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    """Return `value` formatted by `format_spec`, or a dash if it is None."""
    return "-" if value is None else format(value, format_spec)


def format_mean(value: float | None, deviation: float | None) -> str:
    """Return a mean over seeds, with its standard `deviation` if it has one."""
    return format_number(value) + ("" if deviation is None else f" ±{deviation:.3f}")


def format_p_value(p_value: float, equals_prefix: str = "") -> str:
    """Return `p_value` to three decimal places after `equals_prefix`, or `< 0.001`."""
    return "< 0.001" if p_value < 0.001 else f"{equals_prefix}{p_value:.3f}"


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or the regular plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
