"""A model that flowg compiled to Triton kernels. PyTorch only holds and copies memory.

    outputs = run(*inputs, **sizes)

It runs on the current CUDA device, or on the CPU if TRITON_INTERPRET=1. Large weights are read from this file's name
with ".safetensors" added. `sizes` gives the symbols that no input's shape does. State lasts until `reset()`.
"""

import json
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

Sizes = dict[str, int]
Size = Callable[[Sizes], int]
# A size that must not be negative, and what it means if it is.
Condition = tuple[Size, str]


class Port(NamedTuple):
    name: str
    dtype: torch.dtype
    # For each axis, the symbol that it is, or else None.
    symbols: list[str | None]
    shape: Callable[[Sizes], list[int]]
    buffer: int


class Launch(NamedTuple):
    name: str
    kernel: Any
    buffers: list[int]
    # The number of programs, then the kernel's scalars.
    sizes: Callable[[Sizes], list[int]]


class Block(NamedTuple):
    """A stretch with no branch in it. `after` reads its buffers, sets what it measures, and gives the next block."""

    conditions: list[Condition]
    launches: list[Launch]
    after: Callable[[Callable[[int, torch.dtype], int], Sizes], int | None]


class Program:
    def __init__(
        self,
        bounds: dict[str, tuple[int, float]],
        constants: dict[int, str | bytes],
        states: dict[int, Size],
        working: dict[int, Size],
        inputs: list[Port],
        outputs: list[Port],
        entropy: bool,
        assertions: list[str],
        conditions: list[Condition],
        blocks: list[Block],
    ) -> None:
        self.bounds, self.constants, self.states, self.working = bounds, constants, states, working
        self.inputs, self.outputs, self.conditions, self.blocks = inputs, outputs, conditions, blocks
        # The last input may be random bits, and the last output the index of an assertion that failed.
        self.entropy = self.inputs.pop() if entropy else None
        self.failed, self.assertions = self.outputs.pop() if assertions else None, assertions
        self.device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
        self.lasting: dict[int, torch.Tensor] = {}
        self.state_sizes: list[int] | None = None

    def constant(self, source: str | bytes) -> torch.Tensor:
        if isinstance(source, bytes):
            data = bytearray(source or bytes(1))
        else:
            with open(f"{__file__}.safetensors", "rb") as file:
                start, end = json.loads(file.read(int.from_bytes(file.read(8), "little")))[source]["data_offsets"]
                file.seek(start, os.SEEK_CUR)
                if file.readinto(data := bytearray(end - start)) != len(data):
                    raise ValueError(f"{file.name} is cut short")
        return torch.frombuffer(data, dtype=torch.uint8).to(self.device)

    def bind(self, inputs: tuple[torch.Tensor, ...], given: Sizes) -> Sizes:
        if len(inputs) != len(self.inputs):
            raise TypeError(f"the inputs are {[port.name for port in self.inputs]}, but {len(inputs)} were given")
        sizes = {name: least for name, (least, most) in self.bounds.items() if least == most} | given
        for port, tensor in zip(self.inputs, inputs, strict=True):
            sizes = {name: n for name, n in zip(port.symbols, tensor.shape, strict=False) if name} | sizes
        sizes = Known(sizes)
        for name, size in sizes.items():
            if name not in self.bounds or not self.bounds[name][0] <= size <= self.bounds[name][1]:
                raise ValueError(f"{name} cannot be {size}; the sizes and their bounds are {self.bounds}")
        for port, tensor in zip(self.inputs, inputs, strict=True):
            if (tensor.dtype, list(tensor.shape)) != (port.dtype, port.shape(sizes)):
                wanted, found = f"{port.dtype}{port.shape(sizes)}", f"{tensor.dtype}{list(tensor.shape)}"
                raise ValueError(f"input {port.name!r} must be {wanted}, but is {found}")
        return sizes

    def buffers(self, sizes: Sizes) -> dict[int, torch.Tensor]:
        def allocate(make: Callable[..., torch.Tensor], size: Size) -> torch.Tensor:
            return make(max(size(sizes), 8), dtype=torch.uint8, device=self.device)

        self.lasting |= {index: self.constant(x) for index, x in self.constants.items() if index not in self.lasting}
        state_sizes = [size(sizes) for size in self.states.values()]
        if self.state_sizes is None:
            self.lasting |= {index: allocate(torch.zeros, size) for index, size in self.states.items()}
            self.state_sizes = state_sizes
        elif state_sizes != self.state_sizes:
            raise ValueError("the state was made for other sizes; call reset() first")
        return self.lasting | {index: allocate(torch.empty, size) for index, size in self.working.items()}

    def run(self, /, *inputs: torch.Tensor, **given: int) -> tuple[torch.Tensor, ...]:
        def check(conditions: list[Condition]) -> None:
            for size, fault in conditions:
                if size(sizes) < 0:
                    raise ValueError(f"{fault}, with {dict(sizes)}")

        def view(buffer: int, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
            return buffers[buffer][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

        sizes = self.bind(inputs, given)
        check(self.conditions)
        buffers = self.buffers(sizes)
        for port, tensor in zip(self.inputs, inputs, strict=True):
            view(port.buffer, port.dtype, port.shape(sizes)).copy_(tensor.detach())
        if self.entropy:
            view(self.entropy.buffer, torch.uint8, [4]).copy_(torch.tensor(list(os.urandom(4)), dtype=torch.uint8))
        number: int | None = 0
        while number is not None:
            block = self.blocks[number]
            check(block.conditions)
            for launch in block.launches:
                programs, *scalars = launch.sizes(sizes)
                if programs > 0:
                    launch.kernel[(programs,)](*(buffers[index] for index in launch.buffers), *scalars)
            number = block.after(lambda buffer, dtype: int(view(buffer, dtype, []).item()), sizes)
        if self.failed and (index := int(view(self.failed.buffer, torch.int32, []).item())) < len(self.assertions):
            raise ValueError(self.assertions[index])
        return tuple(view(port.buffer, port.dtype, port.shape(sizes)) for port in self.outputs)

    def reset(self) -> None:
        self.state_sizes = None


class Known(dict[str, int]):
    def __missing__(self, name: str) -> int:
        raise TypeError(f"no input gives the size {name}; pass {name}=N")


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Exact, by long division. A GPU's own goes through a rounded quotient, and misses that inf % inf is NaN."""
    x, y = tl.broadcast(a.to(tl.float64), b.to(tl.float64))
    divisor = tl.abs(y)
    bits = divisor.to(tl.int64, bitcast=True)
    is_normal = (bits >> 52) > 0
    rest = tl.where((tl.abs(x) < float("inf")) & (divisor > 0), tl.abs(x), float("nan"))
    while tl.max(((rest >= divisor) & is_normal).to(tl.int32)) > 0:
        aligned = (bits + (((rest.to(tl.int64, bitcast=True) >> 52) - (bits >> 52)) << 52)).to(tl.float64, bitcast=True)
        rest = tl.where((rest >= divisor) & is_normal, rest - tl.where(aligned <= rest, aligned, aligned * 0.5), rest)
    rest = tl.where(is_normal, rest, rest % divisor)
    return tl.where(x < 0, rest * -1, rest).to(a.dtype)
