"""flowg behind the interface of `onnx.backend`. It needs the package `onnx`.

>>> outputs = flowg.backend.prepare(model).run([x])
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ._load import devices, options_of
from ._model import Model


class BackendRep(base.BackendRep):
    """A model that has been prepared."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The outputs, by number or by name, for a list of inputs, a dict of them, or a single one."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            needed = [port for port in self.model.inputs if not port.has_default]
            ports = needed if len(listed) <= len(needed) else self.model.inputs
            inputs = dict(zip((port.name for port in ports[: len(listed)]), listed, strict=True))
        arrays = {
            name: onnx.numpy_helper.to_array(it) if isinstance(it, onnx.TensorProto) else it
            for name, it in inputs.items()
        }
        outputs = self.model.run(arrays)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    """Its devices are "CPU" and "CUDA", or any name that `flowg.load` takes."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """Further keywords are those of `flowg.load`."""
        # The standard's test runner passes its tolerances on.
        own = {name: value for name, value in options.items() if name not in ("atol", "rtol")}
        return BackendRep(Model(model.SerializeToString(), options_of(device.lower(), own)))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs one operator of `opset_version`, or of the newest."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        given = [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in arrays.items()
        ]
        graph = helper.make_graph([node], "node", given, [onnx.ValueInfoProto(name=it) for it in node.output if it])
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has it."""
        return device == "CPU" or any(device.lower() in (it["id"], it["id"].split(":")[0]) for it in devices())


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
