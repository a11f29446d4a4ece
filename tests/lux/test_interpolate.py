"""The module `interpolate` against NumPy and SciPy."""

from functools import partial

import numpy as np
import pytest
from desk import refuses, same
from scipy import interpolate

both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def near(dtype, epsilons):
    return partial(same, within=epsilons * float(np.finfo(dtype).eps), terms=10)


@both_types
@pytest.mark.vulkan
def test_straight_lines(desk, dtype):
    xp, fp = np.array([0, 1, 1, 2.5, 4, 5, 6], dtype), np.array([3, -1, 2, 7, np.inf, 1, 2], dtype)
    x = np.array([[-np.inf, -1, 0, 0.3, 1, 2, 2.5], [3, 4, 5, 5.75, 6, 9, np.nan]], dtype)
    cases = {
        "interpolate.interp(x, xp, fp)": np.interp(x, xp, fp),
        "interpolate.interp(x, xp, fp, -5, nan)": np.interp(x, xp, fp, -5, np.nan),
        "interpolate.interp(x[0], xp[:1], fp[:1])": np.interp(x[0], xp[:1], fp[:1]),
        "interpolate.interp(0.5, [0, 2], [1, 2])": 1.25,
        "interpolate.interp(x[0, :0], xp, fp)": np.zeros(0),
    }
    desk.compare("interpolate", cases, near(dtype, 2), x=x, xp=xp, fp=fp)


@both_types
@pytest.mark.parametrize("count", [2, 3, 4, 300])
def test_splines(desk, dtype, count):
    rng = np.random.default_rng(count)
    x, y = np.cumsum(rng.uniform(0.2, 3, count)).astype(dtype), rng.normal(size=(count, 2)).round(1).astype(dtype)
    at = np.concatenate([rng.uniform(x[0], x[-1], 40), x[[0, -1]], [x[0] - 0.2, x[-1] + 0.2, np.nan]]).astype(dtype)
    a, b = x.astype(float), y.astype(float)
    peers = {
        f'cubic_spline(x, y, "{end}")': interpolate.CubicSpline(a, b, bc_type=end) for end in ["natural", "clamped"]
    }
    peers["cubic_spline(x[x > 0], y[x > 0][:, 0])"] = interpolate.CubicSpline(a, b[:, 0])
    peers["pchip(x, y)"] = interpolate.PchipInterpolator(a, b)
    peers["cubic_hermite_spline(x, y, -y)"] = interpolate.CubicHermiteSpline(a, b, -b)
    cases = {f"interpolate.evaluate(interpolate.{text}, at)": peer(at) for text, peer in peers.items()}
    spline, peer = "interpolate.cubic_spline(x, y)", interpolate.CubicSpline(a, b)
    cases[f"interpolate.evaluate({spline}, at, 1, false)"] = peer(at, 1, extrapolate=False)
    cases[f"interpolate.evaluate({spline}, at, 4)"] = peer(at, 4)
    cases[f"interpolate.evaluate(interpolate.antiderivative({spline}), at)"] = peer.antiderivative()(at)
    desk.compare("interpolate", cases, near(dtype, 32), x=x, y=y, at=at)


@pytest.mark.vulkan
def test_a_spline_of_plain_numbers(desk):
    x, y = [0, 1, 3, 4, 7], [1, 4, 2, 2, 9]
    cases = {
        f"interpolate.evaluate(interpolate.cubic_spline({x}, {y}), 2)": interpolate.CubicSpline(x, y)(2),
        f"interpolate.evaluate(interpolate.pchip({x}, {y}), [0.5, 6])": interpolate.pchip_interpolate(x, y, [0.5, 6]),
    }
    desk.compare("interpolate", cases, near(np.float32, 8))


@both_types
def test_grids(desk, dtype):
    rng = np.random.default_rng(0)
    a, b, c = (np.sort(rng.uniform(-1, 1, count)).astype(dtype) for count in (7, 5, 6))
    values, at = rng.normal(size=(7, 5, 6)).astype(dtype), rng.uniform(-0.9, 0.6, (4, 9, 3)).astype(dtype)
    at[0, 0], at[0, 1, 1] = (a[-1], b[0], c[2]), np.nan
    cases = {}
    for method in ["linear", "nearest"]:
        for axes, grid in {"[a, b, c]": (a, b, c), "[a, b]": (a, b)}.items():
            wide = [axis.astype(float) for axis in grid]
            expected = interpolate.interpn(wide, values.astype(float), at[..., : len(grid)], method, False, 9)
            expected[0, 1] = 9 if (at[0, 1, 0] < a[0]) or len(grid) == 3 and at[0, 1, 2] < c[0] else np.nan
            cases[f'interpolate.interpn({axes}, values, at[..., :{len(grid)}], "{method}", 9)'] = expected
    desk.compare("interpolate", cases, near(dtype, 4), a=a, b=b, c=c, values=values, at=at)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("interp(1, [2.0, 1.0], [1, 2])", "must not fall"),
        ("interp(1, zeros([0]), zeros([0]))", "no points"),
        ("cubic_spline([0, 1, 1], [1, 2, 3])", "must rise"),
        ("cubic_spline([0, 1, 2], [1, nan, 3])", "infinite or NaN"),
        ("pchip([0], [1])", "at least two points"),
        ("pchip([0, 1, 2], [1, 2])", "3 places, but 2 values"),
        ("interpn([[0, 1]], [1, 2], [[3]])", "outside the grid"),
        ("interpn([[1, 0]], [1, 2], [[0.5]])", "must rise"),
    ],
)
def test_bad_points_fail(desk, call, cause):
    refuses(cause, lambda: desk.evaluate("interpolate", f"interpolate.{call}"))
