"""Pools, and the ops that undo a sliding window."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import apply, iota, reduced, scaled, widen
from mlx_kiln.frontends.building.indexing import checked, scatter_rows
from mlx_kiln.frontends.building.pools import average, places_of_maxima, pool, summed_windows
from mlx_kiln.frontends.building.windows import Slide
from mlx_kiln.frontends.onnx.ops.windows import AutoPad, slides
from mlx_kiln.frontends.onnx.registry import Ints, converter
from mlx_kiln.ir import Builder, DType, Node


@converter("MaxPool")
def max_pool(
    b: Builder,
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: bool = False,
    strides: Ints = (),
    outputs: int,
) -> list[Node]:
    path = slides(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    y = b.channels_first(pool(b, b.channels_last(x), "max", path, ceil_mode))
    if outputs == 1:
        return [y]
    planes, area = math.prod(x.shape[:2]), math.prod(x.shape[2:])
    within = places_of_maxima(b, x, path, ceil_mode, storage_order)
    flat = b.emit("add", within, scaled(b, iota(b, planes, DType.i64), area))
    return [y, b.reshape(b.transpose(flat, (1, 0)), y.shape)]


@converter("AveragePool")
def average_pool(
    b: Builder,
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    path = slides(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return b.channels_first(average(b, b.channels_last(x), path, ceil_mode, count_include_pad))


def _powers(b: Builder, x: Node, p: int) -> Node:
    return apply(b, "pow", b.emit("abs", widen(b, x)), p)


@converter("LpPool")
def lp_pool(
    b: Builder,
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    path = slides(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    mean = pool(b, _powers(b, b.channels_last(x), p), "mean", path, ceil_mode)
    root = apply(b, "pow", scaled(b, mean, math.prod(kernel_shape)), 1 / p)
    return b.channels_first(b.cast(root, x.dtype))


@converter("GlobalAveragePool", how="mean")
@converter("GlobalMaxPool", how="max")
def global_pool(b: Builder, x: Node, *, how: str) -> Node:
    return reduced(b, x, how, *range(2, x.rank))


@converter("GlobalLpPool")
def global_lp_pool(b: Builder, x: Node, *, p: int = 2) -> Node:
    return b.cast(apply(b, "pow", global_pool(b, _powers(b, x, p), how="sum"), 1 / p), x.dtype)


@converter("LRN")
def local_response_norm(
    b: Builder, x: Node, *, size: int, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0
) -> Node:
    wide, channels = widen(b, x), x.shape[1]
    squares = b.reshape(b.emit("mul", wide, wide), (x.shape[0], channels, math.prod(x.shape[2:])))
    mean = pool(
        b, squares, "mean", [Slide(channels, size, 1, 1, (size - 1) // 2, size // 2)], False
    )
    divisor = apply(b, "pow", apply(b, "add", scaled(b, mean, alpha), bias), beta)
    return b.cast(b.emit("div", wide, b.reshape(divisor, x.shape)), x.dtype)


@converter("MaxUnpool")
def max_unpool(
    b: Builder,
    x: Node,
    indices: Node,
    output_shape: Ints = (),
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    path = slides(x.shape[2:], kernel_shape, strides, (), pads, "NOTSET")
    sizes = ((s.size - 1) * s.stride + s.taps - s.low - s.high for s in path)
    shape = output_shape or (*x.shape[:2], *sizes)
    zeros = b.full((math.prod(shape),), 0, x.dtype)
    return b.reshape(scatter_rows(b, zeros, checked(b, indices, zeros.size), x, "none"), shape)


@converter("Col2Im")
def col2im(
    b: Builder,
    x: Node,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    return summed_windows(
        b, x, slides(image_shape, block_shape, strides, dilations, pads, "NOTSET")
    )
