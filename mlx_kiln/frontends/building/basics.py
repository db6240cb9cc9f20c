"""Small pieces that converters share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
import numpy.typing as npt

from mlx_kiln.ir import Array, Builder, DType, Node, Shape
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.types import require, with_size


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> Shape:
    result = tuple(axis_of(axis, rank) for axis in axes)
    require(len(set(result)) == len(result), f"the axes {list(result)} repeat")
    return result


def positions(count: int) -> Array:
    check_table(count)
    return np.arange(count)


def iota(b: Builder, count: int, dtype: DType = DType.i32, axis: int = 0, rank: int = 1) -> Node:
    """0, 1, 2 and so on along one axis."""
    return b.constant(positions(count).reshape(with_size((1,) * rank, axis, count)), dtype)


def apply(b: Builder, op: str, *operands: Node | float) -> Node:
    """An elementwise op, in which plain numbers take the type of the last tensor."""
    like = next(x for x in reversed(operands) if isinstance(x, Node))
    return b.emit(op, *(x if isinstance(x, Node) else b.scalar(x, like) for x in operands))


def where(b: Builder, condition: Node, yes: Node | float, no: Node | float) -> Node:
    like = yes if isinstance(yes, Node) else no
    assert isinstance(like, Node)
    return b.emit(
        "where", condition, *(x if isinstance(x, Node) else b.scalar(x, like) for x in (yes, no))
    )


def combine(b: Builder, op: str, operands: Iterable[Node]) -> Node:
    return reduce(lambda x, y: b.emit(op, x, y), operands)


def scaled(b: Builder, x: Node, factor: float) -> Node:
    return x if factor == 1 else apply(b, "mul", x, factor)


def plus(b: Builder, x: Node, bias: Node | None) -> Node:
    return x if bias is None else b.emit("add", x, bias)


def clamp(b: Builder, x: Node, low: Node | float, high: Node | float) -> Node:
    return apply(b, "minimum", apply(b, "maximum", x, low), high)


def widen(b: Builder, x: Node) -> Node:
    return b.cast(x, DType.f32) if x.dtype.is_half else x


def lowest(dtype: DType) -> float:
    if dtype.is_float:
        return -math.inf
    return 0 if dtype is DType.bool else int(np.iinfo(dtype.numpy).min)


def highest(dtype: DType) -> float:
    if dtype.is_float:
        return math.inf
    return 1 if dtype is DType.bool else int(np.iinfo(dtype.numpy).max)


def broadcast(b: Builder, x: Node, shape: Sequence[int]) -> Node:
    return x if x.shape == tuple(shape) else b.emit("broadcast", x, shape=tuple(shape))


def along(b: Builder, vector: Node, axis: int, rank: int) -> Node:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return b.reshape(vector, (vector.size, *(1,) * (rank - axis - 1)))


def unsqueeze(b: Builder, x: Node, axis: int) -> Node:
    return b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def part(b: Builder, x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    if count <= 1:
        start, step = start * count, 1
    whole = (start, count, step) == (0, x.shape[axis], 1)
    return x if whole else b.slice(x, axis, start, count, step)


def select(b: Builder, x: Node, axis: int, index: int) -> Node:
    """One position along an axis, which is dropped."""
    return squeeze(b, part(b, x, axis, index, 1), [axis])


def flip(b: Builder, x: Node, axis: int) -> Node:
    return part(b, x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def chunks(b: Builder, x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    fits = sum(sizes) == x.shape[axis] and min(sizes) >= 0
    require(fits, f"cannot split axis {axis} of {x.type} into {list(sizes)}")
    starts = np.cumsum([0, *sizes]).tolist()
    return [part(b, x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def concat(b: Builder, parts: Sequence[Node], axis: int) -> Node:
    filled = [x for x in parts if x.shape[axis]] or parts[:1]
    return filled[0] if len(filled) == 1 else b.emit("concat", *filled, axis=axis)


def stack(b: Builder, parts: Sequence[Node], axis: int) -> Node:
    return concat(b, [unsqueeze(b, x, axis) for x in parts], axis)


def permute(b: Builder, x: Node, perm: Sequence[int]) -> Node:
    """A transpose that the model asks for, unlike `Builder.transpose`."""
    return x if tuple(perm) == tuple(range(x.rank)) else b.emit("transpose", x, perm=tuple(perm))


def take(b: Builder, x: Node, indices: npt.ArrayLike, axis: int) -> Node:
    """Gather by a table of valid indices."""
    return b.emit("take", x, b.constant(indices, DType.i32), axis=axis)


def take_each_axis(b: Builder, x: Node, tables: dict[int, Array]) -> Node:
    """Gather by one vector of indices an axis; as an `upsample` where they only repeat."""
    factors = [1] * x.rank
    for axis, table in tables.items():
        factor = len(table) // max(x.shape[axis], 1)
        if factor and np.array_equal(table, np.arange(x.shape[axis] * factor) // factor):
            factors[axis] = factor
        elif len(table) == 1:
            x = part(b, x, axis, int(table[0]), 1)
        else:
            x = take(b, x, table, axis)
    return b.emit("upsample", x, factors=tuple(factors)) if max(factors, default=1) > 1 else x


def reduced(b: Builder, x: Node, how: str, *axes: int) -> Node:
    """A reduction that keeps its axes, and gives the identity for an empty one."""
    if how in ("max", "min") and any(x.shape[axis] == 0 for axis in axes):
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return b.full(shape, (lowest if how == "max" else highest)(x.dtype), x.dtype)
    return b.emit("reduce", x, how=how, axes=tuple(sorted(axes))) if axes else x


def saturate(b: Builder, x: Node, dtype: DType) -> Node:
    """Round to the nearest value of an integer type, with ties to even."""
    return b.cast(clamp(b, b.emit("round", x), lowest(dtype), highest(dtype)), dtype)
