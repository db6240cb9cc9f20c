"""Reads an image at computed, fractional positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from mlx_kiln.frontends.building.basics import (
    apply,
    clamp,
    combine,
    unsqueeze,
    where,
)
from mlx_kiln.frontends.building.indexing import flat_index
from mlx_kiln.ir import Builder, DType, Node

Tap = tuple[Node, Node]
"""A whole-numbered position along one axis, and its weight."""


def linear_taps(b: Builder, at: Node) -> list[Tap]:
    left = b.emit("floor", at)
    fraction = b.emit("sub", at, left)
    return [(left, apply(b, "sub", 1, fraction)), (apply(b, "add", left, 1), fraction)]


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
    image = b.channels_last(x if x.dtype.is_float else b.cast(x, DType.f32))
    grid = b.cast(grid, DType.f64) if x.dtype is DType.f64 else grid
    attrs = {"mode": mode.removeprefix("bi"), "padding": padding_mode}
    y = b.emit("sample", grid, image, **attrs, align_corners=bool(align_corners))
    return b.channels_first(b.cast(y, x.dtype))
