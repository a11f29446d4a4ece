"""Published ONNX models in flowg and in ONNX Runtime, on the same random inputs of two sizes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import ALL, ROOT, Array, Feed, Relative, check
from huggingface_hub import hf_hub_download

BOUND = Relative(1e-3)
# What export_models.py wrote.
EXPORTED = Path(os.environ.get("FLOWG_EXPORTED", ROOT / "target/tools/exported"))
random = np.random.RandomState()


def normal(*shape: int) -> Array:
    return random.standard_normal(shape).astype(np.float32)


def sentences(batch: int, length: int) -> Feed:
    mask = np.ones((batch, length), np.int64)
    mask[-1, -3:] = 0
    return {"input_ids": random.randint(0, 30_000, mask.shape), "attention_mask": mask, "token_type_ids": 0 * mask}


def spectrograms(batch: int) -> Feed:
    return {"input_features": normal(batch, 80, 3000)}


def transcript(new: int, past: int) -> Feed:
    frames = 40
    feed: Feed = {
        "input_ids": random.randint(0, 50_000, (1, new)),
        "encoder_hidden_states": normal(1, frames, 384),
        "use_cache_branch": np.array([past > 0]),
    }
    for side, length in [("decoder", past), ("encoder", frames if past else 0)]:
        names = [f"past_key_values.{layer}.{side}.{kind}" for layer in range(4) for kind in ("key", "value")]
        feed |= {name: normal(1, 6, length, 64) for name in names}
    return feed


def phonemes(count: int) -> Feed:
    no_noise = np.array([0, 1, 0], np.float32)
    return {"input": random.randint(1, 100, (1, count)), "input_lengths": np.array([count]), "scales": no_noise}


def pictures(batch: int, side: int) -> Feed:
    return {"pixel_values": normal(batch, 3, side, side)}


def continuation(new: int, past: int) -> Feed:
    cache = {f"past_{index}": normal(1, 12, past, 64) for index in range(24)}
    return {"input_ids": random.randint(0, 50_000, (1, new)), "positions": np.arange(past, past + new)[None], **cache}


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
TRIALS = [(name, device) for name in MODELS for device in ("vulkan", "cpu")]
SAMPLE = [("minilm", "vulkan"), ("whisper-decoder", "vulkan")]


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


@pytest.mark.parametrize(("name", "device"), TRIALS if ALL else SAMPLE)
def test_a_model_agrees(flowg, name, device):
    source = MODELS[name]
    path = hf_hub_download(source.repository, source.file) if source.repository else EXPORTED / source.file
    # Without this, ONNX Runtime's 8-bit matmuls saturate on some x86 processors.
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    cut, whole = onnx.load(path), onnx.load(path)
    if names := cut_at_rounding(cut):
        whole.graph.output.extend(cut.graph.output[-len(names) :])
        onnx.save(cut, path := flowg.scratch / "cut.onnx")
    random.seed(0)
    for feed in (source.feed(*size) for size in source.sizes):
        if names:
            codes = onnxruntime.InferenceSession(whole.SerializeToString(), options).run(names, feed)
            feed |= {f"{name}.given": given for name, given in zip(names, codes, strict=True)}
        expected = onnxruntime.InferenceSession(path, options).run(None, feed)
        outputs, own = flowg.run(Path(path), device, feed, by_name=True), len(expected) - len(names)
        check(outputs[:own], expected[:own], BOUND)
        # An 8-bit code may round the other way, but only a few may.
        for gaps in (np.abs(got.astype(int) - want) for got, want in zip(outputs[own:], expected[own:], strict=True)):
            assert gaps.max() <= 1 and gaps.mean() <= 1e-3
