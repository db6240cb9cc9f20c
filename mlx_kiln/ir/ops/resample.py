"""Resampling by tables of taps."""

from __future__ import annotations

import functools

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.rows import Part, Rows, through_tables
from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import DType, Shape, TensorType, require, with_size


def _resample_type(x: TensorType, *tables: TensorType, axes: Shape) -> TensorType:
    require(x.dtype.is_float, f"cannot resample {x}")
    require(axes and len(set(axes)) * 2 == len(tables), "it needs two tables for each axis")
    shape = x.shape
    for axis, indices, weights in zip(axes, tables[::2], tables[1::2], strict=True):
        fits = indices.dtype is DType.i32 and indices.shape == weights.shape
        require(fits and len(indices.shape) == 2, f"{indices} and {weights} are no table of taps")
        shape = with_size(shape, axis, indices.shape[1])
    return TensorType(x.dtype, shape)


def _resample_scratch(node: Node) -> int:
    taps = sum(indices.shape[0] for indices in node.inputs[1::2])
    largest = TensorType(node.dtype, tuple(map(max, node.shape, node.inputs[0].shape)))
    return (2 + taps) * largest.wide_bytes


def _resample_part(node: Node, rows: Rows) -> Part | None:
    if rows.axis not in node.attrs["axes"]:
        return Part({0: rows})
    first = 1 + 2 * node.attrs["axes"].index(rows.axis)
    return through_tables(node, rows, [first, first + 1])


@op(
    "resample",
    _resample_type,
    part=_resample_part,
    tabulates_rows=True,
    side_operands=True,
    costly=True,
    scratch=_resample_scratch,
)
def resample(x: mx.array, *tables: mx.array, axes: Shape) -> mx.array:
    """Each axis has a table of indices and one of weights, as in `Taps`. It rounds once."""
    y = widened(x)
    for axis, indices, weights in zip(axes, tables[::2], tables[1::2], strict=True):
        along = with_size((1,) * x.ndim, axis, indices.shape[1])
        terms = [
            mx.take(y, indices[tap], axis) * weights[tap].reshape(along)
            for tap in range(indices.shape[0])
        ]
        y = functools.reduce(mx.add, terms)
    return y.astype(x.dtype)
