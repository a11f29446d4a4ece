"""The models of the corpus that foreign writers make: GGUF llamas, a BERT block and a convolutional network."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import onnx
from harness import Array
from onnx import TensorProto, helper, numpy_helper

VOCABULARY = 48
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmn<>/sĠ", "AB", "<s>", "</s>"],
    "tokenizer.ggml.token_type": [1] * (VOCABULARY - 2) + [3, 3],
    "tokenizer.ggml.merges": ["A B"],
    "tokenizer.chat_template": "<s>A{{ messages[0].content }}</s>C",
}


def blocks(rng: np.random.Generator, kind: gguf.GGMLQuantizationType, rows: int, columns: int) -> Array:
    """Random bytes in any encoding, of which only blocks with weights of a usual size are kept."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    wanted = rows * columns // length
    kept = np.empty((0, size), np.uint8)
    while len(kept) < wanted:
        drawn = rng.integers(0, 256, (8192, size), np.uint8)
        with np.errstate(all="ignore"):
            peaks = np.abs(gguf.quants.dequantize(drawn, kind)).max(axis=1)
        kept = np.concatenate([kept, drawn[(peaks > 0.02) & (peaks < 0.2)]])
    return kept[:wanted].reshape(rows, -1)


def llama(path: Path, encodings: list[str], tokenizer: dict[str, Any] = TOKENIZER) -> None:
    """Two layers, whose matrices take the encodings in turn."""
    rng, width = np.random.default_rng(1), 256
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_block_count(2)
    writer.add_feed_forward_length(width)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in tokenizer.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    matrices = {name: len(tokenizer["tokenizer.ggml.tokens"]) for name in ("token_embd", "output")}
    norms = ["output_norm"]
    for layer in ("blk.0", "blk.1"):
        norms += [f"{layer}.attn_norm", f"{layer}.ffn_norm"]
        matrices |= {f"{layer}.{name}": width // 2 for name in ("attn_k", "attn_v")}
        matrices |= {f"{layer}.{name}": width for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down")}
    for name in norms:
        writer.add_tensor(f"{name}.weight", rng.uniform(0.5, 1.5, width).astype(np.float32))
    for index, (name, rows) in enumerate(matrices.items()):
        kind = gguf.GGMLQuantizationType[encodings[index % len(encodings)]]
        if gguf.GGML_QUANT_SIZES[kind][0] == 1:
            data = gguf.quants.quantize(rng.normal(0, 0.05, (rows, width)).astype(np.float32), kind)
        else:
            data = blocks(rng, kind, rows, width)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Network:
    """Builds an ONNX graph with random weights."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(2)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: Array) -> str:
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape: int) -> str:
        return self.constant(self.rng.normal(0, 0.25, shape).astype(np.float32))

    def ints(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def number(self, value: float) -> str:
        return self.constant(np.array(value, np.float32))

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self("Add", self("MatMul", x, self.weight(inputs, outputs)), self.weight(outputs))

    def save(self, path: Path, inputs: dict[str, tuple[int, list[int | str]]], output: str, rank: int) -> None:
        ports = [helper.make_tensor_value_info(name, *declared) for name, declared in inputs.items()]
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, [None] * rank)
        graph = helper.make_graph(self.nodes, path.stem, ports, [result], self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9), path)


def bert(path: Path) -> None:
    n, width, heads = Network(), 32, 4
    length = n("Shape", "ids", start=1)
    x = n("Add", n("Gather", n.weight(VOCABULARY, width), "ids"), n("Slice", n.weight(64, width), n.ints(0), length))
    split = n.ints(0, 0, heads, width // heads)
    q, k, v = (
        n("Transpose", n("Reshape", n.linear(x, width, width), split), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    hidden = n("Sub", n.number(1), n("Cast", n("Unsqueeze", "mask", n.ints(1, 2)), to=TensorProto.FLOAT))
    scores = n("Add", n("Mul", n("MatMul", q, k), n.number(8**-0.5)), n("Mul", hidden, n.number(-1e4)))
    mixed = n("Reshape", n("Transpose", n("MatMul", n("Softmax", scores), v), perm=[0, 2, 1, 3]), n.ints(0, 0, width))
    x = n("LayerNormalization", n("Add", x, n.linear(mixed, width, width)), n.weight(width), n.weight(width))
    update = n.linear(n("Gelu", n.linear(x, width, 2 * width)), 2 * width, width)
    x = n("LayerNormalization", n("Add", x, update), n.weight(width), n.weight(width))
    n.save(path, {name: (TensorProto.INT64, ["batch", "length"]) for name in ("ids", "mask")}, x, 3)


def convolutional(path: Path) -> None:
    n = Network()
    x = n("Conv", "image", n.weight(8, 3, 3, 3), n.weight(8), pads=[1] * 4, strides=[2, 2])
    variance = n.constant(np.linspace(0.5, 2, 8, dtype=np.float32))
    x = n("Relu", n("BatchNormalization", x, n.weight(8), n.weight(8), n.weight(8), variance))
    x = n("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = n("Add", x, n("Conv", x, n.weight(8, 1, 3, 3), group=8, pads=[2] * 4, dilations=[2, 2]))
    x = n("Flatten", n("GlobalAveragePool", n("HardSwish", n("Conv", x, n.weight(16, 8, 1, 1)))))
    x = n("Softmax", n("Gemm", x, n.weight(10, 16), n.weight(10), transB=1))
    n.save(path, {"image": (TensorProto.FLOAT, ["batch", 3, 18, 18])}, x, 2)


def computed(path: Path) -> None:
    """Inputs give the bounds of a slice, the axis of a reduction and the count of a ranking."""
    n = Network()
    x = n("ReduceLogSumExp", n("Slice", "x", "starts", "ends", "axes", "steps"), "folded", keepdims=0)
    n.nodes.append(helper.make_node("TopK", [x, "k"], ["best", "places"]))
    lists = {name: 2 for name in ("starts", "ends", "axes", "steps")} | {"folded": 1, "k": 1}
    inputs: dict[str, tuple[int, list[int | str]]] = {"x": (TensorProto.FLOAT, [3, 4, 5])}
    n.save(path, inputs | {name: (TensorProto.INT64, [count]) for name, count in lists.items()}, "best", 2)


def large(path: Path) -> None:
    """A table of more than the 128 MiB that WebGPU binds at once, both gathered from and multiplied by."""
    n = Network()
    table = n.constant(n.rng.random((66_000, 512), np.float32) - 0.5)
    n.save(path, {"rows": (TensorProto.INT64, [3])}, n("Gemm", n("Gather", table, "rows"), table, transB=1), 2)
