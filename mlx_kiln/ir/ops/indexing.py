"""Ops that compute, check or write through indices."""

from __future__ import annotations

from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import InputError
from mlx_kiln.ir.rows import same_rows
from mlx_kiln.ir.table import op, temporaries
from mlx_kiln.ir.types import DType, TensorType, require, with_size

_COMBINERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@op("checked_index", lambda indices, **_: TensorType(DType.i32, indices.shape))
def checked_index(indices: mx.array, *, size: int, user: str, wraps: bool = True) -> mx.array:
    """Refuse indices outside an axis, as MLX does not. If it `wraps`, -1 is the last."""
    indices = indices.astype(mx.int64)
    if indices.size:
        for extreme in np.array(mx.stack([indices.min(), indices.max()])):  # one wait for both
            if not -size * wraps <= extreme < size:
                raise InputError(
                    f"node {user!r}: index {extreme} is out of range for a size of {size}"
                )
    return mx.where(indices < 0, indices + size, indices).astype(mx.int32)


def _scatter_type(x: TensorType, rows: TensorType, updates: TensorType, *, how: str) -> TensorType:
    fits = len(rows.shape) == 1 and updates == TensorType(x.dtype, rows.shape + x.shape[1:])
    require(fits, f"cannot write {updates} into {x} at {rows}")
    return x


@op("scatter", _scatter_type)
def scatter(
    x: mx.array,
    rows: mx.array,
    updates: mx.array,
    *,
    how: Literal["none", "add", "mul", "max", "min"],
) -> mx.array:
    """Replace rows of `x` (if `how` is "none"), or combine them with the updates."""
    if updates.size == 0:
        return x
    # MLX's GPU scatter lacks 64-bit types, and its float atomics do not repeat bit for bit.
    on_cpu = how != "none" or x.dtype.size == 8
    with mx.stream(mx.cpu if on_cpu else mx.default_device()):
        if how != "none":
            combined: mx.array = getattr(x.at[rows], _COMBINERS[how])(updates)
            return combined
        result = mx.array(x)
        result[rows] = updates
        return result


def _arg_reduce_type(x: TensorType, *, how: str, axis: int) -> TensorType:
    require(x.shape[axis] > 0, f"an empty axis of {x} has no {how}")
    return TensorType(DType.i64, with_size(x.shape, axis, 1))


@op("arg_reduce", _arg_reduce_type, part=same_rows, scratch=temporaries(1))
def arg_reduce(x: mx.array, *, how: Literal["max", "min"], axis: int) -> mx.array:
    """The position of the first `max` or `min`. The axis is kept."""
    return (mx.argmax if how == "max" else mx.argmin)(x, axis, keepdims=True).astype(mx.int64)


@op("argsort", lambda x, **_: TensorType(DType.i64, x.shape))
def argsort(x: mx.array, *, axis: int, descending: bool) -> mx.array:
    """Equal elements keep their order."""
    if x.dtype == mx.bool_:
        x = x.astype(mx.uint8)
    if descending:
        x = -x if mx.issubdtype(x.dtype, mx.floating) else ~x
    return mx.argsort(x, axis).astype(mx.int64)
