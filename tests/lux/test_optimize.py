"""Compare Lux's `optimize` with SciPy."""

from functools import partial

import numpy as np
import pytest
from desk import Desk, refuses, same
from scipy import optimize, special

ROSENBROCK = "|z| sum(100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2)"


@pytest.mark.vulkan
def test_minimize(desk: Desk) -> None:
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 4)), rng.integers(0, 2, 200) * 2.0 - 1
    logistic = optimize.minimize(lambda p: np.logaddexp(0, -y * (x @ p[1:] + p[0])).sum(), np.zeros(5), tol=1e-12).x
    cases = {
        f"optimize.minimize({ROSENBROCK}, fill(-1.2, [20])).x": np.ones(20),
        "optimize.minimize(|p| sum(nn.softplus(-y * (x @ p.w + p.b))), {b: 0, w: zeros([4])}).x": (
            logistic[0],
            logistic[1:],
        ),
        "optimize.minimize(|z| z - log(z), 30).x": 1.0,
        "optimize.minimize(|z| 1e12 * (z - pi) ** 2 + 1e6 * z, 0).x": np.pi - 5e-7,
    }
    desk.compare("nn optimize", cases, partial(same, within=1e-6), x=x, y=y)


def test_minimize_in_f32(desk: Desk) -> None:
    same(desk.evaluate("optimize", f"optimize.minimize({ROSENBROCK}, [-1.2, 1.0]).x"), np.ones(2), within=1e-3)
    same(desk.evaluate("optimize", "optimize.root(|z| z * z - 2e6, 1000).x"), np.sqrt(2e6))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_fits(desk: Desk, dtype: type) -> None:
    t = np.linspace(0, 4000, 60)
    y = 2500 * np.exp(-0.0013 * t) + 0.5 + np.random.default_rng(0).normal(size=60) * 20
    best, covariance = optimize.curve_fit(
        lambda t, a, k, c: a * np.exp(-k * t) + c, t, y, [1000, 0.01, 0], xtol=1e-14, ftol=1e-14
    )
    fit = "optimize.curve_fit(|t, p| p[0] * exp(-p[1] * t) + p[2], t, y, [1000, 0.01, 0])"
    found = desk.evaluate(
        "optimize", f"let fit = {fit}\n(fit.parameters, fit.covariance)", t=t.astype(dtype), y=y.astype(dtype)
    )
    within = 1e-5 if dtype is np.float64 else 2e-2
    np.testing.assert_allclose((found[0] - best) / np.sqrt(np.diag(covariance)), 0, atol=within)
    np.testing.assert_allclose(found[1], covariance, rtol=within)


@pytest.mark.vulkan
def test_least_squares_and_roots(desk: Desk) -> None:
    system = optimize.root(lambda p: [p[0] ** 2 + p[1] ** 2 - 4, np.exp(p[0]) + p[1] - 1], [1, -1], tol=1e-14).x
    c = np.array([0.5, 2.0, 40.0])
    w = special.lambertw(c).real
    lambert = "|c| optimize.bisect(|z| z * exp(z) - c, 0, 10)"
    cases = {
        "optimize.least_squares(|p| (10 * (p.y - p.x ** 2), 1 - p.x), {x: -1.2, y: 1}).x": (1.0, 1.0),
        "optimize.least_squares(|p| [p[0] - 3, 0 * p[1]], [0, 5]).x": np.array([3.0, 5.0]),
        "optimize.root(|p| [p[0] ** 2 + p[1] ** 2 - 4, exp(p[0]) + p[1] - 1], [1, -1]).x": system,
        f"({lambert})(c)": w,
        f"vmap(grad({lambert}))(c)": w / (c * (1 + w)),
        f"vmap(grad(grad({lambert})))(c)": -w * w * (w + 2) / (c * c * (1 + w) ** 3),
    }
    desk.compare("optimize", cases, partial(same, within=1e-9), c=c)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("minimize(|z| z, 0)", "no minimum was found"),
        (f"minimize({ROSENBROCK}, [-1.2, 1.0], most = 3)", "no minimum was found in 3 iterations"),
        ("minimize(|z| sqrt(z), -1)", "not finite at the start"),
        ("root(|z| z * z + 1, 3)", "no root was found"),
        ("least_squares(|z| z - [1.0, nan], 0)", "not finite at the start"),
        ("curve_fit(|t, p| (p[0] + p[1]) * t, [1.0, 2.0, 3.0], [1.0, 2.0, 4.0], [0, 0])", "leave a parameter open"),
        ("curve_fit(|t, p| p[0] + p[1] * t, [1.0, 2.0], [1.0, 2.0], [0, 0])", "more points than parameters"),
        ("bisect(|z| z * z + 1, -1, 1)", "one sign at both ends"),
        ("train(|w, step| exp(-w * w), 1.0, optimize.sgd(nan), 5)", "the loss is NaN at step 1"),
    ],
)
def test_failures(host: Desk, call: str, cause: str) -> None:
    refuses(cause, lambda: host.prints(f"import optimize\nprint(optimize.{call})"))


def test_a_status_in_place_of_a_failure(host: Desk) -> None:
    assert host.prints("import optimize\nprint(optimize.root(|z| z * z + 1, 3, strict = false).converged)") == "false"


@pytest.mark.parametrize(
    ("call", "best"),
    [
        ("minimize(|p| 1e8 * (p[0] - 1) ** 2 + (p[1] - 5000) ** 2, [0, 4000]", [1, 5000]),
        ("minimize(|p| mean((p[0] * years + p[1] - (0.5 * years - 990)) ** 2), [1, 1]", [0.5, -990]),
        ("minimize(|p| 1e17 * f64(p[0] - 1) ** 2 + (p[1] - 1010) ** 2, [2, 1000]", [1, 1010]),
        ("least_squares(|p| [p[0] - 1e7, (p[1] - 2) * exp(p[1])], [1e7, 1.5]", [1e7, 2]),
    ],
)
def test_a_badly_scaled_problem_converges_only_at_its_minimum(desk: Desk, call: str, best: list[float]) -> None:
    body = f"""
        let years = linspace(2000.0, 2020.0, 21)
        let found = optimize.{call}, strict = false)
        (found.x, found.converged)
    """
    x, converged = desk.evaluate("optimize", body)
    assert not converged or np.allclose(x, best, 1e-3), x
    assert converged or "years" in call


def test_weights_of_16_bits_keep_small_steps(desk: Desk) -> None:
    found = desk.evaluate("optimize", "optimize.train(|w, _| f32(w), f16(1), optimize.sgd(1e-4), 2500).0")
    same(found, 0.75, within=1e-3)
