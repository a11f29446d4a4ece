#!/usr/bin/env python3
"""Runs published ONNX models in flowg and in ONNX Runtime, on the same random inputs of two sizes."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

Feed = dict[str, np.ndarray[Any, Any]]
# The largest difference, as a share of an output's largest magnitude.
TOLERANCE = 1e-3
random = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray[Any, Any]:
    return random.standard_normal(shape, np.float32)


def sentences(batch: int, length: int) -> Feed:
    mask = np.ones((batch, length), np.int64)
    mask[-1, -3:] = 0
    return {"input_ids": random.integers(0, 30_000, mask.shape), "attention_mask": mask, "token_type_ids": 0 * mask}


def spectrograms(batch: int) -> Feed:
    return {"input_features": normal(batch, 80, 3000)}


def transcript(new: int, past: int) -> Feed:
    frames = 40
    feed: Feed = {
        "input_ids": random.integers(0, 50_000, (1, new)),
        "encoder_hidden_states": normal(1, frames, 384),
        "use_cache_branch": np.array([past > 0]),
    }
    for side, length in [("decoder", past), ("encoder", frames if past else 0)]:
        names = [f"past_key_values.{layer}.{side}.{kind}" for layer in range(4) for kind in ("key", "value")]
        feed |= {name: normal(1, 6, length, 64) for name in names}
    return feed


def phonemes(count: int) -> Feed:
    no_noise = np.array([0, 1, 0], np.float32)
    return {"input": random.integers(1, 100, (1, count)), "input_lengths": np.array([count]), "scales": no_noise}


@dataclass
class Model:
    repository: str
    file: str
    feed: Callable[..., Feed]
    sizes: list[tuple[int, ...]]


MINILM, WHISPER = "Xenova/all-MiniLM-L6-v2", "Xenova/whisper-tiny"
PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MODELS = {
    "minilm": Model(MINILM, "onnx/model.onnx", sentences, [(1, 9), (3, 17)]),
    "minilm-int8": Model(MINILM, "onnx/model_quantized.onnx", sentences, [(1, 9), (2, 6)]),
    "whisper-encoder": Model(WHISPER, "onnx/encoder_model.onnx", spectrograms, [(1,), (2,)]),
    "whisper-decoder": Model(WHISPER, "onnx/decoder_model_merged.onnx", transcript, [(4, 0), (1, 5)]),
    "piper": Model("rhasspy/piper-voices", PIPER, phonemes, [(5,), (9,)]),
}


def difference(command: list[str], feed: Feed, expected: list[np.ndarray[Any, Any]]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/inputs.npz", allow_pickle=False, **feed)
        subprocess.run([*command, "--input", f"{folder}/inputs.npz", "--output-dir", folder], check=True)
        outputs = [np.load(Path(folder, f"output_{index}.npy")) for index in range(len(expected))]
    shares = [
        np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1e-30) if got.shape == want.shape else np.inf
        for got, want in zip(outputs, expected, strict=True)
    ]
    return float(np.max(shares))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--flowg", default="flowg")
    parser.add_argument("--device", default="vulkan")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    # Without this, its 8-bit products saturate on some x86 processors.
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    agree = True
    for name in arguments.models:
        model = MODELS[name]
        path = hf_hub_download(model.repository, model.file)
        session = onnxruntime.InferenceSession(path, options)
        command = [arguments.flowg, "run", path, "--device", arguments.device]
        for size in model.sizes:
            feed = model.feed(*size)
            share = difference(command, feed, session.run(None, feed))
            print(f"{name} {size} on {arguments.device}: differs by {share:.1e}", flush=True)
            agree &= share <= TOLERANCE
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
