"""A run of consecutive nodes on flowg, which PyTorch cannot tell from its own.

flowg gives only tensors that own their storage. They get the strides that PyTorch would give them, inputs that were
written are copied back, and an epilogue makes the views again in PyTorch, so that they share what they should.
"""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import fx

from .. import _native
from .._arrays import Tensor
from .._errors import Error
from .._load import load, lux
from .._model import Model
from ._archive import Archive, Program, example, subgraph
from ._trace import MODES, source_of, value_of, written_by
from ._weights import Instances

LOG = logging.getLogger("flowg.dynamo")


@dataclass
class Settings:
    """The `options` of `torch.compile`."""

    device: str | None = None
    threads: int | None = None
    precision: Literal["f32", "f16"] = "f32"
    compare_weights: bool = False

    def __post_init__(self) -> None:
        """A wrong option is an error now, and no reason for a later call to stay in PyTorch."""
        if self.device is not None:
            self.device = str(self.device)
        lux("fn main(x: f32) { x }", self.device or "cpu", threads=self.threads, precision=self.precision)


def to_flowg(tensor: torch.Tensor) -> Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return Tensor(_native.Resident(torch.to_dlpack(torch.view_as_real(dense) if dense.is_complex() else dense)))


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses at which its storage starts and ends. `data_ptr` would clear a weight's copy-on-write mark."""
    start = torch._C._data_address(tensor)
    return start, start + tensor.untyped_storage().nbytes()


class Result:
    """How an output of flowg becomes the value of a node."""

    def __init__(self, value: Any) -> None:
        self.is_number = not isinstance(value, torch.Tensor)
        if not self.is_number:
            self.dtype, self.device, self.order = value.dtype, value.device, axis_order(value)

    def __call__(self, output: Any) -> Any:
        if self.is_number:
            return np.asarray(output).item()
        if isinstance(output, Tensor):
            tensor = torch.from_dlpack(output.__dlpack__())
        elif self.dtype == torch.bfloat16:
            tensor = torch.from_numpy(output.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(output)
        tensor = torch.view_as_complex(tensor) if self.dtype.is_complex else tensor
        if self.order is None and tensor.numel():
            return tensor.to(self.device)
        order = self.order or list(range(tensor.dim()))
        return torch.empty_permuted(tensor.shape, order, dtype=self.dtype, device=self.device).copy_(tensor)


def axis_order(tensor: torch.Tensor) -> list[int] | None:
    """Its axes from the outermost in memory, unless that is their own order."""

    # Any length above 1 gives the same order.
    def typical(size: Any) -> int:
        known = example(size)
        return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, 64))) if known is None else known

    sizes, strides = [typical(size) for size in tensor.shape], [typical(stride) for stride in tensor.stride()]
    order = sorted(range(tensor.dim()), key=lambda axis: (-strides[axis], sizes[axis] == 1))
    dense = torch.empty(sizes, device="meta").stride()
    return None if list(dense) == strides else order


def as_function(graph: fx.Graph) -> Callable[..., Any]:
    function: Callable[..., Any] = fx.GraphModule(torch.nn.Module(), graph).forward
    return function


class Boundary:
    """What some consecutive nodes take from the graph, and what they leave to it."""

    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        self.nodes, self.inside = nodes, set(nodes)
        self.inputs = list(dict.fromkeys(it for node in nodes for it in node.all_input_nodes if it not in self.inside))
        self.outputs = [node for node in nodes if not self.inside.issuperset(node.users)]
        targets = (self._base(target) for node in nodes for target in written_by(node))
        self.written = list(dict.fromkeys(target for target in targets if target not in self.inside))
        self.replayed, self.results = self._divide()

    def _base(self, node: fx.Node) -> fx.Node:
        while node in self.inside and (source := source_of(node)):
            node = source
        return node

    def _is_replayed(self, node: fx.Node) -> bool:
        """Whether it is a view, or Python's arithmetic."""
        if node.target is operator.getitem:
            return source_of(node.args[0]) is not None and isinstance(node.args[0].target, torch._ops.OpOverload)
        if node.target is torch.ops.aten.sym_size.int:
            return node.args[0] not in self.inside
        if isinstance(node.target, torch._ops.OpOverload):
            return source_of(node) is not None
        return not isinstance(node.target, torch._ops.OperatorBase)

    def _divide(self) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nodes of the epilogue, and those whose values it needs from flowg."""
        needed, replayed, results = set(self.outputs), [], []
        for node in reversed(self.nodes):
            if node.target in MODES or node in needed and self._is_replayed(node):
                replayed.append(node)
                needed.update(written_by(node) or node.all_input_nodes)
            elif node in needed:
                results.append(node)
        return replayed[::-1], results[::-1]

    def program(self) -> Program:
        inputs = [node for node in self.inputs if not subgraph(node) and value_of(node) is not None]
        return Program(inputs, [node for node in self.nodes if node.target not in MODES], self.written + self.results)

    def eager(self) -> Callable[..., Any]:
        """The outputs from the inputs."""
        graph = fx.Graph()
        values = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in self.nodes:
            values[node] = graph.node_copy(node, values.__getitem__)
        graph.output([values[node] for node in self.outputs])
        return as_function(graph)

    def epilogue(self) -> Callable[..., Any]:
        """The outputs from the list of inputs and that of flowg's results."""
        graph, values = fx.Graph(), {}
        lists = [(graph.placeholder("inputs"), self.inputs), (graph.placeholder("results"), self.results)]
        places = {node: (listed, place) for listed, nodes in lists for place, node in enumerate(nodes)}

        def value(node: fx.Node) -> fx.Node:
            if node not in values:
                values[node] = graph.call_function(operator.getitem, places[node])
            return values[node]

        for node in self.replayed:
            targets = written_by(node)
            values[node] = value(targets[0]) if targets else graph.node_copy(node, value)
        graph.output([value(node) for node in self.outputs])
        return as_function(graph)


def load_program(
    program: Program, device: str, settings: Settings, weights: Mapping[str, torch.Tensor]
) -> tuple[Model, Archive]:
    archive = program.archive(weights)
    return load(archive.file, device, threads=settings.threads, precision=settings.precision), archive


class Segment:
    """Takes the inputs of a boundary, and gives its outputs."""

    def __init__(
        self, boundary: Boundary, program: Program, weights: set[fx.Node], device: torch.device, settings: Settings
    ) -> None:
        self.places = {node.name: place for place, node in enumerate(boundary.inputs)}
        self.carriers = program.carriers
        self.written = [self.places[node.name] for node in boundary.written]
        self.results = [Result(value_of(node)) for node in boundary.written + boundary.results]
        self.eager, self.epilogue = boundary.eager(), boundary.epilogue()
        self.device, self.has_failed = device, False
        constants = {node.name: self.places[node.name] for node in boundary.inputs if node in weights}
        loader = partial(load_program, program, settings.device or str(device), settings)
        self.instances = Instances(constants, loader, settings.compare_weights)
        self.logged: set[str] = set()

    def _feed(self, model: Model, arguments: Sequence[Any]) -> dict[str, Any]:
        feed: dict[str, Any] = {}
        for port in model.inputs:
            value = arguments[self.places[port.name.removesuffix(".value")]]
            if port.name in self.carriers:
                feed[port.name] = np.empty((value, 0), np.float32)
            else:
                feed[port.name] = to_flowg(value) if isinstance(value, torch.Tensor) else value
        return feed

    def _writes_what_it_reads(self, arguments: Sequence[Any]) -> bool:
        """Whether an input that is written shares memory with another, which Dynamo does not guard against."""
        spans = {place: span_of(it) for place, it in enumerate(arguments) if isinstance(it, torch.Tensor)}
        return any(
            other != place and max(start, spans[place][0]) < min(end, spans[place][1])
            for place in self.written
            for other, (start, end) in spans.items()
        )

    def _in_pytorch(self, arguments: Sequence[Any], reason: str) -> Any:
        # If the fault lies in the inputs, this raises what eager PyTorch raises.
        outputs = self.eager(*arguments)
        if reason not in self.logged:
            self.logged.add(reason)
            LOG.warning("a call stays in PyTorch: %s", reason)
        return outputs

    def run(self, arguments: Sequence[Any]) -> Any:
        if self.has_failed:
            return self.eager(*arguments)
        if self.written and self._writes_what_it_reads(arguments):
            return self._in_pytorch(arguments, "it writes an input that shares its storage with another")
        try:
            model = self.instances.model_for(arguments)
            feed = self._feed(model, arguments)
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()
            outputs = model.run(feed, keep_on_device=self.device.type == "cuda")
        except Error as cause:
            outputs = self._in_pytorch(arguments, f"{str(cause).removeprefix('<bytes>: ')}; so do the later ones")
            self.has_failed = True
            return outputs
        results = [convert(output) for convert, output in zip(self.results, outputs.values(), strict=True)]
        for place, result in zip(self.written, results, strict=False):
            arguments[place].detach().copy_(result)
        return self.epilogue(arguments, results[len(self.written) :])
