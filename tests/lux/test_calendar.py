"""The module `calendar` against pandas."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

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
        print(calendar.hour(t), calendar.minute(t), calendar.second(t))
        print(calendar.microsecond(t), calendar.hour(z))""").splitlines() == [
        "[1969, null, 2024] [3, null, null] [false, null, true] 17",
        "[1970-01-31T23:59:58.250, null, null] [2023-01-28, 2023-02-28, null] [2024-02-26, null, null]",
        "[23, null, 4] [59, null, 5] [58, null, 6]",
        "[250000, null, 0] [0, null, null]",
    ]


def instants(zone, unit):
    """Times around the changes of the clocks, others at random, and an empty cell."""
    rng = np.random.default_rng(0)
    days = ["2024-03-09", "2024-03-30", "2024-04-05", "2024-10-04", "2024-10-26", "2024-11-02"]
    near = [pd.date_range(day, periods=120, freq="25min", tz="UTC").as_unit("ns").asi8 for day in days]
    counts = np.concatenate([*near, rng.integers(-(10**18), 2 * 10**18, 200)])
    times = pd.Series(pd.to_datetime(counts, utc=True)).dt.floor(unit).dt.as_unit(unit).dt.tz_convert(zone)
    return times.mask(times.index == 5)


@pytest.mark.parametrize(("zone", "unit"), [("Europe/Berlin", "us"), ("Australia/Lord_Howe", "ns"), (None, "us")])
def test_times_in_a_zone(desk, zone, unit):
    t = instants(zone, unit)
    u, n = pd.Series(t[::-1].array), pd.Series(np.arange(len(t)) - 400, dtype="Int64").mask(t.index == 9)
    pd.DataFrame({"t": t, "u": u, "n": n}).to_parquet(desk.folder / "in.parquet")
    wall = t.dt.tz_localize(None)

    def by_python(walls):
        """With `fold = 0`, Python takes the first of two times, and the offset before a gap."""
        if zone is None:
            return walls
        offsets = [None if pd.isna(x) else x.to_pydatetime(False).replace(tzinfo=t.dt.tz).utcoffset() for x in walls]
        return (walls - pd.to_timedelta(offsets)).dt.tz_localize("UTC").dt.tz_convert(zone)

    cases = {f"calendar.{name}(t)": getattr(t.dt, name) for name in ("day", "hour", "minute", "second", "microsecond")}
    cases |= {
        "t + 1.5": t + pd.Timedelta(hours=36),
        "t - n": t - pd.to_timedelta(n, "D"),
        'calendar.add(t, n, "minute")': t + pd.to_timedelta(n, "min"),
        'calendar.add(t, 1, "day")': by_python(wall + pd.DateOffset(days=1)),
        'calendar.add(t, -7, "month")': by_python(wall - pd.DateOffset(months=7)),
        'calendar.truncate(t, "minute", 15)': t - (wall - wall.dt.floor("15min")),
        "calendar.in_zone(t, none)": wall,
        't >= "2024-03-31 04:00"': t >= "2024-03-31 04:00",
        't < dates("2024-10-27")': t < "2024-10-27",
        "maximum(t, u)": t.where(t > u, u).mask(t.isna()),
    }
    if zone:
        cases['calendar.hour(calendar.in_zone(t, "Asia/Kathmandu"))'] = t.dt.tz_convert("Asia/Kathmandu").dt.hour
    floats = {
        "t - u": (t - u) / pd.Timedelta(days=1),
        'calendar.difference(t, u, "second")': (t - u) / pd.Timedelta("1s"),
    }
    fields = ", ".join(f"c{at}: {text}" for at, text in enumerate(cases | floats))
    printed = desk.prints(f"""import calendar
        let {{t, u, n}} = read_table("in.parquet")
        write("out.parquet", {{{fields}}})
        print(mean(abs(t - u)), len(calendar.add(t[:0], 1, "day")))""")
    found = pd.read_parquet(desk.folder / "out.parquet")
    for name, (text, expected) in zip(found, (cases | floats).items(), strict=True):
        assert found[name].isna().equals(expected.isna()), text
        own, other = found[name].dropna(), expected.dropna()
        assert np.allclose(own, other, 1e-15, 0) if text in floats else own.tolist() == other.tolist(), text
    assert [float(word) for word in printed.split()] == pytest.approx([floats["t - u"].abs().mean(), 0], 1e-13)


@pytest.mark.vulkan
def test_offsets_of_a_file_hold_near_its_times(desk):
    desk.write("in.csv", "t,d\n2024-01-10T12:30+01:00,2024-01-10\n2024-07-10T12:30+02:00,2024-07-09\n,2024-01-01\n")
    assert desk.prints("""import calendar
        let {t, d} = read_table("in.csv")
        print(calendar.truncate(t, "hour"), calendar.difference(t, d, "hour"))
        print(calendar.in_zone("2024-07-01 12:00", "+05:30"), mean(dates(t) - d), 1 + d + calendar.day(t))
        """).splitlines() == [
        "[2024-01-10T12:00:00+01:00, 2024-07-10T12:00:00+02:00, null] [12.5, 36.5, NaN]",
        "2024-07-01T12:00:00+05:30 0.5 [2024-01-21, 2024-07-20, null]",
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("date(2023, 2, 29)", "not in the calendar"),
        ("date(2023, 13)", "not in the calendar"),
        ("year([2023])", "expected dates or times"),
        ('add_months("2024-01-01", 1.5)', "must be integers"),
        ('truncate("2024-01-01", "decade")', "no unit decade"),
        ('in_zone("2024-03-31 02:30", "Europe/Oslo")', "skip one of these times"),
        ('in_zone("2024-03-31 02:30", "Mars")', "no time zone"),
        ('difference(calendar.in_zone("2024-01-01", "UTC"), calendar.to_time("2024-01-01"))', "only one of these"),
        ('add("2024-01-01", 1e300, "hour")', "too long"),
    ],
)
def test_what_is_no_date_fails(desk, call, cause):
    refuses(cause, lambda: desk.evaluate("calendar", f"calendar.{call}"))


def test_a_zone_keeps_its_rules_in_every_year(desk):
    texts = [
        f"{year}-{day} 12:00" for year in (2099, 2200, 2499, 2500, 3456, 9999) for day in ("01-01", "03-29", "07-01")
    ]
    zoned = [datetime.fromisoformat(text).replace(tzinfo=ZoneInfo("Europe/Oslo")) for text in texts]
    desk.write("times.csv", "\n".join(["t", *texts]))
    oslo = 'calendar.in_zone(read_table("times.csv").t, "Europe/Oslo")'
    found = desk.evaluate("calendar", f'(calendar.hour(calendar.in_zone({oslo}, "UTC")), calendar.hour({oslo}))')
    same(found, [time.astimezone(UTC).hour for time in zoned], [12] * len(texts))


def test_counts_of_any_width_move_times_and_never_wrap(desk):
    start = 'calendar.to_time("2024-01-01 00:00")'
    minutes, hours = f'calendar.add({start}, arange(3), "minute")', f'calendar.add({start}, u8([5]), "hour")'
    same(desk.evaluate("calendar", f"(calendar.minute({minutes}), calendar.hour({hours}))"), [0, 1, 2], [5])
    refuses("does not fit", lambda: desk.prints('print(dates("2024-01-01") + i32([2147483000]))'))
