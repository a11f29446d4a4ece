"""The module `special` against SciPy and NumPy, in both float types."""

from functools import partial

import numpy as np
import pytest
from desk import same
from scipy import special

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])
EDGES = [0, 1, -1, 2, -2, 0.5, np.nan]
WIDE = np.concatenate([np.geomspace(1e-20, 1e20, 81), np.linspace(0.01, 33, 331), np.geomspace(33, 700, 40)])
LINE = np.concatenate([WIDE, -WIDE, EDGES, [np.inf, -np.inf]])
SHARES = np.concatenate([np.geomspace(1e-30, 0.1, 30), np.linspace(0, 1, 41), 1 - np.geomspace(1e-6, 0.1, 8)])


def near(desk, dtype, epsilons, terms=0.0):
    """A check to so many epsilons. Vulkan's `exp` and `log` of f32 have an error that grows with the exponent."""
    info, slack = np.finfo(dtype), 8 if (desk.device, dtype) == ("vulkan", np.float32) else 1

    def check(found, expected):
        assert found[0].dtype == dtype
        rounded = np.where(abs(expected) > info.max, np.sign(expected) * np.inf, expected)
        same(found, rounded, within=slack * epsilons * float(info.eps), terms=max(terms, float(info.tiny / info.eps)))

    return check


def unary(desk, dtype, x, names, epsilons, terms=0.0):
    x = x.astype(dtype)
    cases = {
        f"special.{name}(x)": (getattr(special, name, None) or getattr(np, name))(x.astype(float)) for name in names
    }
    desk.compare("special", cases, near(desk, dtype, epsilons, terms), x=x)


@both_types
@pytest.mark.vulkan
def test_elementary_functions(desk, dtype):
    x = np.concatenate([LINE, SHARES])
    unary(desk, dtype, x, ["expm1", "sinh", "cosh", "asinh", "acosh", "atanh", "atan", "asin", "acos", "logit"], 6)
    unary(desk, dtype, x, ["sinc"], 4, terms=1)


@both_types
def test_functions_of_two_arguments(desk, dtype):
    x = np.array([0, 1e-30, 0.3, 1, -1, 7, -800, 1e30, np.inf, -np.inf, np.nan], dtype)
    a, b = x.astype(float)[:, None], x.astype(float)
    peers = [np.hypot, np.logaddexp, special.xlogy, special.xlog1py]
    cases = {f"special.{peer.__name__}(x[:, none], x)": peer(a, b) for peer in peers}
    desk.compare("special", cases, near(desk, dtype, 4), x=x)


def test_logsumexp(desk):
    x = np.array([[1000, 999, -5], [-np.inf] * 3, [1, np.inf, 2], [1, np.nan, 2], [-1000, -1001, -np.inf]])
    cases = {
        "special.logsumexp(x, 1)": special.logsumexp(x, 1),
        "special.logsumexp(x[:2], 0, true)": special.logsumexp(x[:2], 0, keepdims=True),
        "special.logsumexp(x[0])": special.logsumexp(x[0]),
        "special.logsumexp(x[:, :0], 1)": np.full(5, -np.inf),
        "special.logsumexp(x[0][x[0] > 1e9])": -np.inf,
    }
    desk.compare("special", cases, partial(same, within=1e-15), x=x)


@both_types
def test_error_functions(desk, dtype):
    # SciPy rounds the square in `exp(-x * x)`, which costs it `x * x` epsilons.
    unary(desk, dtype, LINE[~(abs(LINE) > 3)], ["erfc", "erfcx", "ndtr", "log_ndtr"], 12)
    unary(desk, dtype, LINE, ["erfc", "erfcx", "ndtr", "log_ndtr"], 8 if dtype == np.float32 else 1500)
    unary(desk, dtype, np.concatenate([SHARES, -SHARES, 1 + SHARES, EDGES]), ["erfinv", "erfcinv", "ndtri"], 8)


@both_types
@pytest.mark.vulkan
def test_gamma_function(desk, dtype):
    unary(desk, dtype, LINE, ["gamma"], 12)
    # Near the roots SciPy's own result cancels, and has only the digits to judge an f32.
    unary(desk, dtype, WIDE if dtype == np.float32 else WIDE[abs(WIDE - 1.5) > 0.75], ["gammaln"], 12)
    unary(desk, dtype, LINE, ["gammaln", "digamma"], 16, terms=2)


def test_counts_are_exact(desk):
    n = np.arange(-1, 23)
    counts = [[special.comb(a, b, exact=True) for b in n] for a in n]
    factorials = [float(special.factorial(a, exact=True)) for a in n]
    cases = {"special.factorial(n)": factorials, "special.comb(n[:, none], n)": counts}
    desk.compare("special", cases, partial(same, within=0), n=n.astype(float))
    large = {"special.comb(n, 500)": special.comb([1000, 2e9, np.nan], 500) + [0, 0, np.nan]}
    desk.compare("special", large, partial(same, within=1e-11), n=np.array([1000, 2e9, np.nan]))


@both_types
def test_beta_function(desk, dtype):
    x = np.array([1e-5, 0.1, 0.5, 1, 2.5, 7, 30, np.nan], dtype)
    a = x.astype(float)
    cases = {"special.betaln(x[:, none], x)": special.betaln(a[:, None], a)}
    desk.compare("special", cases, near(desk, dtype, 64, terms=1), x=x)
    cases = {"special.beta(x[:, none], x)": special.beta(a[:, None], a)}
    desk.compare("special", cases, near(desk, dtype, 64), x=x)


@both_types
@pytest.mark.vulkan
def test_incomplete_gamma_function(desk, dtype):
    a = np.array([1e-4, 0.1, 0.5, 1, 1.5, 4, 20, 300, 2e3, 2e5, 1e9])[:, None]
    x = np.concatenate([abs(a + np.sqrt(a) * np.linspace(-4, 4, 17)), 0 * a + [0, 0.01, 0.9, 1, np.inf, -1, np.nan]], 1)
    a, x = a.astype(dtype), x.astype(dtype)
    cases = {f"special.{f.__name__}(a, x)": f(a.astype(float), x) for f in (special.gammainc, special.gammaincc)}
    # A far tail is the `exp` of a sum, and has the absolute error of that.
    # SciPy's `gammaincc(0.5, 1)` is 116 epsilons off.
    desk.compare("special", cases, near(desk, dtype, 64 if dtype == np.float32 else 128, terms=1e-5), a=a, x=x)


@both_types
def test_incomplete_beta_function(desk, dtype):
    shapes = np.array([0.1, 0.5, 1, 3.5, 40, 900], dtype)
    x = np.array([0, 1e-6, 0.003, 0.1, 0.45, 0.5, 0.8, 0.96, 0.999, 1, 1.5, -1, np.nan], dtype)
    a = shapes.astype(float)
    cases = {
        f"special.{f.__name__}(a[:, none, none], a[:, none], x)": f(a[:, None, None], a[:, None], x)
        for f in (special.betainc, special.betaincc)
    }
    desk.compare("special", cases, near(desk, dtype, 200, terms=1e-5), a=shapes, x=x)


@both_types
def test_inverses_of_the_incomplete_functions(desk, dtype):
    shapes, p = np.array([0.5, 1, 3.5, 40, 2e4, np.nan], dtype), np.append(SHARES[15:], [-1, 2, np.nan]).astype(dtype)
    a = shapes.astype(float)[:, None]
    cases = {f"special.{f.__name__}(a[:, none], p)": f(a, p) for f in (special.gammaincinv, special.gammainccinv)}
    for f in (special.betaincinv, special.betainccinv):
        cases[f"special.{f.__name__}(a[:, none, none], a[:, none], p)"] = f(a[:, None], a, p)
    desk.compare("special", cases, near(desk, dtype, 200), a=shapes, p=p)


@both_types
def test_bessel_functions(desk, dtype):
    x = LINE[~(abs(LINE) > 700)].astype(dtype)
    unary(desk, dtype, x, ["i0", "i1", "i0e", "i1e"], 12)
    cases = {f"special.j{order}(x)": special.jv(order, x.astype(float)) for order in (0, 1)}
    desk.compare("special", cases, near(desk, dtype, 6, terms=1), x=x)


def test_plain_numbers_integers_empty_arrays_and_maps(desk):
    k = np.arange(1, 5)
    cases = {
        "special.gamma(5)": 24,
        "special.gammainc(2, 1.5)": special.gammainc(2, 1.5),
        "special.gammaln(arange(1, 5))": special.gammaln(k),
        "special.betainc(2, 3, [0.25, 0.5])": special.betainc(2, 3, [0.25, 0.5]),
        "map k in 1..5 { special.gammaincinv(k, 0.3) }": special.gammaincinv(k, 0.3),
        "special.gammainc(2, zeros([0, 3]))": np.zeros((0, 3)),
        "special.gammainc(2, arange(5)[arange(5) > 0])": special.gammainc(2, k),
        "special.erfc(f16([1, 2]))": special.erfc([1, 2]),
    }
    desk.compare("special", cases, partial(same, within=2e-6))
