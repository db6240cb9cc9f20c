"""Reductions over whole axes and over sliding windows."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Literal

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.conv import window_counts
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.rows import Part, Rows, same_rows, under_windows
from mlx_kiln.ir.table import op, temporaries
from mlx_kiln.ir.types import Shape, TensorType, require

_REDUCERS = {"sum": mx.sum, "mean": mx.mean, "max": mx.max, "min": mx.min, "prod": mx.prod}


def _reduce_type(x: TensorType, *, how: str, axes: Shape) -> TensorType:
    empty = any(x.shape[axis] == 0 for axis in axes)
    require(not (empty and how in ("max", "min")), f"an empty axis of {x} has no {how}")
    return TensorType(x.dtype, tuple(1 if i in axes else n for i, n in enumerate(x.shape)))


def _reduce_scratch(node: Node) -> int:
    return 2 * node.type.wide_bytes + node.dtype.is_half * node.inputs[0].type.wide_bytes


@op("reduce", _reduce_type, part=same_rows, costly=True, scratch=_reduce_scratch)
def reduce(
    x: mx.array, *, how: Literal["sum", "mean", "max", "min", "prod"], axes: Shape
) -> mx.array:
    """The reduced axes are kept, with size 1."""
    if not x.size:  # the likely cause of hangs in MLX's CPU reductions
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        return mx.full(shape, {"prod": 1, "mean": math.nan}.get(how, 0)).astype(x.dtype)
    return _REDUCERS[how](widened(x), axes, keepdims=True).astype(x.dtype)


@op("cumulative", lambda x, **_: x, scratch=temporaries(1, widens=True))
def cumulative(
    x: mx.array,
    *,
    how: Literal["sum", "prod", "logsumexp"],
    axis: int,
    exclusive: bool,
    reverse: bool,
) -> mx.array:
    """The running `sum`, `prod` or `logsumexp` along an axis."""
    running = {"sum": mx.cumsum, "prod": mx.cumprod, "logsumexp": mx.logcumsumexp}[how]
    return running(widened(x), axis, reverse=reverse, inclusive=not exclusive).astype(x.dtype)


def _pool_type(
    x: TensorType, *, how: str, window: Shape, strides: Shape, dilations: Shape
) -> TensorType:
    counts = window_counts(x.shape[1:-1], window, strides, dilations)
    return TensorType(x.dtype, (x.shape[0], *counts, x.shape[-1]))


def _pool_scratch(node: Node) -> int:
    return node.type.wide_bytes * (1 + node.dtype.is_half) * math.prod(node.attrs["window"])


def _pool_part(node: Node, rows: Rows) -> Part:
    if rows.axis == 0:
        return Part({0: rows})
    taps = node.attrs["window"][rows.axis - 1]
    return Part({0: Rows(rows.axis, *under_windows(node, rows, taps))})


@op("pool", _pool_type, part=_pool_part, costly=True, scratch=_pool_scratch)
def pool(
    x: mx.array,
    *,
    how: Literal["max", "mean", "sum"],
    window: Shape,
    strides: Shape,
    dilations: Shape,
) -> mx.array:
    """The `max`, `mean` or `sum` of each window of a channels-last tensor, without padding."""
    counts = window_counts(x.shape[1:-1], window, strides, dilations)
    taps_by_axis = [
        [slice(tap * gap, tap * gap + (count - 1) * stride + 1, stride) for tap in range(size)]
        for size, count, stride, gap in zip(window, counts, strides, dilations, strict=True)
    ]
    taps = [x[(slice(None), *tap)] for tap in itertools.product(*taps_by_axis)]
    if how == "max":  # of equal taps, MLX gives the last the gradient, and PyTorch the first
        return functools.reduce(mx.maximum, reversed(taps))
    total = functools.reduce(mx.add, map(widened, taps))
    return (total / len(taps) if how == "mean" else total).astype(x.dtype)
