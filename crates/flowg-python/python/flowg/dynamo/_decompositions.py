"""What is traced in place of calls that only Dynamo's graphs have, and that `torch.export` never records."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

KEY_PADDING = 1


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fused form of `nn.TransformerEncoderLayer`. It hides a key wherever the mask is not zero."""
    qkv, projection, (uses_gelu, norms_first, epsilon) = rest[0:2], rest[2:4], rest[4:7]
    norms, up, down, (mask, mask_type) = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15], rest[15:]

    def attention(x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in functional.linear(x, *qkv).chunk(3, 2))
        if mask is None:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        else:
            hidden = (mask[:, None, None] if mask_type == KEY_PADDING else mask) != 0
            mixed = (q @ k.mT / math.sqrt(width // heads)).masked_fill(hidden, -math.inf).softmax(3) @ v
        return functional.linear(mixed.transpose(1, 2).flatten(2), *projection)

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, norm in zip((attention, feed_forward), norms, strict=True):
        if norms_first:
            x = x + block(functional.layer_norm(x, [width], *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, epsilon)
    return x.contiguous()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch._transformer_encoder_layer_fwd: encoder_layer,
    torch._C._autograd._get_data_attr: Tensor.detach,
    # Without gradients, there is nothing to compute again.
    torch.ops.higher_order.tag_activation_checkpoint: lambda body, *inputs, **_: body(*inputs),
}
