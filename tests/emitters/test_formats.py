"""One corpus through each emitter. An outside consumer runs the output, and must agree with `ref`."""

import browser
import consumers
import pytest
from trial import MODELS, pairs, tried

# Each consumer, with the cases that it gets in the sample.
SAMPLES = {
    consumers.OnnxRuntime: ["*"],
    browser.Node: ["*"],
    consumers.Jax: [*MODELS, "images", "llama-f32", "edges-f32", "edges-i64", "random-?"],
    browser.Chromium: [*MODELS, "measure", "computed", "many_operands", "large", "edges-f32", "random-[0-2]"],
    consumers.Wasmtime: ["bert", "control", "lux", "measure", "many_operands", "random-15"],
    consumers.Wgpu: ["bert", "control", "lux", "measure", "many_operands", "random-15"],
    consumers.Iree: [*MODELS, "random-17"],
}


@pytest.mark.parametrize(("consumer", "name"), pairs(SAMPLES), indirect=["consumer"], scope="module")
def test_a_consumer_agrees_with_ref(consumer, corpus, name):
    tried(consumer, corpus, name)
