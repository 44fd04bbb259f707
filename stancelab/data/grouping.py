"""Divide posts into groups by the values of columns, or by periods of a date."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from stancelab.data.codebook import find_most_common_spellings, normalize_label
from stancelab.data.dates import parse_dates
from stancelab.data.posts import Posts
from stancelab.utils.errors import InputError, format_list, split_names

BLANK_GROUP = "(blank)"
MAX_GROUP_COUNT = 1000
PERIOD_FREQUENCIES = {"day": "D", "week": "W-SUN", "month": "M", "quarter": "Q", "year": "Y"}


class Groups(NamedTuple):
    """Each row's group.

    Attributes:
        values: An ordered categorical column for `target` and each grouping column, indexed like the rows.
        time_columns: The names of those whose values are periods of time.
    """

    values: pd.DataFrame
    time_columns: list[str]


def read_groups(posts: Posts, specs: str | Iterable[str], date_format: str | None, timezone: str) -> Groups:
    """Read the groups into which `specs` divide each target's posts.

    Args:
        posts: The posts.
        specs: Each is `COLUMN`, `COLUMN:PERIOD` with one of `PERIOD_FREQUENCIES`, or `COLUMN:YYYY-MM-DD` for the rows
            before that date and those from it on.
        date_format: As in `parse_dates`.
        timezone: As in `parse_dates`.

    Example:
        >>> read_groups(posts, "platform,date:month", None, "UTC").values.value_counts()
    """
    columns, time_columns = {}, []
    for spec in split_names(["target", *map(str.casefold, split_names(specs))]):
        name, period = (spec, "") if posts.has_column(spec) or ":" not in spec else spec.rsplit(":", 1)
        if name in columns:
            raise InputError(f"The column {name!r} defines the groups twice. Name it once.")
        cells = posts.rows["target"] if name == "target" else posts.get_column(name)
        if period:
            times = parse_dates(cells.set_axis(posts.rows["row"]).rename(name), date_format, timezone)
            columns[name] = _assign_periods(times, period)
            time_columns.append(name)
        else:
            columns[name] = _merge_spellings(cells)
    values = pd.DataFrame(columns, posts.rows.index)
    if (names := list(columns)[1:]) and (group_count := len(values.drop_duplicates(names))) > MAX_GROUP_COUNT:
        raise InputError(
            f"{format_list(names)} define(s) {group_count:,} groups, and the limit is {MAX_GROUP_COUNT:,}. "
            "For a date, name a period, as in date:month."
        )
    return Groups(values, time_columns)


def _create_categorical(cells: Iterable[str | float], categories: list[str]) -> pd.Categorical:
    return pd.Categorical(cells, [*categories, BLANK_GROUP], ordered=True).fillna(BLANK_GROUP)


def _merge_spellings(cells: pd.Series) -> pd.Categorical:
    """Return `cells` regardless of case and spacing, with numbers in numeric order."""
    spellings = find_most_common_spellings(cells[cells.str.casefold() != BLANK_GROUP])
    values = cells.map({cell: spellings.get(normalize_label(cell)) for cell in cells.unique()})
    numbers = pd.to_numeric(pd.Series(sorted(spellings), sorted(spellings), object), errors="coerce")
    return _create_categorical(values, [spellings[key] for key in numbers.sort_values(kind="stable").index])


def _assign_periods(times: pd.Series, period: str) -> pd.Categorical:
    """Return the period of each of `times`. A week is named by its Monday."""
    if period in PERIOD_FREQUENCIES:
        codes, periods = pd.factorize(times.dt.to_period(PERIOD_FREQUENCIES[period]), sort=True)
        names = [str(value).partition("/")[0] for value in periods]
    elif re.fullmatch(r"\d{4}-\d\d-\d\d", period) and pd.notna(start := pd.to_datetime(period, errors="coerce")):
        codes, names = np.where(times.isna(), -1, times >= start), [f"before {period}", f"from {period}"]
    else:
        raise InputError(f"Unknown period {period!r}. Give {', '.join(PERIOD_FREQUENCIES)} or a date as YYYY-MM-DD.")
    return _create_categorical(np.array([*names, None], object)[codes], names)
