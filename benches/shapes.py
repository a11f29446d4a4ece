#!/usr/bin/env python3
"""Write a GGUF file of random Q4_K and Q6_K weights in a published model's shapes, for timing. Needs numpy and gguf."""

import argparse
import math
from pathlib import Path

import gguf
import numpy as np

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
# Where a block keeps its f16 scales, and values for them that centre its weights and keep them small.
SCALES = {Q4_K: {0: 8e-5, 2: 6e-4}, Q6_K: {208: 1.5e-5}}
random = np.random.default_rng(0)


class Writer(gguf.GGUFWriter):
    def settings(self, values: dict[str, int | float]) -> None:
        for key, value in values.items():
            add = self.add_uint32 if isinstance(value, int) else self.add_float32
            add(f"{self.arch}.{key}", value)  # type: ignore[arg-type]

    def floats(self, name: str, *shape: int, mean: float = 1.0, deviation: float = 0.0) -> None:
        self.add_tensor(name, random.normal(mean, deviation, shape).astype(np.float32))

    def matrix(self, name: str, encoding: gguf.GGMLQuantizationType, *shape: int) -> None:
        elements, size = gguf.GGML_QUANT_SIZES[encoding]
        count = math.prod(shape) // elements * size
        blocks = random.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count].reshape(-1, size)
        for place, scale in SCALES[encoding].items():
            blocks[:, place : place + 2] = np.array([scale], np.float16).view(np.uint8)
        self.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=encoding)

    def ends(self, layers: int, width: int, vocabulary: int) -> None:
        self.settings({"block_count": layers, "embedding_length": width, "vocab_size": vocabulary})
        self.settings({"context_length": 32768, "attention.layer_norm_rms_epsilon": 1e-6})
        self.add_tokenizer_model("no_vocab")
        self.matrix("token_embd", Q4_K, vocabulary, width)
        self.matrix("output", Q6_K, vocabulary, width)
        self.floats("output_norm.weight", width)


def qwen3moe(file: Writer, layers: int) -> None:
    """Qwen3-30B-A3B, which has 48 layers."""
    width, heads, kv_heads, head, experts, hidden = 2048, 32, 4, 128, 128, 768
    file.ends(layers, width, 151_936)
    file.settings({"attention.head_count": heads, "attention.head_count_kv": kv_heads, "rope.freq_base": 1e6})
    file.settings({"attention.key_length": head, "attention.value_length": head, "feed_forward_length": 6144})
    file.settings({"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": hidden})
    for index in range(layers):
        layer, finer = f"blk.{index}", Q6_K if index % 2 else Q4_K
        for name, length in [("attn", width), ("ffn", width), ("attn_q", head), ("attn_k", head)]:
            file.floats(f"{layer}.{name}_norm.weight", length)
        file.matrix(f"{layer}.attn_q", Q4_K, heads * head, width)
        file.matrix(f"{layer}.attn_k", Q4_K, kv_heads * head, width)
        file.matrix(f"{layer}.attn_v", finer, kv_heads * head, width)
        file.matrix(f"{layer}.attn_output", Q4_K, width, heads * head)
        file.floats(f"{layer}.ffn_gate_inp.weight", experts, width, mean=0, deviation=0.02)
        file.matrix(f"{layer}.ffn_gate_exps", Q4_K, experts, hidden, width)
        file.matrix(f"{layer}.ffn_up_exps", Q4_K, experts, hidden, width)
        file.matrix(f"{layer}.ffn_down_exps", finer, experts, width, hidden)


def mamba2(file: Writer, layers: int) -> None:
    """Mamba-2 1.3B, which has 48 layers."""
    width, inner, heads, depth, taps = 2048, 4096, 64, 128, 4
    file.ends(layers, width, 50_288)
    file.settings(
        {"attention.head_count": heads, "feed_forward_length": 0, "ssm.group_count": 1, "ssm.conv_kernel": taps}
    )
    file.settings({"ssm.inner_size": inner, "ssm.state_size": depth, "ssm.time_step_rank": heads})
    for layer in (f"blk.{index}" for index in range(layers)):
        file.floats(f"{layer}.attn_norm.weight", width)
        file.matrix(f"{layer}.ssm_in", Q4_K, 2 * inner + 2 * depth + heads, width)
        file.floats(f"{layer}.ssm_conv1d.weight", inner + 2 * depth, taps, mean=0, deviation=0.3)
        file.floats(f"{layer}.ssm_conv1d.bias", inner + 2 * depth, mean=0)
        file.floats(f"{layer}.ssm_dt.bias", heads, mean=-3)
        file.floats(f"{layer}.ssm_a", heads, 1, mean=-1)
        file.floats(f"{layer}.ssm_d", heads, 1)
        file.floats(f"{layer}.ssm_norm.weight", 1, inner)
        file.matrix(f"{layer}.ssm_out", Q4_K, width, inner)


def main() -> None:
    shapes = {"qwen3moe": qwen3moe, "mamba2": mamba2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=shapes)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=48)
    args = parser.parse_args()
    partial = args.output.with_name(args.output.name + ".part")
    file = Writer(partial, args.architecture)
    shapes[args.architecture](file, args.layers)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    partial.replace(args.output)


if __name__ == "__main__":
    main()
