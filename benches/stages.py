#!/usr/bin/env python3
"""Time examples/workloads beside PyTorch and DuckDB, and print a Markdown table.

Both sides hold their data where they compute. A time is the median of whole calls by the host's clock. Each peer first
gets flowg's data, and must give flowg's result. Where PyTorch has two usual ways, the faster counts.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
STEPS, LAYERS = 10, 4
Array = NDArray[Any]
Ways = dict[str, Callable[[], Any]]


@dataclass
class Job:
    """`setup` declares the state, of which the peer needs `data`. `work` is timed, and `peers` must give its value."""

    workload: str
    setup: str
    data: str
    work: str
    peers: Callable[[list[Array], str], Ways]
    flags: tuple[str, ...] = ()


def physics(data: list[Array], device: str) -> Ways:
    start, box = [torch.as_tensor(x, device=device) for x in data[:3]], int(data[3])
    weights = torch.tensor([box * box, box, 1], device=device)
    columns = torch.tensor(list(itertools.product((-1, 0, 1), (-1, 0, 1), (0,))), device=device)

    def settled(position: torch.Tensor, velocity: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cell = position.long().clamp(0, box - 1)
        keys, order = (cell * weights).sum(1).sort()
        position, velocity, near = position[order], velocity[order], cell[order, None] + columns
        row, depth = near[..., 0] * box * box + near[..., 1] * box, near[..., 2]
        first, end = (torch.searchsorted(keys, row + (depth + step).clamp(0, box)).ravel() for step in (-1, 2))
        counts = (end - first) * ((near >= 0) & (near < box)).all(-1).ravel()
        span = torch.repeat_interleave(counts)
        other = torch.arange(len(span), device=device) + (first + counts - counts.cumsum(0))[span]
        apart = position[span // 9] - position[other]
        square = (apart * apart).sum(1)
        push = torch.where((square < 1) & (square > 0), square.rsqrt() - 1, 0)
        force = torch.zeros_like(position).index_add_(0, span // 9, 500 * push[:, None] * apart)
        return position, velocity, force, 125 * (square * push * push).sum()

    def run() -> torch.Tensor:
        (position, velocity, force), energy = start, torch.zeros(())
        for _ in range(STEPS):
            velocity = velocity + 0.002 * force
            position = position + 0.004 * velocity
            velocity = torch.where((position < 0) | (position > box), -velocity, velocity)
            position, velocity, force, potential = settled(box - (box - position.abs()).abs(), velocity)
            velocity = velocity + 0.002 * force
            energy = potential + 0.5 * (velocity * velocity).sum()
        return energy

    return {"PyTorch": run}


def gnn(data: list[Array], device: str) -> Ways:
    sources, starts, features, weights = (torch.as_tensor(x, device=device) for x in data)
    degrees = starts.diff()
    targets, shape = torch.repeat_interleave(degrees), (len(features), len(features))
    links = torch.sparse_csr_tensor(starts, sources, torch.ones(len(sources), device=device), shape)

    def run(summed: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        h = features
        for _ in range(LAYERS):
            h = (summed(h) / (degrees + 1)[:, None] @ weights).relu()
        return torch.cat([h.mean(0), h.amax(0)])

    return {
        "PyTorch, index_add": lambda: run(lambda h: h.index_add(0, targets, h[sources])),
        "PyTorch, sparse CSR": lambda: run(lambda h: torch.addmm(h, links, h)),
    }


def dsp(data: list[Array], device: str) -> Ways:
    sound, response = (torch.as_tensor(x, device=device) for x in data)
    window = torch.hann_window(1024, device=device)

    def run() -> torch.Tensor:
        spectra = torch.stft(sound, 1024, 256, window=window, pad_mode="constant", return_complex=True)
        result = torch.istft(spectra * response[:513, None], 1024, 256, window=window, length=sound.shape[1])
        return result[:, 2048:2056]

    return {"PyTorch": run}


def query(name: str, column: int) -> Callable[[list[Array], str], Ways]:
    def peers(data: list[Array], _: str) -> Ways:
        sys.path.insert(0, str(ROOT / "tests/lux"))
        import duckdb
        import tpch

        database = duckdb.connect()
        database.register("given", dict(zip("kqpdtfsw", data, strict=False)))
        database.sql("""create table lineitem as select q::decimal(15, 2) as l_quantity,
            (p * 0.01)::decimal(15, 2) as l_extendedprice, (d * 0.01)::decimal(15, 2) as l_discount,
            (t * 0.01)::decimal(15, 2) as l_tax, ['A', 'N', 'R'][f + 1] as l_returnflag,
            ['F', 'O'][s + 1] as l_linestatus, date '1970-01-01' + w as l_shipdate
            from given""")
        return {f"DuckDB {duckdb.__version__}": lambda: tpch.columns(database, getattr(tpch, name))[column]}

    return peers


def jobs(scale: float) -> dict[str, Job]:
    box, nodes, rows = round(112 * scale ** (1 / 3)), round(1e6 * scale), round(6e7 * scale)
    world = f"state world = physics.prepared(physics.made_up({box}), {box})"
    graph = f"state graph = {{ let made = gnn.made_up({nodes}, {10 * nodes})\n"
    graph += "{...gnn.index(made), h: made.features, w: made.weights} }"
    sound = f"state sound = 0.3 * dsp.made_up(8, {round(scale * 2**13) * 256}, 48000)"
    table, size = f"each(database.scan(), |column| column[:{rows}])", (f"--set=rows={rows}",)
    return {
        "physics": Job(
            "physics",
            world,
            f"(world.position, world.velocity, world.force, {box})",
            f"physics.simulate(world, {box}, {STEPS}).energy",
            physics,
        ),
        "gnn": Job("gnn", graph, "graph", f"gnn.network(graph.h, graph, graph.w, {LAYERS}).readout", gnn),
        "dsp": Job(
            "dsp",
            f"{sound}\nstate result = zeros_like(sound)",
            "(sound, dsp.response(48000))",
            "result = dsp.equalized(sound, 48000)\nresult[:, 2048:2056]",
            dsp,
        ),
        "q1": Job("database", "", table, "database.q1(database.scan()).sum_charge", query("Q1", 5), size),
        "q6": Job("database", "", table, "database.q6(database.scan())", query("Q6", 0), size),
    }


def timed(way: Callable[[], Any], repeats: int) -> tuple[float, Array]:
    samples = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = np.array(way().tolist())
        samples.append((time.perf_counter() - start) * 1e3)
    return statistics.median(samples[1:]), result


def measure(args: argparse.Namespace, job: Job, folder: Path) -> str:
    def flowg(command: str, body: str, *flags: object) -> str:
        source = f'import {job.workload} from "{ROOT}/examples/workloads/{job.workload}.lux"'
        (folder / "job.lux").write_text(f"{source}\n{job.setup}\nfn main() {{\n{body}\n}}\n")
        words = [args.flowg, command, folder / "job.lux", "--device", args.device, *job.flags, *flags]
        return subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, text=True, check=True).stdout

    def milliseconds(*flags: str) -> float:
        return float(
            json.loads(flowg("bench", job.work, "-r", args.repeats, "--json", *flags))["results"][0]["median_ms"]
        )

    ours, plain = milliseconds(), milliseconds("--unregulated")
    if args.profile:
        milliseconds("--profile")
    if args.alone:
        return f"{ours:.3g} | {plain:.3g} | | |"
    flowg("run", f"let data = {job.data}\nlet value = {{\n{job.work}\n}}\n(value, data)", "--output-dir", folder)
    value, *data = (np.load(folder / f"output_{at}.npy") for at in range(len(list(folder.glob("*.npy")))))
    times = {}
    for name, way in job.peers(data, "cpu" if args.device == "cpu" else "cuda").items():
        times[name], result = timed(way, args.repeats)
        np.testing.assert_allclose(value, result, rtol=0, atol=1e-4 * abs(result).max())
    listed = "; ".join(f"{name}: {theirs:.3g}" for name, theirs in times.items())
    return f"{ours:.3g} | {plain:.3g} | {listed} | {min(times.values()) / ours:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--scale", type=float, default=1, help="1 is 10^6 particles, 10^7 edges and 6 * 10^7 rows")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--jobs", nargs="+", choices=jobs(1), default=list(jobs(1)))
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--profile", action="store_true", help="also print the time of each of flowg's dispatches")
    args = parser.parse_args()
    print("| job | flowg, ms | unregulated, ms | peer, ms | speed |\n|---|---|---|---|---|")
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {measure(args, jobs(args.scale)[name], Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
