"""The module `calendar` against pandas."""

import numpy as np
import pandas as pd
import pytest
from desk import refuses, same

PARTS = ["year", "quarter", "month", "day", "day_of_week", "day_of_year", "days_in_month", "is_leap_year"]
DAYS = np.concatenate([np.arange(-800, 12_000), np.arange(-700_000, 2_900_000, 997)]).astype(np.int32)


def days(index):
    return index.to_numpy().astype("datetime64[D]").astype(int)


@pytest.mark.vulkan
def test_parts(desk):
    peer = pd.DatetimeIndex(DAYS.astype("datetime64[D]"))
    cases = {f"calendar.{name}(dates(d))": getattr(peer, name) for name in PARTS}
    cases["calendar.isocalendar(dates(d))"] = tuple(peer.isocalendar().to_numpy(int).T)
    desk.compare("calendar", cases, same, d=DAYS)


def test_arithmetic(desk):
    peer = pd.DatetimeIndex(DAYS.astype("datetime64[D]"))
    found = {f"add_months(dates(d), {count})": peer + pd.DateOffset(months=count) for count in (1, -14)}
    found["add_years(dates(d), 3)"] = peer + pd.DateOffset(years=3)
    found["date(calendar.year(dates(d)), calendar.month(dates(d)), calendar.day(dates(d)))"] = peer
    for unit in ["day", "week", "month", "quarter", "year"]:
        found[f'truncate(dates(d), "{unit}")'] = peer.to_period(unit[0].upper()).to_timestamp()
    cases = {f"i32(calendar.{text})": days(value) for text, value in found.items()}
    desk.compare("calendar", cases | {"calendar.year(dates(d[:0]))": np.zeros(0)}, same, d=DAYS)


def test_times_zones_and_empty_cells(desk):
    desk.write("in.csv", "t,z,n\n1969-12-31 23:59:58.25,2024-03-01T00:30:00+01:00,1\n,,2\n2024-01-31 04:05:06,,\n")
    assert desk.prints("""import calendar
        let {t, z, n} = read_table("in.csv")
        print(calendar.year(t), calendar.month(z), calendar.is_leap_year(t), calendar.day("2024-05-17"))
        print(calendar.add_months(t, n), calendar.date(2023, n, 28), calendar.truncate(z, "week"))
        let {hour, minute, second, microsecond} = calendar.utc_clock(t)
        print(hour, minute, second, microsecond, calendar.utc_clock(z).hour)""").splitlines() == [
        "[1969, null, 2024] [3, null, null] [false, null, true] 17",
        "[1970-01-31, null, null] [2023-01-28, 2023-02-28, null] [2024-02-26, null, null]",
        "[23, null, 4] [59, null, 5] [58, null, 6] [250000, null, 0] [23, null, null]",
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("date(2023, 2, 29)", "not in the calendar"),
        ("date(2023, 13)", "not in the calendar"),
        ("year([2023])", "expected dates or times"),
        ('add_months("2024-01-01", 1.5)', "must be integers"),
        ('truncate("2024-01-01", "hour")', "not hour"),
    ],
)
def test_what_is_no_date_fails(desk, call, cause):
    refuses(cause, lambda: desk.evaluate("calendar", f"calendar.{call}"))
