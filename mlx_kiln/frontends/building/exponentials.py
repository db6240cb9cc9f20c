"""Softmax and its relatives, along any axis."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import apply, reduced, where, widen
from mlx_kiln.ir import Builder, DType, Node, Shape


def as_float(b: Builder, x: Node) -> Node:
    return widen(b, x) if x.dtype.is_float else b.cast(x, DType.f64)


def log_sum_exp(b: Builder, x: Node, axes: Shape) -> Node:
    x = as_float(b, x)
    top = reduced(b, x, "max", *axes)
    top = where(b, apply(b, "less", b.emit("abs", top), math.inf), top, 0)
    shifted = b.emit("sub", x, top)
    # The largest term is exactly 1. It stays out of the sum, where it would swallow small ones.
    largest = apply(b, "equal", shifted, 0)
    others = reduced(b, where(b, largest, 0, b.emit("exp", shifted)), "sum", *axes)
    ties = apply(b, "sub", reduced(b, b.cast(largest, x.dtype), "sum", *axes), 1)
    return b.emit("add", b.emit("log1p", b.emit("add", others, ties)), top)


def softmax_along(b: Builder, x: Node, axis: int) -> Node:
    return b.move_axis(b.emit("softmax", b.move_axis(x, axis, -1)), -1, axis)


def log_softmax_along(b: Builder, x: Node, axis: int) -> Node:
    wide = widen(b, x)
    shifted = b.emit("sub", wide, reduced(b, wide, "max", axis))
    return b.cast(b.emit("sub", shifted, log_sum_exp(b, shifted, (axis,))), x.dtype)
