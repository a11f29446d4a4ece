#!/usr/bin/env python3
"""Time many sequences at once, in turns with llama.cpp's llama-batched-bench, and print a Markdown table.

Each sequence reads its own prompt and then generates. The peer gets the better of flash attention on and off.
"""

import argparse
import json
from pathlib import Path
from statistics import median

from commands import output_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--peer", default="llama-batched-bench", metavar="PATH")
    parser.add_argument("--device", default="vulkan", help="flowg's device")
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("-p", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("-n", type=int, default=64, help="tokens that each sequence generates")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--flash-attention", nargs="+", choices=["on", "off"], default=["on", "off"])
    args = parser.parse_args()
    count, tokens = args.sequences, [args.p, args.n, args.p + args.n]

    def speeds(prompts: list[float], generation: list[float]) -> list[float]:
        seconds = [median(prompts), median(generation), median(prompts) + median(generation)]
        return [count * each / time for each, time in zip(tokens, seconds, strict=True)]

    def peer(model: Path, flash: str) -> list[float]:
        # Its first run, which compiles pipelines, is left out.
        runs = ",".join([str(count)] * (args.repeats + 1))
        sizes = ["-npp", args.p, "-ntg", args.n, "-npl", runs, "-c", count * (tokens[2] + 64)]
        text = output_of(args.peer, "-m", model, "-ngl", 999, "-fa", flash, *sizes, "--output-format", "jsonl")
        rows = [json.loads(line) for line in text.splitlines() if line.startswith("{")][1:]
        return speeds([row["t_pp"] for row in rows], [row["t_tg"] for row in rows])

    print("| model | test | flowg | llama.cpp | ratio |\n|---|---|--:|--:|--:|")
    for model in args.models:
        sizes = ["--sequences", count, "-p", args.p, "-n", args.n, "-r", args.repeats]
        report = json.loads(output_of(args.flowg, "bench", model, "--device", args.device, *sizes, "--json"))
        ours = speeds(*([ms / 1e3 for ms in result["samples_ms"]] for result in report["results"]))
        theirs = map(max, zip(*(peer(model, flash) for flash in args.flash_attention), strict=True))
        for test, own, other in zip(["prompts", "generation", "total"], ours, theirs, strict=True):
            print(f"| {model.name} | {test} | {own:,.0f} | {other:,.0f} | {own / other:.2f} |", flush=True)


if __name__ == "__main__":
    main()
