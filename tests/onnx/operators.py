"""Seeded one-node ONNX models with symbolic sizes.

They vary what the standard's node tests hold fixed: attributes in combination, weights as initializers, old opsets, and
the com.microsoft operators.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.parser
from harness import Array, Feed
from onnx import helper, numpy_helper

Sizes = dict[str, int]
pick = random.choice


@dataclass
class Free:
    """A graph input. Names in its shape are symbols; `make` may replace the random floats."""

    shape: list[int | str]
    make: Callable[[list[int], Sizes], Array] = lambda shape, _: floats(*shape)


@dataclass
class Case:
    op: str
    inputs: list[Free | Array | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    opset: int = 21
    # How many of the inputs the node takes, if its subgraphs use the rest.
    taken: int | None = None


def floats(*shape: int) -> Array:
    return np.asarray(np.random.uniform(-1, 1, shape), np.float32)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def whole(low: int, high: int, dtype: str) -> Callable[[list[int], Sizes], Array]:
    return lambda shape, _: np.asarray(np.random.randint(low, high, shape), dtype)


def image(channels: int, rank: int) -> Free:
    shape: list[int | str] = ["N", channels, "H", "W", "T"]
    return Free(shape[: 2 + rank])


def sliding(rank: int, dilated: bool = True) -> dict[str, Any]:
    kernel = [pick([1, 2, 3]) for _ in range(rank)]
    if random.random() < 0.25:
        strides = [random.randint(1, size) for size in kernel]
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": pick(["SAME_UPPER", "SAME_LOWER"])}
    return {
        "kernel_shape": kernel,
        "strides": [pick([1, 2, 3]) for _ in kernel],
        "dilations": [pick([1, 2]) if dilated else 1 for _ in kernel],
        "pads": [random.randrange(size) for size in kernel * 2],
    }


def conv() -> Case:
    rank, group, each, filters = pick([1, 2, 2, 3]), pick([1, 2, 3]), pick([1, 2]), pick([1, 3])
    attributes = {**sliding(rank), "group": group}
    weights = floats(group * filters, each, *attributes["kernel_shape"])
    return Case("Conv", [image(group * each, rank), weights, pick([None, floats(group * filters)])], attributes)


def conv_transpose() -> Case:
    rank, group = pick([1, 2]), pick([1, 2])
    attributes = {**sliding(rank), "group": group}
    if "pads" in attributes:
        attributes["output_padding"] = [random.randrange(stride) for stride in attributes["strides"]]
    weights = floats(group * 2, 3, *attributes["kernel_shape"])
    return Case("ConvTranspose", [image(group * 2, rank), weights, floats(group * 3)], attributes)


def pool() -> Case:
    rank, op = pick([1, 2]), pick(["MaxPool", "AveragePool", "LpPool"])
    attributes = sliding(rank)
    attributes["ceil_mode"] = pick([0, 1]) if "pads" in attributes else 0
    own = {"MaxPool": "storage_order", "AveragePool": "count_include_pad"}
    attributes |= {own[op]: pick([0, 1])} if op in own else {"p": pick([1, 2, 3])}
    return Case(op, [image(2, rank)], attributes, 2 if op == "MaxPool" else 1, 22)


def resize() -> Case:
    mode = pick(["nearest", "linear", "cubic"])
    mapping = pick(["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"])
    attributes = {"mode": mode, "coordinate_transformation_mode": mapping}
    if mode == "nearest":
        attributes["nearest_mode"] = pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    if mapping == "align_corners":
        return Case("Resize", [image(2, 2), None, None, ints(pick([5, 17]), 9)], attributes | {"axes": [2, 3]})
    scales = np.array([1, 1, pick([0.5, 2, 3]), pick([0.5, 1, 4])], np.float32)
    if random.random() < 0.2:
        return Case("Resize", [image(2, 2), scales], {"mode": pick(["nearest", "linear"])}, opset=10)
    return Case("Resize", [image(2, 2), None, scales], attributes)


def norm() -> Case:
    x = image(6, pick([1, 2]))
    return pick(
        [
            Case("InstanceNormalization", [x, floats(6), floats(6)], {"epsilon": pick([1e-5, 0.1])}),
            Case("GroupNormalization", [x, floats(6), floats(6)], {"num_groups": pick([1, 2, 3, 6])}),
            Case("LayerNormalization", [Free(["N", "H", 3, 4]), floats(3, 4), *pick([[], [floats(4)]])], {"axis": 2}),
            Case("LayerNormalization", [x, Free(x.shape[-1:])], {"epsilon": 0.0}),
        ]
    )


def grid_sample() -> Case:
    attributes = {"mode": pick(["linear", "nearest", "cubic"]), "align_corners": pick([0, 1])}
    grid = Free(["N", 3, "T", 2], lambda shape, _: 2 * floats(*shape))
    return Case(
        "GridSample", [image(2, 2), grid], attributes | {"padding_mode": pick(["zeros", "border", "reflection"])}
    )


def cut() -> Case:
    ends = [0, 1, 3, -1, -4, 12, -12, 40, -40, 2**63 - 1, -(2**63)]
    step = pick([1, 1, 2, -1, -3])
    end = pick([end for end in ends if step > 0 or end < 2**62])
    return Case("Slice", [Free(["N", "H"]), ints(pick(ends)), ints(end), ints(-1), ints(step)])


def pad() -> Case:
    mode = pick(["constant", "reflect", "edge", "wrap"])
    amounts = [pick([-1, 0, 2] if mode == "constant" else [0, 1, 3]) for _ in range(4)]
    return Case("Pad", [Free(["H", "W"]), ints(*amounts), floats()], {"mode": mode})


def along_axes() -> Case:
    x, axis = Free(["N", "H", 3]), pick([0, 1, 2, -1])
    reduction = pick(["Sum", "Mean", "Max", "Prod", "L2", "LogSumExp"])
    return pick(
        [
            Case(f"Reduce{reduction}", [x], {"axes": pick([[0, 2], [1], [-1, 0]]), "keepdims": pick([0, 1])}, opset=11),
            Case(pick(["Softmax", "LogSoftmax", "Hardmax"]), [x], {"axis": axis}, opset=pick([11, 13])),
            Case("ArgMin", [Free(x.shape, whole(0, 3, "int32"))], {"axis": axis, "select_last_index": pick([0, 1])}),
            Case("TopK", [Free(x.shape, whole(0, 4, "int64")), ints(3)], {"axis": 1, "largest": pick([0, 1])}, 2),
            Case("CumSum", [x, np.array(axis)], {"exclusive": pick([0, 1]), "reverse": pick([0, 1])}),
            Case("Unique", [Free(x.shape, whole(0, 2, "float32"))], {"axis": axis, "sorted": pick([0, 1])}, 4),
            Case("Gather", [x, Free(["T", 2], whole(-3, 3, "int64"))], {"axis": pick([1, 2])}),
            Case("LayerNormalization", [x, floats(3), floats(3)], outputs=3),
            Case("Reshape", [x, pick([ints(0, -1), ints(-1, 3), ints(3, 0, -1)])]),
            Case("Split", [x], {"axis": 1, "num_outputs": 3}, 3),
        ]
    )


def function() -> Case:
    op = pick("Atan Asin Acos Sinh Cosh Asinh Acosh Atanh Softplus Mish Elu Selu Celu Sign Gelu Softsign".split())
    scale = pick([1e-3, 1, 30])
    return Case(op, [Free(["H", 9], lambda shape, _: scale * floats(*shape))])


def einsum() -> Case:
    equation = pick(["bij,bjk->bik", "...ij,...kj", "ii,ij->j", "ij,jk,kl->li", "bij,kj->kb", "i,j", "bij,bij->b"])
    lengths: dict[str, int | str] = {"b": "N", "i": "H", "j": 3, "k": "W", "l": 2}
    terms = equation.split("->")[0].replace("...", "b").split(",")
    return Case("Einsum", [Free([lengths[label] for label in term]) for term in terms], {"equation": equation})


def recurrent() -> Case:
    op, gates = pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction = pick(["forward", "reverse", "bidirectional"])
    ways = 1 + (direction == "bidirectional")
    attributes: dict[str, Any] = {"direction": direction, "hidden_size": 3}
    steps: list[int | str] = ["H", 7, 40]
    inputs: list[Free | Array | None] = [
        Free([pick(steps), "N", 2]),
        floats(ways, 3 * gates, 2),
        floats(ways, 3 * gates, 3),
    ]
    inputs += [floats(ways, 6 * gates), pick([None, Free(["N"], whole(0, 7, "int32"))]), Free([ways, "N", 3])]
    if op == "GRU":
        attributes["linear_before_reset"] = pick([0, 1])
    if op == "LSTM":
        inputs += [Free([ways, "N", 3]), floats(ways, 9)]
        attributes |= pick([{}, {"input_forget": 1}, {"clip": 0.5}])
    return Case(op, inputs, attributes, 3 if op == "LSTM" else 2)


def block_matmul() -> Case:
    bits, block, inner = pick([2, 4, 8]), pick([16, 32, 128]), pick([40, 128, 256])
    blocks, codes = -(-inner // block), whole(0, 256, "uint8")
    zeros = pick([None, codes([8, -(-blocks * bits // 8)], {})])
    weights, scales = codes([8, blocks, block * bits // 8], {}), floats(8, blocks) / 2**bits
    attributes = {"K": inner, "N": 8, "bits": bits, "block_size": block}
    return Case(
        "com.microsoft.MatMulNBits",
        [Free(["N", "H", inner]), weights, scales, zeros, None, pick([None, floats(8)])],
        attributes,
    )


def fused() -> Case:
    x, ids, weights = Free(["N", "H", 8]), Free(["N", "H"], whole(0, 2, "int32")), whole(-60, 60, "int8")([8, 5], {})
    tables = [floats(2, 8), floats(16, 8), floats(2, 8), floats(8), floats(8)]
    case = pick(
        [
            Case(pick(["BiasGelu", "FastGelu"]), [x, floats(8)]),
            Case(pick(["Gelu", "QuickGelu"]), [x]),
            Case("SkipLayerNormalization", [x, x, floats(8), floats(8), floats(8)]),
            Case("SkipSimplifiedLayerNormalization", [x, x, floats(8), floats(8)]),
            Case("EmbedLayerNormalization", [ids, ids, *tables, ids], outputs=2),
            Case("FusedMatMul", [x, x], {"alpha": 0.5, pick(["transA", "transB"]): 1}),
            Case("DynamicQuantizeMatMul", [x, weights, floats(5) / 60, None, floats(5)]),
            Case("RotaryEmbedding", [x, Free(["N", "H"], whole(0, 16, "int64")), floats(16, 2), floats(16, 2)]),
            Case("RotaryEmbedding", [x, ints(2), floats(16, 2), floats(16, 2)], {"interleaved": 1}),
        ]
    )
    case.op = f"com.microsoft.{case.op}"
    return case


def fused_layer() -> Case:
    parameters = {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.3], "HardSigmoid": [0.4, 0.3]}
    if random.random() < 0.4:
        name, values = pick(list((parameters | {"Elu": [0.7], "Softplus": [], "ScaledTanh": [2.0, 0.6]}).items()))
        attributes = dict(zip(["activation_alpha", "activation_beta"], values, strict=False))
        inputs: list[Free | Array | None] = [Free(["H", 6]), floats(5, 6), floats(5)]
        return Case("com.microsoft.FusedGemm", inputs, {"activation": name, "transB": 1, "alpha": 0.5, **attributes})
    name, values = pick(list((parameters | {"Clip": [-0.2, 0.5]}).items()))
    added = Case("", [image(3, 2), floats(3, 3, 3, 3), floats(3), image(3, 2)], {"pads": [1] * 4})
    case = pick([conv(), added])
    case.op = "com.microsoft.FusedConv"
    case.attributes |= {"activation": name} | ({"activation_params": values} if values else {})
    return case


def attention() -> Case:
    x, causal = Free(["N", "H", 8]), {"num_heads": 2, "unidirectional": pick([0, 1])}
    flags = Free(["N", "H"], lambda shape, _: np.tile(np.arange(shape[1]) < 4, (shape[0], 1)).astype(np.int32))
    mask, bias = pick([None, flags, Free(["N"], whole(1, 7, "int32"))]), pick([None, Free(["N", 2, "H", "H"])])
    past = Free(["N", 2, "T", 4])
    return pick(
        [
            Case("com.microsoft.Attention", [x, floats(8, 24), floats(24), mask, None, bias], causal),
            Case("com.microsoft.Attention", [x, floats(8, 24), floats(24), None, Free([2, *past.shape])], causal, 2),
            Case("com.microsoft.MultiHeadAttention", [x, x, x, floats(24), mask, bias], causal),
            Case("com.microsoft.MultiHeadAttention", [x, x, x, None, None, None, past, past], causal, 3),
        ]
    )


def grouped_attention() -> Case:
    forms: list[tuple[int | str, int, int | str]] = [("N", 1, "T"), ("N", 5, 0), (1, 3, "T")]
    batch, new, kept = pick(forms)

    def total(shape: list[int], sizes: Sizes) -> Array:
        return np.full(shape, new + (sizes["T"] if kept else 0), np.int32)

    past, kv = Free([batch, 2, kept, 16]), Free([batch, new, 32])
    qkv: list[Free | Array | None] = pick([[Free([batch, new, 64]), kv, kv], [Free([batch, new, 128]), None, None]])
    lengths = [Free([batch], lambda shape, sizes: total(shape, sizes) - 1), Free([], total)]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "rotary_interleaved": pick([0, 1])}
    attributes |= pick([{}, {"local_window_size": 3}])
    inputs = [*qkv, past, past, *lengths, floats(32, 8), floats(32, 8)]
    return Case("com.microsoft.GroupQueryAttention", inputs, attributes, 3)


def borrowing_attention() -> Case:
    """It brings no keys. Sequences may be shorter than the KV cache, and a first prompt padded."""
    forms: list[tuple[int | str, int | str, int]] = [("N", 1, 3), ("N", "H", 3), (1, 3, 0)]
    batch, new, most_padding = pick(forms)
    cache, none = Free([batch, 2, "H", 16]), Free([batch, pick([0, "none"]), 32])
    last = Free([batch], lambda shape, sizes: sizes["H"] - whole(1, 2 + most_padding, "int32")(shape, sizes))
    total = Free([], lambda _, sizes: np.array(sizes["H"], np.int32))
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": pick([0, 1])} | pick([{}, {"local_window_size": 4}])
    inputs = [Free([batch, new, 64]), none, none, cache, cache, last, total, floats(32, 8), floats(32, 8)]
    return Case("com.microsoft.GroupQueryAttention", list(inputs), attributes, 3)


def subgraph(text: str) -> onnx.GraphProto:
    return onnx.parser.parse_graph(text)


def branch() -> Case:
    steps = ["y = Identity(x1)", "y = Softmax(x1)", "t = Transpose(x1) s = MatMul(x1, t) y = MatMul(s, x1)"]
    steps += ["t = Relu(x1) y = Add(t, x2)", "y = Concat<axis=0>(x1, x1)"]
    branches = {
        name: subgraph(f"g () => (float[?,?] y) {{ {pick(steps)} }}") for name in ("then_branch", "else_branch")
    }
    return Case("If", [Free([], whole(0, 2, "bool")), Free(["H", 4]), floats(4)], branches, taken=1)


def loop() -> Case:
    goes_on = pick(["more = Identity(go)", "peak = ReduceMax<keepdims=0>(next) more = Less(peak, x3)"])
    step = pick(["size = Abs(v) next = Add(size, x4)", "at = Cast<to=1>(i) t = Tanh(v) next = Add(t, at)"])
    listed = pick(["", ", float[?,?] kept"])
    head = f"g (int64 i, bool go, float[?,?] v) => (bool more, float[?,?] next{listed})"
    body = subgraph(f"{head} {{ {step} {goes_on} kept = Neg(v) }}")
    counts: list[Free | Array] = [np.array(5), np.array(70), Free([], whole(1, 50, "int64"))]
    inputs: list[Free | Array | None] = [pick(counts), np.array(True), Free(["N", 3])]
    inputs += [np.array(pick([2, 30]), np.float32), 0.5 + floats(3) / 4]
    return Case("Loop", inputs, {"body": body}, 1 + bool(listed), taken=3)


def scan() -> Case:
    body = subgraph(
        "g (float[?] s, float[?] x) => (float[?] t, float[?] y) { u = Add(s, x) t = Tanh(u) y = Mul(t, x) }"
    )
    attributes = {"body": body, "num_scan_inputs": 1, "scan_input_axes": [1], "scan_output_axes": [pick([0, 1])]}
    attributes |= {"scan_input_directions": [pick([0, 1])], "scan_output_directions": [pick([0, 1])]}
    lengths: list[int | str] = ["H", 3, 50]
    return Case("Scan", [Free(["N"]), Free(["N", pick(lengths)])], attributes, 2)


def selection() -> Case:
    flags = Free(["N", "H"], whole(0, 2, "float32"))
    counts: list[Free | Array] = [ints(3), ints(2**62), Free([1], whole(0, 5, "int64"))]
    limits: list[Free | Array | None] = [pick(counts), floats(1) ** 2, pick([None, floats(1)])]
    return pick(
        [
            Case("NonZero", [flags]),
            Case("Compress", [Free(["N", "H"]), Free(["H"], whole(0, 2, "bool"))], {"axis": 1}),
            Case("Unique", [Free(["H"], whole(0, 5, "int64"))], {"sorted": pick([0, 1])}, 4),
            Case("NonMaxSuppression", [Free(["N", "H", 4]), Free(["N", 2, "H"]), *limits]),
        ]
    )


FAMILIES = {
    family.__name__: family
    for family in [conv, conv_transpose, pool, resize, norm, grid_sample, cut, pad, along_axes, function, einsum]
    + [recurrent, block_matmul, fused, attention, grouped_attention, branch, loop, scan, selection]
    + [fused_layer, borrowing_attention]
}


def draw(case: Case) -> Feed:
    sizes = {"N": pick([1, 2, 3]), "H": pick([7, 8, 9, 11]), "W": pick([7, 10, 12]), "T": pick([5, 6]), "none": 0}
    return {
        f"x{index}": free.make([sizes[n] if isinstance(n, str) else n for n in free.shape], sizes)
        for index, free in enumerate(case.inputs)
        if isinstance(free, Free)
    }


def generate(family: str, seed: int) -> tuple[onnx.ModelProto, list[Feed]]:
    """A model, and its inputs at two sizes."""
    random.seed(seed)
    np.random.seed(seed)
    case = FAMILIES[family]()
    feeds, (domain, _, op) = [draw(case), draw(case)], case.op.rpartition(".")
    named = {f"x{index}": value for index, value in enumerate(case.inputs)}
    outputs = [f"y{index}" for index in range(case.outputs)]
    inputs = ["" if value is None else name for name, value in named.items()]
    graph = helper.make_graph(
        [helper.make_node(op, inputs[: case.taken], outputs, domain=domain, **case.attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(feeds[0][name].dtype), value.shape)
            for name, value in named.items()
            if isinstance(value, Free)
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in named.items() if isinstance(value, np.ndarray)],
    )
    opsets = [helper.make_opsetid("", case.opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds
