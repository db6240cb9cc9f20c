"""Gathers and scatters."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from mlx_kiln.frontends.building.basics import (
    along,
    apply,
    axis_of,
    broadcast,
    iota,
    select,
    take_each_axis,
    unsqueeze,
    where,
)
from mlx_kiln.frontends.building.indexing import (
    checked,
    element_index,
    flat_index,
    scatter_rows,
    take_along,
)
from mlx_kiln.frontends.onnx.registry import converter
from mlx_kiln.ir import Array, Builder, DType, Node
from mlx_kiln.ir.dialect import MAX_FOLDED
from mlx_kiln.ir.types import require

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def _rows(b: Builder, x: Node, indices: Node, batch_dims: int) -> tuple[Node, Node]:
    """The tensor with its indexed axes merged into the first, and the rows that are picked."""
    depth, last = batch_dims + indices.shape[-1], indices.rank - 1
    fits = 0 <= batch_dims <= last and batch_dims < depth <= x.rank
    require(fits, f"{indices.type} cannot index {x.type}")
    require(
        all(n in (1, m) for n, m in zip(x.shape[:batch_dims], indices.shape, strict=False)),
        f"{indices.type} and {x.type} differ in their batch axes",
    )
    coordinates = [iota(b, x.shape[axis], axis=axis, rank=last) for axis in range(batch_dims)]
    for column, size in enumerate(x.shape[batch_dims:depth]):
        coordinates.append(checked(b, select(b, indices, last, column), size))
    table = b.reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:]))
    return table, flat_index(b, coordinates, x.shape[:depth])


@converter("Gather")
def gather(b: Builder, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = axis_of(axis, x.rank)
    indices = checked(b, indices, x.shape[axis])
    if indices.rank == 0 and indices.scalar is not None:
        return select(b, x, axis, int(indices.scalar))
    return b.emit("take", x, indices, axis=axis)


@converter("GatherElements")
def gather_elements(b: Builder, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = axis_of(axis, x.rank)
    return take_along(b, x, checked(b, indices, x.shape[axis]), axis)


@converter("GatherND")
def gather_nd(b: Builder, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    if not batch_dims and (tables := _separated(x, indices)):
        return take_each_axis(b, x, tables)
    return b.emit("take", *_rows(b, x, indices, batch_dims), axis=0)


def _separated(x: Node, indices: Node) -> dict[int, Array] | None:
    """One vector an axis, if the indices are a constant grid of valid ones."""
    depth = indices.rank - 1
    if not (indices.is_constant and 0 < indices.size <= MAX_FOLDED):
        return None
    if not (indices.shape[-1:] == (depth,) and depth <= x.rank) or indices.dtype.is_float:
        return None
    grid, tables = indices.constant.numpy(), {}
    for axis in range(depth):
        lines = np.moveaxis(grid[..., axis], axis, -1).reshape(-1, grid.shape[axis])
        if (lines != lines[0]).any() or lines[0].min() < 0 or lines[0].max() >= x.shape[axis]:
            return None
        tables[axis] = lines[0]
    return tables


@converter("Scatter", "ScatterElements")
def scatter_elements(
    b: Builder,
    x: Node,
    indices: Node,
    updates: Node,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Node:
    axis = axis_of(axis, x.rank)
    require(indices.shape == updates.shape, f"{updates.type} do not match {indices.type}")
    at = element_index(b, x, checked(b, indices, x.shape[axis]), axis)
    return b.reshape(scatter_rows(b, b.reshape(x, (x.size,)), at, updates, reduction), x.shape)


@converter("ScatterND")
def scatter_nd(
    b: Builder, x: Node, indices: Node, updates: Node, *, reduction: Reduction = "none"
) -> Node:
    if indices.shape[-1]:
        table, rows = _rows(b, x, indices, 0)
    else:  # each empty index stands for the whole tensor
        table, rows = unsqueeze(b, x, 0), b.full(indices.shape[:-1], 0, DType.i32)
    require(updates.shape == rows.shape + table.shape[1:], f"{updates.type} do not fit {x.type}")
    return b.reshape(scatter_rows(b, table, rows, updates, reduction), x.shape)


@converter("TensorScatter")
def tensor_scatter(
    b: Builder,
    cache: Node,
    update: Node,
    starts: Node | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Node:
    axis = axis_of(axis, cache.rank)
    at = iota(b, update.shape[axis], DType.i64, axis, cache.rank)
    if starts is not None:
        at = b.emit("add", at, along(b, starts, 0, cache.rank))
    if mode == "circular":
        at = apply(b, "mod", at, cache.shape[axis])
    return scatter_elements(b, cache, broadcast(b, at, update.shape), update, axis=axis)


@converter("OneHot")
def one_hot(b: Builder, indices: Node, depth: float, values: Node, *, axis: int = -1) -> Node:
    axis = axis_of(axis, indices.rank + 1)
    at = unsqueeze(b, b.cast(indices, DType.i64), axis)
    at = where(b, apply(b, "less", at, 0), apply(b, "add", at, int(depth)), at)
    hot = b.emit("equal", at, iota(b, int(depth), DType.i64, axis, at.rank))
    return where(b, hot, select(b, values, 0, 1), select(b, values, 0, 0))


@converter("ReverseSequence")
def reverse_sequence(
    b: Builder,
    x: Node,
    lengths: Node,
    *,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
) -> Node:
    steps = iota(b, x.shape[time_axis], lengths.dtype, time_axis, x.rank)
    last = apply(b, "sub", along(b, lengths, batch_axis, x.rank), 1)
    source = where(b, b.emit("less_equal", steps, last), b.emit("sub", last, steps), steps)
    source = checked(b, source, x.shape[time_axis])
    return take_along(b, x, broadcast(b, source, x.shape), time_axis)
