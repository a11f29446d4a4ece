#!/usr/bin/env python3
"""Compare flowg's estimate of the joules for a token with NVML's counter, and that with llama.cpp's on the same files.

Run `flowg calibrate` first. Each test repeats for some seconds, while this script reads the counter of the first NVIDIA
GPU. Its figure is the mean power in the middle of that stretch, times the median time for a token.
"""

import argparse
import ctypes
import json
import math
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any


class Counter(threading.Thread):
    """Notes the time and the joules at each step of the counter."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.nvml, self.gpu = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        self.steps: list[tuple[float, float]] = [(0.0, 0.0)]
        if self.nvml.nvmlInit_v2() or self.nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(self.gpu)):
            sys.exit("NVML finds no GPU")

    def run(self) -> None:
        millijoules = ctypes.c_ulonglong()
        while not self.nvml.nvmlDeviceGetTotalEnergyConsumption(self.gpu, ctypes.byref(millijoules)):
            if millijoules.value / 1e3 != self.steps[-1][1]:
                self.steps.append((time.monotonic(), millijoules.value / 1e3))
            time.sleep(0.01)

    def joules(self, end: float, samples: list[float]) -> float:
        """For one of the samples, which are seconds and ended at `end`, unless they were too short to tell."""
        first, *_, last = (step for step in self.steps if 0.05 < (end - step[0]) / sum(samples) < 0.75)
        if last[0] - first[0] < 0.35:
            return math.nan
        return (last[1] - first[1]) / (last[0] - first[0]) * median(samples)


def first_output(*command: object) -> tuple[float, Any]:
    """When a program began to print, which it does as its test ends, and the JSON that it printed."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        start, end, rest = process.stdout.read(1), time.monotonic(), process.stdout.read()
    if process.returncode:
        sys.exit(f"{command} ended with status {process.returncode}")
    return end, json.loads(start + rest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PATH", help="`none` leaves the peer out")
    parser.add_argument("--seconds", type=float, default=1.5, help="how long a test repeats")
    parser.add_argument("--prompts-only", action="store_true", help="leave generation out")
    args, counter = parser.parse_args(), Counter()
    counter.start()
    print(
        "| model | test | estimate, mJ | counter, mJ | error | llama.cpp, mJ | ratio | tokens/s | llama.cpp | ratio |"
    )
    print("|---|---|" + "--:|" * 8)
    for model in args.models:
        bench = [args.flowg, "bench", model, "--device", "vulkan", "--json"]
        parts = first_output(args.flowg, "inspect", model, "--device", "vulkan", "--json")[1]["placement"]["parts"]
        tests = [
            (512, ["-p", 512, "-n", 0], parts[0]["seconds"]),
            (128, ["-p", 0, "-n", 128], 128 * parts[1]["seconds"]),
        ]
        for tokens, sizes, expected in tests[: 1 if args.prompts_only else 2]:
            repeats = max(5, math.ceil(args.seconds / expected))
            end, report = first_output(*bench, *sizes, "-r", repeats)
            ours = report["results"][0]
            if not ours["measured"]:
                sys.exit("the device has no calibration against a counter")
            counted = counter.joules(end, [ms / 1e3 for ms in ours["samples_ms"]]) / tokens
            peer = speed = math.nan
            if args.llama_bench != "none":
                flags = ["-fa", 1, "-r", repeats, "-o", "jsonl"]
                end, theirs = first_output(args.llama_bench, "-m", model, *sizes, *flags)
                # Its first sample may compile pipelines.
                samples = [nanoseconds / 1e9 for nanoseconds in theirs["samples_ns"][1:]]
                peer, speed = counter.joules(end, samples) / tokens, tokens / median(samples)
            print(
                f"| {model.stem} | {ours['test']} | {1e3 * ours['joules']:.2f} | {1e3 * counted:.2f} "
                f"| {ours['joules'] / counted - 1:+.0%} | {1e3 * peer:.2f} | {counted / peer:.2f} "
                f"| {ours['per_second']:,.0f} | {speed:,.0f} | {ours['per_second'] / speed:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
