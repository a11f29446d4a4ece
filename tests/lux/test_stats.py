"""The distributions and the tests of the module `stats`, against SciPy."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from desk import refuses, same
from scipy import stats

pytestmark = pytest.mark.filterwarnings("ignore")
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])
ALTERNATIVES = ["two-sided", "less", "greater"]
SHARES = [0, 1e-9, 1e-3, 0.025, 0.3, 0.5, 0.77, 0.999, 1, -0.1, 1.1, np.nan]
CONTINUOUS = [
    ("norm", (1.5, 2)),
    ("lognorm", (0.75, 0, 2)),
    ("uniform", (-1, 4)),
    ("expon", (0, 2)),
    ("gamma", (2.5, -1, 0.5)),
    ("chi2", (1,)),
    ("beta", (2, 0.75)),
    ("t", (3,)),
    ("t", (1e7,)),
    ("f", (5, 12)),
]


def near(dtype, terms=1e-9, double=1e-12):
    return partial(same, within=3e-5 if dtype == np.float32 else double, terms=terms)


def samples(dtype, *lengths):
    rng = np.random.default_rng(sum(lengths))
    return [(rng.normal(size=length) + 0.6 * at / length**0.25).astype(dtype) for at, length in enumerate(lengths)]


def pair(result):
    return result.statistic, result.pvalue


@both_types
@pytest.mark.parametrize(("name", "parameters"), CONTINUOUS)
def test_a_continuous_distribution(desk, dtype, name, parameters):
    x, p = np.array([-np.inf, -5, -0.5, 0, 1e-3, 0.3, 0.9, 1, 2.5, 7, 40, np.nan], dtype), np.array(SHARES, dtype)
    own, peer = f"stats.{name}({', '.join(map(str, parameters))})", getattr(stats, name)(*parameters)
    cases = {f"{own}.{method}(x)": getattr(peer, method)(x.astype(float)) for method in ["pdf", "cdf", "sf"]}
    cases |= {f"{own}.{method}(p)": getattr(peer, method)(p.astype(float)) for method in ["ppf", "isf"]}
    if name == "f":  # SciPy's `isf` goes by way of `1 - p`.
        cases[f"{own}.isf(p)"] = 1 / stats.f(*parameters[::-1]).ppf(p.astype(float))
    cases[f"{own}.logpdf(x[1:]) + 100"] = peer.logpdf(x[1:].astype(float)) + 100
    cases[f"{own}.pdf(x - x + inf)[1]"] = 0
    desk.compare("stats", cases, near(dtype, double=1e-11), x=x, p=p)


@both_types
@pytest.mark.parametrize(
    ("name", "parameters"),
    [("binom", (20, 0.25)), ("binom", (5000, 0.0078125)), ("binom", (3, 1)), ("poisson", (3.5,)), ("poisson", (900,))],
)
def test_a_discrete_distribution(desk, dtype, name, parameters):
    k, p = np.array([-1, 0, 1, 2.5, 3, 7, 20, 45, 880, 1000, np.nan], dtype), np.array(SHARES, dtype)
    own, peer = f"stats.{name}({', '.join(map(str, parameters))})", getattr(stats, name)(*parameters)
    cases = {f"{own}.{method}(k)": getattr(peer, method)(k.astype(float)) for method in ["pmf", "cdf", "sf"]}
    cases |= {f"{own}.{method}(p)": getattr(peer, method)(p.astype(float)) for method in ["ppf", "isf"]}
    desk.compare("stats", cases, near(dtype, double=1e-11), k=k, p=p)


@pytest.mark.vulkan
def test_parameters_broadcast_and_bad_ones_give_nan(desk):
    df = np.array([[-1], [0], [1], [6.5], [np.inf], [np.nan]], np.float32)
    cases = {
        "stats.t(df).ppf([0.1, 0.975])": stats.t(df).ppf([0.1, 0.975]),
        "stats.norm(0, df[:4]).cdf(1)": stats.norm(0, df[:4]).cdf(1),
        "stats.binom(df[:4], 0.5).ppf(0.5)": stats.binom(df[:4], 0.5).ppf(0.5),
        "stats.poisson(df[:4]).pmf(arange(3))": stats.poisson(df[:4]).pmf(np.arange(3)),
        "stats.chi2(4).sf(zeros([0]))": np.zeros(0),
    }
    desk.compare("stats", cases, near(np.float32), df=df)


@both_types
def test_tests_of_means(desk, dtype):
    a, b, c = samples(dtype, 24, 24, 9)
    x, y, z = a.astype(float), b.astype(float), c.astype(float)
    results = {
        "stats.ttest_1samp(reshape(a, [8, 3]), 0.25)": stats.ttest_1samp(x.reshape(8, 3), 0.25),
        "stats.ttest_ind(a, c)": stats.ttest_ind(x, z),
        'stats.ttest_ind(a, c, equal_var = false, alternative = "less")': stats.ttest_ind(
            x, z, equal_var=False, alternative="less"
        ),
        'stats.ttest_rel(a, b, alternative = "greater")': stats.ttest_rel(x, y, alternative="greater"),
    }
    cases = {text: (*pair(result), result.df) for text, result in results.items()}
    cases["stats.f_oneway([a, b, c])"] = pair(stats.f_oneway(x, y, z))
    cases["stats.pearsonr(a, a + b)"] = pair(stats.pearsonr(x, x + y))
    cases["stats.spearmanr(round(a), b)"] = pair(stats.spearmanr(x.round(), y))
    desk.compare("stats", cases, near(dtype), a=a, b=b, c=c)


def test_tests_of_counts(desk):
    counts, wanted = np.array([[16, 18, 16], [14, 32, 12]]), np.array([20, 20, 10.0])
    cases = {
        "stats.chisquare(counts[1])": pair(stats.chisquare(counts[1])),
        "stats.chisquare(counts[0], wanted)": pair(stats.chisquare(counts[0], wanted)),
        "stats.chi2_contingency(counts)": tuple(stats.chi2_contingency(counts)),
        "stats.chi2_contingency(counts[:, :2])": tuple(stats.chi2_contingency(counts[:, :2])),
        "stats.chi2_contingency(counts[:1])": tuple(stats.chi2_contingency(counts[:1])),
    }
    desk.compare("stats", cases, near(np.float64), counts=counts, wanted=wanted)
    refuses("different sums", lambda: desk.evaluate("stats", "stats.chisquare([1, 2], [2, 2])"))
    refuses("has no counts", lambda: desk.evaluate("stats", "stats.chi2_contingency([[1, 0], [2, 0]])"))
    refuses("not both", lambda: desk.evaluate("stats", 'stats.ttest_1samp([1.0, 2.0], 0, alternative = "both")'))


def test_ranks(desk):
    x = np.array([3, 1, np.nan, 3, -2, 1, 3, np.inf])
    methods = ["average", "min", "max", "dense", "ordinal"]
    cases = {f'stats.rankdata(x, "{how}")': stats.rankdata(x, how, nan_policy="omit") for how in methods}
    desk.compare("stats", cases | {"stats.rankdata(x[:0])": np.zeros(0)}, same, x=x)


@both_types
@pytest.mark.parametrize("lengths", [(5, 7), (120, 8), (300, 200)])
def test_tests_of_order(desk, dtype, lengths):
    a, b = samples(dtype, *lengths)
    x, y, cases = a.astype(float), b.astype(float), {}
    for side in ALTERNATIVES:
        cases[f'stats.mannwhitneyu(a, b, "{side}")'] = pair(stats.mannwhitneyu(x, y, alternative=side))
        cases[f'stats.ks_2samp(a, b, "{side}")'] = pair(stats.ks_2samp(x, y, alternative=side, method="exact"))
        cases[f'stats.ks_1samp(a, stats.norm().cdf, "{side}")'] = pair(
            stats.ks_1samp(x, stats.norm.cdf, alternative=side)
        )
    cases["stats.mannwhitneyu(round(a), round(b))"] = pair(stats.mannwhitneyu(x.round(), y.round()))
    cases["stats.ks_2samp(round(a), round(b))"] = pair(stats.ks_2samp(x.round(), y.round()))
    cases["stats.ks_1samp(a, stats.norm(0.5).cdf)"] = pair(stats.ks_1samp(x, stats.norm(0.5).cdf))
    desk.compare("stats", cases, near(dtype, double=1e-10), a=a, b=b)


def test_long_samples_take_the_asymptotic_distribution(desk):
    a, b = samples(np.float64, 12_000, 11_000)
    cases = {f'stats.ks_2samp(a, b, "{side}")': pair(stats.ks_2samp(a, b, alternative=side)) for side in ALTERNATIVES}
    desk.compare("stats", cases, near(np.float64, double=1e-9), a=a, b=b)


@pytest.mark.parametrize("spoiled", ["x[:0]", "x[x > 9]", "concat([x, [nan]])"])
def test_an_empty_sample_or_nan_gives_nan(desk, spoiled):
    calls = ["ttest_1samp(y, 0)", "ttest_ind(x, y)", "f_oneway([x, y])", "pearsonr(y, y)", "spearmanr(y, y)"]
    calls += ["mannwhitneyu(x, y)", "ks_2samp(y, x)", "ks_1samp(y, stats.norm().cdf)", "chisquare(y)"]
    body = f"let y = {spoiled}\n[{', '.join(f'stats.{call}.pvalue' for call in calls)}]"
    same(desk.evaluate("stats", f"stack({{\n{body}\n}})", x=np.array([1.0, 2, 4])), np.full(len(calls), np.nan))


def test_constant_samples(desk):
    x = np.ones(12)
    cases = {
        "stats.ttest_1samp(x, 0).pvalue": stats.ttest_1samp(x, 0).pvalue,
        "stats.ttest_ind(x, 2 * x, equal_var = false).pvalue": stats.ttest_ind(x, 2 * x, equal_var=False).pvalue,
        "stats.f_oneway([x, 2 * x])": pair(stats.f_oneway(x, 2 * x)),
        "stats.pearsonr(x, x)": pair(stats.pearsonr(x, x)),
        "stats.mannwhitneyu(x, x)": (72, 1),
        "stats.ks_2samp(x, x)": pair(stats.ks_2samp(x, x)),
    }
    desk.compare("stats", cases, same, x=x)


def test_empty_cells_are_left_out(desk):
    rows = pd.read_csv(desk.folder / desk.write("in.csv", "a,b\n1,2.5\n,0.5\n4,\n7,9.25\n2,3.5\n9,4.5\n"))
    a, b, whole = rows.a.dropna(), rows.b.dropna(), rows.dropna()
    peers = {"ttest_ind": (a, b), "mannwhitneyu": (a, b), "ks_2samp": (a, b)}
    peers |= {"ttest_rel": (whole.a, whole.b), "pearsonr": (whole.a, whole.b), "spearmanr": (whole.a, whole.b)}
    body = f'let {{a, b}} = read_table("in.csv")\n({", ".join(f"stats.{name}(a, b).pvalue" for name in peers)})'
    same(
        desk.evaluate("stats", body),
        *(getattr(stats, name)(*given).pvalue for name, given in peers.items()),
        within=1e-12,
    )
