"""Compare Lux's derivatives with closed forms and with differences of NumPy, and its batches with loops."""

from functools import partial

import numpy as np
import pytest
from desk import Desk, refuses, same
from scipy import interpolate, linalg, optimize, special, stats

RNG = np.random.default_rng(0)
X, W, V = RNG.normal(size=(6, 3)), RNG.normal(size=3), RNG.normal(size=(3, 2))
close = partial(same, within=1e-6)


def slopes(function, x, step=1e-5):
    """By central differences, with the axes of the result first."""
    x = np.asarray(x, float)
    moves = np.eye(x.size).reshape(x.size, *x.shape) * step
    columns = np.stack([(function(x + move) - function(x - move)) / (2 * step) for move in moves], -1)
    return columns.reshape(*columns.shape[:-1], *x.shape)


@pytest.mark.vulkan
def test_a_program_with_open_sizes(desk: Desk) -> None:
    source = """
        fn loss(w: f32[D], x: f32[N, D]) -> f32 { sum(tanh(x @ w) ** 2) }
        fn main(w: f32[D], x: f32[N, D]) -> f32[D] { grad(loss)(w, x) }
    """
    desk.flowg("compile", desk.write("case.lux", source), "--emit=fg", "-o", "case.fg")
    for program in ["case.lux", "case.fg"]:
        found = desk.run(program, f"--input=w={desk.save('w.npy', w=W)}", f"--input=x={desk.save('x.npy', x=X)}")
        same(found, slopes(lambda w: (np.tanh(X @ w) ** 2).sum(), W))


@pytest.mark.vulkan
def test_arguments_and_records(desk: Desk) -> None:
    loss = "|p, rows, scale| scale * sum(sin(rows @ p.v + p.inner.0))"
    by_v, by_x = X.T @ np.cos(X @ V + 2), np.cos(X @ V + 2) @ V.T
    p, total = "{v: v, inner: (2, w)}", np.cos(X @ V + 2).sum()
    cases = {
        f"grad({loss})({p}, x, 1.0)": (by_v, total, np.zeros(3)),
        f"grad({loss}, 1)({p}, scale = 3.0, rows = x)": 3 * by_x,
        f'grad({loss}, ("scale", "rows"))({p}, x, 1.0)': (np.sin(X @ V + 2).sum(), by_x),
        "value_and_grad(|w| (sum(w * w), w + 1), extra = true)(w)": (W @ W, W + 1, 2 * W),
        "vjp(|w| {a: x @ w, b: exp(w)}, w, {b: none, a: x[:, 0]}).1": X[:, 0] @ X,
        "jvp(|w| (x @ w, argmax(w)), w, v[:, 0]).1": (X @ V[:, 0], 0),
        "grad(|w| sum(w * stop_gradient(w)))(w)": W,
        "grad(|w| sum(with_derivative(round(w), || w * w)))(w)": 2 * W,
        "unravel(2 * ravel({a: w, b: (v, 1.0)}), {a: w, b: (v, 1.0)})": (2 * W, 2 * V, 2.0),
    }
    desk.compare("", cases, close, x=X, w=W, v=V)


@pytest.mark.vulkan
def test_higher_orders(desk: Desk) -> None:
    rosenbrock = "|z| sum(100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2)"
    softmax = slopes(lambda v: special.softmax(X @ v, -1), V)
    cases = {
        f"hessian({rosenbrock})(w)": optimize.rosen_hess(W),
        f"hessian({rosenbrock})(ones([3]))": optimize.rosen_hess(np.ones(3)),
        "grad(grad(grad(sin)))(w[0])": -np.cos(W[0]),
        "grad(|a| a * grad(|b| a * b * b)(a))(w[0])": 6 * W[0] ** 2,
        "jacobian(|v| softmax(x @ v))(v)": softmax,
        "jacobian(|v| softmax(x @ v), reverse = true)(v)": softmax,
        "jacobian(|p| {a: p.0 * p.1})((w, 2.0))": (2 * np.eye(3), W),
        "jacobian(|p| {a: p.0 * p.1}, reverse = true)((w, 2.0))": (2 * np.eye(3), W),
    }
    desk.compare("", cases, close, x=X, w=W, v=V)


def test_the_library_where_its_formulas_have_corners(desk: Desk) -> None:
    points = np.array([[0.0, 2.0], [3.0, 0.0], [1.0, 1.0], [-1.0, -2.0], [0.3, -0.1]])
    angle, at = lambda p: np.arctan2(p[0], p[1]), np.array([-0.5, 0.0, 0.1, 30.0])
    cases = {
        "vmap(grad(|p| atan2(p[0], p[1])))(points)": np.stack([slopes(angle, p) for p in points]),
        "vmap(hessian(|p| atan2(p[0], p[1])))(points)": np.stack(
            [slopes(lambda p: np.array([p[1], -p[0]]) / (p @ p), p) for p in points]
        ),
        "vmap(grad(log1p))(at)": 1 / (1 + at),
        "vmap(grad(nn.softplus))(at)": special.expit(at),
        "vmap(grad(sign))(at)": np.zeros(4),
        "vmap(grad(|z| if z > 0 { z * log(z) } else { 0.0 }))(at)": np.array([0, 0, *(np.log(at[2:]) + 1)]),
    }
    desk.compare("nn", cases, close, points=points, at=at)


@pytest.mark.vulkan
def test_loops_maps_and_masks(desk: Desk) -> None:
    body = """
        let recurrent = |w| {
            var (h, seen) = (w, zeros([6, 3]))
            for i in 0..6 {
                h = if h[0] > 0 { tanh(h * x[i] + w) } else { sin(h - x[i]) }
                seen[i] = h
                if i == 4 { break }
            }
            sum(seen ** 2)
        }
        let pairs = |x| sum(map i in 0..6 {
            var total = 0.0
            for j in 0..6 { if i != j { total += 1.0 / norm(x[i] - x[j]) } }
            total
        })
        let bins = |x| {
            var sums = zeros([2])
            map row in x { sums[i32(row[0] > 0)] += row[1] * row[2] }
            prod(sums)
        }
        let newton = |a| {
            var z = a
            while abs(z * z - a) > 1e-12 { z = (z + a / z) / 2 }
            z
        }
        let masked = |x| sum(log(x[x > 0]))
        (grad(recurrent)(w), grad(pairs)(x), grad(bins)(x), vmap(jacobian(newton))([2.0, 9.0]), grad(masked)(x))
    """

    def recurrent(w):
        h, total = w, 0
        for row in X[:5]:
            h = np.tanh(h * row + w) if h[0] > 0 else np.sin(h - row)
            total += h @ h
        return total

    def pairs(x):
        return sum(1 / np.linalg.norm(x[i] - x[j]) for i in range(6) for j in range(6) if i != j)

    def bins(x):
        return np.bincount(x[:, 0] > 0, x[:, 1] * x[:, 2]).prod()

    expected = slopes(recurrent, W), slopes(pairs, X), slopes(bins, X), 0.5 / np.sqrt([2, 9]), (X > 0) / X
    close(desk.evaluate("", body, x=X, w=W), *expected)


@pytest.mark.vulkan
def test_batches(desk: Desk) -> None:
    steps = """|n| {
        var (k, count) = (n, 0)
        while k > 1 { (k, count) = (if k % 2 == 0 { k // 2 } else { 3 * k + 1 }, count + 1) }
        count
    }"""
    cases = {
        "vmap(|a, b| a @ b)(x, x)": (X * X).sum(1),
        "vmap(|a, b| {y: a @ b, same: b}, (0, none))(x, v)": (X @ V, np.stack([V] * 6)),
        "vmap(vmap(|a, b| a @ b, (none, 1)), (0, none))(x, v)": X @ V,
        "vmap(|row| row.a * sort(row.b)[0])({a: x[:, 0], b: x})": X[:, 0] * X.min(1),
        "vmap(|column| searchsorted(sort(column), 0.0), 1)(x)": (X < 0).sum(0),
        "vmap(grad(|w, row| sin(w @ row)), (none, 0))(w, x)": np.cos(X @ W)[:, None] * X,
        f"vmap({steps})(i32([1, 6, 27]))": np.array([0, 8, 111]),
        "vmap(|i| if i < 3 { w[i] } else { 0.0 })(i32([2, 7]))": np.array([W[2], 0]),
    }
    desk.compare("", cases, close, x=X, w=W, v=V)


def test_a_function_keeps_its_checks_prints_and_state(desk: Desk) -> None:
    source = """
        state calls = 0
        fn f(x) {
            calls += 1
            for i in 0..2 { print("at {x}") }
            assert(x > 0, "not positive")
            x * x
        }
        fn main(x = 3.0) { print(grad(f)(x), calls) }
    """
    assert desk.prints(source) == "at 3\nat 3\n6 1"
    refuses("not positive", lambda: desk.prints(source, "--set=x=-1.0"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("grad(|x| x * x)([1.0, 2.0])", "a gradient is of one float, not of f32[2]"),
        ("grad(|x| sum(x))(arange(3))", "expected floats to differentiate by, found i32[3]"),
        ("grad(|x, y| x * y, 2)(1.0, 2.0)", "no argument at place 2"),
        ("grad(|x| { var z = x\n while z < 9 { z *= z }\n z })(2.0)", "needs a bound"),
        ("jvp(exp, [1.0, 2.0], [1.0, 2.0, 3.0])", "is no derivative of f32[2]"),
        ("vmap(|a, b| a + b)(ones([2]), ones([3]))", "expected arrays of one length"),
        ("vmap(|row| sum(row[row > 0]))(ones([2, 3]))", "the data decides a size"),
        ("vmap(|x| print(x))(ones([2]))", "cannot print"),
        ("vmap(|i| ones([3])[i])(i32([1, 3]))", "outside"),
    ],
)
def test_refusals(host: Desk, source: str, cause: str) -> None:
    refuses(cause, lambda: host.prints(f"print({source})"))


def gram(a):
    return a.T @ a


MATRICES = {
    "solve(a[:3], a[3])": lambda a: np.linalg.solve(a[:3], a[3]),
    "inv(stack([a[:3], a[1:]]))": lambda a: np.linalg.inv(np.stack([a[:3], a[1:]])),
    "solve_triangular(a[:3], a[1:], true)": lambda a: np.linalg.solve(np.tril(a[:3]), a[1:]),
    "lstsq(a[:, :2], a[:, 2])": lambda a: np.linalg.lstsq(a[:, :2], a[:, 2])[0],
    "det(a[:3])": lambda a: np.linalg.det(a[:3]),
    "slogdet(a[:3]).1": lambda a: np.linalg.slogdet(a[:3])[1],
    "cholesky(a.T @ a)": lambda a: np.linalg.cholesky(gram(a)),
    "lu(a[:3]).2": lambda a: linalg.lu(a[:3])[2],
    "qr(a).0 ** 2": lambda a: np.linalg.qr(a)[0] ** 2,
    "qr(a.T).1 ** 2": lambda a: np.linalg.qr(a.T)[1] ** 2,
    "eigh(a[:3]).0": lambda a: np.linalg.eigh(a[:3])[0],
    "eigh(a.T @ a).1 ** 2": lambda a: np.linalg.eigh(gram(a))[1] ** 2,
    "svd(a).1": lambda a: np.linalg.svd(a)[1],
    "svd(a).0 ** 2": lambda a: np.linalg.svd(a, False)[0] ** 2,
    "svd(a.T).2 ** 2": lambda a: np.linalg.svd(a.T, False)[2] ** 2,
}


@pytest.mark.parametrize("code", MATRICES)
def test_linear_algebra_to_second_order(desk: Desk, code: str) -> None:
    """The second matrix is full of the zeros at which algorithms take short cuts."""

    def loss(a):
        return np.sin(MATRICES[code](a) + 0.5).sum()

    body = f"""
        let loss = |a| sum(sin(linalg.{code} + 0.5))
        jvp(grad(loss), a, along)
    """
    for a in [X[:4], np.array([[1.0, 0, 0], [0, 2, 0], [0, 0, 3], [0.5, 0, 0]])]:
        found = desk.evaluate("linalg", body, a=a, along=X[2:])
        same(found[:1], slopes(loss, a), within=1e-6)
        same(found[1:], slopes(lambda t, a=a: slopes(loss, a + t * X[2:], 1e-4), 0.0, 1e-4), within=2e-3)


LINE = [-24.0, -3.0, -1.0, -0.5, -1e-3, 0.0, 0.125, 0.5, 1.0, 2.0, 7.0, 20.0, 22.0]
SHARES, POSITIVE = [0.01, 0.125, 0.25, 0.5, 0.75, 0.875], [0.5, 1.0, 1.5, 2.0, 3.0, 7.0, 8.0, 22.0, 24.0]
FUNCTIONS = {
    **dict.fromkeys("expm1 sinh cosh asinh atan sinc erfc ndtr log_ndtr j0 j1 i0 i1".split(), LINE),
    **dict.fromkeys("atanh asin acos erfinv".split(), [-0.75, -0.5, 0.0, *SHARES]),
    **dict.fromkeys("logit ndtri".split(), SHARES),
    **dict.fromkeys("gamma gammaln digamma".split(), [-2.5, -0.5, *POSITIVE]),
    "erfcinv": [*SHARES, 1.0, 1.5],
    "erfcx": LINE[1:],
    "acosh": POSITIVE[2:],
}
PAIRS = {
    **dict.fromkeys(
        "gammainc gammaincc betaln hypot logaddexp xlogy".split(), [(1, 1), (2, 0.5), (0.5, 3), (3, 5), (7, 7)]
    ),
    "gammaincinv": [(1, 0.5)],
    "betainc": [(1, 1, 0.5), (2, 3, 0.2), (2, 0.5, 0.9), (1.5, 2.5, 0.6)],
}


@pytest.mark.parametrize("name", [*FUNCTIONS, *PAIRS])
def test_special_functions_at_the_seams_of_their_formulas(desk: Desk, name: str) -> None:
    theirs = getattr(special, name, None) or getattr(np, name)
    points = np.array(PAIRS[name] if name in PAIRS else np.c_[FUNCTIONS[name]], float)
    arguments = ", ".join(f"p[{at}]" for at in range(points.shape[1]))
    body = f"let f = |p| special.{name}({arguments})\n(vmap(grad(f))(points), vmap(hessian(f))(points))"
    first, second = desk.evaluate("special", body, points=points)
    for point, *found in zip(points, first, second, strict=True):
        wanted = (
            slopes(lambda p: theirs(*p), point, 1e-6),
            slopes(lambda q: slopes(lambda p: theirs(*p), q), point, 1e-4),
        )
        np.testing.assert_allclose(found[0], wanted[0], 1e-6, 1e-8, err_msg=str(point))
        np.testing.assert_allclose(found[1], wanted[1], 1e-3, 1e-4, err_msg=str(point))


def test_distributions_splines_and_integrals(desk: Desk) -> None:
    def likelihood(p):
        return stats.t(p[2] ** 2 + 1, p[0], np.exp(p[1])).logpdf(X).sum() + stats.t(4, p[0]).cdf(X).sum()

    own = "sum(stats.t(p[2] ** 2 + 1, p[0], exp(p[1])).logpdf(x)) + sum(stats.t(4, p[0]).cdf(x))"
    cases = {
        f"grad(|p| {own})(w)": slopes(likelihood, W),
        "grad(|y| interpolate.evaluate(interpolate.cubic_spline(arange(6.0), y), 2.3))(x[:, 0])": slopes(
            lambda y: interpolate.CubicSpline(np.arange(6), y)(2.3), X[:, 0]
        ),
        "grad(|k| integrate.fixed_quad(|t| exp(k * t), 0.0, 1.0, 9))(1.0)": 1.0,
        "grad(|k| integrate.rk4(|t, y| -k * y, 1.0, [0.0, 2.0], 200)[-1])(0.5)": -2 / np.e,
    }
    desk.compare("integrate interpolate stats", cases, close, x=X, w=W)


def test_centres_knots_and_warm_starts(desk: Desk) -> None:
    cases = {
        "grad(grad(nn.softplus))(0.0)": 0.25,
        "grad(stats.t(3.0).cdf)(0.0)": stats.t(3).pdf(0),
        "grad(stats.t(3.0).ppf)(0.5)": 1 / stats.t(3).pdf(0),
        "grad(|at| interpolate.interp(at, [0.0, 1.0, 2.0], [0.0, 3.0, 6.0]))(1.0)": 3.0,
        "grad(|q| stats.quantile([0.0, 1.0, 2.0], q))(0.5)": 2.0,
        "grad(|y| atan2(y, 1e-200))(1e-200)": 5e199,
        "grad(|v| series.rolling_sum(v, 2)[2])(w)": np.array([0, 1.0, 1]),
        "grad(|a| sum(linalg.svd(a).1))(eye(2))": np.eye(2),
        "grad(|a| sum(linalg.svd(a).1 ** 2))([[1.0, 2.0], [2.0, 4.0]])": np.array([[2.0, 4], [4, 8]]),
        "all(is_finite(grad(|a| linalg.eigh(a).1[0, 1])(eye(2))))": False,
        "grad(|a| optimize.minimize(|z| (z - a) ** 2, 1.0).x)(1.0)": 1.0,
        "grad(|a| optimize.minimize(|z| (z - a) ** 2 + a * z, 0.0).value)(2.0)": 3.0,
        "grad(grad(|a| optimize.root(|z| z * z - a, 1.0).x))(1.0)": -0.25,
        "jacobian(|v| optimize.least_squares(|z| x @ z - v, zeros([3])).x)(x[:, 0])": np.linalg.pinv(X),
    }
    desk.compare("interpolate linalg nn optimize series stats", cases, close, x=X, w=W)


@pytest.mark.parametrize("reverse", ["false", "true"])
def test_a_jacobian_calls_its_function_once(host: Desk, reverse: str) -> None:
    source = "state calls = 0.0\nfn f(x) {\n calls += 1\n x * calls\n}\n"
    assert host.prints(f"{source}print(jacobian(f, reverse = {reverse})(2.0), calls)") == "1 1"


@pytest.mark.parametrize(
    "call",
    [
        "integrate.quad(|t| a * t, 0.0, 1.0).0",
        "integrate.solve_ivp(|t, y| a - y, (0.0, 1.0), [0.0]).y",
        "sparse.cg(|v| 2 * v, [a, 1.0]).x",
        "linalg.eig([[a, 1.0], [0.0, 2.0]]).0",
    ],
)
def test_what_only_its_iterations_would_differentiate(host: Desk, call: str) -> None:
    source = f"import {call.partition('.')[0]}\nprint(jvp(|b| {{\n let a = GIVEN\n {call}\n}}, 0.5, 1.0))"
    refuses("has no derivative", lambda: host.prints(source.replace("GIVEN", "b")))
    assert host.prints(source.replace("GIVEN", "stop_gradient(b)"))
