"""Attention and its masks."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import iota, where
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.ops.attention import SWAP_HEADS_AND_TOKENS


def swap(b: Builder, x: Node) -> Node:
    return b.transpose(x, SWAP_HEADS_AND_TOKENS)


def additive(b: Builder, allowed: Node, dtype: DType, penalty: float = -math.inf) -> Node:
    return where(b, allowed, b.constant(0, dtype), penalty)


def causal(b: Builder, queries: int, keys: int, offset: int) -> Node:
    """Whether each query may see each key, when the first query is token `offset`."""
    own = b.emit("add", iota(b, queries, axis=0, rank=2), b.constant(offset, DType.i32))
    return b.emit("less_equal", iota(b, keys), own)


def attend(
    b: Builder, q: Node, k: Node, v: Node, mask: Node | None, scale: float | None, scores: DType
) -> Node:
    return b.emit(
        "attention",
        q,
        k,
        v,
        *([] if mask is None else [b.with_rank(mask, 4)]),
        scale=q.shape[3] ** -0.5 if scale is None else scale,
        scores=scores,
        masked_rows="zero",
    )
