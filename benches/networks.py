#!/usr/bin/env python3
"""Time flowg beside PyTorch on MiniLM-L6 and ResNet-50 with random weights, and print a Markdown table.

Both get f32 inputs from host memory and return f32 outputs to it. In f16, PyTorch holds the whole model in halves,
and flowg runs with `--precision f16`. PyTorch writes its output to pinned memory, and gets the best of inputs staged
through pinned memory or not, and of `channels_last` or not. They take turns, and each figure is the median of all its
samples. Before timing, flowg's outputs are compared with PyTorch's in f32 and with those of its own `cpu` device, as
max|a - b| / max|a|. Needs CUDA, torch, transformers and onnx.
"""

import argparse
import copy
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from llm import output_of

TOLERANCES = {"f16": 1e-2, "f32": 1e-4}
MODELS = ["minilm", "resnet50"]
SAMPLES = 100


class Network(torch.nn.Module):
    """A model with positional inputs and one output."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.is_text = name == "minilm"
        if self.is_text:
            sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
            self.model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
        else:
            self.model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if mask is None:
            return self.model(x.to(self.model.dtype)).logits.float()
        bias = (1 - mask[:, None, None, :].to(self.model.dtype)) * torch.finfo(self.model.dtype).min
        return self.model.encoder(self.model.embeddings(x), attention_mask=bias)[0].float()

    def sample(self, batch: int) -> tuple[torch.Tensor, ...]:
        if self.is_text:
            return torch.randint(30000, (batch, 128)), (torch.rand(batch, 128) < 0.9).long()
        return (torch.randn(batch, 3, 224, 224),)


def pytorch_runs(model: Network, inputs: tuple[torch.Tensor, ...]) -> dict[str, Callable[[], torch.Tensor]]:
    resident = [x.cuda() for x in inputs]
    for _ in range(3):
        model(*resident)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(*resident)
    staging, landing = [x.pin_memory() for x in inputs], result.cpu().pin_memory()

    def replay(pinned: bool) -> torch.Tensor:
        for there, stage, here in zip(resident, staging, inputs, strict=True):
            there.copy_(stage.copy_(here) if pinned else here, non_blocking=True)
        graph.replay()
        return landing.copy_(result)

    def eager() -> torch.Tensor:
        return landing.copy_(model(*[x.cuda() for x in inputs]))

    return {"eager": eager, "graph": lambda: replay(False), "graph, pinned": lambda: replay(True)}


def milliseconds(run: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start)


def measure(args: argparse.Namespace, network: Network, file: Path, batch: int) -> None:
    inputs = network.sample(batch)
    common: list[object] = [file]
    for number, x in enumerate(inputs):
        np.save(file.with_suffix(f".{batch}.{number}.npy"), x.numpy())
        common += ["--input", file.with_suffix(f".{batch}.{number}.npy")]

    def flowg(*options: object) -> np.ndarray[Any, Any]:
        output_of(args.flowg, "run", *common, *options, "--output-dir", file.parent / "out")
        return np.asarray(np.load(file.parent / "out" / "output_0.npy"))

    on_gpu = ["--device", "vulkan", "--precision", args.precision]
    got, references = flowg(*on_gpu), [network(*inputs).numpy(), flowg("--device", "cpu")]
    error = max(np.abs(got - wanted).max() / np.abs(wanted).max() for wanted in references)
    if not error <= TOLERANCES[args.precision]:
        sys.exit(f"{file.stem}: flowg differs by {error:.1e}, so there is nothing worth timing")

    runs: dict[str, Callable[[], torch.Tensor]] = {}
    for layout in [torch.contiguous_format] + [torch.channels_last] * (not network.is_text):
        model = copy.deepcopy(network).to("cuda", torch.half if args.precision == "f16" else torch.float)
        runs |= {f"{name}, {layout}": run for name, run in pytorch_runs(model.to(memory_format=layout), inputs).items()}
    samples: dict[str, list[float]] = {name: [] for name in ["flowg", *runs]}
    for _ in range(2):
        report = json.loads(output_of(args.flowg, "bench", *common, *on_gpu, "-r", SAMPLES, "--json"))
        samples["flowg"] += report["results"][0]["samples_ms"]
        for name, run in runs.items():
            samples[name] += [milliseconds(run) for _ in range(SAMPLES)]
    ours, eager, graph = (
        min(statistics.median(times) for name, times in samples.items() if name.startswith(kind))
        for kind in ("flowg", "eager", "graph")
    )
    times = f"{ours:.2f} | {eager:.2f} | {graph:.2f} | {eager / ours:.2f} | {graph / ours:.2f}"
    print(f"| {file.stem} | {batch} | {times} | {error:.1e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--precision", choices=TOLERANCES, default="f16")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the ONNX files and inputs here")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    print("| model | batch | flowg ms | eager ms | CUDA graph ms | against eager | against the graph | error |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for name in args.models:
            network, file = Network(name).eval(), (args.keep or Path(scratch)) / f"{name}.onnx"
            axes = {0: "batch", 1: "length"} if network.is_text else {0: "batch"}
            names = ["ids", "mask"] if network.is_text else ["pixels"]
            export = {"input_names": names, "dynamic_axes": dict.fromkeys(names, axes), "opset_version": 17}
            torch.onnx.export(network, network.sample(2), str(file), dynamo=False, **export)
            for batch in (1, 32):
                measure(args, network, file, batch)


if __name__ == "__main__":
    main()
