"""Pools, and the sum that undoes a sliding window."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.building.basics import lowest, squeeze, take
from mlx_kiln.frontends.building.indexing import scatter_rows, take_along
from mlx_kiln.frontends.building.windows import Slide
from mlx_kiln.ir import Array, Builder, DType, Node
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.types import require


def pool(b: Builder, x: Node, how: str, path: list[Slide], ceil_mode: bool) -> Node:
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


def places_of_maxima(
    b: Builder, x: Node, path: list[Slide], ceil_mode: bool, column_major: bool = False
) -> Node:
    """[windows, planes]: where each window's maximum lies in its plane of a channels-first `x`."""
    planes, area = math.prod(x.shape[:2]), math.prod(x.shape[2:])
    table = _window_table(path, ceil_mode)
    # A tap in the padding reads one of its window's real elements instead, and so never wins.
    real = np.where(table < 0, (table >= 0).argmax(-1)[..., None], np.arange(table.shape[-1]))
    read, reported = (
        np.take_along_axis(order, real, -1).clip(0).reshape(-1, table.shape[-1])
        for order in (table, _window_table(path, ceil_mode, column_major))
    )
    best = b.emit("arg_reduce", take(b, b.reshape(x, (planes, area)), read, 1), how="max", axis=2)
    return take_along(
        b, b.constant(reported, DType.i64), b.transpose(squeeze(b, best, [2]), (1, 0)), 1
    )


def average(b: Builder, x: Node, path: list[Slide], ceil_mode: bool, counts_padding: bool) -> Node:
    """The mean of each window of a channels-last tensor."""
    y = pool(b, x, "mean", path, ceil_mode)
    corrections = []
    for slide in path:
        low, high = (slide.low, slide.high) if counts_padding else (0, 0)
        read = slide.reads(ceil_mode)
        if counts_padding and slide.dilation > 1 and (read >= slide.size + high).any():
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
    return y


def summed_windows(b: Builder, x: Node, path: list[Slide]) -> Node:
    """Add [batch, channels * taps, windows] up into the image that the windows slide over."""
    table, image_shape = _window_table(path, False), [slide.size for slide in path]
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
