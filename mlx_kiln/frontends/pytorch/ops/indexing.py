"""Gathers and scatters. Only `index` and `index_put` count a negative index from the end."""

from __future__ import annotations

import math
from typing import Any

from mlx_kiln.frontends.building.basics import (
    apply,
    axis_of,
    broadcast,
    highest,
    lowest,
    part,
    permute,
    where,
    widen,
)
from mlx_kiln.frontends.building.indexing import (
    checked,
    element_index,
    flat_index,
    scatter_rows,
    take_along,
)
from mlx_kiln.frontends.pytorch.dialect import Operand, Result, converter
from mlx_kiln.frontends.pytorch.ops.promotion import as_type
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.ops.movement import inverse
from mlx_kiln.ir.types import require

Indices = tuple[Node | None, ...]
"""For each leading axis, its indices, or None where it is taken whole."""

_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def with_an_axis(b: Builder, x: Node) -> Node:
    """PyTorch lets axis 0 or -1 of a tensor with no axes stand for its one element."""
    return x if x.rank else b.reshape(x, (1,))


@converter("index_select")
def select_by_index(b: Builder, out: Result, x: Node, axis: int, indices: Node) -> Node:
    x = with_an_axis(b, x)
    valid = checked(b, indices, x.shape[axis], wraps=False)
    return b.emit("take", x, valid, axis=axis_of(axis, x.rank))


@converter("embedding")
def embed(b: Builder, out: Result, table: Node, indices: Node, *for_gradient: Any) -> Node:
    return select_by_index(b, out, table, 0, indices)


@converter("gather")
def gather(b: Builder, out: Result, x: Node, axis: int, indices: Node, sparse_grad: bool) -> Node:
    x = with_an_axis(b, x)
    valid = checked(b, with_an_axis(b, indices), x.shape[axis], wraps=False)
    return take_along(b, x, valid, axis_of(axis, x.rank))


def _rows(b: Builder, x: Node, indices: Indices) -> tuple[Node, Node, list[int], int]:
    """The indexed axes merged into the first, the rows picked, and the order that the axes took.

    Last comes where the indices' axes go: in place if they are neighbours, and else in front.
    """
    given = {axis: each for axis, each in enumerate(indices) if each}
    is_mask = any(each.dtype in (DType.bool, DType.u8) for each in given.values())
    require(not is_mask, "a mask picks a number of elements that depends on the data")
    order = [*given, *(axis for axis in range(x.rank) if axis not in given)]
    sizes = tuple(x.shape[axis] for axis in given)
    rows = flat_index(b, [checked(b, each, x.shape[axis]) for axis, each in given.items()], sizes)
    moved = permute(b, x, order)
    table = b.reshape(moved, (math.prod(sizes), *moved.shape[len(sizes) :]))
    return table, rows, order, min(given) * (max(given) - min(given) < len(given))


def _in_place(rank: int, index_rank: int, place: int) -> tuple[int, ...]:
    """The permutation that moves the indices' axes from the front to `place`."""
    others = range(index_rank, rank)
    return (*others[:place], *range(index_rank), *others[place:])


@converter("index.Tensor _unsafe_index.Tensor")
def index(b: Builder, out: Result, x: Node, indices: Indices) -> Node:
    table, rows, order, place = _rows(b, x, indices)
    if sum(map(bool, indices)) == 1:
        return b.emit("take", x, rows, axis=order[0])
    picked = b.emit("take", table, rows, axis=0)
    return permute(b, picked, _in_place(picked.rank, rows.rank, place))


@converter("index_put _unsafe_index_put")
def put(b: Builder, out: Result, x: Node, indices: Indices, values: Node, adds: bool) -> Node:
    values, (*whole, mask) = b.cast(values, x.dtype), indices
    if mask and mask.dtype is DType.bool and not any(whole) and values.size == 1 and not adds:
        spread = b.reshape(mask, (*mask.shape, *(1,) * (x.rank - len(whole) - mask.rank)))
        return where(b, spread, b.reshape(values, ()), x)
    table, rows, order, place = _rows(b, x, indices)
    shape = (*rows.shape, *table.shape[1:])
    arranged = _in_place(len(shape), rows.rank, place)
    values = b.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    updates = permute(b, broadcast(b, values, [shape[a] for a in arranged]), inverse(arranged))
    if adds:
        table, updates = widen(b, table), widen(b, updates)
    written = scatter_rows(b, table, rows, updates, "add" if adds else "none")
    return permute(b, b.reshape(written, [x.shape[a] for a in order]), inverse(tuple(order)))


def _elements(
    b: Builder, x: Node, axis: int, indices: Node, values: Operand
) -> tuple[Node, Node, Node]:
    """A scatter's tensor as a vector, the places that it writes, and what it writes there."""
    x, indices = with_an_axis(b, x), with_an_axis(b, indices)
    updates = as_type(b, values, x.dtype)
    for other, size in enumerate(indices.shape[: updates.rank]):
        updates = part(b, updates, other, 0, size)
    valid = checked(b, indices, x.shape[axis], wraps=False)
    places = element_index(b, x, valid, axis_of(axis, x.rank))
    return b.reshape(x, (x.size,)), places, broadcast(b, updates, indices.shape)


@converter("scatter.src scatter.value")
def scatter(b: Builder, out: Result, x: Node, axis: int, indices: Node, values: Operand) -> Node:
    return scatter_rows(b, *_elements(b, x, axis, indices, values), "none")


@converter("scatter_add", how="sum", includes_old=True)
@converter("scatter_reduce.two")
def scatter_reduce(
    b: Builder,
    out: Result,
    x: Node,
    axis: int,
    indices: Node,
    values: Node,
    how: str,
    includes_old: bool,
) -> Node:
    old, places, updates = _elements(b, widen(b, x), axis, indices, values)

    def filled(table: Node, value: float, combiner: str) -> Node:
        return scatter_rows(b, table, places, b.full(places.shape, value, table.dtype), combiner)

    neutral = {"prod": 1, "amax": lowest(old.dtype), "amin": highest(old.dtype)}.get(how, 0)
    start = old if includes_old else filled(old, neutral, "none")
    total = scatter_rows(b, start, places, updates, _COMBINERS[how])
    if how != "mean":
        return total
    count = apply(b, "maximum", filled(b.full(old.shape, includes_old, old.dtype), 1, "add"), 1)
    if not old.dtype.is_float:  # round down, where `div` would round towards zero
        total = b.emit("sub", total, b.emit("mod", total, count))
    return b.emit("div", total, count)
