#!/usr/bin/env python3
"""Time whole-array jobs beside NumPy (device cpu) or CuPy (a GPU), and print a Markdown table.

Both sides hold their operands and results on the device. A time is the median of whole calls by the host's clock, until
the device has finished. Before timing, every element of flowg's result is compared with the peer's, on the same data.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from commands import milliseconds

BINS = 256
Job = Callable[[Any, Any, Any], Any]

# Each job's nodes from %x and %y to %r, with `~name` for a constant vector; the type of %r; and the peer's way.
JOBS: dict[str, tuple[str, str, Job]] = {
    "chain": (
        "%xx = mul(%x, %x); %yy = mul(%y, %y); %s = add(%xx, %yy); %h = sqrt(%s); %n = neg(%x); %e = exp(%n);"
        "%p = mul(%h, %e); %q = mul(%y, ~0.5); %t = add(%p, %q); %r = reduce(%t) sum axis=0",
        "f32[]",
        lambda xp, x, y: (xp.sqrt(x * x + y * y) * xp.exp(-x) + y * 0.5).sum(),
    ),
    "sum": ("%r = reduce(%y) sum axis=0", "f32[]", lambda xp, x, y: y.sum()),
    "scan": ("%r = scan(%y) sum axis=0", "f32[N]", lambda xp, x, y: xp.cumsum(y)),
    "histogram": (
        f"%s = mul(%y, ~{BINS}.0); %f = floor(%s); %i = cast(%f) i32; %one = literal() i32 1;"
        f"%ones = broadcast(%one) [N]; %zero = literal() i32 0; %none = broadcast(%zero) [{BINS}];"
        "%r = scatter(%none, %ones, %i) add",
        f"i32[{BINS}]",
        lambda xp, x, y: xp.histogram(y, BINS, (0.0, 1.0))[0],
    ),
    "sort": ("%r, %order = sort(%x) axis=0 descending=false", "f32[N]", lambda xp, x, y: xp.sort(x)),
}


def constants(nodes: str, dtype: str) -> str:
    """The nodes, one a line, with each `~number` made a vector."""
    lines = []
    for node in nodes.split(";"):
        head, mark, tail = node.strip().partition("~")
        name = head.split()[0]
        if mark:
            lines += [f"{name}_one = literal() {dtype} {tail[:-1]}", f"{name}_all = broadcast({name}_one) [N]"]
        lines.append(f"{head}{name}_all)" if mark else head)
    return "\n".join(lines)


def uniform(name: str, seed: int) -> str:
    """Floats in [0, 1), from a hash of their positions."""
    mix = (
        f"%U0 = iota() u32[N] axis=0; %U1 = add(%U0, ~{seed * 1_000_000_007}); %U2 = mul(%U1, ~2654435769);"
        "%U3 = shr(%U2, ~15); %U4 = xor(%U2, %U3); %U5 = mul(%U4, ~2246822507); %U6 = shr(%U5, ~13);"
        "%U7 = xor(%U5, %U6); %U8 = mul(%U7, ~3266489909); %U9 = shr(%U8, ~8); %Uf = cast(%U9) f32"
    )
    scale = f"%U = mul(%Uf, ~{2.0**-24})"
    return f"{constants(mix, 'u32')}\n{constants(scale, 'f32')}".replace("%U", f"%{name}")


def module(job: str, count: int) -> str:
    """`load` fills the state, `main` does the job on it, and `check` gives all three arrays."""
    nodes, result, _ = JOBS[job]
    product = constants("%c = sub(%a, ~0.5); %x = mul(%c, %b)", "f32")
    data = "\n".join([uniform("a", 1), uniform("b", 2), uniform("y", 3), product])
    work, state = constants(nodes, "f32"), "%sx = state() @0\n%sy = state() @1"
    text = f"""flowg 1
state @0 "x" : f32[N]
state @1 "y" : f32[N]
state @2 "r" : {result}
function "load" {{\n{data}\n{state}\n%nx = assign(mut %sx, %x)\n%ny = assign(mut %sy, %y)\n}}
function "main" {{\n{state.replace("%s", "%")}\n{work}\n%sr = state() @2\n%nr = assign(mut %sr, %r)\n}}
function "check" {{\n{data}\n{work}\noutput "x" %x\noutput "y" %y\noutput "r" %r\n}}
"""
    return text.replace("[N]", f"[{count}]")


def flowg(args: argparse.Namespace, *words: object) -> str:
    command = [args.flowg, *map(str, words), "--device", args.device]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(args: argparse.Namespace, job: str, xp: ModuleType, folder: Path) -> tuple[float, float]:
    (path := folder / f"{job}.fgt").write_text(module(job, args.elements))
    flowg(args, "run", path, "--function", "check", "--output-dir", folder)
    x, y, ours = (xp.asarray(np.load(folder / f"output_{index}.npy")) for index in range(3))
    work, is_sum = JOBS[job][2], job in ("chain", "sum", "scan")
    # NumPy's running sum in f32 stops growing at 2^24, so sums are held against the peer's in f64.
    wanted = work(xp, x.astype("f8"), y.astype("f8")) if is_sum else work(xp, x, y)
    if not (xp.allclose(ours, wanted, rtol=1e-5, atol=0) if is_sum else xp.array_equal(ours, wanted)):
        sys.exit(f"{job}: the results differ")
    del ours, wanted

    def until_done() -> None:
        work(xp, x, y)
        if xp is not np:
            xp.cuda.Device().synchronize()

    theirs = statistics.median(milliseconds(until_done, args.repeats))
    flags = ["--setup", "load", "--function", "main", "-r", args.repeats, "--json", *["--profile"] * args.profile]
    return json.loads(flowg(args, "bench", path, *flags))["results"][0]["median_ms"], theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--elements", type=int, default=100_000_000)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--profile", action="store_true", help="also print the time of each of flowg's dispatches")
    args = parser.parse_args()
    xp = np if args.device == "cpu" else importlib.import_module("cupy")
    print(f"| job | flowg on {args.device}, ms | {xp.__name__} {xp.__version__}, ms | speed |\n|---|---|---|---|")
    for job in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = measure(args, job, xp, Path(folder))
        print(f"| {job} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
