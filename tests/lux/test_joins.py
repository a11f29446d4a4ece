"""Joins of each kind, on several keys of any type, against DuckDB."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from desk import refuses

KINDS = ["inner", "left", "right", "outer", "semi", "anti"]
KEYS = {
    "id": ["1541815603606036481", "1541815603606036482", "7"],
    "city": ["Oslo", "Rome", "Bern"],
    "day": ["2024-02-29", "1969-01-01"],
    "rate": ["0.5", "-2.25"],
}


def write_tables(desk):
    rng = np.random.default_rng(0)
    for name, count in [("a", 40), ("b", 30)]:
        rows = {key: rng.choice([*values, *values, ""], count) for key, values in KEYS.items()}
        rows["city"][0] = f"only {name}"
        rows |= {f"row_{name}": np.arange(count), f"price_{name}": np.arange(count) + 0.5}
        pd.DataFrame(rows).to_csv(desk.folder / f"{name}.csv", index=False)


def check(desk, how, keys, kept=(99, 99)):
    write_tables(desk)
    own = ", ".join(f'"{key}"' for key in keys)
    printed = desk.prints(f"""import table
        let a = table.select(read_table("a.csv"), [{own}, "row_a", "price_a"])
        let b = table.select(read_table("b.csv"), [{own}, "row_b", "price_b"])
        let j = table.join(a[a.row_a < {kept[0]}], b[b.row_b < {kept[1]}], [{own}], most = 1200, how = "{how}")
        write("out.csv", j)
        print(sum(j.price_a) + sum(j[fields(j)[-1]]))""")
    a, b = (
        f"(from read_csv('{desk.folder}/{name}.csv') select {', '.join(keys)}, row_{name}, price_{name}"
        f" where row_{name} < {most}) {name}"
        for name, most in zip("ab", kept, strict=True)
    )
    order = {"semi": "row_a", "anti": "row_a", "right": "row_b, row_a"}.get(how, "row_a, row_b")
    joined = duckdb.sql(f"from {a} {how.replace('outer', 'full')} join {b} using ({', '.join(keys)}) order by {order}")
    joined.write_csv(str(desk.folder / "expected.csv"))
    assert desk.read("out.csv") == desk.read("expected.csv")
    assert float(printed) == joined.df().price_a.sum() + joined.df().iloc[:, -1].sum()


@pytest.mark.parametrize("how", KINDS)
@pytest.mark.parametrize("keys", [["id"], ["city", "rate"], list(KEYS)], ids=len)
def test_a_join(desk, how, keys):
    check(desk, how, keys)


@pytest.mark.parametrize("how", KINDS[:4])
@pytest.mark.parametrize("kept", [(0, 99), (99, 0)])
def test_a_table_without_rows(desk, how, kept):
    check(desk, how, ["id", "day"], kept)


@pytest.mark.vulkan
def test_keys_with_other_names_stay(desk):
    assert (
        desk.prints("""import table
        let (a, b) = ({k: i32([1, 2]), v: [0.5, 1.5]}, {n: i32([2, 3]), v: [true, false]})
        let {k, v, n, v_right} = table.join(a, b, "k", "n", how = "outer")
        print(k, v, n, v_right)""")
        == "[1, 2, null] [0.5, 1.5, NaN] [null, 2, 3] [null, true, false]"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('"k", how = "cross"', "not cross"),
        ('["k", "k"], "k"', "same number of keys"),
        ('"k", how = "left"', "room for 9"),
    ],
)
def test_a_join_that_cannot_be_made_fails(desk, arguments, cause):
    refuses(
        cause, lambda: desk.prints(f"import table\nlet a = {{k: i32([1, 1, 1])}}\nprint(table.join(a, a, {arguments}))")
    )
