"""Writes nodes as a .pt2 archive, with just the fields that the front-end reads.

`torch.export` would trace them once more, and takes longer over that than all the rest.
"""

import io
import json
import math
import operator
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ._trace import placeholders, source_of, stored, value_of

Json = Any
SCHEMA_VERSION, STRIDED = 8, 7
# The codes of the schema's `ScalarType`.
DTYPES = {
    torch.uint8: 1,
    torch.int8: 2,
    torch.int16: 3,
    torch.int32: 4,
    torch.int64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.complex64: 10,
    torch.complex128: 11,
    torch.bool: 12,
    torch.bfloat16: 13,
    torch.uint16: 28,
}


def operator_name(target: Any) -> str:
    module = str(target.__module__).replace("torch._ops", "torch.ops")
    return f"{module}.{target.__name__}"


def subgraph(node: fx.Node) -> fx.GraphModule | None:
    """The body of a branch or a loop, if the node names one."""
    found = stored(node)
    return found if isinstance(found, fx.GraphModule) else None


def example(size: Any) -> int | None:
    """A size's value in the traced call, unless the data decides it."""
    hint = size if isinstance(size, int) else size.node.hint
    return None if hint is None else int(hint)


def size_json(size: Any, symbol: str | None = None) -> Json:
    if isinstance(size, int) or size.node.expr.is_Integer:
        return {"as_int": int(size)}
    return {"as_expr": {"expr_str": symbol or "?", "hint": {"as_int": example(size)}}}


def tensor_json(tensor: torch.Tensor) -> Json:
    return {
        "dtype": DTYPES.get(tensor.dtype, 0),
        "sizes": [size_json(size) for size in tensor.shape],
        "strides": [size_json(stride) for stride in tensor.stride()],
        "storage_offset": {"as_int": 0},
        "layout": STRIDED,
    }


def argument_json(value: Any) -> Json:
    match value:
        case fx.Node() if body := subgraph(value):
            outputs = torch.utils._pytree.tree_leaves(body.graph.output_node().args)
            return {"as_graph": {"graph": graph_json(placeholders(body), list(body.graph.nodes), outputs)}}
        case fx.Node():
            return named(value.name, value_of(value))
        case None:
            return {"as_none": True}
        case bool():
            return {"as_bool": value}
        case int():
            return {"as_int": value}
        case float():
            return {"as_float": value if math.isfinite(value) else str(value)}
        case str():
            return {"as_string": value}
        case torch.dtype():
            return {"as_scalar_type": DTYPES.get(value, 0)}
        case list() | tuple():
            return {"as_optional_tensors": [argument_json(item) for item in value]}
    # Devices, layouts and the like, which no lowering reads.
    return {"as_device": None}


def named(name: str, value: object) -> Json:
    return {"as_tensor": {"name": name}} if isinstance(value, torch.Tensor) else {"as_sym_int": {"as_name": name}}


def results_of(node: fx.Node) -> dict[str, Any]:
    """The value of each result by its name. Where there are several, that is the name of the node that picks it."""
    value = value_of(node)
    if not isinstance(value, list | tuple):
        return {} if value is None else {node.name: value}
    picked = {user.args[1]: user.name for user in node.users if user.target is operator.getitem}
    return {picked.get(index, f"{node.name}.{index}"): item for index, item in enumerate(value)}


def node_json(node: fx.Node) -> Json:
    is_aten = isinstance(node.target, torch._ops.OpOverload)
    names = [it.name for it in node.target._schema.arguments] if is_aten else [""] * len(node.args)
    arguments = [*zip(names, node.args, strict=False), *node.kwargs.items()]
    # The front-end guesses whether `reshape` and the like copy. The trace knows.
    if is_aten and node.target.is_view and "source" in node.meta and not source_of(node):
        arguments = list((dict(arguments) | {"copy": True}).items())
    return {
        "target": operator_name(node.target),
        "inputs": [{"name": name, "arg": argument_json(value)} for name, value in arguments],
        "outputs": [named(name, value) for name, value in results_of(node).items()],
    }


def graph_json(inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[Any]) -> Json:
    calls = [node for node in nodes if node.op == "call_function" and node.target is not operator.getitem]
    values = {name: value for node in [*inputs, *calls] for name, value in results_of(node).items()}
    return {
        "inputs": [argument_json(node) for node in inputs],
        "outputs": [argument_json(node) for node in outputs],
        "nodes": [node_json(node) for node in calls],
        "tensor_values": {name: tensor_json(it) for name, it in values.items() if isinstance(it, torch.Tensor)},
    }


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Its elements in row-major order, on the host. `numpy()` would forbid for good that its storage be resized."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return np.from_dlpack(dense.as_strided([dense.numel()], [1]).view(torch.uint8).cpu()).data


@dataclass
class Archive:
    file: bytes
    # Where the bytes of each weight start.
    starts: dict[str, int]

    def holds(self, name: str, tensor: torch.Tensor) -> bool:
        return self.file.startswith(raw_bytes(tensor), self.starts[name])


class Program:
    """Nodes with their inputs and outputs. It holds nothing of the trace, so it can be written at any later time."""

    def __init__(self, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> None:
        self.graph = graph_json(inputs, nodes, outputs)
        self.bounds: dict[str, Json] = {}
        # The front-end derives shapes only from shapes. So a size that is no tensor's axis goes in as an empty tensor.
        self.carriers: set[str] = set()
        axes = self._declare_sizes(inputs)
        self._name_sizes(axes)
        self.graph["inputs"] = [port for port in self.graph["inputs"] if "as_tensor" in port]

    def _read_from(self, name: str, target: str, *arguments: Json) -> None:
        inputs = [{"name": key, "arg": it} for key, it in zip(("self", "dim"), arguments, strict=False)]
        self.graph["nodes"].insert(0, {"target": target, "inputs": inputs, "outputs": [named(name, None)]})

    def _add_tensor(self, name: str, dtype: torch.dtype, sizes: list[Json]) -> Json:
        self.graph["tensor_values"][name] = tensor_json(torch.empty([0] * len(sizes), dtype=dtype)) | {"sizes": sizes}
        self.graph["inputs"].append({"as_tensor": {"name": name}})
        return self.graph["inputs"][-1]

    def _declare_sizes(self, inputs: Sequence[fx.Node]) -> dict[Any, list[tuple[str, int, Any]]]:
        """Turns the numbers among the inputs into tensors, and gives the axes that have each symbolic length."""
        axes: dict[Any, list[tuple[str, int, Any]]] = {}
        for node in (node for node in inputs if isinstance(value_of(node), torch.Tensor)):
            for axis, size in enumerate(value_of(node).shape):
                if "as_expr" in size_json(size):
                    axes.setdefault(size.node.expr, []).append((node.name, axis, size))
        for node in (node for node in inputs if not isinstance(value_of(node), torch.Tensor)):
            value, port = value_of(node), f"{node.name}.value"
            if isinstance(value, int | torch.SymInt) and "as_int" in size_json(value):
                self._read_from(node.name, "_operator.pos", argument_json(value if type(value) is bool else int(value)))
            elif isinstance(value, torch.SymInt) and (value.node.expr in axes or statically_known_true(value >= 0)):
                if value.node.expr not in axes:
                    self._add_tensor(port, torch.float32, [size_json(value), size_json(0)])
                    self.carriers.add(port)
                    axes[value.node.expr] = [(port, 0, value)]
                name, axis, _ = axes[value.node.expr][0]
                self._read_from(node.name, "torch.ops.aten.sym_size.int", {"as_name": name}, {"as_int": axis})
            else:
                kinds = {torch.SymInt: torch.int64, torch.SymBool: torch.bool}
                scalar = self._add_tensor(port, kinds.get(type(value), torch.float64), [])
                self._read_from(node.name, "torch.ops.aten.item.default", scalar)
        return axes

    def _name_sizes(self, axes: Mapping[Any, list[tuple[str, int, Any]]]) -> None:
        """A length is a formula of other axes where it can be, and otherwise a symbol of its own."""
        for number, (formula, places) in enumerate(axes.items()):
            is_formula = not formula.is_Symbol and formula.free_symbols <= axes.keys()
            symbol = formula if formula.is_Symbol or is_formula else sympy.Symbol(f"length{number}")
            for name, axis, size in places:
                self.graph["tensor_values"][name]["sizes"][axis] = size_json(size, sympy.srepr(symbol))
            least = places[0][2].node.shape_env.bound_sympy(formula).lower
            self.bounds[str(symbol)] = {"min_val": int(least) if least.is_Integer else 0}

    def archive(self, weights: Mapping[str, torch.Tensor]) -> Archive:
        """The archive in which these inputs are constants."""
        names = [port["as_tensor"]["name"] for port in self.graph["inputs"]]
        signature = {
            "input_specs": [{"parameter": {"key": it}} if it in weights else {"user_input": None} for it in names],
            "output_specs": [{"user_output": None}] * len(self.graph["outputs"]),
        }
        program = {
            "schema_version": {"major": SCHEMA_VERSION},
            "graph_module": {"graph": self.graph, "signature": signature},
            "range_constraints": self.bounds,
        }
        file, starts, listed = io.BytesIO(), {}, {}
        with zipfile.ZipFile(file, "w") as archive:
            for name, tensor in weights.items():
                archive.writestr(f"data/weights/{name}", raw_bytes(tensor))
                starts[name] = file.tell() - tensor.nbytes
                meta = tensor_json(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
                listed[name] = {"path_name": name, "use_pickle": False, "tensor_meta": meta}
            archive.writestr("models/model.json", json.dumps(program))
            archive.writestr("data/weights/model_weights_config.json", json.dumps({"config": listed}))
            archive.writestr("data/constants/model_constants_config.json", json.dumps({"config": {}}))
        return Archive(file.getvalue(), starts)
