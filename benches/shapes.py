#!/usr/bin/env python3
"""Write a GGUF file of random quantized weights in a published model's shapes, for timing. Needs numpy and gguf."""

import argparse
import math
from pathlib import Path

import gguf
import numpy as np

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
Q8_0, MXFP4 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.MXFP4
# Where a block keeps its f16 scales, and values for them that centre its weights and keep them small.
SCALES = {Q4_K: {0: 8e-5, 2: 6e-4}, Q6_K: {208: 1.5e-5}, Q8_0: {0: 2.7e-4}, MXFP4: {}}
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
        if encoding == MXFP4:
            blocks[:, 0] = 120
        self.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=encoding)

    def ends(self, layers: int, width: int, vocabulary: int, head: gguf.GGMLQuantizationType | None = Q6_K) -> None:
        """Without a `head`, the embedding serves as one."""
        self.settings({"block_count": layers, "embedding_length": width, "vocab_size": vocabulary})
        self.settings({"context_length": 32768, "attention.layer_norm_rms_epsilon": 1e-6})
        self.add_tokenizer_model("no_vocab")
        self.matrix("token_embd", {Q6_K: Q4_K, None: Q6_K}.get(head, Q8_0), vocabulary, width)
        if head is not None:
            self.matrix("output", head, vocabulary, width)
        self.floats("output_norm.weight", width)

    def gated(self, layer: str, finer: gguf.GGMLQuantizationType, width: int, hidden: int) -> None:
        self.matrix(f"{layer}.ffn_gate", Q4_K, hidden, width)
        self.matrix(f"{layer}.ffn_up", Q4_K, hidden, width)
        self.matrix(f"{layer}.ffn_down", finer, width, hidden)


def qwen3moe(file: Writer, layers: int) -> None:
    """Qwen3-30B-A3B."""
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
    """Mamba-2 1.3B."""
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


def qwen35(file: Writer, layers: int) -> None:
    """Qwen3.5-9B."""
    width, hidden, heads, kv_heads, head = 4096, 12288, 16, 4, 256
    inner, key_heads, value_heads, depth, taps = 4096, 16, 32, 128, 4
    channels = inner + 2 * key_heads * depth
    file.ends(layers, width, 248_320)
    file.settings({"attention.head_count": heads, "attention.head_count_kv": kv_heads, "rope.freq_base": 1e7})
    file.settings({"attention.key_length": head, "attention.value_length": head, "feed_forward_length": hidden})
    file.settings({"ssm.inner_size": inner, "ssm.state_size": depth, "ssm.time_step_rank": value_heads})
    file.settings({"ssm.group_count": key_heads, "ssm.conv_kernel": taps, "rope.dimension_count": 64})
    file.add_rope_dimension_sections([11, 11, 10, 0])
    for index in range(layers):
        layer, finer = f"blk.{index}", Q6_K if index % 2 else Q4_K
        file.floats(f"{layer}.attn_norm.weight", width)
        file.floats(f"{layer}.post_attention_norm.weight", width)
        file.gated(layer, finer, width, hidden)
        if index % 4 == 3:
            file.matrix(f"{layer}.attn_q", Q4_K, 2 * heads * head, width)
            file.matrix(f"{layer}.attn_k", Q4_K, kv_heads * head, width)
            file.matrix(f"{layer}.attn_v", finer, kv_heads * head, width)
            file.matrix(f"{layer}.attn_output", Q4_K, width, heads * head)
            file.floats(f"{layer}.attn_q_norm.weight", head)
            file.floats(f"{layer}.attn_k_norm.weight", head)
            continue
        file.matrix(f"{layer}.attn_qkv", finer, channels, width)
        for name, rows in [("attn_gate", inner), ("ssm_beta", value_heads), ("ssm_alpha", value_heads)]:
            file.matrix(f"{layer}.{name}", Q4_K, rows, width)
        file.floats(f"{layer}.ssm_conv1d.weight", channels, taps, mean=0, deviation=0.3)
        file.floats(f"{layer}.ssm_dt.bias", value_heads, mean=-3)
        file.floats(f"{layer}.ssm_a", value_heads, mean=-1)
        file.floats(f"{layer}.ssm_norm.weight", depth)
        file.matrix(f"{layer}.ssm_out", Q4_K, width, inner)


def gpt_oss(file: Writer, layers: int) -> None:
    """gpt-oss-20b."""
    width, heads, kv_heads, head, experts = 2880, 64, 8, 64, 32
    file.ends(layers, width, 201_088, Q8_0)
    file.settings({"attention.head_count": heads, "attention.head_count_kv": kv_heads, "rope.freq_base": 1.5e5})
    file.settings({"attention.key_length": head, "attention.value_length": head, "attention.sliding_window": 128})
    file.settings({"expert_count": experts, "expert_used_count": 4})
    file.settings({"expert_feed_forward_length": width, "feed_forward_length": width})
    for layer in (f"blk.{index}" for index in range(layers)):
        file.floats(f"{layer}.attn_norm.weight", width)
        file.floats(f"{layer}.post_attention_norm.weight", width)
        file.floats(f"{layer}.attn_sinks.weight", heads)
        shapes = {"q": (heads * head, width), "k": (kv_heads * head, width), "v": (kv_heads * head, width)}
        for name, shape in (shapes | {"output": (width, heads * head)}).items():
            file.matrix(f"{layer}.attn_{name}", Q8_0, *shape)
            file.floats(f"{layer}.attn_{name}.bias", shape[0], mean=0)
        file.floats(f"{layer}.ffn_gate_inp.weight", experts, width, mean=0, deviation=0.02)
        file.floats(f"{layer}.ffn_gate_inp.bias", experts, mean=0)
        for name in ["gate", "up", "down"]:
            file.matrix(f"{layer}.ffn_{name}_exps", MXFP4, experts, width, width)
            file.floats(f"{layer}.ffn_{name}_exps.bias", experts, width, mean=0)


def gemma4(file: Writer, layers: int) -> None:
    """Gemma 4 E4B, which has 8 billion weights with its embeddings."""
    width, hidden, heads, kv_heads, own, vocabulary = 2560, 10240, 8, 2, 256, 262_144
    slides = [index % 6 != 5 for index in range(layers)]
    file.ends(layers, width, vocabulary, None)
    file.settings({"attention.head_count": heads, "attention.head_count_kv": kv_heads, "feed_forward_length": hidden})
    file.settings({"attention.sliding_window": 512, "attention.shared_kv_layers": max(layers - 24, 0)})
    file.settings({"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "embedding_length_per_layer_input": own})
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"]:
        file.settings({key: 512, f"{key}_swa": 256})
    file.add_sliding_window_pattern(slides)
    file.floats("rope_freqs.weight", 256)
    file.matrix("per_layer_token_embd", Q6_K, vocabulary, layers * own)
    file.matrix("per_layer_model_proj", Q4_K, layers * own, width)
    file.floats("per_layer_proj_norm.weight", own)
    for index in range(layers):
        layer, finer, head = f"blk.{index}", Q6_K if index % 2 else Q4_K, 256 if slides[index] else 512
        for name in ["attn", "ffn", "post_attention", "post_ffw", "post"]:
            file.floats(f"{layer}.{name}_norm.weight", width)
        file.floats(f"{layer}.attn_q_norm.weight", head, mean=0.25)
        file.floats(f"{layer}.attn_k_norm.weight", head, mean=0.25)
        file.floats(f"{layer}.layer_output_scale.weight", 1)
        file.matrix(f"{layer}.attn_q", Q4_K, heads * head, width)
        file.matrix(f"{layer}.attn_k", Q4_K, kv_heads * head, width)
        file.matrix(f"{layer}.attn_v", finer, kv_heads * head, width)
        file.matrix(f"{layer}.attn_output", Q4_K, width, heads * head)
        file.matrix(f"{layer}.inp_gate", Q4_K, own, width)
        file.matrix(f"{layer}.proj", Q4_K, width, own)
        file.gated(layer, finer, width, hidden)


# Each with the layers of the published model.
SHAPES = {
    "qwen3moe": (qwen3moe, 48),
    "mamba2": (mamba2, 48),
    "qwen35": (qwen35, 32),
    "gpt-oss": (gpt_oss, 24),
    "gemma4": (gemma4, 42),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=SHAPES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, help="[default: the published model's]")
    args = parser.parse_args()
    partial = args.output.with_name(args.output.name + ".part")
    file, (write, layers) = Writer(partial, args.architecture), SHAPES[args.architecture]
    write(file, args.layers or layers)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    partial.replace(args.output)


if __name__ == "__main__":
    main()
