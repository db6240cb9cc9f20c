"""Ops whose output size depends on the data. Only that size has to end the stage."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import (
    apply,
    axis_of,
    chunks,
    concat,
    iota,
    part,
    reduced,
    scaled,
    select,
    stack,
)
from mlx_kiln.frontends.building.indexing import checked, take_along
from mlx_kiln.frontends.onnx.registry import converter, defer, later
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require


def _argsort(b: Builder, x: Node, axis: int = 0, descending: bool = False) -> Node:
    return b.emit("argsort", x, axis=axis, descending=descending)


def _true_positions(b: Builder, mask: Node) -> Node:
    """The flat positions at which a mask is true, in order. The result has no type yet."""
    flat = b.reshape(mask, (mask.size,))
    count = reduced(b, b.cast(flat, DType.i32), "sum", 0)
    return defer(b, _leading, _argsort(b, flat, descending=True), count)[0]


@later
def _leading(b: Builder, x: Node, count: int) -> Node:
    return part(b, x, 0, 0, count)


def _coordinates(b: Builder, flat: Node, shape: tuple[int, ...]) -> list[Node]:
    return [
        apply(b, "mod", apply(b, "div", flat, max(math.prod(shape[axis + 1 :]), 1)), max(size, 1))
        for axis, size in enumerate(shape)
    ]


@converter("NonZero")
def non_zero(b: Builder, x: Node) -> list[Node]:
    found = _true_positions(b, b.emit("not", apply(b, "equal", x, 0)))
    return defer(b, _unravel, found, shape=x.shape)


@later
def _unravel(b: Builder, flat: Node, *, shape: tuple[int, ...]) -> Node:
    if not shape:
        return b.full((0, flat.size), 0, DType.i64)
    return stack(b, _coordinates(b, flat, shape), 0)


@converter("Compress")
def compress(b: Builder, x: Node, condition: Node, *, axis: int | None = None) -> list[Node]:
    if axis is None:
        x, axis = b.reshape(x, (x.size,)), 0
    axis = axis_of(axis, x.rank)
    spare = condition.size > x.shape[axis]
    return defer(b, _kept, x, _true_positions(b, condition), axis=axis, check=spare)


@later
def _kept(b: Builder, x: Node, at: Node, *, axis: int, check: bool) -> Node:
    return b.emit("take", x, checked(b, at, x.shape[axis]) if check else at, axis=axis)


@converter("Unique")
def unique(b: Builder, x: Node, *, axis: int | None = None, sorted: bool = True) -> list[Node]:
    if axis is None:
        x, axis = b.reshape(x, (x.size,)), 0
    axis = axis_of(axis, x.rank)
    count = x.shape[axis]
    if count == 0:
        return [x, *[b.full((0,), 0, DType.i64)] * 3]
    rows = b.reshape(b.move_axis(x, axis, 0), (count, x.size // count))
    order = iota(b, count, DType.i64)
    for column in reversed(range(rows.shape[1])):  # stable sorts, from the least significant
        keys = b.emit("take", select(b, rows, 1, column), order, axis=0)
        order = b.emit("take", order, _argsort(b, keys), axis=0)
    ordered = b.emit("take", rows, order, axis=0)
    same = b.emit("equal", part(b, ordered, 0, 1, count - 1), part(b, ordered, 0, 0, count - 1))
    repeats = b.reshape(reduced(b, same, "min", 1), (count - 1,))
    fresh = b.emit("not", b.pad(repeats, [1], [0]))
    starts = _true_positions(b, fresh)
    return defer(b, _runs, x, order, fresh, starts, outputs=4, axis=axis, by_value=sorted)


@later
def _runs(
    b: Builder, x: Node, order: Node, fresh: Node, starts: Node, *, axis: int, by_value: bool
) -> list[Node]:
    def pick(values: Node, at: Node) -> Node:
        return b.emit("take", values, at, axis=0)

    ends = concat(
        b, [part(b, starts, 0, 1, starts.size - 1), b.constant([order.size], DType.i64)], 0
    )
    firsts, counts = pick(order, starts), b.emit("sub", ends, starts)
    seen = b.emit(
        "cumulative", b.cast(fresh, DType.i32), how="sum", axis=0, exclusive=False, reverse=False
    )
    inverse = pick(b.cast(apply(b, "sub", seen, 1), DType.i64), _argsort(b, order))
    if not by_value:
        arrival = _argsort(b, firsts)
        firsts, counts = pick(firsts, arrival), pick(counts, arrival)
        inverse = pick(_argsort(b, arrival), inverse)
    return [b.emit("take", x, firsts, axis=axis), firsts, inverse, counts]


@converter("NonMaxSuppression")
def non_max_suppression(
    b: Builder,
    boxes: Node,
    scores: Node,
    limit: int = 0,
    overlap: float = 0.0,
    lowest_score: Node | None = None,
    *,
    center_point_box: bool = False,
) -> list[Node]:
    fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, f"the boxes {boxes.type} do not fit the scores {scores.type}")
    first, second = chunks(b, boxes, 2, [2, 2])
    if center_point_box:
        first, second = (b.emit(op, first, scaled(b, second, 0.5)) for op in ("sub", "add"))
    corners = concat(b, [b.emit(op, first, second) for op in ("minimum", "maximum")], 2)
    order = _argsort(b, scores, 2, descending=True)
    eligible = b.full(scores.shape, True, DType.bool)
    if lowest_score is not None:
        eligible = b.emit("less", b.reshape(lowest_score, ()), take_along(b, scores, order, 2))
    kept = b.emit("suppress", corners, order, eligible, overlap=overlap, limit=limit)
    return defer(b, _selected, order, _true_positions(b, kept))


@later
def _selected(b: Builder, order: Node, at: Node) -> Node:
    batch, category, _ = _coordinates(b, at, order.shape)
    return stack(
        b, [batch, category, b.emit("take", b.reshape(order, (order.size,)), at, axis=0)], 1
    )
