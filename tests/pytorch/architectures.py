"""ResNet-18, ViT, BERT and GPT-2: the published checkpoints, or small forms of them with random weights."""

import re
from collections.abc import Callable
from functools import partial

import torch
import transformers as hub
from huggingface_hub import hf_hub_download
from programs import Program
from safetensors.torch import load_file
from torch.export import Dim


def in_timm(name: str) -> str:
    """What timm calls a tensor of a ResNet."""
    name = re.sub(r"resnet.encoder.stages.(\d).layers", lambda found: f"layer{int(found[1]) + 1}", name)
    name = name.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
    name = name.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")
    name = name.replace("convolution", "conv").replace("normalization", "bn")
    return re.sub(r"layer\.(\d)\.(conv|bn)", lambda found: f"{found[2]}{int(found[1]) + 1}", name)


def resnet(published: bool) -> Program:
    widths = [(64 if published else 8) << stage for stage in range(4)]
    model = hub.ResNetForImageClassification(
        hub.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=widths, embedding_size=widths[0], num_labels=1000
        )
    )
    if published:
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        model.load_state_dict({name: weights[in_timm(name)] for name in model.state_dict()})
    feeds = [{"pixel_values": torch.randn(*shape)} for shape in [(2, 3, 224, 224), (1, 3, 160, 131)]]
    return Program(model, feeds, {"pixel_values": {0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}})


def vit(published: bool) -> Program:
    config = hub.ViTConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    kind = hub.ViTForImageClassification
    model = kind.from_pretrained("google/vit-base-patch16-224") if published else kind(config)
    feeds = [{"pixel_values": torch.randn(batch, 3, 224, 224)} for batch in (2, 1)]
    return Program(model, feeds, {"pixel_values": {0: Dim.AUTO}})


def text(model: torch.nn.Module, tokens: range = range(99)) -> Program:
    """The last sequence of each batch is padded."""
    feeds = []
    for batch, length in [(2, 9), (3, 20), (1, 5)]:
        feeds.append(
            {
                "input_ids": torch.randint(tokens.start, tokens.stop, (batch, length)),
                "attention_mask": torch.ones(batch, length).long(),
            }
        )
        feeds[-1]["attention_mask"][-1, -3:] = 0
    return Program(model, feeds, {name: {0: Dim.AUTO, 1: Dim.AUTO} for name in feeds[0]})


def bert(published: bool) -> Program:
    config = hub.BertConfig(vocab_size=99, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    if not published:
        return text(hub.BertModel(config))
    # Words. On the unused tokens before them, PyTorch's own f32 lies up to 5e-4 from its f64.
    return text(hub.BertModel.from_pretrained("google-bert/bert-base-uncased"), range(2000, 10_000))


def gpt2(published: bool) -> Program:
    config = hub.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = hub.GPT2LMHeadModel.from_pretrained("openai-community/gpt2") if published else hub.GPT2LMHeadModel(config)
    model.config.use_cache = False
    if not published:
        # PyTorch fails to decompose it otherwise.
        model.set_attn_implementation("eager")
    return text(model)


NETWORKS: dict[str, Callable[[], Program]] = {
    f"{make.__name__}{suffix}": partial(make, bool(suffix))
    for suffix in ("", "-published")
    for make in (resnet, vit, bert, gpt2)
}
