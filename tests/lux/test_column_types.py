"""The `types` of `read_table`, against pandas's `dtype`."""

import pandas as pd
import pytest
from desk import refuses

CSV = "zip,land,n,x,ok,day,at\n00501,NA,007,3.1,1,2024-01-31 00:00,2024-01-31\n10001,NO,2.0,3.10,0,,2024-02-01\n"
TYPES = '{zip: "text", land: "text", n: u8, x: f32, ok: bool, day: "date", at: "time"}'


@pytest.mark.parametrize("name", ["in.csv", "in.json", "in.parquet"])
def test_each_type(host, name):
    host.write("in.csv", CSV)
    texts = pd.read_csv(host.folder / "in.csv", dtype=str, keep_default_na=False, na_values=[""])
    texts.to_json(host.folder / "in.json", orient="records")
    texts.to_parquet(host.folder / "in.parquet")
    host.prints(f'write("out.parquet", read_table("{name}", types = {TYPES}))')
    expected = texts.assign(n=texts.n.astype(float).astype("uint8"), x=texts.x.astype("float32"), ok=texts.ok == "1")
    expected = expected.assign(day=pd.to_datetime(texts.day).dt.date, at=pd.to_datetime(texts["at"]))
    found = pd.read_parquet(host.folder / "out.parquet")
    assert found.to_csv() == expected.to_csv()
    assert [found[name].dtype.kind for name in ("n", "x", "ok", "at")] == ["u", "f", "b", "M"]


def test_parquet_numbers_take_another_type(host):
    pd.DataFrame({"id": [10, 9], "x": [2.0, None]}).to_parquet(host.folder / "in.parquet")
    source = 'let {id, x} = read_table("in.parquet", types = {id: "text", x: i16})\nprint(sort(id), x, id == "9")'
    assert host.prints(source) == "[10, 9] [2, null] [false, true]"


def test_a_total_and_an_open_question_are_no_obstacle(host):
    host.write("in.csv", 'day,code,n\n2024-01-01,"1,234",1\n2024-01-02,"2,345",2\nTotal,,3\n')
    source = 'let t = read_table("in.csv", types = {day: "date", code: "text"})\nprint(t.day + 1, t.code)'
    assert host.prints(source) == "[2024-01-02, 2024-01-03] [1,234, 2,345]"


def test_a_compiled_program_keeps_them(host):
    host.write("in.csv", "x,code\n1,a\n2,b\n")
    host.write("case.lux", 'let t = read_table("in.csv", types = {x: f64, code: "text"})\nprint(sum(t.x), t.code)')
    host.flowg("compile", "case.lux", "--emit", "fg", "-o", "case.fg")
    host.write("in.csv", "x,code\n1.5,NA\n,07\n3,7\n")
    assert host.flowg("run", "case.fg", "--device", "cpu", "--allow-read", ".") == "4.5 [NA, 07, 7]\n"


@pytest.mark.parametrize(
    ("cells", "wanted", "cause"),
    [
        ("1\n256", "u8", 'line 3, column "a": "256" does not fit a column of u8'),
        ("1\n2.5", "i32", '"2.5" does not fit a column of i32'),
        ("1\nsome", "f64", '"some" does not fit a column of f64'),
        ("70000", "f16", '"70000" does not fit'),
        ("1\n2", "bool", '"2" does not fit a column of bool'),
        ("2024-01-01 10:00", '"date"', "does not fit a column of date"),
        ("20240101", '"time"', "does not fit a column of time"),
        ("01/02/2024", '"date"', "set day_first"),
        ("1", '"string"', "expected a type such as f32"),
        ("1", "i8, b: i8", 'a type is given for "b", but the columns are ["a"]'),
    ],
)
def test_what_does_not_fit_is_refused(host, cells, wanted, cause):
    host.write("in.csv", f"a\n{cells}\n")
    refuses(cause, lambda: host.prints(f'print(read_table("in.csv", header = true, types = {{a: {wanted}}}))'))


def test_integers_with_empty_cells_tell_their_type(host):
    host.write("in.csv", "a,b\n1,1\n,2\n")
    assert (
        host.prints('let {a, b} = read_table("in.csv", types = {a: i16})\nprint(dtype(a), a.dtype, mean(a))')
        == "i16 i16 1"
    )
