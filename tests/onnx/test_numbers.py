"""Functions to their last places, half precision, random numbers, transforms and long loops."""

import math

import numpy as np
import onnxruntime
import pytest
from graphs import normal, onnx_runtime, save
from harness import Refusal, Relative, Ulps, check

DEVICES = ["ref", "cpu", "vulkan"]
ERF = np.vectorize(math.erf)
# Each operator's value in f64, and the largest argument that it is tried at.
FUNCTIONS = {
    "Exp": (np.exp, 10),
    "Sin": (np.sin, 1.5),
    "Tanh": (np.tanh, 30),
    "Erf": (ERF, 30),
    "Atan": (np.arctan, 1e6),
    "Asin": (np.arcsin, 1),
    "Acos": (np.arccos, 1),
    "Sinh": (np.sinh, 10),
    "Cosh": (np.cosh, 10),
    "Asinh": (np.arcsinh, 1e6),
    "Atanh": (np.arctanh, 0.99),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 10),
    "Softplus": (lambda x: np.logaddexp(x, 0), 10),
    "Softsign": (lambda x: x / (1 + abs(x)), 1e6),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 30),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("operator", FUNCTIONS)
def test_a_function_is_right_to_its_last_places(flowg, operator, device):
    (function, most), path = (
        FUNCTIONS[operator],
        save(flowg.scratch, f"(float[n] x) => (float[n] y) {{ y = {operator}(x) }}"),
    )
    x = np.outer([1, -1], np.geomspace(1e-9, most, 500)).ravel().astype(np.float32)
    check(flowg.run(path, device, {"x": x}), [function(x.astype(np.float64)).astype(np.float32)], Ulps(16))


HALVES = {
    "norm": "s = Mul(x, x) m = ReduceMean(s, last) r = Sqrt(m) y = Div(x, r)",
    "through_views": "s = Mul(x, x) t = Transpose(s) u = Transpose(t) m = Max(u, s) y = Sqrt(m)",
    "softmax": "s = Mul(x, x) y = Softmax(s)",
    "matmul": "t = Transpose(x) g = MatMul(x, t) n = Div(g, big) y = MatMul(n, small)",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", HALVES)
def test_f16_does_not_overflow_between_nodes(flowg, name, device):
    text = f"(float16[6, 6] x) => (float16[6, 6] y) {{ {HALVES[name]} }}"
    path = save(flowg.scratch, text, last=[-1], big=np.float16(4096), small=np.eye(6, dtype=np.float16))
    x = (np.abs(normal(6, 6)) * 300).astype(np.float16)
    wide, squares = x.astype(np.float64), x.astype(np.float64) ** 2
    want = {
        "norm": wide / np.sqrt(squares.mean(1, keepdims=True)),
        "through_views": wide,
        "softmax": (shares := np.exp(squares - squares.max(1, keepdims=True))) / shares.sum(1, keepdims=True),
        "matmul": wide @ wide.T / 4096,
    }
    assert squares.max() > 65_504
    check(flowg.run(path, device, {"x": x}), [want[name].astype(np.float16)], Ulps(2))


def test_a_cast_to_f16_does_round(flowg):
    text = "(float[3] x) => (float[3] y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }"
    (y,) = flowg.run(save(flowg.scratch, text), "cpu", {"x": np.array([1e5, 2049, 0.1], np.float32)})
    assert y.tolist() == [np.inf, 2048, np.float16(0.1)]


@pytest.mark.parametrize("route", ["ref", "cpu", "vulkan", "fg", "onnx"])
@pytest.mark.parametrize("operator", ["RandomUniformLike", "RandomNormalLike", "Bernoulli"])
def test_only_a_seed_repeats_random_numbers(flowg, operator, route):
    text = f"""(float[n] x) => (float[n] free, float[n] other, float[n] seeded) {{
        free = {operator}(x) other = {operator}(x) seeded = {operator}<seed = 3.0>(x)
    }}"""
    path, feed = save(flowg.scratch, text), {"x": np.full(10_000, 0.5, np.float32)}
    if route in DEVICES:
        first, second = (flowg.run(path, route, feed) for _ in range(2))
    elif route == "fg":
        first, second = (flowg.run(stored, "cpu", feed) for stored in [flowg.compile(path, "fg")] * 2)
    else:
        session = onnxruntime.InferenceSession(flowg.compile(path, "onnx"))
        first, second = (session.run(None, feed) for _ in range(2))
    assert np.array_equal(first[2], second[2])
    # Each bound is ten standard deviations.
    assert np.abs(np.corrcoef([*first, second[0]]) - np.eye(4)).max() < 0.1
    assert abs(first[0].mean() - (0 if "Normal" in operator else 0.5)) < 0.1


def spectrum(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("declared", ["fixed", "symbolic"])
@pytest.mark.parametrize("length", [1, 2, 37, 360, 20_011])
def test_a_dft_takes_any_length(flowg, length, declared, device):
    text = f"""(float[2, {length if declared == "fixed" else "n"}, 2] x) => (float[2, ?, 2] y, float[2, ?, 2] back) {{
        y = DFT(x) back = DFT<inverse = 1>(x)
    }}"""
    x = normal(2, length, 2)
    z = x[..., 0].astype(np.float64) + 1j * x[..., 1]
    outputs = flowg.run(save(flowg.scratch, text), device, {"x": x})
    check(outputs, [spectrum(np.fft.fft(z)), spectrum(np.fft.ifft(z))], Relative(2e-5))


def test_a_dft_of_a_million_points(flowg):
    """A table of all its roots would have 10^12 entries."""
    path = save(flowg.scratch, "(float[1, n, 1] x) => (float[1, ?, 2] y) { y = DFT<onesided = 1>(x) }")
    x = normal(1, 1_000_003, 1)
    check(flowg.run(path, "cpu", {"x": x}), [spectrum(np.fft.rfft(x[..., 0].astype(np.float64)))], Relative(2e-5))


@pytest.mark.parametrize(("device", "count"), [("ref", 3000), ("cpu", 200_000), ("vulkan", 300), ("cpu", 0)])
def test_a_loop_takes_its_count_from_an_input(flowg, device, count):
    """The longest is past the limit of what is written out."""
    text = """(int64 count, float[4] x) => (float[4] last, float[?, 4] all) {
        last, all = Loop(count, "", x) <body = step
                (int64 i, bool go, float[4] v) => (bool again, float[4] next, float[4] kept) {
            again = Identity(go) next = Add(v, one) kept = Neg(next)
        }>
    }"""
    path, feed = save(flowg.scratch, text, one=1.0), {"count": np.array(count), "x": np.arange(4, dtype=np.float32)}
    check(flowg.run(path, device, feed), onnx_runtime(path, feed), Ulps(0))


def test_a_norm_in_f64_stays_in_f64(flowg):
    text = "(double[3, 8] x) => (double[3, 8] y) { y = LayerNormalization<epsilon = 0.25>(x, scale) }"
    x, scale = normal(3, 8).astype(np.float64) / 3, np.linspace(0.1, 2, 8)
    want = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.25) * scale
    check(flowg.run(save(flowg.scratch, text, scale=scale), "cpu", {"x": x}), [want], Relative(1e-14))


@pytest.mark.parametrize("device", DEVICES)
def test_a_sum_of_integers_does_not_wrap(flowg, device):
    x = np.array([2**31 - 1, 2**31 - 3, 2**31 - 8], np.int32)
    mean = save(flowg.scratch, "(int32[3] x) => (int32[1] y) { y = ReduceMean(x) }")
    assert flowg.run(mean, device, {"x": x})[0].tolist() == [2**31 - 4]
    total = save(flowg.scratch, "(int32[3] x) => (int32[1] y) { y = ReduceSum(x) }")
    assert flowg.run(total, device, {"x": np.array([2**31 - 1, 9, -10], np.int32)})[0].tolist() == [2**31 - 2]
    with pytest.raises(Refusal, match='node "y".*a sum does not fit in i32'):
        flowg.run(total, device, {"x": x})
