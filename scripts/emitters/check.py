"""Sends one corpus through flowg's emitters, runs each output in an outside consumer, and compares it with `ref`."""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

import browser
import consumers
import corpus
import numpy as np
from models import Array

CONSUMERS: dict[str, type[consumers.Consumer]] = {
    "wgsl": browser.Chromium,
    "webgpu": consumers.Wgpu,
    "wasm": browser.Node,
    "wasmtime": consumers.Wasmtime,
    "onnx": consumers.OnnxRuntime,
    "stablehlo": consumers.Jax,
    "linalg": consumers.Iree,
    "triton": consumers.Triton,
}
# The relative error that is allowed of each element, where a case compares elements by themselves.
PRECISION = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}


def difference(got: Array, want: Array, tolerance: float | None) -> str:
    """How the two differ; empty if they do not."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    same = got == want
    if precision := PRECISION.get(want.dtype.name):
        x, y = got.astype(np.float64), want.astype(np.float64)
        largest = np.abs(y[np.isfinite(y)]).max(initial=0)
        relative, absolute = (precision, precision / 10) if tolerance is None else (0, tolerance * largest)
        same = np.isclose(x, y, relative, absolute, equal_nan=True)
    wrong = np.flatnonzero(~same)
    shown = ", ".join(f"at {at} {got.flat[at]}, expected {want.flat[at]}" for at in wrong[:3])
    return shown and f"{wrong.size} of {want.size} differ: {shown}"


def faults(consumer: consumers.Consumer, case: corpus.Case) -> list[str]:
    tolerance = case.rounded_tolerance if consumer.rounds and case.rounded_tolerance else case.tolerance
    found = []
    try:
        for number, (run, outputs) in enumerate(zip(case.runs, consumer.results(case), strict=True)):
            for index, (got, want) in enumerate(zip(outputs, run.expected, strict=True)):
                if why := difference(got, want, tolerance):
                    found.append(f"run {number}, output {index}: {why}")
    except Exception as error:
        found.append(f"{type(error).__name__}: {str(error)[:2000]}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("consumers", nargs="+", choices=CONSUMERS)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--graphs", type=Path, metavar="FOLDER", help="random graphs, as .fgt files")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder to work in, which is not removed")
    args = parser.parse_args()
    graphs = sorted(args.graphs.glob("*.fgt"), key=lambda path: (len(path.name), path)) if args.graphs else []
    if args.graphs and not graphs:
        parser.error(f"{args.graphs} holds no .fgt file")
    failed = 0
    for name in args.consumers:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            (scratch := (args.keep or Path(temporary)) / name).mkdir(parents=True)
            flowg, start, ran, before = corpus.Flowg(args.flowg, scratch), time.monotonic(), 0, failed
            with closing(CONSUMERS[name](flowg)) as consumer, np.errstate(all="ignore"):
                for label, make in corpus.cases(flowg, graphs, consumer.offers):
                    if (
                        any(fnmatchcase(label, glob) for glob in args.only)
                        and (case := make()).needs <= consumer.offers
                    ):
                        found = faults(consumer, case)
                        print("".join(f"FAILED {name} {label}: {fault}\n" for fault in found), end="", flush=True)
                        ran, failed = ran + 1, failed + bool(found)
            print(f"{name}: {ran - failed + before} of {ran} cases match ref ({time.monotonic() - start:.0f} s)")
            failed += ran == 0
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
