"""ResNet-50 as an ONNX model with random weights, and with its batch norms folded as exporters fold them."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

STAGES = [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def add(self, operator: str, *inputs: str, attributes: dict[str, list[int] | int] | None = None) -> str:
        name = f"{operator}_{len(self.nodes)}"
        node = helper.make_node(operator, inputs, [name], name)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in (attributes or {}).items())
        self.nodes.append(node)
        return name

    def weight(self, *shape: int) -> str:
        deviation = np.float32(np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1)
        values = self.random.standard_normal(shape, np.float32) * deviation
        self.weights.append(numpy_helper.from_array(values, f"weight_{len(self.weights)}"))
        return str(self.weights[-1].name)

    def conv(self, x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        weights, bias = self.weight(filters, channels, size, size), self.weight(filters)
        return self.add("Conv", x, weights, bias, attributes={"strides": [stride] * 2, "pads": [size // 2] * 4})


def write_resnet50(path: Path) -> None:
    g, channels = Graph(), 64
    x = g.add("Relu", g.conv("pixels", 3, channels, 7, 2))
    x = g.add("MaxPool", x, attributes={"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4})
    for width, blocks, first_stride in STAGES:
        for block in range(blocks):
            stride = 1 if block else first_stride
            y = g.add("Relu", g.conv(x, channels, width, 1))
            y = g.conv(g.add("Relu", g.conv(y, width, width, 3, stride)), width, 4 * width, 1)
            shortcut = x if block else g.conv(x, channels, 4 * width, 1, stride)
            x, channels = g.add("Relu", g.add("Add", y, shortcut)), 4 * width
    x = g.add("Flatten", g.add("GlobalAveragePool", x))
    x = g.add("Gemm", x, g.weight(1000, channels), g.weight(1000), attributes={"transB": 1})
    pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", 1000])
    graph = helper.make_graph(g.nodes, "resnet50", [pixels], [logits], g.weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
