"""Normalisations and their statistics."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import apply, broadcast, plus, reduced, widen
from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.types import require


def norm_by_groups(b: Builder, x: Node, scale: Node, shift: Node, groups: int, eps: float) -> Node:
    require(x.rank >= 2, f"{x.type} has no channels")
    last = b.channels_last(x)
    return b.channels_first(b.emit("group_norm", last, scale, shift, groups=groups, eps=eps))


def moments_of(b: Builder, x: Node, axes: list[int]) -> tuple[Node, Node]:
    wide = widen(b, x)
    mean = reduced(b, wide, "mean", *axes)
    centred = b.emit("sub", wide, mean)
    return mean, reduced(b, b.emit("mul", centred, centred), "mean", *axes)


def inverse_root(b: Builder, variance: Node, eps: float) -> Node:
    return apply(b, "div", 1, b.emit("sqrt", apply(b, "add", variance, eps)))


def trailing_norm(b: Builder, op: str, x: Node, affine: list[Node], axis: int, eps: float) -> Node:
    """Normalise over the axes from `axis` on, which the IR's norms take as one."""
    inner = x.shape[axis:]
    rows = b.reshape(x, (*x.shape[:axis], math.prod(inner)))
    if all(math.prod(vector.shape[: -len(inner)]) == 1 for vector in affine):
        trimmed = (b.reshape(vector, vector.shape[-len(inner) :]) for vector in affine)
        vectors = (b.reshape(broadcast(b, vector, inner), rows.shape[-1:]) for vector in trimmed)
        return b.reshape(b.emit(op, rows, *vectors, eps=eps), x.shape)
    neutral = (b.full(rows.shape[-1:], value, x.dtype) for value in (1, 0)[: len(affine)])
    scale, *shift = (broadcast(b, b.cast(vector, x.dtype), x.shape) for vector in affine)
    normal = b.reshape(b.emit(op, rows, *neutral, eps=eps), x.shape)
    return plus(b, b.emit("mul", normal, scale), shift[0] if shift else None)
