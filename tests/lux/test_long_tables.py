"""Groupings and joins of tables that are long enough not to be sorted whole, against pandas."""

import numpy as np
import pandas as pd
import pytest
from desk import refuses

ROWS = 6000


def keys(rng, count):
    """Columns for each way to find equal rows, most with empty cells."""

    def drawn(values, dtype):
        return pd.Series(rng.choice(np.array(values), count)).astype(dtype).mask(rng.random(count) < 0.02)

    return pd.DataFrame(
        {
            "near": drawn(range(-900, 900), "Int64"),
            "far": drawn([-(2**63), 2**63 - 1, *(3**k for k in range(39)), *range(0, 10**15, 10**12)], "Int64"),
            "huge": rng.choice(np.array([0, 5, 2**63, 2**64 - 1], np.uint64), count),
            "real": drawn([0.0, -0.0, np.inf, *np.arange(500) / 7], "float64"),
            "word": drawn(["b", "a", "é", "B"], "string"),
            "flag": rng.random(count) < 0.5,
        }
    )


def check_grouping(desk, by, rows):
    rng = np.random.default_rng(1)
    rows = rows.assign(x=rng.normal(size=len(rows)), n=rng.integers(-(2**40), 2**40, len(rows)))
    rows = rows.assign(x=rows.x.mask(rows.index % 17 == 0), single=rng.random(len(rows), np.float32))
    rows.to_parquet(desk.folder / "in.parquet")
    desk.prints(f"""import table
        let rows = read_table("in.parquet")
        let g = table.group_by(rows, {str(by).replace("'", '"')})
        let folds = {{n: g.sum(rows.n), x: g.mean(rows.x), single: g.sum(rows.single)}}
        write("out.parquet", {{...g.keys, count: g.count, ...folds}})""")
    groups = rows.groupby(by, dropna=False)
    expected = groups.agg(count=("n", "size"), n=("n", "sum"), x=("x", "mean"), single=("single", "sum")).reset_index()
    found = pd.read_parquet(desk.folder / "out.parquet", dtype_backend="numpy_nullable").astype(expected.dtypes)
    pd.testing.assert_frame_equal(found.iloc[:, :-2], expected.iloc[:, :-2], check_exact=True)
    np.testing.assert_allclose(found.x, expected.x, 0, 1e-14)
    np.testing.assert_allclose(found.single, expected.single, 1e-6)


@pytest.mark.parametrize(
    "by", [["near"], ["far"], ["huge"], ["real"], ["word", "flag"], ["word", "near", "far"]], ids=str
)
def test_a_grouping(desk, by):
    check_grouping(desk, by, keys(np.random.default_rng(0), ROWS))


@pytest.mark.vulkan
def test_keys_that_are_all_empty(desk):
    check_grouping(desk, ["key"], pd.DataFrame({"key": pd.array([None] * ROWS, "Int64")}))


@pytest.mark.parametrize(
    ("by", "how"), [(["near"], "inner"), (["far"], "left"), (["near", "flag"], "right"), (["real", "word"], "inner")]
)
@pytest.mark.parametrize("is_unique", [False, True])
def test_a_join(desk, by, how, is_unique):
    rng = np.random.default_rng(0)
    a, b = (keys(rng, count)[by].assign(**{name: np.arange(count)}) for name, count in [("a", ROWS), ("b", 900)])
    b = b.drop_duplicates(by) if is_unique else b
    a.to_parquet(desk.folder / "a.parquet")
    b.to_parquet(desk.folder / "b.parquet")
    desk.prints(f"""import table
        let (a, b) = (read_table("a.parquet"), read_table("b.parquet"))
        let joined = table.join(a, b, {str(by).replace("'", '"')}, most = 50_000, how = "{how}")
        write("out.csv", {{a: joined.a, b: joined.b}})""")
    # pandas would match empty keys.
    expected = (a.dropna() if how == "right" else a).merge(b if how == "right" else b.dropna(), how, by)
    expected = expected.sort_values(["b", "a"] if how == "right" else ["a", "b"])
    assert desk.read("out.csv") == expected[["a", "b"]].astype("Int64").to_csv(index=False)


def test_a_compiled_program_takes_any_length_and_slices_by_a_counter(host):
    source = """import table
        let rows = read_table("in.csv")
        let groups = table.group_by(table.join(rows, rows[:1], "key", how = "left"), "key")
        var total = 0.0
        for i in 0..len(rows) // 5 { total += i * sum(rows.x[i * 5:(i + 1) * 5]) }
        print(len(groups.keys), sum(groups.count), total)"""
    host.write("in.csv", "key,x\na,0.5\nb,1\n")
    host.flowg("compile", host.write("case.lux", source), "--emit", "fg", "-o", "case.fg")
    for count in (0, 1, 23, ROWS):
        x = np.arange(count) % 7 + 0.5
        pd.DataFrame({"key": [f"k{at % 11}" for at in range(count)], "x": x}).to_csv(
            host.folder / "in.csv", index=False
        )
        total = sum(i * x[i * 5 : (i + 1) * 5].sum() for i in range(count // 5))
        printed = host.flowg("run", "case.fg", "--device", "cpu", "--allow-read", ".")
        assert [float(word) for word in printed.split()] == [min(count, 11), count, total]


@pytest.mark.vulkan
@pytest.mark.parametrize("taken", ["some[0]", "some[[0, 1]]", "some[x[0]:x[0] + 2]"])
def test_an_empty_selection_hides_no_earlier_failure(desk, taken):
    start = "let x = arange(3)\nlet some = x[x > 5]\n"
    refuses("none is left", lambda: desk.prints(start + f'assert(len(some) > 0, "none is left")\nprint({taken})'))
    refuses("axis", lambda: desk.prints(start + f"assert(len(some) == 0)\nprint({taken})"))
