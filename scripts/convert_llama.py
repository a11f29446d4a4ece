#!/usr/bin/env python3
"""Convert a Llama checkpoint with SmolLM's byte-level BPE tokenizer from safetensors to GGUF."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import numpy as np
import safetensors
from numpy.typing import NDArray

GLOBAL_TENSORS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
LAYER_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
STORED_TYPES = {
    "F32": gguf.GGMLQuantizationType.F32,
    "F16": gguf.GGMLQuantizationType.F16,
    "BF16": gguf.GGMLQuantizationType.BF16,
}


def gguf_name(name: str) -> str:
    stem = name.removesuffix(".weight")
    if stem in GLOBAL_TENSORS:
        return f"{GLOBAL_TENSORS[stem]}.weight"
    if (layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", stem)) and layer[2] in LAYER_TENSORS:
        return f"blk.{layer[1]}.{LAYER_TENSORS[layer[2]]}.weight"
    sys.exit(f"tensor {name} is no part of a plain Llama model")


def tensors(folder: Path, head_width: int) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for file in sorted(folder.glob("*.safetensors")):
        for source, stored in sorted(safetensors.deserialize(file.read_bytes())):
            name = gguf_name(source)
            raw = np.frombuffer(stored["data"], np.uint8)
            values = gguf.dequantize(raw, STORED_TYPES[stored["dtype"]]).reshape(stored["shape"])
            if ".attn_q." in name or ".attn_k." in name:
                # The checkpoint pairs row i of a head with row i + width / 2 for the rotation; GGUF pairs neighbours.
                head, row = np.divmod(np.arange(len(values)), head_width)
                values = values[head * head_width + row // 2 + row % 2 * (head_width // 2)]
            yield name, values


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    stages = [stage["type"] for stage in (tokenizer["pre_tokenizer"] or {}).get("pretokenizers", [])]
    if stages != ["Digits", "ByteLevel"]:
        sys.exit(f"{folder}: the tokenizer does not split text as SmolLM's does")
    tokens = [""] * config["vocab_size"]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index] = text
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]

    writer.add_string("tokenizer.ggml.model", "gpt2")
    writer.add_string("tokenizer.ggml.pre", "smollm")
    writer.add_array("tokenizer.ggml.tokens", tokens)
    writer.add_array("tokenizer.ggml.token_type", [int(kind) for kind in kinds])
    writer.add_array("tokenizer.ggml.merges", merges)
    writer.add_uint32("tokenizer.ggml.bos_token_id", config["bos_token_id"])
    writer.add_uint32("tokenizer.ggml.eos_token_id", config["eos_token_id"])
    writer.add_bool("tokenizer.ggml.add_bos_token", False)
    if template := json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template"):
        writer.add_string("tokenizer.chat_template", template)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder, or OWNER/NAME on the Hugging Face hub")
    parser.add_argument("output", type=Path)
    parser.add_argument("--type", choices=["F32", "F16", "Q8_0"], default="Q8_0", help="the encoding of the matrices")
    args = parser.parse_args()
    folder = Path(args.checkpoint)
    if not folder.is_dir():
        # File by file, since not every mirror has the route that `snapshot_download` lists a repository by.
        for file in huggingface_hub.model_info(args.checkpoint).siblings or []:
            if re.fullmatch(r"(config|tokenizer|tokenizer_config)\.json|model.*\.safetensors", file.rfilename):
                folder = Path(huggingface_hub.hf_hub_download(args.checkpoint, file.rfilename)).parent
    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        sys.exit(f"{folder}: not a Llama model without rope scaling")

    partial = args.output.with_name(args.output.name + ".part")
    writer = gguf.GGUFWriter(partial, "llama")
    head_width = config["hidden_size"] // config["num_attention_heads"]
    for key, source in COUNTS.items():
        writer.add_uint32(f"llama.{key}", config[source])
    writer.add_uint32("llama.rope.dimension_count", head_width)
    writer.add_float32("llama.rope.freq_base", config["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    add_tokenizer(writer, folder, config)
    for name, values in tensors(folder, head_width):
        encoding = gguf.GGMLQuantizationType[args.type if values.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, encoding), raw_dtype=encoding)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(args.output)


if __name__ == "__main__":
    main()
