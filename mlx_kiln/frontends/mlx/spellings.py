"""Plain ops for what a GPU does in one primitive that MLX's exporter refuses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_kiln.frontends.mlx.tape import Tape
from mlx_kiln.ir.bands import Band
from mlx_kiln.ir.types import to_mlx

Attention = Callable[..., mx.array]
"""MLX's own `scaled_dot_product_attention`."""
_IS_CUDA = mx.cuda.is_available()


def cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    """As `mx.fast.cross_entropy`, which sums in float32."""
    wide = logits if logits.dtype == mx.float64 else logits.astype(mx.float32)
    losses = mx.logsumexp(wide, -1) - mx.take_along_axis(wide, targets[..., None], -1)[..., 0]
    return losses.astype(mx.float32)


def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: mx.array | str | None = None,
    window_size: int = -1,
    **_: Any,
) -> mx.array:
    """As `mx.fast.scaled_dot_product_attention` with no sinks, whose scores are in float32."""
    dtype = mx.result_type(q, k, v)
    if (repeats := q.shape[1] // k.shape[1]) > 1:
        k, v = (mx.repeat(x, repeats, 1) for x in (k, v))
    scores = (q.astype(mx.float32) * scale) @ k.astype(mx.float32).swapaxes(2, 3)
    band = Band(q.shape[2], k.shape[2], isinstance(mask, str) and bool(mask), max(0, window_size))
    for each in (mask, to_mlx(band.seen()) if band.attrs else None):
        if isinstance(each, mx.array):
            lowest = mx.finfo(mx.float32).min
            scores = mx.where(each, scores, lowest) if each.dtype == mx.bool_ else scores + each
    return mx.softmax(scores, -1).astype(dtype) @ v.astype(dtype)


def score_bytes(q: mx.array, k: mx.array) -> int:
    """What the scores of `attention` take."""
    return mx.float32.size * math.prod(q.shape[:3]) * k.shape[2]


def exportable_mask(fused: Attention, *operands: mx.array, mask: Any = None, **named: Any) -> Any:
    """Return a mask of flags as numbers, where CUDA's own way to do that cannot be exported."""
    has_flags = isinstance(mask, mx.array) and mask.dtype == mx.bool_
    if not (_IS_CUDA and has_flags and _trial(fused, *operands, mask=mask, **named).obstacle):
        return mask
    dtype = mx.result_type(*operands)
    return mx.where(mask, 0, mx.array(mx.finfo(dtype).min, dtype))


def has_a_fused_gradient(fused: Attention, *operands: mx.array, **named: Any) -> bool:
    """Whether MLX is taking a gradient, and would do this attention's in one primitive.

    The forward primitive then has a second result.
    """
    return any(len(x["outputs"]) > 1 for x in _trial(fused, *operands, **named).primitives)


def _trial(fused: Attention, *operands: mx.array, **named: Any) -> Tape:
    """Return the tape of an attention on zeros, which have no history."""

    def blank(x: Any) -> Any:
        return mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x

    return Tape([fused(*map(blank, operands), **{k: blank(x) for k, x in named.items()})], age=0)
