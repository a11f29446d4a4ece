"""Tests of the Python package and the C library. `use_package` in scripts/tools.sh makes the former importable."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

sys.path.append(str(Path(__file__).parents[1] / "language"))

WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2) - 2


def save(path, text, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    onnx.save(model, path)
    return path


@pytest.fixture(scope="session")
def layer(tmp_path_factory):
    """It gives `x @ WEIGHTS + 1`, and its sum over the rows."""
    text = """layer (float[batch, 3] x) => (float[batch, 2] y, float[2] total) {
        product = MatMul(x, w)
        y = Add(product, one)
        total = ReduceSum<keepdims = 0>(y, rows)
    }"""
    path = tmp_path_factory.mktemp("onnx") / "layer.onnx"
    return save(path, text, w=WEIGHTS, one=np.float32(1), rows=np.array([0]))


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    from tiny import write_gguf

    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    write_gguf(path)
    return path
