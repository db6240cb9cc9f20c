"""Reductions, running totals, sorting and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from mlx_kiln.frontends.building.basics import (
    apply,
    axes_of,
    axis_of,
    flip,
    iota,
    part,
    reduced,
    squeeze,
    where,
    widen,
)
from mlx_kiln.frontends.building.exponentials import (
    as_float,
    log_softmax_along,
    log_sum_exp,
    softmax_along,
)
from mlx_kiln.frontends.building.indexing import take_along
from mlx_kiln.frontends.onnx.registry import Ints, converter
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.graph import sources_of
from mlx_kiln.ir.types import require

Reducer = Callable[[Builder, Node, Ints], Node]


def _plain(how: str) -> Reducer:
    return lambda b, x, axes: reduced(b, x, how, *axes)


def _mean(b: Builder, x: Node, axes: Ints) -> Node:
    if x.dtype.is_float:
        return reduced(b, x, "mean", *axes)
    total = reduced(b, b.cast(x, DType.i64), "sum", *axes)
    return apply(b, "div", total, max(math.prod(x.shape[axis] for axis in axes), 1))


def _l1(b: Builder, x: Node, axes: Ints) -> Node:
    return reduced(b, b.emit("abs", x), "sum", *axes)


def _sum_square(b: Builder, x: Node, axes: Ints) -> Node:
    wide = widen(b, x)
    return reduced(b, b.emit("mul", wide, wide), "sum", *axes)


def _l2(b: Builder, x: Node, axes: Ints) -> Node:
    return b.emit("sqrt", _sum_square(b, as_float(b, x), axes))


def _log_sum(b: Builder, x: Node, axes: Ints) -> Node:
    return b.emit("log", reduced(b, as_float(b, x), "sum", *axes))


@converter("Log")
def log(b: Builder, x: Node) -> Node:
    """A spelled-out log-sum-exp is computed as one, which neither overflows nor loses digits."""
    if x.op == "reduce" and x.attrs["how"] == "sum" and x.inputs[0].op == "exp":
        with b.standing_for(sources_of((x.inputs[0], x)) + b.sources):
            return b.cast(log_sum_exp(b, x.inputs[0].inputs[0], x.attrs["axes"]), x.dtype)
    return b.emit("log", x)


@converter("ReduceSum", reducer=_plain("sum"))
@converter("ReduceProd", reducer=_plain("prod"))
@converter("ReduceMax", reducer=_plain("max"))
@converter("ReduceMin", reducer=_plain("min"))
@converter("ReduceMean", reducer=_mean)
@converter("ReduceL1", reducer=_l1)
@converter("ReduceL2", reducer=_l2)
@converter("ReduceSumSquare", reducer=_sum_square)
@converter("ReduceLogSum", reducer=_log_sum)
@converter("ReduceLogSumExp", reducer=log_sum_exp)
def reduce(
    b: Builder,
    x: Node,
    axes: Ints = (),
    *,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
    reducer: Reducer,
) -> Node:
    if not axes and not noop_with_empty_axes:
        axes = tuple(range(x.rank))
    axes = tuple({axis_of(axis, x.rank) for axis in axes})
    result = b.cast(reducer(b, x, axes), x.dtype)
    return result if keepdims else squeeze(b, result, axes)


@converter("ArgMax", how="max")
@converter("ArgMin", how="min")
def arg_reduce(
    b: Builder,
    x: Node,
    *,
    axis: int = 0,
    keepdims: bool = True,
    select_last_index: bool = False,
    how: str,
) -> Node:
    axis = axis_of(axis, x.rank)
    index = b.emit("arg_reduce", flip(b, x, axis) if select_last_index else x, how=how, axis=axis)
    if select_last_index:
        index = apply(b, "sub", x.shape[axis] - 1, index)
    return index if keepdims else squeeze(b, index, [axis])


@converter("CumSum", how="sum")
@converter("CumProd", how="prod")
def cumulative(
    b: Builder, x: Node, axis: int, *, exclusive: bool = False, reverse: bool = False, how: str
) -> Node:
    axis = axis_of(axis, x.rank)
    return b.emit(
        "cumulative", x, how=how, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse)
    )


@converter("LogCumSumExp")
def log_cum_sum_exp(b: Builder, x: Node, *, axis: int = 0) -> Node:
    return cumulative(b, x, axis, how="logsumexp")


@converter("TopK")
def top_k(
    b: Builder, x: Node, k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> list[Node]:
    axis = axis_of(axis, x.rank)
    require(0 <= k <= x.shape[axis], f"cannot take {k} along axis {axis} of {x.type}")
    indices = part(b, b.emit("argsort", x, axis=axis, descending=bool(largest)), axis, 0, k)
    return [take_along(b, x, indices, axis), indices]


def _hardmax(b: Builder, x: Node, axis: int) -> Node:
    first = b.emit("arg_reduce", x, how="max", axis=axis)
    return b.cast(b.emit("equal", first, iota(b, x.shape[axis], DType.i64, axis, x.rank)), x.dtype)


@converter("Softmax", function=softmax_along)
@converter("LogSoftmax", function=log_softmax_along)
@converter("Hardmax", function=_hardmax)
def softmax(
    b: Builder,
    x: Node,
    *,
    axis: int | None = None,
    opset: int,
    function: Callable[[Builder, Node, int], Node],
) -> Node:
    if axis is None:
        axis = -1 if opset >= 13 else 1
    axis = axis_of(axis, x.rank)
    if x.size == 0:
        return x
    if opset >= 13:
        return function(b, x, axis)
    # Until then, all the axes from `axis` on were taken as one.
    merged = b.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return b.reshape(function(b, merged, axis), x.shape)


@converter("LpNormalization")
def lp_normalization(b: Builder, x: Node, *, axis: int = -1, p: Literal[1, 2] = 2) -> Node:
    wide = widen(b, x)
    length = (_l1 if p == 1 else _l2)(b, wide, axes_of([axis], x.rank))
    return b.cast(b.emit("div", wide, where(b, apply(b, "equal", length, 0), 1, length)), x.dtype)
