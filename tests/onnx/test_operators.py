"""Seeded one-node models with symbolic sizes, against ONNX Runtime at two sizes each."""

import onnx
import pytest
from graphs import onnx_runtime
from harness import ALL, Relative, check
from operators import FAMILIES, generate

SEEDS = range(40)
# ONNX Runtime's own activations lose digits near zero, so test_numbers.py holds functions to their last places.
BOUND = Relative(2e-4)
# Those with composites that leave whole.
EMITTED = ["conv", "conv_transpose", "pool", "resize", "norm"]


def case(flowg, family, seed):
    model, feeds = generate(family, seed)
    onnx.save(model, path := flowg.scratch / "source.onnx")
    return path, [(feed, onnx_runtime(path, feed)) for feed in feeds]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_device_agrees(flowg, family, seed):
    path, runs = case(flowg, family, seed)
    for device in ["ref", "cpu"] + ["vulkan"] * (ALL or seed < 2):
        for feed, expected in runs:
            check(flowg.run(path, device, feed), expected, BOUND, [f"{n} on {device}" for n in range(len(expected))])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", EMITTED)
def test_what_is_emitted_agrees(flowg, family, seed):
    path, runs = case(flowg, family, seed)
    onnx.checker.check_model(emitted := flowg.compile(path, "onnx"), full_check=True)
    for feed, expected in runs:
        check(onnx_runtime(emitted, feed), expected, BOUND)
