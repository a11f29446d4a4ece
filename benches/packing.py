#!/usr/bin/env python3
"""Time each weight encoding beside Q4_K, with random weights in Llama 3.2 1B's shapes, and print a Markdown table.

Every matrix of a model has the one encoding. Needs numpy.
"""

import argparse
import json
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from commands import output_of

WIDTH, HIDDEN, KEYS, ALIGNMENT = 2048, 8192, 512, 32


class Encoding(NamedTuple):
    number: int
    elements: int
    size: int
    # For some bytes of a block: the bits that stay random, and the others. They keep the weights finite and small.
    fixed: dict[int, tuple[int, int]]


def halves(*places: int, value: float) -> dict[int, tuple[int, int]]:
    return {place + i: (0, byte) for place in places for i, byte in enumerate(struct.pack("<e", value))}


ENCODINGS = {
    "Q4_K": Encoding(12, 256, 144, halves(0, value=8e-5) | halves(2, value=6e-4)),
    "IQ1_S": Encoding(19, 256, 50, halves(0, value=3e-3)),
    "IQ1_M": Encoding(29, 256, 56, {49: (15, 0), 51: (15, 0), 53: (15, 0xA0), 55: (15, 0x10)}),
    "IQ2_XXS": Encoding(16, 256, 66, halves(0, value=4e-4)),
    "IQ2_XS": Encoding(17, 256, 74, halves(0, value=4e-4)),
    "IQ2_S": Encoding(22, 256, 82, halves(0, value=4e-4)),
    "IQ3_XXS": Encoding(18, 256, 98, halves(0, value=2e-4)),
    "IQ3_S": Encoding(21, 256, 110, halves(0, value=2e-4)),
    "IQ4_XS": Encoding(23, 256, 136, halves(0, value=7e-5)),
    "TQ1_0": Encoding(34, 256, 54, halves(52, value=2e-2)),
    "TQ2_0": Encoding(35, 256, 66, halves(64, value=2e-2)),
    "Q1_0": Encoding(41, 128, 18, halves(0, value=2e-2)),
    "Q2_0": Encoding(42, 64, 18, halves(0, value=2e-2)),
    "MXFP4": Encoding(39, 32, 17, {0: (1, 120)}),
    "NVFP4": Encoding(40, 64, 36, dict.fromkeys(range(4), (7, 0))),
    "F8_E4M3": Encoding(43, 32, 32, dict.fromkeys(range(32), (0x8F, 0))),
    "Q8_0": Encoding(8, 32, 34, halves(0, value=3e-4)),
}


def text(string: str) -> bytes:
    return struct.pack("<Q", len(string)) + string.encode()


def entry(key: str, value: float | str) -> bytes:
    if isinstance(value, str):
        return text(key) + struct.pack("<I", 8) + text(value)
    return text(key) + (struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value))


def write(path: Path, encoding: Encoding, layers: int, vocabulary: int) -> None:
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (vocabulary, WIDTH), "output_norm": (WIDTH,)}
    rows = {"attn_q": WIDTH, "attn_k": KEYS, "attn_v": KEYS, "attn_output": WIDTH, "ffn_gate": HIDDEN, "ffn_up": HIDDEN}
    for layer in (f"blk.{index}" for index in range(layers)):
        shapes |= {f"{layer}.{name}": (count, WIDTH) for name, count in rows.items()}
        shapes |= {f"{layer}.ffn_down": (WIDTH, HIDDEN), f"{layer}.attn_norm": (WIDTH,), f"{layer}.ffn_norm": (WIDTH,)}
    settings = {"block_count": layers, "embedding_length": WIDTH, "feed_forward_length": HIDDEN, "context_length": 4096}
    heads = {"head_count": 32, "head_count_kv": 8, "layer_norm_rms_epsilon": 1e-5}
    entries = [entry("general.architecture", "llama"), entry("tokenizer.ggml.model", "no_vocab")]
    entries += [entry(f"llama.{key}", value) for key, value in settings.items()]
    entries += [entry(f"llama.attention.{key}", value) for key, value in heads.items()]

    # Every matrix is a beginning of the same blocks.
    count = max(vocabulary, HIDDEN) * WIDTH // encoding.elements
    blocks = np.random.default_rng(0).integers(0, 256, (count, encoding.size), np.uint8)
    for place, (kept, bits) in encoding.fixed.items():
        blocks[:, place] = blocks[:, place] & kept | bits
    header, tensors, offset = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(entries)) + b"".join(entries), [], 0
    for name, shape in shapes.items():
        is_norm = len(shape) == 1
        tensors.append(np.ones(shape, np.float32) if is_norm else blocks[: shape[0] * shape[1] // encoding.elements])
        description = len(shape), *shape[::-1], 0 if is_norm else encoding.number, offset
        header += text(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", *description)
        offset += tensors[-1].nbytes
    with path.open("wb") as file:
        file.write(header + bytes(-len(header) % ALIGNMENT))
        file.writelines(tensor.data for tensor in tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encodings", nargs="*", help=f"of {', '.join(ENCODINGS)}; all by default")
    parser.add_argument("--flowg", default="target/release/flowg")
    parser.add_argument("--device", action="append", help="may be given several times; vulkan by default")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("-p", type=int, default=0, help="the tokens of a prompt to time as well")
    parser.add_argument("-n", type=int, default=128)
    parser.add_argument("-r", type=int, default=3)
    args = parser.parse_args()
    print("| encoding | device | test | tokens/s | of Q4_K's | file, MB | device's memory over the file |")
    print("|---|---|---|--:|--:|--:|--:|")
    baseline: dict[tuple[str, str], float] = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        for name in dict.fromkeys(["Q4_K", *(args.encodings or ENCODINGS)]):
            write(path, ENCODINGS[name], args.layers, args.vocabulary)
            for device in args.device or ["vulkan"]:
                flags = ["--device", device, "-p", args.p, "-n", args.n, "-r", args.r, "--json"]
                report, size = json.loads(output_of(args.flowg, "bench", path, *flags)), path.stat().st_size
                for result in report["results"]:
                    test, speed = result["test"], result["per_second"]
                    ratio = speed / baseline.setdefault((device, test), speed)
                    figures = f"{speed:.1f} | {ratio:.2f} | {size / 1e6:.0f} | {report['device_bytes'] / size:.2f}"
                    print(f"| {name} | {device} | {test} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
