#!/usr/bin/env python3
"""Write tiny.gguf: a llama of one layer with random weights, small enough to keep."""

from pathlib import Path

import gguf
import numpy as np

WIDTH, VOCABULARY = 32, 256


def main() -> None:
    rng, writer = np.random.default_rng(1), gguf.GGUFWriter(Path(__file__).with_name("tiny.gguf"), "llama")
    sizes = {"context_length": 256, "embedding_length": WIDTH, "block_count": 1, "feed_forward_length": WIDTH}
    for key, size in (sizes | {"attention.head_count": 2}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    layer = {f"blk.0.{name}": WIDTH for name in "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()}
    for name, rows in ({"token_embd": VOCABULARY, "output": VOCABULARY} | layer).items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.25, (rows, WIDTH)).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
