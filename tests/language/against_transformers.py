#!/usr/bin/env python3
"""Compares the logits of safetensors checkpoints with `transformers`: two trained ones, and small random ones."""

import argparse
import sys
import tempfile
from typing import Any

import numpy as np
import torch
import transformers
from command import SMOLLM2, logits

TEXT = "The lighthouse keeper counted 365 ships that year, and wrote each name in a green book: def log(ship): pass"
SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
}
GPT2_SIZES = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"]
STRETCH = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
RANDOM: list[tuple[str, dict[str, Any]]] = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_parameters": STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    ("mistral", {"sliding_window": 9}),
    ("mixtral", {"num_local_experts": 4}),
    ("qwen2", {"tie_word_embeddings": True}),
    ("qwen2", {"rope_parameters": STRETCH | {"rope_type": "yarn"}}),
    (
        "qwen2",
        {"rope_parameters": STRETCH | {"rope_type": "yarn", "truncate": False, "mscale": 2, "mscale_all_dim": 1}},
    ),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    ("ministral", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "head_dim": 16}),
    ("qwen3", {"head_dim": 32}),
    (
        "qwen3_moe",
        {
            "use_sliding_window": True,
            "sliding_window": 9,
            "num_experts": 8,
            "moe_intermediate_size": 32,
            "num_experts_per_tok": 2,
        },
    ),
    ("gpt2", {"n_inner": 80}),
    ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}),
]
# Of the largest logit. The cache is f16, and products with bf16 weights may round their operands.
TOLERANCE = 5e-3


def expected(name: str, tokens: list[int]) -> np.ndarray[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return np.asarray(model(torch.tensor([tokens])).logits[0].detach())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["cpu", "vulkan"])
    devices, failures = parser.parse_args().devices, 0
    transformers.logging.disable_progress_bar()

    def compare(label: str, model: str, tokens: list[int], want: np.ndarray[Any, Any]) -> None:
        nonlocal failures
        for device in devices:
            rows = [logits(model, tokens, "--device", device, "--batch", batch) for batch in (512, 1)]
            error = max(abs(got - want).max() for got in rows) / abs(want).max()
            failures += not error <= TOLERANCE
            print(f"{label:40} {device:8} {error:.1e} {'ok' if error <= TOLERANCE else 'WRONG'}", flush=True)

    for name in [SMOLLM2, "openai-community/gpt2"]:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
        compare(name, f"hf:{name}", tokens, expected(name, tokens))
    torch.manual_seed(1)
    for number, (kind, settings) in enumerate(RANDOM):
        sizes = {key: size for key, size in SIZES.items() if kind != "gpt2" or key in GPT2_SIZES}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **sizes, **settings)
        )
        for name, weights in model.named_parameters():
            weights.data.normal_(float("norm" in name), 0.15)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder, max_shard_size="200KB", save_original_format=number % 2 == 0)
            tokens = torch.randint(200, [40]).tolist()
            compare(f"{kind}, {next(iter(settings))}", folder, tokens, expected(folder, tokens))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
