#!/usr/bin/env python3
"""Time a square f16 matmul of random numbers in flowg beside cuBLAS, and print a Markdown table of TFLOP/s.

Both are timed on the device: flowg by `--profile`, and cuBLAS through PyTorch, between events. flowg's right operand
is a constant, and both round their results to f16. They take turns, and each figure is the median of its samples.
Before timing, flowg's results are compared with cuBLAS's. Needs CUDA, torch and onnx.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from commands import output_of
from onnx import helper, numpy_helper


def write(folder: Path, x: torch.Tensor, weights: torch.Tensor) -> list[str]:
    """The arguments that give flowg this product."""
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, x.shape)] for name in "xy"]
    constants = [numpy_helper.from_array(weights.cpu().numpy(), "w")]
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "matmul", ports[0], ports[1], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "matmul.onnx")
    np.save(folder / "x.npy", x.cpu().numpy())
    return [str(folder / "matmul.onnx"), "--precision", "f16", "--input", str(folder / "x.npy")]


def cublas_seconds(x: torch.Tensor, weights: torch.Tensor) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.matmul(x, weights)
    start.record()
    torch.matmul(x, weights)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def flowg_seconds(command: list[str]) -> float:
    profile = subprocess.run([*command, "-r", "3", "--profile"], capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"([\d.]+) µs a run", profile)[0]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--devices", nargs="+", default=["vulkan", "cuda"])
    parser.add_argument("--side", type=int, default=8192, metavar="N")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="turns that each side takes")
    args = parser.parse_args()
    x, weights = (torch.randn(args.side, args.side, device="cuda").half() for _ in range(2))
    wanted = (x @ weights).float().cpu().numpy()
    print("| Device | flowg | cuBLAS | Ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        common = write(folder := Path(scratch), x, weights)
        for device in args.devices:
            output_of(args.flowg, "run", *common, "--device", device, "--output-dir", folder)
            if not np.abs(np.load(folder / "output_0.npy") - wanted).max() <= 2e-3 * np.abs(wanted).max():
                sys.exit(f"{device} differs from cuBLAS, so there is nothing worth timing")
            command = [args.flowg, "bench", *common, "--device", device]
            turns = [(flowg_seconds(command), cublas_seconds(x, weights)) for _ in range(args.rounds)]
            ours, theirs = (2e-12 * args.side**3 / statistics.median(times) for times in zip(*turns, strict=True))
            print(f"| `{device}` | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
