"""Recurrent layers over long sequences: their results, and how many dispatches a step takes."""

import re

import numpy as np
import pytest
from graphs import normal, onnx_runtime, save
from harness import Relative, check

# The attributes of each kind, its gates, and the most dispatches for a step in both directions.
KINDS = {
    "LSTM<": (4, 3),
    "GRU<linear_before_reset = 1, ": (3, 3),
    "GRU<": (3, 4),
    "RNN<": (1, 2),
}


def layer(flowg, kind, lengths=""):
    rows = 8 * KINDS[kind][0]
    node = f'y, last = {kind}hidden_size = 8, direction = "bidirectional">(x, w, r, b{lengths and ", lengths"})'
    text = f"(float[t, 2, 5] x{lengths}) => (float[] y, float[] last) {{ {node} }}"
    return save(flowg.scratch, text, w=normal(2, rows, 5) / 3, r=normal(2, rows, 8) / 3, b=normal(2, 2 * rows) / 3)


@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_takes_sequences_of_every_length(flowg, kind):
    path = layer(flowg, kind, ", int32[2] lengths")
    for steps, device in [(1, "cpu"), (16, "cpu"), (17, "cpu"), (75, "cpu"), (35, "vulkan")]:
        feed = {"x": normal(steps, 2, 5), "lengths": np.array([steps // 2, steps], np.int32)}
        check(flowg.run(path, device, feed), onnx_runtime(path, feed), Relative(1e-4))


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_takes_few_dispatches_and_many_steps_a_loop(flowg, kind):
    path = layer(flowg, kind)
    plans = (flowg("compile", path, "--emit", "plan", sizes={"t": steps}) for steps in (10, 20, 160, 16_000))
    few, more, long, longer = (len(re.findall(r" groups \[", plan)) for plan in plans)
    assert more - few <= 10 * KINDS[kind][1]
    assert long == longer
