"""Cuts a graph into segments for flowg, around the nodes that stay in PyTorch.

Nodes keep their order, so writes, random numbers and other effects happen as they do in eager PyTorch.
"""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .._errors import Error
from .._load import load
from ._archive import DTYPES, Program, operator_name, results_of, subgraph
from ._segment import LOG, Boundary, Segment, Settings
from ._trace import MODES, aten, bases_of, placeholders, source_of, tensors_in, value_of, written_bases, written_by

# What they give depends on how tensors lie in memory, and flowg lays them out in its own way.
STRIDED = (aten.as_strided, aten.empty_strided, aten.new_empty_strided)
# The operators through which the front-end follows a write, unless they change the type.
VIEWS = frozenset(
    """alias detach detach_ view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand broadcast_to
    expand_as permute transpose swapdims swapaxes t numpy_T mT movedim moveaxis slice select narrow diagonal unfold
    split split_with_sizes chunk unbind to type_as contiguous dropout feature_dropout""".split()
)
Reasons = dict[fx.Node, str]


def name_of(node: fx.Node) -> str:
    return operator_name(node.target).removeprefix("torch.ops.")


def device_of(nodes: Sequence[fx.Node]) -> torch.device:
    """The CUDA device that has most of the results, or else the CPU."""
    devices = Counter(it.device for node in nodes for it in tensors_in(value_of(node)) if it.device.type == "cuda")
    return max(devices, key=devices.__getitem__, default=torch.device("cpu"))


def hides_writes(node: fx.Node) -> bool:
    """Whether it shares its argument's storage, where the front-end would take it for a copy."""
    source = source_of(node)
    if not source or written_by(node) or node.target is operator.getitem:
        return False
    dtypes = {tensor.dtype for tensor in tensors_in([value_of(node), value_of(source)])}
    return len(dtypes) > 1 or node.target.__name__.partition(".")[0] not in VIEWS


def objection(node: fx.Node, device: torch.device, written: set[fx.Node]) -> str | None:
    """Why a node stays in PyTorch, as far as that shows without the front-end."""
    if getattr(node.target, "overloadpacket", None) in STRIDED:
        return "it depends on strides"
    if torch.Tag.inplace_view in getattr(node.target, "tags", ()) and node.target is not aten.detach_.default:
        return "it changes a tensor's shape or storage in place"
    if not written.isdisjoint(bases_of(node)) and hides_writes(node):
        return "it is a view of a tensor that is written in place"
    results = tensors_in(value_of(node))
    for tensor in results + [it for argument in node.all_input_nodes for it in tensors_in(value_of(argument))]:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype not in DTYPES:
            return f"flowg has no tensors of {tensor.dtype} in the layout {tensor.layout}"
        if tensor.device != device and (tensor.device.type != "cpu" or any(tensor is it for it in results)):
            return f"it has a tensor on {tensor.device}, and the graph runs on {device}"
    return None


def operators_in(node: fx.Node) -> Iterator[str]:
    yield name_of(node)
    for body in filter(None, map(subgraph, node.all_input_nodes)):
        for inner in (inner for inner in body.graph.nodes if inner.op == "call_function"):
            yield from operators_in(inner)


def form_of(node: fx.Node) -> str:
    """Its operator, its constant arguments, and the types and ranks of the others."""

    def kind(argument: fx.Node) -> object:
        return subgraph(argument) and argument.name or [(it.dtype, it.dim()) for it in tensors_in(value_of(argument))]

    return str((node.target, fx.map_arg((node.args, node.kwargs), kind)))


def refused(message: str, nodes: Sequence[fx.Node]) -> Reasons:
    """The nodes that an error of the front-end speaks of. A layer's other uses would be refused one by one."""
    if "unsupported operators: " in message:
        missing = set(re.findall(r'(\S+) \(at "', message))
        found = {node: "flowg has no lowering for it" for node in nodes if not missing.isdisjoint(operators_in(node))}
    elif blamed := re.search(r'node "([^"]*)" \(\S*\): (.*)', message):
        forms = {form_of(node) for node in nodes if blamed[1] in results_of(node)}
        found = {node: blamed[2] for node in nodes if node.target is not operator.getitem and form_of(node) in forms}
    else:
        found = {}
    return found or dict.fromkeys(nodes, message.removeprefix("<bytes>: "))


def runs(nodes: Sequence[fx.Node], staying: Reasons) -> Iterator[list[fx.Node]]:
    """The longest runs of nodes that do not stay. One that picks a result goes with the node that gave it."""
    run: list[fx.Node] = []
    for node in nodes:
        if node.target is operator.getitem and node.args[0] in staying:
            staying[node] = staying[node.args[0]]
        if node not in staying:
            run.append(node)
        elif run:
            yield run
            run = []
    if run:
        yield run


def lowerable(nodes: Sequence[fx.Node], staying: Reasons) -> list[tuple[Boundary, Program]]:
    """The segments that the front-end accepts, which is asked without their weights. Adds its refusals to `staying`."""
    accepted, waiting = [], list(runs(nodes, staying))
    while waiting:
        run = waiting.pop()
        boundary = Boundary(run)
        if not (boundary.results or boundary.written):
            continue
        program = boundary.program()
        try:
            load(program.archive({}).file, "cpu", threads=1)
            accepted.append((boundary, program))
        except Error as cause:
            staying |= refused(str(cause), [node for node in run if node.target not in MODES])
            waiting += runs(run, staying)
    return accepted


def picking(segment: Segment, places: Sequence[int]) -> Callable[..., Any]:
    def call_segment(arguments: tuple[Any, ...], *others: Any) -> Any:
        joined = arguments + others
        return segment.run([joined[place] for place in places])

    return call_segment


def stitched(module: fx.GraphModule, segments: Sequence[tuple[Boundary, Segment]]) -> Callable[..., Any]:
    """The graph with a call in place of each segment's nodes.

    Its function takes the arguments as one tuple, of which a segment picks its own at once: hundreds are weights.
    """
    graph, values = fx.Graph(), {}
    arguments = graph.placeholder("arguments")
    places = {node: place for place, node in enumerate(placeholders(module))}
    last = {boundary.nodes[-1]: (boundary, segment) for boundary, segment in segments}
    moved = {node for boundary, _ in segments for node in boundary.nodes}

    def value(node: fx.Node) -> fx.Node:
        if node not in values:
            values[node] = graph.call_function(operator.getitem, (arguments, places[node]))
        return values[node]

    for node in module.graph.nodes:
        if node in last:
            boundary, segment = last[node]
            others = [it for it in boundary.inputs if it not in places]
            joined = places | {it: len(places) + place for place, it in enumerate(others)}
            call = picking(segment, [joined[it] for it in boundary.inputs])
            outputs = graph.call_function(call, (arguments, *map(value, others)))
            for place, output in enumerate(boundary.outputs):
                values[output] = graph.call_function(operator.getitem, (outputs, place))
        elif node not in moved and node not in places:
            values[node] = graph.node_copy(node, value)
    forward = fx.GraphModule(module, graph).forward
    return lambda *given: forward(given)


def partition(module: fx.GraphModule, weights: set[fx.Node], settings: Settings) -> Callable[..., Any] | None:
    """A function that runs on flowg what it can, or `None` if that is nothing."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    device, written = device_of(nodes), written_bases(module)
    staying = {node: reason for node in nodes if (reason := objection(node, device, written))}
    accepted = lowerable(nodes, staying)
    causes = Counter((name_of(node), why) for node, why in staying.items() if node.target is not operator.getitem)
    for (name, reason), count in causes.items():
        LOG.warning("%s stays in PyTorch%s: %s", name, f" ({count} calls)" * (count > 1), reason)
    moved = sum(len(boundary.nodes) for boundary, _ in accepted)
    LOG.info("%d of %d nodes run on flowg, in %d segments", moved, len(nodes), len(accepted))
    segments = [(boundary, Segment(boundary, program, weights, device, settings)) for boundary, program in accepted]
    return stitched(module, segments) if segments else None
