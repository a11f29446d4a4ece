#!/usr/bin/env python3
"""Time a call of a tiny ONNX model from Python, beside ONNX Runtime's, on one thread of the CPU."""

import statistics
import timeit
from functools import partial

import flowg
import numpy as np
import onnx
import onnxruntime

CALLS, ROUNDS = 20_000, 9
TEXT = '<ir_version: 10, opset_import: ["": 21]> g (float[N, 4] x) => (float[N, 4] y) { t = MatMul(x, w) y = Relu(t) }'


def main() -> None:
    model, rng = onnx.parser.parse_model(TEXT), np.random.default_rng(1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=(4, 4)).astype(np.float32), "w"))
    feed, calls = {"x": rng.normal(size=(1, 4)).astype(np.float32)}, {}
    for package in (flowg, onnxruntime):
        options = package.SessionOptions()
        options.intra_op_num_threads = 1
        session = package.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        calls[package.__name__] = partial(session.run, None, feed)
    np.testing.assert_allclose(calls["flowg"](), calls["onnxruntime"](), 1e-6)
    rounds = [{name: timeit.timeit(call, number=CALLS) for name, call in calls.items()} for _ in range(ROUNDS)]
    for name in calls:
        print(f"{name}: {1e6 * statistics.median(one[name] for one in rounds) / CALLS:.2f} µs a call")


if __name__ == "__main__":
    main()
