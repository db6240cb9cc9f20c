"""Reductions over whole axes and over sliding windows."""

from __future__ import annotations

import functools
import itertools

import mlx.core as mx

from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.ops.linear import window_counts
from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import Shape, TensorType, require

_REDUCERS = {"sum": mx.sum, "mean": mx.mean, "max": mx.max, "min": mx.min, "prod": mx.prod}


def _reduce_type(x: TensorType, *, how: str, axes: Shape) -> TensorType:
    empty = any(x.shape[axis] == 0 for axis in axes)
    require(not (empty and how in ("max", "min")), f"an empty axis of {x} has no {how}")
    return TensorType(x.dtype, tuple(1 if i in axes else n for i, n in enumerate(x.shape)))


@op("reduce", _reduce_type)
def reduce(x: mx.array, *, how: str, axes: Shape) -> mx.array:
    """The reduced axes are kept, with size 1."""
    return _REDUCERS[how](widened(x), axes, keepdims=True).astype(x.dtype)


@op("cumulative", lambda x, **_: x)
def cumulative(x: mx.array, *, how: str, axis: int, exclusive: bool, reverse: bool) -> mx.array:
    """The running `sum`, `prod` or `logsumexp` along an axis."""
    running = {"sum": mx.cumsum, "prod": mx.cumprod, "logsumexp": mx.logcumsumexp}[how]
    return running(widened(x), axis, reverse=reverse, inclusive=not exclusive).astype(x.dtype)


def _pool_type(
    x: TensorType, *, how: str, window: Shape, strides: Shape, dilations: Shape
) -> TensorType:
    counts = window_counts(x.shape[1:-1], window, strides, dilations)
    return TensorType(x.dtype, (x.shape[0], *counts, x.shape[-1]))


@op("pool", _pool_type)
def pool(x: mx.array, *, how: str, window: Shape, strides: Shape, dilations: Shape) -> mx.array:
    """The `max` or `mean` of each window of a channels-last tensor, without padding."""
    counts = window_counts(x.shape[1:-1], window, strides, dilations)
    taps_by_axis = [
        [slice(tap * gap, tap * gap + (count - 1) * stride + 1, stride) for tap in range(size)]
        for size, count, stride, gap in zip(window, counts, strides, dilations, strict=True)
    ]
    taps = [x[(slice(None), *tap)] for tap in itertools.product(*taps_by_axis)]
    if how == "max":
        return functools.reduce(mx.maximum, taps)
    return (functools.reduce(mx.add, map(widened, taps)) / len(taps)).astype(x.dtype)
