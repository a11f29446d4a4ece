"""`linalg` beside NumPy and SciPy. Factors that are not unique are checked by what defines them."""

import numpy as np
import pytest
from desk import refuses, same
from scipy import linalg, optimize

TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def floats(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32).astype(dtype)


def near(found, expected, condition=1.0):
    """Each matrix is within 20 rounding errors of its norm, times the root of its order and the problem's condition."""
    assert found.shape == np.shape(expected)
    own, other = np.atleast_2d(found.astype(np.result_type(found, float)), expected)
    scale = abs(other).max((-2, -1), keepdims=True).clip(min=np.finfo(float).tiny).astype(float)
    error, size = (np.linalg.norm(x / scale, 2, (-2, -1)) for x in (own - other, other))
    bound = 20 * np.finfo(found.dtype).eps * max(own.shape[-2:]) ** 0.5 * condition
    assert (error <= bound * size).all(), f"errors of {error} in {size}, where {bound} is allowed"


def orthonormal(q):
    near(q.mT @ q, np.broadcast_to(np.eye(q.shape[-1]), (*q.shape[:-2], q.shape[-1], q.shape[-1])))


def check_lu(a, order, lower, upper):
    assert (np.sort(order) == np.arange(a.shape[-1])).all()
    assert (abs(lower) <= 1 + 1e-6).all() and (np.diagonal(lower, 0, -2, -1) == 1).all()
    assert not np.triu(lower, 1).any() and not np.tril(upper, -1).any()
    near(lower @ upper, np.take_along_axis(a, order[..., None], -2))


def check_qr(a, q, r):
    assert q.shape[-1] == min(a.shape[-2:]) and not np.tril(r, -1).any()
    orthonormal(q)
    near(q @ r, a)


def check_eigh(a, values, vectors):
    assert (np.diff(values) >= 0).all()
    near(values[..., None, :], np.linalg.eigvalsh(a.astype(float))[..., None, :])
    orthonormal(vectors)
    near(vectors * values[..., None, :] @ vectors.mT, a)


def check_svd(a, u, values, vt):
    assert (np.diff(values) <= 0).all() and (values >= 0).all()
    near(values[..., None, :], np.linalg.svdvals(a.astype(float))[..., None, :])
    orthonormal(u)
    orthonormal(vt.mT)
    near(u * values[..., None, :] @ vt, a)


def check_eig(a, *parts):
    values, vectors = parts[0] + 1j * parts[1], parts[2] + 1j * parts[3]
    near(np.linalg.norm(vectors, axis=-2), np.ones(values.shape))
    near(a + a @ vectors - vectors * values[..., None, :], a)
    assert (np.sort_complex(values) == np.sort_complex(values.conj())).all()
    return values


def hard_symmetric(n):
    """Equal, clustered and graded eigenvalues, and entries whose squares leave the range of f32."""
    q, rising = np.linalg.qr(floats(n, n))[0], np.arange(n)
    spectra = [rising % 2, 1 + 1e-7 * rising, 1 + 1e-15 * rising, 10.0 ** (-rising / 3), (-1.0) ** rising]
    beside = np.eye(n, k=1) + np.eye(n, k=-1)
    wilkinson, glue = np.diag(abs(rising % 21 - 10.0)), np.diag(np.where(rising[1:] % 21, 1, 1e-7), 1)
    plain = floats(n, n) + floats(n, n).T
    fixed = [np.zeros((n, n)), np.eye(n), np.ones((n, n)), np.diag(rising[::-1]), beside, wilkinson + glue + glue.T]
    found = np.array([*(q * s @ q.T for s in spectra), *fixed, linalg.hilbert(n), plain, plain * 1e30, plain * 1e-30])
    return (found + found.mT) / 2


def hard_general(m, n):
    a, k = floats(m, n), min(m, n)
    u, _, vt = np.linalg.svd(a, full_matrices=False)
    graded, low = u * 10.0 ** (-np.arange(k) / 3) @ vt, a[:, :2] @ a[:2]
    return np.array([a, u @ vt, graded, low, 0 * a, 0 * a + 1, np.eye(m, n, 1), a * 1e30, a * 1e-30])


# One block; one stage with padding; several stages.
@pytest.mark.parametrize("n", [1, pytest.param(5, marks=pytest.mark.vulkan), 45, 270])
@TYPES
def test_elimination(desk, n, dtype):
    a, b = floats(2, n, n, dtype=dtype), floats(2, n, 3, seed=1, dtype=dtype)
    positive = a @ a.mT + n * np.eye(n, dtype=dtype)
    body = """(linalg.solve(a, b), linalg.inv(a), linalg.cholesky(lower),
        linalg.solve_triangular(lower, b, lower = true), linalg.solve_triangular(transpose(lower, [0, 2, 1]), b),
        linalg.slogdet(a), linalg.lu(a))"""
    found = desk.evaluate("linalg", body, a=a, b=b, lower=np.where(np.tri(n), positive, np.nan))
    x, inverse, factor, forward, backward, sign, logarithm, *lu = found
    assert {own.dtype for own in found} == {np.dtype(dtype), np.dtype("i4")}
    a, positive = a.astype(float), positive.astype(float)
    near(x, np.linalg.solve(a, b), np.linalg.cond(a))
    near(inverse, np.linalg.inv(a), np.linalg.cond(a))
    near(factor, np.linalg.cholesky(positive))
    near(forward, np.linalg.solve(np.tril(positive), b))
    near(backward, np.linalg.solve(np.triu(positive), b))
    assert (sign == np.linalg.slogdet(a).sign).all()
    near(logarithm, np.linalg.slogdet(a).logabsdet)
    check_lu(a, *lu)


@pytest.mark.parametrize(
    "shape", [(1, 1), pytest.param((7, 4), marks=pytest.mark.vulkan), (3, 8), (40, 70), (300, 150)]
)
@TYPES
def test_qr_and_svd(desk, shape, dtype):
    a = hard_general(*shape).astype(dtype)
    q, r, *svd = desk.evaluate("linalg", "(linalg.qr(a), linalg.svd(a))", a=a)
    check_qr(a, q, r)
    near(r[0], np.linalg.qr(a[0].astype(float)).R)
    check_svd(a, *svd)


@pytest.mark.parametrize("shape", [pytest.param((9, 4), marks=pytest.mark.vulkan), (48, 48), (300, 150), (100_000, 3)])
@TYPES
def test_lstsq(desk, shape, dtype):
    a = floats(2, *shape, dtype=dtype)
    b = a.sum(-1, keepdims=True) + floats(shape[0], 2, dtype=dtype)
    (x,) = desk.evaluate("linalg", "linalg.lstsq(a, b)", a=a, b=b)
    near(x, np.linalg.pinv(a.astype(float)) @ b, np.linalg.cond(a))


@pytest.mark.parametrize("n", [1, 2, pytest.param(7, marks=pytest.mark.vulkan), 16, 17, 150])
@TYPES
def test_eigh(desk, n, dtype):
    a = hard_symmetric(n).astype(dtype)
    check_eigh(a, *desk.evaluate("linalg", "linalg.eigh(a)", a=np.where(np.tri(n), a, np.nan)))


@pytest.mark.parametrize("n", [1, 2, pytest.param(5, marks=pytest.mark.vulkan), 40])
@TYPES
def test_eig(desk, n, dtype):
    plain = floats(n, n)
    normal = [plain + plain.T, plain - plain.T, np.roll(np.eye(n), 1, 0), np.eye(n), np.ones((n, n))]
    defective = [np.eye(n) + np.eye(n, k=-1), np.eye(n) + np.eye(n, k=1), np.triu(plain)]
    a = np.array([plain, *normal, *defective, *hard_general(n, n)]).astype(dtype)
    values = check_eig(a, *desk.evaluate("linalg", "linalg.eig(a)", a=a))
    for own, matrix in zip(values[: 1 + len(normal)], a.astype(float), strict=False):
        expected = np.linalg.eigvals(matrix)
        near(own, expected[optimize.linear_sum_assignment(abs(own[:, None] - expected))[1]])


@pytest.mark.vulkan
def test_the_blocked_paths_in_small(desk):
    a = floats(35, 35, dtype=np.float32)
    positive = a @ a.T + 35 * np.eye(35, dtype=a.dtype)
    body = "(linalg.solve(a, a[0]), linalg.cholesky(p), linalg.qr(a), linalg.eigh(p))"
    x, factor, q, r, *eigh = desk.evaluate("linalg", body, a=a, p=positive)
    near(x, np.linalg.solve(a.astype(float), a[0]), np.linalg.cond(a))
    near(factor, np.linalg.cholesky(positive.astype(float)))
    check_qr(a, q, r)
    check_eigh(positive, *eigh)


def test_one_compiled_program_takes_any_size(desk):
    source = """import linalg
        fn main(a: f64[B, N, N], p: f64[N, N], t: f64[M, N], w: f64[K, N]) {
            (linalg.solve(a, p), linalg.cholesky(p), linalg.lstsq(t, t[:, 0]), linalg.lu(a), linalg.qr(w),
             linalg.eigh(p), linalg.svd(w), linalg.eig(a))
        }"""
    desk.flowg("compile", desk.write("any.lux", source), "--emit", "fg")
    for n, k in (3, 6), (70, 9):
        a, t, w = floats(2, n, n), floats(n + 5, n), floats(k, n)
        np.savez(desk.folder / "in.npz", a=a, p=t.T @ t, t=t, w=w)
        x, factor, fit, *rest = desk.run("any.fg", "--input", "in.npz")
        near(x, np.linalg.solve(a, t.T @ t), np.linalg.cond(a))
        near(factor, np.linalg.cholesky(t.T @ t))
        near(fit, np.eye(n)[0], np.linalg.cond(t))
        check_lu(a, *rest[:3])
        check_qr(w, *rest[3:5])
        check_eigh(t.T @ t, *rest[5:7])
        check_svd(w, *rest[7:10])
        check_eig(a, *rest[10:])


def test_rows_that_a_mask_chooses(desk):
    a = floats(50, 3)
    x, *svd = desk.evaluate("linalg", "let t = a[a[:, 0] > 0]\n(linalg.lstsq(t[:, 1:], t[:, 0]), linalg.svd(t))", a=a)
    chosen = a[a[:, 0] > 0]
    near(x, linalg.lstsq(chosen[:, 1:], chosen[:, 0])[0])
    check_svd(chosen, *svd)


def test_in_a_map(desk):
    a = floats(5, 3, 3)
    body = "map m in a { (linalg.inv(m), linalg.det(m), linalg.cholesky(m @ m.T), linalg.eigh(m + m.T)) }"
    inverse, determinant, factor, *eigh = desk.evaluate("linalg", body, a=a)
    near(inverse, np.linalg.inv(a), np.linalg.cond(a))
    same([determinant, factor], np.linalg.det(a), np.linalg.cholesky(a @ a.mT), within=1e-10)
    check_eigh(a + a.mT, *eigh)


def test_batches_broadcast_and_types_promote(desk):
    a, b, k = floats(2, 1, 4, 4), floats(3, 4, 2), np.array([[2, 1], [7, 4]], np.int32)
    cases = {
        "(linalg.solve(a, b), linalg.solve(a, b[0, :, 0]))": (np.linalg.solve(a, b), np.linalg.solve(a, b[0, :, 0])),
        "(linalg.solve(f32(a[0, 0]), b), linalg.det(a))": (np.linalg.solve(a[0, 0], b), np.linalg.det(a)),
        "(linalg.inv(k), linalg.det(k), linalg.solve(k, [1, 2]))": (linalg.inv(k), 1.0, linalg.solve(k, [1, 2])),
    }
    desk.compare("linalg", cases, lambda found, *expected: same(found, *expected, within=1e-12), a=a, b=b, k=k)
    same(desk.evaluate("linalg", "linalg.inv(f16(k))", k=k), linalg.inv(k))


@pytest.mark.vulkan
def test_determinants_at_the_edges(desk):
    a = np.array([np.eye(4)[[1, 0, 2, 3]], np.ones((4, 4)), np.zeros((4, 4)), np.diag([1e30, -1e30, 1e-30, 1e-30])])
    cases = {"linalg.det(a)": np.linalg.det(a), "linalg.slogdet(a[:3])": tuple(np.linalg.slogdet(a[:3]))}
    cases["(linalg.det(gap), linalg.slogdet(gap))"] = (np.nan,) * 3
    gap = np.array([[0, np.nan], [0, 1]], np.float32)
    desk.compare("linalg", cases, same, a=a.astype(np.float32), gap=gap)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0)])
def test_empty_square_matrices(desk, shape):
    a, vector = np.zeros(shape), np.zeros(shape[:-1])
    cases = {f"linalg.{name}(a)": getattr(np.linalg, name)(a) for name in ("inv", "det", "slogdet", "cholesky", "eigh")}
    cases |= {f"linalg.{name}(a, a)": a for name in ("solve", "solve_triangular", "lstsq")}
    cases |= {"linalg.lu(a)": (vector, a, a), "linalg.eig(a)": (vector, vector, a, a)}
    desk.compare("linalg", cases, same, a=a)


def test_empty_rectangles(desk):
    a = np.zeros((3, 0))
    cases = {
        "(linalg.qr(a), linalg.qr(a.T))": (*np.linalg.qr(a), *np.linalg.qr(a.T)),
        "(linalg.svd(a), linalg.svd(a.T))": (*np.linalg.svd(a, False), *np.linalg.svd(a.T, False)),
        "(linalg.solve(eye(3), a), linalg.lstsq(a, ones([3])))": (a, np.linalg.lstsq(a, np.ones(3))[0]),
    }
    desk.compare("linalg", cases, same, a=a)


@pytest.mark.parametrize("n", [3, 12, 100])
@TYPES
def test_singular_matrices_are_refused(desk, n, dtype):
    for seed in range(3):
        a = (floats(n, n - 1, seed=seed) @ floats(n - 1, n, seed=seed)).astype(dtype)
        refuses("the matrix is singular", lambda a=a: desk.evaluate("linalg", "linalg.solve(a, a[0])", a=a))
    refuses("depend on one another", lambda: desk.evaluate("linalg", "linalg.lstsq(a, a[0])", a=a))
    check_lu(a, *desk.evaluate("linalg", "linalg.lu(a)", a=a))


def test_what_has_sound_pivots_and_no_inverse_in_floats(desk):
    a = np.eye(80) - np.triu(np.ones((80, 80)), 1)
    refuses("the matrix is singular", lambda: desk.evaluate("linalg", "linalg.inv(a)", a=a))
    refuses("depend on one another", lambda: desk.evaluate("linalg", "linalg.lstsq(a, a[0])", a=a))


def test_ill_conditioned_and_badly_scaled_matrices_are_solved(desk):
    hilbert, plain, scales = linalg.hilbert(10), floats(6, 6), 10.0 ** np.arange(-15, 15, 5)
    body = "(linalg.inv(hilbert), linalg.inv(plain * scales[:, none]) * scales, linalg.inv(plain * scales))"
    inverse, by_rows, by_columns = desk.evaluate("linalg", body, hilbert=hilbert, plain=plain, scales=scales)
    same([inverse], linalg.invhilbert(10), within=1e-3)
    near(by_rows, linalg.inv(plain), np.linalg.cond(plain))
    near(by_columns * scales[:, None], linalg.inv(plain), np.linalg.cond(plain))


@TYPES
def test_cholesky_keeps_its_residual_small_near_singularity(desk, dtype):
    q, x = np.linalg.qr(floats(70, 70))[0], np.linspace(0, 1, 70)
    least = 200 * np.finfo(dtype).eps
    smooth = np.exp(-((x[:, None] - x) ** 2)) + least * np.eye(70)
    a = np.array([q * np.geomspace(1, least, 70) @ q.T, smooth]).astype(dtype)
    (factor,) = desk.evaluate("linalg", "linalg.cholesky(a)", a=a)
    near(factor @ factor.mT, a)


@pytest.mark.parametrize(
    "call", ["solve(a, a)", "inv(a)", "lu(a)", "qr(a)", "lstsq(a, a)", "eigh(a)", "svd(a)", "eig(a)"]
)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_are_refused(desk, call, bad):
    a = floats(2, 3, 3)
    a[1, 2, 0] = bad
    refuses("the matrix has NaN or infinity", lambda: desk.evaluate("linalg", f"linalg.{call}", a=a))


def test_nan_on_the_right_stays_in_its_column(desk):
    a, b = floats(40, 40) + 9 * np.eye(40), floats(40, 2)
    b[0, 0] = np.nan
    cases = {
        "(linalg.solve(a, b), linalg.lstsq(a, b))": (np.linalg.solve(a, b),) * 2,
        "linalg.solve_triangular(a, b)": linalg.solve_triangular(a, b, check_finite=False),
    }
    desk.compare("linalg", cases, same, a=a, b=b)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("cholesky(ones([40, 40]))", "not positive definite"),
        ("cholesky([[1.0, 0.0], [nan, 1.0]])", "not positive definite"),
        ("cholesky([[1.0, 0.0], [0.0, inf]])", "not positive definite"),
        ("cholesky(stack([eye(2), -eye(2)]))", "not positive definite"),
        ("inv(stack([eye(2), zeros([2, 2])]))", "the matrix is singular"),
        ("solve_triangular(diag([1.0, 0.0]), [1, 1])", "the triangular matrix is singular"),
        ("solve(eye(3), ones([4]))", "must have as many rows as the matrix"),
        ("solve(ones([2, 3]), ones([2]))", r"N is 2"),
        ("lstsq(ones([2, 3]), ones([2]))", "at least as many rows as columns"),
        ('einsum("ij,jk", [eye(2), eye(3)])', "`j` is both 2 and 3 long"),
        ('einsum("ij,jk", [eye(2)])', "takes 2 operands, not 1"),
        ('einsum("ijk", [eye(2)])', "name 3 axes of f32[2, 2]"),
        ('einsum("ii", [ones([2, 3])])', "differ in length"),
        ('einsum("ij->k", [eye(2)])', "has an axis `k`"),
        ('einsum("ij->ii", [eye(2)])', "names an axis twice"),
        ('einsum("...j->j", [eye(2)])', "needs a `...` too"),
        ('einsum("i1", [eye(2)])', "may have only letters"),
        ('einsum("ij-j", [eye(2)])', "not of the form"),
    ],
)
def test_refusals(host, call, cause):
    refuses(cause, lambda: host.evaluate("linalg", f"linalg.{call}"))


@pytest.mark.vulkan
def test_einsum(desk):
    arrays = {"a": floats(3, 4), "b": floats(4, 5), "c": floats(2, 3, 3), "d": floats(6, 1, 3, 4), "v": floats(4)}
    arrays = {name: x.astype(np.float32) for name, x in (arrays | {"e": floats(0, 4)}).items()}
    arrays["k"] = np.arange(9, dtype=np.int32).reshape(3, 3)
    calls = """ij,jk->ik a b; ij,jk a b; ba a; ij-> a; bii->bi c; bii c; i,i v v; i,j v v; ij,ij->ij a a; Zj,jA a b;
        ...ij,...jk->...ik c d; bij,jk,kl->lb c a b; i...->... d; xyij,zj->zyx d a; ij,kj e a; ij,ik e e;
        ii k; ij,jk k k"""
    cases = {}
    for subscripts, *names in map(str.split, calls.split(";")):
        operands = (arrays[name].astype(float) for name in names)
        cases[f'linalg.einsum("{subscripts}", [{", ".join(names)}])'] = np.einsum(subscripts, *operands)
    cases['linalg.einsum(" , i j -> j", [2.0, a])'] = 2 * arrays["a"].sum(0)
    desk.compare("linalg", cases, same, **arrays)
