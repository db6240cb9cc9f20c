"""Ops that read the rows of a matrix through a table that is computed at run time."""

from __future__ import annotations

from typing import Literal

import mlx.core as mx

from mlx_kiln.ir.ops.elementwise import broadcast_shape, widened
from mlx_kiln.ir.table import Kind, op
from mlx_kiln.ir.types import DType, TensorType, require

Pooling = Literal["max", "sum", "mean"]


def _gather_type(x: TensorType, table: TensorType, *, fill: float = 0.0) -> TensorType:
    fits = x.dtype.is_float and len(x.shape) == 2 and x.shape[0] and table.dtype is DType.i32
    require(fits, f"cannot read rows of {x} through {table}")
    return TensorType(x.dtype, (*table.shape, x.shape[1]))


@op("gather_rows", _gather_type, Kind.INDEX_MAP, side_operands=True)
def gather_rows(x: mx.array, table: mx.array, *, fill: float) -> mx.array:
    """The row of `x` for each entry of the table, or a row of `fill` for -1."""
    return mx.where(table[..., None] >= 0, x[mx.maximum(table, 0)], mx.array(fill, x.dtype))


def _pool_rows_type(
    x: TensorType, table: TensorType, weights: TensorType, *, how: str
) -> TensorType:
    rows, _, channels = _gather_type(x, table).shape
    require(broadcast_shape(table.shape, weights.shape) == table.shape, "the weights do not fit")
    return TensorType(x.dtype, (rows, channels))


@op("pool_rows", _pool_rows_type, side_operands=True)
def pool_rows(x: mx.array, table: mx.array, weights: mx.array, *, how: Pooling) -> mx.array:
    """The `max`, or the weighted `sum` or `mean`, of the rows that each row of the table names.

    Where it names none, the result is zero, or minus infinity for `max`.
    """
    if how == "max":
        return gather_rows(x, table, fill=-mx.inf).max(1)
    present = mx.where(table >= 0, widened(weights), 0)[..., None]
    total = (widened(gather_rows(x, table, fill=0)) * present).sum(1)
    if how == "mean":
        total /= mx.where(present.sum(1) > 0, present.sum(1), 1)
    return total.astype(x.dtype)


def _pool_runs_type(
    x: TensorType, order: TensorType, bounds: TensorType, *, how: str
) -> TensorType:
    _, channels = _gather_type(x, order).shape
    return TensorType(DType.f32, (bounds.size - 1, channels))


@op("pool_runs", _pool_runs_type, side_operands=True)
def pool_runs(x: mx.array, order: mx.array, bounds: mx.array, *, how: Pooling) -> mx.array:
    """As `pool_rows`, with row i taken over the rows `order[bounds[i]:bounds[i + 1]]`.

    The result is float32, since the sum of a long run would overflow a half.
    """
    run = mx.searchsorted(bounds, mx.arange(order.size), side="right")
    values = widened(x)[order]
    start = mx.full((bounds.size + 1, x.shape[1]), -mx.inf if how == "max" else 0.0)
    with mx.stream(mx.cpu):  # the GPU's float atomics do not repeat bit for bit
        pooled = start.at[run].maximum(values) if how == "max" else start.at[run].add(values)
    counts = mx.maximum(bounds[1:] - bounds[:-1], 1)[:, None] if how == "mean" else 1
    return pooled[1:-1] / counts
