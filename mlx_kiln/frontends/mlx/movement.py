"""Primitives that move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlx_kiln.frontends.building.basics import chunks, concat, part, permute, take_each_axis
from mlx_kiln.frontends.mlx.dialect import Primitive, converter
from mlx_kiln.frontends.mlx.tape import REPLACE
from mlx_kiln.ir import Builder, Node, Shape
from mlx_kiln.ir.ops.conv import window_counts
from mlx_kiln.ir.types import require


@converter("ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten")
def reshape(b: Builder, p: Primitive, *_: Any) -> Node:
    return b.reshape(p.operands[0], p.shape)


@converter("Broadcast", "Full")
def broadcast(b: Builder, p: Primitive, *_: Any) -> Node:
    return b.cast(p.operands[0], p.dtype)


@converter("Transpose")
def transpose(b: Builder, p: Primitive, perm: Shape) -> Node:
    return permute(b, p.operands[0], perm)


@converter("Concatenate")
def concatenate(b: Builder, p: Primitive, axis: int) -> Node:
    return concat(b, p.operands, axis)


@converter("Split")
def split(b: Builder, p: Primitive, places: Shape, axis: int) -> list[Node]:
    (x,) = p.operands
    axis %= x.rank
    return chunks(b, x, axis, np.diff([0, *places, x.shape[axis]]).tolist())


@converter("Slice")
def slice_(b: Builder, p: Primitive, starts: Shape, _: Shape, steps: Shape) -> Node:
    (x,) = p.operands
    for axis, (start, count, step) in enumerate(zip(starts, p.shape, steps, strict=True)):
        x = _run(b, x, axis, start, count) if step == 1 else part(b, x, axis, start, count, step)
    return x


def _run(b: Builder, x: Node, axis: int, start: int, count: int) -> Node:
    """Of a concat, it is made of the parts that it touches. So updates in turn do not nest."""
    if x.op != "concat" or x.attrs["axis"] != axis or not count:
        return part(b, x, axis, start, count)
    runs = []
    for piece in x.inputs:
        first, last = max(start, 0), min(start + count, piece.shape[axis])
        runs += [part(b, piece, axis, first, last - first)] if first < last else []
        start -= piece.shape[axis]
    return concat(b, runs, axis)


@converter("SliceUpdate")
def slice_update(
    b: Builder, p: Primitive, how: int, starts: Shape, _: Shape, steps: Shape
) -> Node | None:
    """Padding by an edge is spelt so. As a concat, a convolution can gather it."""
    x, values = p.operands
    is_run = all(step == 1 for step in steps) and values.size
    return _overwritten(b, x, values, starts) if how == REPLACE and is_run else None


def _overwritten(b: Builder, x: Node, values: Node, starts: Shape) -> Node:
    axis = next((axis for axis in range(x.rank) if values.shape[axis] != x.shape[axis]), None)
    if axis is None:
        return values
    start, stop = starts[axis], starts[axis] + values.shape[axis]
    middle = _overwritten(b, _run(b, x, axis, start, stop - start), values, starts)
    parts = (_run(b, x, axis, 0, start), middle, _run(b, x, axis, stop, x.shape[axis] - stop))
    is_along = [each.op == "concat" and each.attrs["axis"] == axis for each in parts]
    flat = (each.inputs if along else [each] for each, along in zip(parts, is_along, strict=True))
    return concat(b, [piece for pieces in flat for piece in pieces], axis)


@converter("Pad")
def pad(b: Builder, p: Primitive, axes: Shape, low: Shape, high: Shape) -> Node | None:
    x, fill = p.operands
    if fill.scalar is None or not (x.dtype.is_float or fill.scalar == 0):
        return None
    by_axis = ({a % x.rank: n for a, n in zip(axes, side, strict=True)} for side in (low, high))
    before, after = ([side.get(axis, 0) for axis in range(x.rank)] for side in by_axis)
    return b.pad(x, before, after, fill.scalar)


@converter("Gather")
def gather(b: Builder, p: Primitive, axes: Shape, window: Shape) -> Node | None:
    """As one `take` an axis, if no two of the indices vary along the same axis of the result."""
    x, *indices = p.operands
    axes = tuple(axis % x.rank for axis in axes)
    if not indices or any(n != (1 if a in axes else x.shape[a]) for a, n in enumerate(window)):
        return None
    tables = dict(zip(axes, (_unrepeated(b, each) for each in indices), strict=True))
    varying = {a: [i for i, n in enumerate(table.shape) if n != 1] for a, table in tables.items()}
    order = sorted(axes, key=varying.__getitem__)
    along = [i for axis in order for i in varying[axis]]
    if along != sorted(set(along)):
        return None
    for axis, table in tables.items():
        x = _taken(b, x, b.reshape(table, (table.size,)), axis)
    outer = [n if i in along else 1 for i, n in enumerate(indices[0].shape)]
    x = permute(b, x, [*order, *(axis for axis in range(x.rank) if axis not in axes)])
    return b.reshape(x, (*outer, *window))


def _unrepeated(b: Builder, indices: Node) -> Node:
    """The smallest table that broadcasts to these indices."""
    if indices.op == "broadcast":
        indices = b.with_rank(indices.inputs[0], indices.rank)
    if not indices.is_constant or not indices.size:
        return indices
    values = indices.constant.numpy()
    for axis in range(values.ndim):
        first = values.take([0], axis)
        values = first if np.all(values == first) else values
    return b.constant(values, indices.dtype)


def _taken(b: Builder, x: Node, table: Node, axis: int) -> Node:
    if not table.is_constant:
        return b.emit("take", x, table, axis=axis)
    values, size = table.constant.numpy().astype(np.int64), x.shape[axis]
    require(np.all((-size <= values) & (values < size)), f"an index leaves axis {axis} of {x.type}")
    return take_each_axis(b, x, {axis: np.where(values < 0, values + size, values)})


@converter("AsStrided")
def as_strided(b: Builder, p: Primitive, shape: Shape, strides: Shape, offset: int) -> None:
    """It is replayed, and MLX checks no bounds."""
    reaches = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    first = offset + sum(reach for reach in reaches if reach < 0)
    last = offset + sum(reach for reach in reaches if reach > 0)
    require(0 in shape or 0 <= first <= last < p.operands[0].size, "it leaves its operand")


def sliding_windows(view: Node, axes: Sequence[int]) -> dict[str, Shape] | None:
    """The attributes of a pool, if these axes of a strided view are the windows of an image."""
    if view.op != "primitive" or view.attrs["name"] != "AsStrided":
        return None
    image, (shape, strides, offset) = view.inputs[0], view.attrs["arguments"]
    rank = image.rank - 2
    if (
        rank < 1
        or offset
        or (view.rank, list(axes)) != (2 * rank + 2, [*range(rank + 1, 2 * rank + 1)])
    ):
        return None
    own = [math.prod(image.shape[axis + 1 :]) for axis in range(image.rank)]
    steps = tuple(
        max(1, n // unit) for n, unit in zip(strides[1 : rank + 1], own[1:], strict=False)
    )
    window, ones = shape[rank + 1 : -1], (1,) * rank
    if any(n > size for n, size in zip(window, image.shape[1:], strict=False)):
        return None
    counts = window_counts(image.shape[1:-1], window, steps, ones)
    hops = (step * unit for step, unit in zip(steps, own[1:], strict=False))
    expected = (image.shape[0], *counts, *window, image.shape[-1]), (own[0], *hops, *own[1:])
    return (
        {"window": window, "strides": steps, "dilations": ones}
        if (shape, strides) == expected
        else None
    )
