"""The back end of `torch.compile(model, backend="flowg")`, which docs/pytorch.md describes.

Dynamo's graph is traced to ATen operators, and cut into segments around those that flowg cannot lower. Each segment
reaches the PyTorch front-end as a .pt2 archive.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._options import check_keywords
from ._partition import partition
from ._segment import LOG, Settings
from ._trace import obstacle, to_aten, weights_of

__all__ = ["backend"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. The options are `device`, `threads`, `precision` and `compare_weights`.

    Inductor's modes are accepted, and change nothing.
    """
    check_keywords(options or {}, Settings, "option")
    settings = Settings(**(options or {}))
    # Otherwise Dynamo misses a new shape, stride or type of a parameter, and that it now needs gradients.
    torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
    eager: Callable[..., Any] = module.forward
    if reason := obstacle(module, example_inputs):
        LOG.warning("a graph stays in PyTorch: %s", reason)
        return eager
    try:
        traced = to_aten(module)
    except Exception as cause:  # Tracing runs the program's own operators, which may raise anything.
        LOG.warning("a graph stays in PyTorch: it cannot be traced to ATen operators: %s", cause)
        return eager
    return partition(traced, weights_of(module, traced, example_inputs), settings) or eager
