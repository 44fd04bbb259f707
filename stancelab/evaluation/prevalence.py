"""The reported shares of each group of posts, and the differences between groups."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from stancelab.data.grouping import BLANK_GROUP
from stancelab.evaluation.share_intervals import (
    ERROR_RATE,
    ShareEstimate,
    compute_difference_interval,
    compute_worst_case_sample_size,
)

MIN_GOLD_ROW_COUNT = 20
"""A group with fewer gold rows is flagged, and is not compared with others."""


@dataclass
class LabelShare:
    """The prevalence of one label among the `rows` posts of one target and `group`.

    `naive` is the share of predictions. `share` is corrected with the `gold_rows` labelled posts, and has the 95%
    interval from `low` to `high`. Those three are None if no post is labelled. `additional_gold_rows` is about how many
    more labels would bring all the group's intervals to the requested width, or None if no larger sample would.
    """

    target: str
    label: str
    rows: int
    gold_rows: int
    naive: float
    share: float | None = None
    low: float | None = None
    high: float | None = None
    group: dict[str, str] = field(default_factory=dict)
    too_few_gold_rows: bool = False
    additional_gold_rows: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "group": self.group,
            "label": self.label,
            "rows": self.rows,
            "gold_rows": self.gold_rows,
            "naive": self.naive,
            "share": self.share,
            "low": self.low,
            "high": self.high,
            "too_few_gold_rows": self.too_few_gold_rows,
            "additional_gold_rows": self.additional_gold_rows,
        }


@dataclass
class ShareDifference:
    """A label's share where `column` is `first`, minus its share where it is `second`.

    `target` and `group` hold the values that both sides have in common, so `target` is None if it is the `column`.
    `low` to `high` is the 95% interval. The simultaneous intervals of all differences hold together with 95%.
    """

    target: str | None
    group: dict[str, str]
    column: str
    first: str
    second: str
    label: str
    difference: float
    low: float
    high: float
    simultaneous_low: float
    simultaneous_high: float

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "group": self.group,
            "column": self.column,
            "first": self.first,
            "second": self.second,
            "label": self.label,
            "difference": self.difference,
            "low": self.low,
            "high": self.high,
            "simultaneous_low": self.simultaneous_low,
            "simultaneous_high": self.simultaneous_high,
        }


class Cell(NamedTuple):
    """The rows that have the same `values` of `target` and of the grouping columns, with their estimate."""

    values: dict[str, str]
    row_count: int
    gold_row_count: int
    naive_shares: np.ndarray
    estimate: ShareEstimate | None

    @property
    def has_too_few_gold_rows(self) -> bool:
        return self.estimate is None or (self.estimate.error is not None and self.gold_row_count < MIN_GOLD_ROW_COUNT)

    def count_additional_labels(self, width: float) -> int | None:
        """Return about how many more labels make every interval `width` wide. Too few cannot predict their variance."""
        if self.estimate is None or self.has_too_few_gold_rows:
            return max(0, compute_worst_case_sample_size(self.row_count, width) - self.gold_row_count)
        return self.estimate.count_additional_labels(self.gold_row_count, width)


def list_shares(cell: Cell, labels: Sequence[str], interval_width: float) -> list[LabelShare]:
    """Return the share of each of `labels` in `cell`."""
    group, additional_count = dict(cell.values), cell.count_additional_labels(interval_width)
    target, shares = group.pop("target"), []
    for label, naive_share in zip(labels, cell.naive_shares.tolist(), strict=True):
        shares.append(LabelShare(target, label, cell.row_count, cell.gold_row_count, naive_share, group=group))
        shares[-1].too_few_gold_rows, shares[-1].additional_gold_rows = cell.has_too_few_gold_rows, additional_count
    if cell.estimate:
        values = np.vstack([cell.estimate.shares, cell.estimate.compute_interval()]).T.tolist()
        for share, label_values in zip(shares, values, strict=True):
            share.share, share.low, share.high = label_values
    return shares


def list_differences(
    cells: Sequence[Cell], labels: Sequence[str], columns: Sequence[str], time_columns: Collection[str]
) -> list[ShareDifference]:
    """Compare the sorted `cells` that differ in only one of `columns`. Bonferroni's correction covers all results."""
    pairs = [(column, *pair) for column in columns for pair in _pair_cells(cells, column, column in time_columns)]
    differences = []
    for column, second, first in pairs:
        assert first.estimate and second.estimate
        group = {name: value for name, value in first.values.items() if name != column}
        target = group.pop("target", None)
        intervals = (
            compute_difference_interval(first.estimate, second.estimate, error_rate)
            for error_rate in (ERROR_RATE, ERROR_RATE / (len(pairs) * len(labels)))
        )
        values = np.vstack([first.estimate.shares - second.estimate.shares, *intervals]).T.tolist()
        differences += [
            ShareDifference(target, group, column, first.values[column], second.values[column], label, *label_values)
            for label, label_values in zip(labels, values, strict=True)
        ]
    return differences


def _pair_cells(cells: Sequence[Cell], column: str, is_time: bool) -> Iterator[tuple[Cell, Cell]]:
    """Yield each pair of cells with enough gold rows that differ only in `column`; for periods, consecutive ones."""
    series = defaultdict(list)
    for cell in cells:
        if not cell.has_too_few_gold_rows and not (is_time and cell.values[column] == BLANK_GROUP):
            series[tuple(value for name, value in cell.values.items() if name != column)].append(cell)
    for series_cells in series.values():
        yield from pairwise(series_cells) if is_time else combinations(series_cells, 2)
