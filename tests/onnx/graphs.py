"""Small ONNX models from their text form, and what ONNX Runtime makes of them."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from harness import Array, Feed

onnxruntime.set_default_logger_severity(4)


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def save(folder: Path, text: str, opset: int = 21, external: bool = False, **constants: Any) -> Path:
    """`text` is a graph without its name. Python's floats become f32, and its integers i64."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> main {text}')
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == float and not isinstance(value, np.ndarray) else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path := folder / "source.onnx", save_as_external_data=external, location="weights")
    return path


def onnx_runtime(model: Path, feed: Feed, optimizes: bool = True) -> list[Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    outputs: list[Array] = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feed)
    return outputs
