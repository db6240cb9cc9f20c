"""Attention and its masks."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import iota, plus, where
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.bands import Band
from mlx_kiln.ir.ops.attention import SWAP_HEADS_AND_TOKENS


def swap(b: Builder, x: Node) -> Node:
    return b.transpose(x, SWAP_HEADS_AND_TOKENS)


def additive(b: Builder, allowed: Node, dtype: DType, penalty: float = -math.inf) -> Node:
    return where(b, allowed, b.constant(0, dtype), penalty)


def attend(
    b: Builder,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    scale: float | None,
    scores: DType,
    causal_from: int | None = None,
) -> Node:
    """With `causal_from`, the first query is that token, and none sees a later token's key."""
    queries, band = q.shape[1], {}
    if causal_from is not None and mask is None and 0 < queries <= k.shape[1] - causal_from:
        if (keys := causal_from + queries) < k.shape[1]:
            k, v = (b.slice(x, 1, 0, keys) for x in (k, v))
        band = Band(queries, keys, causal=True).attrs
    elif causal_from is not None:
        own = b.emit("add", iota(b, queries, axis=0, rank=2), b.constant(causal_from, DType.i32))
        allowed = b.emit("less_equal", iota(b, k.shape[1]), own)
        mask = plus(b, additive(b, allowed, (mask or q).dtype), mask)
    return b.emit(
        "attention",
        q,
        k,
        v,
        *([] if mask is None else [b.with_rank(mask, 4)]),
        scale=q.shape[3] ** -0.5 if scale is None else scale,
        scores=scores,
        masked_rows="zero",
        **band,
    )
