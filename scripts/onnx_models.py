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
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

Array = np.ndarray[Any, Any]
Feed = dict[str, Array]
# The largest difference, as a share of an output's largest magnitude.
TOLERANCE = 1e-3
random = np.random.default_rng(0)


def normal(*shape: int) -> Array:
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


def pictures(batch: int, side: int) -> Feed:
    return {"pixel_values": normal(batch, 3, side, side)}


def continuation(new: int, past: int) -> Feed:
    cache = {f"past_{index}": normal(1, 12, past, 64) for index in range(24)}
    return {"input_ids": random.integers(0, 50_000, (1, new)), "positions": np.arange(past, past + new)[None], **cache}


@dataclass
class Model:
    """`file` lies in `repository`, or without one in the folder that export_models.py writes."""

    repository: str | None
    file: str
    feed: Callable[..., Feed]
    sizes: list[tuple[int, ...]]


MINILM, WHISPER = "Xenova/all-MiniLM-L6-v2", "Xenova/whisper-tiny"
PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MODELS = {
    "minilm": Model(MINILM, "onnx/model.onnx", sentences, [(1, 9), (3, 17)]),
    "minilm-int8": Model(MINILM, "onnx/model_quantized.onnx", sentences, [(1, 9), (3, 17)]),
    "whisper-encoder": Model(WHISPER, "onnx/encoder_model.onnx", spectrograms, [(1,), (2,)]),
    "whisper-decoder": Model(WHISPER, "onnx/decoder_model_merged.onnx", transcript, [(4, 0), (1, 5)]),
    "piper": Model("rhasspy/piper-voices", PIPER, phonemes, [(5,), (9,)]),
    "resnet": Model(None, "resnet.onnx", pictures, [(1, 224), (3, 97)]),
    "vit": Model(None, "vit.onnx", pictures, [(1, 224), (2, 224)]),
    "gpt2": Model(None, "gpt2.onnx", continuation, [(7, 0), (1, 12)]),
}


def run_flowg(command: list[str], feed: Feed, count: int) -> list[Array]:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/inputs.npz", allow_pickle=False, **feed)
        subprocess.run([*command, "--input", f"{folder}/inputs.npz", "--output-dir", folder], check=True)
        return [np.load(Path(folder, f"output_{index}.npy")) for index in range(count)]


def difference(got: Array, want: Array) -> float:
    """As a share of the largest magnitude. An 8-bit code may round the other way, but only a few may."""
    if got.shape != want.shape:
        return np.inf
    gaps = np.abs(got.astype(float) - want)
    if want.dtype == np.uint8 and gaps.max(initial=0) <= 1:
        return float(gaps.mean())
    return float(gaps.max(initial=0) / np.abs(want).max(initial=1e-30))


def cut_at_rounding(model: onnx.ModelProto) -> list[str]:
    """Makes the codes of each dynamic quantization an output, and gives its readers a new input in their place.

    One activation that rounds the other way moves a whole layer's results, and through them thousands of later codes.
    With the same codes on both sides, every stretch between two roundings can be held to the usual tolerance.
    """
    names = [node.output[0] for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    for node in model.graph.node:
        node.input[:] = [f"{name}.given" if name in names else name for name in node.input]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, None) for name in names)
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(f"{name}.given", onnx.TensorProto.UINT8, None) for name in names
    )
    return names


def compare(path: str, feed: Feed, command: list[str]) -> float:
    # Without this, its 8-bit products saturate on some x86 processors.
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    model = onnx.load(path)
    with tempfile.TemporaryDirectory() as folder:
        if names := cut_at_rounding(model):
            whole = onnx.load(path)
            whole.graph.output.extend(model.graph.output[-len(names) :])
            codes = onnxruntime.InferenceSession(whole.SerializeToString(), options).run(names, feed)
            feed = feed | {f"{name}.given": given for name, given in zip(names, codes, strict=True)}
            onnx.save(model, path := f"{folder}/cut.onnx")
        expected = onnxruntime.InferenceSession(path, options).run(None, feed)
        outputs = run_flowg([*command, path], feed, len(expected))
    return float(np.max([difference(got, want) for got, want in zip(outputs, expected, strict=True)]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--exported", type=Path, default=Path(), metavar="FOLDER", help="what export_models.py wrote")
    parser.add_argument("--flowg", default="flowg")
    parser.add_argument("--device", default="vulkan")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    agree = True
    for name in arguments.models:
        model = MODELS[name]
        path = hf_hub_download(model.repository, model.file) if model.repository else arguments.exported / model.file
        for size in model.sizes:
            share = compare(str(path), model.feed(*size), [arguments.flowg, "run", "--device", arguments.device])
            print(f"{name} {size} on {arguments.device}: differs by {share:.1e}", flush=True)
            agree &= share <= TOLERANCE
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
