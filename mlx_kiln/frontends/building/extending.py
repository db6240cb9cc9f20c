"""Pads and tiles a tensor."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from mlx_kiln.frontends.building.basics import broadcast, part, positions, take, where
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.types import require


def tiled(b: Builder, x: Node, repeats: Shape) -> Node:
    require(len(repeats) == x.rank, f"{list(repeats)} are no repeats for {x.type}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = b.reshape(x, [n for size in x.shape for n in (1, size)])
    return b.reshape(broadcast(b, spaced, sum(pairs, ())), [math.prod(pair) for pair in pairs])


def padded(
    b: Builder,
    x: Node,
    pads: Shape,
    axes: Shape,
    mode: Literal["constant", "reflect", "edge", "wrap"],
    fill: Node | None = None,
    value: float = 0.0,
) -> Node:
    """`pads` holds what comes before each axis, then what comes after. A negative one crops.

    The constant is `fill`, or without one `value`.
    """
    require(len(pads) == 2 * len(axes), f"{list(pads)} are no pads for {x.type}")
    low, high = [0] * x.rank, [0] * x.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        size = x.shape[axis]
        kept = max(size + min(before, 0) + min(after, 0), 0)
        added = size + before + after - kept
        require(added >= 0, f"{list(pads)} remove more than all of {x.type}")
        low[axis] = min(max(before, 0), added)
        high[axis] = added - low[axis]
        x = part(b, x, axis, max(-before, 0), kept)
    if not any((*low, *high)):
        return x
    if mode == "constant":
        if fill is None or fill.size == 0:
            return b.pad(x, low, high, value)
        if fill.scalar is not None and (fill.dtype.is_float or abs(fill.scalar) < 2**24):
            return b.pad(x, low, high, fill.scalar)
        inside = b.pad(b.full(x.shape, True, DType.bool), low, high)
        return where(b, inside, b.pad(x, low, high), b.reshape(fill, ()))
    once = all(
        max(pair) < size or not any(pair) for size, *pair in zip(x.shape, low, high, strict=True)
    )
    if mode == "edge" or (mode == "reflect" and once):
        return b.emit("pad", x, low=tuple(low), high=tuple(high), mode=mode, fill=0.0)
    for axis, widths in enumerate(zip(low, high, strict=True)):
        if any(widths):
            check_table(x.shape[axis] + sum(widths))
            x = take(b, x, np.pad(positions(x.shape[axis]), widths, mode), axis)
    return x
