#!/usr/bin/env python3
"""Well-known networks of many kinds, with random weights, for the benchmarks. As a script it writes their ONNX files.

Nothing is downloaded. A network takes tensors whose first axis is the batch, and gives one tensor of f32. Its weights
depend on its name alone. Needs torch, torchvision, transformers and onnx.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torchvision import models

Inputs = tuple[Tensor, ...]


class Network(nn.Module):
    """A model of one float input of the given shape. `pick` finds the tensor among what the model returns."""

    input_names: tuple[str, ...] = ("input",)

    def __init__(self, model: nn.Module, *shape: int, pick: Callable[[Any], Tensor] = lambda y: y) -> None:
        super().__init__()
        self.model: Any = model
        self.shape, self.pick = shape, pick

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.pick(self.model(inputs[0].to(self.dtype))).float()

    def sample(self, batch: int) -> Inputs:
        return (torch.randn(batch, *self.shape),)


class Bert(Network):
    input_names = ("ids", "mask")

    def __init__(self, tokens: int, **sizes: int) -> None:
        super().__init__(transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False), tokens)

    def forward(self, *inputs: Tensor) -> Tensor:
        ids, mask = inputs
        bias = (1 - mask[:, None, None, :].to(self.dtype)) * torch.finfo(self.dtype).min
        return self.model.encoder(self.model.embeddings(ids), attention_mask=bias)[0].float()

    def sample(self, batch: int) -> Inputs:
        return torch.randint(30_000, (batch, *self.shape)), (torch.rand(batch, *self.shape) < 0.9).long()


class Gpt2(Network):
    """Prefill, with the logits of the last token."""

    input_names = ("ids",)

    def __init__(self, tokens: int) -> None:
        super().__init__(transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), tokens)
        self.register_buffer("causal", torch.full((1, 1, tokens, tokens), -torch.inf).triu(1))

    def forward(self, *inputs: Tensor) -> Tensor:
        body = self.model.transformer
        x = body.wte(inputs[0]) + body.wpe.weight[: self.shape[0]]
        for block in body.h:
            y = block(x, attention_mask=self.causal)
            x = y[0] if isinstance(y, tuple) else y
        return self.model.lm_head(body.ln_f(x[:, -1])).float()

    def sample(self, batch: int) -> Inputs:
        return (torch.randint(50_000, (batch, *self.shape)),)


class UNet(nn.Module):
    """Four levels with group norms, pooling on the way down and transposed convolutions on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self.block, (3, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(self.block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 3, 1)

    @staticmethod
    def block(channels: int, width: int) -> nn.Module:
        layers = [(nn.Conv2d(n, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()) for n in (channels, width)]
        return nn.Sequential(*layers[0], *layers[1])

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(x := block(functional.max_pool2d(x, 2) if skips else x))
        for widen, block, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([widen(x), skip], 1))
        return self.head(x)


class Edsr(nn.Module):
    """Super-resolution by two: residual blocks at the input's size, and a pixel shuffle."""

    def __init__(self, width: int = 64, blocks: int = 8) -> None:
        super().__init__()
        conv = partial(nn.Conv2d, kernel_size=3, padding=1)
        self.head = conv(3, width)
        self.body = nn.ModuleList(
            nn.Sequential(conv(width, width), nn.ReLU(), conv(width, width)) for _ in range(blocks)
        )
        self.tail = nn.Sequential(conv(width, 4 * width), nn.PixelShuffle(2), conv(width, 3))

    def forward(self, x: Tensor) -> Tensor:
        x = first = self.head(x)
        for block in self.body:
            x = x + block(x)
        return self.tail(x + first)


def classifier(name: str) -> Network:
    return Network(models.get_model(name), 3, 224, 224)


def deeplab() -> Network:
    return Network(models.segmentation.deeplabv3_resnet50(weights_backbone=None), 3, 384, 384, pick=lambda y: y["out"])


def lstm() -> Network:
    return Network(nn.LSTM(512, 512, 2, batch_first=True, bidirectional=True), 100, 512, pick=lambda y: y[0])


def whisper() -> Network:
    """The encoder of Whisper tiny, on thirty seconds."""
    config = transformers.WhisperConfig(decoder_layers=1)
    return Network(transformers.WhisperModel(config).encoder, 80, 3000, pick=lambda y: y[0])


def wav2vec2() -> Network:
    """The base model, on two seconds."""
    config = transformers.Wav2Vec2Config(apply_spec_augment=False)
    return Network(transformers.Wav2Vec2Model(config), 32_000, pick=lambda y: y[0])


def ready(construct: Callable[[], Network]) -> Network:
    """The network for inference. Fresh weights can give outputs of zero, or ones that ignore whole branches."""
    torch.manual_seed(0)
    network = construct()
    network.eval().requires_grad_(False)
    for name, parameter in network.named_parameters():
        if name.endswith("layer_scale"):
            parameter.fill_(0.1)
        elif name.endswith(("bn3.weight", "branch2.6.weight")):
            # With branches as strong as the residual stream, rounding to halves alone would fail the check.
            parameter.fill_(0.2)
        elif not parameter.any():
            parameter.normal_(std=0.02)
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        network(*network.sample(4))
    # A norm after a global pool has seen four nearly equal numbers, and would magnify rounding errors.
    for variance in (norm.running_var for norm in norms if norm.running_var is not None):
        variance.clamp_(min=1e-2)
    network.eval()
    return network


CONSTRUCTORS: dict[str, Callable[[], Network]] = {
    "resnet50": partial(classifier, "resnet50"),
    "resnext50": partial(classifier, "resnext50_32x4d"),
    "regnet": partial(classifier, "regnet_y_800mf"),
    "densenet121": partial(classifier, "densenet121"),
    "mobilenetv3": partial(classifier, "mobilenet_v3_large"),
    "efficientnet": partial(classifier, "efficientnet_b0"),
    "shufflenet": partial(classifier, "shufflenet_v2_x1_0"),
    "convnext": partial(classifier, "convnext_tiny"),
    "vit": partial(classifier, "vit_b_16"),
    "swin": partial(classifier, "swin_t"),
    "deeplabv3": deeplab,
    "unet": lambda: Network(UNet(), 3, 128, 128),
    "edsr": lambda: Network(Edsr(), 3, 96, 96),
    "minilm": partial(Bert, 128, hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536),
    "bert": partial(Bert, 384),
    "gpt2": partial(Gpt2, 128),
    "lstm": lstm,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
}
NETWORKS: dict[str, Callable[[], Network]] = {name: partial(ready, make) for name, make in CONSTRUCTORS.items()}


def export(name: str, folder: Path, network: Network | None = None) -> Path:
    """Writes `folder/name.onnx`, with a free batch axis. A caller that has built the network may pass it."""
    network, file = network or NETWORKS[name](), folder / f"{name}.onnx"
    names = list(network.input_names)
    ports: dict[str, Any] = {"input_names": names, "output_names": ["output"]}
    ports["dynamic_axes"] = {port: {0: "batch"} for port in [*names, "output"]}
    # PyTorch's fused attention layer has no ONNX form.
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, network.sample(2), str(file), dynamo=False, opset_version=17, **ports)
    torch.backends.mha.set_fastpath_enabled(was_fused)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.networks:
        print(export(name, args.folder), flush=True)


if __name__ == "__main__":
    main()
