"""Each architecture split between `vulkan` and `cpu`, against the interpreter and within a limit of memory."""

import json

import pytest
from command import logits
from tiny import write_gguf

TOKENS = list(range(3, 93, 3))
# Of the largest logit. The KV cache is f16.
TOLERANCE = 5e-3


@pytest.mark.parametrize(("architecture", "batch"), [("llama", 1), ("gemma3", 1), ("gpt2", 7), ("mamba2", 7)])
def test_a_model_that_does_not_fit_is_split(tmp_path, architecture, batch):
    model, path = write_gguf(tmp_path / "model.gguf", architecture), tmp_path / "receipt.json"
    flags = ["--max-device-memory", model.stat().st_size * 3 // 4, "--ctx", 40, "--batch", batch, "--receipt", path]
    want, got = logits(model, TOKENS, "--device", "ref"), logits(model, TOKENS, "--device", "vulkan,cpu", *flags)
    assert abs(got - want).max() <= TOLERANCE * abs(want).max()
    receipt = json.loads(path.read_text())
    assert {step["device"] == "cpu" for step in receipt["steps"]} == {False, True}
    # Both prepare, both go on, and cpu ends. Any more stages would be a detour.
    assert receipt["submits"] // -(-len(TOKENS) // batch) <= 5


@pytest.mark.parametrize("batch", [1, 7])
def test_experts_are_the_first_to_leave_the_gpu(tmp_path, batch):
    model, path = write_gguf(tmp_path / "model.gguf", "qwen3moe", layers=4), tmp_path / "receipt.json"
    flags = ["--device", "vulkan,cpu", "--max-device-memory", model.stat().st_size * 5 // 8, "--ctx", 40]
    want, got = (
        logits(model, TOKENS, "--device", "ref"),
        logits(model, TOKENS, *flags, "--batch", batch, "--receipt", path),
    )
    assert abs(got - want).max() <= TOLERANCE * abs(want).max()
    receipt = json.loads(path.read_text())
    on_cpu = " ".join(step["name"] for step in receipt["steps"] if step["device"] == "cpu")
    assert "blk.3.ffn_down_exps" in on_cpu
    assert not any(name in on_cpu for name in ["blk.0.", "attn", "output"])
    # Both prepare, and then each of three mixtures at most takes a stage there and one back.
    assert receipt["submits"] // -(-len(TOKENS) // batch) <= 9
