"""Reads an image at computed, fractional positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from mlx_kiln.frontends.building.basics import (
    apply,
    clamp,
    combine,
    iota,
    scaled,
    select,
    unsqueeze,
    where,
    widen,
)
from mlx_kiln.frontends.building.indexing import flat_index
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require

Tap = tuple[Node, Node]
"""A whole-numbered position along one axis, and its weight."""


_CUBIC_A = -0.75


def linear_taps(b: Builder, at: Node) -> list[Tap]:
    left = b.emit("floor", at)
    fraction = b.emit("sub", at, left)
    return [(left, apply(b, "sub", 1, fraction)), (apply(b, "add", left, 1), fraction)]


def _cubic_taps(b: Builder, at: Node) -> list[Tap]:
    near = (_CUBIC_A + 2, -_CUBIC_A - 3, 0, 1)
    far = (_CUBIC_A, -5 * _CUBIC_A, 8 * _CUBIC_A, -4 * _CUBIC_A)
    taps = []
    for offset, (leading, *others) in zip((-1, 0, 1, 2), (far, near, near, far), strict=True):
        position = apply(b, "add", b.emit("floor", at), offset)
        distance, weight = b.emit("abs", b.emit("sub", at, position)), b.scalar(leading, at)
        for coefficient in others:
            weight = apply(b, "add", b.emit("mul", weight, distance), coefficient)
        taps.append((position, weight))
    return taps


def within(b: Builder, at: Node, low: float, high: float) -> Node:
    return b.emit("and", apply(b, "less_equal", low, at), apply(b, "less_equal", at, high))


def weighted_pixels(
    b: Builder, image: Node, batch: Node, taps: Sequence[list[Tap]]
) -> Iterator[Node]:
    """Each tap's weighted pixel of a channels-last image, which is zero outside."""
    rows = b.reshape(image, (math.prod(image.shape[:-1]), image.shape[-1]))
    for corner in itertools.product(*taps):
        bounds = [(at, size - 1) for (at, _), size in zip(corner, image.shape[1:-1], strict=True)]
        inside = combine(b, "and", (within(b, at, 0, last) for at, last in bounds))
        safe = (clamp(b, b.cast(at, DType.i32), 0, last) for at, last in bounds)
        pixel = b.emit("take", rows, flat_index(b, [batch, *safe], image.shape[:-1]), axis=0)
        weight = combine(b, "mul", (weight for _, weight in corner))
        pixel = where(b, unsqueeze(b, inside, inside.rank), b.cast(pixel, weight.dtype), 0)
        yield b.emit("mul", pixel, unsqueeze(b, weight, weight.rank))


def sampled(
    b: Builder, x: Node, grid: Node, mode: str, padding_mode: str, align_corners: bool
) -> Node:
    """PyTorch's `grid_sample`, for any number of spatial axes."""
    rank = x.rank - 2
    fits = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank)
    require(fits, f"{grid.type} is no grid for {x.type}")
    margin = 0 if align_corners else 0.5

    def folded(at: Node, size: int) -> Node:
        span = size - 1 + 2 * margin
        if padding_mode == "reflection" and span:
            phase = apply(b, "mod", apply(b, "add", at, margin), 2 * span)
            at = apply(b, "sub", span - margin, b.emit("abs", apply(b, "sub", phase, span)))
        return at if padding_mode == "zeros" else clamp(b, at, 0, size - 1)

    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = apply(b, "add", widen(b, select(b, grid, rank + 1, rank - 1 - axis)), 1)
        at = apply(b, "sub", scaled(b, unit, (size - 1) / 2 + margin), margin)
        if mode == "nearest":
            taps.append([(b.emit("round", folded(at, size)), b.scalar(1, at))])
        elif mode.endswith("linear"):
            taps.append(linear_taps(b, folded(at, size)))
        else:
            taps.append([(folded(position, size), w) for position, w in _cubic_taps(b, at)])
    batch = iota(b, x.shape[0], rank=rank + 1)
    y = combine(b, "add", weighted_pixels(b, b.channels_last(x), batch, taps))
    return b.channels_first(b.cast(y, x.dtype))
