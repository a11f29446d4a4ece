"""Other people's runtimes, each of which runs one of flowg's formats. None of them sees anything but the output."""

import math
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import edges
import numpy as np
from corpus import Case
from harness import Array, Flowg


class Consumer(ABC):
    """Started once, for the whole corpus."""

    # Which of "f64", "measure" and "large" weights it is tried on, and whether its matmuls may round their operands.
    offers: frozenset[str] = frozenset()
    rounds = False

    def __init__(self, flowg: Flowg) -> None:
        self.flowg = flowg

    @abstractmethod
    def results(self, case: Case) -> Iterator[list[Array]]:
        """The outputs of each run."""

    def close(self) -> None:  # noqa: B027
        """Ends whatever it started."""

    def emit(self, case: Case, kind: str, sizes: dict[str, int] | None = None) -> Path:
        """Compiles twice, since the same input must give the same bytes."""
        self.emitted = getattr(self, "emitted", 0) + 1
        paths = [self.flowg.scratch / f"{kind}-{self.emitted}-{copy}" / f"model.{kind}" for copy in "ab"]
        contents = []
        for path in paths:
            path.parent.mkdir()
            self.flowg("compile", case.model, "--emit", kind, "-o", path, sizes=sizes)
            files = sorted(file for file in path.parent.rglob("*") if file.is_file())
            contents.append([(file.relative_to(path.parent), file.read_bytes()) for file in files])
        assert contents[0] == contents[1], "two compilations gave different bytes"
        return paths[0]


class Wgpu(Consumer):
    """The device `webgpu`, in a process for each run. A language model's runs are one, so that its cache lasts."""

    offers, rounds = frozenset({"measure", "large"}), True
    device = "webgpu"

    def results(self, case: Case) -> Iterator[list[Array]]:
        if not case.stateful:
            yield from (self.flowg.run(case.model, self.device, run.inputs, {}) for run in case.runs)
            return
        tokens, path = [run.inputs["tokens"] for run in case.runs], self.flowg.scratch / "logits.npy"
        listed = ",".join(map(str, np.concatenate(tokens)))
        # The bounds allow for operands in f16, and not in 8 bits.
        with mock.patch.dict(os.environ, {"FLOWG_TARGET": "integer_dot=0"} if self.device == "webgpu" else {}):
            self.flowg("run", case.model, "--device", self.device, "--tokens", listed, "--logits", path, "--batch=3")
        yield from ([rows] for rows in np.split(np.load(path), np.cumsum([len(part) for part in tokens[:-1]])))


class Wasmtime(Wgpu):
    device = "wasm"


class OnnxRuntime(Consumer):
    offers = frozenset({"f64", "measure"})

    def results(self, case: Case) -> Iterator[list[Array]]:
        import ctypes

        import onnx
        import onnxruntime as ort

        path = self.emit(case, "onnx")
        onnx.checker.check_model(path, full_check=True)
        graph, session = onnx.load(path).graph, ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        steps = sum(node.ByteSize() for node in graph.node if node.op_type not in ("Constant", "If", "Loop"))
        assert path.stat().st_size - steps < 1.1 * case.model.stat().st_size + 200_000, "the weights have grown"
        dtype = onnx.helper.tensor_dtype_to_np_dtype

        def length(product: str) -> int:
            factors = (factor.strip() for factor in product.split("*"))
            return math.prod(int(factor) if factor.isdigit() else case.runs[0].sizes[factor] for factor in factors)

        def zeros(port: onnx.ValueInfoProto) -> Array:
            ty = port.type.tensor_type
            return np.zeros([length(d.dim_param or str(d.dim_value)) for d in ty.shape.dim], dtype(ty.elem_type))

        def given(value: Array) -> object:
            code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.require(value, requirements="C"), code)

        state = [zeros(port) for port in graph.input[len(case.runs[0].inputs) :]]
        for run in case.runs:
            values = [*run.inputs.values(), *state]
            feed = {port.name: given(value) for port, value in zip(graph.input, values, strict=True)}
            outputs = [
                np.frombuffer(
                    ctypes.string_at(x.data_ptr(), x.tensor_size_in_bytes()), dtype(x.element_type())
                ).reshape(x.shape())
                for x in session.run_with_ort_values([port.name for port in graph.output], feed)
            ]
            state = outputs[len(run.expected) :]
            yield outputs[: len(run.expected)]


def weights_beside(path: Path) -> list[Array]:
    """The arguments of `@main` that are weights, whose keys sort in the order of the arguments."""
    import ml_dtypes  # noqa: F401  It teaches NumPy bf16.
    from safetensors.numpy import load_file

    beside = Path(f"{path}.safetensors")
    return [value for _, value in sorted(load_file(beside).items())] if beside.exists() else []


def described(tensor: str) -> tuple[list[int], np.dtype[Any]]:
    *lengths, element = tensor.removeprefix("tensor<").removesuffix(">").split("x")
    return [int(length) for length in lengths], edges.TYPES["bool" if element == "i1" else element.replace("ui", "u")]


class Mlir(Consumer):
    """What the consumers of MLIR share: one compilation for each set of sizes, and state that is handed on."""

    kind: str

    @abstractmethod
    def load(self, path: Path) -> Callable[[list[Array]], list[Array]]:
        """The function `@main`."""

    def results(self, case: Case) -> Iterator[list[Array]]:
        sizes = None
        state: list[Array] = []
        for run in case.runs:
            if run.sizes != sizes:
                path = self.emit(case, self.kind, sizes := run.sizes)
                main, weights = self.load(path), weights_beside(path)
            if not state:
                ports = re.findall(r"%\w+: (tensor<\w+>) \{flowg.name", path.read_text())[len(run.inputs) :]
                state = [np.zeros(*described(port)) for port in ports]
            outputs = main([*run.inputs.values(), *state, *weights])
            state = outputs[len(run.expected) :]
            yield [self.typed(got, want) for got, want in zip(outputs, run.expected, strict=False)]

    def typed(self, got: Array, want: Array) -> Array:
        return got


def jax_function(text: str) -> Callable[[list[Array]], list[Array]]:
    import jax
    import jax.extend

    jax.config.update("jax_enable_x64", True)
    backend = jax.extend.backend.get_backend("cpu")
    executable = backend.compile_and_load(text, backend.devices()[:1], jax.extend.backend.get_compile_options(1, 1))
    return lambda inputs: [np.asarray(x) for x in executable.execute([jax.device_put(x) for x in inputs])]


class Jax(Mlir):
    kind, offers = "stablehlo", frozenset({"f64"})

    def load(self, path: Path) -> Callable[[list[Array]], list[Array]]:
        return jax_function(path.read_text())


class Iree(Mlir):
    """IREE links no library of f64 functions, so it gets no f64."""

    kind = "linalg"
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        # docs/emitters.md has the reason.
        "--iree-preprocessing-pass-pipeline=builtin.module(util.func(convert-scf-to-cf))",
    ]

    def load(self, path: Path) -> Callable[[list[Array]], list[Array]]:
        import iree.compiler
        import iree.runtime as rt

        flags = [*self.flags, "--iree-llvmcpu-target-cpu=host"]
        config = rt.Config("local-sync")
        context = rt.SystemContext(config=config)
        context.add_vm_module(
            rt.VmModule.copy_buffer(context.instance, iree.compiler.compile_file(str(path), extra_args=flags))
        )
        function = context.modules.module.vm_module.lookup_function("main")
        signature = path.read_text().split(") -> (", 1)[1].split("\n  ) {", 1)[0]
        results = re.findall(r"^ *(tensor<\w+>)", signature, re.MULTILINE)

        def buffer(value: Array) -> Any:
            kind = {"b": "BOOL", "i": "INT", "u": "INT", "f": "FLOAT", "V": "BFLOAT"}[value.dtype.kind]
            element = getattr(rt.HalElementType, f"{kind}_{8 * value.itemsize}")
            bits = np.require(value, requirements="C").view(f"u{value.itemsize}")
            memory, usage = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
            return config.device.allocator.allocate_buffer_copy(memory, usage, config.device, bits, element)

        def main(inputs: list[Array]) -> list[Array]:
            arguments, outputs = rt.VmVariantList(len(inputs)), rt.VmVariantList(len(results))
            for value in inputs:
                arguments.push_ref(buffer(value))
            context.vm_context.invoke(function, arguments, outputs)
            arrays = []
            for index, (lengths, dtype) in enumerate(map(described, results)):
                mapped = outputs.get_as_object(index, rt.HalBufferView).map()
                arrays.append(mapped.asarray(lengths, np.dtype(f"u{dtype.itemsize}")).view(dtype).copy())
            return arrays

        return main

    def typed(self, got: Array, want: Array) -> Array:
        """Linalg's integers have no sign."""
        return got.view(want.dtype) if want.dtype.kind == "u" and got.dtype == f"i{want.itemsize}" else got


class Triton(Consumer):
    """Triton's interpreter, unless TRITON_INTERPRET=0 asks for the GPU."""

    offers, rounds = frozenset({"f64", "measure"}), True

    def results(self, case: Case) -> Iterator[list[Array]]:
        os.environ.setdefault("TRITON_INTERPRET", "1")
        import torch

        def tensor(value: Array) -> Any:
            bits = torch.from_numpy(value.copy().view(f"i{value.itemsize}"))
            return bits.view(getattr(torch, value.dtype.name))

        def array(value: Any) -> Array:
            bits: Array = value.view(getattr(torch, f"int{8 * value.itemsize}")).cpu().numpy()
            return bits.view(str(value.dtype).removeprefix("torch."))

        loader = SourceFileLoader("model", str(self.emit(case, "triton")))
        program = ModuleType(loader.name)
        program.__file__, sys.modules[loader.name] = loader.path, program
        loader.exec_module(program)
        for run in case.runs:
            sizes = {name: size for name, size in run.sizes.items() if name in ("S", "C")}
            yield [array(output) for output in program.run(*map(tensor, run.inputs.values()), **sizes)]
