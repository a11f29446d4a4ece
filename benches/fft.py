#!/usr/bin/env python3
"""Time a complex Fourier transform beside SciPy (device cpu) or CuPy (a GPU), and print a Markdown table.

Both sides hold the signal and its spectrum on the device, and a time is the median of whole calls by the host's clock.
SciPy gets all cores. Before timing, flowg's spectrum must agree with NumPy's in f64.
"""

import argparse
import importlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.fft
from arrays import flowg, uniform
from commands import milliseconds


def module(length: int, dtype: str) -> str:
    """`load` fills the state, `main` transforms it there, and `check` gives the signal and its spectrum."""
    data = f"{uniform('a', 1)}\n{uniform('b', 2)}\n%x = cast(%a) {dtype}\n%y = cast(%b) {dtype}"
    slots = "\n".join(f'state @{number} "s{number}" : {dtype}[N]' for number in range(4))
    work = "%re, %im = fft(%x, %y) inverse=false"
    text = f"""flowg 1\n{slots}
function "load" {{\n{data}\n%s = state() @0\n%t = state() @1\n%u = assign(mut %s, %x)\n%v = assign(mut %t, %y)\n}}
function "main" {{\n%x = state() @0\n%y = state() @1\n{work}
%s = state() @2\n%t = state() @3\n%u = assign(mut %s, %re)\n%v = assign(mut %t, %im)\n}}
function "check" {{\n{data}\n{work}\noutput "x" %x\noutput "y" %y\noutput "re" %re\noutput "im" %im\n}}
"""
    return text.replace("[N]", f"[{length}]")


def measure(args: argparse.Namespace, length: int, dtype: str, folder: Path) -> tuple[float, float]:
    (path := folder / "fft.fgt").write_text(module(length, dtype))
    flowg(args, "run", path, "--function", "check", "--output-dir", folder)
    x, y, re, im = (np.load(folder / f"output_{index}.npy") for index in range(4))
    signal = x + 1j * y
    wanted = np.fft.fft(signal.astype(complex))
    if not np.linalg.norm(re + 1j * im - wanted) <= 20 * np.finfo(x.dtype).eps * np.linalg.norm(wanted):
        sys.exit(f"{length} points in {dtype}: the results differ")
    if args.device == "cpu":
        theirs = milliseconds(lambda: scipy.fft.fft(signal, workers=-1), args.repeats)
    else:
        cupy = importlib.import_module("cupy")
        resident = cupy.asarray(signal)
        theirs = milliseconds(lambda: (cupy.fft.fft(resident), cupy.cuda.Device().synchronize()), args.repeats)
    flags = ["--setup", "load", "--function", "main", "-r", args.repeats, "--json", *["--profile"] * args.profile]
    return json.loads(flowg(args, "bench", path, *flags))["results"][0]["median_ms"], statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2**20, 1_048_573])
    parser.add_argument("--types", nargs="+", choices=["f32", "f64"], default=["f32", "f64"])
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--profile", action="store_true", help="also print the time of each of flowg's dispatches")
    args = parser.parse_args()
    peer = "SciPy" if args.device == "cpu" else "CuPy"
    print(f"| points | type | flowg on {args.device}, ms | {peer}, ms | speed |\n|---|---|---|---|---|")
    for dtype in args.types:
        for length in args.lengths:
            with tempfile.TemporaryDirectory() as folder:
                ours, theirs = measure(args, length, dtype, Path(folder))
            print(f"| {length:,} | {dtype} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
