"""The module `series` against pandas."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from desk import refuses, same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def near(dtype, epsilons):
    return partial(same, within=epsilons * float(np.finfo(dtype).eps))


def gappy(dtype, rows=200):
    rng = np.random.default_rng(rows)
    x = np.where(rng.random((rows, 2)) < 0.1, np.nan, rng.normal(3, 1, (rows, 2)))
    x[:2, 0] = x[60:90, 1] = np.nan
    return x.astype(dtype)


@both_types
@pytest.mark.parametrize(
    ("window", "least", "center"), [(1, None, False), (7, 3, False), (12, 0, True), (300, 2, True)]
)
def test_rolling_windows(desk, dtype, window, least, center):
    x = gappy(dtype)
    peer = pd.DataFrame(x.astype(float)).rolling(window, least, center)
    options = f"min_periods = {str(least).lower()}, center = {str(center).lower()}"
    names = ["sum", "mean", "min", "max", "median"]
    cases = {f"series.rolling_{name}(x, {window}, {options})": getattr(peer, name)().to_numpy() for name in names}
    cases[f"series.rolling_quantile(x[:, 0], {window}, 0.25, {options})"] = peer.quantile(0.25)[0].to_numpy()
    # pandas's own variance takes rows out of a running sum, which costs it digits.
    variance = peer.apply(partial(np.nanvar, ddof=1), raw=True).to_numpy()
    cases[f"series.rolling_var(x, {window}, {options})"] = variance
    cases[f"series.rolling_std(x, {window}, {options})"] = np.sqrt(variance)
    desk.compare("series", cases, near(dtype, 8), x=x)


@pytest.mark.vulkan
def test_a_level_or_an_outlier_costs_no_digits(desk):
    x = (1e6 + np.random.default_rng(0).normal(size=64)).astype(np.float32)
    x[5] = 1e15
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), 6)
    cases = {"series.rolling_var(x, 6)[5:]": windows.var(1, ddof=1), "series.rolling_mean(x, 6)[5:]": windows.mean(1)}
    desk.compare("series", cases, partial(same, within=1e-6, terms=0), x=x)


@both_types
@pytest.mark.parametrize("decay", [{"alpha": 0.3}, {"alpha": 1}, {"span": 500}, {"halflife": 2.5}, {"com": 4}])
def test_exponential_weights(desk, dtype, decay):
    x = gappy(dtype)
    frame, given = pd.DataFrame(x.astype(float)), "".join(f"{name} = {value}" for name, value in decay.items())
    cases = {
        f"series.ewm_mean(x, {given})": frame.ewm(**decay).mean(),
        f"series.ewm_mean(x, {given}, adjust = false, min_periods = 3)": frame.ewm(
            **decay, adjust=False, min_periods=3
        ).mean(),
        f"series.ewm_var(x, {given}, bias = true)": frame.ewm(**decay).var(bias=True),
        f"series.ewm_std(x[:60], {given})": frame[:60].ewm(**decay).std(),
    }
    desk.compare("series", {text: value.to_numpy() for text, value in cases.items()}, near(dtype, 32), x=x)


def test_shifts_and_fills(desk):
    x, k = gappy(np.float64, 100), np.arange(5)
    frame = pd.DataFrame(x)
    cases = {
        "series.shift(x)": frame.shift(),
        "series.shift(x, -3, 0)": frame.shift(-3, fill_value=0),
        "series.shift(x, 500)": frame.shift(500),
        "series.shift(k, 2)": pd.Series(k).shift(2),
        "series.pct_change(x, 2)": frame.pct_change(2),
        "series.ffill(x)": frame.ffill(),
        "series.bfill(x, 4)": frame.bfill(limit=4),
        "series.bfill(series.shift(k, 2))": pd.Series(k).shift(2).bfill(),
        "series.rolling_mean(k[k > 0], 2)": pd.Series(k[1:]).rolling(2).mean(),
    }
    desk.compare("series", {text: value.to_numpy() for text, value in cases.items()}, near(np.float64, 4), x=x, k=k)


@pytest.mark.parametrize("empty", ["x[:0]", "x[x > 9]"])
def test_no_rows(desk, empty):
    calls = [
        "shift({})",
        "ffill({})",
        "rolling_std({}, 3)",
        "rolling_median({}, 3, center = true)",
        "ewm_mean({}, 0.5)",
    ]
    calls += ["resample({0}, 2.0).mean({0})"]
    desk.compare("series", {f"series.{call.format(empty)}": np.zeros(0) for call in calls}, same, x=np.ones(3))


@pytest.mark.parametrize(("unit", "rule"), [("day", "D"), ("week", "W-MON"), ("month", "MS"), ("quarter", "QS")])
def test_resampling_dates(desk, unit, rule):
    rng = np.random.default_rng(1)
    when = pd.Timestamp("1969-08-20") + pd.to_timedelta(rng.permutation(9000)[:60], "h")
    rows = pd.DataFrame({"when": when, "price": rng.normal(size=60).round(3), "units": rng.integers(0, 9, 60)})
    rows.loc[::7, "price"], rows.loc[5, "when"] = np.nan, pd.NaT
    rows.to_csv(desk.folder / "in.csv", index=False)
    folds = ["sum", "mean", "min", "max", "first", "last"]
    columns = ", ".join(f"{fold}_{name}: r.{fold}(rows.{name})" for fold in folds for name in ["price", "units"])
    desk.prints(f"""import series
        let rows = read_table("in.csv")
        let r = series.resample(rows.when, "{unit}")
        write("out.csv", {{start: r.start, count: r.count, {columns}}})""")
    found = pd.read_csv(desk.folder / "out.csv", parse_dates=["start"])
    peer = rows.dropna(subset="when").resample(rule, on="when", label="left", closed="left")
    assert found.start.tolist() == peer.size().index.tolist() and found["count"].tolist() == peer.size().tolist()
    for fold in folds:
        for name in ["price", "units"]:
            same([found[f"{fold}_{name}"].to_numpy(float)], getattr(peer[name], fold)().to_numpy(float), within=1e-14)


def test_resampling_numbers(desk):
    t = np.array([7.5, -0.5, np.nan, 1, 0.25])
    cases = {
        "series.resample(t, 2.5).start": [-2.5, 0, 2.5, 5, 7.5],
        "series.resample(t, 2.5).sum(arange(5))": [1, 7, 0, 0, 0],
        "series.resample([61, 0, 200], 60).count": [1, 1, 0, 1],
    }
    desk.compare("series", cases, same, t=t)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("rolling_sum([1.0], 0)", "at least 1"),
        ("rolling_sum([1.0], 2, 3)", "more than the window"),
        ("ewm_mean([1.0])", "give one of"),
        ("ewm_mean([1.0], span = 0.5)", "`span` at least 1"),
        ("resample([0, 1000000], 1).count", "1000001 periods"),
    ],
)
def test_bad_arguments_fail(desk, call, cause):
    refuses(cause, lambda: desk.evaluate("series", f"series.{call}"))
