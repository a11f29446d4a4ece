#!/usr/bin/env python3
"""Time many sequences at once, in turns with llama.cpp's llama-batched-bench, and print a Markdown table.

Each sequence reads its own prompt and then generates. The peer gets the better of flash attention on and off.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import median

from commands import output_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--peer", default="llama-batched-bench", metavar="PATH")
    parser.add_argument("--device", action="append", help="flowg's device; repeatable [default: vulkan]")
    parser.add_argument("--sequences", type=int, nargs="+", default=[16])
    parser.add_argument("-p", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("-n", type=int, default=64, help="tokens that each sequence generates")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--flash-attention", nargs="+", choices=["on", "off"], default=["on", "off"])
    args = parser.parse_args()
    tokens = [args.p, args.n, args.p + args.n]

    def speeds(count: int, prompts: list[float], generation: list[float]) -> list[float]:
        seconds = [median(prompts), median(generation), median(prompts) + median(generation)]
        return [count * each / time for each, time in zip(tokens, seconds, strict=True)]

    def ours(model: Path, count: int, device: str) -> list[float]:
        sizes = ["--sequences", count, "-p", args.p, "-n", args.n, "-r", args.repeats]
        report = json.loads(output_of(args.flowg, "bench", model, "--device", device, *sizes, "--json"))
        return speeds(count, *([ms / 1e3 for ms in result["samples_ms"]] for result in report["results"]))

    def peer(model: Path, count: int, flash: str) -> list[float]:
        # Its first run, which compiles pipelines, is left out.
        runs = ",".join([str(count)] * (args.repeats + 1))
        sizes = ["-npp", args.p, "-ntg", args.n, "-npl", runs, "-c", count * (tokens[2] + 64)]
        text = output_of(args.peer, "-m", model, "-ngl", 999, "-fa", flash, *sizes, "--output-format", "jsonl")
        rows = [json.loads(line) for line in text.splitlines() if line.startswith("{")][1:]
        return speeds(count, [row["t_pp"] for row in rows], [row["t_tg"] for row in rows])

    print("| model | sequences | device | test | flowg | llama.cpp | ratio |\n|---|--:|---|---|--:|--:|--:|")
    for model, count in product(args.models, args.sequences):
        theirs = list(map(max, zip(*(peer(model, count, flash) for flash in args.flash_attention), strict=True)))
        for device in args.device or ["vulkan"]:
            tests = ["prompts", "generation", "total"]
            for test, own, other in zip(tests, ours(model, count, device), theirs, strict=True):
                figures = f"{own:,.0f} | {other:,.0f} | {own / other:.2f}"
                print(f"| {model.name} | {count} | {device} | {test} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
