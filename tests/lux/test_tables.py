"""A table that is read and written again is unchanged, and no line that could be data is dropped."""

import datetime
import io
import json
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from desk import exact, refuses, ulps

TABLES = 400
COLUMNS = {
    "money": ["1234567.89", "19.90", "", "-98765432.10"],
    "more_money": ["12345678901234567.89", "0.01", "", "5.00"],
    "id": ["1541815603606036481", "", "1541815603606036483", "-9223372036854775808"],
    "unsigned": ["18446744073709551615", "1", "", "2"],
    "serial": ["123456789012345678901", "123456789012345678902", "", "7"],
    "zip": ["02134", "10001", "00501", ""],
    "telephone": ["+4722334455", "+390612345678", "", "+12025550100"],
    "year": ["1987", "", "2004", "2019"],
    "flag": ["true", "", "false", "true"],
    "double": ["0.1", "0.30000000000000004", "1e300", ""],
    "day": ["2024-02-29", "", "1901-01-01", "9999-12-31"],
    "time": ["2024-03-05 14:30:00", "2024-03-05 00:00:00", "", "1969-12-31 23:59:59.123456789"],
    "zoned": ["2024-03-05T14:30:00+01:00", "2024-07-01T00:15:00+02:00", "", "2024-12-01T00:15:00-03:30"],
    "utc": ["2024-03-05T14:30:00Z", "", "2024-07-01T00:00:00Z", "2024-07-01T00:00:01Z"],
    "text": ["NA", "Zürich", "", "none"],
}


def csv_of(columns):
    return "".join(",".join(row) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])


def read(desk, content, options=""):
    """The columns of a file, by way of JSON."""
    desk.prints(f'write("out.json", read_table("{desk.write("in.csv", content)}"{options}))')
    rows = json.loads(desk.read("out.json"))
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.vulkan
def test_a_copy_of_a_csv_file_is_unchanged(desk):
    desk.prints(f'write("out.csv", read_table("{desk.write("in.csv", csv_of(COLUMNS))}"))')
    assert desk.read("out.csv") == csv_of(COLUMNS)


def test_rows_that_are_moved_keep_their_cells(desk):
    desk.prints(f'write("out.csv", read_table("{desk.write("in.csv", csv_of(COLUMNS))}")[[3, 0, 1]])')
    assert desk.read("out.csv") == csv_of({name: [cells[at] for at in (3, 0, 1)] for name, cells in COLUMNS.items()})


@pytest.mark.parametrize("seed", range(6))
def test_a_random_table_survives_each_format(host, seed):
    rng = random.Random(seed)
    kinds = [
        lambda: str(rng.randrange(-(10 ** rng.randrange(1, 19)), 10**18)),
        lambda: f"{rng.randrange(10**5):05}",
        lambda: str(Decimal(rng.randrange(-(10**14), 10**14)).scaleb(-2)),
        lambda: repr(rng.uniform(-1, 1) * 1e6),
        lambda: str(datetime.date.fromordinal(rng.randrange(600_000, 800_000))),
        lambda: rng.choice(["true", "false"]),
        lambda: rng.choice(["Total", "a b", "Åsa", "sum"]),
    ]
    columns = {f"c{at}": [kind() if rng.random() < 0.8 else "" for _ in range(40)] for at, kind in enumerate(kinds)}
    expected = read(host, csv_of(columns))
    for name, parse in [("c0", int), ("c1", str), ("c2", float), ("c3", float), ("c4", str), ("c6", str)]:
        assert expected[name] == [parse(cell) if cell else None for cell in columns[name]]
    for ending in ("csv", "tsv", "json", "jsonl", "parquet"):
        host.prints(f'write("copy.{ending}", read_table("in.csv"))')
        host.prints(f'write("back.json", read_table("copy.{ending}"))')
        assert json.loads(host.read("back.json")) == json.loads(host.read("out.json")), ending


def test_parquets_own_types_stay(host):
    instants, clock = [0, None, 1_720_000_000_000], [datetime.time(1, 2, 3), None, datetime.time(23, 59)]
    numbers = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
    columns = {name: pa.array([3, None, 127], name) for name in numbers} | {
        "full": pa.array([3, 1, 7], pa.int64()),
        "half": pa.array(np.float16([1.5, 0.1, -2])),
        "flag": pa.array([True, None, False]),
        "price": pa.array([Decimal("19.90"), None, Decimal("-0.01")], pa.decimal128(9, 2)),
        "exact": pa.array([Decimal("12345678901234567890.123456789"), None, Decimal(0)], pa.decimal128(38, 9)),
        "day": pa.array([datetime.date(2024, 2, 29), None, datetime.date(1, 1, 1)]),
        "naive": pa.array(instants, pa.timestamp("ms")),
        "oslo": pa.array(instants, pa.timestamp("us", "Europe/Oslo")),
        "fine": pa.array([1, None, 1_720_000_000_000_000_001], pa.timestamp("ns", "UTC")),
        "clock": pa.array(clock, pa.time64("us")),
        "span": pa.array([5, None, -7], pa.duration("s")),
        "digits": pa.array(["007", None, "12"]),
        "large": pa.array(["", None, "é"], pa.large_string()),
        "nothing": pa.nulls(3),
    }
    pq.write_table(pa.table(columns | {"nan": pa.array([np.nan, None, 1.0])}), host.folder / "in.parquet")
    host.prints('write("out.parquet", read_table("in.parquet"))')
    copy = pq.read_table(host.folder / "out.parquet")
    for name, column in columns.items():
        assert copy[name].combine_chunks().equals(column), name
    assert str(copy["nan"].to_pylist()) == "[nan, None, 1.0]"


def test_a_data_frame_keeps_its_index_and_its_types(host):
    frame = pd.DataFrame(
        {"count": pd.array([1, None], "Int64"), "kind": pd.Categorical(["a", "b"])}, pd.Index([7, 9], name="id")
    )
    frame.to_parquet(host.folder / "in.parquet")
    host.prints('write("out.parquet", read_table("in.parquet"))')
    pd.testing.assert_frame_equal(pd.read_parquet(host.folder / "out.parquet"), frame)


@pytest.mark.vulkan
def test_arithmetic_on_columns_is_pandas(desk):
    text = "k,people,cents,gaps\na,1410000000,123456789,9007199254740993\nb,1380000000,987654321,\na,335000000,1999,2\n"
    frame = pd.read_csv(io.StringIO(text), dtype={"gaps": "Int64"})
    start = f'let t = read_table("{desk.write("in.csv", text)}")\nlet g = table.group_by(t, "k")\n'
    found = desk.evaluate("table", start + "(sum(t.people), sum(t.gaps), g.sum(t.people), g.sum(t.gaps))")
    groups = frame.groupby("k")
    exact(found, frame.people.sum(), frame.gaps.sum(), groups.people.sum(), groups.gaps.sum().astype(int))
    found = desk.evaluate("table", start + "(t.cents / 100, mean(t.people), g.mean(t.cents))")
    ulps(1)(found, frame.cents / 100, frame.people.mean(), groups.cents.mean())


def test_the_host_rounds_a_column_that_the_program_casts(host):
    host.write("in.csv", "price\n0.1\n2.5\n")
    host.write("cast.lux", 'fn main() { 2 * f32(read_table("in.csv").price) }')
    assert "f64" not in host.flowg("compile", "cast.lux", "--emit", "text", "-o", "-").split("function")[1]
    exact(host.run("cast.lux"), 2 * np.float32([0.1, 2.5]))


@pytest.mark.parametrize("zone", [None, "UTC", "Europe/Oslo", "America/St_Johns"])
def test_the_dates_of_times_are_those_of_their_zone(desk, zone):
    times = pd.Series(pd.date_range("1969-12-30 00:30", "2031-01-01", 997).floor("s"))
    times = times.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else times
    pd.DataFrame({"at": times}).to_parquet(desk.folder / "in.parquet")
    pd.DataFrame({"at": times}).to_csv(desk.folder / "in.csv", index=False)
    desk.prints('write("out.csv", {a: dates(read_table("in.parquet").at), b: dates(read_table("in.csv").at)})')
    days = [str(day) for day in times.dt.date]
    assert desk.read("out.csv") == csv_of({"a": days, "b": days})


def test_wide_tables_join(host):
    rng = np.random.default_rng(0)
    left, right = (
        pd.DataFrame({"id": rng.permutation(9), **{f"{side}{at}": rng.integers(99, size=9) for at in range(300)}})
        for side in "ab"
    )
    left.to_csv(host.folder / "a.csv", index=False)
    right.to_csv(host.folder / "b.csv", index=False)
    host.prints('import table\nwrite("out.csv", table.join(read_table("a.csv"), read_table("b.csv"), "id"))')
    pd.testing.assert_frame_equal(pd.read_csv(host.folder / "out.csv"), left.merge(right, on="id"))


@pytest.mark.parametrize(
    ("text", "expected", "note"),
    [
        ("Sales in May\n\nk,n\na,1\nb,2\n", {"k": ["a", "b"], "n": [1, 2]}, "line 1 is skipped as a title"),
        ("k,n\na,1\nb,2\nTotal,3\n", {"k": ["a", "b"], "n": [1, 2]}, "line 4 is skipped as a total"),
        ("k,n,z\na,1,0\nb,2,0\nTotal,9,0\n", {"k": ["a", "b", "Total"], "n": [1, 2, 9], "z": [0, 0, 0]}, ""),
        ("k,n,m\na,1,5\nb,2,5\nSum,3,4\n", {"k": ["a", "b", "Sum"], "n": [1, 2, 3], "m": [5, 5, 4]}, "read as data"),
        ("k,n\na,1\nk,n\nb,2\n", {"k": ["a", "b"], "n": [1, 2]}, "line 3 is skipped as a repeated header"),
        ("k,n\na,1\n,\nb,2\n", {"k": ["a", None, "b"], "n": [1, None, 2]}, "line 3 is empty"),
        ("n\n1.5\n\n2.5\n", {"n": [1.5, None, 2.5]}, "line 3 is empty"),
        ("k,n\na,\nb,\nc,3\nd,4\n", {"k": ["a", "b", "c", "d"], "n": [None, None, 3, 4]}, ""),
        ("2019,2020\n1.5,2.25\n3.5,4.75\n", {"2019": [1.5, 3.5], "2020": [2.25, 4.75]}, "read as the header"),
        ("land,2019,2020\na,5,6\nb,7,8\n", {"land": ["a", "b"], "2019": [5, 7], "2020": [6, 8]}, "read as the header"),
        ("1.5,2\n3.5,4\n", {"column_1": [1.5, 3.5], "column_2": [2, 4]}, "line 1 is read as data"),
        ('"x" "y"\n"1" 5 "a b"\n"2" 6 "c"\n', {"column_1": [1, 2], "x": [5, 6], "y": ["a b", "c"]}, ""),
        ('"x"\t"y"\n"r"\t5\t7\n"s"\t6\t8\n', {"column_1": ["r", "s"], "x": [5, 6], "y": [7, 8]}, ""),
        ('"","x"\n"1",5\n"2",NA\n', {"column_1": [1, 2], "x": [5, None]}, ""),
        ("k,n,m\n,$,[kg]\na,1,2\n", {"k": ["a"], "n": [1], "m": [2]}, "line 2 is skipped as units"),
        ("k,n,m\n,-,$\na,1,2\n", {"k": ["a"], "n": [1], "m": [2]}, "line 2 is skipped as units"),
        ("k,n\n-,-\na,1\n", {"k": ["-", "a"], "n": [None, 1]}, ""),
        ("k,n\n,ask\na,1\nb,2\n", {"k": [None, "a", "b"], "n": ["ask", "1", "2"]}, "all are read as text"),
        ("k,n,z\na,１．５,００７\nb,2,1\n", {"k": ["a", "b"], "n": [1.5, 2], "z": ["００７", "1"]}, ""),
        ("k,n,\na,1,\nb,2,ask\n", {"k": ["a", "b"], "n": [1, 2], "column_3": [None, "ask"]}, ""),
    ],
)
def test_layouts_keep_their_data_and_tell_what_is_skipped(host, text, expected, note):
    assert read(host, text) == expected
    assert note in host.err if note else "in.csv" not in host.err


def test_options_settle_the_layout(host):
    text = "k,n\na,1\nb,2\nTotal,3\n"
    assert read(host, text, ", total = false")["n"] == [1, 2, 3]
    assert read(host, "x,9\n" + text, ", skip = 1")["n"] == [1, 2]
    refuses("line 1 may be a title", lambda: read(host, "Staff,\nname,city\nAda,\nBo,\n"))
    refuses("line 4 has 2 cells", lambda: read(host, "a,b,c\n1,2,3\n4,5,6\n7,8\n9,1\n2,3\n4,5\n"))


@pytest.mark.parametrize(("encoding", "city"), [("cp1251", "Москва"), ("latin1", "Orléans"), ("shift_jis", "東京")])
def test_text_is_utf8_unless_its_encoding_is_named(host, encoding, city):
    text, expected = f"city,n\nOslo,1\n{city},2\n", {"city": ["Oslo", city], "n": [1, 2]}
    refuses("line 3 is not valid UTF-8; name the file's encoding", lambda: read(host, text.encode(encoding)))
    assert read(host, text.encode(encoding), f', encoding = "{encoding}"') == expected
    assert read(host, text.encode("utf-16")) == read(host, text.encode("utf-8-sig")) == expected


def sparse_table(rng):
    """The names and the rows of a table in which many cells are empty, often those of its first rows."""
    kinds = [
        lambda: rng.choice(["Oslo", "ask again", "x1"]),
        lambda: rng.randrange(100),
        lambda: rng.randrange(99) + 0.5,
        lambda: rng.choice(["2024-01-31", "1999-12-01"]),
    ]
    columns, count = [rng.choice(kinds) for _ in range(rng.randrange(2, 7))], rng.choice([1, 2, 3, 5, 12, 300])
    starts, share = [rng.choice([0, rng.randrange(count)]) for _ in columns], rng.choice([0.4, 0.8, 1])

    def cell(row, at):
        return columns[at]() if at == 0 or row >= starts[at] and rng.random() < share else None

    names = [f"name {at}" for at in range(len(columns))]
    if len(names) > 2 and rng.random() < 0.4:
        names[-1] = ""
    return names, [[cell(row, at) for at in range(len(columns))] for row in range(count)]


@pytest.mark.parametrize("title", ["", "Sales in May\n\n", "Sales in May{padding}\n"])
def test_no_row_of_a_sparse_table_is_taken_for_a_title(host, title):
    rng = random.Random(title)
    tables = [sparse_table(rng) for _ in range(TABLES)]
    if "padding" in title:
        # Above texts alone, such a title could be the header.
        tables = [(names, rows) for names, rows in tables if any(isinstance(row[0], int | float) for row in rows)]
    for at, (names, rows) in enumerate(tables):
        lines = [",".join("" if cell is None else str(cell) for cell in row) + "\n" for row in [names, *rows]]
        host.write(f"{at}.csv", title.format(padding="," * (len(names) - 1)) + "".join(lines))
    host.prints(f'for at in unroll(0..{len(tables)}) {{ write("{{at}}.json", read_table("{{at}}.csv")) }}')
    for at, (names, rows) in enumerate(tables):
        found = json.loads(host.read(f"{at}.json"))
        assert [row.get(names[0]) for row in found] == [row[0] for row in rows], host.read(f"{at}.csv")[:300]


def test_statistics_leave_out_empty_integers(desk):
    desk.write("in.csv", "k,n\na,5\nb,\nc,7\nd,12\n")
    column = pd.read_csv(desk.folder / "in.csv").n
    start = 'let n = read_table("in.csv").n\n'
    found = desk.evaluate("stats", start + "(mean(n), stats.std(n), stats.median(n), stats.histogram(n, 2).0)")
    ulps(1)(found, column.mean(), column.std(ddof=0), column.median(), np.histogram(column.dropna(), 2)[0])


def test_a_device_without_doubles_refuses_them_and_takes_a_cast(host):
    host.write("in.csv", "price\n0.1\n2.5\n")
    host.write("whole.lux", 'print(sum(read_table("in.csv").price))')
    host.write("cast.lux", 'print(sum(f32(read_table("in.csv").price)))')
    lacking = {"FLOWG_TARGET": "float64=0"}
    refuses("f64", lambda: host.flowg("run", "whole.lux", "--device", "vulkan", env=lacking))
    assert host.flowg("run", "whole.lux", env=lacking) == "2.6\n"
    assert host.flowg("run", "cast.lux", "--device", "vulkan", env=lacking) == "2.6\n"
