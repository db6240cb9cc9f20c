"""Recognises attention: a product, a softmax and a product, with scales and a mask between."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import mlx.core as mx

from mlx_kiln.ir import DType, Node
from mlx_kiln.ir.ops.attention import SWAP_HEADS_AND_TOKENS
from mlx_kiln.passes.patterns import Either, Op, Scalar, Value, maybe_cast
from mlx_kiln.passes.rewriter import Declined, Rewriter, rewriting, rule
from mlx_kiln.passes.simplify import TIDYING, uniform_value

_SOFTMAX = Op("softmax", name="softmax")
_P = Value("p")
_WEIGHTS = Either(Op("where", Op("is_nan", _P), Scalar(0), _SOFTMAX, name="guard"), _SOFTMAX)
_SCALED = Op(("mul", "div"), Value("x"), Scalar(name="factor"))


@dataclass
class _Scores:
    """What lies between the first product and the softmax."""

    scale: float = 1.0
    masks: list[Node] = field(default_factory=list)
    passed: list[Node] = field(default_factory=list)

    def unscaled(self, node: Node) -> Node:
        while (bound := next(_SCALED.matches(node, {}), None)) and bound["x"].type == node.type:
            factor = bound["factor"].scalar
            if not factor or not math.isfinite(factor):
                break
            self.scale *= factor if node.op == "mul" else 1 / factor
            self.passed.append(node)
            node = bound["x"]
        return node

    def product_beneath(self, build: Rewriter, node: Node, depth: int = 4) -> Node | None:
        node = self.unscaled(node)
        self.passed.append(node)
        if node.op == "matmul" or not depth:
            return node if node.op == "matmul" and len(node.inputs) == 2 else None
        if node.op == "cast" and node.inputs[0].dtype.is_float:
            return self.product_beneath(build, node.inputs[0], depth - 1)
        if self.scale != 1:  # a mask beneath a scale would be scaled too
            return None
        for scores, mask in _maskings(build, node):
            if scores.shape == node.shape and _Scores().product_beneath(build, scores, depth - 1):
                self.masks.append(mask)
                return self.product_beneath(build, scores, depth - 1)
        return None


def _maskings(build: Rewriter, node: Node) -> list[tuple[Node, Node]]:
    """The ways to read a node as scores plus a mask."""
    if node.op == "add":
        return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])]
    if node.op == "where":
        condition, *arms = node.inputs
        for side, arm in enumerate(arms):
            # Only a fill that swamps every score is the same as adding it.
            if arm.scalar is not None and arm.scalar <= mx.finfo(arm.dtype.mlx).min:
                fill = arm.scalar if math.isinf(arm.scalar) else mx.finfo(mx.float32).min
                added = [build.constant(fill if i == side else 0, DType.f32) for i in (0, 1)]
                return [(arms[1 - side], build.emit("where", condition, *added))]
    return []


@rule(Op("matmul", maybe_cast(_WEIGHTS), Value("v")))
def attention(
    build: Rewriter,
    node: Node,
    softmax: Node,
    v: Node,
    guard: Node | None = None,
    p: Node | None = None,
) -> Node | Declined | None:
    scores = _Scores()
    product = scores.product_beneath(build, softmax.inputs[0])
    if product is None or p not in (None, softmax):
        return None
    q, k = map(scores.unscaled, product.inputs)
    if build.is_shared(softmax, 2 if guard else 1) or build.is_shared(product):
        return Declined("the scores are also needed elsewhere")
    if q.rank > 4 or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return Declined("queries, keys and values do not have one batch and one number of heads")
    if DType.f64 in (q.dtype, v.dtype) or not (product.size and v.size and q.size):
        return Declined("it is empty, or in float64")
    build.absorb(*scores.passed, softmax, node.inputs[0])

    def with_heads(x: Node) -> Node:
        x = build.with_rank(x, max(q.rank, 3))
        return x if x.rank == 4 else build.reshape(x, (x.shape[0], 1, *x.shape[1:]))

    dtype = v.dtype if q.dtype is v.dtype else DType.f32
    operands = [
        build.transpose(with_heads(build.cast(x, dtype)), perm)
        for x, perm in ((q, SWAP_HEADS_AND_TOKENS), (k, (0, 3, 1, 2)), (v, SWAP_HEADS_AND_TOKENS))
    ]
    masks = [with_heads(mask) for mask in scores.masks if uniform_value(mask) != 0]
    while len(masks) > 1:
        masks.append(build.emit("add", *(build.cast(masks.pop(), DType.f32) for _ in range(2))))
    rows = "zero" if guard else "nan"
    out = build.emit(
        "attention", *operands, *masks, scale=scores.scale, scores=dtype, masked_rows=rows
    )
    out = build.reshape(build.transpose(out, SWAP_HEADS_AND_TOKENS), node.shape)
    return build.cast(out, node.dtype)


@rule(Op("attention", Value("q"), Value("k"), Value("v"), Value("mask")))
def drop_empty_mask(
    build: Rewriter, node: Node, q: Node, k: Node, v: Node, mask: Node
) -> Node | None:
    return build.rebuild(node, (q, k, v)) if uniform_value(mask) == 0 else None


raise_attention = rewriting(*TIDYING, attention, drop_empty_mask)
