"""Runs the programs that the benchmarks time."""

import subprocess
import sys


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    except OSError as problem:
        sys.exit(f"cannot start {words[0]}: {problem.strerror}")
    if done.returncode:
        sys.exit(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout
