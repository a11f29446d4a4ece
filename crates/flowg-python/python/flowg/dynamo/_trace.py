"""From Dynamo's graph to one of ATen operators, and what the nodes of that read, write and share."""

import re
from collections.abc import Sequence
from operator import add, attrgetter
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from ._decompositions import DECOMPOSITIONS

aten = torch.ops.aten
# They change how PyTorch runs what follows. For flowg, the types of the results say it all.
MODES = (torch._C._set_grad_enabled, torch.amp._enter_autocast, torch.amp._exit_autocast)
# Calls that Dynamo keeps in its graph, and whose effect a trace of operators would lose.
UNRECORDED = re.compile("functorch|forward_ad|dual_level|stream|set_autocast|set_deterministic")
# Out of training they return their argument itself, though their traces copy it.
DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)


def tensors_in(value: object) -> list[torch.Tensor]:
    leaves = [value] if isinstance(value, torch.Tensor) else tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def value_of(node: fx.Node) -> Any:
    """Its result in the trace: a tensor without data, a number that may be symbolic, or several of those."""
    return node.meta.get("val")


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def obstacle(module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """Why no part of Dynamo's graph can leave PyTorch."""
    for tensor in tensors_in(inputs):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return f"it takes a {type(tensor).__name__}, which is a subclass of Tensor"
    nodes = [node for node in module.graph.nodes if node.op != "placeholder"]
    records = torch.is_grad_enabled() or any(node.target is torch._C._set_grad_enabled for node in nodes)
    results = (tensor for node in nodes for tensor in tensors_in(node.meta.get("example_value")))
    if records and any(tensor.grad_fn is not None for tensor in results):
        return "it needs gradients; for inference, call it under torch.no_grad()"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it runs under a transform of torch.func, or needs forward gradients"
    for node in (node for node in nodes if node.op == "call_function"):
        name = f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', '')}"
        if UNRECORDED.search(name):
            return f"it calls {name}, which changes how PyTorch runs"
    return None


class Retracer(fx.Interpreter):
    """Enters autocast as a program would. Dynamo's own calls for that would be recorded, but take no effect."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.entered: list[torch.autocast] = []

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.amp._enter_autocast:
            return self.entered.append(torch.autocast(*args).__enter__())
        if target is torch.amp._exit_autocast:
            return self.entered.pop().__exit__(None, None, None)
        return super().call_function(DECOMPOSITIONS.get(target, target), args, kwargs)


def to_aten(module: fx.GraphModule) -> fx.GraphModule:
    """The operators that `torch.export` would record, with Dynamo's own symbols for the sizes."""
    inputs = [node.meta["example_value"] for node in placeholders(module)]
    with tracing(None):
        fake_mode = detect_fake_mode(inputs)
    fake_mode = fake_mode or detect_fake_mode()
    # Sizes that the data decides get new symbols, in place of those that Dynamo's pass has left in the inputs.
    fake_mode.epoch += 1
    retracer, keeping_grad_mode = Retracer(module), torch.set_grad_enabled(torch.is_grad_enabled())
    try:
        with tracing(TracingContext(fake_mode)), fake_mode, enable_python_dispatcher(), keeping_grad_mode:
            traced = make_fx(lambda *given: retracer.run(*given), pre_dispatch=True)(*inputs)
    finally:
        for mode in reversed(retracer.entered):
            mode.__exit__(None, None, None)
    if any(isinstance(stored(node), FakeTensor) for node in traced.graph.find_nodes(op="get_attr")):
        raise RuntimeError("it makes a tensor in a way that is not recorded")
    expand_sums(traced.graph)
    note_sharing(traced.graph)
    return traced


def expand_sums(graph: fx.Graph) -> None:
    """Replaces each sum of several sizes by additions, which the front-end has."""
    for node in graph.find_nodes(op="call_function", target=torch.sym_sum):
        total, *terms = node.args[0]
        for term in terms:
            with graph.inserting_before(node):
                total = graph.call_function(add, (total, term))
            total.meta["val"] = add(*fx.map_arg(total.args, value_of))
        node.replace_all_uses_with(total)
        graph.erase_node(node)


def stored(node: fx.Node) -> object:
    """The constant or the subgraph that a node names."""
    return attrgetter(node.target)(node.graph.owning_module) if node.op == "get_attr" else None


def weights_of(module: fx.GraphModule, traced: fx.GraphModule, inputs: Sequence[Any]) -> set[fx.Node]:
    """The parameters, buffers and constants of fixed shape that the graph does not write."""
    marked = {
        node
        for node, own, given in zip(placeholders(traced), placeholders(module), inputs, strict=True)
        if isinstance(given, torch.nn.Parameter) or own.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    }
    marked |= {node for node in traced.graph.nodes if isinstance(stored(node), torch.Tensor)}
    written = written_bases(traced)
    return {node for node in marked - written if all(isinstance(size, int) for size in value_of(node).shape)}


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments whose elements it writes."""
    if not isinstance(node.target, torch._ops.OpOverload) or torch.Tag.inplace_view in node.target.tags:
        return []
    declared = node.target._schema.arguments
    given = dict(zip((it.name for it in declared), node.args, strict=False)) | node.kwargs
    written = [given.get(it.name) for it in declared if it.alias_info and it.alias_info.is_write]
    return [target for target in tree_leaves(written) if isinstance(target, fx.Node)]


def storages_of(node: fx.Node) -> set[int]:
    dense = (tensor for tensor in tensors_in(value_of(node)) if tensor.layout == torch.strided)
    return {torch._C._storage_address(tensor) for tensor in dense}


def note_sharing(graph: fx.Graph) -> None:
    for node in graph.nodes:
        own = storages_of(node)
        sources = [argument for argument in node.all_input_nodes if own & storages_of(argument)]
        if getattr(node.target, "overloadpacket", None) in DROPOUTS and not (node.args[1] and node.args[2]):
            sources = [node.args[0]]
        node.meta["source"] = sources[0] if sources else None
        node.meta["bases"] = {base for source in sources for base in bases_of(source)} or {node}


def source_of(node: fx.Node) -> fx.Node | None:
    """The first argument whose storage it shares, as a view or as the target of a write."""
    return node.meta.get("source")


def bases_of(node: fx.Node) -> set[fx.Node]:
    """The nodes that may have made the storage of its results."""
    bases: set[fx.Node] = node.meta["bases"]
    return bases


def written_bases(module: fx.GraphModule) -> set[fx.Node]:
    return {base for node in module.graph.nodes for target in written_by(node) for base in bases_of(target)}
