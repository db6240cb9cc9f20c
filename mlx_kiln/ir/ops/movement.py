"""Ops that move elements without changing them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_kiln.ir.graph import Node, ancestors
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.rows import Part, Rows, aligned_rows, through_tables
from mlx_kiln.ir.table import Kind, is_view, kind_of, op, temporaries, traits
from mlx_kiln.ir.types import Shape, TensorType, ceil_div, require, with_size

_MOST_SEAMS = 4
_FEW_PLANES = 3
RUN_OF_PARTS = 16
"""The parts of a concat that are stored together, where it has too many for one kernel."""


def permuted(values: Shape, perm: Iterable[int]) -> Shape:
    return tuple([values[axis] for axis in perm])


def inverse(perm: Shape) -> Shape:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def regroupings(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape turns into each other, leaving out unit axes."""
    old, new = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (before, after))
    while old:
        source, result = [old.pop(0)], [new.pop(0)]
        while gap := math.prod(permuted(before, source)) - math.prod(permuted(after, result)):
            if gap < 0:
                source.append(old.pop(0))
            else:
                result.append(new.pop(0))
        yield source, result


def is_long_concat(node: Node) -> bool:
    """Whether it joins the channels of many parts. MLX would launch a copy for each."""
    is_long = node.op == "concat" and len(node.inputs) >= RUN_OF_PARTS
    return is_long and node.attrs["axis"] == node.rank - 1


def only_splits(reshape: Node) -> bool:
    """Whether it merges no axes, and so needs no copy of a strided operand."""
    shapes = (reshape.inputs[0].shape, reshape.shape)
    before, after = ({*itertools.accumulate(x, operator.mul, initial=1)} for x in shapes)
    return before <= after


def copies_behind(node: Node) -> list[str]:
    """The index maps that lead straight to this value, and that stock ops would have to store."""

    def is_map(x: Node) -> bool:
        return kind_of(x) is Kind.INDEX_MAP and x.op != "interleave"

    maps = ancestors(filter(is_map, [node]), operands_of=lambda x: filter(is_map, x.inputs))
    return [x.op for x in maps if not is_view(x)]


def moves_last_axis(node: Node) -> bool:
    return node.op == "transpose" and node.attrs["perm"][-1] != node.rank - 1


def needs_tiled_copy(node: Node) -> bool:
    """Whether it is a transpose that only MLX does quickly. A picture's few planes are none."""
    return moves_last_axis(node) and node.shape[-1] > _FEW_PLANES


def fill_of(node: Node) -> float:
    """What an index map gives where it reads no operand."""
    return float(node.attrs["fill"]) if "fill" in traits(node).attributes else 0.0


def _reshape_type(x: TensorType, *, shape: Shape) -> TensorType:
    fits = math.prod(shape) == x.size and all(size >= 0 for size in shape)
    require(fits, f"cannot reshape {x} to {list(shape)}")
    return TensorType(x.dtype, shape)


def _reshape_part(node: Node, rows: Rows) -> Part | None:
    """Needs an axis of the operand that has as many elements before it."""
    shape, outer = node.inputs[0].shape, math.prod(node.shape[: rows.axis])
    axes = [a for a, size in enumerate(shape) if size > 1 and math.prod(shape[:a]) == outer]
    if not axes:
        return None
    common = math.gcd(shape[axes[0]], node.shape[rows.axis])
    theirs, ours = shape[axes[0]] // common, node.shape[rows.axis] // common
    first, last = rows.start // ours, ceil_div(rows.stop, ours)
    changes = {"shape": with_size(node.shape, rows.axis, (last - first) * ours)}
    part = Part({0: Rows(axes[0], first * theirs, last * theirs)}, changes, rows.start % ours)
    return part if common > 1 else None


@op("reshape", _reshape_type, Kind.INDEX_MAP, view=True, part=_reshape_part, scratch=temporaries(0))
def reshape(x: mx.array, *, shape: Shape) -> mx.array:
    return x.reshape(shape)


def _transpose_type(x: TensorType, *, perm: Shape) -> TensorType:
    require(sorted(perm) == list(range(len(x.shape))), f"{list(perm)} does not permute {x}")
    return TensorType(x.dtype, permuted(x.shape, perm))


def _transpose_part(node: Node, rows: Rows) -> Part:
    return Part({0: rows._replace(axis=node.attrs["perm"][rows.axis])})


@op("transpose", _transpose_type, Kind.INDEX_MAP, view=True, part=_transpose_part, strided=True)
def transpose(x: mx.array, *, perm: Shape) -> mx.array:
    return mx.transpose(x, perm)


def _broadcast_type(x: TensorType, *, shape: Shape) -> TensorType:
    fits = all(size >= 0 for size in shape) and broadcast_shape(x.shape, shape) == shape
    require(fits, f"cannot broadcast {x} to {list(shape)}")
    return TensorType(x.dtype, shape)


def _broadcast_part(node: Node, rows: Rows) -> Part:
    shape = with_size(node.shape, rows.axis, rows.height)
    return Part(aligned_rows(node, rows, range(1)), {"shape": shape})


@op("broadcast", _broadcast_type, Kind.INDEX_MAP, view=True, part=_broadcast_part, strided=True)
def broadcast(x: mx.array, *, shape: Shape) -> mx.array:
    return mx.broadcast_to(x, shape)


def _slice_type(x: TensorType, *, axis: int, start: int, count: int, step: int) -> TensorType:
    ends = (start, start + (count - 1) * step)
    inside = count == 0 or (count > 0 and all(0 <= end < x.shape[axis] for end in ends))
    require(inside and step != 0, f"the slice leaves axis {axis} of {x}")
    return TensorType(x.dtype, with_size(x.shape, axis, count))


def _slice_part(node: Node, rows: Rows) -> Part | None:
    if rows.axis != node.attrs["axis"]:
        return Part({0: rows})
    start, step = node.attrs["start"], node.attrs["step"]
    read = Rows(rows.axis, start + rows.start * step, start + (rows.stop - 1) * step + 1)
    return Part({0: read}, {"start": 0, "count": rows.height}) if step > 0 else None


@op("slice", _slice_type, Kind.INDEX_MAP, view=True, part=_slice_part)
def slice_(x: mx.array, *, axis: int, start: int, count: int, step: int = 1) -> mx.array:
    stop = start + count * step
    along = slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)
    return x[(*[slice(None)] * axis, along)]


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    rest = {(part.dtype, with_size(part.shape, axis, 0)) for part in parts}
    fits = len(rest) == 1 and all(axis < len(part.shape) for part in parts)
    require(fits, f"cannot join {', '.join(map(str, parts))} along axis {axis}")
    total = sum(part.shape[axis] for part in parts)
    return TensorType(parts[0].dtype, with_size(parts[0].shape, axis, total))


def _concat_part(node: Node, rows: Rows) -> Part:
    axis = rows.axis
    if axis != node.attrs["axis"]:
        return Part(dict.fromkeys(range(len(node.inputs)), rows))
    edges = list(itertools.accumulate((x.shape[axis] for x in node.inputs), initial=0))
    reads = {
        index: Rows(axis, max(rows.start, start) - start, min(rows.stop, stop) - start)
        for index, (start, stop) in enumerate(itertools.pairwise(edges))
        if start < rows.stop and rows.start < stop
    }
    seams = tuple(edge for edge in edges if rows.start < edge < rows.stop)
    return Part(reads, seams=seams, is_copy=True)


@op("concat", _concat_type, Kind.INDEX_MAP, part=_concat_part, scratch=temporaries(0))
def concat(*parts: mx.array, axis: int) -> mx.array:
    return mx.concatenate(list(parts), axis)


def _pad_type(x: TensorType, *, low: Shape, high: Shape, mode: str, fill: float) -> TensorType:
    require(len(low) == len(high) == len(x.shape), f"the padding does not have the rank of {x}")
    for size, *pads in zip(x.shape, low, high, strict=True):
        room = {"constant": math.inf, "edge": math.inf if size else 0, "reflect": max(size - 1, 0)}
        require(0 <= min(pads) <= max(pads) <= room[mode], f"cannot {mode}-pad {x} by {pads}")
    return TensorType(x.dtype, tuple(map(sum, zip(x.shape, low, high, strict=True))))


def _pad_part(node: Node, rows: Rows) -> Part:
    axis, size = rows.axis, node.inputs[0].shape[rows.axis]
    start, stop = (row - node.attrs["low"][axis] for row in (rows.start, rows.stop))
    low, high = max(0, -start), max(0, stop - size)
    mirrored = node.attrs["mode"] == "reflect"
    first = max(0, min(start, size - 1 - mirrored * high))
    last = min(size, max(stop, 1 + mirrored * low))
    pads = {"low": low, "high": high}
    changes = {side: with_size(node.attrs[side], axis, width) for side, width in pads.items()}
    return Part({0: Rows(axis, first, last)}, changes, start - first + low)


@op("pad", _pad_type, Kind.INDEX_MAP, part=_pad_part, scratch=temporaries(1))
def pad(
    x: mx.array,
    *,
    low: Shape,
    high: Shape,
    mode: Literal["constant", "edge", "reflect"],
    fill: float,
) -> mx.array:
    widths = list(zip(low, high, strict=True))
    if mode == "constant":
        return mx.pad(x, widths, constant_values=mx.array(fill, x.dtype))
    for axis, (before, after) in enumerate(widths):
        if before or after:
            last = x.shape[axis] - 1
            at = mx.arange(-before, last + 1 + after)
            inside = mx.clip(at, 0, last) if mode == "edge" else last - mx.abs(last - mx.abs(at))
            x = mx.take(x, inside, axis)
    return x


def _upsample_type(x: TensorType, *, factors: Shape) -> TensorType:
    require(len(factors) == len(x.shape) and min(factors) >= 1, f"bad factors {factors} for {x}")
    return TensorType(x.dtype, tuple(map(math.prod, zip(x.shape, factors, strict=True))))


def _upsample_part(node: Node, rows: Rows) -> Part:
    factor = node.attrs["factors"][rows.axis]
    read = Rows(rows.axis, rows.start // factor, ceil_div(rows.stop, factor))
    return Part({0: read}, surplus=rows.start % factor)


@op("upsample", _upsample_type, Kind.INDEX_MAP, part=_upsample_part, scratch=temporaries(1))
def upsample(x: mx.array, *, factors: Shape) -> mx.array:
    """Repeat each element a whole number of times along each axis."""
    for axis, factor in enumerate(factors):
        if factor > 1:
            x = mx.repeat(x, factor, axis)
    return x


def phase_length(shifts: Shape, size: int) -> int:
    """How long the phases must be along an axis, for `interleave` to weave them to this size."""
    return max(len(range(phase, size, len(shifts))) + by for phase, by in enumerate(shifts))


def _interleave_type(x: TensorType, *, shifts: tuple[Shape, ...], sizes: Shape) -> TensorType:
    batch, *spatial, channels = x.shape
    phases = math.prod(map(len, shifts))
    require(channels % phases == 0, f"{x} does not hold {phases} phases")
    for have, shift, size in zip(spatial, shifts, sizes, strict=True):
        need = phase_length(shift, size)
        require(need <= have, f"{x} is too small for an output of {list(sizes)}")
    return TensorType(x.dtype, (batch, *sizes, channels // phases))


def _interleave_part(node: Node, rows: Rows) -> Part:
    if rows.axis == 0:
        return Part({0: rows})
    shifts = node.attrs["shifts"][rows.axis - 1]
    first, surplus = divmod(rows.start, len(shifts))
    size = surplus + rows.height
    count = phase_length(shifts, size)
    sizes = with_size(node.attrs["sizes"], rows.axis - 1, size)
    return Part({0: Rows(rows.axis, first, first + count)}, {"sizes": sizes}, surplus)


@op(
    "interleave",
    _interleave_type,
    Kind.INDEX_MAP,
    part=_interleave_part,
    strided=True,
    scratch=temporaries(3),
)
def interleave(x: mx.array, *, shifts: tuple[Shape, ...], sizes: Shape) -> mx.array:
    """Weave a convolution's phases, stacked along the channels, into one larger image.

    Along an axis with n phases, output n*i + p is element i + shifts[p] of phase p.
    """
    periods = [len(shift) for shift in shifts]
    counts = [ceil_div(size, period) for size, period in zip(sizes, periods, strict=True)]
    x = mx.pad(x, [(0, 0), *[(0, 1)] * len(sizes), (0, 0)])  # phases may differ in length by one
    phases = [
        part[(slice(None), *(slice(by, by + n) for by, n in zip(shift, counts, strict=True)))]
        for shift, part in zip(
            itertools.product(*shifts), mx.split(x, math.prod(periods), axis=-1), strict=True
        )
    ]
    rank = len(sizes)
    stacked = mx.stack(phases, axis=-2).reshape(x.shape[0], *counts, *periods, phases[0].shape[-1])
    pairs = [axis for first in range(1, rank + 1) for axis in (first, first + rank)]
    woven = stacked.transpose(0, *pairs, 2 * rank + 1).reshape(
        x.shape[0], *(n * p for n, p in zip(counts, periods, strict=True)), stacked.shape[-1]
    )
    return woven[(slice(None), *(slice(size) for size in sizes))]


def _take_type(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    require(not indices.dtype.is_float, f"indices must be integers, not {indices}")
    require(x.shape[axis] or not indices.size, f"there is nothing to take from axis {axis} of {x}")
    return TensorType(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _take_part(node: Node, rows: Rows) -> Part | None:
    table = node.inputs[1]
    if table.rank != 1:
        return None
    if rows.axis != node.attrs["axis"]:
        return Part({0: rows})
    if (part := through_tables(node, rows, [1])) is None:
        return None
    # A table that wraps round, as circular padding does, counts up in a few runs.
    jumps = np.flatnonzero(np.diff(table.constant.numpy()) != 1) + 1
    if len(jumps) > _MOST_SEAMS:
        return part
    seams = tuple(int(jump) for jump in jumps if rows.start < jump < rows.stop)
    return Part(part.reads, seams=seams, is_copy=True)


def _take_scratch(node: Node) -> int:
    """MLX reads the table where it lies, whatever its strides."""
    return max(node.type.nbytes, node.inputs[1].type.nbytes)


@op(
    "take",
    _take_type,
    Kind.INDEX_MAP,
    part=_take_part,
    tabulates_rows=True,
    side_operands=True,
    scratch=_take_scratch,
)
def take(x: mx.array, indices: mx.array, *, axis: int) -> mx.array:
    return mx.take(x, indices, axis)
