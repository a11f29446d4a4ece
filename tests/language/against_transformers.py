#!/usr/bin/env python3
"""Compares the logits of trained checkpoints with those of `transformers`."""

import argparse
import sys
from typing import Any

import numpy as np
import torch
import transformers
from command import SMOLLM2, logits

TEXT = "The lighthouse keeper counted 365 ships that year, and wrote each name in a green book: def log(ship): pass"
# Of the largest logit. The cache is f16, and products with bf16 weights may round their operands.
TOLERANCE = 5e-3


def expected(name: str, tokens: list[int]) -> np.ndarray[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return np.asarray(model(torch.tensor([tokens])).logits[0].detach())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["cpu", "vulkan"])
    devices, failures = parser.parse_args().devices, 0
    transformers.logging.disable_progress_bar()

    def compare(label: str, model: str, tokens: list[int], want: np.ndarray[Any, Any]) -> None:
        nonlocal failures
        for device in devices:
            rows = [logits(model, tokens, "--device", device, "--batch", batch) for batch in (512, 1)]
            error = max(abs(got - want).max() for got in rows) / abs(want).max()
            failures += not error <= TOLERANCE
            print(f"{label:40} {device:8} {error:.1e} {'ok' if error <= TOLERANCE else 'WRONG'}", flush=True)

    for name in [SMOLLM2, "openai-community/gpt2", "ibm-granite/granite-4.0-350m"]:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
        compare(name, f"hf:{name}", tokens, expected(name, tokens))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
