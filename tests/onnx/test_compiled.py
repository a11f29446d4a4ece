"""What `compile` makes of an ONNX model takes what the model takes."""

import shutil
from collections import Counter

import numpy as np
import onnx
import pytest
from graphs import normal, onnx_runtime, save
from harness import Refusal, Relative, check

BOUND = Relative(1e-5)
# Each model, with shapes that its dynamic graph serves and shapes that it does not.
MODELS = {
    "broadcast": ("(float[a, 64] x, float[b, 64] z)", "s = Add(x, z) y = MatMul(s, w)", [(3, 3), (1, 4), (4, 1)]),
    "one_symbol": ("(float[a, 64] x, float[a, 64] z)", "s = Add(x, z) y = MatMul(s, w)", [(3, 3), (1, 4)]),
    "slice": ("(float[a, 64] x, float[b, 64] z)", "s = Slice(x, zero, five) y = MatMul(s, w)", [(9, 1), (2, 1)]),
    "resize": (
        "(float[a, 64] x, float[b, 64] z)",
        's = Resize<mode="linear">(x, "", scales) y = MatMul(s, w)',
        [(4, 1), (7, 1)],
    ),
}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_an_fg_file_takes_every_size(flowg, name, external):
    (inputs, nodes, sizes), folder = MODELS[name], flowg.scratch / "source"
    folder.mkdir()
    constants = {"w": normal(64, 300), "zero": [0], "five": [5], "scales": [1.5, 1]}
    path = save(folder, f"{inputs} => (float[?, 300] y) {{ {nodes} }}", external=external, **constants)
    feeds = [{"x": normal(a, 64), "z": normal(b, 64) * 2} for a, b in sizes]
    expected, stored = [onnx_runtime(path, feed) for feed in feeds], flowg.compile(path, "fg")
    shutil.rmtree(folder)
    assert stored.stat().st_size < 1.2 * constants["w"].nbytes
    for model in (stored, flowg.compile(stored, "fg")):
        for feed, outputs in zip(feeds, expected, strict=True):
            check(flowg.run(model, "cpu", feed), outputs, BOUND)


def test_a_size_that_was_fixed_stays_fixed(flowg):
    path = save(flowg.scratch, "(float[a] x, float[b] z) => (float[?] y) { y = Add(x, z) }")
    stored = flowg.compile(path, "fg", {"a": 3})
    check(flowg.run(stored, "cpu", {"x": normal(3), "z": normal(1)}), [normal(3) + normal(1)], BOUND)
    with pytest.raises(Refusal, match='"x"'):
        flowg.run(stored, "cpu", {"x": normal(4), "z": normal(4)})


PORTS = """(float[n] x, float[2] unused, float[1] gain) => (float[n] y, float[n] x, float[n] y, float[1] fixed) {
    y = Mul(x, gain) fixed = Identity(offset)
}"""


def names(path):
    graph = onnx.load(path).graph
    return [[port.name for port in ports] for ports in (graph.input, graph.output)]


@pytest.mark.parametrize("through_fg", [False, True])
def test_emitted_onnx_keeps_every_port(flowg, through_fg):
    path = save(flowg.scratch, PORTS, gain=[2.0], offset=[7.0])
    emitted = flowg.compile(flowg.compile(path, "fg") if through_fg else path, "onnx")
    assert names(emitted) == names(path)
    for feed in [usual := {"x": normal(3), "unused": normal(2)}, usual | {"gain": normal(1)}]:
        check(onnx_runtime(emitted, feed), onnx_runtime(path, feed), BOUND)


def test_an_fg_file_takes_an_input_that_has_a_default(flowg):
    path = save(flowg.scratch, PORTS, gain=[2.0], offset=[7.0])
    for feed in [usual := {"x": normal(3), "unused": normal(2)}, usual | {"gain": normal(1)}]:
        check(flowg.run(flowg.compile(path, "fg"), "cpu", feed, by_name=True), onnx_runtime(path, feed), BOUND)


def operators(path):
    """Without those that name outputs."""
    counts = Counter(node.op_type for node in onnx.load(path).graph.node)
    return {name: count for name, count in counts.items() if name != "Identity"}


def test_each_conv_leaves_as_one_conv(flowg):
    text = """(float[2, 4, 9, 9] x) => (float[2, 4, 20, 20] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, dense, bias)
        b = Sigmoid(a)
        c = Conv<group = 6, auto_pad = "SAME_UPPER">(b, depthwise)
        d = Add(a, c)
        e = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(d)
        f = Resize<mode = "linear">(e, "", twice)
        y = ConvTranspose<strides = [2, 2]>(f, back)
    }"""
    weights = {"dense": normal(6, 4, 3, 3), "depthwise": normal(6, 1, 3, 3), "back": normal(6, 4, 2, 2)}
    path = save(flowg.scratch, text, bias=normal(6), twice=[1.0, 1, 2, 2], **weights)
    emitted, feed = flowg.compile(path, "onnx"), {"x": normal(2, 4, 9, 9)}
    assert operators(emitted) == operators(path)
    check(onnx_runtime(emitted, feed), onnx_runtime(path, feed), BOUND)
    assert flowg.compile(path, "stablehlo").read_text().count("stablehlo.convolution") == 2


def test_an_emitted_max_pool_keeps_nan_and_infinity(flowg):
    path = save(
        flowg.scratch, "(float[1, 1, 8] x) => (float[1, 1, 4] y) { y = MaxPool<kernel_shape = [2], strides = [2]>(x) }"
    )
    x = np.array([[[np.nan, 1, 1, np.nan, -np.inf, -np.inf, -3, np.inf]]], np.float32)
    check(onnx_runtime(flowg.compile(path, "onnx"), {"x": x}), [x.reshape(1, 1, 4, 2).max(3)], BOUND)
