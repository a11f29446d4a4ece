"""Any graph, called on arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from ._arrays import Tensor, converted
from ._errors import Error, InputError
from ._options import Options, Path
from ._process import Loaded
from .graph import Module, dimensions


@dataclass(frozen=True)
class Port:
    """An input or an output. A free dimension is its name or its formula. Its type and its shape are `None` if it is no
    plain tensor of known rank."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str, ...] | None
    has_default: bool = False


def port(name: str, ty: tuple[str, list[str]] | None, has_default: bool = False) -> Port:
    return Port(name, np.dtype(ty[0]), dimensions(ty[1]), has_default) if ty else Port(name, None, None, has_default)


class Model(Loaded[_native.Runner]):
    """A graph on a device, as `flowg.load` and `flowg.lux` give it. Threads may share it.

    Kernels are built by the first call, and once more when other shapes come.
    """

    __module__ = "flowg"
    inputs: list[Port]
    outputs: list[Port]

    def _open(self, source: _native.Source, options: Options) -> _native.Runner:
        runner = _native.Runner(source, options, options.function, options.dims)
        self.inputs = [port(name, ty, has_default) for name, ty, has_default, _ in runner.inputs]
        self.outputs = [port(name, ty) for name, ty in runner.outputs]
        self._declared = {it.name: (it.dtype, own[3]) for it, own in zip(self.inputs, runner.inputs, strict=True)}
        self._has_run = False
        return runner

    def _check_movable(self) -> None:
        if self._has_run and self._loaded.has_state:
            raise Error("the model has state, which another process would not get; load it there, or reset() it first")

    @property
    def device(self) -> str:
        """Where it runs. Under `auto`, the first call settles that."""
        return self._native.device()

    def _convert(self, name: str, value: object) -> object:
        dtype, declared = self._declared.get(name, (None, repr(name)))
        try:
            return converted(value, dtype, dtype is None and "sequence of " in declared)
        except (ValueError, BufferError) as cause:
            raise InputError(f"input {declared}: {cause}") from None

    def run(self, feed: Mapping[str, Any], *, keep_on_device: bool | None = None) -> dict[str, Any]:
        """The outputs by name, for inputs by name.

        An input is a NumPy array, anything that has DLPack, a number or nested lists. The outputs are NumPy arrays, or
        with `keep_on_device` they are `flowg.Tensor`s.
        """
        runner, keeps = self._native, self._options.keep_on_device if keep_on_device is None else keep_on_device
        self._has_run = True
        outputs = runner.run(feed if type(feed) is dict else dict(feed), self._convert, keeps)
        if keeps:
            return {name: Tensor(it) if isinstance(it, _native.Resident) else it for name, it in outputs.items()}
        return outputs

    def __call__(self, /, *ordered: Any, **named: Any) -> dict[str, Any]:
        """As `run`, with the inputs in their order or by name."""
        if ordered:
            names = [it.name for it in self.inputs if not it.has_default]
            if len(ordered) > len(names) or not named.keys().isdisjoint(names[: len(ordered)]):
                raise InputError(f"the model takes each of these once: {', '.join(names) or 'nothing'}")
            named = dict(zip(names, ordered, strict=False)) | named
        return self.run(named)

    def reset(self) -> None:
        """Puts its state back to what it was when it was loaded."""
        self._has_run = False
        self._native.reset()

    def module(self, **dims: int) -> Module:
        """Its graph, to read or to rewrite, with some free dimensions fixed."""
        return Module(self._source.module("text", dims))

    def emit(self, format: str, path: Path | None = None, *, target: str = "portable", **dims: int) -> bytes:
        """Writes it in another format, as `flowg.graph.Module.emit` does."""
        return Module(self._source.module(format, dims)).emit(format, path, target=target)
