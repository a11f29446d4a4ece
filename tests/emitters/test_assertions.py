"""What each format does where a run in flowg fails."""

import consumers
import models
import numpy as np
import onnxruntime
import pytest


@pytest.fixture
def lookup(flowg):
    n, path = models.Network(), flowg.scratch / "lookup.onnx"
    rows = n("Gather", n.constant(np.arange(6, dtype=np.float32).reshape(3, 2)), "ids")
    n.save(path, {"ids": (models.TensorProto.INT64, [2])}, rows, 2)
    return path


def test_onnx_fails_in_a_node_that_has_the_message(flowg, lookup):
    session = onnxruntime.InferenceSession(flowg.compile(lookup, "onnx"))
    assert session.run(None, {"ids": np.array([-1, 0])})[0].tolist() == [[4, 5], [0, 1]]
    with pytest.raises(Exception, match="Gather_0.*an index lies outside an axis of length 3"):
        session.run(None, {"ids": np.array([3, 0])})


def test_stablehlo_gives_only_nan(flowg, lookup):
    main = consumers.Jax(flowg).load(flowg.compile(lookup, "stablehlo"))
    assert main([np.array([-1, 0])])[0].tolist() == [[4, 5], [0, 1]]
    assert np.isnan(main([np.array([3, 0])])[0]).all()


def test_linalg_fails_with_the_message(flowg, lookup):
    main = consumers.Iree(flowg).load(flowg.compile(lookup, "linalg"))
    assert main([np.array([-1, 0])])[0].tolist() == [[4, 5], [0, 1]]
    with pytest.raises(Exception, match="an index lies outside an axis of length 3"):
        main([np.array([3, 0])])
