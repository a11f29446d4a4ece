"""The common names of ONNX Runtime's Python package, so that `import flowg as ort` moves a script over."""

import enum
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from ._errors import InputError
from ._load import devices, options_of, reference_to
from ._model import Model, Port
from ._options import Path

CPU, CUDA, VULKAN = "CPUExecutionProvider", "CUDAExecutionProvider", "VulkanExecutionProvider"
ONNX_NAMES = {"float32": "float", "float64": "double"}
Provider = str | tuple[str, Mapping[str, Any]]

GraphOptimizationLevel = enum.Enum(
    "GraphOptimizationLevel", "ORT_DISABLE_ALL ORT_ENABLE_BASIC ORT_ENABLE_EXTENDED ORT_ENABLE_LAYOUT ORT_ENABLE_ALL"
)
ExecutionMode = enum.Enum("ExecutionMode", "ORT_SEQUENTIAL ORT_PARALLEL")


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. Any other attribute may be set, and changes no result."""

    intra_op_num_threads: int = 0
    entries: dict[str, str] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry, which has no effect."""
        self.entries[key] = value


class RunOptions:
    """Its attributes may be set, and have no effect."""


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, with a type such as `tensor(float)`."""

    name: str
    type: str | None
    shape: list[int | str | None]


def node_arg(port: Port) -> NodeArg:
    element = None if port.dtype is None else ONNX_NAMES.get(port.dtype.name, port.dtype.name)
    # The importer calls a dimension that has no name after its place.
    place = re.sub(r"\W", "_", port.name, flags=re.ASCII)
    shape = [None if dim == f"{place}_{axis}" else dim for axis, dim in enumerate(port.shape or ())]
    return NodeArg(port.name, element and f"tensor({element})", shape)


def providers_of(ids: str) -> list[str]:
    return [name for family, name in [("cuda", CUDA), ("vulkan", VULKAN)] if family in ids] + [CPU]


def get_available_providers() -> list[str]:
    """A provider for each kind of GPU that this machine has, and that of the CPU."""
    return providers_of(",".join(it["id"] for it in devices() if it["kind"] in ("discrete", "integrated")))


def get_device() -> str:
    """ "GPU" if this machine has one, or else "CPU"."""
    return "GPU" if len(get_available_providers()) > 1 else "CPU"


def set_default_logger_severity(level: int) -> None:
    """Has no effect: flowg logs nothing here."""


def device_of(providers: Sequence[Provider] | None, provider_options: Sequence[Mapping[str, Any]] | None) -> str:
    """The CPU if that comes first, a CUDA device that is named by its number, and otherwise the best that there is."""
    if not providers:
        return "auto"
    name, options = (providers[0], (provider_options or [{}])[0]) if isinstance(providers[0], str) else providers[0]
    if name == CUDA and int(options.get("device_id", 0)) > 0:
        return f"cuda:{options['device_id']}"
    return "cpu" if name == CPU else "auto"


class InferenceSession:
    """A model with the methods of `onnxruntime.InferenceSession`. Further keywords are those of `flowg.load`."""

    __module__ = "flowg"

    def __init__(
        self,
        path_or_bytes: Path | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._reference, self._session_options = reference_to(path_or_bytes), sess_options or SessionOptions()
        self._keywords: dict[str, Any] = {"threads": self._session_options.intra_op_num_threads or None} | options
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Loads the model again, for the device that the first provider stands for."""
        keywords = dict(self._keywords)
        device = keywords.pop("device", None) or device_of(providers, provider_options)
        self._model = Model(self._reference, options_of(device, keywords))

    def get_providers(self) -> list[str]:
        """Those that stand for the device that it runs on."""
        return providers_of(self._model.device)

    def get_session_options(self) -> SessionOptions:
        """Those that it was made with."""
        return self._session_options

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run needs."""
        return [node_arg(port) for port in self._model.inputs if not port.has_default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a run may leave out."""
        return [node_arg(port) for port in self._model.inputs if port.has_default]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in order."""
        return [node_arg(port) for port in self._model.outputs]

    def get_modelmeta(self) -> SimpleNamespace:
        """`custom_metadata_map`, `producer_name` and the like. It needs the package `onnx`."""
        import onnx

        if isinstance(self._reference, bytes):
            model = onnx.load_from_string(self._reference)
        else:
            model = onnx.load(os.fspath(str(self._reference)), load_external_data=False)
        return SimpleNamespace(
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
            description=model.doc_string,
            domain=model.domain,
            graph_description=model.graph.doc_string,
            graph_name=model.graph.name,
            producer_name=model.producer_name,
            version=model.model_version,
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs of these names, or all of them, as a list."""
        outputs = self._model.run(input_feed)
        if not output_names:
            return list(outputs.values())
        try:
            return [outputs[name] for name in output_names]
        except KeyError as missing:
            raise InputError(f"there is no output {missing}; the model gives {', '.join(outputs)}") from None
