"""Ops that rearrange a tensor in a way known at compile time."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from mlx_kiln.frontends.building.basics import (
    axis_of,
    chunks,
    concat,
    flip,
    part,
    permute,
    positions,
    take,
    unsqueeze,
)
from mlx_kiln.frontends.building.extending import padded, tiled
from mlx_kiln.frontends.building.indexing import scatter_rows
from mlx_kiln.frontends.building.windows import Slide
from mlx_kiln.frontends.pytorch.dialect import Result, converter
from mlx_kiln.frontends.pytorch.ops.promotion import as_type
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.types import require


@converter("alias clone _to_copy lift_fresh_copy expand")
@converter("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")
def same_elements(b: Builder, out: Result, x: Node, *described: Any) -> Node:
    """The result's type says all that these do."""
    return x


@converter("copy")
def copy(b: Builder, out: Result, destination: Node, source: Node) -> Node:
    return source


@converter("detach")
def detach(b: Builder, out: Result, x: Node) -> Node:
    return b.emit("stop_gradient", x) if x.dtype.is_float else x


@converter("permute")
def permute_(b: Builder, out: Result, x: Node, axes: Shape) -> Node:
    return permute(b, x, [axis_of(axis, x.rank) for axis in axes])


@converter("t", first=0, second=-1)
@converter("transpose.int")
def transpose(b: Builder, out: Result, x: Node, first: int, second: int) -> Node:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(b, x, order)


@converter("slice.Tensor")
def slice_(
    b: Builder, out: Result, x: Node, axis: int, start: int | None, end: int | None, step: int
) -> Node:
    kept = range(x.shape[axis])[start:end:step]
    return part(b, x, axis_of(axis, x.rank), kept.start, len(kept), step)


@converter("select.int")
def select(b: Builder, out: Result, x: Node, axis: int, index: int) -> Node:
    return part(b, x, axis_of(axis, x.rank), index % x.shape[axis], 1)


@converter("split_with_sizes")
def split(b: Builder, out: Result, x: Node, sizes: Shape, axis: int) -> list[Node]:
    return chunks(b, x, axis_of(axis, x.rank), sizes)


@converter("cat")
def join(b: Builder, out: Result, parts: tuple[Node, ...], axis: int) -> Node:
    return concat(b, [b.cast(x, out.dtype) for x in parts if x.size], axis_of(axis, len(out.shape)))


@converter("slice_scatter")
def replace_slice(
    b: Builder,
    out: Result,
    x: Node,
    values: Node,
    axis: int,
    start: int | None,
    end: int | None,
    step: int,
) -> Node:
    axis, values = axis_of(axis, x.rank), b.cast(values, x.dtype)
    if not (replaced := range(x.shape[axis])[start:end:step]):
        return x
    if step == 1:
        sizes = [replaced.start, len(replaced), x.shape[axis] - replaced.stop]
        before, _, after = chunks(b, x, axis, sizes)
        return concat(b, [before, values, after], axis)
    rows = b.constant(replaced, DType.i32)
    table, updates = b.move_axis(x, axis, 0), b.move_axis(values, axis, 0)
    return b.move_axis(scatter_rows(b, table, rows, updates, "none"), 0, axis)


@converter("select_scatter")
def replace_position(b: Builder, out: Result, x: Node, values: Node, axis: int, index: int) -> Node:
    axis, index = axis_of(axis, x.rank), index % x.shape[axis]
    return replace_slice(b, out, x, unsqueeze(b, values, axis), axis, index, index + 1, 1)


@converter("flip")
def reverse(b: Builder, out: Result, x: Node, axes: Shape) -> Node:
    for axis in axes if x.rank else ():
        x = flip(b, x, axis_of(axis, x.rank))
    return x


@converter("roll")
def roll(b: Builder, out: Result, x: Node, shifts: Shape, axes: Shape) -> Node:
    """With no axes, it rolls the elements as one vector."""
    x = x if axes else b.reshape(x, (x.size,))
    for shift, axis in zip(shifts, axes or (0,), strict=True):
        size, axis = x.shape[axis], axis_of(axis, x.rank)
        x = concat(b, chunks(b, x, axis, [size - shift % size, shift % size])[::-1], axis)
    return x


@converter("repeat")
def repeat(b: Builder, out: Result, x: Node, repeats: Shape) -> Node:
    return tiled(b, b.with_rank(x, len(repeats)), repeats)


@converter("constant_pad_nd", mode="constant")
@converter("reflection_pad1d reflection_pad2d reflection_pad3d", mode="reflect")
@converter("replication_pad1d replication_pad2d replication_pad3d", mode="edge")
def pad(
    b: Builder,
    out: Result,
    x: Node,
    widths: Shape,
    value: float = 0,
    *,
    mode: Literal["constant", "reflect", "edge"],
) -> Node:
    """`widths` holds a pair for each axis, from the last."""
    axes = tuple(range(x.rank - 1, x.rank - 1 - len(widths) // 2, -1))
    pads = (*widths[::2], *widths[1::2])
    if mode == "constant":
        return padded(b, x, pads, axes, mode, as_type(b, value, x.dtype))
    # What is cropped at one end may still be mirrored at the other.
    x = padded(b, x, tuple(max(n, 0) for n in pads), axes, mode)
    return padded(b, x, tuple(min(n, 0) for n in pads), axes, mode)


@converter("diagonal")
def diagonal(b: Builder, out: Result, x: Node, offset: int, first: int, second: int) -> Node:
    pair = [axis_of(first, x.rank), axis_of(second, x.rank)]
    x = permute(b, x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    rows, columns = x.shape[-2:]
    flat, start = b.reshape(x, (*x.shape[:-2], rows * columns)), max(offset, -offset * columns)
    return part(b, flat, flat.rank - 1, start, out.shape[-1], columns + 1)


@converter("unfold")
def windows(b: Builder, out: Result, x: Node, axis: int, size: int, step: int) -> Node:
    if not x.rank:
        return x
    axis = axis_of(axis, x.rank)
    reads = Slide(x.shape[axis], size, step, 1, 0, 0).reads()
    return b.move_axis(take(b, x, reads, axis), axis + 1, -1)


@converter("as_strided")
def strided(
    b: Builder, out: Result, x: Node, shape: Shape, strides: Shape, offset: int | None
) -> Node:
    """Of a tensor that is stored in order, from the start of its memory."""
    if _covers_in_order(x, shape, strides, offset):
        return x
    check_table(math.prod(shape))
    steps = np.ix_(*(positions(n) * stride for n, stride in zip(shape, strides, strict=True)))
    table = sum(steps, np.asarray(offset or 0))
    require(table.max() < x.size, "it reads memory beyond its operand")
    return take(b, b.reshape(x, (x.size,)), table, 0)


@converter("as_strided_scatter")
def replaced_strided(
    b: Builder, out: Result, x: Node, values: Node, shape: Shape, strides: Shape, offset: int | None
) -> Node:
    """The gradient of a global pool that gives its result a channels-last tensor's strides."""
    require(_covers_in_order(x, shape, strides, offset), "it writes a part of its operand")
    return values


def _covers_in_order(x: Node, shape: Shape, strides: Shape, offset: int | None) -> bool:
    dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    are_dense = all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True))
    return are_dense and not offset and math.prod(shape) == x.size
