"""The library's functions give f32 for f32, also in a program whose plain floats are f64."""

import numpy as np

METHODS = ["pdf", "cdf", "sf", "ppf", "isf"]
CALLS = {
    "special": [f"{name}(x)" for name in ["erfinv", "ndtri", "gamma", "digamma", "factorial", "j1", "i0", "acos"]]
    + ["comb(5, round(x))", "gammaincinv(2, x)", "betaincinv(2, 3, x)", "betainc(2, 3, x)", "betaln(2, x)"],
    "stats": [f"{name}.{method}(x)" for name in ["norm()", "t(3)", "f(2, 5)", "expon()"] for method in METHODS]
    + ["binom(5, 0.5).ppf(x)", "poisson(2).ppf(x)", "poisson(2).pmf(x)", "chi2_contingency(outer(x, x)).pvalue"]
    + [f"{name}(x, x * x).pvalue" for name in ["ttest_ind", "mannwhitneyu", "ks_2samp", "spearmanr"]],
    "integrate": ["simpson(x)", "quad(sin, 0, x[0]).0", "solve_ivp(|t, y| -y, (0, 1), x).y", "rk4(|t, y| y, 1, x)"],
    "interpolate": ["interp(0.5, x, x)", "evaluate(interpolate.cubic_spline(x, x), 0.5)", "pchip(x, x).c"],
    "series": ["rolling_std(x, 2)", "ewm_mean(x, span = 3, adjust = false)", "ewm_var(x, halflife = 3)"],
    "geometry": ["haversine(x, x, 0, 0)", "from_rotvec(x)", 'from_euler("xyz", x)', 'distance(x, -x, "minkowski")'],
}


def test_f32_stays_f32(desk):
    calls = [f"{module}.{call}" for module, own in CALLS.items() for call in own]
    arrays = {"x": np.array([0.25, 0.5, 0.75], np.float32), "wide": np.float64(1)}
    wide, *found = desk.evaluate(" ".join(CALLS), f"(wide, {', '.join(calls)})", **arrays)
    assert wide.dtype == np.float64
    assert [call for call, own in zip(calls, found, strict=True) if own.dtype != np.float32] == []
