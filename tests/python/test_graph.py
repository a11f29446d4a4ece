"""A front-end, a pass and an emitter, from Python."""

import pickle

import flowg
import numpy as np
import onnxruntime
import pytest
from flowg.graph import Builder, Module

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(4, 3)
W = np.arange(6, dtype=np.float32).reshape(3, 2)


def network():
    module = Module()
    module.symbol("N")
    with module.function() as b:
        hidden = b.input("x", "f32[N, 3]") @ b.constant(W, "w") - 1
        assert (hidden.shape, hidden.dtype) == (("N", 2), np.float32)
        b.output("y", b.op("reshape", hidden * b.op("sigmoid", hidden), ["2*N"]))
    return module


def expected():
    hidden = X @ W - 1
    return (hidden / (1 + np.exp(-hidden))).ravel()


def test_a_graph_that_is_built_runs_here_and_where_it_is_emitted(tmp_path):
    module = network()
    module.emit("fg", tmp_path / "a.fg")
    for source in (module, Module(str(module)), pickle.loads(pickle.dumps(module)), tmp_path / "a.fg"):
        np.testing.assert_allclose(flowg.load(source, "cpu")(x=X)["y"], expected(), 1e-5)
    # Its sigmoid has an absolute error.
    (y,) = onnxruntime.InferenceSession(module.emit("onnx")).run(None, {"x": X})
    np.testing.assert_allclose(y, expected(), 1e-5, 1e-6)
    flowg.load(module, "cpu").emit("spirv", tmp_path / "kernels", N=4)
    np.testing.assert_allclose(flowg.load(tmp_path / "kernels", "vulkan")(x=X)["y"], expected(), 1e-5)


def test_a_pass_in_python_fuses_and_one_of_flowgs_takes_apart():
    module = network()
    gates = {node.results[0]: node.operands[0] for node in module.functions["main"].nodes if node.op == "sigmoid"}

    def fuse(b, node, operands):
        return (
            b.op("silu", operands[0]) if node.op == "mul" and gates.get(node.operands[1]) == node.operands[0] else None
        )

    module.rewrite(fuse)
    module.run_passes("dce")
    assert "silu" in str(module) and "sigmoid" not in str(module)
    np.testing.assert_allclose(flowg.load(module, "cpu")(x=X)["y"], expected(), 1e-5)
    module.run_passes("decompose")
    assert "silu" not in str(module)
    np.testing.assert_array_equal(module.constant(module.functions["main"].nodes[0]), W)


def test_state_and_loops():
    module = Module()
    total, body = module.state("total", "f32[]"), Builder(module, "halve")
    half = body.input("x", "f32[]") / 2
    body.output("goes_on", half > 1)
    body.output("x", half)
    with module.function() as b:
        x = b.input("x", "f32[]")
        b.output("total", b.assign(total, b.state(total) + b.op("while", x > 1, x, body=body.finish(), turns=0)))
    model = flowg.load(module, "cpu")
    assert [float(model(x)["total"]) for x in (12, 0.5)] == [0.75, 1.25]
    with pytest.raises(flowg.Error, match="has state"):
        pickle.dumps(model)
    model.reset()
    assert [float(one(4)["total"]) for one in (pickle.loads(pickle.dumps(model)), model)] == [1, 1]


def test_a_fault_is_raised_where_it_is_made_and_the_builder_goes_on():
    b, other = Builder(Module(), "main"), Builder(Module(), "main")
    x = b.input("x", "f32[2, 3]")
    for fault, word in [
        (lambda: x @ x, "matmul"),
        (lambda: b.op("frobnicate", x), "frobnicate"),
        (lambda: b.op("reduce", x, "sum"), "axis"),
        (lambda: b.input("y", "f32[M"), r"f32\[M"),
        (lambda: other.op("neg", x), "same function"),
        (lambda: b.module.run_passes("tidy"), "cse"),
        (lambda: b.module.emit("pdf"), "onnx"),
    ]:
        with pytest.raises(flowg.InputError, match=word):
            fault()
    assert (-x).shape == (2, 3)


def test_equality_is_an_operation():
    module = Module()
    with module.function() as b:
        x = b.input("x", "i32[3]")
        b.output("y", b.op("select", x != 0, x, b.op("cast", x == 0, "i32")))
    assert flowg.load(module, "cpu")([0, 1, 2])["y"].tolist() == [1, 1, 2]
