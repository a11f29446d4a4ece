"""Differentiates whole imported models in Lux, and compares the gradients and the optimizers' steps with PyTorch's."""

import numpy as np
import pytest
import torch
from architectures import NETWORKS
from checkpoints import CONFIGS, random_model
from harness import ALL, Flowg

pytestmark = pytest.mark.filterwarnings("ignore")


def lux(folder, source, device="cpu", **arrays):
    """The arrays that a program writes to found.npz. It has these in `given`."""
    np.savez(folder / "given.npz", **arrays)
    (folder / "case.lux").write_text(
        f'let given = read_array("{folder}/given.npz")\n' + source.replace("FOUND", f'"{folder}/found.npz"')
    )
    Flowg(folder)("run", folder / "case.lux", "--device", device)
    return dict(np.load(folder / "found.npz"))


def assert_near(found, wanted, share, name, least=0.0):
    wanted = wanted.detach().numpy()
    assert found.shape == wanted.shape, name
    assert abs(found - wanted).max() <= share * max(abs(wanted).max(), least), name


@pytest.mark.parametrize(
    ("name", "device"),
    [
        (name, device)
        for name in ("resnet", "vit", "bert", "gpt2")
        for device in ("cpu", "vulkan")
        if ALL or device == "cpu"
    ],
)
def test_a_program_by_its_weights(name, device, tmp_path):
    torch.manual_seed(0)
    program = NETWORKS[name]()
    model, feed = program.model.eval(), program.feeds[0]
    torch.export.save(torch.export.export(model, (), feed), tmp_path / "model.pt2")
    sum(torch.sin(y).mean() for y in model(**feed).values()).backward()
    source = f"""
        import model from "model.pt2"
        let outputs = |w| with_weights(model, w)({", ".join(f"{key} = given.{key}" for key in feed)})
        write(FOUND, grad(|w| sum(ravel(each_array(|y| mean(sin(y)), outputs(w)))))(weights(model)))
    """
    found = lux(tmp_path, source, device, **{key: x.numpy() for key, x in feed.items()})
    wanted = {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}
    # The keys' biases have a gradient of 0, and so only rounding.
    least = 1e-3 * max(float(abs(gradient).max()) for gradient in wanted.values())
    for key, gradient in wanted.items():
        assert_near(found[key], gradient, 1e-3, key, least)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("sgd(0.05, momentum = 0.9)", lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9)),
        ("adam(0.01)", lambda weights: torch.optim.Adam(weights, 0.01)),
        ("adam(0.01, decay = 0.1)", lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0.1)),
    ],
)
def test_training(ours, theirs, tmp_path):
    torch.manual_seed(0)
    x, labels = torch.randn(20, 16, 5).double(), torch.randint(3, (20, 16))
    weights = {"a": torch.randn(8, 5).double(), "b": torch.randn(3, 8).double()}
    source = f"""
        import nn
        import optimize
        let loss = |w, step| nn.cross_entropy(tanh(given.x[step] @ w.a.T) @ w.b.T, given.labels[step])
        write(FOUND, optimize.train(loss, {{a: given.a, b: given.b}}, optimize.{ours}, 20).0)
    """
    found = lux(tmp_path, source, x=x, labels=labels, **weights)
    optimizer = theirs([weight.requires_grad_() for weight in weights.values()])
    for rows, wanted in zip(x, labels, strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(torch.tanh(rows @ weights["a"].T) @ weights["b"].T, wanted).backward()
        optimizer.step()
    for key, weight in weights.items():
        assert_near(found[key], weight, 1e-10, key)


@pytest.mark.parametrize("name", ["llama-biases", "mixtral", "qwen3_5"])
def test_a_language_model_by_its_embeddings(name, tmp_path):
    """The gradient passes every layer, and the KV cache, which is f16."""
    model, tokens = random_model(CONFIGS[name], seed=1), torch.arange(3, 15)
    model.save_pretrained(tmp_path / "model")
    embeddings = model.get_input_embeddings()(tokens).detach().requires_grad_()
    torch.nn.functional.cross_entropy(model(inputs_embeds=embeddings[None]).logits[0], tokens + 1).backward()
    source = """
        import nn
        import llm from "model" with (S = 1, C = 16)
        let (tokens, places) = (i32(given.tokens), iota([12]))
        let loss = |x| nn.cross_entropy(llm(tokens, places, places * 0, places, token_embd = x), tokens + 1)
        write(FOUND, {slopes: grad(loss)(given.embeddings)})
    """
    found = lux(tmp_path, source, tokens=tokens, embeddings=embeddings.detach())
    assert_near(found["slopes"], embeddings.grad, 1e-2, name)
