"""What attention's variants do about a mask that may hide a query's every key.

Such a row is *dead* if its entries are all -inf, and *swamped* if they are finite but so low that
adding a score changes nothing. MLX's kernel mishandles both, and mending each costs every layer a
pass, so a mask is first searched for proof that it has none.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kiln.ir import Builder, Constant, DType, Node
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.attention import DEEPEST_ROW, SWAP_HEADS_AND_TOKENS, swamping, tamed_floor

_MOVING = ("reshape", "transpose", "broadcast", "slice", "concat", "cast")
_MILD = 256.0
"""Smaller entries count as this large, so that a plan holds when a bias is replaced."""


class _Rows(NamedTuple):
    """The kinds of hidden row that a mask may have."""

    dead: bool
    swamped: bool


class _Entries(NamedTuple):
    largest_finite: float
    may_be_infinite: bool


def with_tamed_mask(build: Builder, node: Node) -> Node:
    """What the op's meaning does around MLX's kernel, as nodes that fuse and that layers share."""
    (q, k, v, mask), scores = node.inputs, node.attrs["scores"]
    rows = ask(_rows_of, mask.constant) if mask.is_constant else _possible_rows(mask)
    top = build.emit("reduce", mask, how="max", axes=(3,)) if mask.shape[3] > 1 else mask
    dead = build.emit("equal", top, build.scalar(-math.inf, top))

    def replacing(chosen: Node, value: float, x: Node) -> Node:
        by_token = build.transpose(chosen, SWAP_HEADS_AND_TOKENS)
        return build.emit("where", by_token, build.scalar(value, x), x)

    shifted = build.emit("sub", mask, top)
    is_float32 = mask.dtype is scores is DType.f32
    if rows.swamped and is_float32:
        depth = build.emit("minimum", top, build.scalar(0, top))
        depth = build.emit("maximum", depth, build.scalar(DEEPEST_ROW, top))
        shifted = build.emit("add", shifted, depth)
    if rows.dead:
        shifted = build.emit("where", dead, build.scalar(0, mask), shifted)
    if rows.swamped and not is_float32:
        q = replacing(build.emit("less", top, build.scalar(swamping(mask.dtype.mlx), top)), 0, q)
    floor = build.constant(tamed_floor(scores.mlx), scores)
    tamed = build.emit("maximum", build.cast(shifted, scores), floor)
    out = build.rebuild(node, (q, k, v, tamed), masked_rows="none")
    fill = math.nan if node.attrs["masked_rows"] == "nan" else 0
    return replacing(dead, fill, out) if rows.dead else out


def plus_half_mask(build: Builder, scores: Node, mask: Node) -> Node:
    """A kernel adds in float32, where a low entry would not swamp a score as it does in half."""
    wide, floor = build.cast(mask, DType.f32), swamping(mask.dtype.mlx)
    is_low = build.emit("less", wide, build.scalar(floor, wide))
    is_small = build.emit("less", build.emit("abs", scores), build.scalar(-floor, wide))
    is_swamped = build.emit("and", is_low, is_small)
    return build.emit("where", is_swamped, wide, build.emit("add", scores, wide))


def _rows_of(mask: Constant) -> _Rows:
    tops = mask.numpy().astype(np.float32, copy=False).max(-1)
    dead = np.isneginf(tops)
    return _Rows(bool(dead.any()), bool((tops[~dead] < swamping(mask.type.dtype.mlx)).any()))


def _possible_rows(mask: Node) -> _Rows:
    """Return the kinds of row that a computed mask may have, by the constants behind it."""
    known: dict[Node, _Entries] = {}
    for node in ancestors([mask], operands_of=_sources):
        if parts := [known[x] for x in _sources(node)]:
            sizes, infinities = zip(*parts, strict=True)
            size = sum(sizes) if node.op == "add" else max(sizes)
            with np.errstate(over="ignore"):
                rounded = float(np.array(size).astype(node.dtype.numpy))
            # A kernel may round here, or only at the end of its chain.
            known[node] = _Entries(max(size, rounded), any(infinities) or math.isinf(rounded))
        elif node.is_constant:
            known[node] = ask(_entries_of, node.constant)
        else:
            largest = mx.finfo(node.dtype.mlx).max if node.dtype.is_float else math.inf
            known[node] = _Entries(float(largest), may_be_infinite=True)
    size, may_be_infinite = known[mask]
    return _Rows(may_be_infinite, size > -swamping(mask.dtype.mlx))


def _sources(node: Node) -> tuple[Node, ...]:
    """The floats that the node moves, chooses among or adds. Any other op has none."""
    operands = node.inputs[1:] if node.op == "where" else node.inputs
    is_plain = node.op in (*_MOVING, "where", "add") and all(x.dtype.is_float for x in operands)
    return operands if is_plain else ()


def _entries_of(constant: Constant) -> _Entries:
    return _Entries(max(_MILD, constant.largest), bool(np.isinf(constant.numpy()).any()))
