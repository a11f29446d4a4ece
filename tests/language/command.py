"""Runs the `flowg` that FLOWG names, for the tests beside this file."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).parents[2]
FLOWG = os.path.abspath(os.environ.get("FLOWG", ROOT / "target/debug/flowg"))
EVERYTHING = os.environ.get("FLOWG_TEST_ALL") == "1"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def attempt(*words: object, text: str = "", **environment: str) -> subprocess.CompletedProcess[bytes]:
    command = [FLOWG, *map(str, words)]
    return subprocess.run(
        command, input=text.encode(), env=os.environ | environment, capture_output=True, check=False, timeout=900
    )


def flowg(*words: object, text: str = "", **environment: str) -> str:
    done = attempt(*words, text=text, **environment)
    assert done.returncode == 0, f"flowg {words}: {done.stderr.decode()}"
    return done.stdout.decode()


def refusal(*words: object, text: str = "", **environment: str) -> str:
    done = attempt(*words, text=text, **environment)
    assert done.returncode == 1, f"flowg {words} ended with {done.returncode}: {done.stderr.decode()}"
    return done.stderr.decode()


def logits(model: object, tokens: Sequence[int], *flags: object) -> NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "logits.npy"
        flowg("run", model, "--tokens", ",".join(map(str, tokens)), "--logits", path, *flags)
        rows: NDArray[np.float32] = np.load(path)
    return rows
