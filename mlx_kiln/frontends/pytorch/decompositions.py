"""Which ops PyTorch takes apart before the importer sees them, and which it keeps whole."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.nn import functional

from mlx_kiln.frontends.pytorch.dialect import CONVERTERS, PREFIX
from mlx_kiln.frontends.pytorch.importer import op_name

aten = torch.ops.aten
_KEPT = re.compile("bernoulli|flash_attention|linspace|logspace|soft_margin_loss")
"""PyTorch runs these whole, since their decompositions differ from them."""
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BY_KEY = 1
"""The kind of mask that is [batch, keys]. The others broadcast to [batch, heads, queries, keys]."""


def is_taken_apart(op: Any) -> bool:
    """Whether PyTorch turns an op into others before the importer sees it."""
    return op_name(op) not in CONVERTERS and (op in decompositions() or _is_composite(op))


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's way to core ATen, for the ops that have no converter."""
    table = {
        op: function
        for op, function in core_aten_decompositions().items()
        if not (op_name(op) in CONVERTERS or _KEPT.search(op_name(op)))
        and ("backward" in op_name(op) or not _is_composite(op))  # autograd calls those whole
    }
    return table | {
        aten._assert_tensor_metadata.default: lambda *_, **__: None,  # tracing has checked it
        torch.ops.prims.convert_element_type.default: lambda x, to: aten._to_copy(x, dtype=to),
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }


@cache
def composites() -> dict[Any, Callable[..., Any]]:
    """What to trace in place of the ops that PyTorch would take apart before we saw them."""
    ops = filter(None, (overload_named(x) for x in CONVERTERS if x.startswith(PREFIX)))
    kept: dict[Any, Callable[..., Any]] = {op: _kept_whole for op in ops if _is_composite(op)}
    return kept | {
        aten.instance_norm.default: _instance_norm,
        aten.to.dtype: partial(_cast, aten.to.dtype),
        aten.type_as.default: partial(_cast, aten.type_as.default),
    }


def overload_named(name: str) -> Any:
    """None if this PyTorch lacks it."""
    path = [*name.removeprefix(PREFIX).split("."), "default"][:2]
    return getattr(getattr(aten, path[0], None), path[1], None)


def _is_composite(op: Any) -> bool:
    is_registered = torch._C._dispatch_has_kernel(name := op.name())
    return is_registered and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def _kept_whole(*positional: Any, **named: Any) -> Any:
    return NotImplemented


def _instance_norm(x: torch.Tensor, *arguments: Any) -> Any:
    """As a group norm. PyTorch would merge the batch into the channels of a batch norm."""
    scale, shift, mean, variance, uses_input, _, eps, _ = arguments
    if uses_input and mean is None and variance is None:
        return torch.group_norm(x, x.shape[1], scale, shift, eps)
    return aten.instance_norm.default._op_dk(_COMPOSITE, x, *arguments)


def _cast(op: Any, x: torch.Tensor, *positional: Any, **named: Any) -> Any:
    """One that does nothing stays in the graph, as it shows what the author wants in float32."""
    y = op._op_dk(_COMPOSITE, x, *positional, **named)
    return x.view(x.dtype) if y is x and x.dtype is torch.float32 else y


def _multi_head_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`nn.MultiheadAttention`'s path for inference. A mask hides wherever it is not zero."""
    layers = zip((q, k, v), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*x).unflatten(-1, (heads, -1)).transpose(1, 2) for x in layers)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        hidden = (mask[:, None, None] if mask_type == _BY_KEY else mask) != 0
        scores = scores.masked_fill(hidden, -torch.inf)
    shares = scores.softmax(-1)
    y = functional.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return y, y.new_empty(0)
    return y, shares.mean(1) if average_attn_weights else shares


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """`nn.TransformerEncoderLayer`'s path for inference."""
    attention, (uses_gelu, is_norm_first, eps), norms, layers = (
        rest[:4],
        rest[4:7],
        rest[7:11],
        rest[11:15],
    )
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attended(x: Tensor) -> Tensor:
        arguments: tuple[Any, ...] = (*attention, mask, False, False, mask_type)
        return _multi_head_attention(x, x, x, width, heads, *arguments)[0]

    def fed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *layers[:2])
        return functional.linear(
            functional.gelu(hidden) if uses_gelu else hidden.relu(), *layers[2:]
        )

    for branch, (scale, shift) in ((attended, norms[:2]), (fed_forward, norms[2:])):
        norm = partial(
            functional.layer_norm, normalized_shape=[width], weight=scale, bias=shift, eps=eps
        )
        x = x + branch(norm(x)) if is_norm_first else norm(x + branch(x))
    return x
