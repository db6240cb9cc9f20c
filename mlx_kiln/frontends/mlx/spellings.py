"""Plain ops for what a GPU does in one primitive that MLX's exporter refuses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_kiln.frontends.mlx.tape import Tape
from mlx_kiln.ir.bands import Band
from mlx_kiln.ir.types import to_mlx

_IS_CUDA = mx.cuda.is_available()


def cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    """As `mx.fast.cross_entropy`, which sums in float32."""
    wide = logits.astype(mx.float32)
    return mx.logsumexp(wide, -1) - mx.take_along_axis(wide, targets[..., None], -1)[..., 0]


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


def exportable_mask(mask: Any, dtype: mx.Dtype) -> Any:
    """On CUDA, MLX turns flags into numbers by a primitive that its exporter refuses."""
    if _IS_CUDA and isinstance(mask, mx.array) and mask.dtype == mx.bool_:
        return mx.where(mask, 0, mx.array(mx.finfo(dtype).min, dtype))
    return mask


def score_bytes(q: mx.array, k: mx.array) -> int:
    """What the scores of `attention` take."""
    return mx.float32.size * math.prod(q.shape[:3]) * k.shape[2]


def has_a_fused_gradient(fused: Callable[..., mx.array], *operands: mx.array, **named: Any) -> bool:
    """Whether MLX is taking a gradient, and would do this attention's in one primitive.

    The forward primitive then has a second result. It is tried on zeros, which have no history.
    """

    def blank(x: Any) -> Any:
        return mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x

    trial = fused(*map(blank, operands), **{name: blank(x) for name, x in named.items()})
    return any(len(record["outputs"]) > 1 for record in Tape([trial], age=0).primitives)
