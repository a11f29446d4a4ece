#!/usr/bin/env python3
"""Time `torch.compile(backend="flowg")` on the networks of zoo.py, and print a Markdown table.

A call is timed beside `flowg bench` on the program's .pt2 file, both from host inputs to host outputs. They take turns,
and each figure is the median of all its samples. The time to the first result, from the call of `torch.compile` on, is
set beside Inductor's; each is taken in a new process, with empty caches. Both results are first compared with eager
PyTorch's, as max|a - b| / max|a|. A network that differs, or that stays in PyTorch in part, is left out, and the script
fails. Needs the flowg package, torch, torchvision, transformers and a C++ compiler.
"""

import argparse
import json
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import torch
import zoo
from commands import output_of

TOLERANCE = 1e-2
CACHES = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME", "TMPDIR"]


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def first_result(
    args: argparse.Namespace, network: zoo.Network, inputs: zoo.Inputs, backend: str
) -> tuple[float, Callable[[], torch.Tensor]]:
    """The seconds that it took, and a function that makes a further call."""

    def call(model: Callable[..., torch.Tensor]) -> torch.Tensor:
        return model(*[x.to(args.device) for x in inputs]).cpu()

    options = {"precision": args.precision, "threads": args.threads} if backend == "flowg" else None
    wanted, warnings = call(network.to(args.device)), BufferingHandler(1000)
    logging.getLogger("flowg.dynamo").addHandler(warnings)
    start = time.perf_counter()
    compiled = torch.compile(network, backend=backend, fullgraph=True, options=options)
    got = call(compiled)
    elapsed, error = time.perf_counter() - start, float((got - wanted).abs().max() / wanted.abs().max())
    if not error <= TOLERANCE:
        raise RuntimeError(f"{backend} differs by {error:.1e}")
    if warnings.buffer:
        raise RuntimeError(warnings.buffer[0].getMessage())
    return elapsed, lambda: call(compiled)


def bench_command(args: argparse.Namespace, network: zoo.Network, inputs: zoo.Inputs, folder: Path) -> list[object]:
    torch.export.save(torch.export.export(network, tuple(x.to(args.device) for x in inputs)), folder / "model.pt2")
    command: list[object] = [args.flowg, "bench", folder / "model.pt2", "--device", args.device, "--json"]
    for number, x in enumerate(inputs):
        np.save(folder / f"{number}.npy", x.numpy())
        command += ["--input", folder / f"{number}.npy"]
    return command + ["--precision", args.precision, "--threads", args.threads, "-r", args.runs]


def measure(args: argparse.Namespace, name: str, backend: str, folder: Path) -> list[float]:
    """The seconds to the first result; for flowg also the milliseconds of a call, and of a run of `flowg bench`."""
    torch.set_grad_enabled(False)
    torch.set_num_threads(args.threads)
    torch._dynamo.config.allow_rnn = True
    network = zoo.NETWORKS[name]()
    inputs = network.sample(args.batch)
    first, call = first_result(args, network, inputs, backend)
    if backend != "flowg":
        return [first]
    command, calls, runs = bench_command(args, network, inputs, folder), [], []
    for _ in range(args.rounds):
        runs += json.loads(output_of(*command))["results"][0]["samples_ms"]
        # As `flowg bench` does, to bring a GPU to its clock.
        warm = time.perf_counter() + 0.4
        while time.perf_counter() < warm:
            call()
        calls += [1000 * seconds(call) for _ in range(args.runs)]
    return [first, statistics.median(calls), statistics.median(runs)]


def from_cold(args: argparse.Namespace, name: str, backend: str, scratch: str) -> list[float]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        os.environ.update(dict.fromkeys(CACHES, folder))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure, args, name, backend, Path(folder)).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--networks", nargs="+", choices=zoo.NETWORKS, default=["resnet50", "minilm", "gpt2"])
    parser.add_argument("--batch", type=int, default=1, metavar="N")
    parser.add_argument("--precision", default="f32", choices=["f32", "f16"], help="flowg's")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), metavar="N")
    parser.add_argument("--rounds", type=int, default=2, metavar="N", help="turns that each side takes")
    parser.add_argument("--runs", type=int, default=20, metavar="N", help="samples in a turn")
    parser.add_argument("--no-inductor", action="store_true", help="time only the calls")
    args, has_failed = parser.parse_args(), False

    print("| Network | A call, ms | `flowg bench`, ms | Ratio | First result, s | Inductor's, s | Times sooner |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.networks:
            try:
                first, call, run = from_cold(args, name, "flowg", scratch)
                (theirs,) = [float("nan")] if args.no_inductor else from_cold(args, name, "inductor", scratch)
            except (SystemExit, RuntimeError) as error:
                print(f"{name}: {error}", file=sys.stderr)
                has_failed = True
                continue
            calls = f"{call:.2f} | {run:.2f} | {call / run:.2f}"
            print(f"| {name} | {calls} | {first:.1f} | {theirs:.1f} | {theirs / first:.1f} |", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
