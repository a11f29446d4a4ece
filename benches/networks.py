#!/usr/bin/env python3
"""Time flowg beside PyTorch in a CUDA graph on the networks of zoo.py, and print a Markdown table of runs a second.

Both get their inputs from host memory and return f32 outputs to it. PyTorch holds the whole model in halves, and flowg
runs with `--precision f16`. PyTorch writes its output to pinned memory, has its images `channels_last`, and gets the
better of inputs staged through pinned memory or not. They take turns, and each figure is the median of all its samples.
Before timing, flowg's outputs are compared with PyTorch's in f32, as max|a - b| / max|a|; a network that differs is
left out, and the script fails. Needs CUDA, torch, torchvision, transformers and onnx.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from threading import Barrier, Lock
from typing import NamedTuple

import numpy as np
import torch
import zoo
from commands import output_of

TOLERANCE = 1e-2
Run = Callable[[], torch.Tensor]


class Race(NamedTuple):
    """One network at one batch, ready to be timed."""

    batch: int
    arguments: list[object]
    error: float
    peers: list[Run]


class Row(NamedTuple):
    network: str
    batch: int
    error: float
    peer: float
    ours: list[float]


def graph_runs(model: zoo.Network, inputs: zoo.Inputs) -> list[Run]:
    resident = [x.cuda() for x in inputs]
    for _ in range(3):
        model(*resident)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(*resident)
    staging, landing = [x.pin_memory() for x in inputs], result.cpu().pin_memory()

    def replay(pinned: bool) -> torch.Tensor:
        for there, stage, here in zip(resident, staging, inputs, strict=True):
            there.copy_(stage.copy_(here) if pinned else here, non_blocking=True)
        graph.replay()
        return landing.copy_(result)

    return [lambda: replay(False), lambda: replay(True)]


def prepare(args: argparse.Namespace, name: str, network: zoo.Network) -> list[Race]:
    file, checked = zoo.export(name, args.keep, network), []
    for batch in args.batches:
        inputs, folder = network.sample(batch), args.keep / f"{name}.{batch}"
        arguments: list[object] = [file, "--precision", "f16"]
        folder.mkdir(exist_ok=True)
        for number, x in enumerate(inputs):
            np.save(folder / f"{number}.npy", x.numpy())
            arguments += ["--input", folder / f"{number}.npy"]
        wanted, errors = network.cuda()(*[x.cuda() for x in inputs]).cpu().numpy(), []
        for device in args.devices:
            output_of(args.flowg, "run", *arguments, "--device", device, "--output-dir", folder / device)
            errors.append(np.abs(np.load(next((folder / device).iterdir())) - wanted).max() / np.abs(wanted).max())
        checked.append((batch, arguments, float(np.max(errors)), inputs))
    network.half()
    for parameter in (parameter for parameter in network.parameters() if parameter.dim() == 4):
        parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True
    return [Race(batch, arguments, error, graph_runs(network, inputs)) for batch, arguments, error, inputs in checked]


def milliseconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start)


def measure(args: argparse.Namespace, name: str, race: Race) -> Row:
    ours: list[list[float]] = [[] for _ in args.devices]
    theirs: list[list[float]] = [[] for _ in race.peers]
    for _ in range(args.rounds):
        for samples, device in zip(ours, args.devices, strict=True):
            report = output_of(args.flowg, "bench", *race.arguments, "--device", device, "-r", args.runs, "--json")
            samples += json.loads(report)["results"][0]["samples_ms"]
        for samples, run in zip(theirs, race.peers, strict=True):
            samples += [milliseconds(run) for _ in range(args.runs)]
    peer = 1000 / min(map(statistics.median, theirs))
    return Row(name, race.batch, race.error, peer, [1000 / statistics.median(samples) for samples in ours])


def work(args: argparse.Namespace, name: str, ready: Barrier, turn: Lock) -> list[Row]:
    """Networks are prepared side by side, and timed one at a time once all are ready."""
    torch.set_grad_enabled(False)
    torch.set_num_threads(4)
    torch.backends.cudnn.allow_tf32 = False
    try:
        races = prepare(args, name, network := zoo.NETWORKS[name]())
    except (SystemExit, RuntimeError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return []
    finally:
        ready.wait()
    for race in (race for race in races if not race.error <= TOLERANCE):
        print(f"{name}: at batch {race.batch} flowg differs by {race.error:.1e}", file=sys.stderr)
    with turn:
        rows = [measure(args, name, race) for race in races if race.error <= TOLERANCE]
    print(*rows, sep="\n", file=sys.stderr, flush=True)
    # The graphs read its weights.
    del network
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--devices", nargs="+", default=["vulkan", "cuda"])
    parser.add_argument("--networks", nargs="+", choices=zoo.NETWORKS, default=list(zoo.NETWORKS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=2, metavar="N", help="turns that each side takes")
    parser.add_argument("--runs", type=int, default=30, metavar="N", help="samples in a turn")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="networks that are prepared at once")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the ONNX files and inputs here")
    args, rows, processes = parser.parse_args(), [], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, processes.Manager() as manager:
        args.keep = args.keep or Path(scratch)
        args.keep.mkdir(parents=True, exist_ok=True)
        for first in range(0, len(args.networks), args.jobs):
            names = args.networks[first : first + args.jobs]
            shared = manager.Barrier(len(names)), manager.Lock()
            with processes.Pool(len(names)) as pool:
                rows += [
                    row for part in pool.starmap(work, [(args, name, *shared) for name in names], 1) for row in part
                ]

    print("| Network | Batch | PyTorch |", *(f"`{device}` | Ratio |" for device in args.devices), "Error |")
    print("|---|--:|--:|" + "--:|--:|" * len(args.devices) + "--:|")
    for batch in args.batches:
        own = [row for row in rows if row.batch == batch]
        for row in own:
            speeds = (f"{speed:,.0f} | {speed / row.peer:.2f} |" for speed in row.ours)
            print(f"| {row.network} | {batch} | {row.peer:,.0f} |", *speeds, f"{row.error:.0e} |")
        ratios = zip(*([speed / row.peer for speed in row.ours] for row in own), strict=True)
        print(
            f"| geometric mean | {batch} | |", *(f"| {statistics.geometric_mean(each):.2f} |" for each in ratios), "|"
        )
    sys.exit(len(rows) < len(args.networks) * len(args.batches))


if __name__ == "__main__":
    main()
