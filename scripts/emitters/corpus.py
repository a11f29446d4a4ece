"""The one corpus that goes through every emitter, with the reference interpreter's results."""

import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import edges
import models
import numpy as np
import onnx
from models import Array
from onnx import numpy_helper

FIXTURES = Path(__file__).parents[2] / "fixtures" / "emitters"
ENCODINGS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 F16 BF16".split()

Feed = dict[str, Array]


@dataclass
class Run:
    inputs: Feed
    sizes: dict[str, int]
    expected: list[Array]


@dataclass
class Case:
    model: Path
    runs: list[Run]
    # Whether each run starts from the state that the one before it left.
    stateful: bool = False
    # How far a result may lie from the expected one, as a part of the largest expected value. None compares each
    # element by itself, to a few units in the last place of its type.
    tolerance: float | None = 1e-4
    # The same, where products may round their operands.
    rounded_tolerance: float | None = None
    # What only some formats have, such as "measure".
    needs: set[str] = field(default_factory=set)


class Flowg:
    def __init__(self, program: str, scratch: Path) -> None:
        self.program, self.scratch = program, scratch

    def __call__(self, *arguments: str | Path, sizes: dict[str, int] | None = None) -> str:
        dims = [f"--dim={name}={size}" for name, size in (sizes or {}).items()]
        done = subprocess.run([self.program, *arguments, *dims], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip())
        return done.stdout

    def run(self, model: Path, device: str, inputs: Feed, sizes: dict[str, int]) -> list[Array]:
        """One run in a process of its own. Inputs are given in the model's order."""
        folder = self.scratch / "run"
        folder.mkdir(exist_ok=True)
        for stale in folder.iterdir():
            stale.unlink()
        for index, value in enumerate(inputs.values()):
            onnx.save_tensor(numpy_helper.from_array(value), folder / f"input_{index}.pb")
        files = [f"--input={folder}/input_{index}.pb" for index in range(len(inputs))]
        self(
            "run",
            model,
            "--device",
            device,
            "--allow-kernels",
            *files,
            "--output-dir",
            folder,
            "--output-format=pb",
            sizes=sizes,
        )
        count = len(list(folder.glob("output_*.pb")))
        return [numpy_helper.to_array(onnx.load_tensor(folder / f"output_{index}.pb")) for index in range(count)]

    def reference(self, model: Path, inputs: Feed, **sizes: int) -> Run:
        return Run(inputs, sizes, self.run(model, "ref", inputs, sizes))


def floats(*shape: int) -> Array:
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def llama(flowg: Flowg, name: str, encodings: list[str]) -> Case:
    """A prompt and then single tokens, whose logits are those of the whole text only if the cache is carried."""
    path, tokens = flowg.scratch / f"{name}.gguf", np.array([3, 47, 0, 21, 21, 8, 30], np.int32)
    models.llama(path, encodings)

    def feed(start: int, end: int) -> Feed:
        count, positions = end - start, np.arange(start, end, dtype=np.int32)
        wanted, sequences = np.arange(count, dtype=np.int32), np.zeros(count, np.int32)
        return {"tokens": tokens[start:end], "positions": positions, "sequences": sequences, "wanted": wanted}

    (logits,) = flowg.reference(path, feed(0, len(tokens)), S=1, C=16).expected
    spans = [(0, 5), (5, 6), (6, 7)]
    runs = [Run(feed(a, b), {"T": b - a, "O": b - a, "S": 1, "C": 16}, [logits[a:b]]) for a, b in spans]
    # The cache holds f16, so a key that differs in its last place as an f32 may differ by 0.001 there.
    return Case(path, runs, stateful=True, tolerance=1e-3, rounded_tolerance=2e-2)


def bert(flowg: Flowg) -> Case:
    models.bert(path := flowg.scratch / "bert.onnx")
    runs = []
    for batch, length in [(2, 7), (1, 33)]:
        ids = np.random.default_rng(length).integers(0, models.VOCABULARY, (batch, length))
        runs.append(flowg.reference(path, {"ids": ids, "mask": (ids % 5 > 0) * 1}, batch=batch, length=length))
    return Case(path, runs)


def convolutional(flowg: Flowg) -> Case:
    models.convolutional(path := flowg.scratch / "conv.onnx")
    return Case(path, [flowg.reference(path, {"image": floats(2, 3, 18, 18)}, batch=2)])


def control(flowg: Flowg) -> Case:
    feeds = [{"x": floats(2, 3), "limit": np.array(limit, np.int32)} for limit in (5, 0, 1, 40)]
    return Case(path := FIXTURES / "control.fgt", [flowg.reference(path, feed) for feed in feeds])


def lux(flowg: Flowg) -> Case:
    """Maps with loops, branches and updates. Without the metadata, `ref` too gives its checks as outputs."""
    lines = flowg("compile", FIXTURES / "maps.lux", "--emit", "text").splitlines(keepends=True)
    (path := flowg.scratch / "maps.fgt").write_text("".join(line for line in lines if not line.startswith("metadata")))
    feeds = [{"x": floats(9, 3), "counts": np.array([0, 5, 1, 2, 7, 3, 3, 0, 4], np.int32) * times} for times in (1, 0)]
    return Case(path, [flowg.reference(path, feed, N=9) for feed in feeds])


def measure(flowg: Flowg) -> Case:
    feeds = [{"x": floats(9, 2), "wanted": np.array(wanted, np.int32)} for wanted in (6, -1, 100)]
    path = FIXTURES / "measure.fgt"
    return Case(path, [flowg.reference(path, feed, N=9) for feed in feeds], needs={"measure"})


def layers(flowg: Flowg) -> Case:
    feed = {"x": floats(5, 8), "experts": floats(3, 4, 8), "chosen": np.array([2, 0, 2, -1, 7], np.int32)}
    feed |= {"cache": floats(3, 6, 1, 4), "positions": np.array([5, 0, 3, 9, 2], np.int32)}
    feed |= {"state": floats(3, 2, 4, 4), "decay": floats(5, 2).clip(0)}
    return Case(path := FIXTURES / "layers.fgt", [flowg.reference(path, feed)])


def kernel(flowg: Flowg) -> Case:
    """A custom operation with both a kernel and a body, alone and in a loop."""
    feeds = [{"x": floats(rows, 2), "limit": np.array(limit, np.int32)} for rows, limit in [(37, 3), (2, 0)]]
    return Case(path := FIXTURES / "kernel.fgt", [flowg.reference(path, feed, N=len(feed["x"])) for feed in feeds])


def computed(flowg: Flowg) -> Case:
    """`ref` imports it for each run's axes and bounds, and the emitters once for all."""
    models.computed(path := flowg.scratch / "computed.onnx")
    names = ["starts", "ends", "axes", "steps", "folded", "k"]
    lists = [([1, -1], [9, -9], [0, -1], [1, -2], [1], [2]), ([-4, 0], [4, 2], [2, 1], [2, 1], [-3], [1])]
    feeds = [{"x": floats(3, 4, 5)} | dict(zip(names, map(np.array, each), strict=True)) for each in lists]
    return Case(path, [flowg.reference(path, feed) for feed in feeds], needs={"measure"})


def names(flowg: Flowg) -> Case:
    feed = {"x \"'\n*/ </script> `${x}` \u2028\\": floats(4), "__proto__": floats(2, 2).ravel()}
    return Case(path := FIXTURES / "names.fgt", [flowg.reference(path, feed)])


def edge(flowg: Flowg, name: str, f64: bool) -> Case:
    text, feed = edges.graph(name, [other for other in edges.NAMES if f64 or other != "f64"])
    (path := flowg.scratch / f"edges-{name}-{f64}.fgt").write_text(text)
    return Case(path, [flowg.reference(path, feed)], tolerance=None)


def random_graph(flowg: Flowg, path: Path) -> Case:
    files = sorted(path.parent.glob(f"{path.stem}.*.npy"), key=lambda file: (len(file.name), file))
    needs = {"measure"} if " = measure(" in path.read_text() else set()
    return Case(path, [flowg.reference(path, {file.name: np.load(file) for file in files})], needs=needs)


def many_operands(flowg: Flowg) -> Case:
    """One dispatch that reads more buffers than WebGPU binds, of every width."""
    kinds = ["f32", "i8", "f16", "i64", "bool"] * 4
    feed = {f"x{i}": (floats(i + 1) * 9).astype(edges.TYPES[kind]) for i, kind in enumerate(kinds)}
    lines = [f'%x{i} = input "x{i}" : {kind}[{i + 1}] %y{i} = cast(%x{i}) f32' for i, kind in enumerate(kinds)]
    lines += [f'%all = concat({", ".join(f"%y{i}" for i in range(len(kinds)))}) axis=0 output "all" %all']
    (path := flowg.scratch / "many.fgt").write_text('flowg 1 function "main" {' + "\n".join(lines) + "}")
    return Case(path, [flowg.reference(path, feed)])


def large(flowg: Flowg) -> Case:
    models.large(path := flowg.scratch / "large.onnx")
    return Case(path, [flowg.reference(path, {"rows": np.array([65_999, 7, 65_536])})])


def cases(flowg: Flowg, graphs: list[Path], offers: frozenset[str]) -> Iterator[tuple[str, Callable[[], Case]]]:
    """Each case's name, and what makes it."""
    f64 = "f64" in offers
    for name, encodings in [("llama-f32", ["F32"]), ("llama-q4_k", ["Q4_K"]), ("llama-mixed", ENCODINGS)]:
        yield name, partial(llama, flowg, name, encodings)
    graphs_by_hand = [control, lux, measure, layers, kernel, names, many_operands]
    for make in (bert, convolutional, computed, *graphs_by_hand, *[large] * ("large" in offers)):
        yield make.__name__, partial(make, flowg)
    for name in edges.NAMES if f64 else edges.NAMES[:-1]:
        yield f"edges-{name}", partial(edge, flowg, name, f64)
    for number, path in enumerate(graphs):
        yield f"random-{number}", partial(random_graph, flowg, path)
