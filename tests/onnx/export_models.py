#!/usr/bin/env python3
"""Exports the published ResNet-50, ViT and GPT-2 with its cache to ONNX. Needs torch and transformers."""

import argparse
from pathlib import Path

import torch
import transformers


class Classifier(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values).logits


class Decoder(Classifier):
    """Takes and gives the keys and values of each layer as plain tensors."""

    def forward(self, input_ids: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
        positions, past = rest[0], rest[1:]
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        hidden = torch.arange(past[0].shape[2] + input_ids.shape[1]) > positions[:, None, :, None]
        mask = hidden * torch.finfo(torch.float32).min
        logits = self.model(input_ids, past_key_values=cache, position_ids=positions, attention_mask=mask).logits
        return logits, *[half for layer in cache.layers for half in (layer.keys, layer.values)]


def export(model: torch.nn.Module, inputs: dict[str, tuple[torch.Tensor, dict[int, str]]], file: Path) -> None:
    examples, axes = tuple(x for x, _ in inputs.values()), {name: free for name, (_, free) in inputs.items()}
    partial = file.with_suffix(".part")
    torch.onnx.export(model.eval(), examples, str(partial), input_names=list(inputs), dynamic_axes=axes, dynamo=False)
    partial.replace(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    picture, classifier = torch.randn(2, 3, 224, 224), transformers.AutoModelForImageClassification.from_pretrained
    resnet, vit = classifier("microsoft/resnet-50"), classifier("google/vit-base-patch16-224")
    export(
        Classifier(resnet), {"pixel_values": (picture, {0: "batch", 2: "height", 3: "width"})}, folder / "resnet.onnx"
    )
    export(Classifier(vit), {"pixel_values": (picture, {0: "batch"})}, folder / "vit.onnx")
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", attn_implementation="eager")
    tokens = {name: (torch.arange(4, 7)[None], {1: "new"}) for name in ("input_ids", "positions")}
    cache = {f"past_{index}": (torch.randn(1, 12, 4, 64), {2: "past"}) for index in range(24)}
    export(Decoder(gpt2), tokens | cache, folder / "gpt2.onnx")


if __name__ == "__main__":
    main()
