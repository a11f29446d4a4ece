"""`sparse` beside SciPy."""

import numpy as np
import pytest
from desk import refuses, same
from scipy import sparse
from scipy.sparse import linalg


def entries(height, width, count):
    """In no order, and some in one place."""
    random = np.random.default_rng(count)
    places = random.integers(0, [[max(height, 1)], [max(width, 1)]], (2, count), np.int32)
    return sparse.coo_array((random.normal(size=count).astype(np.float32), places), (height, width))


def poisson(side):
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.kronsum(line, line).tocsr()


def solve(desk, a, b, more=""):
    body = f"let a = sparse.csr(offsets, columns, values, {a.shape})\nsparse.cg(a, b{more})"
    return desk.evaluate("sparse", body, offsets=a.indptr, columns=a.indices, values=a.data, b=b)


@pytest.mark.parametrize("sizes", [pytest.param((9, 6, 20), marks=pytest.mark.vulkan), (4, 3, 0), (0, 3, 0), (3, 0, 0)])
def test_forms_and_products(desk, sizes):
    m = entries(*sizes)
    dense, x, packed = m.toarray(), np.random.default_rng(0).normal(size=(sizes[1], 2)).astype(np.float32), m.tocsr()
    coo, csr = f"sparse.coo(rows, columns, values, {m.shape})", f"sparse.csr(offsets, indices, data, {m.shape})"
    cases = {}
    for a in coo, csr, "sparse.from_dense(dense)":
        cases[f"(sparse.to_dense({a}), sparse.diagonal({a}))"] = (dense, dense.diagonal())
        cases[f"(sparse.matvec({a}, sum(x, 1)), sparse.matmul({a}, x))"] = (m @ x.sum(1), m @ x)
        cases[f"sparse.to_dense(sparse.product(sparse.transposed({a}), {a}, 200))"] = dense.T @ dense
    order = np.lexsort((m.col, m.row))
    offsets = np.searchsorted(m.row[order], np.arange(sizes[0] + 1))
    cases[f"(sparse.to_csr({coo}).offsets, sparse.to_csr({coo}).values)"] = (offsets, m.data[order])
    arrays = {"offsets": packed.indptr, "indices": packed.indices, "data": packed.data, "dense": dense, "x": x}
    desk.compare("sparse", cases, same, rows=m.row, columns=m.col, values=m.data, **arrays)


def test_nan_reaches_only_the_rows_that_store_its_column(desk):
    m, x = entries(9, 6, 20), np.array([1, np.nan, 2, 3, 4, 5], np.float32)
    body = "sparse.matvec(sparse.coo(rows, columns, values, (9, 6)), x)"
    same(desk.evaluate("sparse", body, rows=m.row, columns=m.col, values=m.data, x=x), m @ x)


@pytest.mark.vulkan
@pytest.mark.parametrize(("dtype", "tolerance", "scale"), [(np.float32, 1e-5, 1e25), (np.float64, 1e-12, 1.0)])
def test_conjugate_gradients(desk, dtype, tolerance, scale):
    a, b, steps = poisson(12), np.random.default_rng(0).normal(size=144), []
    x, converged, iterations, residual = solve(desk, a.astype(dtype), (b * scale).astype(dtype), f", {tolerance}")
    linalg.cg(a, b, rtol=tolerance, callback=steps.append)
    assert converged and residual <= tolerance and abs(iterations - len(steps)) <= 2
    same([x / scale], linalg.spsolve(a, b), within=10 * tolerance)


def test_a_preconditioner_a_start_and_a_function(desk):
    scales = sparse.diags_array(10.0 ** np.linspace(0, 3, 64))
    a, b = (scales @ poisson(8) @ scales).tocsr(), np.ones(64)
    x, converged, iterations, _ = solve(desk, a, b, ", 1e-10, precondition = |r| r / sparse.diagonal(a)")
    assert converged and iterations < 64
    same([x], linalg.spsolve(a, b), within=1e-8)
    same(desk.evaluate("sparse", "sparse.cg(|x| 2.0 * x, [2, 4], start = [1, 2])"), [1, 2], True, 0, 0)


def test_what_does_not_converge_says_so(desk):
    a, b = poisson(6), np.arange(36.0)
    x, converged, iterations, residual = solve(desk, a, b, ", most = 3")
    assert not converged and iterations == 3
    same([x, residual], linalg.cg(a, b, maxiter=3)[0], np.linalg.norm(b - a @ x) / np.linalg.norm(b))
    singular = (a - sparse.diags_array(a.sum(1))).tocsr()
    for matrix, right in (singular, b), (-a, b), (a * np.nan, b), (a, b * np.nan), (a, b + np.inf):
        assert not solve(desk, matrix, right)[1]
    assert not solve(desk, a.astype(np.float32), b.astype(np.float32), ", 1e-12")[1]


def test_nothing_to_solve(desk):
    same(solve(desk, poisson(3), np.zeros(9)), np.zeros(9), True, 0, 0)
    same(solve(desk, sparse.csr_array((0, 0)), np.zeros(0)), np.zeros(0), True, 0, 0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("coo([2], [0], [1.0], (2, 3))", "outside the 2 rows"),
        ("coo([0], [-1], [1.0], (2, 3))", "outside the 3 columns"),
        ("coo([0.5], [0], [1.0], (2, 3))", "must be integers"),
        ("csr([0, 1], [0], [1.0], (2, 3))", "2 rows need 3 offsets"),
        ("csr([0, 2, 1], [0], [1.0], (2, 3))", "must rise"),
        ("matvec(sparse.from_dense(eye(2)), ones([3]))", "a matrix of 2 columns by f32[3]"),
        ("product(sparse.from_dense(eye(2)), sparse.from_dense(eye(2)), 1).values", "is full"),
    ],
)
def test_refusals(host, call, cause):
    refuses(cause, lambda: host.evaluate("sparse", f"sparse.{call}"))
