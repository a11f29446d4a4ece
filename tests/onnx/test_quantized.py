"""Quantized operators against ONNX Runtime, and the size of their weights once they are compiled."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import normal, onnx_runtime, save
from harness import ALL, Refusal, Relative, check
from onnxruntime import quantization

BOUND = Relative(1e-4)
DEVICES = ["ref", "cpu"] + ["vulkan"] * ALL


def codes(dtype, *shape, most=None):
    """Weights need `most` of 63, or ONNX Runtime's 8-bit matmuls saturate on some x86 processors."""
    info = ml_dtypes.iinfo(dtype)
    low, high = (max(info.min, -most), most) if most else (info.min, info.max)
    return np.random.default_rng(shape).integers(low, high, shape, endpoint=True).astype(dtype)


def scales(*shape):
    return (np.abs(normal(*shape)) + 0.5) / 100


def model(flowg, nodes, x, result="float", **constants):
    """Its input has the type of `x`, and a free first axis."""
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    shape = ", ".join(["n", *map(str, x.shape[1:])])
    return save(flowg.scratch, f"({kind}[{shape}] x) => ({result}[] y) {{ {nodes} }}", **constants)


def agrees(flowg, path, x, devices=DEVICES):
    for device in devices:
        check(flowg.run(path, device, {"x": x}), onnx_runtime(path, {"x": x}), BOUND)


POOL = "kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]"
ON_CODES = [
    "QLinearAdd(x, xs, xz, row, ws, wz, ys, yz)",
    "QLinearAdd(x, xs, xz, x, ws, wz, ys)",
    "QLinearMul(row, ws, wz, x, xs, xz, ys, yz)",
    "QLinearWhere(mask, x, xs, xz, row, ws, wz, ys, yz)",
    "QLinearSigmoid(x, xs, xz, fine, least)",
    "QLinearLeakyRelu<alpha = 0.23>(x, xs, xz, ys, yz)",
    "QLinearSoftmax<opset = 13, axis = 1>(x, xs, xz, fine, least)",
    "QLinearSoftmax<opset = 11, axis = 2>(x, xs, xz, fine, least)",
    "QLinearConcat<axis = -2>(ys, yz, x, xs, xz, x, ys, yz, x, ws, wz)",
    "QLinearGlobalAveragePool<channels_last = 0>(x, xs, xz, ws, wz)",
    "QLinearGlobalAveragePool<channels_last = 1>(x, xs, xz, ws, wz)",
    f"QLinearAveragePool<{POOL}>(x, xs, xz, ys, yz)",
    f"QLinearAveragePool<{POOL}, count_include_pad = 1, channels_last = 1>(x, xs, xz, ys, yz)",
    "QLinearAveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x, xs, xz, ys, yz)",
    f"QLinearConv<{POOL}, channels_last = 1>(x, xs, xz, filters, each, none, coarse, yz, bias)",
    f"NhwcMaxPool<{POOL}>(x)",
]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("node", ON_CODES)
def test_an_operator_on_codes(flowg, node, dtype):
    x, least = codes(dtype, 3, 6, 7, 9), np.iinfo(dtype).min
    zeros = {name: np.array(least + up, dtype) for name, up in [("xz", 117), ("wz", 140), ("yz", 93), ("least", 0)]}
    steps = {"xs": 0.0317, "ws": 0.0113, "ys": 0.0431, "fine": 0.00413, "coarse": 0.2713, "each": scales(20)}
    weights = {"filters": codes("int8", 20, 9, 3, 2, most=63), "none": np.zeros(20, np.int8)}
    weights |= {"row": codes(dtype, 6, 1, 9), "mask": normal(7, 9) > 0, "bias": codes("int32", 20, most=999)}
    path = model(flowg, f"y = com.microsoft.{node}", x, dtype, **zeros, **steps, **weights)
    [want] = onnx_runtime(path, {"x": x})
    for device in DEVICES:
        [got] = flowg.run(path, device, {"x": x})
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        # A value next to a tie may round the other way.
        gaps = np.abs(got.astype(int) - want)
        assert gaps.max() <= 1 and gaps.mean() <= 2e-3


@pytest.mark.parametrize("result", ["float", "uint8"])
@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("flags", ["alpha = 1.0", "transB = 1, alpha = 0.7", "transA = 1"])
def test_qgemm(flowg, flags, per_column, result):
    x, w, shape = codes("uint8", 40, 40), codes("uint8", 40, 50), [50] * per_column
    constants = {"w": w.T if "transB" in flags else w, "ws": scales(*shape), "wz": codes("uint8", *shape)}
    constants |= {"xs": 0.0213, "xz": np.uint8(99), "ys": 0.731, "yz": np.uint8(120), "c": codes("int32", 50, most=999)}
    node = f"y = com.microsoft.QGemm<{flags}>(x, xs, xz, w, ws, wz, c{', ys, yz' * (result == 'uint8')})"
    agrees(flowg, model(flowg, node, x, result, **constants), x)


def test_quantized_attention(flowg):
    x, node = codes("uint8", 2, 5, 32), "QAttention<num_heads = 4>(x, w, bias, xs, ws, lengths, xz, wz)"
    weights = {"w": codes("int8", 32, 96, most=63), "ws": scales(96), "wz": np.zeros(96, np.int8), "bias": normal(96)}
    others = {"xs": 0.004, "xz": np.uint8(131), "lengths": np.array([5, 3], np.int32)}
    agrees(flowg, model(flowg, f"y = com.microsoft.{node}", x, **weights, **others), x)


def test_quantized_embeddings_with_a_norm(flowg):
    x = codes("int32", 2, 5, most=20) + 20
    tables = {"words": (50, 32), "places": (8, 32), "kinds": (41, 32), "gain": (32,), "shift": (32,)}
    constants = {name: codes("uint8", *shape) for name, shape in tables.items()}
    constants |= {f"s{index}": 0.01 + index / 300 for index in range(5)}
    constants |= {f"z{index}": np.uint8(110 + 9 * index) for index in range(5)}
    names = list(constants)
    inputs = ", ".join(["x", "x", *names[:5], '""', *names[5:]])
    agrees(flowg, model(flowg, f"y, count = com.microsoft.QEmbedLayerNormalization({inputs})", x, **constants), x)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("bits", "block", "width"), [(2, 16, 80), (4, 16, 48), (4, 32, 40), (8, 64, 128)])
def test_a_lookup_in_packed_blocks(flowg, bits, block, width, has_zeros):
    x, blocks = codes("int64", 2, 7, most=29), -(-width // block)
    constants = {"table": codes("uint8", 30, width * bits // 8), "s": normal(30, blocks)}
    constants["z"] = codes("uint8", 30, -(-blocks * bits // 8))
    node = f"GatherBlockQuantized<bits = {bits}, block_size = {block}>(table, x, s{', z' * has_zeros})"
    path = model(flowg, f"y = com.microsoft.{node}", x, **constants)
    agrees(flowg, path, x, ["ref", "cpu", "vulkan"])
    with pytest.raises(Refusal, match='node "y".*an index lies outside an axis'):
        flowg.run(path, "cpu", {"x": x * 0 + 30})


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("axis", "along"), [(0, 2), (1, 0), (2, 2), (-2, 1)])
def test_a_lookup_in_blocks_of_four_bits(flowg, axis, along, dtype):
    x, shape = codes("int32", 3, 2, most=19), [20, 33, 40]
    blocks = [-(-length // 16) if index == along else length for index, length in enumerate(shape)]
    node = f"GatherBlockQuantized<block_size = 16, gather_axis = {axis}, quantize_axis = {along}>(table, x, s, z)"
    constants = {"table": codes(dtype, *shape), "s": normal(*blocks), "z": codes(dtype, *blocks)}
    agrees(flowg, model(flowg, f"y = com.microsoft.{node}", x, **constants), x)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("inner", "block"), [(192, 64), (96, 64), (48, 16), (37, 32)])
def test_bnb4(flowg, inner, block, kind):
    x, count = normal(2, 3, inner), 21 * inner
    node = f"y = com.microsoft.MatMulBnb4<K = {inner}, N = 21, block_size = {block}, quant_type = {kind}>(x, w, peaks)"
    path = model(flowg, node, x, w=codes("uint8", -(-count // 2)), peaks=scales(-(-count // block)))
    agrees(flowg, path, x, ["ref", "cpu", "vulkan"])


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("steps", [6, 45])
def test_a_dynamically_quantized_lstm(flowg, steps, per_channel):
    """flowg does not round the activations. So its result is that of an LSTM with the dequantized weights."""
    x, node = normal(steps, 3, 20), 'y = LSTM<hidden_size = 32, direction = "bidirectional">(x, w, r, b)'
    weights = {"w": normal(2, 128, 20) / 5, "r": normal(2, 128, 32) / 5, "b": normal(2, 256) / 5}
    path = flowg.scratch / "quantized.onnx"
    quantization.quantize_dynamic(model(flowg, node, x, **weights), path, per_channel=per_channel, reduce_range=True)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    for name in "wr":
        scale, zero = (stored[f"{name}_{part}"].reshape(2, 1, -1) for part in ("scale", "zero_point"))
        weights[name] = ((stored[f"{name}_quantized"].astype(np.float32) - zero) * scale).swapaxes(1, 2)
    exact, [rounded] = onnx_runtime(model(flowg, node, x, **weights), {"x": x}), onnx_runtime(path, {"x": x})
    assert np.abs(exact[0] - rounded).max() < 0.03
    for device in DEVICES:
        check(flowg.run(path, device, {"x": x}), exact, BOUND)


def dequantized(dtype, shape, each, attributes, node, x, symmetric=False):
    zero = np.zeros(each, dtype) if symmetric else codes(dtype, *each)
    constants = {"codes": codes(dtype, *shape), "s": scales(*each), "z": zero}
    return f"w = DequantizeLinear<{attributes}>(codes, s, z) {node}", x, constants


def integers(dtype, shape, each, operator, x):
    constants = {"codes": codes(dtype, *shape, most=63), "xz": np.uint8(77), "z": codes(dtype, *each, most=63)}
    return f"sums = {operator}(x, codes, xz, z) y = Cast<to = 1>(sums)", x, constants


ROWS, IMAGE, MATMUL = normal(5, 320), normal(2, 64, 5, 6), "y = MatMul(x, w)"
NORMED = "c = Conv(x, w) y = BatchNormalization(c, s, s, s, s)"
WEIGHTS = {
    "symmetric": dequantized("int8", (320, 200), [200], "axis = 1", MATMUL, ROWS, symmetric=True),
    "one_zero": dequantized("uint8", (320, 200), [], "axis = 1", MATMUL, ROWS),
    "many_zeros": dequantized("int8", (200, 320), [200], "axis = 0", "y = Gemm<transB = 1>(x, w)", ROWS),
    "one_row": dequantized("uint8", (320, 200), [200], "axis = 1", MATMUL, ROWS[:1]),
    "conv": dequantized("int8", (100, 64, 3, 3), [100], "axis = 0", NORMED, IMAGE, symmetric=True),
    "four_bits": dequantized(ml_dtypes.int4, (320, 400), [5, 400], "axis = 0, block_size = 64", MATMUL, ROWS),
    "unsigned_four_bits": dequantized(
        ml_dtypes.uint4, (320, 400), [10, 400], "axis = 0, block_size = 32", MATMUL, ROWS
    ),
    "integer_matmul": integers("uint8", (320, 200), [200], "MatMulInteger", codes("uint8", 5, 320)),
    "integer_conv": integers(
        "uint8", (100, 64, 3, 3), [], "ConvInteger<pads = [1, 1, 1, 1]>", codes("uint8", 2, 64, 5, 6)
    ),
    "odd_rows": dequantized("int8", (300, 200), [200], "axis = 1", MATMUL, ROWS[:, :300]),
    "scaled_inputs": dequantized("int8", (320, 200), [320], "axis = 0", MATMUL, ROWS),
    "table": dequantized("uint8", (900, 70), [900], "axis = 0", "y = Gather(w, x)", codes("int64", 9, most=899)),
}
# No kernel takes these as they are stored, so a run widens them.
WIDENED = ["odd_rows", "scaled_inputs"]


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_stay_quantized(flowg, name):
    nodes, x, constants = WEIGHTS[name]
    path = model(flowg, nodes, x, **constants)
    stored, expected = flowg.compile(path, "fg"), onnx_runtime(path, {"x": x}, optimizes=False)
    assert stored.stat().st_size < 1.25 * path.stat().st_size
    for device in ["ref", "cpu", "vulkan"]:
        check(flowg.run(stored, device, {"x": x}), expected, BOUND)
    check(onnx_runtime(flowg.compile(stored, "onnx"), {"x": x}, optimizes=False), expected, BOUND)
    plan = flowg("compile", stored, "--emit", "plan", sizes={"n": len(x)})
    largest = max(int(size) for size in re.findall(r": (\d+) bytes in", plan))
    assert name in WIDENED or largest < 4 * constants["codes"].size
