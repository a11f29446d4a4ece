"""Numbers keep their value, and an index out of range fails the run. NumPy gives the expected values."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from desk import exact, refuses, same, ulps
from scipy import signal, stats

DOUBLES = partial(same, within=1e-13)


@pytest.mark.vulkan
def test_sums_of_integers_do_not_wrap(desk):
    rng = np.random.default_rng(1)
    small, large = rng.integers(200, 256, (300, 7), np.uint8), rng.integers(2**30, 2**31, (9, 4), np.int32)
    long, labels = rng.integers(-(2**58), 2**58, 20), rng.integers(3, size=9).astype(np.int32)
    cases = {
        "(sum(small), sum(small, 0), cumsum(small, 1))": tuple(
            x.astype(np.int64) for x in (small.sum(), small.sum(0), small.cumsum(1))
        ),
        "(sum(large), sum(large, 1), cumsum(large), prod(large[0, :2]))": (
            large.sum(),
            large.sum(1),
            large.cumsum(),
            large[0, :2].prod(),
        ),
        "(sum(long), sum(large > 0))": (long.sum(), (large > 0).sum()),
        "bincount(labels, 3, large[:, 0])": np.array([large[labels == label, 0].sum() for label in range(3)]),
    }
    desk.compare("", cases, exact, small=small, large=large, long=long, labels=labels)


@pytest.mark.vulkan
def test_weighted_sums_of_narrow_types_have_room(desk):
    rng = np.random.default_rng(1)
    given = {"u": rng.integers(256, size=(3, 9), dtype=np.uint8), "k": rng.integers(2**29, size=(3, 9), dtype=np.int32)}
    u, k, h = given["u"].astype(int), given["k"].astype(int), np.array([60000.0, 300])
    cases = {
        "(u @ u.T, k @ k.T, k @ k[0], k[0] @ k[1])": (u @ u.T, k @ k.T, k @ k[0], k[0] @ k[1]),
        "(signal.convolve(u[0], u[1]), image.correlate(u, u[:1, :1]))": (np.convolve(u[0], u[1]), u * u[0, 0]),
        "ml.r2(u[0], u[1])": 1 - ((u[0] - u[1]) ** 2).mean() / u[0].var(),
        "(sum(h), h @ h, norm(h), nn.rms_norm(h))": (h.sum(), h @ h, (h @ h) ** 0.5, h / (h @ h / 2) ** 0.5),
    }
    desk.compare("signal image ml nn", cases, ulps(4), h=h.astype(np.float16), **given)


@pytest.mark.parametrize("fold", ["sum(x)", "cumsum(x)", "prod(x)", "sum(-x)", "sum(u64(x) * 2)"])
def test_a_sum_past_64_bits_fails(desk, fold):
    refuses("does not fit in", lambda: desk.evaluate("", fold, x=np.full(3, 2**62)))


@pytest.mark.vulkan
def test_statistics_of_integers_are_doubles(desk):
    x = (1_700_000_000 + np.random.default_rng(2).integers(50, size=(30, 2))).astype(np.int32)
    cases = {
        "(mean(x), mean(x, 0), stats.median(x), norm(x))": (x.mean(), x.mean(0), np.median(x), np.linalg.norm(x)),
        "(x / 100, x * 0.5, sqrt(x))": (x / 100, x * 0.5, np.sqrt(x)),
    }
    desk.compare("stats", cases, ulps(4), x=x)
    spreads = {
        "(stats.std(x), stats.variance(x, 0, 1), stats.zscore(x, 0))": (x.std(), x.var(0, ddof=1), stats.zscore(x))
    }
    desk.compare("stats", spreads, partial(same, within=1e-7), x=x)


@pytest.mark.vulkan
def test_a_program_of_doubles_is_doubles_throughout(desk):
    x = np.array([0.1, 0.7, 1.3, 2.9, 1e-3, 0.2])
    cases = {
        "(x * pi, x * where(x > 1.0, pi, 0.1), x + [0.1])": (x * np.pi, x * np.where(x > 1, np.pi, 0.1), x + 0.1),
        "(linspace(0, 2 * pi, 7), arange(6) / 3 * x)": (np.linspace(0, 2 * np.pi, 7), np.arange(6) / 3 * x),
        "(log1p(x), log2(x), log10(x), atan2(x, 0.3))": (np.log1p(x), np.log2(x), np.log10(x), np.arctan2(x, 0.3)),
        "(signal.convolve(x, [0.1, 0.2]), signal.hann(6) * x)": (
            np.convolve(x, [0.1, 0.2]),
            signal.get_window("hann", 6) * x,
        ),
        "signal.rfft(x)": (np.fft.rfft(x).real, np.fft.rfft(x).imag),
        "stats.quantile(x, [0.1, 0.55])": np.quantile(x, [0.1, 0.55]),
        "{ var total = 0.1; for value in x { total += value * 0.1 }; total }": 0.1 + (x * 0.1).sum(),
    }
    desk.compare("signal stats", cases, DOUBLES, x=x)


@pytest.mark.vulkan
def test_elementwise_functions_are_within_a_few_ulps(desk):
    x = np.float32([1e-30, 1e-3, 0.3, 1, 2.5, 77, 1e6, 2.5e6, 3e20, 3.4e38])
    wide = x.astype(float)
    cases = {"(sqrt(x), x / 3, x * 0.1)": (np.sqrt(wide), wide / 3, wide * np.float32(0.1))}
    desk.compare("", cases, ulps(3), x=x)
    desk.compare("", {"(sin(x), cos(x))": (np.sin(wide), np.cos(wide))}, partial(same, within=1e-6), x=x)
    odd = np.float32([np.nan, np.inf, -np.inf, 2])
    desk.compare("", {"(x * 0.0, 0 * x, x - x)": (np.float32([np.nan] * 3 + [0]),) * 3}, exact, x=odd)


@pytest.mark.vulkan
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_histograms_and_searches_agree_with_numpy(desk, dtype):
    x = np.round(np.random.default_rng(3).uniform(0.1, 0.7, 400), 2).astype(dtype)
    edges, values = np.array([1, 2, 2, 5, np.nan], dtype), np.array([2, np.nan, 9, -np.inf, np.inf], dtype)
    cases = {f"stats.histogram(x, {bins}).0": np.histogram(x, bins)[0] for bins in (3, 6, 10, 30)} | {
        "stats.histogram(x, 5, 0.2, 0.7).0": np.histogram(x, 5, (0.2, 0.7))[0],
        "stats.histogram(x[:1], 2).0": np.histogram(x[:1], 2)[0],
        "searchsorted(edges, values)": np.searchsorted(edges, values),
        "searchsorted(edges, values, right = true)": np.searchsorted(edges, values, "right"),
        "searchsorted(edges[:4], values)": np.searchsorted(edges[:4], values),
    }
    desk.compare("stats", cases, ulps(0), x=x, edges=edges, values=values)


@pytest.mark.vulkan
def test_indices_and_shifts_are_numpys(desk):
    x, at, counts = np.arange(20, dtype=np.int32) * 3, np.int32([-1, 1, -20]), np.int32([0, 5, 31, 32, 40])
    put = x.copy()
    put[at] = 7
    cases = {
        "(take(x, at), gather(x, at), take_along(x, at), scatter(x, at, 7))": (x[at], x[at], x[at], put),
        'take(x, at * 9, mode = "clip")': x.take(at * 9, mode="clip"),
        "{ var total = zeros([5], i32); for i in 0..4 { total += x[i * 5:(i + 1) * 5] }; total }": sum(x.reshape(4, 5)),
        "(x[1] << counts, -x[1] >> counts)": (x[1] << counts, -x[1] >> counts),
    }
    desk.compare("", cases, exact, x=x, at=at, counts=counts)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("x[at]", "an index lies outside"),
        ("take(x, at)", "an index lies outside"),
        ("take(x, -at)", "an index lies outside"),
        ("take(x, i64(at) << 32)", "an index lies outside"),
        ("gather(x, at)", "an index lies outside"),
        ("take_along(x, at)", "an index lies outside"),
        ("scatter(x, at, 1)", "an index lies outside"),
        ("{ var y = x; y[at] += 1; y }", "an index lies outside"),
        ("bincount(at, 3)", "an index lies outside"),
        ("map i in at { x[i] }", "an index lies outside"),
        ("nn.one_hot(at, 3)", "a label is not one of"),
        ("top_k(x, 4)", "fewer than 4"),
        ("table.filter({x: x}, concat([at, at]) > 0)", "has 3 rows"),
        ('table.group_by({x: x}, "x").sum(at)', "has 3 rows"),
        ('table.sort_by({x, at}, "x")', "has 3 rows"),
        ("x[:2] // at", "divided by zero"),
        ("argmax(x[x > 99])", "is empty"),
    ],
)
def test_what_numpy_refuses_fails_the_run(desk, body, cause):
    refuses(cause, lambda: desk.evaluate("nn table", body, x=np.int32([10, 20, 30]), at=np.int32([0, 7])))
    assert "case.lux:5" in desk.err


@pytest.mark.vulkan
def test_a_transform_of_any_length_takes_little_memory(desk):
    x = np.random.default_rng(4).normal(size=44_101).astype(np.float32)
    spectrum = np.fft.rfft(x.astype(float))
    cases = {"signal.rfft(x)": (spectrum.real, spectrum.imag)}
    desk.compare("signal", cases, partial(same, terms=len(x) ** 0.5), x=x)


def test_a_transform_takes_a_length_that_the_data_decides(desk):
    x = np.random.default_rng(4).normal(size=50)
    spectrum, bins = np.fft.fft(x[x > 0]), x[:5] + 1j * x[5:10]
    cases = {"signal.fft(x[x > 0])": (spectrum.real, spectrum.imag)}
    cases |= {f"signal.irfft((x[:5], x[5:10]), {count})": np.fft.irfft(bins, count) for count in (5, 9, 14)}
    desk.compare("signal", cases, DOUBLES, x=x)


def import_model(desk, graph):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    model.graph.node[0].name = "first"
    onnx.save(model, desk.folder / "model.onnx")
    return 'import model from "model.onnx"\n'


@pytest.mark.vulkan
def test_an_imported_models_index_out_of_range_fails_the_run(desk):
    start = import_model(desk, "g (float[3] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }")
    program = start + "for i in 1..5 { print(model([1.0, 2.0, 4.0], [i])) }"
    refuses('node "first"', lambda: desk.prints(program))
    assert desk.out == "[2]\n[4]\n"
    assert "case.lux:2" in desk.err
    refuses('node "first"', lambda: desk.prints(start + "print(map i in 0..4 { model([1.0, 2.0, 4.0], [i]) })"))


def test_each_call_of_an_imported_model_draws_anew(desk):
    start = import_model(desk, "g () => (float[8] y) { y = RandomUniform <shape = [8]> () }")
    rows = desk.prints(start + "print(model())\nfor i in 0..3 { print(model()) }", "--runs", "2").splitlines()
    assert len(set(rows)) == 8


def test_an_emitted_program_fails_on_a_failed_check(host):
    host.write("pick.lux", "fn main(x: f32[3], at: i32[2]) { x[at] }")
    host.flowg("compile", "pick.lux", "--emit", "fg", "-o", "pick.fg")
    for program in ("pick.lux", "pick.fg"):
        host.flowg("compile", program, "--emit", "onnx", "-o", "pick.onnx")
        session, x = onnxruntime.InferenceSession(host.folder / "pick.onnx"), np.float32([1, 2, 4])
        assert session.run(None, {"x": x, "at": np.int32([2, -3])})[0].tolist() == [4, 1]
        with pytest.raises(Exception, match="pick.lux:1"):
            session.run(None, {"x": x, "at": np.int32([2, 3])})


def test_a_regulators_norm_does_not_overflow(desk):
    stage = "stage own(x) { x } regulate { }\nfn main() { header(own(f32([3e30, 4e30]))).norm }"
    same(desk.run(desk.write("case.lux", stage)), 5e30)


def test_a_condition_is_not_asked_again_after_a_break(desk):
    source = "let a = i32([1, 2])\nvar i = 0\nwhile a[i] < 9 { i += 1; if i == 2 { break } }\nprint(i)"
    assert desk.prints(source) == "2"
