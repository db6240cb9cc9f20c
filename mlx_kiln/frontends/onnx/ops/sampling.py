"""Ops that read an image at computed, fractional positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from mlx_kiln.frontends.building.basics import (
    along,
    apply,
    broadcast,
    clamp,
    combine,
    iota,
    plus,
    reduced,
    scaled,
    select,
    squeeze,
    unsqueeze,
    where,
    widen,
)
from mlx_kiln.frontends.building.indexing import checked, flat_index
from mlx_kiln.frontends.building.sampling import sampled
from mlx_kiln.frontends.onnx.ops.windows import kernel_of, slides
from mlx_kiln.frontends.onnx.registry import Ints, converter, defer, later
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require

_Tap = tuple[Node, Node]
"""A whole-numbered position along one axis, and its weight."""


def _linear_taps(b: Builder, at: Node) -> list[_Tap]:
    left = b.emit("floor", at)
    fraction = b.emit("sub", at, left)
    return [(left, apply(b, "sub", 1, fraction)), (apply(b, "add", left, 1), fraction)]


def _within(b: Builder, at: Node, low: float, high: float) -> Node:
    return b.emit("and", apply(b, "less_equal", low, at), apply(b, "less_equal", at, high))


def _weighted_pixels(
    b: Builder, image: Node, batch: Node, taps: Sequence[list[_Tap]]
) -> Iterator[Node]:
    """Each tap's weighted pixel of a channels-last image, which is zero outside."""
    rows = b.reshape(image, (math.prod(image.shape[:-1]), image.shape[-1]))
    for corner in itertools.product(*taps):
        bounds = [(at, size - 1) for (at, _), size in zip(corner, image.shape[1:-1], strict=True)]
        inside = combine(b, "and", (_within(b, at, 0, last) for at, last in bounds))
        safe = (clamp(b, b.cast(at, DType.i32), 0, last) for at, last in bounds)
        pixel = b.emit("take", rows, flat_index(b, [batch, *safe], image.shape[:-1]), axis=0)
        weight = combine(b, "mul", (weight for _, weight in corner))
        pixel = where(b, unsqueeze(b, inside, inside.rank), b.cast(pixel, weight.dtype), 0)
        yield b.emit("mul", pixel, unsqueeze(b, weight, weight.rank))


@converter("GridSample")
def grid_sample(
    b: Builder,
    x: Node,
    grid: Node,
    *,
    align_corners: bool = False,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Node:
    return sampled(b, x, grid, mode, padding_mode, align_corners)


@converter("DeformConv")
def deform_conv(
    b: Builder,
    x: Node,
    weight: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    kernel = kernel_of(weight.shape[2:], kernel_shape)
    path = slides(x.shape[2:], kernel, strides, dilations, pads, "NOTSET")
    rank, counts = len(path), tuple(slide.count() for slide in path)
    batch, images = x.shape[0], x.shape[0] * offset_group
    offsets = b.reshape(widen(b, offsets), (images, *kernel, rank, *counts))
    taps = []
    for axis, slide in enumerate(path):
        others = [other for other in range(2 * rank) if other % rank != axis]
        regular = b.constant(np.expand_dims(slide.reads().T, others), offsets.dtype)
        taps.append(_linear_taps(b, b.emit("add", select(b, offsets, rank + 1, axis), regular)))
    image = b.channels_last(b.reshape(x, (images, x.shape[1] // offset_group, *x.shape[2:])))
    samples = combine(
        b, "add", _weighted_pixels(b, image, iota(b, images, rank=2 * rank + 1), taps)
    )
    samples = b.channels_first(b.cast(samples, x.dtype))
    if mask is not None:
        samples = b.emit("mul", samples, b.reshape(mask, (images, 1, *kernel, *counts)))
    depth = math.prod(weight.shape[1:])
    filters = b.reshape(weight, (group, weight.shape[0] // group, depth))
    y = b.emit("matmul", filters, b.reshape(samples, (batch, group, depth, math.prod(counts))))
    return plus(
        b, b.reshape(y, (batch, weight.shape[0], *counts)), bias and along(b, bias, 1, x.rank)
    )


@converter("RoiAlign")
def roi_align(
    b: Builder,
    x: Node,
    rois: Node,
    batch: Node,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> list[Node]:
    require(
        x.rank == 4 and rois.shape == (batch.size, 4), f"{rois.type} are no regions of {x.type}"
    )
    default = "half_pixel" if opset >= 16 else "output_half_pixel"
    centred = (coordinate_transformation_mode or default) == "half_pixel"
    corners = apply(b, "sub", scaled(b, widen(b, rois), spatial_scale), 0.5 if centred else 0)
    starts = b.slice(corners, 1, 1, 2, -1)  # [regions, (y, x)]
    extents = b.emit("sub", b.slice(corners, 1, 3, 2, -1), starts)
    extents = extents if centred else apply(b, "maximum", extents, 1)
    bins = (output_height, output_width)
    cells = b.emit("div", extents, b.constant(bins, extents.dtype))
    counts = b.emit("ceil", cells)
    if sampling_ratio > 0:
        counts = broadcast(b, b.scalar(sampling_ratio, cells), cells.shape)
    most = b.cast(apply(b, "maximum", reduced(b, counts, "max", 0), 1), DType.i32)
    batch = checked(b, batch, x.shape[0])
    return defer(b, _pool_regions, x, batch, starts, cells, counts, most, bins=bins, mode=mode)


@later
def _pool_regions(
    b: Builder,
    x: Node,
    batch: Node,
    starts: Node,
    cells: Node,
    counts: Node,
    most: Ints,
    *,
    bins: Ints,
    mode: str,
) -> Node:
    """Works on [regions, rows, columns, sample rows, sample columns], with spare samples masked."""
    taps, used = [], []
    counted = apply(b, "maximum", counts, 1)
    for axis, size in enumerate(x.shape[2:]):
        start, cell, count, divisor = (
            along(b, select(b, table, 1, axis), 0, 5) for table in (starts, cells, counts, counted)
        )
        sample = iota(b, most[axis], cell.dtype, 3 + axis, 5)
        offset = b.emit("div", apply(b, "add", sample, 0.5), divisor)
        cell_offset = b.emit("add", iota(b, bins[axis], cell.dtype, 1 + axis, 5), offset)
        at = b.emit("add", start, b.emit("mul", cell_offset, cell))
        near = _within(b, at, -1, size)
        inside = _linear_taps(b, clamp(b, at, 0, size - 1))
        taps.append([(position, where(b, near, weight, 0)) for position, weight in inside])
        used.append(b.emit("less", sample, count))
    terms = _weighted_pixels(b, b.channels_last(x), along(b, batch, 0, 5), taps)
    real = unsqueeze(b, combine(b, "and", used), 5)
    if mode == "avg":
        total = reduced(b, where(b, real, combine(b, "add", terms), 0), "sum", 3, 4)
        y = b.emit("div", total, along(b, reduced(b, counted, "prod", 1), 0, 6))
    else:  # ONNX takes the largest weighted corner, not the largest sample
        top = reduced(b, where(b, real, combine(b, "maximum", terms), -math.inf), "max", 3, 4)
        y = where(b, reduced(b, real, "max", 3, 4), top, 0)
    return b.channels_first(b.cast(squeeze(b, y, (3, 4)), x.dtype))
