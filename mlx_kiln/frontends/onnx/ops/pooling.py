"""Pools, and the ops that undo a sliding window."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.onnx.ops.common import (
    apply,
    iota,
    lowest,
    reduced,
    scaled,
    squeeze,
    take,
    widen,
)
from mlx_kiln.frontends.onnx.ops.indexing import checked, scatter_rows, take_along
from mlx_kiln.frontends.onnx.ops.windows import AutoPad, Slide, slides
from mlx_kiln.frontends.onnx.registry import Ints, converter
from mlx_kiln.ir import Array, Builder, DType, Node
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.types import require


def _pool(b: Builder, x: Node, how: str, path: list[Slide], ceil_mode: bool) -> Node:
    """Channels-last. The padding never wins a maximum, and counts as zeros in a mean."""
    high = [
        max((slide.count(ceil_mode) - 1) * slide.stride + slide.span - slide.size - slide.low, 0)
        for slide in path
    ]
    fill = lowest(x.dtype) if how == "max" else 0.0
    return b.emit(
        "pool",
        b.pad(x, (0, *(slide.low for slide in path), 0), (0, *high, 0), fill),
        how=how,
        window=tuple(slide.taps for slide in path),
        strides=tuple(slide.stride for slide in path),
        dilations=tuple(slide.dilation for slide in path),
    )


def _window_table(path: list[Slide], ceil_mode: bool, column_major: bool = False) -> Array:
    """[*windows, taps]: the flat position under each tap, or a negative one in the padding."""
    rank, sizes = len(path), [slide.size for slide in path]
    reads = [slide.reads(ceil_mode) for slide in path]
    check_table(*(read.size for read in reads))
    table: Array = np.zeros((), np.int64)
    for axis, read in enumerate(reads):
        stride = math.prod(sizes[:axis] if column_major else sizes[axis + 1 :])
        offsets = np.where((read >= 0) & (read < sizes[axis]), read * stride, -math.prod(sizes))
        others = [other for other in range(2 * rank) if other % rank != axis]
        table = table + np.expand_dims(offsets, others)
    return table.reshape(*table.shape[:rank], -1)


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
    y = b.channels_first(_pool(b, b.channels_last(x), "max", path, ceil_mode))
    if outputs == 1:
        return [y]
    planes, area = math.prod(x.shape[:2]), math.prod(x.shape[2:])
    table = _window_table(path, ceil_mode)
    # A tap in the padding reads one of its window's real elements instead, and so never wins.
    real = np.where(table < 0, (table >= 0).argmax(-1)[..., None], np.arange(table.shape[-1]))
    read, reported = (
        np.take_along_axis(order, real, -1).clip(0).reshape(-1, table.shape[-1])
        for order in (table, _window_table(path, ceil_mode, storage_order))
    )
    best = b.emit("arg_reduce", take(b, b.reshape(x, (planes, area)), read, 1), how="max", axis=2)
    within = take_along(
        b, b.constant(reported, DType.i64), b.transpose(squeeze(b, best, [2]), (1, 0)), 1
    )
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
    y = _pool(b, b.channels_last(x), "mean", path, ceil_mode)
    corrections = []
    for slide in path:
        low, high = (slide.low, slide.high) if count_include_pad else (0, 0)
        read = slide.reads(ceil_mode)
        if count_include_pad and slide.dilation > 1 and (read >= slide.size + high).any():
            # onnx counts such taps and ONNX Runtime does not. Undilated, PyTorch settles it.
            raise UnsupportedError(
                "count_include_pad with a dilated window that overhangs the padding"
            )
        corrections.append(
            slide.taps / ((read >= -low) & (read < slide.size + high)).sum(1).clip(1)
        )
    if any((correction != 1).any() for correction in corrections):
        check_table(*y.shape[1:-1])
        factors = reduce(np.multiply.outer, corrections)[..., None]
        y = b.emit("mul", y, b.constant(factors, y.dtype))
    return b.channels_first(y)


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
    mean = _pool(b, _powers(b, b.channels_last(x), p), "mean", path, ceil_mode)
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
    mean = _pool(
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
    table = _window_table(
        slides(image_shape, block_shape, strides, dilations, pads, "NOTSET"), False
    )
    taps, area = table.shape[-1], math.prod(image_shape)
    batch, stacked, windows = x.shape
    require(
        stacked % taps == 0 and windows * taps == table.size, f"{x.type} does not fit the image"
    )
    planes = batch * stacked // taps
    rows = np.moveaxis(np.where(table < 0, area, table), -1, 0)  # one spare row takes the padding
    updates = b.transpose(b.reshape(x, (planes, table.size)), (1, 0))
    zeros = b.full((area + 1, planes), 0, x.dtype)
    image = b.slice(scatter_rows(b, zeros, b.constant(rows, DType.i32), updates, "add"), 0, 0, area)
    return b.reshape(b.transpose(image, (1, 0)), (batch, stacked // taps, *image_shape))
