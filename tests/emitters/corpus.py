"""The one corpus that goes through every emitter, with the reference interpreter's results."""

import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import edges
import models
import numpy as np
from harness import ROOT, Array, Bound, Feed, Flowg, Relative

FIXTURES = ROOT / "fixtures" / "emitters"
ENCODINGS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 F16 BF16".split()
CODEBOOKS = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4".split()
# More than fifty, since formats of static shapes refuse those in which the data decides a size.
RANDOM_GRAPHS = 60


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
    # For all outputs, or for each.
    bounds: Bound | Sequence[Bound] = Relative(1e-4)
    # The same, where matmuls may round their operands.
    rounded_bounds: Bound | None = None
    # Whether the data decides a size.
    measures: bool = False
    # What a failure calls the outputs.
    outputs: list[str] = field(default_factory=list)


def reference(flowg: Flowg, model: Path, inputs: Feed, **sizes: int) -> Run:
    return Run(inputs, sizes, flowg.run(model, "ref", inputs, sizes))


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

    (logits,) = reference(flowg, path, feed(0, len(tokens)), S=1, C=16).expected
    spans = [(0, 5), (5, 6), (6, 7)]
    runs = [Run(feed(a, b), {"T": b - a, "O": b - a, "S": 1, "C": 16}, [logits[a:b]]) for a, b in spans]
    # The cache holds f16, so a key that differs in its last place as an f32 may differ by 0.001 there.
    return Case(path, runs, stateful=True, bounds=Relative(1e-3), rounded_bounds=Relative(2e-2))


def bert(flowg: Flowg) -> Case:
    models.bert(path := flowg.scratch / "bert.onnx")
    runs = []
    for batch, length in [(2, 7), (1, 33)]:
        ids = np.random.default_rng(length).integers(0, models.VOCABULARY, (batch, length))
        runs.append(reference(flowg, path, {"ids": ids, "mask": (ids % 5 > 0) * 1}, batch=batch, length=length))
    return Case(path, runs)


def convolutional(flowg: Flowg) -> Case:
    models.convolutional(path := flowg.scratch / "conv.onnx")
    return Case(path, [reference(flowg, path, {"image": floats(2, 3, 18, 18)}, batch=2)])


def images(flowg: Flowg) -> Case:
    """The composites on images, in each layout."""
    feed = {"x": floats(2, 4, 7, 6), "w": floats(6, 2, 3, 2), "bias": floats(6)}
    return Case(path := FIXTURES / "images.fgt", [reference(flowg, path, feed)])


def control(flowg: Flowg) -> Case:
    feeds = [{"x": floats(2, 3), "limit": np.array(limit, np.int32)} for limit in (5, 0, 1, 40)]
    return Case(path := FIXTURES / "control.fgt", [reference(flowg, path, feed) for feed in feeds])


def lux(flowg: Flowg) -> Case:
    """Maps with loops, branches and updates. Without the metadata, `ref` too gives its checks as outputs."""
    lines = flowg("compile", FIXTURES / "maps.lux", "--emit", "text").splitlines(keepends=True)
    (path := flowg.scratch / "maps.fgt").write_text("".join(line for line in lines if not line.startswith("metadata")))
    feeds = [{"x": floats(9, 3), "counts": np.array([0, 5, 1, 2, 7, 3, 3, 0, 4], np.int32) * times} for times in (1, 0)]
    return Case(path, [reference(flowg, path, feed, N=9) for feed in feeds])


def measure(flowg: Flowg) -> Case:
    feeds = [{"x": floats(9, 2), "wanted": np.array(wanted, np.int32)} for wanted in (6, -1, 100)]
    path = FIXTURES / "measure.fgt"
    return Case(path, [reference(flowg, path, feed, N=9) for feed in feeds], measures=True)


def layers(flowg: Flowg) -> Case:
    feed = {"x": floats(5, 8), "experts": floats(3, 4, 8), "chosen": np.array([2, 0, 2, -1, 7], np.int32)}
    feed |= {"cache": floats(3, 6, 1, 4), "positions": np.array([5, 0, 3, 9, 2], np.int32)}
    feed |= {"state": floats(3, 2, 4, 4), "decay": floats(5, 2).clip(0)}
    return Case(path := FIXTURES / "layers.fgt", [reference(flowg, path, feed)])


def kernel(flowg: Flowg) -> Case:
    """A custom operation with both a kernel and a body, alone and in a loop."""
    feeds = [{"x": floats(rows, 2), "limit": np.array(limit, np.int32)} for rows, limit in [(37, 3), (2, 0)]]
    return Case(path := FIXTURES / "kernel.fgt", [reference(flowg, path, feed, N=len(feed["x"])) for feed in feeds])


def computed(flowg: Flowg) -> Case:
    """`ref` imports it for each run's axes and bounds, and the emitters once for all."""
    models.computed(path := flowg.scratch / "computed.onnx")
    names = ["starts", "ends", "axes", "steps", "folded", "k"]
    lists = [([1, -1], [9, -9], [0, -1], [1, -2], [1], [2]), ([-4, 0], [4, 2], [2, 1], [2, 1], [-3], [1])]
    feeds = [{"x": floats(3, 4, 5)} | dict(zip(names, map(np.array, each), strict=True)) for each in lists]
    return Case(path, [reference(flowg, path, feed) for feed in feeds], measures=True)


def names(flowg: Flowg) -> Case:
    feed = {"x \"'\n*/ </script> `${x}` \u2028\\": floats(4), "__proto__": floats(2, 2).ravel()}
    return Case(path := FIXTURES / "names.fgt", [reference(flowg, path, feed)])


def edge(flowg: Flowg, name: str, f64: bool) -> Case:
    text, feed, bounds = edges.graph(name, [other for other in edges.NAMES if f64 or other != "f64"])
    (path := flowg.scratch / f"edges-{name}-{f64}.fgt").write_text(text)
    return Case(path, [reference(flowg, path, feed)], bounds=list(bounds.values()), outputs=list(bounds))


def random_graph(flowg: Flowg, path: Path) -> Case:
    files = sorted(path.parent.glob(f"{path.stem}.*.npy"), key=lambda file: (len(file.name), file))
    measures = " = measure(" in path.read_text()
    return Case(path, [reference(flowg, path, {file.name: np.load(file) for file in files})], measures=measures)


def many_operands(flowg: Flowg) -> Case:
    """One dispatch that reads more buffers than WebGPU binds, of every width."""
    kinds = ["f32", "i8", "f16", "i64", "bool"] * 4
    feed = {f"x{i}": (floats(i + 1) * 9).astype(edges.TYPES[kind]) for i, kind in enumerate(kinds)}
    lines = [f'%x{i} = input "x{i}" : {kind}[{i + 1}] %y{i} = cast(%x{i}) f32' for i, kind in enumerate(kinds)]
    lines += [f'%all = concat({", ".join(f"%y{i}" for i in range(len(kinds)))}) axis=0 output "all" %all']
    (path := flowg.scratch / "many.fgt").write_text('flowg 1 function "main" {' + "\n".join(lines) + "}")
    return Case(path, [reference(flowg, path, feed)])


def large(flowg: Flowg) -> Case:
    models.large(path := flowg.scratch / "large.onnx")
    return Case(path, [reference(flowg, path, {"rows": np.array([65_999, 7, 65_536])})])


LLAMAS = {"llama-f32": ["F32"], "llama-q4_k": ["Q4_K"], "llama-mixed": ENCODINGS, "llama-codebooks": CODEBOOKS}
MAKERS: dict[str, Callable[[Flowg], Case]] = {
    make.__name__: make
    for make in (
        bert,
        convolutional,
        images,
        computed,
        control,
        lux,
        measure,
        layers,
        kernel,
        names,
        many_operands,
        large,
    )
}


def case_names(offers: frozenset[str]) -> list[str]:
    made = [name for name in MAKERS if name != "large" or name in offers]
    types = [f"edges-{name}" for name in edges.NAMES if name != "f64" or name in offers]
    return [*LLAMAS, *made, *types, *(f"random-{number}" for number in range(RANDOM_GRAPHS))]


class Corpus:
    """Makes each case once."""

    def __init__(self, flowg: Flowg) -> None:
        self.flowg = flowg
        self.cases: dict[tuple[str, bool], Case] = {}

    @cached_property
    def graphs(self) -> Path:
        """The folder of random graphs: FLOWG_WRITE_GRAPHS, or a new one. The agreement tests fill it if it is empty."""
        folder = Path(os.environ.get("FLOWG_WRITE_GRAPHS", self.flowg.scratch)).resolve()
        if not any(folder.glob("random_*.fgt")):
            settings = {"FLOWG_TEST_CPU_ONLY": "1", "FLOWG_RANDOM_GRAPHS": str(RANDOM_GRAPHS)}
            command = "cargo test -q --workspace --locked --test agreement -- --exact graphs::random_graphs".split()
            subprocess.run(
                command, cwd=ROOT, env=os.environ | settings | {"FLOWG_WRITE_GRAPHS": str(folder)}, check=True
            )
        return folder

    def case(self, name: str, has_f64: bool) -> Case:
        key = (name, has_f64 and name.startswith("edges"))
        if key not in self.cases:
            self.cases[key] = self.make(*key)
        return self.cases[key]

    def make(self, name: str, casts_to_f64: bool) -> Case:
        match name.split("-"):
            case ["llama", _]:
                return llama(self.flowg, name, LLAMAS[name])
            case ["edges", dtype]:
                return edge(self.flowg, dtype, casts_to_f64)
            case ["random", number]:
                return random_graph(self.flowg, self.graphs / f"random_{number}.fgt")
            case _:
                return MAKERS[name](self.flowg)
