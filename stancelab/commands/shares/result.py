"""The result of `prevalence`, and the files that it is written to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from stancelab.data.grouping import Groups
from stancelab.data.tables import check_output, read_table, write_table
from stancelab.evaluation.prevalence import LabelShare, ShareDifference
from stancelab.utils.errors import InputError, format_list
from stancelab.utils.files import PathLike, check_writable

PLOT_SUFFIXES = (".png", ".pdf", ".svg")
RESULT_COLUMNS = ("label", "low", "high")


@dataclass
class PrevalenceResult:
    """The share of each label, for each target and group.

    Attributes:
        shares: The shares, with their intervals.
        left_out: The number of rows that the model was trained or tuned on. They are counted, but are not gold rows.
        differences: The differences between groups.
        interval_width: The width that each share's `additional_gold_rows` refers to.
        methods: A paragraph on the model, the prompt, the sample, the agreement and the estimator.
        unlabelled_post_count: The number of distinct posts without a label, which limits a further sample.
        files: The files that were written.
    """

    shares: list[LabelShare]
    left_out: int
    differences: list[ShareDifference]
    interval_width: float
    methods: str
    unlabelled_post_count: int
    files: list[Path] = field(default_factory=list)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each of `shares`, with a column for each of `group_by`."""
        return _create_tidy_table(self.shares)

    @property
    def difference_table(self) -> pd.DataFrame:
        """A row for each of `differences`."""
        return _create_tidy_table(self.differences)

    @property
    def additional_sample_size(self) -> int | None:
        """About how large a further random sample brings every interval to `interval_width`, or None if none does."""
        if any(share.additional_gold_rows is None for share in self.shares):
            return None
        row_count = sum(share.rows for share in self.shares if share.label == self.shares[0].label)
        size = max(math.ceil((share.additional_gold_rows or 0) * row_count / share.rows) for share in self.shares)
        return min(size, self.unlabelled_post_count)

    def to_dict(self) -> dict[str, Any]:
        """Return what `prevalence --json` prints."""
        return {
            "shares": [share.to_dict() for share in self.shares],
            "left_out": self.left_out,
            "differences": [difference.to_dict() for difference in self.differences],
            "interval_width": self.interval_width,
            "additional_sample_size": self.additional_sample_size,
            "methods": self.methods,
            "files": [str(path) for path in self.files],
        }


def _create_tidy_table(records: Sequence[LabelShare | ShareDifference]) -> pd.DataFrame:
    """Return a row for each record. A grouping column whose name a result has gets the prefix `group_`."""
    table = pd.DataFrame([record.to_dict() for record in records])
    if records:
        for position, (name, values) in enumerate(pd.DataFrame(table.pop("group").tolist()).items(), 1):
            table.insert(position, f"group_{name}" if name in table else name, values)
    return table


def _list_table_paths(out: PathLike | None) -> list[Path]:
    """Return the paths of the shares and of the differences."""
    return [path := Path(out).expanduser(), path.with_stem(f"{path.stem}.differences")] if out else []


def check_outputs(out: PathLike | None, plot: PathLike | None) -> None:
    """Raise an `InputError` if `write_outputs` would fail, or would replace a table of other content."""
    for path in _list_table_paths(out):
        check_output(path)
        if path.is_file() and path.stat().st_size and not set(RESULT_COLUMNS) <= set(read_table(path, RESULT_COLUMNS)):
            raise InputError(f"Cannot write {path}: it is not a table of shares, and would be lost. Name another file.")
    if plot:
        if Path(plot).suffix.lower() not in PLOT_SUFFIXES:
            raise InputError(f"--plot {plot} must have one of the suffixes {format_list(PLOT_SUFFIXES)}.")
        check_writable(Path(plot).expanduser())


def write_outputs(result: PrevalenceResult, groups: Groups, out: PathLike | None, plot: PathLike | None) -> list[Path]:
    """Write the tables and the figure, and return their paths. Differences from an earlier call are removed."""
    paths = []
    for table, path in zip((result.table, result.difference_table), _list_table_paths(out), strict=False):
        if table.empty:
            path.unlink(missing_ok=True)
        else:
            write_table(table, path)
            paths.append(path)
    if plot:
        from stancelab.reporting.prevalence_figure import write_share_figure

        column, path = (groups.time_columns or list(groups.values))[-1], Path(plot).expanduser()
        values = list(groups.values[column].cat.remove_unused_categories().cat.categories)
        write_share_figure(result.shares, column, values, column in groups.time_columns, path)
        paths.append(path)
    return paths
