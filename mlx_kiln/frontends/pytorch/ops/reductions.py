"""Reductions, running totals, sorting and softmax."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import (
    apply,
    axes_of,
    axis_of,
    flip,
    part,
    reduced,
    scaled,
    where,
)
from mlx_kiln.frontends.building.exponentials import log_softmax_along, softmax_along
from mlx_kiln.frontends.building.indexing import take_along
from mlx_kiln.frontends.building.norms import moments_of
from mlx_kiln.frontends.pytorch.dialect import Result, converter
from mlx_kiln.frontends.pytorch.ops.indexing import with_an_axis
from mlx_kiln.frontends.pytorch.ops.promotion import wide_type
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.types import require

Axes = Shape | int | None


def _axes(x: Node, given: Axes) -> Shape:
    """None, or an empty list, means all of them."""
    listed = (given,) if isinstance(given, int) else given
    return axes_of(listed, x.rank) if listed and x.rank else tuple(range(x.rank))


@converter("sum sum.dim_IntList", how="sum")
@converter("mean mean.dim", how="mean")
@converter("prod prod.dim_int", how="prod")
@converter("amax max", how="max")
@converter("amin min", how="min")
def reduce(
    b: Builder, out: Result, x: Node, axes: Axes = None, keepdim: bool = False, *, how: str
) -> Node:
    return reduced(b, b.cast(x, out.dtype), how, *_axes(x, axes))


@converter("any any.dim any.dims")
def any_along(b: Builder, out: Result, x: Node, axes: Axes = None, keepdim: bool = False) -> Node:
    """Here an empty list means no axis."""
    return reduced(b, b.cast(x, DType.bool), "max", *(() if axes == () else _axes(x, axes)))


@converter("var.correction var_mean.correction")
def variance(
    b: Builder, out: Result, x: Node, axes: Axes, correction: float | None, keepdim: bool
) -> list[Node]:
    over = _axes(x, axes)
    count = math.prod(x.shape[axis] for axis in over)
    freedom = count - (1 if correction is None else correction)
    mean, spread = moments_of(b, x, list(over))
    return [scaled(b, spread, count / freedom if freedom > 0 else math.inf), mean]


@converter("linalg_vector_norm")
def vector_norm(b: Builder, out: Result, x: Node, order: float, axes: Axes, keepdim: bool) -> Node:
    x, over = b.cast(x, wide_type(out.dtype)), _axes(x, axes)
    if order == 2:
        return b.emit("sqrt", reduced(b, b.emit("mul", x, x), "sum", *over))
    if order == 0:
        return reduced(b, b.cast(b.cast(x, DType.bool), x.dtype), "sum", *over)
    sizes = b.emit("abs", x)
    if math.isinf(order):
        return reduced(b, sizes, "max" if order > 0 else "min", *over)
    return apply(b, "pow", reduced(b, apply(b, "pow", sizes, order), "sum", *over), 1 / order)


@converter("argmax", how="max")
@converter("argmin", how="min")
def place_of_extreme(
    b: Builder, out: Result, x: Node, axis: int | None, keepdim: bool, *, how: str
) -> Node:
    """The first NaN wins, if there is one."""
    if axis is None or not x.rank:
        x, axis = b.reshape(x, (x.size,)), 0
    axis = axis_of(axis, x.rank)
    place = b.emit("arg_reduce", x, how=how, axis=axis)
    if not x.dtype.is_float:
        return place
    first_nan = b.emit("arg_reduce", b.cast(b.emit("is_nan", x), DType.u8), how="max", axis=axis)
    return where(b, b.emit("is_nan", reduced(b, x, how, axis)), first_nan, place)


@converter("max.dim", how="max")
@converter("min.dim", how="min")
def extreme(b: Builder, out: Result, x: Node, axis: int, keepdim: bool, *, how: str) -> list[Node]:
    values = reduce(b, out, x, axis, how=how)
    return [values, place_of_extreme(b, out, x, axis, keepdim, how=how)]


@converter("cumsum", how="sum")
@converter("cumprod", how="prod")
@converter("logcumsumexp", how="logsumexp")
def running(b: Builder, out: Result, x: Node, axis: int, *, how: str) -> Node:
    x = with_an_axis(b, b.cast(x, out.dtype))
    axis = axis_of(axis, x.rank)
    return b.emit("cumulative", x, how=how, axis=axis, exclusive=False, reverse=False)


def _order(b: Builder, x: Node, axis: int, descending: bool) -> Node:
    """Equal elements keep their order, and NaN counts as the largest."""
    if not descending:
        return b.emit("argsort", x, axis=axis, descending=False)
    backwards = flip(b, _order(b, flip(b, x, axis), axis, False), axis)
    return apply(b, "sub", x.shape[axis] - 1, backwards)


def _first(b: Builder, x: Node, count: int, axis: int, largest: bool) -> list[Node]:
    x = with_an_axis(b, x)
    axis = axis_of(axis, x.rank)
    places = part(b, _order(b, x, axis, largest), axis, 0, count)
    return [take_along(b, x, places, axis), places]


@converter("topk")
def top(
    b: Builder, out: Result, x: Node, count: int, axis: int, largest: bool, is_sorted: bool
) -> list[Node]:
    require(is_sorted, "PyTorch's order is its own")
    require(x.dtype.is_float or out.count == 1, "integers tie, and PyTorch's pick is its own")
    return _first(b, x, count, axis, largest)


@converter("sort")
def sort(b: Builder, out: Result, x: Node, axis: int, descending: bool) -> list[Node]:
    return _first(b, x, with_an_axis(b, x).shape[axis], axis, descending)


@converter("sort.stable")
def stable_sort(
    b: Builder, out: Result, x: Node, stable: bool | None, axis: int, descending: bool
) -> list[Node]:
    return sort(b, out, x, axis, descending)


@converter("_softmax")
def softmax(b: Builder, out: Result, x: Node, axis: int, half_to_float: bool) -> Node:
    x = with_an_axis(b, b.cast(x, out.dtype))
    return softmax_along(b, x, axis_of(axis, x.rank))


@converter("_log_softmax")
def log_softmax(b: Builder, out: Result, x: Node, axis: int, half_to_float: bool) -> Node:
    x = with_an_axis(b, b.cast(x, out.dtype))
    return log_softmax_along(b, x, axis_of(axis, x.rank))
