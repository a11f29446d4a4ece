#!/usr/bin/env python3
"""Runs each architecture's oracle split between `vulkan` and `cpu`, against its logits and within a limit of memory."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
from command import logits


def main() -> None:
    oracles = Path(os.environ.get("ORACLES", "../shared/oracles/gguf"))
    cases = [case for case in json.loads((oracles / "cases.json").read_text()) if case["group"] != "quant"]
    for number, case in enumerate(cases):
        model, want = oracles / case["file"], np.load(oracles / f"{case['name']}.logits.npy")
        tokens = [int(token) for token in (oracles / f"{case['name']}.tokens").read_text().split(",")]
        limit, batch = model.stat().st_size * 3 // 4, [1, 7][number % 2]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "receipt.json"
            flags = ["--device", "vulkan,cpu", "--max-device-memory", limit, "--ctx", 40, "--batch", batch]
            error = abs(logits(model, tokens, *flags, "--receipt", path) - want).max() / abs(want).max()
            receipt = json.loads(path.read_text())
        on_cpu = sum(step["device"] == "cpu" for step in receipt["steps"]) / receipt["dispatches"]
        stages = receipt["submits"] // -(-len(tokens) // batch)
        print(
            f"{case['name']:10} {error:.1e}, in {stages} stages with {on_cpu:.0%} of the dispatches on cpu", flush=True
        )
        # Both prepare, both go on, and cpu ends. Any more stages would be a detour.
        assert error <= case["tolerance"] and 0 < on_cpu < 1 and stages <= 5


if __name__ == "__main__":
    main()
