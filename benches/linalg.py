#!/usr/bin/env python3
"""Time Lux's `linalg` beside SciPy, and print a Markdown table.

The two take turns, and a time is the median of those turns. Each of flowg's is one run of a loaded program, from host
to host, after a warm-up. Before timing, flowg's result must agree with SciPy's as far as that is unique.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy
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


def flowg(args: argparse.Namespace, *words: object) -> str:
    command = [args.flowg, *map(str, words), "--device", args.device]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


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
    ours, theirs = [], []
    for _ in range(args.repeats):
        report = json.loads(flowg(args, "bench", program, "--input", given, "-r", 1, "--json"))
        ours.append(report["results"][0]["median_ms"])
        start = time.perf_counter()
        job.peer(a)
        theirs.append((time.perf_counter() - start) * 1e3)
    return statistics.median(ours), statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--order", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    args = parser.parse_args()
    print(f"| job | type | flowg on {args.device}, ms | SciPy {scipy.__version__}, ms | speed |\n|---|---|---|---|---|")
    for dtype in args.types:
        for name in args.jobs:
            with tempfile.TemporaryDirectory() as folder:
                ours, theirs = measure(args, name, dtype, Path(folder))
            print(f"| {name} | {dtype} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
