"""Calls of graphs on arrays."""

import doctest
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import flowg
import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from conftest import WEIGHTS, save

X = np.arange(12, dtype=np.float32).reshape(4, 3)


class Foreign:
    """An array of another library, which has nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(array):
    array.setflags(write=False)
    return array


FORMS = {
    "plain": X,
    "strided": np.repeat(X, 2, 1)[:, ::2],
    "reversed": X[::-1, ::-1],
    "columns": np.asfortranarray(X),
    "broadcast": np.broadcast_to(X[:1], (5, 3)),
    "read-only": read_only(X.copy()),
    "swapped": X.astype(">f4"),
    "unaligned": np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(4, 3),
    "empty": X[:0],
    "list": X.astype(int).tolist(),
    "subclass": np.ma.array(X),
}


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_every_form_of_an_array_gives_the_same(layer, device):
    model = flowg.load(layer, device)
    foreign = {name: FORMS[name] for name in ("plain", "strided", "reversed", "columns", "empty")}
    for name, x, given in [(n, x, x) for n, x in FORMS.items()] + [(n, x, Foreign(x)) for n, x in foreign.items()]:
        outputs, expected = model(x=given), np.array(x, np.float32) @ WEIGHTS + 1
        assert list(outputs) == ["y", "total"] and outputs["y"].dtype == np.float32
        np.testing.assert_array_equal(outputs["y"], expected, name)
        np.testing.assert_array_equal(outputs["total"], expected.sum(0), name)
    assert model.device.startswith(device)


@pytest.mark.parametrize("device", ["cpu", "vulkan", "ref"])
def test_outputs_are_the_callers_own(device):
    model, x = flowg.lux("fn main(x: f32[4, 3]) { x }", device), X.copy()
    (first,), (second,) = model(x).values(), model(x).values()
    first += 1
    x += 5
    np.testing.assert_array_equal(np.stack([first, second]), [X + 1, X])


@pytest.mark.parametrize(
    ("feed", "words"),
    [
        ({"z": X}, ['"z"', "x: f32[batch, 3]"]),
        ({}, ["x: f32[batch, 3]", "missing"]),
        ({"x": X.astype(np.float64)}, ["f32[batch, 3]", "f64[4, 3]"]),
        ({"x": X.T}, ["f32[batch, 3]", "f32[3, 4]"]),
        ({"x": X[0]}, ["f32[batch, 3]", "f32[3]"]),
        ({"x": X.astype(np.complex64)}, ["f32[batch, 3]", "complex64"]),
        ({"x": "text"}, ["f32[batch, 3]"]),
        ({"x": [[1, 2, 3], [4]]}, ["f32[batch, 3]"]),
        ({"x": np.ma.masked_less(X, 2)}, ["masked"]),
        ({"x": None}, ["f32[batch, 3]"]),
    ],
)
def test_a_wrong_input_is_told_what_was_expected(layer, feed, words):
    with pytest.raises(flowg.InputError) as raised:
        flowg.load(layer, "cpu")(**feed)
    assert all(word in str(raised.value) for word in words), raised.value


def test_loading_names_what_is_wrong(layer, tmp_path):
    (tmp_path / "page.onnx").write_text("<html>")
    for source, options, kind, word in [
        (tmp_path / "none.onnx", {}, FileNotFoundError, "none.onnx"),
        (tmp_path / "page.onnx", {}, flowg.Error, "HTML"),
        (layer, {"device": "tpu"}, flowg.Error, "the devices are"),
        (layer, {"thread": 2}, TypeError, "threads"),
        (layer, {"precision": "half"}, ValueError, "'f16'"),
    ]:
        with pytest.raises(kind, match=word):
            flowg.load(source, **options)


def test_whole_numbers_take_no_fractions():
    model = flowg.lux("fn main(n: i32[2]) { n + 1 }", "cpu")
    assert [value.tolist() for value in model([1.0, 2]).values()] == [[2, 3]]
    for wrong in ([1.5, 2], [2**40, 1]):
        with pytest.raises(flowg.InputError, match="no int32"):
            model(wrong)


def test_a_shape_that_a_value_decides_follows_an_array_that_is_written_in_place(tmp_path):
    text = "g (float[N] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"
    model, x, shape = flowg.load(save(tmp_path / "a.onnx", text), "cpu"), X.ravel().copy(), np.array([3, 4])
    for shape[:] in ([3, 4], [2, 6], [2, 6], [12, 1], [3, 4]):
        x += 1
        np.testing.assert_array_equal(model(x=x, shape=shape)["y"], x.reshape(shape))


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_results_stay_on_the_device_and_go_on_to_another_model(layer, device):
    y = flowg.load(layer, device, keep_on_device=True)(x=X)["y"]
    assert isinstance(y, flowg.Tensor) and (y.shape, y.dtype) == ((4, 2), np.float32)
    for array in (np.asarray(y), np.from_dlpack(y)):
        np.testing.assert_array_equal(array, X @ WEIGHTS + 1)
    (doubled,) = flowg.lux("fn main(y: f32[N, 2]) { 2 * y }", device)(y).values()
    np.testing.assert_array_equal(doubled, 2 * (X @ WEIGHTS + 1))


def test_bfloat16_passes_both_ways():
    x = X.astype(ml_dtypes.bfloat16)
    (y,) = flowg.lux("fn main(x: bf16[4, 3]) { x + x }", "cpu")(x).values()
    assert y.dtype == x.dtype and y.tolist() == (2 * X).tolist()


def test_lux_prints_checks_and_takes_settings(capsys):
    model = flowg.lux("fn main(x: f32[N], at: i32, k = 1.0) { print(sum(x))\n x[at] * k }", "cpu", settings={"k": 3.0})
    assert [float(value) for value in model(x=[1, 2], at=1).values()] == [6]
    assert capsys.readouterr().out == "3\n"
    with pytest.raises(flowg.Error, match="<lux>:2"):
        model(x=[1, 2], at=2)


def test_a_script_for_onnx_runtime_moves_over_by_its_import(layer):
    def script(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.graph_optimization_level = 1, ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = ort.InferenceSession(layer.read_bytes(), options, providers=["CPUExecutionProvider"])
        ports = [(it.name, it.type, it.shape) for it in session.get_inputs() + session.get_outputs()]
        outputs = session.run(None, {"x": X}) + session.run(["total"], {"x": X[:1]})
        return ports, [it.tolist() for it in outputs], session.get_providers(), session.get_modelmeta().graph_name

    assert script(flowg) == script(onnxruntime)
    with pytest.raises(flowg.InputError, match="y, total"):
        flowg.InferenceSession(layer).run(["z"], {"x": X})


def test_dimensions_are_described_as_in_onnx_runtime_and_their_names_mean_nothing(tmp_path):
    path = save(tmp_path / "a.onnx", "g (int64[?, sequence_length] x) => (int64[?, sequence_length] y) { y = Neg(x) }")
    for session in (flowg.InferenceSession(path), onnxruntime.InferenceSession(path)):
        assert session.get_inputs()[0].shape == [None, "sequence_length"]
        assert session.run(None, {"x": [[1, 2]]})[0].tolist() == [[-1, -2]]


def test_eight_threads_share_a_model(layer):
    model = flowg.load(layer, "cpu")

    def work(seed):
        for x in (np.full((1 + (seed + turn) % 3, 3), seed + turn, np.float32) for turn in range(300)):
            np.testing.assert_array_equal(model(x=x)["y"], x @ WEIGHTS + 1)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_many_calls_leave_memory_flat(layer):
    def resident_after(calls):
        for call in range(calls):
            model.run({"x": Foreign(X) if call % 8 == 0 else X.copy()}, keep_on_device=call % 16 == 0)
        with open(f"/proc/{os.getpid()}/statm") as sizes:
            return int(sizes.read().split()[1]) * resource.getpagesize()

    model = flowg.load(layer, "cpu")
    before = resident_after(2000)
    assert resident_after(100_000) - before < 1 << 20


@pytest.mark.parametrize("module", [flowg, flowg.graph])
def test_the_examples_in_docstrings_hold(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed
