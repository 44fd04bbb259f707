"""Parse a column of dates, and refuse one that could be read in two ways."""

import re
import warnings
from zoneinfo import ZoneInfo

import pandas as pd

from stancelab.utils.errors import InputError, format_option

_NUMERIC_DATE = re.compile(r"^(\d{1,2})([-/.])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_FIELD_ORDERS = {"day first": ("%d", "%m", "%Y"), "month first": ("%m", "%d", "%Y"), "year first": ("%Y", "%m", "%d")}
_UTC_OFFSET = re.compile(r"\d:\d\d(?:[.,]\d+)?\s*(?:[AP]M\s*)?(?:Z\b|UTC|GMT|[-+]\d\d)", re.IGNORECASE)
_FULL_DATE = re.compile(
    r"\d{4}([-/.])\d\d?\1\d|^\d{8}|^(?=.*\b\d{4}\b)(?=.*[a-z]{3})(?=.*(?<![\d:])\d\d?(?![\d:]))", re.I
)
_UNIX_TIME_UNITS = {"s": r"\d{9,10}(\.\d+)?", "ms": r"\d{12,13}"}


def parse_dates(cells: pd.Series, date_format: str | None = None, timezone: str = "UTC") -> pd.Series:
    """Return the local time of each cell, or NaT if it is blank.

    Args:
        cells: Text, named after its column and indexed by the row numbers that messages use.
        date_format: The `strptime` format of all cells. By default, every unambiguous form is recognized.
        timezone: The zone into which a Unix time or a time with a UTC offset is converted. Others are taken as written.

    Example:
        >>> parse_dates(pd.Series(["2024-03-31T23:30Z"], name="date"), timezone="Europe/Berlin").dt.month.tolist()
        [4]
    """
    try:
        zone = ZoneInfo(timezone)
    except KeyError, ValueError, OSError:
        raise InputError(f"Unknown --timezone {timezone!r}. Give a name such as UTC or America/New_York.") from None
    values = pd.Series(cells[cells != ""].unique(), dtype=object)
    if date_format:
        times, is_absolute = _convert(values, format=date_format), pd.Series("%z" in date_format.lower(), values.index)
    else:
        times, is_absolute = _infer_times(values, str(cells.name))
    if len(invalid_values := values[times.isna()]):
        raise InputError(
            f"Row {cells.index[cells == invalid_values.iloc[0]][0]}: the {cells.name} {invalid_values.iloc[0][:50]!r} "
            + (f"does not match --date-format {date_format}." if date_format else "is not a date. Set --date-format.")
        )
    local_times = times.dt.tz_convert(zone).dt.tz_localize(None).where(is_absolute, times.dt.tz_localize(None))
    return local_times.set_axis(values).reindex(cells).set_axis(cells.index)


def _convert(values: pd.Series, **options: str) -> pd.Series:
    """Return `values` as UTC times, with NaT for those that do not parse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return pd.to_datetime(values, errors="coerce", utc=True, **options).dt.as_unit("us")
    except (ValueError, re.PatternError) as error:
        raise InputError(f"Invalid --date-format: {error}") from None


def _infer_times(values: pd.Series, column: str) -> tuple[pd.Series, pd.Series]:
    """Return `values` as UTC times, and which of them state their offset from UTC."""
    values = _reorder_numeric_dates(values, column)
    is_absolute, is_date = (values.map(pattern.search).notna() for pattern in (_UTC_OFFSET, _FULL_DATE))
    times = _convert(values.where(is_date), format="ISO8601")
    for unit, pattern in _UNIX_TIME_UNITS.items():
        is_unix_time = values.str.fullmatch(pattern).astype(bool)
        times = times.mask(is_unix_time, _convert(values.where(is_unix_time).astype(float), unit=unit))
        is_absolute |= is_unix_time
    return times.fillna(_convert(values.where(is_date & times.isna()), format="mixed")), is_absolute


def _reorder_numeric_dates(values: pd.Series, column: str) -> pd.Series:
    """Rewrite dates such as `03/04/2024` in ISO 8601, in the only order of fields that fits all of them."""
    fields = values.str.extract(_NUMERIC_DATE).dropna()
    if fields.empty:
        return values
    dates, has_short_years = fields[0] + "/" + fields[2] + "/" + fields[3], (fields[3].str.len() == 2).all()
    orders = {
        name: [code.replace("Y", "y") if has_short_years else code for code in codes]
        for name, codes in _FIELD_ORDERS.items()
    }
    candidates = {name: _convert(dates, format="/".join(codes)) for name, codes in orders.items()}
    readings = {name: times for name, times in candidates.items() if times.notna().all()}
    if not readings:
        examples = [values[times.index[times.isna()][0]] for times in list(candidates.values())[:2]]
        raise InputError(
            f"No order of day and month fits the column {column!r}: {examples[0][:50]!r} is not day first, and "
            f"{examples[1][:50]!r} is not month first. Write all dates as YYYY-MM-DD."
        )
    (name, times), *others = readings.items()
    for other_name, other_times in others:
        if len(index := times.index[times != other_times]):
            separator, value = fields.loc[index[0], 1], values[index[0]]
            time_format = " %H:%M:%S"[: 3 * value.count(":") + 3] if ":" in value else ""
            raise InputError(
                f"The {column} {value!r} could be {times[index[0]]:%Y-%m-%d} ({name}) or "
                f"{other_times[index[0]]:%Y-%m-%d} ({other_name}). Give its format, such as "
                f"{format_option('--date-format', separator.join(orders[name]) + time_format)}."
            )
    return (times.dt.strftime("%Y-%m-%d") + values.str.replace(_NUMERIC_DATE, "", regex=True)).fillna(values)
