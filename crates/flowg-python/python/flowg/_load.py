"""From a source to a model of its kind."""

import json
from typing import Any

from . import _native
from ._encoder import Encoder
from ._errors import Error
from ._language import LanguageModel
from ._model import Model
from ._options import Options, Path, check_keywords, located
from ._process import PROCESS, Lux, Reference, read
from .graph import Module


def reference_to(source: Path | bytes | Module) -> Reference:
    if isinstance(source, Module):
        return Module(source.native.copy())
    return bytes(source) if isinstance(source, bytes | bytearray | memoryview) else located(source)


def options_of(device: str, keywords: dict[str, Any]) -> Options:
    check_keywords(keywords, Options, "option")
    return Options(device, **keywords)


def load(source: Path | bytes | Module, device: str = "auto", **options: Any) -> Any:
    """A `LanguageModel`, an `Encoder`, or for any other graph a `Model`.

    `source` is a .gguf, .onnx, .pt2, .lux, .jm, .joule, .fg or .fgt file, a checkpoint's folder, `hf:OWNER/REPO[:TAG]`,
    the bytes of an ONNX or .pt2 file, or a `flowg.graph.Module`. `device` is `auto`, `cpu`, `cuda[:N]`, `vulkan[:N]`,
    `webgpu`, or a list such as `vulkan,cpu`.

    The options for any model are `threads` and `precision`. For a graph: `function`, `dims`, `keep_on_device`,
    `settings`, and the rights `allow_read`, `allow_write`, `allow_hosts` and `allow_kernels`. For a language model:
    `context`, `slots`, `cache_type`, `quantize`, `lora`, `ignore_keys`, `draft`, `speculate` and `embeddings`.
    """
    reference, chosen = reference_to(source), options_of(device, options)
    opened = read(reference, chosen)
    if opened.kind == "speech":
        raise Error(f"{source!r}: it is a model of speech, which `flowg transcribe` and `flowg serve` run")
    kinds: dict[str, type[Model | LanguageModel | Encoder]] = {"language": LanguageModel, "encoder": Encoder}
    return kinds.get(opened.kind, Model)(reference, chosen, opened)


def lux(source: str, device: str = "auto", **options: Any) -> Model:
    """A Lux program from its text, with the options of `load`. What it prints goes to `sys.stdout` after each run."""
    return Model(Lux(source), options_of(device, options))


def devices() -> list[dict[str, Any]]:
    """What `flowg devices --json` prints: the `id`, `name`, `kind` and more of each device."""
    PROCESS.start("a GPU's driver")
    found: list[dict[str, Any]] = json.loads(_native.devices())
    if any(device["kind"] in ("discrete", "integrated") for device in found):
        PROCESS.start("a GPU")
    return found
