"""Runs GGUF, ONNX and PyTorch models and Lux programs on any GPU, or on the CPU.

>>> import flowg
>>> total = flowg.lux("fn main(x: f32[N]) { sum(x) }")
>>> [float(value) for value in total(x=[1, 2, 3]).values()]
[6.0]
"""

from . import graph
from ._arrays import Tensor
from ._encoder import Encoder
from ._errors import Error, InputError
from ._language import LanguageModel, Stream, Text
from ._load import devices, load, lux
from ._model import Model, Port
from ._native import VERSION as __version__
from ._session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    NodeArg,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)

__all__ = [
    "Encoder",
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "LanguageModel",
    "Model",
    "NodeArg",
    "Port",
    "RunOptions",
    "SessionOptions",
    "Stream",
    "Tensor",
    "Text",
    "__version__",
    "devices",
    "get_available_providers",
    "get_device",
    "graph",
    "load",
    "lux",
    "set_default_logger_severity",
]
