#!/usr/bin/env python3
"""Time Lux's `linalg` beside SciPy (device cpu) or CuPy (a GPU), and print a Markdown table.

The two take turns, and a time is the median of those turns. Each is one run from host to host,
after a warm-up. Before timing, flowg's result must agree with SciPy's as far as that is unique.
"""

import argparse
import importlib
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from arrays import flowg
from commands import milliseconds
from numpy.typing import NDArray
from scipy import linalg

Array = NDArray[Any]
TYPES = {"f32": np.float32, "f64": np.float64}


@dataclass
class Job:
    """An expression of the matrix `a`, and SciPy's way."""

    lux: str
    peer: Callable[[Array], Sequence[Array]]
    # What must be equal in two right results, from the matrix and a result.
    invariants: Callable[..., Sequence[Array]]
    is_positive: bool = False


JOBS = {
    "solve": Job("linalg.solve(a, sum(a, 1))", lambda a: [linalg.solve(a, a.sum(1))], lambda a, x: [a @ x]),
    "cholesky": Job("linalg.cholesky(a)", lambda a: [linalg.cholesky(a, lower=True)], lambda _, low: [low], True),
    "qr": Job("linalg.qr(a)", linalg.qr, lambda _, q, r: [q @ r, q.T @ q, np.tril(r, -1) + np.eye(len(r))]),
    "eigh": Job(
        "linalg.eigh(a)", lambda a: linalg.eigh(a, driver="evd"), lambda _, w, v: [w, v * w @ v.T, v.T @ v], True
    ),
    "svd": Job("linalg.svd(a)", linalg.svd, lambda _, u, s, vt: [s, u * s @ vt, u.T @ u, vt @ vt.T]),
}


def in_cupy(name: str, a: Array) -> Sequence[Array]:
    cupy = importlib.import_module("cupy")
    matrix = cupy.asarray(a)
    results = getattr(cupy.linalg, name)(matrix, *[matrix.sum(1)] if name == "solve" else [])
    return [result.get() for result in (results if isinstance(results, tuple) else [results])]


def check(name: str, a: Array, ours: Sequence[Array]) -> None:
    job, bound = JOBS[name], 10 * len(a) * np.finfo(a.dtype).eps
    for own, other in zip(job.invariants(a, *ours), job.invariants(a, *job.peer(a)), strict=True):
        if not np.linalg.norm(own - other) <= bound * np.linalg.norm(other):
            sys.exit(f"{name}: the results differ")


def measure(args: argparse.Namespace, name: str, dtype: str, folder: Path) -> tuple[float, float]:
    job, order = JOBS[name], args.order
    a = np.random.default_rng(0).normal(size=(order, order))
    a = (a @ a.T / order + np.eye(order) if job.is_positive else a).astype(TYPES[dtype])
    np.save(given := folder / "a.npy", a)
    (program := folder / "job.lux").write_text(f"import linalg\nfn main(a: {dtype}[N, N]) {{ {job.lux} }}")
    flowg(args, "run", program, "--input", given, "--output-dir", folder)
    check(name, a, [np.load(path) for path in sorted(folder.glob("output_*.npy"))])
    ours, theirs, flags = [], [], ["--profile"] * args.profile
    for _ in range(args.repeats):
        report = json.loads(flowg(args, "bench", program, "--input", given, "-r", 1, "--json", *flags))
        ours.append(report["results"][0]["median_ms"])
        theirs += milliseconds(lambda: job.peer(a) if args.device == "cpu" else in_cupy(name, a), 1)
    return statistics.median(ours), statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--order", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--profile", action="store_true", help="also print the time of each of flowg's dispatches")
    args = parser.parse_args()
    peer = "SciPy" if args.device == "cpu" else "CuPy"
    print(f"| job | type | flowg on {args.device}, ms | {peer}, ms | speed |\n|---|---|---|---|---|")
    for dtype in args.types:
        for name in args.jobs:
            with tempfile.TemporaryDirectory() as folder:
                ours, theirs = measure(args, name, dtype, Path(folder))
            print(f"| {name} | {dtype} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
