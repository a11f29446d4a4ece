"""Models with a LoRA adapter against those into whose weights it was merged."""

import json

import gguf
import numpy as np
import pytest
from command import flowg, logits, refusal
from safetensors.numpy import save_file
from tiny import HEAD, checkpoint_tensors, weights, write_checkpoint, write_gguf

TOKENS, RANK, ALPHA = list(range(3, 93, 9)), 4, 6.0


def factors(tensors):
    """An A and a B for every matrix but the router."""
    rng, pairs = np.random.default_rng(3), {}
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and "gate_inp" not in name:
            *stack, rows, columns = tensor.shape
            pairs[name] = [
                rng.normal(0, 0.15, (*stack, *s)).astype(np.float32) for s in [(RANK, columns), (rows, RANK)]
            ]
    return pairs


def merged(tensors, pairs, scale=ALPHA / RANK):
    return tensors | {name: tensors[name] + np.float32(scale) * b @ a for name, (a, b) in pairs.items()}


def interleaved(name, rows):
    """As llama.cpp's converter leaves the queries and keys of a Llama."""
    if "attn_q." not in name and "attn_k." not in name:
        return rows
    return rows.reshape(-1, 2, HEAD // 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)


def write_gguf_adapter(path, pairs, architecture="llama", metadata=None):
    writer = gguf.GGUFWriter(path, architecture)
    usual = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": ALPHA}
    for key, value in (usual | (metadata or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (a, b) in pairs.items():
        a, b = (b, a.T) if name == "token_embd.weight" else (a, interleaved(name, b) if architecture == "llama" else b)
        writer.add_tensor(f"{name}.lora_a", np.ascontiguousarray(a))
        writer.add_tensor(f"{name}.lora_b", np.ascontiguousarray(b))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_peft(folder, pairs, **config):
    tensors = {}
    for which, letter in enumerate("AB"):
        for name, factor in checkpoint_tensors({name: pair[which] for name, pair in pairs.items()}).items():
            ending = f"lora_{letter}.weight"
            if "embed_tokens" in name:
                ending, factor = f"lora_embedding_{letter}", pairs["token_embd.weight"][1 - which].T
            tensors[f"base_model.model.{name.removesuffix('weight')}{ending}"] = np.ascontiguousarray(factor)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA} | config)
    )
    return folder


def assert_close(got, want, tolerance=5e-3):
    assert abs(got - want).max() <= tolerance * abs(want).max()


def test_either_kind_of_adapter_serves_either_kind_of_model(tmp_path):
    tensors = weights()
    pairs = factors(tensors)
    both = write_checkpoint(tmp_path / "merged", tensors=checkpoint_tensors(merged(tensors, pairs)))
    want, converted = logits(both, TOKENS, "--device", "ref"), {n: interleaved(n, t) for n, t in tensors.items()}
    adapters = [write_gguf_adapter(tmp_path / "lora.gguf", pairs), write_peft(tmp_path / "peft", pairs)]
    for model in [write_gguf(tmp_path / "model.gguf", tensors=converted), write_checkpoint(tmp_path / "model")]:
        for adapter in adapters:
            assert_close(logits(model, TOKENS, "--device", "cpu", "--lora", adapter), want)


def test_experts_take_adapters_and_several_add_up(tmp_path):
    tensors = weights("qwen3moe")
    pairs = factors(tensors)
    both = write_gguf(
        tmp_path / "merged.gguf", "qwen3moe", tensors=merged(tensors, pairs, ALPHA / RANK - 1 / RANK**0.5)
    )
    flags = ["--lora", write_gguf_adapter(tmp_path / "lora.gguf", pairs, "qwen3moe")]
    flags += [
        "--lora",
        write_peft(tmp_path / "peft", pairs, use_rslora=True, lora_alpha=-1) / "adapter_model.safetensors",
    ]
    model, want = write_gguf(tmp_path / "model.gguf", "qwen3moe"), logits(both, TOKENS, "--device", "ref")
    for device in ["cpu", "vulkan"]:
        assert_close(logits(model, TOKENS, "--device", device, *flags), want)


def test_a_tensor_that_is_cut_takes_its_part_and_stays_packed(tmp_path):
    tensors = weights("gpt2", layers=1)
    whole = np.concatenate([tensors.pop(f"blk.0.attn_{name}.weight") for name in "qkv"])
    gone = {f"blk.0.attn_{name}.weight": None for name in "qkv"}
    pairs = factors({"blk.0.attn_qkv.weight": whole})
    fused = tensors | gone | {"blk.0.attn_qkv.weight": whole}
    model = write_gguf(tmp_path / "model.gguf", "gpt2", tensors=fused, layers=1)
    want = logits(
        write_gguf(tmp_path / "both.gguf", "gpt2", tensors=merged(fused, pairs), layers=1), TOKENS, "--device", "ref"
    )
    flags = ["--lora", write_gguf_adapter(tmp_path / "lora.gguf", pairs, "gpt2"), "--quantize", "q8_0"]
    assert_close(logits(model, TOKENS, "--device", "cpu", *flags), want, 5e-2)
    assert '"blk.0.attn_k.weight" : f32[64, 64] codec' in flowg("compile", model, "--emit", "text", *flags)


def test_the_scale_of_a_matrix_does_not_reach_its_adapter(tmp_path):
    tensors, name = weights(), "blk.0.ffn_up.weight"
    pairs, scaled = factors({name: tensors[name]}), {name: 4 * tensors[name], "blk.0.ffn_up.scale": np.float32([0.25])}
    want = logits(write_gguf(tmp_path / "merged.gguf", tensors=merged(tensors, pairs)), TOKENS, "--device", "ref")
    model, adapter = (
        write_gguf(tmp_path / "model.gguf", tensors=scaled),
        write_gguf_adapter(tmp_path / "lora.gguf", pairs),
    )
    assert_close(logits(model, TOKENS, "--device", "ref", "--lora", adapter), want)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda at: write_gguf_adapter(at, factors(weights()), "qwen2"), 'another model, of the architecture "qwen2"'),
        (lambda at: write_gguf_adapter(at, factors(weights(layers=3))), 'no matrix "blk.2.'),
        (lambda at: write_peft(at, factors(weights(rows=50))), 'do not fit "output.weight"'),
        (lambda at: write_peft(at, factors(weights()), use_dora=True), "use_dora"),
        (lambda at: write_peft(at, factors(weights()), init_lora_weights="pissa"), "init_lora_weights"),
        (lambda at: write_gguf_adapter(at, {}, metadata={"adapter.alora.invocation_tokens": [1]}), "alora"),
        (write_gguf, "no LoRA adapter"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, write, cause):
    message = refusal("run", write_gguf(tmp_path / "model.gguf"), "-p", "a", "--lora", write(tmp_path / "other"))
    assert cause in message
    assert str(tmp_path / "other") in message
