"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Literal

import mlx.core as mx

from mlx_kiln.ir.bands import Band
from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.rows import Part, Rows, aligned_rows
from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import DType, TensorType, require

SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
DEEPEST_ROW = -1e36
"""A float32 mask's row is lifted only this far, so that scores are rounded as in the model."""


def swamping(dtype: mx.Dtype) -> float:
    """Adding a score to a mask's entry below this changes nothing."""
    return -32 / mx.finfo(dtype).eps


def tamed_floor(dtype: mx.Dtype) -> float:
    """The lowest entry that MLX is shown. A score could outweigh any finite one of float16's."""
    return -math.inf if dtype == mx.float16 else mx.finfo(dtype).min / 2


def has_untamed_mask(node: Node) -> bool:
    """Whether the op's meaning has work to do around MLX's kernel, for rows that may be hidden."""
    return len(node.inputs) > 3 and node.attrs["masked_rows"] != "none"


def _attention_type(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    mask: TensorType | None = None,
    *,
    scale: float,
    scores: DType,
    masked_rows: str,
    causal: bool = False,
    window: int = 0,
) -> TensorType:
    fits = (
        len(q.shape) == len(k.shape) == len(v.shape) == 4
        and q.dtype is k.dtype is v.dtype
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and k.shape[2] > 0
        and q.shape[2] % k.shape[2] == 0
    )
    require(fits, f"queries {q}, keys {k} and values {v} do not fit together")
    if causal or window:
        is_plain = mask is None and q.shape[1] <= k.shape[1] and window >= 0
        require(is_plain, "causal or windowed attention takes no mask, and a key for each query")
    if mask is not None:
        full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        fits = len(mask.shape) == 4 and broadcast_shape(mask.shape, full) == full
        require(fits and mask.dtype.is_float, f"{mask} is no mask for scores of {list(full)}")
    return TensorType(q.dtype, (*q.shape[:3], v.shape[3]))


def _attention_multiplies(node: Node) -> int:
    q, _, v = node.inputs[:3]
    return q.shape[0] * q.shape[2] * Band.of(node).scores * (q.shape[3] + v.shape[3])


def _attention_part(node: Node, rows: Rows) -> Part | None:
    """Some of the batch, or some of the queries against every key."""
    if rows.axis == 0:
        return Part(aligned_rows(node, rows, range(len(node.inputs))))
    if rows.axis != 1 or Band.of(node).attrs:
        return None
    is_masked_by_query = len(node.inputs) > 3 and node.inputs[3].shape[2] > 1
    return Part({0: rows, 3: rows._replace(axis=2)} if is_masked_by_query else {0: rows})


@op(
    "attention",
    _attention_type,
    part=_attention_part,
    costly=True,
    strided=True,
    multiplies=_attention_multiplies,
)
def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    mask: mx.array | None = None,
    *,
    scale: float,
    scores: DType,
    masked_rows: Literal["nan", "zero", "none"],
    causal: bool = False,
    window: int = 0,
) -> mx.array:
    """Operands are [batch, tokens, heads, size]; a mask is added to [batch, heads, queries, keys].

    The scores are computed in the type `scores` or wider. A query whose every key is masked by
    -inf gives what `masked_rows` says: "nan" or "zero". With "none", the mask has been tamed
    already: each row's largest entry is finite, and none is below `tamed_floor`.

    In place of a mask, `causal` and `window` describe a `Band`, outside which no work is done.
    """
    dtype = q.dtype
    q, k, v = (x.astype(scores.mlx).transpose(SWAP_HEADS_AND_TOKENS) for x in (q, k, v))
    if mask is None:
        out = mx.fast.scaled_dot_product_attention(
            q, k, v, scale=scale, mask="causal" if causal else None, window_size=window or -1
        )
    elif masked_rows == "none":
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask.astype(q.dtype))
    else:
        # MLX's back ends disagree on fully masked rows, so none is shown one.
        top = mask.max(-1, keepdims=True)
        dead = top == -math.inf
        shifted = mask - top
        if mask.dtype == q.dtype == mx.float32:
            shifted += mx.clip(top, DEEPEST_ROW, 0)
        else:
            q = mx.where(top < swamping(mask.dtype), 0, q)
        mask = mx.maximum(mx.where(dead, 0, shifted).astype(q.dtype), tamed_floor(q.dtype))
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
        out = mx.where(dead, math.nan if masked_rows == "nan" else 0, out)
    return out.transpose(SWAP_HEADS_AND_TOKENS).astype(dtype)
