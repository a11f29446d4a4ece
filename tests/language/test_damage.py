"""Seeded mutants of adapters and quantized checkpoints: each runs, or is refused with a message."""

import json
import math
import random
import struct

import pytest
import test_quantized
from command import EVERYTHING, attempt
from test_lora import factors, write_gguf_adapter, write_peft
from tiny import weights, write_gguf

MUTANTS = 300 if EVERYTHING else 10
SIZES = [0, 1, 2, 3, 7, 8, 31, 32, 33, 64, 96, 128]
VALUES = [*SIZES, -1, -2, 0.5, 1e38, 2**31, 2**32, 2**63, None, True, "", "gemm", [], [0], [1, 2**40], [0, 0], {}]
WIDTHS = {"F32": 4, "F16": 2, "BF16": 2, "I32": 4, "I64": 8, "I8": 1, "U8": 1, "F8_E4M3": 1, "F64": 8, "BOOL": 1}


def with_other_bytes(rng, data, within):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3) if within else 0):
        data[rng.randrange(within)] = rng.choice([0, 1, 2, 3, 0x7F, 0x80, 0xFF, rng.randrange(256)])
    return bytes(data)


def with_other_tensor(rng, file):
    """The file stays well-formed, so that the mutant reaches the reader of its tensors."""
    (length,) = struct.unpack_from("<Q", file)
    header, data = json.loads(file[8 : 8 + length]), file[8 + length :]
    header.pop("__metadata__", None)
    contents = {name: data[slice(*tensor["data_offsets"])] for name, tensor in header.items()}
    name = rng.choice([name for name in header if "_proj" in name])
    tensor, shape = header[name], header[name]["shape"]
    match rng.randrange(7):
        case 0:
            del header[name]
        case 1:
            tensor["dtype"] = rng.choice(list(WIDTHS))
        case 2:
            shape.insert(rng.randint(0, len(shape)), rng.choice(SIZES[:4]))
        case 3:
            tensor["shape"] = rng.choice([shape[::-1], shape[1:]])
        case 4 if shape:
            shape[rng.randrange(len(shape))] = rng.choice(SIZES)
        case _:
            contents[name] = with_other_bytes(rng, contents[name], len(contents[name]))
    data = b""
    for name, tensor in header.items():
        size = math.prod(tensor["shape"]) * WIDTHS[tensor["dtype"]]
        tensor["data_offsets"] = [len(data), len(data) + size]
        data += contents[name][:size].ljust(size, b"\1")
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def with_other_setting(rng, file, keys):
    config = json.loads(file)
    settings = config.get("quantization_config", config)
    settings[rng.choice([*settings, *keys])] = rng.choice(VALUES)
    return json.dumps(config).encode()


def survives(mutations, *words):
    """`mutations` has a function for each file, of a generator and the file's bytes."""
    rng, refused = random.Random(1), 0
    for index in range(MUTANTS):
        path = rng.choice(list(mutations))
        whole = path.read_bytes()
        path.write_bytes(mutations[path](rng, whole))
        done = attempt("run", *words, "--device", "cpu", "--tokens", "3,4", "--logits", path.parent / "logits.npy")
        message = done.stderr.decode()
        assert done.returncode in (0, 1) and "panicked" not in message, f"mutant {index} of {path}: {message}"
        assert done.returncode == 0 or "error: " in message, f"mutant {index} of {path}: {message}"
        refused += done.returncode
        path.write_bytes(whole)
    assert refused, "the mutants are too tame to show anything"


@pytest.mark.parametrize("case", test_quantized.CASES)
def test_a_quantized_checkpoint(tmp_path, case):
    folder, _ = test_quantized.write(tmp_path, *test_quantized.CASES[case])
    keys = ["bits", "group_size", "weight_block_size", "desc_act", "sym", "zero_point", "config_groups"]
    mutations = {
        folder / "model.safetensors": with_other_tensor,
        folder / "config.json": lambda rng, file: with_other_setting(rng, file, keys),
    }
    survives(mutations, folder)


def test_an_adapter_from_peft(tmp_path):
    folder, keys = write_peft(tmp_path / "peft", factors(weights())), ["use_rslora", "rank_pattern", "fan_in_fan_out"]
    mutations = {
        folder / "adapter_model.safetensors": with_other_tensor,
        folder / "adapter_config.json": lambda rng, file: with_other_setting(rng, file, keys),
    }
    survives(mutations, write_gguf(tmp_path / "model.gguf"), "--lora", folder)


def test_an_adapter_in_gguf(tmp_path):
    pairs = factors(weights())
    adapter, header = write_gguf_adapter(tmp_path / "lora.gguf", pairs), 120 * len(pairs)
    mutations = {adapter: lambda rng, file: with_other_bytes(rng, file, header)}
    survives(mutations, write_gguf(tmp_path / "model.gguf"), "--lora", adapter)
