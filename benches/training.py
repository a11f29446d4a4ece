#!/usr/bin/env python3
"""Time a step of Adam beside JAX under `jit`, on a small MLP and a small transformer, and print a Markdown table.

Both sides start from the same weights and batches, and must give the same first losses. A time is that of all steps
over their number. In `f32` both multiply exactly; in `reduced`, JAX has its default on a GPU, TF32, and flowg has
`--precision f16`. Needs jax and optax.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from arrays import flowg
from commands import milliseconds
from numpy.typing import NDArray

random = np.random.default_rng(0)
Array = NDArray[Any]
Arrays = dict[str, Array]
BATCHES, RATE, CHECKED = 8, 0.001, 5
LAYERS, WIDTH, HEADS, LENGTH, SEQUENCES, VOCABULARY = 4, 256, 4, 128, 16, 1024


def dense(name: str, outputs: int, inputs: int) -> Arrays:
    return {f"{name}_w": random.normal(0, inputs**-0.5, (outputs, inputs)), f"{name}_b": np.zeros(outputs)}


def linear(p: Arrays, name: str, x: Array) -> Array:
    return x @ p[f"{name}_w"].T + p[f"{name}_b"]


def mlp(p: Arrays, x: Array) -> Array:
    return linear(p, "c", jax.nn.relu(linear(p, "b", jax.nn.relu(linear(p, "a", x)))))


def transformer_weights() -> Arrays:
    weights = {"tokens": random.normal(0, 1, (VOCABULARY, WIDTH)), "places": random.normal(0, 1, (LENGTH, WIDTH))}
    for layer in range(LAYERS):
        weights |= dense(f"qkv{layer}", 3 * WIDTH, WIDTH) | dense(f"out{layer}", WIDTH, WIDTH)
        weights |= dense(f"up{layer}", 4 * WIDTH, WIDTH) | dense(f"down{layer}", WIDTH, 4 * WIDTH)
    return weights | dense("head", VOCABULARY, WIDTH)


def transformer(p: Arrays, tokens: Array) -> Array:
    x, normalized = p["tokens"][tokens] + p["places"], jax.nn.standardize
    for layer in range(LAYERS):
        qkv = linear(p, f"qkv{layer}", normalized(x)).reshape(SEQUENCES, LENGTH, 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)
        x += linear(p, f"out{layer}", mixed.reshape(x.shape))
        x += linear(p, f"down{layer}", jax.nn.gelu(linear(p, f"up{layer}", normalized(x)), approximate=False))
    return linear(p, "head", normalized(x)).reshape(-1, VOCABULARY)


@dataclass
class Model:
    """Logits from weights `p` and a batch `x`, in Lux and in JAX."""

    lux: str
    peer: Callable[[Arrays, Array], Array]
    weights: Arrays
    inputs: Array
    labels: Array


MODELS = {
    "mlp": Model(
        'linear(p, "c", nn.relu(linear(p, "b", nn.relu(linear(p, "a", x)))))',
        mlp,
        dense("a", 512, 784) | dense("b", 512, 512) | dense("c", 10, 512),
        random.normal(size=(BATCHES, 128, 784)).astype(np.float32),
        random.integers(10, size=(BATCHES, 128), dtype=np.int32),
    ),
    "transformer": Model(
        f"""var h = p.tokens[x] + p.places
        for layer in unroll(0..{LAYERS}) {{
            let packed = reshape(linear(p, "qkv{{layer}}", nn.layer_norm(h)), [{SEQUENCES}, {LENGTH}, 3, {HEADS}, -1])
            let qkv = transpose(packed, [2, 0, 3, 1, 4])
            let mixed = transpose(nn.attention(qkv[0], qkv[1], qkv[2], causal = true), [0, 2, 1, 3])
            h += linear(p, "out{{layer}}", reshape(mixed, shape(h)))
            h += linear(p, "down{{layer}}", nn.gelu(linear(p, "up{{layer}}", nn.layer_norm(h))))
        }}
        reshape(linear(p, "head", nn.layer_norm(h)), [-1, {VOCABULARY}])""",
        transformer,
        transformer_weights(),
        random.integers(VOCABULARY, size=(BATCHES, SEQUENCES, LENGTH), dtype=np.int32),
        random.integers(VOCABULARY, size=(BATCHES, SEQUENCES * LENGTH), dtype=np.int32),
    ),
}


def write_program(model: Model, steps: int, folder: Path) -> Path:
    weights: dict[str, Any] = {name: x.astype(np.float32) for name, x in model.weights.items()}
    np.savez(folder / "weights.npz", **weights)
    np.savez(folder / "batches.npz", x=model.inputs, y=model.labels)
    (path := folder / "train.lux").write_text(f"""import nn
import optimize
fn linear(p, name, x) {{ nn.linear(x, p["{{name}}_w"], p["{{name}}_b"]) }}
fn logits(p, x) {{ {model.lux} }}
fn main() {{
    let {{x, y}} = read_array("{folder}/batches.npz")
    let loss = |p, step| nn.cross_entropy(logits(p, x[step % {BATCHES}]), y[step % {BATCHES}])
    optimize.train(loss, read_array("{folder}/weights.npz"), optimize.adam({RATE}), {steps}).1
}}
""")
    return path


def trainer(model: Model, steps: int) -> Callable[[], list[Array]]:
    """A function that takes all steps in JAX, and gives their losses."""
    adam, batches = optax.adam(RATE), jax.device_put(list(zip(model.inputs, model.labels, strict=True)))

    def loss(p: Arrays, x: Array, y: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.peer(p, x), y).mean()

    def step(p: Arrays, memory: object, x: Array, y: Array) -> tuple[Arrays, object, Array]:
        value, gradient = jax.value_and_grad(loss)(p, x, y)
        change, memory = adam.update(gradient, memory)
        return optax.apply_updates(p, change), memory, value

    compiled = jax.jit(step, donate_argnums=(0, 1))

    def train() -> list[Array]:
        p = jax.device_put({name: x.astype(np.float32) for name, x in model.weights.items()})
        memory, losses = adam.init(p), []
        for index in range(steps):
            p, memory, value = compiled(p, memory, *batches[index % BATCHES])
            losses.append(value)
        jax.block_until_ready(p)
        return losses

    return train


def measure(args: argparse.Namespace, name: str, is_exact: bool, folder: Path) -> tuple[float, float]:
    path, flags = write_program(MODELS[name], args.steps, folder), [] if is_exact else ["--precision", "f16"]
    flowg(args, "run", path, *flags, "--output-dir", folder)
    with jax.default_matmul_precision("highest" if is_exact else "default"):
        train = trainer(MODELS[name], args.steps)
        ours, wanted = np.load(folder / "output_0.npy")[:CHECKED], np.array(train()[:CHECKED])
        if not np.allclose(ours, wanted, rtol=1e-3 if is_exact else 1e-2):
            sys.exit(f"{name}: the losses are {ours}, and JAX's {wanted}")
        theirs = statistics.median(milliseconds(train, args.repeats))
    report = flowg(args, "bench", path, *flags, "-r", args.repeats, "--json", *["--profile"] * args.profile)
    return json.loads(report)["results"][0]["median_ms"] / args.steps, theirs / args.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=["f32", "reduced"], default=["f32", "reduced"])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also print the time of each of flowg's dispatches")
    args = parser.parse_args()
    print(
        f"| model | matmuls | flowg on {args.device}, ms | JAX {jax.__version__}, ms | speed |\n|---|---|---|---|---|"
    )
    for name in args.models:
        for precision in args.precisions:
            with tempfile.TemporaryDirectory() as folder:
                ours, theirs = measure(args, name, precision == "f32", Path(folder))
            print(f"| {name} | {precision} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
