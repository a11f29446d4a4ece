#!/usr/bin/env python3
"""Fail unless flowg's predictions for a quantized GGUF stay close to llama.cpp's for a dequantized F32 copy of it.

The measure is the mean KL divergence over 500 positions of prose, each with 512 or more tokens before it. It is taken
on the prefill path and on the decode path. The prose is by default from the Python language reference.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

CONTEXT = 1024
POSITIONS = 500
LIMIT = 0.006
# llama-perplexity clamps log-probabilities this far below the largest; such entries hold no information.
CLAMPED = 0


def run(*command: object) -> None:
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        sys.exit(f"{command[0]} ended with status {done.returncode}:\n{done.stderr[-2000:]}")


def read_reference(path: Path) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.bool_]]:
    """The tokens in a `--kl-divergence-base` file, log-probabilities from its middle on, and which are exact."""
    with path.open("rb") as file:
        magic = file.read(8)
        context, vocabulary, chunks = (int(number) for number in np.fromfile(file, "<i4", 3))
        if (magic, context, chunks) != (b"_logits_", CONTEXT, 1):
            sys.exit(f"{path}: not one chunk of {CONTEXT} tokens from llama-perplexity")
        tokens = np.fromfile(file, "<i4", context)
        row = np.dtype([("scale", "<f4"), ("floor", "<f4"), ("steps", "<u2", vocabulary + vocabulary % 2)])
        rows = np.fromfile(file, row, POSITIONS)
    steps = rows["steps"][:, :vocabulary]
    return tokens, rows["floor"][:, None] + rows["scale"][:, None] * steps.astype(np.float64), steps != CLAMPED


def log_softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--llama", type=Path, required=True, metavar="FOLDER", help="holds llama.cpp's programs")
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--text", type=Path, metavar="FILE", help=f"at least {2 * CONTEXT} tokens")
    args = parser.parse_args()

    passed = True
    with tempfile.TemporaryDirectory() as name:
        copy, prose, base, logits = (Path(name) / file for file in ("f32.gguf", "prose.txt", "base.bin", "logits.npy"))
        sections = (" ".join(topics[topic].split()) for topic in ("objects", "execmodel", "exceptions", "truth"))
        prose.write_bytes(args.text.read_bytes() if args.text else "\n\n".join(sections).encode())
        run(args.llama / "llama-quantize", "--allow-requantize", args.model, copy, "F32")
        exact = ["--device", "none", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
        sizes = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", 1]
        run(args.llama / "llama-perplexity", "-m", copy, "-f", prose, "--kl-divergence-base", base, *sizes, *exact)
        tokens, want, known = read_reference(base)

        ids = ",".join(str(token) for token in tokens[: CONTEXT // 2 + POSITIONS])
        for path, batch in (("prefill", CONTEXT), ("decode", 1)):
            run(
                args.flowg,
                "run",
                args.model,
                "--device",
                args.device,
                "--tokens",
                ids,
                "--logits",
                logits,
                "--batch",
                batch,
            )
            got = log_softmax(np.load(logits)[CONTEXT // 2 :].astype(np.float64))
            mean = float((known * np.exp(want) * (want - got)).sum(axis=1).mean())
            print(f"{args.model.name}, {path}: mean KL divergence {mean:.5f} (limit {LIMIT})", flush=True)
            passed &= mean <= LIMIT
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
