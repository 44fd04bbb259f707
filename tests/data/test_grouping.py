import pandas as pd
import pytest

from stancelab import InputError, load
from stancelab.data.grouping import read_groups


def get_groups(cells, spec="date:day", date_format=None, timezone="UTC"):
    posts = load(pd.DataFrame({"text": [f"post {index}" for index in range(len(cells))], "date": cells}))
    return read_groups(posts, spec, date_format, timezone).values["date"]


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-31",
        "20240331",
        "2024/3/31 23:59",
        "31.03.2024 08:15",
        "3/31/2024 11:00 PM",
        "March 31, 2024",
        "31 Mar 2024",
        "2024-04-01T01:30:00.000+02:00",
        "Mon Apr 01 01:30:00 +0200 2024",
        "1711927800",
        "1711927800000",
        pd.Timestamp("2024-03-31 12:00"),
    ],
)
def test_every_unambiguous_form_is_read_beside_another(cell):
    assert get_groups([cell, "2024-01-02", None]).tolist() == ["2024-03-31", "2024-01-02", "(blank)"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["03/04/2024 10:00", "01/02/2024 09:00"], r"2024-04-03 \(day first\) or 2024-03-04.*%d/%m/%Y %H:%M'"),
        (["13/04/24"], r"2024-04-13 \(day first\) or 2013-04-24 \(year first\)"),
        (["13/04/2024", "04/13/2024"], "No order of day and month fits"),
        (["2024-03-31", "yesterday"], "Row 1: the date 'yesterday' is not a date"),
        (["2024-02-30"], "is not a date"),
        (["2024-13-01"], "is not a date"),
        (["March 2024"], "is not a date"),
        (["45382"], "is not a date"),
        (["2024-03-31 23:00 EST"], "is not a date"),
    ],
)
def test_an_ambiguous_or_invalid_date_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        get_groups(cells)


def test_other_rows_or_a_format_resolve_the_order_of_day_and_month():
    assert get_groups(["03/04/2024", "25/12/2024"], "date:month").tolist() == ["2024-04", "2024-12"]
    assert get_groups(["03/04/2024"], date_format="%m/%d/%Y").tolist() == ["2024-03-04"]
    with pytest.raises(InputError, match="does not match --date-format"):
        get_groups(["03/04/2024"], date_format="%Y-%m-%d")


def test_only_times_with_an_offset_are_converted_to_the_time_zone():
    cells = ["2024-03-31T23:30:00Z", "1711927800", "2024-03-31 23:30", "2024-03-31"]
    assert get_groups(cells, "date:month", timezone="Europe/Berlin").tolist() == ["2024-04"] * 2 + ["2024-03"] * 2
    with pytest.raises(InputError, match="Unknown --timezone"):
        get_groups(cells, timezone="Berlin")


def test_periods_and_values_are_named_and_ordered():
    cells = ["2024-12-29", "2024-12-30", "2025-01-05"]
    assert get_groups(cells, "date:week").tolist() == ["2024-12-23", "2024-12-30", "2024-12-30"]
    assert get_groups(cells, "Date:2024-12-30").tolist() == ["before 2024-12-30", *["from 2024-12-30"] * 2]
    assert get_groups(["10", "", "x", "X ", "9", "X"], "date").sort_values().tolist() == ["9", "10", *"XXX", "(blank)"]
    with pytest.raises(InputError, match="Unknown period 'monthly'"):
        get_groups(cells, "date:monthly")
