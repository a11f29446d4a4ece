"""The module `integrate` against SciPy and closed forms."""

from functools import partial

import numpy as np
import pytest
from desk import refuses, same
from scipy import integrate, special

both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def near(dtype, single, double):
    def check(found, *expected):
        assert all(own.dtype == dtype for own in found)
        same(found, *expected, within=single if dtype == np.float32 else double)

    return check


@both_types
@pytest.mark.parametrize("count", [1, 2, 3, 4, 9, 10])
def test_integrals_of_samples(desk, dtype, count):
    rng = np.random.default_rng(count)
    x, y = np.cumsum(rng.uniform(0.5, 2, count)).astype(dtype), rng.normal(3, 1, (count, 3)).astype(dtype)
    y[0, 2] = np.nan if count > 1 else 0
    cases = {}
    for name in ["trapezoid", "simpson", "cumulative_trapezoid"]:
        peer = getattr(integrate, name)
        cases[f"integrate.{name}(y, x, axis = 0)"] = peer(y.astype(float), x=x.astype(float), axis=0)
        cases[f"integrate.{name}(y[x > 0].T, dx = 0.25)"] = peer(y.astype(float).T, dx=0.25)
    cases["integrate.cumulative_trapezoid(x, x, initial = 0)"] = integrate.cumulative_trapezoid(x, x, initial=0)
    desk.compare("integrate", cases, near(dtype, 1e-6, 2e-15), x=x, y=y)


def test_no_samples_have_no_area(desk):
    same(desk.evaluate("integrate", "(integrate.trapezoid(zeros([0])), integrate.simpson(zeros([0])))"), 0, 0)


@both_types
def test_gauss_legendre(desk, dtype):
    cases = {f"integrate.leggauss({n}, dtype(one))": special.roots_legendre(n) for n in (1, 2, 7, 40)}
    cases["integrate.fixed_quad(|x| exp(x), 0, one * 3, 4)"] = integrate.fixed_quad(np.exp, 0, 3, n=4)[0]
    cases["integrate.fixed_quad(|x| x ** [[1], [9]], 0, one)"] = np.array([0.5, 0.1])
    desk.compare("integrate", cases, near(dtype, 3e-6, 1e-13), one=dtype(1))


@both_types
def test_adaptive_quadrature(desk, dtype):
    integrals = {
        "|x| exp(-x * x), -inf * one, inf": np.sqrt(np.pi),
        "|x| 1 / (1 + x * x), one, inf": np.pi / 4,
        "|x| exp(x), -inf, one": np.e,
        "|x| log(x), 0, one": -1,
        "|x| 1 / sqrt(x), 0, 4 * one": 4,
        "|x| abs(x - 0.3), one, 0": -0.29,
        "|x| where(x < 0.3, 1.0, x), 0, one": 0.755,
        "|x| 2, 0, 3 * one": 6,
        "|x| 1 / x, 0 * one, 0": 0,
        "|x| 1 + 0 * x, -one, 1": 2,
    }
    cases = {f"integrate.quad({text}).0": value for text, value in integrals.items()}
    desk.compare("integrate", cases, near(dtype, 1e-5, 1e-10), one=dtype(1))


@both_types
def test_the_estimate_bounds_the_error_of_an_integral_that_cancels(desk, dtype):
    for text, expected in {"x * sin(30 * x), 0": (np.sin(30) - 30 * np.cos(30)) / 900, "sin(x), -1": 0}.items():
        value, error = desk.evaluate("integrate", f"integrate.quad(|x| {text}, one)", one=dtype(1))
        assert abs(value - expected) <= error <= (1e-6 if dtype == np.float32 else 1e-12)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("quad(|x| 1 / x, 0, 1)", "did not converge"),
        ("quad(|x| sin(x), 0, inf)", "did not converge"),
        ("quad(|x| sqrt(x), -1, 1)", "infinite or NaN"),
        ("quad(|x| x, 0, nan)", "infinite or NaN"),
        ("solve_ivp(|t, y| y * y, (0, 2), 1.0)", "steps vanish at t = "),
        ("solve_ivp(|t, y| sqrt(1 - t), (0, 2), 1.0)", "steps vanish at t = "),
        ("solve_ivp(|t, y| y, (0, 2), [1.0, nan])", "infinite or NaN"),
        ("solve_ivp(|t, y| -1e6 * y, (0, 2), 1.0, max_steps = 500)", "did not converge in 502 steps"),
        ("solve_ivp(|t, y| y, (0, 2), 1.0, [1.0, 3.0])", "must lie within"),
        ("solve_ivp(|t, y| y, (0, 2), 1.0, rtol = 1e-9)", "`rtol` is below"),
        ('solve_ivp(|t, y| y, (0, 2), 1.0, method = "Euler")', "not Euler"),
    ],
)
def test_what_cannot_be_solved_fails(desk, call, cause):
    refuses(cause, lambda: desk.evaluate("integrate", f"integrate.{call}"))


def reference(f, y0, t, method="DOP853"):
    return integrate.solve_ivp(f, (t[0], t[-1]), y0, t_eval=t, method=method, rtol=1e-12, atol=1e-14).y


@both_types
@pytest.mark.parametrize(("method", "double"), [("RK45", 1e-7), ("RK23", 1e-6), ("Rosenbrock", 2e-5)])
def test_a_driven_pendulum(desk, dtype, method, double):
    t, y0 = np.linspace(0, 4, 9), np.array([1.0, 0])
    expected = reference(lambda t, y: [y[1], np.cos(t) - np.sin(y[0])], y0, t)
    solve = f'integrate.solve_ivp(|t, y| [y[1], cos(t) - sin(y[0])], method = "{method}", '
    cases = {
        solve + "t_span = (0, 4), y0 = y0, t_eval = t).y": expected,
        solve + "t_span = (4, 0), y0 = y1).y": expected[:, [-1, 0]],
    }
    # The tolerance is that of one step, and the errors of many add up.
    check = near(dtype, 1e-4 if method == "RK45" else 2e-3, double)
    desk.compare("integrate", cases, check, t=t.astype(dtype), y0=y0.astype(dtype), y1=expected[:, -1].astype(dtype))


@both_types
def test_robertsons_stiff_reactions(desk, dtype):
    slopes = "[-0.04 * y[0] + 1e4 * y[1] * y[2], 0.04 * y[0] - 1e4 * y[1] * y[2] - 3e7 * y[1] ** 2, 3e7 * y[1] ** 2]"

    def f(_, y):
        return [-0.04 * y[0] + 1e4 * y[1] * y[2], 0.04 * y[0] - 1e4 * y[1] * y[2] - 3e7 * y[1] ** 2, 3e7 * y[1] ** 2]

    body = f'integrate.solve_ivp(|t, y| {slopes}, (0, 1000), y0, method = "Rosenbrock", rtol = 1e-5, atol = 1e-9)'
    _, y, steps = desk.evaluate("integrate", body, y0=np.array([1, 0, 0], dtype))
    same([y], reference(f, [1, 0, 0], [0, 1000], "LSODA"), within=1e-3, terms=0)
    assert steps < 2000


@both_types
def test_fixed_steps_have_the_fourth_order(desk, dtype):
    t = np.linspace(0, 2, 5)
    h = 0.5 / 3
    growth = sum((-h) ** k / special.factorial(k) for k in range(5)) ** (3 * np.arange(5))
    cases = {
        "integrate.rk4(|t, y| -y, [1.0, 2.0], t, 3)": np.outer(growth, [1, 2]),
        "integrate.rk4(|t, y| t ** 3, 0, t[t >= 0])": t**4 / 4,
        "integrate.rk4(|t, y| y, 5, t[:1])": np.array([5.0]),
    }
    desk.compare("integrate", cases, near(dtype, 1e-6, 2e-15), t=t.astype(dtype))


@pytest.mark.vulkan
def test_plain_numbers_and_edge_cases(desk):
    cases = {
        "integrate.quad(|x| sin(x), 0, pi).0": 2,
        "integrate.solve_ivp(|t, y| -y, [0, 1], 1, [0, 0.5, 0.5, 1]).y": np.exp([0, -0.5, -0.5, -1]),
        "integrate.solve_ivp(|t, y| y, (3, 3), 2).y": [2, 2],
        "integrate.solve_ivp(|t, y| 0, (0, 1), zeros([2, 1])).y": np.zeros((2, 1, 2)),
    }
    desk.compare("integrate", cases, partial(same, within=1e-5))
