"""A run fails, naming the node, wherever ONNX Runtime's does."""

import numpy as np
import pytest
from graphs import normal, onnx_runtime, save
from harness import Refusal, Ulps, check

LOOKUPS = {
    "Gather": "y = Gather(x, i)",
    "GatherElements": "j = Unsqueeze(i, last) y = GatherElements(x, j)",
    "GatherND": "j = Unsqueeze(i, last) y = GatherND(x, j)",
    "ScatterElements": "j = Unsqueeze(i, last) u = Cast<to=1>(j) y = ScatterElements(x, j, u)",
    "ScatterND": "j = Unsqueeze(i, last) y = ScatterND(x, j, rows)",
    "If": """yes = Cast<to=9>(last) y = If(yes) <
        then_branch = then () => (float[?, ?] taken) { taken = Gather(x, i) },
        else_branch = otherwise () => (float[?, ?] z) { z = Identity(rows) }>""",
}
INSIDE, OUTSIDE = [4, -5], [5, -6, 2**32 + 1, -(2**63)]


def lookup(flowg, nodes):
    text = f"(float[n, 3] x, int64[2] i) => (float[?, ?] y) {{ {nodes} }}"
    return save(flowg.scratch, text, last=[-1], rows=normal(2, 3))


@pytest.mark.parametrize("device", ["ref", "cpu", "vulkan"])
@pytest.mark.parametrize("operator", LOOKUPS)
def test_an_index_out_of_range(flowg, operator, device):
    path, x = lookup(flowg, LOOKUPS[operator]), normal(5, 3)
    for feed in ({"x": x, "i": np.array([1, index])} for index in INSIDE):
        check(flowg.run(path, device, feed), onnx_runtime(path, feed), Ulps(0))
    for feed in ({"x": x, "i": np.array([1, index])} for index in OUTSIDE):
        with pytest.raises(Refusal, match='node "(y|taken)".*an index lies outside an axis'):
            flowg.run(path, device, feed)


@pytest.mark.parametrize(("kind", "device"), [("fg", "cpu"), ("spirv", "vulkan")])
def test_a_compiled_model_keeps_its_checks(flowg, kind, device):
    compiled, x = flowg.compile(lookup(flowg, LOOKUPS["Gather"]), kind), normal(5, 3)
    check(flowg.run(compiled, device, {"x": x, "i": np.array([4, -1])}), [x[[4, 4]]], Ulps(0))
    with pytest.raises(Refusal, match='node "y".*an index lies outside an axis'):
        flowg.run(compiled, device, {"x": x, "i": np.array([0, 5])})


@pytest.mark.parametrize("device", ["ref", "cpu", "vulkan"])
def test_an_index_that_leaves_its_range_in_a_loop(flowg, device):
    text = """(float[n] x, float limit) => (float sum) {
        sum = Loop(most, yes, zero) <body = step (int64 i, bool go, float total) => (bool again, float next) {
            item = Gather(x, i) next = Add(total, item) again = Less(next, limit)
        }>
    }"""
    path, x = save(flowg.scratch, text, most=100, yes=True, zero=0.0), np.ones(40, np.float32)
    assert flowg.run(path, device, {"x": x, "limit": np.array(40, np.float32)}) == [40]
    with pytest.raises(Refusal, match='node "item".*an index lies outside an axis'):
        flowg.run(path, device, {"x": x, "limit": np.array(41, np.float32)})


def test_a_branch_that_does_not_run_does_not_fail(flowg):
    text = """(float[n] x, int64 i, bool take) => (float y) { y = If(take) <
        then_branch = then () => (float a) { a = Gather(x, i) },
        else_branch = otherwise () => (float b) { b = ReduceSum<keepdims=0>(x) }>
    }"""
    path, feed = save(flowg.scratch, text), {"x": np.ones(3, np.float32), "i": np.array(7)}
    assert flowg.run(path, "cpu", feed | {"take": np.array(False)}) == [3]
    with pytest.raises(Refusal, match='node "a"'):
        flowg.run(path, "cpu", feed | {"take": np.array(True)})


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_an_integer_divided_by_zero(flowg, operator):
    path = save(flowg.scratch, f"(int32[n] a, int32[n] b) => (int32[n] y) {{ y = {operator}(a, b) }}")
    with pytest.raises(Refusal, match='node "y".*divided by zero'):
        flowg.run(path, "cpu", {"a": np.array([4, 5], np.int32), "b": np.array([2, 0], np.int32)})
