"""Runs the programs that the benchmarks time."""

import subprocess
import sys
import time
from collections.abc import Callable


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    except OSError as problem:
        sys.exit(f"cannot start {words[0]}: {problem.strerror}")
    if done.returncode:
        sys.exit(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def milliseconds(work: Callable[[], object], repeats: int) -> list[float]:
    """The time of each of some calls, after one that warms up."""
    samples = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        samples.append((time.perf_counter() - start) * 1e3)
    return samples[1:]
