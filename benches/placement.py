#!/usr/bin/env python3
"""Time ten graphs of very different sizes on `cpu`, `vulkan` and `auto`, and print a Markdown table.

Needs what zoo.py needs.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from commands import output_of
from zoo import export

GRAPHS = {
    "add": '%x = input "x" : f32[N]\n%y = add(%x, %x)',
    "product": '%x = input "x" : f32[N, N]\n%y = matmul(%x, %x) transpose_b=false precision=exact',
    "softmax": '%x = input "x" : f32[N, 1000]\n%y = softmax(%x)',
    "sort": '%x = input "x" : f32[N]\n%y, %order = sort(%x) axis=0 descending=false',
}
SIZES = [("add", 16), ("add", 4_000_000), ("product", 32), ("product", 512), ("product", 2048), ("softmax", 8)]
SIZES += [("sort", 300), ("sort", 2_000_000)]


def jobs(folder: Path, models: list[Path]) -> Iterator[tuple[str, list[object]]]:
    for name, size in SIZES:
        path = folder / f"{name}.fgt"
        path.write_text(f'flowg 1\nsymbol N min=1\nfunction "main" {{\n{GRAPHS[name]}\noutput "y" %y\n}}\n')
        yield f"{name}, N = {size:,}", [path, "--dim", f"N={size}", "-r", 300 if size < 1000 else 15]
    yield "ResNet-50", [export("resnet50", folder), "--dim", "batch=1", "-r", 15]
    for model in models:
        yield f"{model.stem}, tg16", [model, "-p", 0, "-n", 16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*", metavar="MODEL.gguf", help="language models to add")
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    args = parser.parse_args()
    print("| graph | cpu, ms | vulkan, ms | auto, ms | its choice | choice to best |\n|---|--:|--:|--:|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for label, words in jobs(Path(folder), args.models):
            devices = ["cpu", "vulkan", "auto"]
            reports = [json.loads(output_of(args.flowg, "bench", *words, "--device", d, "--json")) for d in devices]
            cpu, gpu, auto = (report["results"][0]["median_ms"] for report in reports)
            choice = reports[2]["device"]
            # The same device is timed twice, and noise is no part of the choice.
            chosen = {"cpu": cpu, reports[1]["device"]: gpu}.get(choice, auto)
            print(
                f"| {label} | {cpu:.4f} | {gpu:.4f} | {auto:.4f} | {choice} | {chosen / min(cpu, gpu):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
