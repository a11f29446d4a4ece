"""flowg's IR: building a graph, rewriting it, and writing it out. docs/ir.md has the operations.

>>> from flowg.graph import Module
>>> module = Module()
>>> module.symbol("N")
'N'
>>> with module.function("main") as b:
...     x = b.input("x", "f32[N, 3]")
...     b.output("y", b.op("reduce", x * x + 1, "sum", axis=1))
>>> import flowg
>>> flowg.load(module, "cpu")(x=[[1, 2, 3]])["y"].tolist()
[17.0]
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._arrays import contiguous, of_numbers
from ._errors import InputError

__all__ = ["Builder", "Function", "Module", "Node", "State", "Value", "formats"]


def formats() -> list[str]:
    """The formats that `Module.emit` writes."""
    return _native.formats()


def dimensions(spelled: Sequence[str]) -> tuple[int | str, ...]:
    return tuple(int(dim) if dim.isdecimal() else dim for dim in spelled)


def spelling(value: object) -> str:
    """An attribute as the text form has it."""
    if isinstance(value, Mapping):
        return f"({' '.join(f'{name}={spelling(inner)}' for name, inner in value.items())})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spelling, value))}]"
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


def operator(name: str, is_reflected: bool = False) -> Callable[["Value", "Value | float"], "Value"]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        builder = self.builder
        operands = [self, other if isinstance(other, Value) else builder.constant(of_numbers(other, self.dtype))]
        result: Value = builder.op(name, *operands[:: -1 if is_reflected else 1])
        return result

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor within one function. Its operators are the IR's own, so `/` of integers truncates."""

    builder: "Builder"
    number: int
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]

    __array_ufunc__ = None
    __add__, __sub__, __mul__, __truediv__, __pow__ = map(operator, ["add", "sub", "mul", "div", "pow"])
    __radd__, __rsub__, __rmul__, __rtruediv__ = (operator(name, True) for name in ["add", "sub", "mul", "div"])
    __lt__, __le__, __gt__, __ge__, __and__, __or__ = map(operator, ["lt", "le", "gt", "ge", "and", "or"])
    __eq__, __ne__ = operator("eq"), operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return self.builder.op("neg", self)

    def __matmul__(self, other: "Value") -> Any:
        return self.builder.op("matmul", self, other, transpose_b=False, precision="exact")

    def __bool__(self) -> bool:
        raise TypeError("a value of a graph is not known while the graph is built; use the operation select or if")


@dataclass(frozen=True)
class State:
    """A tensor that is zero at load, and lasts from run to run."""

    module: "Module"
    number: int


@dataclass(frozen=True)
class Node:
    """An operation with its attributes as the text form has them, or `None` if it has bodies. Its operands and results
    are numbers of values within its function."""

    op: str
    attributes: str | None
    operands: tuple[int, ...]
    results: tuple[int, ...]


class Function:
    """A finished function, to read or to use as a body."""

    def __init__(self, native: _native.Function) -> None:
        self.native, self.name = native, native.name
        self.inputs = {name: number for name, number, _ in native.inputs()}
        self.outputs = dict(native.outputs())
        self.nodes = [Node(op, text, tuple(operands), tuple(results)) for op, text, operands, results in native.nodes()]


class Builder:
    """Builds one function, and checks each operation as it is added."""

    def __init__(self, module: "Module", name: str) -> None:
        self.module, self._native = module, _native.Builder(module.native, name)

    def _values(self, made: list[tuple[int, tuple[str, list[str]]]]) -> list[Value]:
        return [Value(self, number, np.dtype(dtype), dimensions(shape)) for number, (dtype, shape) in made]

    def _numbers(self, values: Sequence[Value]) -> list[int]:
        if not all(isinstance(value, Value) and value.builder is self for value in values):
            raise InputError("an operand must be a value of the same function; Builder.constant makes one of an array")
        return [value.number for value in values]

    def _slot(self, state: State) -> int:
        if state.module is not self.module:
            raise InputError("the state belongs to another module")
        return state.number

    def input(self, name: str, type: str) -> Value:
        """Adds an input of a type such as `f32[N, 3]`."""
        return self._values(self._native.input(name, type))[0]

    def output(self, name: str, value: Value) -> None:
        """Adds an output."""
        self._native.output(name, *self._numbers([value]))

    def constant(self, array: ArrayLike, name: str = "") -> Value:
        """A copy of an array, with its own type."""
        value: Value = self.op("constant", f"@{self.module.native.add_constant(name, contiguous(array))}")
        return value

    def state(self, state: State) -> Value:
        """What a state holds now."""
        value: Value = self.op("state", f"@{self._slot(state)}")
        return value

    def assign(self, state: State, value: Value) -> Value:
        """Overwrites a state, and gives what it then holds."""
        return self._values(self._native.assign(self._slot(state), *self._numbers([value])))[0]

    def op(self, name: str, /, *arguments: object, **attributes: object) -> Any:
        """Adds any operation, and gives its result, or a list if it has not just one.

        The values come first, and then the attributes as the text form has them: `b.op("reduce", x, "sum", axis=0)`,
        `b.op("reshape", x, ["N", 2])`. A dict is a nested struct, and a `Function` is a body. Elementwise operations
        broadcast their operands.
        """
        operands = [it for it in arguments if isinstance(it, Value)]
        if any(isinstance(it, np.ndarray) for it in arguments):
            raise InputError(f"{name}: an operand is an array; Builder.constant makes a value of it")
        words, bodies = [spelling(it) for it in arguments if not isinstance(it, Value)], []
        for key, given in attributes.items():
            if isinstance(given, Function):
                bodies.append(given.native)
            words.append(
                f"{key.removesuffix('_')}={f'@{len(bodies) - 1}' if isinstance(given, Function) else spelling(given)}"
            )
        results = self._values(self._native.push(name, " ".join(words), self._numbers(operands), bodies))
        return results[0] if len(results) == 1 else results

    def finish(self) -> Function:
        """The function, which is not added to the module."""
        return Function(self._native.finish())


Rule = Callable[[Builder, Node, list[Value]], Value | Sequence[Value] | None]


class Module:
    """Functions, with the symbols, constants and state that they share. `flowg.load` runs one."""

    def __init__(self, source: str | _native.Module | None = None) -> None:
        """An empty one, or one that is read from the text form."""
        self.native = source if isinstance(source, _native.Module) else _native.Module(source)

    def symbol(self, name: str, min: int = 1, max: int | None = None) -> str:
        """Declares a free dimension, and gives its name."""
        self.native.add_symbol(name, min, max)
        return name

    def state(self, name: str, type: str) -> State:
        """Declares a state of a type such as `f32[3]`."""
        return State(self, self.native.add_state(name, type))

    @contextmanager
    def function(self, name: str = "main") -> Iterator[Builder]:
        """A builder whose function is added at the end of the `with`."""
        builder = Builder(self, name)
        yield builder
        self.native.put_function(builder.finish().native, False)

    @property
    def functions(self) -> dict[str, Function]:
        """Its functions by name."""
        return {native.name: Function(native) for native in self.native.functions()}

    def constant(self, node: Node) -> NDArray[Any]:
        """The array that a node `constant` stands for."""
        if node.op != "constant" or not node.attributes:
            raise InputError(f"the node is {node.op}, and no constant")
        return self.native.constant(int(node.attributes.removeprefix("@")))

    def run_passes(self, *names: str) -> None:
        """Runs some of cse, dce, decompose, fold-constants, inline and sink-dequantization, in order."""
        self.native.run_passes(names)

    def rewrite(self, rule: Rule) -> None:
        """Builds each function again, but not the bodies within it. `rule(builder, node, operands)` gives what takes
        the place of a node's results, or `None` to keep the node."""
        for function in self.functions.values():
            builder = Builder(self, function.name)
            new = {number: builder.input(name, type) for name, number, type in function.native.inputs()}
            for position, node in enumerate(function.nodes):
                operands = [new[number] for number in node.operands]
                results = rule(builder, node, operands)
                if results is None:
                    results = builder._values(
                        builder._native.copy(function.native, position, builder._numbers(operands))
                    )
                new.update(zip(node.results, [results] if isinstance(results, Value) else results, strict=True))
            for name, number in function.native.outputs():
                builder.output(name, new[number])
            self.native.put_function(builder.finish().native, True)

    def emit(self, format: str, path: str | os.PathLike[str] | None = None, *, target: str = "portable") -> bytes:
        """Writes it to `path` in one of the `formats()`. Without a path it gives the bytes, unless it is a folder.
        Kernels are built for `target`: portable, an NVIDIA generation such as sm_90, or a device."""
        return self.native.emit(format, target, path)

    def __str__(self) -> str:
        return self.native.text(False)

    def __reduce__(self) -> tuple[type["Module"], tuple[str]]:
        return Module, (self.native.text(True),)
