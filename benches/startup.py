#!/usr/bin/env python3
"""Time a whole command that loads a GGUF file and gives the logits after a short prompt, for flowg and llama.cpp.

The two take turns, after one run each that warms the file and pipeline caches.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from commands import output_of

TOKENS = 6


def seconds(command: list[object]) -> float:
    start = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, metavar="MODEL.gguf")
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PATH")
    parser.add_argument("--device", action="append", help="flowg's device; repeatable [default: auto]")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tokens = ",".join(map(str, range(TOKENS)))
        run: list[object] = [args.flowg, "run", args.model, "--tokens", tokens, "--logits", Path(folder) / "logits.npy"]
        commands = {f"flowg on {device}": [*run, "--device", device] for device in args.device or ["auto"]}
        commands["llama.cpp"] = [args.llama_bench, "-m", args.model, "-p", TOKENS, "-n", 0, "-r", 1, "--no-warmup"]
        turns = [{name: seconds(command) for name, command in commands.items()} for _ in range(6)][1:]
    for name in commands:
        print(f"{name}: {statistics.median(turn[name] for turn in turns):.2f} s")


if __name__ == "__main__":
    main()
