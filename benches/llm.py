#!/usr/bin/env python3
"""Time flowg beside llama.cpp's llama-bench on the same GGUF files, and print a Markdown table.

The two take turns. Each figure is the median of all its samples, and the peer gets the better of flash attention on
and off. Before a model is timed, the logits of its prefill and decode kernels are compared with those of flowg's `cpu`
device, as |a - b| / |a|. Needs numpy and gguf.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from commands import output_of

# Both sides round activations to 8 bits, and random weights amplify that, to 0.1 in 32 layers. Unrelated logits
# differ by 1.4.
TOLERANCE = 0.2


@dataclass
class Row:
    """One test of one model. Speeds are tokens per second."""

    model: str
    driver: str
    test: str
    depth: int
    flowg: float
    peer: float
    ratio: float
    flash_attention: bool
    flowg_samples: list[float]
    peer_samples: list[float]
    device: str
    peer_device: str
    device_bytes: int
    file_bytes: int
    from_cpu: float
    limit: float


def check_logits(args: argparse.Namespace, model: Path) -> float:
    tokens = ",".join(str(7 * index % 97) for index in range(args.checked))
    logits = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "logits.npy"
        for device, batch in [("cpu", args.checked), *product(args.device, [args.checked, 1])]:
            output_of(
                args.flowg, "run", model, "--device", device, "--tokens", tokens, "--logits", path, "--batch", batch
            )
            logits.append(np.load(path))
    error = max(float(np.linalg.norm(got - logits[0]) / np.linalg.norm(logits[0])) for got in logits[1:])
    if not error <= TOLERANCE:
        sys.exit(f"{model}: its logits differ from those of `cpu` by {error:.1e}, so there is nothing worth timing")
    return error


def limits(args: argparse.Namespace, model: Path, depth: int) -> dict[str, float]:
    """The tokens per second that the card's bandwidth allows a decoder, and its arithmetic a prompt."""
    reader = gguf.GGUFReader(model)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    layers = [tensor for name, tensor in tensors.items() if name.startswith("blk.")]
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    queries, keys = (sum(int(t.shape[1]) for t in layers if t.name.endswith(f"attn_{x}.weight")) for x in "qk")
    # The cache holds keys and values in f16.
    read = sum(int(tensor.n_bytes) for tensor in [*layers, head]) + 4 * keys * (depth + args.n / 2)
    operations = 2 * sum(int(tensor.n_elements) for tensor in layers) + 4 * queries * (depth + args.p / 2)
    return {f"tg{args.n}": 1e9 * args.bandwidth / read, f"pp{args.p}": 1e12 * args.tflops / operations}


def measure(args: argparse.Namespace, model: Path, depth: int, from_cpu: float) -> list[Row]:
    sizes = ["-p", args.p, "-n", args.n, "-r", args.repeats]
    ours: dict[tuple[str, str], list[float]] = defaultdict(list)
    theirs: dict[tuple[str, bool], list[float]] = defaultdict(list)
    reports: dict[str, Any] = {}
    peer_device = ""
    for _ in range(args.rounds):
        for device in args.device:
            reports[device] = json.loads(
                output_of(args.flowg, "bench", model, "--device", device, *sizes, "--depth", depth, "--json")
            )
            for result in reports[device]["results"]:
                ours[device, result["test"]] += [1000 * result["tokens"] / ms for ms in result["samples_ms"]]
        for result in json.loads(
            output_of(args.llama_bench, "-m", model, *sizes, "-d", depth, "-fa", args.flash_attention, "-o", "json")
        ):
            test = f"pp{result['n_prompt']}" if result["n_prompt"] else f"tg{result['n_gen']}"
            theirs[test, bool(result["flash_attn"])] += result["samples_ts"]
            peer_device = result["gpu_info"] or result["cpu_info"]

    rows, limit = [], limits(args, model, depth)
    for (device, test), samples in ours.items():
        speed, report = statistics.median(samples), reports[device]
        peer, flash = max(
            (statistics.median(theirs[test, flash]), flash) for flash in (False, True) if theirs[test, flash]
        )
        rows.append(
            Row(
                model=model.name,
                driver=device,
                test=test,
                depth=depth,
                flowg=speed,
                peer=peer,
                ratio=speed / peer,
                flash_attention=flash,
                flowg_samples=samples,
                peer_samples=theirs[test, flash],
                device=report["device_name"],
                peer_device=peer_device,
                device_bytes=report["device_bytes"],
                file_bytes=model.stat().st_size,
                from_cpu=from_cpu,
                limit=limit[test],
            )
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PATH")
    parser.add_argument("--device", action="append", help="flowg's device; repeatable [default: vulkan]")
    parser.add_argument("--flash-attention", choices=["0", "1", "0,1"], default="0,1", help="the peer's settings")
    parser.add_argument("-p", type=int, default=512, help="prompt tokens; 0 skips the test")
    parser.add_argument("-n", type=int, default=128, help="generated tokens; 0 skips the test")
    parser.add_argument("--depth", type=int, nargs="+", default=[0], help="tokens already in the context")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each program takes")
    parser.add_argument("--repeats", type=int, default=3, help="samples in a turn")
    parser.add_argument("--checked", type=int, default=512, help="tokens whose logits are compared")
    parser.add_argument("--bandwidth", type=float, default=2860, help="the card's GB/s [default: an H100's]")
    parser.add_argument("--tflops", type=float, default=989, help="the card's TFLOP/s in f16 [default: an H100's]")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    args = parser.parse_args()
    args.device = args.device or ["vulkan"]
    if min(args.rounds, args.repeats) < 1 or not (args.p or args.n):
        parser.error("nothing to measure")

    print(
        "| model | device | test | depth | flowg | llama.cpp | -fa | ratio | of the limit "
        "| file MiB | device MiB | from cpu |"
    )
    print("|---|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    rows: list[Row] = []
    for model in args.models:
        from_cpu = check_logits(args, model)
        for depth in args.depth:
            for row in measure(args, model, depth, from_cpu):
                rows.append(row)
                print(
                    f"| {row.model} | {row.driver} | {row.test} | {depth} | {row.flowg:,.1f} | {row.peer:,.1f} "
                    f"| {row.flash_attention:d} | {row.ratio:.2f} | {row.flowg / row.limit:.0%} "
                    f"| {row.file_bytes >> 20} | {row.device_bytes >> 20} | {from_cpu:.1e} |",
                    flush=True,
                )
        if args.json:
            partial = args.json.with_name(args.json.name + ".part")
            partial.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n")
            partial.replace(args.json)
    print(f"\nTokens per second. flowg ran on {rows[0].device}, llama.cpp on {rows[0].peer_device}.")


if __name__ == "__main__":
    main()
