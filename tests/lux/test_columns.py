"""Columns that only look like numbers, ordered categories, and empty cells. pandas gives the expected values."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from desk import exact, refuses, same

SPELLED = [
    "3.10 3.1 3.9",
    "3.10 3.9 4 3.11",
    "12e45678 5",
    "1e-400 5",
    "12E3 4E10 1234",
    "4E10 1234",
    "4E1 40",
    "1- 2 3-",
    "(1) 2",
    "0.00001 2.0",
    "1.5 2",
    "NA",
    "none None ?",
    "Nan INF",
]


def table_of(cells):
    return "key,cell\n" + "".join(f"k,{cell}\n" for cell in cells.split())


@pytest.mark.parametrize("cells", SPELLED)
def test_a_copy_keeps_each_spelling(host, cells):
    host.prints(f'write("out.csv", read_table("{host.write("in.csv", table_of(cells))}"))')
    assert host.read("out.csv") == table_of(cells)


@pytest.mark.parametrize("cells", ["19.90 5 3.5", "2.50 2.5 NA", "0 0.0 1.25", "1e5 2.5E-3", "12E3 1"])
def test_such_numbers_still_add_up(host, cells):
    host.write("in.csv", table_of(cells))
    column = pd.read_csv(host.folder / "in.csv").cell
    found = host.evaluate("", 'let x = read_table("in.csv").cell\n(sum(x), mean(x), x * 2)')
    same(found, column.sum(), column.mean(), column * 2, within=1e-14)


def test_an_amount_may_end_in_its_sign(host):
    host.write("in.csv", "a,b,c\n1.5-,250-,(300)\n2-,7,(2)\n")
    assert host.prints('let t = read_table("in.csv")\nprint(sum(t.a), sum(t.b), sum(t.c))') == "-3.5 -243 -302"


def test_a_compiled_program_takes_new_nulls_among_floats(host):
    host.write("in.csv", table_of("1.5 2.50"))
    host.write("sum.lux", 'print(sum(read_table("in.csv").cell))')
    host.flowg("compile", "sum.lux", "--emit", "fg", "-o", "sum.fg")
    for cells, total in [("1.5 NA 3", "4.5"), ("NA NA", "0")]:
        host.write("in.csv", table_of(cells))
        assert host.flowg("run", "sum.fg", "--allow-read", "in.csv", "--device", "cpu").strip() == total


def test_a_compiled_program_takes_the_first_empty_integer(host):
    def compiled(source, cells):
        host.write("in.csv", table_of("1 2"))
        host.write("own.lux", f'let t = read_table("in.csv")\n{source}')
        host.flowg("compile", "own.lux", "--emit", "fg", "-o", "own.fg")
        host.write("in.csv", table_of(cells))
        return host.flowg("run", "own.fg", "--allow-read", "in.csv", "--device", "cpu").strip()

    assert compiled("print(sum(t.cell), mean(t.cell), max(t.cell), sum(t.cell / 2))", "1 NA 4") == "5 2.5 4 2.5"
    # As floats these two would be equal.
    assert compiled("print(sum(t.cell ** 1 == t.cell[0]))", f"{2**53} {2**53 + 1}") == "1"


def test_a_first_row_that_could_be_data_is_not_dropped(host):
    host.write("in.csv", "Ann,,\nBob,x,y\nCy,3,4\nDi,5,6\n")
    refuses("line 1 may be a title or data", lambda: host.prints('read_table("in.csv")'))
    assert host.prints('print(len(read_table("in.csv", skip = 0, header = false)))') == "4"
    host.write("in.csv", "Sales in May,,\nname,x,y\nCy,3,4\nDi,5,6\n")
    assert host.prints('print(read_table("in.csv").x)') == "[3, 5]"


@pytest.mark.parametrize("categories", [["low", "unused", "mid", "high"], ["high", "low", "mid", "unused"]])
@pytest.mark.parametrize("more", [0, 300])
def test_ordered_categories_keep_their_order(host, categories, more):
    cells = ["mid", "high", None, "low", *["mid"] * 200]
    categories = [f"a{at:03}" for at in range(more)] + categories
    frame = pd.DataFrame({"c": pd.Categorical(cells, categories, ordered=True), "n": range(len(cells))})
    frame.to_parquet(host.folder / "in.parquet", row_group_size=50)
    start = 'import table\nlet t = read_table("in.parquet")\n'
    found = host.prints(start + 'print(min(t.c), max(t.c), sum(t.c < "mid"), sum(t.c == "other"), sum(t.c == "mid"))')
    assert found == f"{frame.c.min()} {frame.c.max()} {(frame.c < 'mid').sum()} 0 {(frame.c == 'mid').sum()}"
    host.prints(start + 'write("out.parquet", t)\nwrite("sorted.parquet", table.sort_by(t, "c"))')
    assert pq.read_table(host.folder / "out.parquet")["c"].type.ordered
    pd.testing.assert_frame_equal(pd.read_parquet(host.folder / "out.parquet"), frame)
    expected = frame.sort_values("c", kind="stable", ignore_index=True)
    pd.testing.assert_frame_equal(pd.read_parquet(host.folder / "sorted.parquet"), expected)


def test_an_order_that_is_unknown_is_refused(host):
    def save(*categories):
        pd.DataFrame({"c": pd.Categorical(["a", "b"], categories, ordered=True)}).to_parquet(host.folder / "in.parquet")

    save("a", "b")
    host.write("max.lux", 'print(max(read_table("in.parquet").c))')
    host.flowg("compile", "max.lux", "--emit", "fg", "-o", "max.fg")
    save("b", "a")
    refuses("ordered categories", lambda: host.flowg("run", "max.fg", "--allow-read", "in.parquet"))
    refuses("none of the ordered categories", lambda: host.prints('print(read_table("in.parquet").c < "z")'))


@pytest.mark.vulkan
def test_folds_leave_out_the_empty_cells_of_any_column(desk):
    desk.write("in.csv", "k,v,w\na,1,1.5\na,,\nb,3,4.5\nb,5,2.5\n")
    frame = pd.read_csv(desk.folder / "in.csv")
    v, w = frame.v, frame.w
    cases = {
        "(sum(w), prod(w), mean(w), min(w), max(w))": (w.sum(), w.prod(), w.mean(), w.min(), w.max()),
        "(argmin(w), argmax(w), cumsum(w), cummax(w))": (w.idxmin(), w.idxmax(), w.cumsum(), w.cummax()),
        "(stats.std(w, ddof = 1), stats.median(w), max(w[1:2]))": (w.std(), w.median(), w[1:2].max()),
        "(sum(v * w), sum(v / 2), mean(f32(w)))": ((v * w).sum(), (v / 2).sum(), w.mean()),
        "(top_k(v, 2).0, top_k(w, 2).0, top_k(w, 2).1)": (v.nlargest(2), w.nlargest(2), w.nlargest(2).index),
        "(sum(plain), mean(plain), max(plain))": (np.nan,) * 3,
    }
    start = 'let {v, w} = read_table("in.csv")\nlet plain = [1.0, nan] * 1.0\n'
    parts = ", ".join(cases)
    same(desk.evaluate("stats", f"{start}({parts})"), *(x for case in cases.values() for x in case), within=1e-6)


@pytest.mark.parametrize(
    "product", ["x @ x", "stack([x, x]) @ x", "x[none] @ x[:, none]", "signal.convolve(i64(x) << 20, x)"]
)
def test_a_product_past_64_bits_fails(desk, product):
    refuses("does not fit in", lambda: desk.evaluate("signal", product, x=np.full(3, 2_000_000_000, np.int32)))


@pytest.mark.vulkan
def test_integers_keep_their_value_in_windows_and_products(desk):
    x, u = np.full(2, 2_000_000_000, np.int32), np.arange(240, 256, dtype=np.uint8).reshape(1, 1, 4, 4)
    wide, blocks = x.astype(np.int64), u.reshape(1, 1, 2, 2, 2, 2).astype(np.int64)
    cases = {
        "(x @ x, signal.overlap_add(stack([x, x]), 1))": (wide @ wide, np.convolve(wide, [1, 1])),
        "nn.conv2d(u, u[..., :2, :2], stride = 2)": (blocks * blocks[:, :, :1, :, :1]).sum((3, 5)),
        "nn.max_pool2d(u, 2, padding = 1)": np.pad(u[0, 0], 1).reshape(1, 1, 3, 2, 3, 2).max((3, 5)),
        "nn.avg_pool2d(u, 2)": blocks.mean((3, 5)),
    }
    desk.compare("signal nn", cases, exact, x=x, u=u)
