"""Each architecture split between `vulkan` and `cpu`, against the interpreter and within a limit of memory."""

import json

import pytest
from command import logits
from tiny import write_gguf

TOKENS = list(range(3, 93, 3))
# Of the largest logit. The KV cache is f16.
TOLERANCE = 5e-3


@pytest.mark.parametrize(
    ("architecture", "batch"), [("llama", 1), ("qwen3moe", 7), ("gemma3", 1), ("gpt2", 7), ("mamba2", 7)]
)
def test_a_model_that_does_not_fit_is_split(tmp_path, architecture, batch):
    model, path = write_gguf(tmp_path / "model.gguf", architecture), tmp_path / "receipt.json"
    flags = ["--max-device-memory", model.stat().st_size * 3 // 4, "--ctx", 40, "--batch", batch, "--receipt", path]
    want, got = logits(model, TOKENS, "--device", "ref"), logits(model, TOKENS, "--device", "vulkan,cpu", *flags)
    assert abs(got - want).max() <= TOLERANCE * abs(want).max()
    receipt = json.loads(path.read_text())
    assert {step["device"] == "cpu" for step in receipt["steps"]} == {False, True}
    # Both prepare, both go on, and cpu ends. Any more stages would be a detour.
    assert receipt["submits"] // -(-len(TOKENS) // batch) <= 5
