"""Attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from mlx_kiln.frontends.building.attention import additive, attend, swap
from mlx_kiln.frontends.building.basics import concat
from mlx_kiln.frontends.onnx.functions import expand_body
from mlx_kiln.frontends.onnx.importer import ABSENT
from mlx_kiln.frontends.onnx.registry import converter
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require


def split_heads(b: Builder, x: Node, heads: int) -> Node:
    """From [batch, tokens, hidden] to [batch, tokens, heads, size]."""
    fits = x.rank == 3 and heads > 0 and x.shape[2] % heads == 0
    require(fits, f"cannot split {x.type} into {heads} heads")
    return b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def merge_heads(b: Builder, x: Node) -> Node:
    return b.reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


@converter("Attention")
def attention(
    b: Builder,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lengths: Node | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int,
    node: Node,
) -> Sequence[Node]:
    windowed = (left_window_size, right_window_size) != (-1, -1)
    odd_types = v.dtype is not q.dtype or DType.f64 in (q.dtype, softmax_precision)
    odd_mask = mask is not None and not (mask.dtype.is_float or mask.dtype is DType.bool)
    if lengths or softcap or windowed or odd_types or odd_mask or outputs > 3:
        operands = (q, k, v, mask, past_key, past_value, lengths)[: len(node.inputs)]
        return expand_body(b, node, [operand or ABSENT for operand in operands])

    packed = q.rank == 3
    if packed:
        q = split_heads(b, q, q_num_heads)
        k, v = (swap(b, split_heads(b, x, kv_num_heads)) for x in (k, v))
    else:
        q = swap(b, q)
    require((past_key is None) == (past_value is None), "it has only half of a cache")
    if past_key and past_value:
        k, v = concat(b, [past_key, k], 2), concat(b, [past_value, v], 2)
    keys = k.shape[2]
    if mask is not None:
        mask = additive(b, mask, q.dtype) if mask.dtype is DType.bool else mask
        if node.attrs["opset"] >= 24:  # a short mask hides the keys beyond it
            missing = (*(0,) * (mask.rank - 1), keys - mask.shape[-1])
            mask = b.pad(mask, (0,) * mask.rank, missing, -math.inf)
    past = past_key.shape[2] if past_key else 0
    scores = q.dtype if softmax_precision in (None, q.dtype) else DType.f32
    y = attend(b, q, swap(b, k), swap(b, v), mask, scale, scores, past if is_causal else None)
    return [merge_heads(b, y) if packed else swap(b, y), k, v]
