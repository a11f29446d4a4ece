"""Quantized checkpoints against the plain ones that hold the numbers which their formats define."""

import json
import struct

import numpy as np
import pytest
from command import logits, refusal
from tiny import checkpoint_tensors, weights, write_checkpoint

TOKENS, GROUP = list(range(3, 93, 9)), 32
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
DTYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "int64": "I64", "int8": "I8", "uint8": "U8"}
rng = np.random.default_rng(2)


class E4m3(np.ndarray):
    """Bytes that are saved as F8_E4M3."""


def e4m3(codes):
    exponent, mantissa = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    return np.where(codes >> 7, -1, 1) * np.where(exponent, 1 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 7)


def save(path, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype = "F8_E4M3" if isinstance(tensor, E4m3) else DTYPES[tensor.dtype.name]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(tensor.tobytes() for tensor in tensors.values()))


def words(numbers, width):
    """Each row's numbers one after another, low bits first."""
    bits = (numbers[..., None] >> np.arange(width) & 1).astype(np.uint8).reshape(len(numbers), -1)
    return np.ascontiguousarray(np.packbits(bits, axis=1, bitorder="little")).view("<i4")


def fp8(tile, name="weight_scale"):
    def make(rows, columns):
        high, wide = tile[0] or rows, tile[1] or columns
        codes = rng.integers(0, 127, (rows, columns), np.uint8) | rng.integers(0, 2, (rows, columns), np.uint8) << 7
        scales = rng.uniform(5e-4, 2e-3, (-(-rows // high), -(-columns // wide))).astype(np.float32)
        values = e4m3(codes) * scales.repeat(high, 0).repeat(wide, 1)[:rows, :columns]
        stored = scales if any(tile) else scales.reshape(())
        return {"weight": codes.view(E4m3), name: stored, "input_scale": np.ones(1, np.float32)}, values

    return make


def grouped(rows, columns, width, is_shuffled=False):
    codes, zeros = rng.integers(0, 1 << width, (rows, columns)), rng.integers(1, 1 << width, (rows, columns // GROUP))
    scales = (rng.uniform(0.2, 0.5, zeros.shape) / (1 << width)).astype(np.float16)
    groups = (rng.permutation(columns) if is_shuffled else np.arange(columns)).astype(np.int32) // GROUP
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales[:, groups].astype(float)


def awq(rows, columns):
    codes, zeros, scales, _, values = grouped(rows, columns, 4)
    order = np.arange(rows).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    return {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}, values


def gptq(width, is_shuffled=False, less=1):
    def make(rows, columns):
        codes, zeros, scales, groups, values = grouped(rows, columns, width, is_shuffled)
        parts = {"qweight": words(codes, width).T, "qzeros": words(zeros.T - less, width), "scales": scales.T}
        return parts | {"g_idx": groups, "bias": np.zeros(rows, np.float16)}, values

    return make


def packed(rows, columns):
    codes, zeros, scales, groups, values = grouped(rows, columns, 4, is_shuffled=True)
    parts = {"weight_packed": words(codes, 4), "weight_zero_point": words(zeros.T, 4).T, "weight_scale": scales}
    return parts | {"weight_g_idx": groups, "weight_shape": np.array([rows, columns])}, values


def int8(rows, columns):
    codes, scales = rng.integers(-128, 128, (rows, columns), np.int8), rng.uniform(1e-3, 3e-3, (rows, 1))
    return {"weight": codes, "weight_scale": scales.astype(np.float32)}, codes * scales


def mxfp4(rows, columns):
    codes, scales = rng.integers(0, 16, (rows, columns)), rng.integers(121, 124, (rows, columns // 32), np.uint8)
    parts = {"weight_blocks": words(codes, 4).view(np.uint8).reshape(rows, -1, 16), "weight_scales": scales}
    return parts, FP4[codes] * 2.0 ** (scales.repeat(32, 1) - 127.0)


def nvfp4(rows, columns):
    codes, scales = rng.integers(0, 16, (rows, columns)), rng.integers(100, 127, (rows, columns // 16), np.uint8)
    parts = {"weight_packed": words(codes, 4).view(np.uint8), "weight_scale": scales.view(E4m3)}
    return parts | {"weight_global_scale": np.float32([4000])}, FP4[codes] * e4m3(scales).repeat(16, 1) / 4000


GPTQ, COMPRESSED = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}, {"quant_method": "compressed-tensors"}
CASES = {
    "fp8-tensor": (fp8((0, 0)), {"quant_method": "fp8", "activation_scheme": "static"}, "llama"),
    "fp8-channel": (fp8((1, 0)), COMPRESSED | {"format": "float-quantized"}, "llama"),
    "fp8-blocks": (
        fp8((64, 64), "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        "qwen3_moe",
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, "qwen3_moe"),
    "gptq-act-order": (gptq(4, is_shuffled=True), GPTQ | {"desc_act": True}, "llama"),
    "gptq-3": (gptq(3), GPTQ | {"bits": 3}, "llama"),
    "gptq-8-v2": (gptq(8, less=0), GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}, "llama"),
    "packed": (packed, COMPRESSED | {"format": "pack-quantized"}, "llama"),
    "int8": (int8, COMPRESSED | {"format": "int-quantized"}, "llama"),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}, "qwen3_moe"),
    "nvfp4": (nvfp4, COMPRESSED | {"format": "nvfp4-pack-quantized"}, "llama"),
}


def write(folder, make, scheme, model_type, change=lambda tensors: None):
    """A quantized checkpoint of one layer, and a plain one."""
    plain, stored = checkpoint_tensors(weights(model_type.replace("_", ""), layers=1)), {}
    for name, tensor in plain.items():
        parts, values = make(*tensor.shape) if "_proj" in name else ({"weight": tensor}, tensor)
        stored |= {name.removesuffix("weight") + part: array for part, array in parts.items()}
        plain[name] = values.astype(np.float32)
    change(stored)
    config = {"num_hidden_layers": 1, "attention_bias": False}
    quantized = write_checkpoint(folder / "quantized", model_type, config | {"quantization_config": scheme})
    save(quantized / "model.safetensors", stored)
    return quantized, write_checkpoint(folder / "plain", model_type, config, plain)


@pytest.mark.parametrize("case", CASES)
def test_a_quantized_checkpoint_holds_the_numbers_of_its_format(tmp_path, case):
    quantized, plain = write(tmp_path, *CASES[case])
    want = logits(plain, TOKENS, "--device", "ref")
    # Of the largest logit: the KV cache is f16, and the other devices round activations to 8 bits.
    for device, tolerance in [("ref", 1e-3), ("cpu", 5e-2), ("vulkan", 5e-2)]:
        assert abs(logits(quantized, TOKENS, "--device", device) - want).max() <= tolerance * abs(want).max(), device


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("scheme", "change", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, {}, '"quantization_config.quant_method" is "bitsandbytes"'),
        (GPTQ | {"rotation": "hadamard"}, {}, "quantization_config.rotation"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "marlin"),
        (GPTQ | {"group_size": 64}, {}, "qzeros"),
        (GPTQ, {f"{UP}.g_idx": np.zeros(64, np.int32)}, f"{UP}.g_idx"),
        (GPTQ, {f"{UP}.weight_scale": np.ones(1, np.float32)}, f"{UP}.weight_scale"),
    ],
)
def test_what_is_not_implemented_or_does_not_agree_is_named(tmp_path, scheme, change, cause):
    quantized, _ = write(tmp_path, gptq(4), scheme, "llama", lambda tensors: tensors.update(change))
    assert cause in refusal("inspect", quantized)


def test_experts_in_act_order_are_refused(tmp_path):
    assert "order of their activations" in refusal("inspect", write(tmp_path, gptq(4, True), GPTQ, "qwen3_moe")[0])


@pytest.mark.parametrize("case", ["fp8-blocks", "awq", "gptq-3", "packed", "mxfp4", "nvfp4"])
def test_a_tensor_of_any_other_shape_is_refused(tmp_path, case):
    make, scheme, _ = CASES[case]
    for part, tensor in make(96, 64)[0].items():
        for shape in [] if part in ("input_scale", "bias") else [(0,), (5, 7), (96, 0), (2, 3, 16)]:
            wrong = {f"{UP}.{part}": np.ones(shape, tensor.dtype).view(type(tensor))}
            assert "tensor" in refusal(
                "inspect", write(tmp_path, make, scheme, "llama", lambda t, w=wrong: t.update(w))[0]
            )
