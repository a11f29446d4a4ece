#!/usr/bin/env python3
"""Time joins and groupings of Lux's `table` beside Polars, and print a Markdown table.

The two take turns, and a time is the median of those turns. Each of flowg's is one run of a loaded program, from host
to host, after a warm-up. Before timing, flowg's rows must be those of Polars, in the same order. Polars is timed
with that order and without any, and the faster counts.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import arrays
import numpy as np
import polars as pl
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]
# How many more runs tell the processor time of one, which loading would hide.
EXTRA_RUNS = 3

GROUPING = """import table
fn main(key: i64[N], value: f64[N]) {
    let groups = table.group_by({key, value}, "key")
    (groups.keys.key, groups.count, groups.sum(value))
}"""
JOIN = """import table
fn main(key: i64[N], value: f64[N], id: i64[M], rate: f64[M]) {
    let rows = table.join({key, value}, {key: id, rate}, "key")
    (rows.key, rows.value, rows.rate)
}"""


def grouping(columns: Columns, is_ordered: bool) -> Callable[[], pl.DataFrame]:
    groups = pl.DataFrame(columns).group_by("key")
    totals = [pl.len(), pl.col("value").sum()]
    return lambda: groups.agg(totals).sort("key") if is_ordered else groups.agg(totals)


def join(columns: Columns, is_ordered: bool) -> Callable[[], pl.DataFrame]:
    left = pl.DataFrame({"key": columns["key"], "value": columns["value"]})
    right = pl.DataFrame({"key": columns["id"], "rate": columns["rate"]})
    return lambda: left.join(right, on="key", maintain_order="left" if is_ordered else "none")


@dataclass
class Job:
    """A program and Polars's way, for so many different keys, which are consecutive or else any of 62 bits."""

    lux: str
    peer: Callable[[Columns, bool], Callable[[], pl.DataFrame]]
    keys: int
    is_sparse: bool = False

    def columns(self, rows: int) -> Columns:
        rng = np.random.default_rng(0)
        ids = rng.choice(1 << 62, self.keys, replace=False) if self.is_sparse else rng.permutation(self.keys)
        left = {"key": ids[rng.integers(self.keys, size=rows)], "value": rng.random(rows)}
        kept = self.keys * 9 // 10
        return left | ({"id": ids[:kept], "rate": rng.random(kept)} if self.lux == JOIN else {})


JOBS = {
    "group-few": Job(GROUPING, grouping, 1000),
    "group-many": Job(GROUPING, grouping, 1_000_000),
    "group-sparse": Job(GROUPING, grouping, 1_000_000, is_sparse=True),
    "join": Job(JOIN, join, 1_000_000),
    "join-sparse": Job(JOIN, join, 1_000_000, is_sparse=True),
}


def flowg(args: argparse.Namespace, *words: object) -> tuple[str, float]:
    """What a command prints, and the milliseconds of processor time that it takes."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    printed = arrays.flowg(args, *words)
    return printed, (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) * 1e3


def timed(peer: Callable[[], object]) -> tuple[float, float]:
    """Milliseconds of wall time and of processor time."""
    wall, processor = time.perf_counter(), time.process_time()
    peer()
    return (time.perf_counter() - wall) * 1e3, (time.process_time() - processor) * 1e3


def check(name: str, ours: list[NDArray[Any]], theirs: pl.DataFrame) -> None:
    for own, other in zip(ours, (column.to_numpy() for column in theirs), strict=True):
        is_float = own.dtype.kind == "f"
        if own.shape != other.shape or not (np.allclose(own, other, 1e-12, 0) if is_float else (own == other).all()):
            sys.exit(f"{name}: the results differ")


def measure(args: argparse.Namespace, name: str, folder: Path) -> list[float]:
    """The wall time of flowg and of Polars, and then their processor time."""
    columns: dict[str, Any] = JOBS[name].columns(args.rows)
    ordered, unordered = (JOBS[name].peer(columns, is_ordered) for is_ordered in (True, False))
    np.savez(given := folder / "columns.npz", **columns)
    (program := folder / "job.lux").write_text(JOBS[name].lux)
    flowg(args, "run", program, "--input", given, "--output-dir", folder)
    check(name, [np.load(path) for path in sorted(folder.glob("output_*.npy"))], ordered())
    unordered()
    turns = []
    for _ in range(args.repeats):
        _, of_one = flowg(args, "bench", program, "--input", given, "-r", 1, "--json")
        report, of_more = flowg(args, "bench", program, "--input", given, "-r", 1 + EXTRA_RUNS, "--json")
        wall, processor = map(min, zip(timed(ordered), timed(unordered), strict=True))
        ours = json.loads(report)["results"][0]["median_ms"]
        turns.append([ours, wall, (of_more - of_one) / EXTRA_RUNS, processor])
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    print(f"| job | flowg on {args.device}, ms | Polars {pl.__version__}, ms | speed | processor ms | Polars | speed |")
    print("|---|---|---|---|---|---|---|")
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            times = measure(args, name, Path(folder))
        cells = [f"{ours:.0f} | {theirs:.0f} | {theirs / ours:.2f}" for ours, theirs in (times[:2], times[2:])]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
