"""Models that compute with their input's size have one graph, which agrees with ONNX Runtime at every size."""

import numpy as np
import onnx
import pytest
from graphs import normal, onnx_runtime, save
from harness import ALL, Refusal, Relative, check

BOUND = Relative(1e-4)
SIZES = [(10, 20), (7, 33), (16, 9), (3, 5)]
MEASURED = "both = Shape<start = 2>(x) real = Cast<to = 1>(both) w = Gather(both, one) width = Cast<to = 1>(w)"
TO_LENGTHS = 'y = Resize<mode = "linear", axes = [2, 3]>(x, "", "", lengths)'
PADDED = "pads = Concat<axis = 0>(none, lack) y = Pad(x, pads)"
CORNERS = 'coordinate_transformation_mode = "align_corners"'
MODELS = {
    "linear": 'y = Resize<mode = "linear">(x, "", uneven)',
    "cubic": 'y = Resize<mode = "cubic", exclude_outside = 1>(x, "", uneven)',
    "nearest": 'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", halves)',
    "corners": f'y = Resize<mode = "linear", {CORNERS}>(x, "", uneven)',
    "cubic_corners": f'y = Resize<mode = "cubic", {CORNERS}>(x, "", halves)',
    "to_a_size": 'y = Resize<mode = "cubic", axes = [2, 3]>(x, "", "", target)',
    "antialias": 'y = Resize<mode = "linear", antialias = 1, exclude_outside = 1, axes = [2, 3]>(x, "", "", target)',
    "and_back": f'lengths = Identity(both) small = Resize(x, "", halves) {TO_LENGTHS.replace("(x", "(small")}',
    "float_product": f"exact = Mul(real, ratio) low = Floor(exact) lengths = Cast<to = 7>(low) {TO_LENGTHS}",
    "float_quotient": f"exact = Div(real, three) lengths = Cast<to = 7>(exact) {TO_LENGTHS}",
    "range": "steps = Range(half, width, unit) y = Add(x, steps)",
    "fine_range": "y = Range(half, width, tenth)",
    "falling_range": "down = Neg(three) y = Range(width, half, down)",
    "pad_by_remainder": f"over = Mod(both, seven) rest = Sub(seven, over) lack = Mod(rest, seven) {PADDED}",
    "pad_by_negation": f"minus = Neg(both) lack = Mod(minus, seven) {PADDED}",
    "pad_by_ceiling": f"""exact = Div(real, three) up = Ceil(exact) full = Mul(up, three) gap = Sub(full, real)
        lack = Cast<to = 7>(gap) {PADDED}""",
    "pad_if_odd": f"""over = Mod(both, seven) fits = Equal(over, zero) rest = Sub(seven, over)
        lack = Where(fits, zero, rest) {PADDED}""",
}
CONSTANTS = {"uneven": [1, 1, 0.7, 2.5], "halves": [1, 1, 1.5, 0.5], "target": [6, 11], "ratio": [0.7, 1.25]}
CONSTANTS |= {"half": 0.5, "unit": 1.0, "tenth": 0.1, "three": 3.0, "zero": 0, "one": 1, "seven": 7, "none": [0] * 6}


def model(flowg, nodes, opset=18, **constants):
    text = f"(float[1, 2, h, v] x) => (float[] y) {{ {MEASURED} {nodes} }}"
    return save(flowg.scratch, text, opset, **CONSTANTS | constants)


@pytest.mark.parametrize("name", MODELS)
def test_one_graph_serves_every_size(flowg, name):
    """A SPIR-V folder cannot import again, so it shows that the graph is one."""
    path = model(flowg, MODELS[name])
    stored, folder = flowg.compile(path, "fg"), flowg.compile(path, "spirv")
    for index, size in enumerate(SIZES):
        feed = {"x": normal(1, 2, *size)}
        for compiled, device in [(stored, "cpu")] + [(folder, "vulkan")] * (ALL or index < 2):
            check(flowg.run(compiled, device, feed), onnx_runtime(path, feed), BOUND)


@pytest.mark.parametrize("scale", [1.3, 0.9, 1 / 3])
def test_a_scaled_length_is_rounded_as_in_f32(flowg, scale):
    """At some multiples of 10, the product with 1.3 falls short of a whole number."""
    stored = flowg.compile(model(flowg, 'y = Resize(x, "", scales)', scales=[1, 1, 1, scale]), "fg")
    for width in (10, 30, 31, 90, 100, 170, 190):
        [y] = flowg.run(stored, "cpu", {"x": normal(1, 2, 1, width)})
        assert y.shape[3] == int(np.float32(width) * np.float32(scale))


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_a_long_axis_is_resized_exactly(flowg, device):
    """The product of an index and a length passes 32 bits."""
    old, new = 100_003, 150_001
    node = 'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", "", length)'
    path = save(flowg.scratch, f"(int32[n] x) => (int32[?] y) {{ {node} }}", length=[new])
    [y] = flowg.run(flowg.compile(path, "fg"), device, {"x": np.arange(old, dtype=np.int32)})
    assert (y == np.arange(new) * old // new).all()


def test_corners_at_a_fractional_length_from_opset_19(flowg):
    """The standard's tests and ONNX Runtime disagree there, but PyTorch means what ONNX Runtime does."""
    path = model(flowg, MODELS["cubic_corners"], 20)
    even, odd = ({"x": normal(1, 2, *size)} for size in [(6, 8), (7, 9)])
    check(flowg.run(path, "cpu", even), onnx_runtime(path, even), BOUND)
    with pytest.raises(Refusal, match="give sizes, not scales"):
        flowg.run(path, "cpu", odd)
    exported = onnx.load(path)
    exported.producer_name = "pytorch"
    onnx.save(exported, path)
    check(flowg.run(path, "cpu", odd), onnx_runtime(path, odd), BOUND)
