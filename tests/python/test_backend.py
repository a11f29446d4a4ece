"""`flowg.backend` under the standard's own comparison."""

import os
import tarfile

import flowg.backend
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test import BackendTest

# The standard's node cases as an archive, and how many of them the command passes.
CASES, AT_LEAST = os.environ.get("FLOWG_ONNX_CASES"), int(os.environ.get("FLOWG_ONNX_PASSES", 0))


def test_a_single_node_and_a_sequence():
    x = np.array([[1, 5], [7, 2]], np.float32)
    assert flowg.backend.run_node(helper.make_node("ArgMax", ["x"], ["y"], axis=1), [x])["y"].tolist() == [[1], [0]]
    text = "g (seq(float[2]) xs) => (seq(float[2]) ys) { y = SequenceAt(xs, last) ys = SequenceInsert(xs, y) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(np.array(-1), "last"))
    assert np.array(flowg.backend.prepare(model).run([list(x)])[0]).tolist() == [[1, 5], [7, 2], [7, 2]]


def read(path, port):
    kinds = {"tensor_type": "array", "sequence_type": "list", "optional_type": "optional"}
    kind = kinds[port.type.WhichOneof("value")]
    proto = {"array": onnx.TensorProto, "list": onnx.SequenceProto, "optional": onnx.OptionalProto}[kind]
    return getattr(numpy_helper, f"to_{kind}")(proto.FromString(path.read_bytes()))


def flattened(outputs):
    """The standard's comparison cannot take a sequence of scalars."""
    return [part for it in outputs for part in ([np.array(len(it)), *it] if isinstance(it, list) else [it])]


def outcome(folder):
    model, data = onnx.load(folder / "model.onnx"), folder / "test_data_set_0"
    inputs = [read(data / f"input_{at}.pb", port) for at, port in enumerate(model.graph.input)]
    expected = [read(data / f"output_{at}.pb", port) for at, port in enumerate(model.graph.output)]
    try:
        outputs = flowg.backend.prepare(model, threads=1).run(inputs)
    except flowg.Error:
        return "refused"
    try:
        # The tolerances by which the command is judged.
        BackendTest.assert_similar_outputs(flattened(expected), flattened(outputs), rtol=1e-3, atol=1e-5)
    except AssertionError:
        # No seed makes two runtimes draw the same numbers.
        is_random = any(node.op_type in ("Bernoulli", "Dropout", "RandomUniformLike") for node in model.graph.node)
        return (
            "passed" if is_random and [np.shape(it) for it in outputs] == [np.shape(it) for it in expected] else "wrong"
        )
    return "passed"


if CASES:

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_the_standards_cases(tmp_path):
        with tarfile.open(CASES) as archive:
            archive.extractall(tmp_path, filter="data")
        outcomes = {path.parent.name: outcome(path.parent) for path in sorted(tmp_path.rglob("model.onnx"))}
        assert [name for name, it in outcomes.items() if it == "wrong"] == []
        assert list(outcomes.values()).count("passed") >= AT_LEAST
