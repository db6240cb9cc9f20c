"""Matrix products and attention."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.attention import additive, attend, swap
from mlx_kiln.frontends.building.basics import broadcast, plus, scaled, unsqueeze, widen
from mlx_kiln.frontends.building.products import product_of
from mlx_kiln.frontends.pytorch.dialect import Result, converter
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require


@converter("mm bmm matmul mv dot")
def matmul(b: Builder, out: Result, x: Node, y: Node) -> Node:
    if not x.size:
        return b.full(out.shape, 0, out.dtype)
    return product_of(b, "matmul", x, y)


@converter("linear")
def linear(b: Builder, out: Result, x: Node, weight: Node, bias: Node | None) -> Node:
    return plus(b, matmul(b, out, x, b.move_axis(weight, 0, -1)), bias)


@converter("addmm addmv baddbmm")
def add_product(
    b: Builder, out: Result, added: Node, x: Node, y: Node, beta: float, alpha: float
) -> Node:
    """With a `beta` of 0, `added` is not read."""
    product = matmul(b, out, x, y)
    if alpha != 1 or beta not in (0, 1):
        product, added = widen(b, product), widen(b, added)
    return plus(b, scaled(b, product, alpha), scaled(b, added, beta) if beta else None)


@converter("scaled_dot_product_attention")
def attention(
    b: Builder,
    out: Result,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    shares_keys: bool,
) -> Node:
    """Operands are [..., heads, tokens, size], and broadcast along their leading axes."""
    require(not dropout and q.dtype is not DType.f64, "it has dropout, or is in float64")
    require(q.size and k.size, "it is empty")
    rank = max(len(out.shape), 4)
    *batch, heads = ((1,) * rank + out.shape)[-rank:-2]
    if len(out.shape) == 3 and not shares_keys:  # a batch of single heads, stored as such
        q, k, v = (_with_one_head(b, x) for x in (q, k, v))
        mask = mask and _with_one_head(b, mask)
        batch, heads = [heads], 1

    def framed(x: Node, count: int) -> Node:
        shape = (count, *b.with_rank(x, rank).shape[-2:])
        return b.reshape(broadcast(b, x, (*batch, *shape)), (math.prod(batch), *shape))

    k, v = b.with_rank(k, rank), b.with_rank(v, rank)
    key_heads = max(k.shape[-3], v.shape[-3])
    if mask:
        # PyTorch adds a half mask in float32, where its lowest entry does not swamp a score.
        mask = additive(b, mask, q.dtype) if mask.dtype is DType.bool else widen(b, mask)
        mask = b.with_rank(mask, rank)
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = b.reshape(mask, mask.shape[-4:]) if is_shared else framed(mask, mask.shape[-3])
    q, k, v = (swap(b, framed(*pair)) for pair in ((q, heads), (k, key_heads), (v, key_heads)))
    return swap(b, attend(b, q, k, v, mask, scale, q.dtype, 0 if is_causal else None))


def _with_one_head(b: Builder, x: Node) -> Node:
    return unsqueeze(b, b.with_rank(x, 3), 1)
