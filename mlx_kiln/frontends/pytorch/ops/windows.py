"""Convolutions and pools."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import reduced, scaled, widen
from mlx_kiln.frontends.building.convolutions import biased, convolve, convolve_transposed
from mlx_kiln.frontends.building.pools import average, places_of_maxima, pool, summed_windows
from mlx_kiln.frontends.building.windows import Slide
from mlx_kiln.frontends.pytorch.dialect import Result, converter
from mlx_kiln.ir import Builder, Node, Shape
from mlx_kiln.ir.types import require


def path_of(
    sizes: Shape, kernel: Shape, strides: Shape, padding: Shape, gaps: Shape
) -> list[Slide]:
    """One number stands for every axis, and no stride for the window's size."""
    given = (kernel, strides or kernel, gaps, padding, padding)
    by_axis = (x * len(sizes) if len(x) == 1 else x for x in given)
    return [Slide(*each) for each in zip(sizes, *by_axis, strict=True)]


def with_batch(b: Builder, x: Node, spatial: int) -> Node:
    return b.with_rank(x, spatial + 2)


@converter("convolution")
def convolution(
    b: Builder,
    out: Result,
    x: Node,
    weight: Node,
    bias: Node | None,
    strides: Shape,
    padding: Shape,
    dilations: Shape,
    is_transposed: bool,
    output_padding: Shape,
    groups: int,
) -> Node:
    require(x.size and x.dtype.is_float, "it is empty, or of integers")
    path, x = (
        path_of(x.shape[2:], weight.shape[2:], strides, padding, dilations),
        b.channels_last(x),
    )
    if is_transposed:
        y = convolve_transposed(b, x, weight, path, out.shape[2:], groups)
    else:
        y = convolve(b, x, b.channels_last(weight), path, groups)
    return b.channels_first(biased(b, y, bias))


@converter("max_pool1d", rank=1)
@converter("max_pool2d_with_indices", rank=2)
@converter("max_pool3d_with_indices", rank=3)
def max_pool(
    b: Builder,
    out: Result,
    x: Node,
    kernel: Shape,
    strides: Shape,
    padding: Shape,
    dilations: Shape,
    ceil_mode: bool,
    *,
    rank: int,
) -> list[Node]:
    x = with_batch(b, x, rank)
    path = path_of(x.shape[2:], kernel, strides, padding, dilations)
    y = b.channels_first(pool(b, b.channels_last(x), "max", path, ceil_mode))
    if out.count == 1:
        return [y]
    return [y, b.transpose(places_of_maxima(b, x, path, ceil_mode), (1, 0))]


@converter("adaptive_max_pool2d", rank=2)
@converter("adaptive_max_pool3d", rank=3)
def adaptive_max_pool(b: Builder, out: Result, x: Node, sizes: Shape, *, rank: int) -> list[Node]:
    pairs = list(zip(x.shape[-rank:], out.shape[-rank:], strict=True))
    if out.count == 1 and all(m == 1 for _, m in pairs):
        return [reduced(b, x, "max", *range(x.rank - rank, x.rank))]
    require(not any(n % m for n, m in pairs), "its windows differ in size")
    return max_pool(b, out, x, tuple(n // m for n, m in pairs), (), (0,), (1,), False, rank=rank)


@converter("avg_pool2d", rank=2)
@converter("avg_pool3d", rank=3)
def average_pool(
    b: Builder,
    out: Result,
    x: Node,
    kernel: Shape,
    strides: Shape,
    padding: Shape,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
    *,
    rank: int,
) -> Node:
    require(x.dtype.is_float, "it is of integers")
    x = b.channels_last(with_batch(b, x, rank))
    path = path_of(x.shape[1:-1], kernel, strides, padding, (1,))
    if divisor is None:
        return b.channels_first(average(b, x, path, ceil_mode, counts_padding))
    mean = pool(b, widen(b, x), "mean", path, ceil_mode)
    return b.channels_first(scaled(b, mean, math.prod(slide.taps for slide in path) / divisor))


@converter("col2im")
def fold(
    b: Builder,
    out: Result,
    x: Node,
    sizes: Shape,
    kernel: Shape,
    dilations: Shape,
    padding: Shape,
    strides: Shape,
) -> Node:
    path = path_of(out.shape[-2:], kernel, strides, padding, dilations)
    return summed_windows(b, widen(b, b.with_rank(x, 3)), path)
